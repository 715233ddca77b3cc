"""Small field datasets in the published layouts, and a prior whose posterior needs no training."""

import json
from pathlib import Path

import numpy as np
import torch

from hfgen.config.schema import validate
from hfgen.data.scan import Scan
from hfgen.diffusionpde.data.dataset import open_fields
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.method import DiffusionPDE
from hfgen.diffusionpde.physics import cosine_field
from hfgen.method import Batch

random = np.random.default_rng(0)
A = np.where(random.random((20, 8, 12)) < 0.5, 3.0, 12.0)
U = 0.006 + 0.004 * random.standard_normal((20, 8, 12))
PAIRS = np.stack([A, U], axis=1)
MEAN, STD = [7.5, 0.006], [4.5, 0.004]


def fields(source, **settings):
    return open_fields(FieldDataSettings(source=str(source), **settings))


def samples(dataset):
    return np.concatenate([batch for batch, _ in Scan(dataset)])


def save_to_disk(folder, columns, mean=None, std=None, features=None, **options):
    import datasets

    datasets.Dataset.from_dict(columns, features).save_to_disk(str(folder), **options)
    if mean:
        Path(folder, "metadata.json").write_text(json.dumps({"name": "any", "stats": {"mean": mean, "std": std}}))
    return Path(folder)


def normalised(pairs=PAIRS):
    return 0.5 * (pairs - np.reshape(MEAN, (2, 1, 1))) / np.reshape(STD, (2, 1, 1))


SCIENCE = Path(__file__).parents[1] / "reference" / "science"
LAT, LON = np.arange(17.0, 9, -1), np.arange(0.0, 360, 30)


def smooth(count, grid=(8, 12), seed=0):
    """Independent smooth fields with a standard deviation of about 1."""
    random = np.random.default_rng(seed)
    return 3.4 * np.stack([cosine_field(random, grid) for _ in range(count)])


def weather(values=None, start=0, calendar="360_day", lat=LAT, lon=LON, name="t", units="K"):
    """Daily fields as an `xarray.Dataset`. By default, each frame holds its own number."""
    import xarray

    values = np.arange(start, start + 20.0)[:, None, None] + 1e-3 * U if values is None else values
    time = (
        "time",
        np.arange(len(values)),
        {"units": f"days since 2000-{1 + start // 30:02}-{1 + start % 30:02}", "calendar": calendar},
    )
    return xarray.Dataset(
        {name: (("time", "lat", "lon"), values, {"units": units})}, {"time": time, "lat": lat, "lon": lon}
    )


def untrained(source, **settings):
    """The pipeline of a run before its first step: with the data's normalisation and Gaussian."""
    given = {"data.source": str(source), "model.channels": 4, "model.channel_mult": [1], "model.num_blocks": 0}
    settings = validate(
        DiffusionPDE.schema, given | {"model.arch": "adm"} | {f"data.{key}": value for key, value in settings.items()}
    )
    dataset = open_fields(settings.data)
    method = DiffusionPDE(settings.model_copy(update={"data": dataset.settings}), dataset.info)
    method.calibrate(iter([Batch(torch.tensor(samples(dataset)), None, None)]))
    pipe = method.pipeline(dict(method.named_children()))
    pipe.set_progress_bar_config(disable=True)
    return pipe
