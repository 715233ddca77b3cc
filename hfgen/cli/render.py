"""`hfgen render`"""

import argparse
from pathlib import Path
from typing import Any

from hfgen.cli.options import MODEL_HELP, positive
from hfgen.errors import UserError


def add_parser(commands: Any) -> None:
    description = "Show one object of a 3-D model: orbit.gif, strip.png, depth maps in depth/, and mesh.ply."
    parser = commands.add_parser("render", help="orbit, depth maps and a mesh of a 3-D model", description=description)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--out", type=Path, required=True, help="a folder")
    parser.add_argument("--seed", type=int, default=0, help="the object of `hfgen sample`'s first picture (default: 0)")
    parser.add_argument("--classes", metavar="CLASS", help="its class, by id or name (default: the first)")
    parser.add_argument("--truncation", type=float, default=1.0, metavar="PSI", help="below 1, a more typical object")
    parser.add_argument("--frames", type=positive, default=60, help="of the orbit (default: 60)")
    parser.add_argument("--mesh-resolution", type=int, default=128, metavar="N", help="0 for no mesh (default: 128)")
    parser.add_argument(
        "--threshold", type=float, help="the density at the mesh's surface (default: by the scene's size)"
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    import torch

    from hfgen.files import replacing
    from hfgen.pipelines import views
    from hfgen.pipelines.auto import AutoPipeline
    from hfgen.pipelines.stylenerf import StyleNeRFPipeline
    from hfgen.randomness import derive_seed
    from hfgen.training.hardware import inference_world

    pipeline = AutoPipeline.from_pretrained(options.model).to(inference_world(options.device).device)
    if not isinstance(pipeline, StyleNeRFPipeline):
        raise UserError(f"{options.model} holds a {type(pipeline).__name__}, which has no shape. Use hfgen sample.")
    label = options.classes or (0 if pipeline.num_classes else None)
    ws = pipeline.styles(
        1, label, options.truncation, torch.Generator().manual_seed(derive_seed(options.seed, "sample", 0))
    )
    mesh = pipeline.mesh(ws, options.mesh_resolution, options.threshold) if options.mesh_resolution else None
    (out := options.out.expanduser()).mkdir(parents=True, exist_ok=True)
    views.write_views(pipeline, ws, out, options.frames)
    if mesh is not None:
        with replacing(out / "mesh.ply") as draft:
            mesh.export(draft, "ply")
    print(options.out)
