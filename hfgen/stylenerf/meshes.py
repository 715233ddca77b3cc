"""A generator's foreground as a mesh with vertex colours."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfgen.errors import UserError

log = logging.getLogger(__name__)

MAX_RESOLUTION = 512
_CHUNK = 2**16


def check_libraries() -> None:
    try:
        import skimage.measure  # noqa: F401
        import trimesh  # noqa: F401
    except ImportError:
        raise UserError("A mesh needs `pip install scikit-image trimesh`.") from None


def surface(density: Callable[[Tensor], Tensor], extent: float, resolution: int, threshold: float | None) -> Any:
    """The closed surface where `density`, a function of points [P, 3], crosses `threshold`, within the object's ball.

    By default that is the density at which a layer a tenth of the ball's width stops half of the light.
    """
    check_libraries()
    import trimesh
    from skimage.measure import marching_cubes

    if not 8 <= resolution <= MAX_RESOLUTION:
        raise UserError(f"A mesh's resolution lies between 8 and {MAX_RESOLUTION}, not {resolution}.")
    axis = torch.linspace(-extent, extent, resolution)
    volume = np.empty((resolution,) * 3, np.float32)
    for index, x in enumerate(axis):
        points = torch.cartesian_prod(x[None], axis, axis)
        values = torch.cat([density(few).cpu() for few in points.split(_CHUNK)])
        volume[index] = values.masked_fill(points.norm(dim=1) >= extent, torch.nan).reshape(resolution, -1)
    low, high = float(np.nanmin(volume)), float(np.nanmax(volume))
    level = np.log(2) / (0.2 * extent) if threshold is None else threshold
    if not low < high or (threshold is not None and level >= high):
        raise UserError(f"There is no surface at a density of {level:.3g}: it runs from {low:.3g} to {high:.3g}.")
    if level >= high:
        level = (max(low, 0) + high) / 2 if high > 0 else (low + high) / 2
        log.warning(f"The model has no solid surface yet, so the mesh shows where its density is {level:.3g}.")
    volume = np.nan_to_num(volume, copy=False, nan=min(low, level - 1))
    vertices, faces, *_ = marching_cubes(volume, level, gradient_direction="ascent")
    return trimesh.Trimesh(vertices * (2 * extent / (resolution - 1)) - extent, faces, process=False)


@torch.no_grad()
def extract(network: Any, ws: Tensor, resolution: int, threshold: float | None) -> Any:
    field, channels = network.foreground, network.config.out_channels

    def at(points: Tensor) -> tuple[Tensor, Tensor]:
        return field(points.to(ws.device)[None, None], ws[:1])

    mesh = surface(
        lambda points: network.config.density_scale * at(points)[0].flatten(),
        network.prior.extent,
        resolution,
        threshold,
    )
    vertices = torch.tensor(mesh.vertices, dtype=torch.float32)
    colours = torch.cat(
        [network.colours(field.emit(at(few)[1], ws[:1]), ws[:1])[0, 0] for few in vertices.split(_CHUNK // 16)]
    )
    colours = colours[:, :3] if channels >= 3 else colours[:, :1].expand(-1, 3)
    mesh.visual.vertex_colors = (127.5 * colours + 128).clamp(0, 255).byte().cpu().numpy()
    return mesh
