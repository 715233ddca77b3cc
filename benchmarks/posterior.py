"""Measure the posterior samplers on Darcy flow: python benchmarks/posterior.py compare|memory [--help]

`compare` trains a prior, and scores the default sampler beside DiffusionPDE's rule at 2,000 steps. On a GPU that is at
128×128 with 500 sensors and 100 samples; on a CPU it is small. `memory` is the peak of `hfgen solve` at 128×128.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from memory import peak_gib

import hfgen
from hfgen.diffusionpde.physics import EQUATIONS

QUIET = {"log.preview_every": 0, "log.trackers": []}
SIDE, SENSORS = 128, 500
PUBLISHED = {"guidance_scale": 5000.0}
"""DiffusionPDE's ζ_u for that size."""


def compare(options: argparse.Namespace, root: Path) -> None:
    on_gpu = torch.cuda.is_available()
    sized = {"data.source": "builtin:darcy", "data.resolution": SIDE if on_gpu else 16, "data.subset": 10_000}
    sized |= {"method.symmetries": "all", "train.minutes": options.minutes or (30 if on_gpu else 1)}
    model = options.model or hfgen.train("diffusionpde", None, QUIET | sized | {"run.dir": str(root / "run")})
    pipeline = hfgen.AutoPipeline.from_pretrained(model)
    count, is_published = options.num or (100 if on_gpu else 4), pipeline.sample_shape[1:] == (SIDE, SIDE)

    def score(sampler: str, cases: int, **sampling: Any) -> tuple[dict[str, float], float]:
        settings = {"eval.sampler": sampler, "eval.cases": cases, "eval.sensors": SENSORS if is_published else None}
        start = time.perf_counter()  # the samples come back to the host, so the clock waits for the device
        result = hfgen.evaluate(pipeline, "builtin:darcy", num=count, overrides=settings, **sampling)
        return result.scores, (time.perf_counter() - start) / cases

    score("covariance", 1, num_inference_steps=1)  # warm up
    columns = ["relative_error_a", "relative_error_u", "coverage_a", "coverage_u", "sensor_misfit"]
    print(f"\n{count} samples a case, {options.cases} cases\n| sampler | {' | '.join(columns)} | seconds a case |")
    summaries = []
    for sampler, sampling in (("covariance", {}), ("diffusionpde", PUBLISHED if is_published else {})):
        scores, taken = score(sampler, options.cases, **sampling)
        error, coverage = scores["relative_error_u"], scores["coverage_u"]
        summaries.append(f"{sampler}: error {error:.3f} and coverage {coverage:.2f} of u, {taken:.1f} s a case")
        print(f"| {sampler} | {' | '.join(f'{scores[name]:.3f}' for name in columns)} | {taken:.1f} |", flush=True)
    print("; ".join(summaries))


def memory(options: argparse.Namespace, root: Path) -> None:
    """The network is the quickstart's, hardly trained. The covariance has its full rank of 512."""
    settings = {"data.resolution": SIDE, "data.subset": 1024, "train.steps": 4, "run.dir": str(root / "run")}
    model = options.model or hfgen.train("diffusionpde", "quickstart", QUIET | settings)
    random = np.random.default_rng(0)
    pressure = EQUATIONS["darcy"].draw(random, (SIDE, SIDE))[1]
    nodes = zip(*np.divmod(random.choice(SIDE**2, SENSORS, replace=False), SIDE), strict=True)
    lines = [f"u,{row},{col},{pressure[row, col]}" for row, col in nodes]
    (root / "sensors.csv").write_text("\n".join(["field,row,col,value", *lines]))
    solving = ["--sensors", root / "sensors.csv", "--noise", 1e-4, "--num", options.num or 4, "--out", root / "out.npz"]
    peak = peak_gib("-m", "hfgen", "solve", model, *solving, home=root)
    print(f"hfgen solve at {SIDE}×{SIDE} with {SENSORS} sensors: {peak:.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["compare", "memory"])
    parser.add_argument("--model", help="a prior over builtin:darcy, instead of training one")
    parser.add_argument("--minutes", type=float, help="of training (default: 30 on a GPU, 1 on a CPU)")
    parser.add_argument("--num", type=int, help="samples for each case (default: 100 to compare on a GPU, else 4)")
    parser.add_argument("--cases", type=int, default=1, help="(default: 1)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        (compare if options.part == "compare" else memory)(options, Path(root))


if __name__ == "__main__":
    main()
