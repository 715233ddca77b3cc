"""Showing a 3-D model: previews, orbits, depth maps and meshes."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from hfgen.errors import UserError
from hfgen.outputs import Outputs
from hfgen.pipelines.drawing import grid, save_animation, to_bytes, to_image
from hfgen.pipelines.image import ClassId
from hfgen.runtime.randomness import numbered_generators

STRIP_VIEWS = 8
"""The views in a strip, and in a set of depth maps."""


def geometry_images(pipeline: Any, ws: Tensor, size: int, **camera: Tensor) -> tuple[Tensor, Tensor]:
    """Depth and normals as images in [−1, 1]. Depth is white in front, and black behind and where nothing is."""
    depth, opacity, normals = pipeline.geometry(ws, size, **camera)
    prior = pipeline.generator.prior
    nearness = (sum(prior.radius) / 2 + prior.extent - depth) / (2 * prior.extent)
    return 2 * nearness * opacity - 1, normals[:, [1, 2, 0]] * opacity


def contact_sheet(pipeline: Any, seed: int) -> Image.Image:
    """An object in each row: from five sides, and then its depth from three."""
    channels, side, _ = pipeline.image_shape
    prior, rows = pipeline.generator.prior, []
    yaw = prior.cameras(torch.linspace(0.05, 0.95, 5)[:, None].expand(-1, 3)).yaw
    for ws in pipeline.styles(min(6, max(2, 768 // side)), generator=torch.Generator().manual_seed(seed)).split(1):
        depth, _ = geometry_images(pipeline, ws, min(side, 64), yaw=yaw[::2])
        depth = torch.nn.functional.interpolate(depth, side).repeat(1, channels, 1, 1)
        rows += [pipeline(ws=ws, yaw=yaw, output_type="uint8").images, to_bytes(depth)]
    return grid(np.concatenate(rows), columns=8, min_side=96)


def render_to(
    out: Path,
    pipeline: Any,
    seed: int,
    label: str | None,
    truncation_psi: float,
    frames: int,
    mesh_resolution: int,
    threshold: float | None,
    overwrite: bool = False,
) -> None:
    """The views and the mesh of the object in the seed's first sample."""
    names = ["orbit.gif", "strip.png", "depth/cameras.csv", *(f"depth/{index}.png" for index in range(STRIP_VIEWS))]
    outputs = Outputs(out, [*names, "mesh.ply"] if mesh_resolution else names, "views", overwrite)
    first_class = ClassId(0) if pipeline.num_classes else None
    ws = pipeline.styles(1, label or first_class, truncation_psi, numbered_generators([0], seed))
    mesh = pipeline.mesh(ws, mesh_resolution, threshold) if mesh_resolution else None
    write_views(pipeline, ws, outputs, frames)
    if mesh is not None:
        with outputs.writing("mesh.ply") as draft:
            mesh.export(draft, "ply")
    outputs.remove_earlier()  # an earlier call may have left the mesh of another object


def write_views(pipeline: Any, ws: Tensor, outputs: Outputs, frames: int) -> None:
    """orbit.gif; strip.png with images, depths and normals; and depth/ with 16-bit maps and their cameras."""
    path, side = pipeline.orbit(frames), pipeline.image_shape[1]
    with pipeline.accelerated():
        images = [
            pipeline(ws=ws, yaw=yaw, pitch=pitch).images[0]
            for yaw, pitch in tqdm(
                zip(*path.values(), strict=True), total=frames, unit=" frames", disable=None, leave=False
            )
        ]
    zoom = max(1, 128 // side)
    zoomed = [image.resize((zoom * side,) * 2, Image.Resampling.NEAREST) for image in images]
    save_animation(zoomed, outputs, "orbit.gif", 25)

    cameras = pipeline.orbit(STRIP_VIEWS)
    depth, normals = geometry_images(pipeline, ws, min(side, 256), **cameras)
    for index, values in enumerate(depth[:, 0].cpu().numpy()):
        with outputs.writing(f"depth/{index}.png") as draft:
            Image.fromarray(((values + 1) * 32767.5).clip(0, 65535).astype(np.uint16)).save(draft, "png")
    used = pipeline.scene(ws, **cameras).cameras
    rows = torch.stack(used, dim=1).tolist()
    lines = [",".join([f"{index}.png", *(f"{value:.6f}" for value in row)]) for index, row in enumerate(rows)]
    with outputs.writing("depth/cameras.csv") as draft:
        draft.write_text("\n".join([",".join(["file_name", *used._fields]), *lines, ""]), "utf-8")
    tiles = [*pipeline(ws=ws, **cameras).images, *map(to_image, to_bytes(depth)), *map(to_image, to_bytes(normals))]
    pixels = [np.asarray(tile.convert("RGB").resize(tiles[-1].size, Image.Resampling.LANCZOS)) for tile in tiles]
    with outputs.writing("strip.png") as draft:
        grid(np.stack(pixels), STRIP_VIEWS, min_side=96).save(draft, "png")


log = logging.getLogger(__name__)

MAX_MESH_RESOLUTION = 512
_CHUNK = 2**16


def surface(density: Callable[[Tensor], Tensor], extent: float, resolution: int, threshold: float | None) -> Any:
    """The closed surface where `density`, a function of points [P, 3], crosses `threshold`, within the object's ball.

    By default that is the density at which a layer a tenth of the ball's width stops half of the light.
    """
    try:
        import trimesh
        from skimage.measure import marching_cubes
    except ImportError:
        raise UserError("A mesh needs `pip install scikit-image trimesh`.") from None

    if not 8 <= resolution <= MAX_MESH_RESOLUTION:
        raise UserError(f"A mesh's resolution lies between 8 and {MAX_MESH_RESOLUTION}, not {resolution}.")
    axis = torch.linspace(-extent, extent, resolution)
    volume = np.empty((resolution,) * 3, np.float32)
    for index, x in enumerate(axis):
        points = torch.cartesian_prod(x[None], axis, axis)
        values = torch.cat([density(chunk).cpu() for chunk in points.split(_CHUNK)])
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
def extract_mesh(network: Any, ws: Tensor, resolution: int, threshold: float | None) -> Any:
    """The foreground of the first of `ws` as a `trimesh.Trimesh` with vertex colours."""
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
        [network.colours(field.read_out(at(chunk)[1], ws[:1]), ws[:1])[0, 0] for chunk in vertices.split(_CHUNK // 16)]
    )
    colours = colours[:, :3] if channels >= 3 else colours[:, :1].expand(-1, 3)
    mesh.visual.vertex_colors = (127.5 * colours + 128).clamp(0, 255).byte().cpu().numpy()
    return mesh
