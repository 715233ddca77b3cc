import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer

import hfgen
from hfgen import AutoPipeline, HfgenError, Interrupted
from hfgen.diffusion.edm import EDM
from support import runs, toy_gan
from support.data import put, webdataset, write_folder, write_parquet, write_tar
from support.runs import checkpoint_steps, metrics, state, train

NOISY = {"model__dropout": 0.2, "method__augment": 0.3, "optim__schedule": "cosine", "train__steps": 9}


def edm_that(action, at):
    class Acting(EDM):
        def before_step(self, progress):
            if progress.step in at:
                action(self)

    return Acting


def crash(method):
    raise RuntimeError("power cut")


@pytest.mark.parametrize(
    "write",
    [
        lambda: write_folder("data", 20),
        lambda: write_parquet("data", [7, 30]),
        lambda: write_tar("data.tar", webdataset(range(30))),
    ],
    ids=["folder", "parquet", "tar"],
)
def test_a_crashed_run_resumes_exactly_and_logs_each_step_once(write, monkeypatch):
    # TensorBoard orders one process's files of one second by their numbers as text, in which 10 comes before 9.
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(100))
    settings = NOISY | {"data__source": str(write()), "checkpoint__every": 3, "log__trackers": ["tensorboard"]}
    train(run__dir="unbroken", **settings)
    for step in (2, 5, 8):
        with pytest.raises(RuntimeError, match="power cut"):
            train(edm_that(crash, [step]), **settings)
    train(**settings)
    runs.assert_identical("run", "unbroken")
    assert [(r["step"], r["loss"]) for r in metrics()] == [(r["step"], r["loss"]) for r in metrics("unbroken")]
    assert [event.step for event in EventAccumulator("run/tensorboard").Reload().Scalars("loss")] == [*range(1, 10)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_after_the_current_step(number):
    handler = signal.getsignal(number)
    with pytest.raises(Interrupted, match=number.name) as stop:
        train(edm_that(lambda _: signal.raise_signal(number), [1]))
    assert (checkpoint_steps(), stop.value.exit_status) == ([2], 128 + number)
    assert torch.equal(AutoPipeline.from_pretrained("run").unet.head.weight, state()["average/unet.head.weight"])
    assert signal.getsignal(number) == handler


def test_all_optimisers_and_extra_state_resume_and_frozen_networks_are_not_saved():
    for folder, steps in (("unbroken", 6), ("run", 3), ("run", 6)):
        hfgen.train(toy_gan.ToyGAN, overrides=toy_gan.SETTINGS | {"run.dir": folder, "train.steps": steps})
    runs.assert_identical("run", "unbroken")
    saved = state()
    assert saved["model/brightness"] < 0
    assert saved["optimizer-generator/generator.weight.step"] == 6
    assert saved["optimizer-critic/critic.0.weight.step"] == 6 + 2
    assert not any("features" in key for key in saved)


def test_the_same_command_finds_its_run_and_a_longer_one_extends_it(capsys):
    folder = train(run__dir=None)
    assert folder.match("runs/edm-fashion-????????")
    before = state(folder)
    assert train(run__dir=None) == folder
    assert "ended at step 4" in capsys.readouterr().out
    torch.testing.assert_close(state(folder), before, rtol=0, atol=0)
    assert train(run__dir=None, train__steps=6, log__every=2, train__micro_batch=8) == folder
    assert [row["step"] for row in metrics(folder)] == [1, 2, 3, 4, 6]
    assert train(run__dir=None, optim__lr=0.5) != folder


def test_sizes_are_those_of_the_first_launch(monkeypatch):
    overrides = {"data.source": write_folder("data", 6), "train.steps": 1, "log.preview_every": 0}
    folder = hfgen.train("edm", overrides=overrides)
    monkeypatch.setattr("hfgen.runtime.hardware.gpu_memory", lambda device: 2**36)
    hfgen.train("edm", overrides=overrides | {"train.steps": 2, "data.source": "./data/"})
    assert checkpoint_steps(folder) == [1, 2]
    assert AutoPipeline.from_pretrained(folder).unet.config.channels == 32


def test_a_change_that_makes_another_run_is_refused_and_loses_nothing():
    train()
    config = Path("run/config.yaml").read_text()
    with pytest.raises(HfgenError, match=r"optim\.lr is 0\.5, but was 0\.001; train\.batch_size is 4, but was 8"):
        train(optim__lr=0.5, train__batch_size=4)
    assert (Path("run/config.yaml").read_text(), checkpoint_steps()) == (config, [4])


def test_a_key_that_is_newer_than_the_run_cannot_change_it():
    train()
    record = json.loads(Path("run/run.json").read_text())
    del record["settings"]["optim.name"], record["requested"]["optim.name"]
    Path("run/run.json").write_text(json.dumps(record))
    with pytest.raises(HfgenError, match=r"started with optim\.name=adam"):
        train(optim__name="muon", train__steps=5)
    train(train__steps=5)
    assert checkpoint_steps() == [4, 5]


def test_changed_data_is_noticed(capsys):
    train(data__source=str(write_parquet("data", [30])))
    shutil.rmtree("data")
    train(data__source=str(write_parquet("data", [9, 11])), train__steps=6)
    assert "had 30 samples and now has 20" in capsys.readouterr().err
    with pytest.raises(HfgenError, match=r"classes of data\.source have changed"):
        train(data__source=str(write_parquet("data", [9, 11], names=["x", "y", "z"])), train__steps=8)


def test_a_folder_with_other_contents_is_left_alone():
    put("run/config.yaml", "mine")
    with pytest.raises(HfgenError, match="not a run folder"):
        train()
    assert [path.read_text() for path in Path("run").iterdir()] == ["mine"]


def flip_a_byte(folder):
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-5] ^= 1
    put(folder / "model.safetensors", content)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte,
        lambda folder: put(folder / "state.json", "{"),
        lambda folder: put(
            folder / "state.json", (folder / "state.json").read_text().replace('"step": 4', '"step": 3')
        ),
        lambda folder: (folder / "average.safetensors").unlink(),
    ],
)
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(damage, capsys):
    train(checkpoint__every=2)
    shutil.copytree("run", "unbroken")
    damage(Path("run/checkpoints/step-00000004"))
    train(checkpoint__every=2)
    assert "step-00000004 is damaged" in capsys.readouterr().err
    runs.assert_identical("run", "unbroken")


