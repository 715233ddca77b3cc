import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode

import hfgen
from hfgen import AutoPipeline, HfgenError
from hfgen.diffusion.edm import EDM
from hfgen.runtime.precision import choose_precision
from hfgen.training.trainer import Trainer
from support import runs
from support.data import encode, put, write_folder
from support.runs import metrics, state, train


def test_training_learns_each_class_and_exports_the_average():
    for number in range(8):
        put(
            f"data/{['dark', 'light'][number % 2]}/{number}.png", encode(np.full((4, 4), 50 + 150 * (number % 2), "u1"))
        )
    folder = train(data__source="data", data__resolution=4, model__channel_mult=[1], model__num_blocks=0,
                   method__p_mean=0.5, optim__lr=1e-2, optim__schedule="cosine", train__steps=200,
                   train__batch_size=16)  # fmt: skip
    pipe = AutoPipeline.from_pretrained(folder)
    images = pipe(class_labels=["dark", "light"] * 8, num_inference_steps=10, generator=torch.manual_seed(0)).images
    assert np.median(np.stack(images).reshape(8, 2, 16), axis=(0, 2)) == pytest.approx([50, 200], abs=12)
    assert torch.equal(pipe.unet.head.weight, state()["average/unet.head.weight"])
    assert not torch.equal(pipe.unet.head.weight, state()["model/unet.head.weight"])


def test_the_run_folder(capsys):
    train(log__every=3, log__preview_every=2, log__trackers=["tensorboard"], train__steps=5, checkpoint__every=1)
    rows = metrics()
    assert [(row["step"], row["samples"]) for row in rows] == [(3, 24), (5, 40)]
    assert all(row[key] > 0 for row in rows for key in ("loss", "seconds", "sec_per_step", "peak_memory_gib"))
    assert runs.checkpoint_steps() == [4, 5]
    assert {path.suffix for path in Path("run/checkpoints").glob("*/*")} == {".safetensors", ".json"}

    previews = sorted(Path("run/previews").iterdir())
    assert [int(path.stem[5:]) for path in previews] == [0, 2, 4, 5]
    first, second = (np.asarray(Image.open(path), dtype=float) for path in previews[:2])
    assert first.shape == (10 * 56, 8 * 56)
    assert np.corrcoef(first.ravel(), second.ravel())[0, 1] > 0.9  # the same noise

    board = EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx([row["loss"] for row in rows])
    assert [event.step for event in board.Images("preview")] == [0, 2, 4, 5]
    assert b"batch_size: 8" in board.Tensors("config/text_summary")[0].tensor_proto.string_val[0]

    printed = capsys.readouterr().out
    assert printed == Path("run/log.txt").read_text()
    for fact in ("cpu", "processes   1", "(unet)", "3,300 images", "fp32", "seed        0", "s/step", "left"):
        assert fact in printed
    assert "\r" not in printed


def test_the_recorded_config_repeats_the_run_whatever_is_logged():
    train(model__dropout=0.2, method__augment=0.5)
    hfgen.train("edm", "run/config.yaml", ["run.dir=again", "log.preview_every=3", "log.every=0"])
    runs.assert_identical("run", "again")
    train(model__dropout=0.2, method__augment=0.5, run__seed=1, run__dir="other")
    assert not torch.equal(state()["model/unet.stem.weight"], state("other")["model/unet.stem.weight"])


def test_a_dry_run_prints_and_writes_nothing(hub, capsys):
    write_folder("data", 6)
    hfgen.train("edm", "cifar10", {"data.source": "data", "hub.repo_id": "me/model"}, dry_run=True)
    printed = capsys.readouterr().out
    assert all(fact in printed for fact in ("lr: 0.001", "55,734,403 (unet)", "6 images of 32×32×3, 3 classes"))
    assert os.listdir() == ["data"] and not hub.repos  # noqa: PTH208


@pytest.mark.parametrize(("height", "width", "levels"), [(28, 28, 3), (96, 160, 5)])
def test_a_folder_of_images_is_enough(height, width, levels, capsys):
    for number in range(3):
        put(f"My Photos/{number}.jpg", encode(np.full((height, width, 3), 60 * number, np.uint8), "jpeg"))
    overrides = ["data.source=My Photos", "train.steps=1", "train.batch_size=2", "log.preview_every=0"]
    folder = hfgen.train("edm", overrides=overrides)
    assert folder.match("runs/edm-My-Photos-*")
    assert "model.channel_mult=[" in capsys.readouterr().out
    pipe = AutoPipeline.from_pretrained(folder)
    assert len(pipe.unet.config.channel_mult) == levels
    assert pipe(num_inference_steps=1).images[0].size == (width, height)


