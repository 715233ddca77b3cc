"""Options that several commands share."""

import argparse
from typing import Any

MODEL_HELP = "a run folder, one of its checkpoints, a pipeline folder or a Hub id"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least 1")
    return int(text)


def numbers(text: str) -> list[float]:
    return [float(item) for item in text.split(",")]


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)")


def add_overwrite(parser: argparse.ArgumentParser, what: str = "files that are in the way") -> None:
    parser.add_argument("--overwrite", action="store_true", help=f"replace {what}")


def add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    group.add_argument("--seed", type=int, default=0, help="(default: 0)")
    group.add_argument("--steps", type=positive, help="sampling steps (default: the model's)")
    solvers = "heun, euler or multistep; for motion, ddim or ddpm (default: the model's)"
    group.add_argument("--solver", type=str.lower, help=solvers)
    group.add_argument("--guidance", type=float, metavar="W", help="the guidance scale (default: the model's; 1: none)")
    group.add_argument("--negative-prompt", metavar="TEXT", help="what guidance leads away from")
    group.add_argument("--image-guidance", type=float, metavar="W", help="guidance on a conditioning image (1: none)")
    group.add_argument("--guide", metavar="MODEL", help="guide by this model, and not by withholding the class")
    group.add_argument(
        "--guidance-interval", type=numbers, metavar="LOW,HIGH", help="guide only at these noise levels or times"
    )
    group.add_argument("--truncation", type=float, metavar="PSI", help="for a GAN: below 1, more typical images")
    group.add_argument("--noise-mode", choices=["const", "random", "none"], help="for a GAN (default: const)")
    group.add_argument("--batch-size", type=positive, help="(default: by the image's size and the device)")
    precisions = ["auto", "bf16", "fp16", "fp32"]
    group.add_argument("--precision", choices=precisions, help="of a model of images (default: half, on a GPU)")


def sampling_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The pipeline's keyword arguments, for those options that were given."""
    arguments = {
        "num_inference_steps": options.steps,
        "solver": options.solver,
        "guidance_scale": options.guidance,
        "negative_prompt": options.negative_prompt,
        "image_guidance_scale": options.image_guidance,
        "guide": options.guide,
        "guidance_interval": options.guidance_interval,
        "truncation_psi": options.truncation,
        "noise_mode": options.noise_mode,
        "precision": options.precision,
    }
    return {name: value for name, value in arguments.items() if value is not None}


def add_scoring(parser: argparse.ArgumentParser, default_metrics: str | None, required: bool) -> None:
    group = parser.add_argument_group("scoring")
    metrics = "fd, kid, precision, recall, density, coverage, is, memorization, psnr, ppl; other models have more"
    features = "dinov2-small (default), dinov2-large, inception, pixels, or a transformers vision model"
    features += "; for motion: kinetic (default), behaviour, or another motion model"
    group.add_argument("--data", metavar="SOURCE", required=required, help="the data to compare with")
    default = default_metrics or "fd and kid for images; all for fields and motion"
    group.add_argument("--metrics", nargs="+", default=[default_metrics or ""], help=f"{metrics} (default: {default})")
    group.add_argument("--features", help=features)
    count = "how many images (default: 50,000 on a GPU, 1,000 on a CPU), or fields or futures for each case"
    group.add_argument("--num", type=positive, help=count)
    group.add_argument("--json", action="store_true", help="print JSON")
    group.add_argument("settings", nargs="*", default=[], metavar="data.key=value", help="how to read the data")
    add_device(parser)
    add_sampling(parser)


def scoring_arguments(options: argparse.Namespace) -> dict[str, Any]:
    stray = [item for item in options.metrics if "=" in item]  # settings that directly follow the metrics
    return {
        "data": options.data,
        "metrics": ",".join(item for item in options.metrics if item not in stray),
        "overrides": options.settings + stray,
    }


def counting_arguments(options: argparse.Namespace) -> dict[str, Any]:
    return {"num": options.num, "seed": options.seed, "batch_size": options.batch_size}
