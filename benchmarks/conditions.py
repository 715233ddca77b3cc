"""What each condition adds to a training step: python benchmarks/conditions.py [--method NAME] [key=value ...]

Automatically sized runs on the same random 32×32 images take their steps in turn, so that other load on the machine
falls on all alike. A step is timed with its data loading, in CPU seconds or, on a GPU, by the clock. Every image and
caption has been cached before.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch

import hfgen
from hfgen.config.text import parse_overrides
from hfgen.data.loader import Loader
from hfgen.training.trainer import Trainer

CASES: dict[str, dict[str, Any]] = {
    "none": {"data.conditional": False},
    "pairs": {"data.conditions": ["image"]},
    "upscale": {"data.conditions": ["image"], "data.task": "upscale"},
    "inpaint": {"data.conditions": ["image"], "data.task": "inpaint"},
    "pooled text": {"data.conditions": ["captions"], "model.text_input": "pooled"},
    "cross-attention": {"data.conditions": ["captions"], "model.text_input": "cross"},
}
COUNT, WARM_UP = 64, 6


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time()


def measure(trainers: list[Trainer], rounds: int) -> list[list[float]]:
    seconds: list[list[float]] = [[] for _ in trainers]
    with contextlib.ExitStack() as stack:
        loaders = [iter(stack.enter_context(Loader(own.dataset, 0, own.settings.train.batch_size))) for own in trainers]
        for _ in range(WARM_UP + rounds):
            for trainer, loader, times in zip(trainers, loaders, seconds, strict=True):
                began, clock = now(), trainer.state.clock
                trainer.before_step(clock.progress)
                trainer.step(next(loader), clock.progress)
                times.append(now() - began)
                clock.step += 1
    return [times[WARM_UP:] for times in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", default="flow")
    parser.add_argument("--rounds", type=int, default=60)
    options, settings = parser.parse_known_args()
    trainers: list[Trainer] = []
    seconds: list[list[float]] = []

    def start(folder: Path) -> None:
        """In place of its loop, each run starts the next one, and the last one steps them all."""
        if len(trainers) == len(CASES):
            seconds.extend(measure(trainers, options.rounds))
            return
        name = list(CASES)[len(trainers)]
        shared = {
            "data.source": folder / "data.npz",
            "run.dir": folder / name,
            "train.steps": 10**6,
            "log.trackers": [],
        }
        hfgen.train(
            options.method, overrides=shared | {"log.preview_every": 0} | CASES[name] | parse_overrides(settings)
        )

    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        images, partners = np.random.default_rng(0).integers(0, 256, (2, COUNT, 32, 32, 3), np.uint8)
        captions = [f"the image with the number {number}" for number in range(COUNT)]
        np.savez(Path(scratch, "data.npz"), images=images, conditioning_images=partners, text=captions)

        def train(trainer: Trainer) -> None:
            trainers.append(trainer)
            start(Path(scratch))

        with mock.patch.object(Trainer, "train", train):
            start(Path(scratch))
    for name, times in zip(CASES, seconds, strict=True):
        cost = median(own / plain for own, plain in zip(times, seconds[0], strict=True)) - 1
        print(f"{name:<16} {1000 * median(times):6.1f} ms  {cost:+.1%}")


if __name__ == "__main__":
    main()
