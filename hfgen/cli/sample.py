"""`hfgen sample`"""

import argparse
import sys
from pathlib import Path
from typing import Any

from hfgen.cli.options import MODEL_HELP, add_device, add_overwrite, add_sampling, positive, sampling_arguments


def add_parser(commands: Any) -> None:
    description = "Generate images. Sample i depends on the seed and i alone; under accelerate launch, too."
    parser = commands.add_parser("sample", help="generate images", description=description)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--out", type=Path, required=True, help="a folder for PNG files, or a .npz file")
    parser.add_argument("--num", type=positive, default=16, help="how many (default: 16)")
    parser.add_argument("--classes", default="all", help="all, or ids and names such as 3,7 or cat; taken in turn")
    add_overwrite(parser)
    add_device(parser)
    add_sampling(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from hfgen.pipelines.auto import AutoPipeline
    from hfgen.pipelines.image import ImagePipeline
    from hfgen.pipelines.sampling import sample_to
    from hfgen.runtime.hardware import inference_world

    world = inference_world(options.device)
    pipeline = AutoPipeline.from_pretrained(options.model).to(world.device)
    out, sampler = options.out.expanduser(), sampling_arguments(options)
    sampler["overwrite"] = options.overwrite
    if isinstance(pipeline, ImagePipeline):
        classes = pipeline.parse_classes(options.classes)
        with pipeline.accelerated(sampler.pop("precision", "auto")):
            sample_to(out, pipeline, options.num, options.seed, classes, world, options.batch_size, **sampler)
    else:
        world.on_main(lambda: pipeline.save_samples(out, options.num, options.seed, options.batch_size, **sampler))
    if world.is_main:
        if (out / "grid.png").exists():
            print(f"An overview is in {options.out / 'grid.png'}", file=sys.stderr)
        print(options.out)