@pytest.mark.parametrize(("arch", "precond"), [("ncsnpp", "ve"), ("adm", "vp")])
def test_the_other_networks_and_losses_train(arch, precond):
    train(model__arch=arch, method__precond=precond, optim__lr=5e-3, train__steps=40, log__every=10, data__channels=3)
    assert metrics()[-1]["loss"] < 0.8 * metrics()[0]["loss"]
    assert AutoPipeline.from_pretrained("run").preconditioning.name == precond


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(precision):
    train(run__dir="full", optim__eps=1e-2)
    train(train__precision=precision, optim__eps=1e-2)
    for key in ("loss", "grad_norm"):
        half, full = ([row[key] for row in metrics(folder)] for folder in ("run", "full"))
        assert half == pytest.approx(full, rel=0.03) and half != full


def test_auto_precision(monkeypatch):
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    for has_bf16, expected in ((True, "bf16"), (False, "fp16")):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation, answer=has_bf16: answer)
        assert choose_precision("auto", gpu) == expected
    assert choose_precision("auto", cpu) == choose_precision("auto", torch.device("mps")) == "fp32"
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert (choose_precision("auto", cpu), choose_precision("fp32", cpu)) == ("bf16", "fp32")


def test_a_duration_in_minutes_ends_on_the_clock():
    train(train__steps=None, train__minutes=0.005, optim__schedule="linear")
    rows = metrics()
    assert rows[-1]["seconds"] >= 0.3
    assert all(row["seconds"] < 0.3 for row in rows[:-2])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_reads_nothing_back_from_the_device_and_uses_no_float64(monkeypatch, precision):
    """What would stall a CUDA GPU or fail on an Apple one."""
    calls, step = [], Trainer.step

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            calls.append((function.__name__.partition(".")[0], getattr(result, "dtype", None)))
            return result

    def watched(self, share, progress):
        if progress.step == 0:  # it builds constants
            return step(self, share, progress)
        with Watch():
            return step(self, share, progress)

    monkeypatch.setattr(Trainer, "step", watched)
    train(method__augment=0.5, optim__clip_norm=1, train__precision=precision, train__micro_batch=4, train__steps=2)
    names, types = map(set, zip(*calls, strict=True))
    assert {"_fused_adamw_", "_foreach_lerp_"} <= names
    assert not names & {"_local_scalar_dense", "nonzero", "is_nonzero", "equal"}
    assert precision == "fp16" or torch.float64 not in types  # `GradScaler` itself avoids it on an Apple GPU


def test_a_compiled_network_trains_like_an_eager_one():
    small = {"model__channel_mult": [1], "model__num_blocks": 0, "optim__eps": 1e-2, "model__dropout": 0.2}
    torch._dynamo.utils.counters.clear()
    train(run__dir="eager", **small)
    train(train__compile=True, **small)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 3  # one for each kind of block
    assert "unavailable" not in Path("run/log.txt").read_text()
    runs.assert_same_up_to_rounding("run", "eager")


def test_without_a_compiler_the_run_says_so_once_and_goes_on(tmp_path):
    small = {"model__channel_mult": [1], "model__num_blocks": 0}
    command = [sys.executable, runs.SCRIPT, *runs.arguments(train__compile=True, **small)]
    result = runs.run(command, CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    assert result.stderr.count("torch.compile is unavailable") == 1
    train(run__dir="eager", **small)
    runs.assert_identical("run", "eager")


def test_running_out_of_gpu_memory_names_the_micro_batch():
    class Hungry(EDM):
        def loss(self, batch):
            raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(HfgenError, match=r"same command with train\.micro_batch=4"):
        train(Hungry)


def test_fine_tuning_takes_the_architecture_and_all_weights_that_fit(capsys):
    train(model__arch="ncsnpp", run__dir="base")
    overrides = {"run.init_from": "base", "data.source": write_folder("data", 6), "train.steps": 1, "run.dir": "run"}
    hfgen.train("edm", overrides=overrides | {"log.preview_every": 0})  # its one step has a rate of 0
    assert "none that fit: unet.embedding.label.weight." in capsys.readouterr().err
    base, tuned = AutoPipeline.from_pretrained("base"), AutoPipeline.from_pretrained("run")
    assert (tuned.unet.config.arch, tuned.class_names) == ("ncsnpp", ["ant", "bee", "cat"])
    assert torch.equal(base.unet.stem.weight, tuned.unet.stem.weight)


def test_broken_files_are_named_and_counted_until_there_are_too_many(capsys):
    write_folder("data", 30)
    for number in range(10):
        put(f"data/ant/bad{number}.png", b"junk")
    train(data__source="data")
    assert capsys.readouterr().err.count("Skipping ant/bad3.png: it is not an image") == 1
    assert metrics()[-1]["skipped_files"] == 10
    put("data/ant/bad10.png", b"junk")
    with pytest.raises(HfgenError, match="at least 11 of 41 samples"):
        train(data__source="data", run__dir="worse")
    assert not Path("worse").exists()
