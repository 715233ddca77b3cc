"""Small field datasets in the published layouts, and a prior whose posterior needs no training."""

import json
from pathlib import Path

import numpy as np

from hfgen.data.scan import Scan
from hfgen.diffusionpde.data.dataset import open_fields
from hfgen.diffusionpde.data.settings import FieldDataSettings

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
