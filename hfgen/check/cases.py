"""A method's cases: a few steps of its quickstart on the fast and on the plain path, and a batch of samples."""

import json
import logging
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import metadata
from io import StringIO
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import median
from typing import Any

import torch

from hfgen import __version__
from hfgen.check.report import Case, Machine
from hfgen.config.text import Values, find_config, read_config
from hfgen.pipelines.auto import AutoPipeline
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.sampling import default_batch_size, generate
from hfgen.registry import find_method
from hfgen.run_folder.folder import RunFolder
from hfgen.runtime import hardware, kernels
from hfgen.runtime.precision import HALF_TOLERANCE, choose_precision, difference, full_precision
from hfgen.runtime.world import World
from hfgen.training.fast.checks import TOLERANCE
from hfgen.training.fast.path import PIECES, read_findings
from hfgen.training.fast.trial import faint_parameters, fill_with_noise, seconds_of
from hfgen.training.launch import train

SHORT: Values = {"train.steps": 8, "log.every": 1, "log.preview_every": 0, "log.trackers": [], "sampler.steps": 2}
PLAIN: Values = {"train.precision": "fp32", "train.kernels": False, "train.graphs": False, "train.compile": False}
_SAMPLING_CALLS = 5
"""The last is timed. By then, every network has its graph."""


def this_machine() -> Machine:
    device = World().device
    software = {"hfgen": __version__, "Python": platform.python_version(), "torch": str(torch.__version__)}
    software |= {
        name: found.version for name in ("triton", "accelerate") for found in metadata.distributions(name=name)
    }
    if device.type == "cuda":
        software |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    software[platform.system()] = f"{platform.release()} {platform.machine()}"
    precision = choose_precision("auto", device)
    return Machine(hardware.device_name(device), precision, software, device.type != "cpu", device.type == "cuda")


def run(method: str, compiles: bool, scratch: Path) -> Iterator[Case]:
    device = World().device
    precision = choose_precision("auto", device)
    # Each piece is asked for by name, so that it is timed but not left out for being slow on so small a network.
    fast: Values = {
        "train.precision": precision,
        "train.kernels": True,
        "train.graphs": True,
        "train.compile": compiles,
    }
    if compiles and "model.channel_mult" in read_config(find_config("quickstart", method)):
        fast["model.channel_mult"] = [1]  # few kinds of block
    folder = _train(method, scratch / "fast", fast)
    pieces = list(_pieces(method, folder))
    if compiles:
        yield from (case for case in pieces if case.case == "compile" or not case.ok)
        return
    yield from pieces
    is_exact = precision == "fp32" and not (folder / "stages").exists()  # later stages start from trained weights
    yield _training(method, folder, _train(method, scratch / "plain", PLAIN), TOLERANCE if is_exact else HALF_TOLERANCE)
    if isinstance(pipeline := AutoPipeline.from_pretrained(folder), ImagePipeline):
        yield _sampling(method, pipeline, device, TOLERANCE if precision == "fp32" else HALF_TOLERANCE)


def _train(method: str, folder: Path, overrides: Values) -> Path:
    known = dict(find_method(method).schema.entries())
    short = {key: value for key, value in SHORT.items() if key in known}
    hardware.reset_peak_memory(World().device)
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        return train(method, "quickstart", short | overrides | {"run.dir": str(folder)})


def _pieces(method: str, folder: Path) -> Iterator[Case]:
    """What the run and its stages found when they checked their own first batch."""
    runs = {f"{method}/{stage.name}": stage for stage in sorted(folder.glob("stages/*"))} | {method: folder}
    for name, path in runs.items():
        for findings in read_findings(RunFolder(path).fast_path).values():
            for piece in (piece for piece in PIECES if piece in findings.differences or piece in findings.failed):
                error, reason = findings.differences.get(piece), findings.failed.get(piece, "")
                plain, fast = (1000 * t for t in findings.seconds[piece]) if piece in findings.seconds else (None, None)
                yield Case(name, piece, not reason, error, plain, fast, note=reason)


def _training(method: str, fast: Path, plain: Path, tolerance: float) -> Case:
    """The first losses must agree. Rounding grows in the later ones, which need only be finite."""
    ours, theirs = (_metrics(folder) for folder in (fast, plain))
    case = Case(method, "training", False, peak_memory_gib=ours[-1]["peak_memory_gib"])
    case.plain_ms, case.fast_ms = (1000 * median(row["sec_per_step"] for row in rows[1:]) for rows in (theirs, ours))
    if any(row["loss"] is None for row in (*ours, *theirs)) or ours[-1]["skipped_updates"] >= len(ours):
        case.note = "a loss, or every gradient, is not finite"
    else:
        case.difference = abs(ours[0]["loss"] - theirs[0]["loss"]) / max(1, abs(theirs[0]["loss"]))
        case.ok = case.difference <= tolerance
    return case


def _metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in RunFolder(folder).metrics.read_bytes().splitlines()]


def _sampling(method: str, pipeline: ImagePipeline, device: torch.device, tolerance: float) -> Case:
    torch.manual_seed(0)
    fill_with_noise(faint_parameters(pipeline.networks()))
    size, images = default_batch_size(pipeline.to(device)), []

    def milliseconds(calls: int) -> float:
        def draw() -> None:
            (batch,) = generate(pipeline, size, 0, range(pipeline.num_classes), size)
            images.append(torch.from_numpy(batch.images) - 127.5)

        return 1000 * [seconds_of(draw, device) for _ in range(calls)][-1]

    with full_precision(device), kernels.allowed(False):
        plain = milliseconds(2)
    hardware.reset_peak_memory(device)
    with _warnings() as fallbacks, pipeline.accelerated():
        fast = milliseconds(_SAMPLING_CALLS)
    error, peak = difference(images[-1], images[0]), hardware.peak_memory(device) / 2**30
    ok, note = error <= tolerance and not fallbacks, fallbacks[0].getMessage() if fallbacks else ""
    return Case(method, "sampling", ok, error if math.isfinite(error) else None, plain, fast, peak, note)


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    handler, logger = BufferingHandler(capacity=1000), logging.getLogger("hfgen")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
