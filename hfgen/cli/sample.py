"""`hfgen sample`"""

import argparse
import sys
from pathlib import Path
from typing import Any

from hfgen.cli.options import MODEL_HELP, add_device, add_overwrite, add_sampling, numbers, positive, sampling_arguments
from hfgen.errors import UserError


def add_parser(commands: Any) -> None:
    description = "Generate images. Sample i depends on the seed and i alone; under accelerate launch, too."
    parser = commands.add_parser("sample", help="generate images", description=description)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--out", type=Path, required=True, help="a folder for PNG files, or a .npz file")
    parser.add_argument("--num", type=positive, help="how many (default: 16, or one for each image of a folder)")
    classes = "all, or ids and names such as 3,7 or cat; taken in turn (default: all, unless other inputs are given)"
    parser.add_argument("--classes", help=classes)
    group = parser.add_argument_group("inputs")
    group.add_argument("--prompt", action="append", default=[], metavar="TEXT", help="several are taken in turn")
    image = "the condition of a model that was trained with one; for any other, the image to edit"
    group.add_argument("--image", type=Path, metavar="FILE_OR_FOLDER", help=image)
    group.add_argument("--mask", type=Path, metavar="FILE_OR_FOLDER", help="white is repainted, and black is kept")
    strength = "the share of the steps that an edit takes (default: 0.8, or 1 with a mask)"
    group.add_argument("--strength", type=float, metavar="S", help=strength)
    group.add_argument("--numbers", type=_numbers, metavar="LIST", help="such as 0.5,2 or width=0.5,height=2")
    add_overwrite(parser)
    add_device(parser)
    add_sampling(parser)
    parser.set_defaults(run=run)


def _numbers(text: str) -> list[list[float]] | dict[str, float]:
    try:
        if "=" in text:
            return {name.strip(): float(value) for name, value in (item.rsplit("=", 1) for item in text.split(","))}
        return [numbers(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not like 0.5,2 or width=0.5,height=2") from None


def run(options: argparse.Namespace) -> None:
    from hfgen.pipelines.auto import AutoPipeline
    from hfgen.pipelines.image import ImagePipeline
    from hfgen.pipelines.sampling import sample_to
    from hfgen.pipelines.turns import Turns
    from hfgen.runtime.hardware import inference_world

    world = inference_world(options.device)
    pipeline = AutoPipeline.from_pretrained(options.model).to(world.device)
    out, sampler = options.out.expanduser(), sampling_arguments(options)
    sampler["overwrite"] = options.overwrite
    inputs = {"strength": options.strength, "numbers": options.numbers}
    sampler |= {name: value for name, value in inputs.items() if value is not None}
    image, mask = (path and path.expanduser() for path in (options.image, options.mask))
    turns = Turns.find(options.prompt, image, mask, out)
    count = options.num or (len(turns) if image and image.is_dir() else max(16, len(turns)))
    if isinstance(pipeline, ImagePipeline):
        is_steered = bool(turns) or options.numbers is not None
        classes = [] if is_steered and options.classes is None else pipeline.parse_classes(options.classes or "all")
        with pipeline.accelerated(sampler.pop("precision", "auto")):
            sample_to(out, pipeline, count, options.seed, classes, world, options.batch_size, turns=turns, **sampler)
    elif turns or any(value is not None for value in inputs.values()):
        raise UserError(f"This {type(pipeline).__name__} takes no prompt, image or numbers. Leave that option out.")
    else:
        world.on_main(lambda: pipeline.save_samples(out, count, options.seed, options.batch_size, **sampler))
    if world.is_main:
        if (out / "grid.png").exists():
            print(f"An overview is in {options.out / 'grid.png'}", file=sys.stderr)
        print(options.out)
