"""`hfgen predict`"""

import argparse
import sys
from pathlib import Path
from typing import Any

from hfgen.cli.options import MODEL_HELP, add_device, add_overwrite, positive
from hfgen.errors import UserError


def add_parser(commands: Any) -> None:
    description = "Continue the end of a clip in many ways. Future i depends on the seed and i alone."
    parser = commands.add_parser("predict", help="continue a clip of motion", description=description)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("clip", metavar="CLIP", help="a BVH, .npy or .npz file, or anything that data.source takes")
    parser.add_argument("settings", nargs="*", default=[], metavar="data.key=value", help="how to read the clip")
    parser.add_argument("--out", type=Path, required=True, help="a .npz file; the animation is a .gif beside it")
    parser.add_argument("--num", type=positive, help="how many futures (default: 50)")
    parser.add_argument("--frames", type=positive, help="how long they are (default: as in training)")
    parser.add_argument("--behaviour", metavar="CLIP", help="one future, which does what this clip does from its start")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument("--steps", type=positive, help="sampling steps (default: the model's)")
    add_overwrite(parser)
    add_device(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    out = options.out.expanduser()
    if out.suffix.lower() != ".npz" or out.is_dir():
        raise UserError(f"--out {out} should be a file that ends in .npz.")
    if out.resolve() in (Path(source).expanduser().resolve() for source in (options.clip, options.behaviour) if source):
        raise UserError(f"--out {out} would overwrite the clip. Choose another name.")
    if options.behaviour and (options.num or options.steps):
        raise UserError("--behaviour gives one future and draws no noise, so leave --num and --steps out.")

    from hfgen.belfusion.pipeline import BeLFusionPipeline
    from hfgen.belfusion.prediction import open_clip, predict, save_futures
    from hfgen.config.text import parse_overrides
    from hfgen.outputs import Outputs
    from hfgen.runtime.hardware import inference_world

    outputs = Outputs.beside([out, out.with_suffix(".gif")], "futures", options.overwrite)
    device, settings = inference_world(options.device).device, parse_overrides(options.settings)
    pipeline = BeLFusionPipeline.from_pretrained(options.model).to(device)
    clip, notes = open_clip(pipeline, options.clip, settings, slice(-pipeline.format.observed_frames, None))
    if options.behaviour:
        source, more = open_clip(pipeline, options.behaviour, settings, slice(pipeline.source_frames(options.frames)))
        futures = pipeline.transfer(source.positions, clip.positions, options.frames, up_axis="y").futures
        notes += more
    else:
        sampling = {"num_frames": options.frames, "num_inference_steps": options.steps}
        futures = predict(pipeline, clip, options.num or 50, options.seed, **sampling)
    for note in dict.fromkeys(notes):
        print(note, file=sys.stderr)
    print(out, save_futures(out, outputs, pipeline, clip, futures), sep="\n")
