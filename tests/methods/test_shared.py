"""What the loop promises, for every method that has a `support/tiny/<method>.yaml`.

Such a config trains in a moment at a batch of 8, has no dropout, and has a large `optim.eps`.
"""

import shutil
from pathlib import Path

import pytest

import hfgen
from hfgen.config.schema import show
from support import runs, tape

CONFIGS = {path.stem: path for path in sorted((runs.ROOT / "tests/support/tiny").glob("*.yaml"))}
SETTINGS = {
    "train.steps": 5,
    "train.batch_size": 8,
    "train.micro_batch": 2,
    "train.threads": 1,
    "checkpoint.every": 2,
    "checkpoint.keep": 0,
    "log.every": 1,
    "log.preview_every": 0,
    "log.trackers": [],
}


@pytest.fixture(scope="module", params=CONFIGS)
def finished(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return request.param, hfgen.train(request.param, CONFIGS[request.param], SETTINGS | {"run.dir": str(folder)})


def test_a_resumed_run_equals_an_unbroken_one(finished):
    method, whole = finished
    shutil.copytree(whole, "run")
    for step in (4, 5):
        shutil.rmtree(Path("run/checkpoints", f"step-{step:08d}"))
    hfgen.train(method, CONFIGS[method], SETTINGS | {"run.dir": "run"})
    runs.assert_identical(whole, "run")
    assert [row["step"] for row in runs.metrics()] == [1, 2, 3, 4, 5]


def test_phases_that_call_themselves_static_can_be_replayed(finished, monkeypatch):
    method, whole = finished
    tape.install(monkeypatch.setattr)
    hfgen.train(method, CONFIGS[method], SETTINGS | {"run.dir": "run"})
    assert "No CUDA graph" not in Path("run/log.txt").read_text()
    runs.assert_same_up_to_rounding(whole, "run")


def test_two_processes_reach_the_weights_of_one(finished):
    method, whole = finished
    settings = [f"{key}={show(value)}" for key, value in SETTINGS.items()]
    script = runs.ROOT / "train_scripts" / f"train_{method}.py"
    runs.run([*runs.launcher(2), script, "--config", CONFIGS[method], "run.dir=run", *settings])
    runs.assert_same_up_to_rounding(whole, "run")
