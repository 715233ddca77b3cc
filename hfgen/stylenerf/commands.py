"""`hfgen render`"""

import argparse
from pathlib import Path
from typing import Any

from hfgen.cli.options import MODEL_HELP, add_device, add_overwrite, positive
from hfgen.errors import UserError, with_article


def add_parser(commands: Any) -> None:
    description = "Show one object of a 3-D model: orbit.gif, strip.png, depth maps in depth/, and mesh.ply."
    parser = commands.add_parser("render", help="orbit, depth maps and a mesh of a 3-D model", description=description)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--out", type=Path, required=True, help="a folder")
    parser.add_argument("--seed", type=int, default=0, help="the object of `hfgen sample`'s first image (default: 0)")
    parser.add_argument("--classes", metavar="CLASS", help="its class, by id or name (default: the first)")
    parser.add_argument("--truncation", type=float, default=1.0, metavar="PSI", help="below 1, a more typical object")
    parser.add_argument("--frames", type=positive, default=60, help="of the orbit (default: 60)")
    parser.add_argument("--mesh-resolution", type=int, default=128, metavar="N", help="0 for no mesh (default: 128)")
    parser.add_argument(
        "--threshold", type=float, help="the density at the mesh's surface (default: by the scene's size)"
    )
    add_overwrite(parser)
    add_device(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from hfgen.pipelines.auto import AutoPipeline
    from hfgen.runtime.hardware import inference_world
    from hfgen.stylenerf.pipeline import StyleNeRFPipeline
    from hfgen.stylenerf.views import render_to

    pipeline = AutoPipeline.from_pretrained(options.model).to(inference_world(options.device).device)
    if not isinstance(pipeline, StyleNeRFPipeline):
        raise UserError(
            f"{options.model} holds {with_article(type(pipeline).__name__)}, which has no shape. Use hfgen sample."
        )
    render_to(
        options.out.expanduser(),
        pipeline,
        seed=options.seed,
        label=options.classes,
        truncation_psi=options.truncation,
        frames=options.frames,
        mesh_resolution=options.mesh_resolution,
        threshold=options.threshold,
        overwrite=options.overwrite,
    )
    print(options.out)
