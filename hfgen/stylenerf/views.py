"""Showing a 3-D model: previews, orbits and depth maps."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from hfgen.outputs import Outputs
from hfgen.pipelines.drawing import grid, save_animation, to_bytes, to_image
from hfgen.pipelines.image import ClassId
from hfgen.runtime.randomness import numbered_generators

STRIP = 8
"""The views in a strip, and in a set of depth maps."""


def geometry_images(pipeline: Any, ws: Tensor, size: int, **camera: Tensor) -> tuple[Tensor, Tensor]:
    """In the models' range: depth, from white at the front to black behind and where nothing is; and normals."""
    depth, opacity, normals = pipeline.geometry(ws, size, **camera)
    prior = pipeline.generator.prior
    nearness = (sum(prior.radius) / 2 + prior.extent - depth) / (2 * prior.extent)
    return 2 * nearness * opacity - 1, normals[:, [1, 2, 0]] * opacity


def contact_sheet(pipeline: Any, seed: int) -> Image.Image:
    """An identity in each row: from five sides, and then its depth from three."""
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
    names = ["orbit.gif", "strip.png", "depth/cameras.csv", *(f"depth/{index}.png" for index in range(STRIP))]
    outputs = Outputs(out, [*names, "mesh.ply"] if mesh_resolution else names, "views", overwrite)
    first_class = ClassId(0) if pipeline.num_classes else None
    ws = pipeline.styles(1, label or first_class, truncation_psi, numbered_generators([0], seed))
    mesh = pipeline.mesh(ws, mesh_resolution, threshold) if mesh_resolution else None
    write_views(pipeline, ws, outputs, frames)
    if mesh is not None:
        with outputs.writing("mesh.ply") as draft:
            mesh.export(draft, "ply")
    outputs.remove_earlier()  # the mesh of another object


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
    enlarged = [image.resize((zoom * side,) * 2, Image.Resampling.NEAREST) for image in images]
    save_animation(enlarged, outputs, "orbit.gif", 25)

    few = pipeline.orbit(STRIP)
    depth, normals = geometry_images(pipeline, ws, min(side, 256), **few)
    for index, values in enumerate(depth[:, 0].cpu().numpy()):
        with outputs.writing(f"depth/{index}.png") as draft:
            Image.fromarray(((values + 1) * 32767.5).clip(0, 65535).astype(np.uint16)).save(draft, "png")
    lines = [
        f"{index}.png,{yaw:.6f},{pitch:.6f}\n" for index, (yaw, pitch) in enumerate(zip(*few.values(), strict=True))
    ]
    with outputs.writing("depth/cameras.csv") as draft:
        draft.write_text("file_name,yaw,pitch\n" + "".join(lines))
    tiles = [*pipeline(ws=ws, **few).images, *map(to_image, to_bytes(depth)), *map(to_image, to_bytes(normals))]
    pixels = [np.asarray(tile.convert("RGB").resize(tiles[-1].size, Image.Resampling.LANCZOS)) for tile in tiles]
    with outputs.writing("strip.png") as draft:
        grid(np.stack(pixels), STRIP, min_side=96).save(draft, "png")
