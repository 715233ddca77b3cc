"""Measure fields on climate data: python benchmarks/fields.py climate FOLDER | memory [--help]

`climate` trains on A1B_north_america.nc of SciTools/iris-sample-data, and reconstructs the last 80 years of
E1_north_america.nc from 30 stations. `memory` is the peak of reading a series of NetCDF files for training.
"""

import argparse
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import xarray
from memory import peak_gib

import hfgen
from hfgen.data.loader import AUTO_BYTES, Loader
from hfgen.diffusionpde.data.dataset import open_fields
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.metrics import INTERVAL
from hfgen.diffusionpde.posterior.problem import Problem

STATIONS, NOISE, YEARS = 30, 0.1, 80
SIDE, FRAMES = 256, 256
"""Of each file in `memory`, which makes it 64 MiB."""


def climate(options: argparse.Namespace, root: Path) -> None:
    """Each year gets two samples from opposite noise. Their mean has no sampling error if the posterior is Gaussian,
    and with the same stations in all years, their distances give each node's spread."""
    paths = [Path(options.folder, f"{name}_north_america.nc") for name in ("A1B", "E1")]
    duration = {"train.steps": options.steps} if options.steps else {"train.minutes": 5}
    settings = {"data.source": paths[0], "run.dir": root / "run", "log.trackers": []} | duration
    pipe = hfgen.AutoPipeline.from_pretrained(options.model or hfgen.train("diffusionpde", None, settings))
    pipe.set_progress_bar_config(disable=True)
    known, truths = (xarray.load_dataset(path).air_temperature.values.astype(float) for path in paths)
    width, known, truths = known.shape[2], known.reshape(len(known), -1), truths[-YEARS:].reshape(YEARS, -1)
    random = np.random.default_rng(options.seed)
    nodes = random.choice(known.shape[1], STATIONS, replace=False)
    readings = truths[:, nodes] + NOISE * random.standard_normal((YEARS, STATIONS))

    def report(name: str, means: np.ndarray, std: np.ndarray) -> None:
        errors = np.abs(means - truths)
        print(f"{name}: RMSE {np.sqrt(np.mean(errors**2)):.4f} K, coverage {np.mean(errors <= INTERVAL * std):.3f}")

    usual, covariance = known.mean(0), np.cov(known.T)
    gain = np.linalg.solve(covariance[np.ix_(nodes, nodes)] + NOISE**2 * np.eye(STATIONS), covariance[nodes])
    remaining = covariance.diagonal() - (gain * covariance[nodes]).sum(0)
    report("climatology", usual, known.std(0))
    report("Gaussian process", usual + (readings - usual[nodes]) @ gain, np.sqrt(remaining))

    def opposite(problem: Problem, *shape: int, normal: Any = Problem.normal) -> torch.Tensor:
        noise = normal(problem, *shape)[0]
        return torch.stack([noise, -noise])

    pairs, start = [], time.process_time()
    with mock.patch.object(Problem, "normal", opposite):
        for year, values in enumerate(readings):
            seen = hfgen.Observation.points("air_temperature", *np.divmod(nodes, width), values, NOISE)
            pairs.append(pipe(seen, generator=pipe.generators(2, year)).samples.reshape(2, -1))
    report("default sampler", np.mean(pairs, 1), np.sqrt(np.var(pairs, 1).mean(0)))
    print(f"{(time.process_time() - start) / (2 * YEARS):.1f} CPU-seconds a sample")


def memory(options: argparse.Namespace, root: Path) -> None:
    """All files are links to one. Each process draws as many samples as the cache can hold."""
    values = np.random.default_rng(0).standard_normal((FRAMES, SIDE, SIDE), np.float32)
    data = xarray.Dataset({"t": (("time", "y", "x"), values)}, {"time": np.arange(FRAMES)})
    data.to_netcdf(root / "one.nc", encoding={"t": {"chunksizes": (1, SIDE, SIDE)}})
    for factor, cache in ((1, "auto"), (1, "false"), (10, "auto")):
        (folder := root / f"{factor}-{cache}").mkdir()
        for number in range(factor * AUTO_BYTES // values.nbytes):
            (folder / f"{number}.nc").hardlink_to(root / "one.nc")
        peak = peak_gib(__file__, "read", folder, "--cache", cache, home=root)
        print(f"{factor * AUTO_BYTES >> 30} GiB of files, data.cache={cache}: {peak:.2f} GiB", flush=True)


def read(options: argparse.Namespace, root: Path) -> None:
    with Loader(open_fields(FieldDataSettings(source=options.folder, cache=options.cache)), 0, 16) as loader:
        for _ in islice(loader, AUTO_BYTES // (16 * 4 * SIDE**2)):
            pass


def main() -> None:
    parts = {"climate": climate, "memory": memory, "read": read}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, help="read is what memory measures")
    parser.add_argument("folder", nargs="?", default=".", help="with the NetCDF files")
    parser.add_argument("--model", help="a prior over A1B, instead of training one")
    parser.add_argument("--steps", type=int, help="of training (default: 5 minutes)")
    parser.add_argument("--seed", type=int, default=0, help="of the stations (default: 0)")
    parser.add_argument("--cache", default="auto", help="data.cache, for read")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        parts[options.part](options, Path(root))


if __name__ == "__main__":
    main()
