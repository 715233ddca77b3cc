"""FSDP2 over Gloo. Starting processes is costly, so one launch makes most of the runs."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import hfgen
from support import forks, runs, sharded, stock

COMMON = {"train.steps": 3, "train.batch_size": 6, "train.threads": 1, "optim.eps": 1e-2, "optim.lr": 1e-2}
COMMON |= {"optim.schedule": "constant", "log.every": 1, "log.preview_every": 0, "log.trackers": []}
FULL = {"model.depth": 3, "optim.clip_norm": 0.1, "optim.weight_decay": 0.1, "train.steps": 4, "log.preview_every": 2}
FULL |= {"ema.snapshot_stds": [0.1], "ema.snapshot_every": 2, "checkpoint.every": 2, "checkpoint.keep": 0}
FULL |= {"data.validation": 12, "eval.every": 2, "eval.samples": 12, "eval.features": "pixels"}
FULL |= {"eval.metrics": ["loss", "fd"], "data.subset": 60}
MUON = {"optim.name": "muon", "optim.clip_norm": 0.1, "optim.weight_decay": 0.1, "train.steps": 6, "optim.lr": 3e-3}
SHARDED = {"train.shard": True, "train.micro_batch": 1}
LAUNCHED = {"ACCELERATE_USE_FSDP": "true"}


def of_diffusers(arch, config):
    keys = {f"model.config.{key}": value for key, value in config.items()}
    return {"data.source": "builtin:fashion", "data.resolution": 8, "sampler.steps": 2, "model.arch": arch} | keys


NETWORKS = {
    "unet": ("edm", {"model.gradient_checkpointing": True, "method.augment": 0.3}),
    "unet-muon": ("edm", MUON | {"train.steps": 3}),
    "stock-dit": ("flow", of_diffusers("DiTTransformer2DModel", stock.DIT)),
    "stock-unet": ("edm", of_diffusers("UNet2DModel", stock.UNET) | {"method.augment": 0, "method.precond": "edm"}),
    "repa": ("flow", {"method.repa_weight": 0.5, "method.repa_encoder": "pixels", "method.repa_width": 8}),
    "fields": ("diffusionpde", {}),
}


def job(folder, method="flow", *changes):
    overrides = COMMON | {"run.dir": folder} | {key: value for own in changes for key, value in own.items()}
    config = runs.tiny_config(method if method.islower() else "flow")
    return method, None if "model.arch" in overrides else str(config), overrides


def launch(processes, *jobs):
    return forks.run(processes, sharded.__file__, json.dumps(jobs))


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """The folder of the runs, and what they printed."""
    half = {"train.precision": "bf16", "model.dropout": 0.2}
    compiled = {"ACCELERATE_DYNAMO_BACKEND": "eager", "model.gradient_checkpointing": True}
    with chdir(tmp_path_factory.mktemp("sharding")):
        hfgen.train(*job("plain", "flow", FULL))
        hfgen.train(*job("moved", "flow", FULL, {"train.steps": 2}))
        hfgen.train(*job("muon", "flow", MUON, {"train.steps": 2}))
        printed = launch(
            2,
            job("sharded", "flow", FULL, SHARDED),
            job("resumed", "Terminated", FULL, SHARDED, {"checkpoint.every": 0}),
            job("resumed", "flow", FULL, SHARDED),
            job("muon", "flow", MUON, SHARDED, {"train.steps": 4}),
            *(job(name, *case, LAUNCHED) for name, case in NETWORKS.items()),
            job("half", "flow", half, compiled, LAUNCHED),
            job("half-ddp", "flow", half, LAUNCHED, {"train.shard": False}),
            job(
                "overflow",
                "Overflowing",
                SHARDED,
                {"optim.name": "muon", "train.precision": "fp16", "checkpoint.every": 1},
                {"checkpoint.keep": 0},
            ),
            job("wrong", "WrongInHalf", half, SHARDED),
            *[job("failing", "FailingInHalf", half, SHARDED)] * 2,
        )
        # Three shards are uneven, and some are empty.
        printed += launch(3, job("moved", "flow", FULL, SHARDED), job("muon", "flow", MUON, SHARDED))
        return Path.cwd(), printed


@pytest.fixture
def printed(launched, monkeypatch):
    monkeypatch.chdir(launched[0])
    return launched[1]


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_same_run(ours, theirs):
    torch.testing.assert_close(runs.state(ours), runs.state(theirs), rtol=1e-3, atol=2e-6)
    exported = [sorted(Path(run, "pipeline").glob("*/*.safetensors")) for run in (ours, theirs)]
    for own, other in zip(*exported, strict=True):
        torch.testing.assert_close(load_file(own), load_file(other), rtol=1e-3, atol=2e-6)
        assert read_json(own.with_name("config.json")) == read_json(other.with_name("config.json"))
    for own, other in zip(runs.metrics(ours), runs.metrics(theirs), strict=True):
        keys = [key for key in other if key.startswith(("loss", "grad_norm", "eval/"))]
        assert [own[key] for key in keys] == pytest.approx([other[key] for key in keys], rel=1e-4)


def test_two_sharded_processes_equal_one_plain_one_with_clipping_and_accumulation(printed):
    assert "2, sharded" in printed and "6 = 2 × 3 × 1" in printed and "Warning" not in printed
    assert all(row["grad_norm"] > FULL["optim.clip_norm"] for row in runs.metrics("plain"))
    assert {"eval/loss", "eval/fd"} < runs.metrics("plain")[-1].keys()
    assert_same_run("sharded", "plain")


def test_previews_snapshots_and_the_best_model_are_those_of_a_plain_run(printed):
    for pattern, count in (("previews/*.png", 3), ("ema/*", 2), ("best/*/*.safetensors", 1)):
        ours, theirs = (sorted(Path(run).glob(pattern)) for run in ("sharded", "plain"))
        assert len(ours) == count
        for own, other in zip(ours, theirs, strict=True):
            if own.suffix == ".png":
                np.testing.assert_allclose(np.array(Image.open(own), int), np.array(Image.open(other), int), atol=1)
            else:
                torch.testing.assert_close(load_file(own), load_file(other), rtol=1e-3, atol=2e-6)


@pytest.mark.parametrize(("run", "units"), [("sharded", 3), ("stock-dit", 2), ("stock-unet", 8), ("half-ddp", 0)])
def test_each_process_keeps_its_share_of_every_part_of_the_state(printed, run, units):
    for rank in range(2):
        shares, found = read_json(f"{run}-{rank}.json")
        assert {"model", "average", "optimizer-unet", "gradients"} <= shares.keys() and found == units
        assert list(shares.values()) == pytest.approx([0.5 if units else 1] * len(shares), abs=0.03)


def test_a_sharded_run_saves_on_a_signal_and_resumes_bit_for_bit(printed):
    assert "resumed failed: Stopped by SIGTERM" in printed and runs.checkpoint_steps("resumed") == [2, 4]
    runs.assert_identical("resumed", "sharded")


def test_checkpoints_move_between_plain_runs_and_any_number_of_shards(printed):
    assert_same_run("moved", "plain")
    shutil.copytree("plain", "unbroken")
    for run in ("moved", "unbroken"):
        hfgen.train(*job(run, "flow", FULL, {"train.steps": 6}))
    assert_same_run("moved", "unbroken")


def test_muon_orthogonalises_whole_matrices_on_one_process_then_two_then_three(printed):
    plain = hfgen.train(*job("muon-plain", "flow", MUON))
    assert runs.state(plain)["optimizer-unet/unet.blocks.1.qkv.weight.momentum"].any()
    assert_same_run("muon", plain)


@pytest.mark.parametrize("name", NETWORKS)
def test_other_networks_equal_a_plain_run(printed, name):
    assert_same_run(name, hfgen.train(*job(f"{name}-plain", *NETWORKS[name])))


def test_half_precision_dropout_and_compiled_blocks_are_checked_and_equal_ddp(printed):
    log = Path("half/log.txt").read_text()
    assert "plain path: bf16" in log and "compile (0 % off)" in log
    assert_same_run("half", "half-ddp")


def test_an_overflow_in_one_shard_skips_the_update_in_all(printed):
    first, second, third = (runs.state("overflow", step) for step in (1, 2, 3))
    weights = [key for key in first if key.startswith("model/")]
    assert all(first[key].equal(second[key]) for key in weights)
    assert not all(second[key].equal(third[key]) for key in weights)
    assert third["guards/match.skipped"] == 1 and third["guards/match.scale"] == first["guards/match.scale"] / 2


def test_a_piece_that_is_wrong_in_one_process_is_dropped_in_all(printed):
    assert "bf16 is unavailable (its results differ" in Path("wrong/log.txt").read_text()
    assert printed.count("failing failed") == printed.count("resumes the run without: precision") == 2
    runs.assert_identical("failing", "wrong")


@pytest.mark.parametrize(
    ("method", "changes", "named"),
    [
        *((name, {}, f"the method {name}") for name in ("edm2", "tbsm", "stylegan2")),
        ("flow", {"model.arch": "edm2", "data.source": "builtin:fashion"}, "model.arch=edm2"),
        ("flow", {"train.graphs": True}, "train.graphs=true"),
        ("flow", {"run.init_from": "plain", "lora.rank": 2}, "lora.rank"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(printed, method, changes, named):
    with pytest.raises(hfgen.UserError, match=f"does not work with {named}"):
        hfgen.train(*job("refused", method, {"train.shard": True, "train.batch_size": 8}, changes))
    assert not Path("refused").exists()
