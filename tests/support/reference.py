import json
from functools import cache
from pathlib import Path

from safetensors.torch import load_file

from hfgen.pipelines.convert import convert

FOLDER = Path(__file__).parents[1] / "reference" / "edm"
NETWORKS = ["ddpmpp_edm", "ncsnpp_ve", "adm_vp", "adm_edm_2heads", "edm2"]
FACTS = json.loads((FOLDER / "facts.json").read_text())


@cache
def vectors(name):
    return load_file(FOLDER / f"{name}.safetensors")


def pipeline(name):
    pipe = convert(FOLDER / f"{name}.pkl")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def error(actual, expected):
    """The largest difference, relative to the largest expected value."""
    assert actual.shape == expected.shape
    return ((actual - expected).abs().max() / expected.abs().max()).item()
