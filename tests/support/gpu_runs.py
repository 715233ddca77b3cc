"""Tiny runs on a GPU, and what they make it do. For code that `Device.run` calls."""

import json
import math
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch

import hfgen
from hfgen.training.trainer import Trainer
from support import runs

SETTINGS = {"train.steps": 5, "train.batch_size": 4, "train.micro_batch": 2, "train.threads": 1}
SETTINGS |= {"checkpoint.every": 3, "checkpoint.keep": 0, "log.every": 1, "log.preview_every": 0, "log.trackers": []}
PLAIN = {"train.precision": "fp32", "train.kernels": False, "train.graphs": False, "train.compile": False}
SMALLEST = {"data.resolution": 4, "model.channel_mult": [1], "model.num_blocks": 0, "train.steps": 3}
SMALLEST |= {"train.batch_size": 2, "train.micro_batch": 1, "method.augment": 0}
"""A U-Net that is quick even in Triton's interpreter."""


def is_simulated():
    return hasattr(torch, "sim")


def train(method="edm", folder="run", *changes):
    """Triton's interpreter is slow, so on a simulated GPU the kernel is off unless a case asks for it."""
    settings = SETTINGS | {"run.dir": str(folder)} | ({"train.kernels": False} if is_simulated() else {})
    for change in changes:
        settings |= change
    folder = hfgen.train(method, runs.tiny_config(getattr(method, "name", method)), settings)
    rows = runs.metrics(folder)
    assert all(math.isfinite(row["loss"]) for row in rows), "a loss is not finite"
    assert rows[-1]["skipped_updates"] < len(rows), "every update was skipped"
    return folder


def log(folder="run"):
    return "".join(path.read_text() for path in sorted(Path(folder).rglob("log.txt")))


def fallbacks(folder="run"):
    return [line for line in log(folder).splitlines() if " is unavailable (" in line or "unchecked" in line]


def findings(folder="run"):
    (found,) = json.loads(Path(folder, "fast_path.json").read_text()).values()
    return found


@contextmanager
def watching():
    """The simulator's counts. Of a real GPU only the waits are known, and only CUDA reports those."""
    if is_simulated():
        from support import simulated_device as sim

        with sim.watching() as seen:
            yield seen
        return
    seen = SimpleNamespace(waits=Counter(), launches=None, replayed=None)
    report_waits = torch.cuda.set_sync_debug_mode if torch.cuda.is_available() else lambda mode: None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report_waits("warn")
        try:
            yield seen
        finally:
            report_waits("default")
    seen.waits.update((found.filename, found.lineno) for found in caught if "synchronizing" in str(found.message))


@contextmanager
def watching_steps():
    """What each step does, with the method's `before_step`."""
    steps, prepare, step = [], Trainer.before_step, Trainer.step

    def watched_prepare(trainer, progress):
        trainer.batches.keep_pace()  # which waits on purpose, for earlier steps
        with watching() as trainer.prepared:
            prepare(trainer, progress)

    def watched_step(trainer, *arguments):
        with watching() as seen:
            metrics = step(trainer, *arguments)
        seen.waits += trainer.prepared.waits
        steps.append(seen)
        return metrics

    Trainer.before_step, Trainer.step = watched_prepare, watched_step
    try:
        yield steps
    finally:
        Trainer.before_step, Trainer.step = prepare, step


def names(counts):
    return {name for name, _ in counts}