def test_a_run_with_no_whole_checkpoint_is_not_started_again_over_its_model():
    train()
    flip_a_byte(Path("run/checkpoints/step-00000004"))
    with pytest.raises(HfgenError, match="no whole checkpoint"):
        train()
    shutil.rmtree("run/checkpoints")
    with pytest.raises(HfgenError, match="trained pipeline but no checkpoint"):
        train()


@pytest.mark.parametrize("file", ["run/run.json", "run/checkpoints/step-00000004/state.json"])
def test_a_newer_format_is_refused(file):
    train(checkpoint__every=2)
    put(file, json.dumps(json.loads(Path(file).read_text()) | {"format_version": 99}))
    with pytest.raises(HfgenError, match=r"format version 99.*Upgrade hfgen"):
        train(train__steps=6)
    assert checkpoint_steps() == [2, 4]


def test_a_full_disk_leaves_the_last_checkpoint_and_the_pipeline_whole(capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = edm_that(lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1])), [2])
    try:
        with pytest.raises(HfgenError, match=r"Cannot save .*step-00000006.*Make room"):
            train(fill, checkpoint__every=2, checkpoint__keep=1, train__steps=6)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "step-00000004" in capsys.readouterr().err
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000002"]
    assert torch.equal(AutoPipeline.from_pretrained("run").unet.head.weight, state()["average/unet.head.weight"])
    train(train__steps=6)
    train(train__steps=6, run__dir="unbroken")
    runs.assert_identical("run", "unbroken")


def test_a_failed_export_leaves_the_earlier_pipeline(monkeypatch):
    train()
    monkeypatch.setattr("hfgen.pipelines.layout.finish_index", lambda *_: crash(None))
    with pytest.raises(RuntimeError, match="power cut"):
        train(train__steps=6)
    exported = AutoPipeline.from_pretrained("run").unet.head.weight
    assert torch.equal(exported, state(step=4)["average/unet.head.weight"])


def poisoned(steps):
    class Poisoned(EDM):
        def before_step(self, progress):
            self.factor = torch.nan if progress.step in steps else 1

        def loss(self, batch):
            return super().loss(batch)[0] * self.factor

    return Poisoned


def test_a_non_finite_gradient_skips_its_update_and_is_counted():
    train(poisoned([2]), checkpoint__every=1, checkpoint__keep=0)
    weights = [state(step=step)["model/unet.stem.weight"] for step in (2, 3, 4)]
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[1], weights[2])
    assert [row["skipped_updates"] for row in metrics()] == [0, 0, 1, 1]
    assert metrics()[2]["loss"] is None


def test_lasting_divergence_stops_the_run_with_advice():
    with pytest.raises(HfgenError, match=r"last 25 updates.*lower optim\.lr"):
        train(poisoned(range(11, 99)), train__steps=99, checkpoint__every=5)
    assert checkpoint_steps() == [5, 10]
    with pytest.raises(HfgenError, match="last 9 updates"):
        train(poisoned(range(11, 99)), train__steps=20)
    assert all(tensor.isfinite().all() for tensor in state().values())


def test_weights_that_are_not_finite_are_never_saved():
    spoil = edm_that(lambda method: method.unet.stem.bias.data.fill_(torch.nan), [3])
    with pytest.raises(HfgenError, match=r"stem\.bias is not finite"):
        train(spoil, checkpoint__every=2)
    assert checkpoint_steps() == [2]


def test_a_signal_does_not_wait_for_a_preview():
    class Slow(EDM):
        def preview(self, pipeline, max_batch):
            signal.raise_signal(signal.SIGTERM)
            raise AssertionError("the preview went on")

    train(train__steps=1)
    with pytest.raises(Interrupted):
        train(Slow, log__preview_every=2)
    assert checkpoint_steps() == [1, 2]


def test_data_that_has_moved_is_the_same_data():
    train(run__dir="unbroken", data__source=str(write_parquet("old", [30])))
    train(data__source="old", train__steps=2)
    shutil.copytree("old", "new")
    with pytest.raises(HfgenError, match=r"data\.source is"):
        train(data__source="new")
    shutil.rmtree("old")
    train(data__source="new")
    runs.assert_identical("run", "unbroken")
