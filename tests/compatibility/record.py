"""Record the current format and interface, for later versions to be tested against."""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.torch import save_file

import hfgen
from hfgen.files import FORMAT_VERSION
from hfgen.registry import METHODS, find_method
from hfgen.training.setup import Request

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from support import interface, runs  # noqa: E402

SETTINGS = {"train.batch_size": 8, "train.threads": 1, "log.every": 1, "log.preview_every": 0, "log.trackers": []}


def record(method, archive):
    tiny = Request.parse(find_method(method), runs.tiny_config(method), {}).settings
    has_width = "model.channels" in dict(tiny.entries()) and "model.channels" not in tiny.ignored_keys()
    narrow = {"model.channels": 4} if has_width else {}
    hfgen.train(method, runs.tiny_config(method), SETTINGS | narrow | {"run.dir": "run", "train.steps": 2})
    for checkpoints in Path("run").glob("stages/*/checkpoints"):  # closed stages are never read again
        shutil.rmtree(checkpoints)
    shutil.copytree("run", "saved/run")
    save_file({"sample": runs.draw(hfgen.AutoPipeline.from_pretrained("run")).contiguous()}, "saved/sample.safetensors")
    hfgen.train(method, "run/config.yaml", {"run.dir": "run", "train.steps": 4})
    Path("saved/losses.json").write_text(json.dumps([row["loss"] for row in runs.metrics()[2:]]))
    shutil.make_archive(archive.with_suffix(""), "zip", "saved")


for method in METHODS:
    if not (archive := HERE / f"format-{FORMAT_VERSION}/{method}.zip").exists():
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            record(method, archive)
if not (path := HERE / f"interface-{hfgen.__version__}.json").exists():
    entries = (f" {json.dumps(name)}: {json.dumps(items)}" for name, items in interface.current().items())
    path.write_text("{\n" + ",\n".join(entries) + "\n}\n")
