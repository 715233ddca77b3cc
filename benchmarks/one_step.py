"""Time flow matching and TBSM: python benchmarks/one_step.py flow|tbsm|convert [--minutes M] [key=value ...]

flow     JiT-B/16 at 256×256: seconds a step, and the share of the device's measured matrix rate.
tbsm     The same network at 32 images a step, in the paper's three spaces, whose weights are random here.
convert  Train a flow on data.source, convert it, and compare the two models' scores and sampling speeds.

Settings are passed on to `hfgen.train`. Without a GPU, all networks are shrunk, so that the script can be tried.
"""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from speed import DEVICE, ON_GPU, matrix_rate, now
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import hfgen
from hfgen.config.text import Values, parse_overrides
from hfgen.diffusion.flow import Flow
from hfgen.diffusion.tbsm import TBSM
from hfgen.method import Method, Progress
from hfgen.pipelines.sampling import default_batch_size, generate
from hfgen.runtime.hardware import device_name

SIDE = 256 if ON_GPU else 32
JIT = {"arch": "jit", "size": "b" if ON_GPU else "xs", "patch_size": 16 if ON_GPU else 8}
QUIET = {"log.preview_every": 0, "log.trackers": []}
WARM_UP = 20 if ON_GPU else 2


def seconds_a_step(kind: type[Method], scratch: Path, steps: int, settings: Values) -> float:
    marks = []

    class Timed(kind):  # type: ignore[misc, valid-type]
        def before_step(self, progress: Progress) -> None:
            if progress.step in (WARM_UP, WARM_UP + steps):
                marks.append(now())
            super().before_step(progress)

    images = np.random.default_rng(0).integers(0, 256, (1000, SIDE, SIDE, 3), np.uint8)
    np.savez(scratch / "data.npz", images=images, labels=np.arange(1000))
    own = {"data.source": str(scratch / "data.npz"), "data.resolution": SIDE, "run.dir": str(scratch / "run")}
    own |= {f"model.{key}": value for key, value in JIT.items()} | QUIET
    hfgen.train(Timed, "jit-b16", own | {"train.steps": WARM_UP + steps + 1, "train.compile": ON_GPU} | settings)
    return (marks[1] - marks[0]) / steps


def time_flow(scratch: Path, options: argparse.Namespace, settings: Values) -> None:
    settings = {"train.batch_size": 128 if ON_GPU else 16} | settings
    step, batch = seconds_a_step(Flow, scratch, options.steps, settings), int(settings["train.batch_size"])
    config = hfgen.DiffusionTransformer.load_config(scratch / "run/pipeline/unet")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network = hfgen.DiffusionTransformer.from_config(config)
        network(torch.zeros(1, 3, SIDE, SIDE), torch.zeros(1)).sample.sum().backward()
    flops, rate = counter.get_total_flops(), matrix_rate()
    speed = f"{step:.3f} s a step, {batch / step:,.0f} images/s"
    share = f"{batch * flops / step / rate:.0%} of the {rate / 1e12:.2f} TFLOP/s of a large matrix product"
    print(f"flow, batch {batch}, {flops / 1e9:.2f} GFLOP an image: {speed}, {share}")


def random_spaces(scratch: Path) -> list[str]:
    """Folders that stand for ResNet-18, MAE-B and SigLIP2-B."""
    vit: Any = (
        {} if ON_GPU else {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    )
    widths = [64, 128, 256, 512] if ON_GPU else [8] * 4
    configs = {
        "resnet": transformers.ResNetConfig(
            layer_type="basic", depths=[2] * 4, hidden_sizes=widths, embedding_size=widths[0]
        ),
        "mae": transformers.ViTMAEConfig(**vit),
        "siglip": transformers.SiglipVisionConfig(image_size=256, **vit),
    }
    for name, config in configs.items():
        transformers.AutoModel.from_config(config).save_pretrained(scratch / name)
        preprocessing = {"size": getattr(config, "image_size", 224), "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (scratch / name / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return [str(scratch / name) for name in configs]


def time_tbsm(scratch: Path, options: argparse.Namespace, settings: Values) -> None:
    sizes = {"train.batch_size": 32} if ON_GPU else {"train.batch_size": 4, "tracker.width": 32, "tracker.depth": 1}
    settings = (
        {"method.spaces": random_spaces(scratch), "method.tracking": 0.5, "method.repulsion": 1} | sizes | settings
    )
    step = seconds_a_step(TBSM, scratch, options.steps, settings)
    print(f"tbsm, batch {settings['train.batch_size']}, three spaces with trackers: {step:.3f} s a step")


def convert(scratch: Path, options: argparse.Namespace, settings: Values) -> None:
    data = {"data.source": "builtin:fashion"} | {k: v for k, v in settings.items() if k.startswith("data.")}
    shared = data | QUIET | {"train.minutes": options.minutes}
    flow = hfgen.train("flow", overrides=shared | {"run.dir": str(options.keep / "flow")})
    start = {"run.dir": str(options.keep / "tbsm"), "run.init_from": str(flow)}
    speeds, scores = [], []
    for folder in (flow, hfgen.train("tbsm", overrides=shared | start | settings)):
        pipe = hfgen.AutoPipeline.from_pretrained(folder).to(DEVICE)
        size = default_batch_size(pipe)
        batches = generate(pipe, (24 if ON_GPU else 5) * size, 0, range(pipe.num_classes), size)
        with pipe.accelerated():
            list(islice(batches, 4))  # until the network is replayed as a graph
            began = now()
            speeds.append(sum(len(batch.images) for batch in batches) / (now() - began))
        result = hfgen.evaluate(pipe, data["data.source"], "fd", features=options.features, num=options.num)
        scores.append(f"fd {result.scores['fd']:.4g} at {speeds[-1]:,.0f} images/s")
    print(f"In {options.features}, the flow has {scores[0]}, and one step has {scores[1]}")


def main() -> None:
    jobs = {"flow": time_flow, "tbsm": time_tbsm, "convert": convert}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--steps", type=int, default=50 if ON_GPU else 5, help="timed steps")
    parser.add_argument("--minutes", type=float, default=3, help="convert: of each of the two runs")
    parser.add_argument("--features", default="dinov2-small", help="convert: where to score; not a training space")
    parser.add_argument("--num", type=int, default=10_000 if ON_GPU else 100, help="convert: samples to score")
    parser.add_argument("--keep", type=Path, help="convert: a folder in which to keep the two runs")
    options = parser.parse_intermixed_args()
    print(f"{device_name(DEVICE)}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        jobs[options.job](Path(scratch), options, parse_overrides(options.settings))


if __name__ == "__main__":
    main()
