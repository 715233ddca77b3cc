"""`hfgen predict`"""

import argparse
import sys
from pathlib import Path
from typing import Any

from hfgen.cli.options import MODEL_HELP, add_device, add_overwrite, positive
from hfgen.errors import UserError

_MAX_FILES = 10_000


def add_parser(commands: Any) -> None:
    description = "Continue the end of a clip in many ways. Future i depends on the seed and i alone."
    parser = commands.add_parser("predict", help="continue a clip of motion", description=description)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("clip", metavar="CLIP", help="a BVH, .npy or .npz file, or anything that data.source takes")
    parser.add_argument("settings", nargs="*", default=[], metavar="data.key=value", help="how to read the clip")
    parser.add_argument("--out", type=Path, required=True, help="a .bvh or .npz file; an animation goes beside it")
    parser.add_argument("--num", type=positive, help="how many futures (default: 50 in a .npz, and one .bvh)")
    parser.add_argument("--frames", type=positive, help="how long they are (default: as in training)")
    parser.add_argument("--behaviour", metavar="CLIP", help="one future, which does what this clip does from its start")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument("--steps", type=positive, help="sampling steps (default: the model's)")
    rigid = "keep bone lengths and join on smoothly (default: the model's; always for a .bvh)"
    parser.add_argument("--rigid", action=argparse.BooleanOptionalAction, help=rigid)
    add_overwrite(parser)
    add_device(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    out = options.out.expanduser()
    if out.suffix.lower() not in (".bvh", ".npz") or out.is_dir():
        raise UserError(f"--out {out} should be a file that ends in .bvh or .npz.")
    if options.behaviour and (options.num or options.steps):
        raise UserError("--behaviour gives one future and draws no noise, so leave --num and --steps out.")
    as_bvh = out.suffix.lower() == ".bvh"
    if as_bvh and options.rigid is False:
        raise UserError("The bones of a BVH file are rigid. Leave --no-rigid out, or write a .npz file.")
    count, animation = options.num or (1 if as_bvh else 50), out.with_suffix(".gif")
    if as_bvh and count > _MAX_FILES:
        raise UserError(f"--num {count} would write as many BVH files, and the limit is {_MAX_FILES:,}. Lower it.")
    files = [out.with_stem(f"{out.stem}-{index}") for index in range(count)] if as_bvh and count > 1 else [out]
    sources = {Path(source).expanduser().resolve() for source in (options.clip, options.behaviour) if source}
    if clashes := [file for file in files if file.resolve() in sources]:
        raise UserError(f"--out {out} would overwrite the clip {clashes[0]}. Choose another name.")

    from hfgen.belfusion.pipeline import BeLFusionPipeline
    from hfgen.belfusion.prediction import open_clip, predict, save_animation, save_arrays, save_bvh
    from hfgen.config.text import parse_overrides
    from hfgen.outputs import Outputs
    from hfgen.runtime.hardware import inference_world

    outputs = Outputs.beside([*files, animation], "futures", options.overwrite)
    device, settings = inference_world(options.device).device, parse_overrides(options.settings)
    pipeline = BeLFusionPipeline.from_pretrained(options.model).to(device)
    form, shared = pipeline.format, {"num_frames": options.frames, "rigid": as_bvh or options.rigid}
    clip, notes = open_clip(pipeline, options.clip, settings, slice(-form.observed_frames, None))
    if options.behaviour:
        source, more = open_clip(pipeline, options.behaviour, settings, slice(pipeline.source_frames(options.frames)))
        output = pipeline.transfer(source.positions, clip.positions, up_axis="y", **shared)
        notes += more
    else:
        output = predict(pipeline, clip, count, options.seed, num_inference_steps=options.steps, **shared)
    if pipeline.root_motion is None:
        notes.append("This model has no root motion, so its futures stay in place.")
    if as_bvh:
        notes += save_bvh([file.name for file in files], outputs, form, clip, output)
    else:
        save_arrays(out.name, outputs, form, clip, output)
    save_animation(animation.name, outputs, form, clip, output)
    for note in dict.fromkeys(notes):
        print(note, file=sys.stderr)
    print(*files, animation, sep="\n")
