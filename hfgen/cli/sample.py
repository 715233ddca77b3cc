"""`hfgen sample`"""

import argparse
from pathlib import Path
from typing import Any


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "sample", help="generate pictures", description="Generate pictures. Sample i depends on the seed and i alone."
    )
    parser.add_argument("model", metavar="MODEL", help="a run folder, a pipeline folder or a Hub id")
    parser.add_argument("--out", type=Path, required=True, help="a folder for PNG files, or a .npz file")
    parser.add_argument("--num", type=_positive, default=16, help="how many (default: 16)")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument("--classes", default="all", help="all, or ids and names such as 3,7 or cat; taken in turn")
    parser.add_argument("--steps", type=_positive, help="sampling steps (default: the model's)")
    parser.add_argument("--guidance", type=float, help="the scale of classifier-free guidance (default: 1, none)")
    parser.add_argument("--batch-size", type=_positive, help="(default: by the picture's size and the device)")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from hfgen.pipelines.auto import AutoPipeline
    from hfgen.pipelines.sampling import sample_to
    from hfgen.training.hardware import choose_device

    pipeline = AutoPipeline.from_pretrained(options.model).to(choose_device(options.device))
    sampler = {"num_inference_steps": options.steps, "guidance_scale": options.guidance}
    sampler = {name: value for name, value in sampler.items() if value is not None}
    classes = pipeline.parse_classes(options.classes)
    sample_to(options.out.expanduser(), pipeline, options.num, options.seed, classes, options.batch_size, **sampler)
    print(options.out)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least 1")
    return int(text)
