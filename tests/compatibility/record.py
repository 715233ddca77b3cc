"""Record the current format and interface, for later versions to be tested against."""

import contextlib
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from safetensors.torch import save_file

import hfgen
from hfgen.files import FORMAT_VERSION
from hfgen.registry import METHODS, find_method
from hfgen.training.setup import Request

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from support import interface, runs, shapes, stock  # noqa: E402

SETTINGS = {"train.batch_size": 8, "train.threads": 1, "log.every": 1, "log.preview_every": 0, "log.trackers": []}
SETTINGS |= {"run.dir": "run", "train.steps": 2}


def tiny(method, changes=None):
    settings = Request.parse(find_method(method), runs.tiny_config(method), {}).settings
    has_width = "model.channels" in dict(settings.entries()) and "model.channels" not in settings.ignored_keys()
    narrow = {"model.channels": 4} if has_width else {}
    hfgen.train(method, runs.tiny_config(method), SETTINGS | narrow | (changes or {}))


def tuned(rank):
    stock.ddpm("base")
    stock.tune(lora__rank=rank, sampler__steps=2)
    shutil.rmtree("base")


RUNS = {method: partial(tiny, method) for method in METHODS} | {
    "edm-muon": lambda: tiny("edm", {"optim.name": "muon", "sampler.solver": "multistep", "sampler.steps": 4}),
    "flow-conditions": lambda: tiny("flow", shapes.settings("data")),
    "edm-diffusers": partial(tuned, 0),
    "edm-lora": partial(tuned, 2),
}


def record(name, archive):
    RUNS[name]()
    for checkpoints in Path("run").glob("stages/*/checkpoints"):  # closed stages are never read again
        shutil.rmtree(checkpoints)
    shutil.copytree(".", "saved", ignore=shutil.ignore_patterns("saved"))
    save_file({"sample": runs.draw(hfgen.AutoPipeline.from_pretrained("run")).contiguous()}, "saved/sample.safetensors")
    hfgen.train(name.partition("-")[0], "run/config.yaml", {"run.dir": "run", "train.steps": 4})
    Path("saved/losses.json").write_text(json.dumps([row["loss"] for row in runs.metrics()[2:]]))
    shutil.make_archive(archive.with_suffix(""), "zip", "saved")


for name in RUNS:
    if not (archive := HERE / f"format-{FORMAT_VERSION}/{name}.zip").exists():
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            record(name, archive)
if not (path := HERE / f"interface-{hfgen.__version__}.json").exists():
    entries = (f" {json.dumps(name)}: {json.dumps(items)}" for name, items in interface.current().items())
    path.write_text("{\n" + ",\n".join(entries) + "\n}\n")
