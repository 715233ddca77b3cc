"""What every method in the registry promises. A config in `support/tiny/` keeps a method's share of this quick."""

import math
import shutil
import signal
from pathlib import Path

import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image

import hfgen
from hfgen.config.text import read_config, shipped_configs
from hfgen.registry import METHODS, find_method
from hfgen.training.setup import Request
from support import forks, runs, shapes, stand_ins

SETTINGS = {
    "run.dir": "run",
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
WITHIN_MICRO_BATCHES = ("tbsm", "stylegan2", "stylenerf")
"""These take statistics within a micro-batch, so its size is part of their recipe."""
CONDITIONED = "edm with conditions"
"""A further case: with classes, captions, pairs and numbers, and with noise on the pairs."""


class Case(str):
    """A method's name, with the settings of its runs."""

    settings = SETTINGS


def train(method, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return hfgen.train(method, runs.tiny_config(method), method.settings | changes)


def command(method, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return runs.script(method), "--config", runs.tiny_config(method), *runs.typed(method.settings | changes)


@pytest.fixture(scope="module", params=[*METHODS, CONDITIONED])
def finished(request, tmp_path_factory):
    method = Case(request.param.split()[0])
    if request.param == CONDITIONED:
        method.settings = SETTINGS | shapes.settings(tmp_path_factory.mktemp("data")) | {"method.condition_noise": 0.3}
    return method, train(method, run__dir=str(tmp_path_factory.mktemp(method)))


@pytest.mark.parametrize("method", METHODS)
def test_it_has_a_script_a_quickstart_a_page_and_help_for_every_key(method):
    assert f'train_script("{method}")' in runs.script(method).read_text()
    assert "quickstart" in shipped_configs(method) and find_method(method).name == method
    assert f"(docs/{method}.md)" in (runs.ROOT / "README.md").read_text()
    assert [key for key, field in find_method(method).schema.entries() if not field.description] == []


@pytest.mark.parametrize(
    ("method", "config"), [(method, name) for method in METHODS for name in shipped_configs(method)]
)
def test_every_shipped_config_has_a_dry_run_that_writes_nothing(method, config, capsys):
    stated = Request.parse(find_method(method), config, {}).settings
    overrides = stand_ins.for_recipe(stated, read_config(runs.tiny_config(method)))
    before = set(Path().rglob("*"))
    hfgen.train(method, config, overrides, dry_run=True)
    printed = capsys.readouterr().out
    assert "\nparameters  " in printed and f"\nmethod      {method}\n" in printed
    assert set(Path().rglob("*")) == before


def test_training_moves_the_weights_and_logs_every_step(finished):
    _, whole = finished
    early, late = runs.state(whole, 2), runs.state(whole, 5)
    trained = {key.split("/")[1].rpartition(".")[0] for key in late if key.startswith("optimizer")}
    assert sum(not torch.equal(early[f"model/{name}"], late[f"model/{name}"]) for name in trained) > len(trained) / 2
    assert [row["step"] for row in runs.metrics(whole)] == [1, 2, 3, 4, 5]
    assert all(row["loss"] is not None and row["skipped_updates"] == 0 for row in runs.metrics(whole))


def test_accumulation_changes_only_rounding(finished):
    method, whole = finished
    if method in WITHIN_MICRO_BATCHES:
        assert "8 = 4 × 1 × 2" in forks.run(4, *command(method))
    else:
        train(method, train__micro_batch=8)
    runs.assert_same_up_to_rounding(whole, "run")


def test_two_processes_reach_the_weights_of_one(finished):
    method, whole = finished
    assert "8 = 2 × 2 × 2" in forks.run(2, *command(method))
    runs.assert_same_up_to_rounding(whole, "run")


def test_bf16_follows_fp32_and_saves_fp32(finished):
    method, whole = finished
    train(method, train__precision="bf16", log__preview_every=5)
    assert runs.metrics()[0]["loss"] == pytest.approx(runs.metrics(whole)[0]["loss"], rel=0.1, abs=0.02)
    assert all(math.isfinite(row["loss"]) and row["skipped_updates"] == 0 for row in runs.metrics())
    assert {tensor.dtype for tensor in runs.state().values() if tensor.is_floating_point()} == {torch.float32}
    previews = [Image.open(path).convert("L") for path in sorted(Path("run/previews").glob("step-*"))]
    assert len(previews) == 2 and previews[1].getextrema()[0] < previews[1].getextrema()[1]


def test_a_resumed_run_equals_an_unbroken_one(finished):
    method, whole = finished
    shutil.copytree(whole, "run")
    for step in (4, 5):
        shutil.rmtree(Path("run/checkpoints", f"step-{step:08d}"))
    runs.assert_identical(whole, train(method))
    assert [row["step"] for row in runs.metrics()] == [1, 2, 3, 4, 5]


def test_sigterm_saves_the_step_and_the_same_command_ends_as_an_unbroken_run(finished):
    method, whole = finished
    launch = forks.Launch(1, runs.ROOT / "tests/support/terminated.py", *command(method))
    assert launch.wait() == [128 + signal.SIGTERM], launch.printed
    assert runs.checkpoint_steps() == [2, 3] and "The same command resumes" in launch.printed
    runs.assert_identical(whole, train(method))


def test_the_export_holds_the_averaged_weights_and_no_pickle(finished):
    _, whole = finished
    exported = hfgen.AutoPipeline.from_pretrained(whole).networks().state_dict()
    averaged = {key.removeprefix("average/"): value for key, value in runs.state(whole).items() if "average/" in key}
    assert averaged
    torch.testing.assert_close({key: exported[key] for key in averaged}, averaged, rtol=0, atol=0)
    kinds = {path.suffix for path in whole.rglob("*.*") if path.is_file()}
    assert kinds <= {"", ".safetensors", ".json", ".jsonl", ".yaml", ".txt", ".md", ".py"}


def test_a_seed_decides_the_sample(finished):
    pipe = hfgen.AutoPipeline.from_pretrained(finished[1])
    assert torch.equal(runs.draw(pipe), runs.draw(pipe)) and not torch.equal(runs.draw(pipe), runs.draw(pipe, 1))


def test_a_pushed_model_loads_by_id_through_either_loader_and_samples_alike(finished, hub):
    method, whole = finished
    shutil.copytree(whole, "run")
    train(method, hub__repo_id=(repo_id := f"me/{method}"))
    expected = runs.draw(local := hfgen.AutoPipeline.from_pretrained(whole))
    pushed = hfgen.AutoPipeline.from_pretrained(repo_id)
    assert type(pushed) is type(local) is getattr(hfgen, type(local).__name__)
    assert f'from_pretrained("{repo_id}")' in pushed.card.text and torch.equal(runs.draw(pushed), expected)
    assert torch.equal(runs.draw(DiffusionPipeline.from_pretrained(repo_id, trust_remote_code=True)), expected)


def test_fine_tuning_starts_from_the_model(finished):
    method, whole = finished
    train(method, run__init_from=str(whole), run__seed=1, train__steps=1, optim__lr=1e-9)
    models = (hfgen.AutoPipeline.from_pretrained(run).networks() for run in (whole, "run"))
    before, after = (torch.nn.utils.parameters_to_vector(model.parameters()) for model in models)
    assert (after - before).norm() < 1e-3 * before.norm()
