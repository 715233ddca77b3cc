"""An earlier command must not spoil a later one, and no mishap may lose what was trained."""

import errno
import fcntl
import os
import signal
import stat
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import Timeout

import hfgen
from hfgen import AutoPipeline, HfgenError, UserError
from hfgen.data.loader import Loader
from hfgen.diffusion.edm import EDM
from hfgen.runtime import lock
from hfgen.training.meter import Stopwatch
from hfgen.training.validation import Validation
from support import runs
from support.data import put, write_folder
from support.runs import checkpoint_steps, metrics, tiny, train

SCORED = {"eval__every": 2, "eval__samples": 8, "eval__features": "pixels", "data__subset": 16}
QUIET = {"train.batch_size": 8, "train.threads": 1, "log.every": 1, "log.preview_every": 0, "log.trackers": []}


class Killed(BaseException):
    pass


def kill(*_):
    raise Killed


def test_a_short_trial_leaves_a_longer_run_as_good_as_a_fresh_one():
    decaying = {"optim__schedule": "cosine", "optim__warmup": 0.03, "optim__lr": 5e-3}
    train(train__steps=3, **decaying)
    for folder in ("run", "fresh"):
        train(run__dir=folder, train__steps=80, **decaying)
    extended, fresh = metrics("run"), metrics("fresh")
    assert [row["lr"] for row in extended[6:]] == pytest.approx([row["lr"] for row in fresh[6:]])
    last, wanted = (np.mean([row["loss"] for row in rows[-20:]]) for rows in (extended, fresh))
    assert last == pytest.approx(wanted, rel=0.05) and wanted < 0.8 * fresh[0]["loss"]


def test_stages_that_a_short_run_cut_off_are_trained_and_what_they_supersede_is_kept():
    def belfusion(folder, steps):
        hfgen.train("belfusion", runs.tiny_config("belfusion"), QUIET | {"run.dir": folder, "train.steps": steps})

    belfusion("run", 2)
    short = runs.state()
    for folder in ("run", "fresh"):
        belfusion(folder, 8)
    for stage in ("stages/behaviour", "stages/refinement", "stages/observation", ""):
        runs.assert_identical(f"run/{stage}", f"fresh/{stage}")
    torch.testing.assert_close(runs.state("run/superseded/1"), short, rtol=0, atol=0)
    assert AutoPipeline.from_pretrained("run/superseded/1")
    belfusion("run", 9)  # nearly as long, so nothing starts again
    assert "Resuming at step 8" in Path("run/log.txt").read_text() and not Path("run/superseded/2").exists()


def test_a_curriculum_that_a_short_run_rushed_is_gone_through_again():
    for steps in (1, 5):
        hfgen.train("stylenerf", runs.tiny_config("stylenerf"), QUIET | {"run.dir": "run", "train.steps": steps})
    assert [row["growth"] for row in metrics()[1:]] == pytest.approx([0, 0.25, 0.75, 1])


def test_a_setting_that_is_no_longer_given_is_refused_and_a_folder_alone_resumes():
    train(data__subset=16, optim__weight_decay=0)
    with pytest.raises(UserError, match=r"another run: data\.subset is no longer given, but was 16\. Choose"):
        train(train__steps=5)
    train(data__subset=16, train__steps=5)
    hfgen.train("edm", overrides={"run.dir": "run"})
    assert checkpoint_steps() == [4, 5]
    hfgen.train("edm", overrides={"run.dir": "run", "train.steps": 6})
    runs.assert_identical("run", train(run__dir="unbroken", data__subset=16, train__steps=6))
    train(data__subset=16, train__steps=7)


@pytest.mark.parametrize("config", ["quickstart", "mine.yaml"])
def test_how_many_checkpoints_to_keep_is_remembered(config):
    put("mine.yaml", (runs.ROOT / "configs/edm/quickstart.yaml").read_text() + "checkpoint: {keep: 1}\n")
    hfgen.train("edm", config, tiny(checkpoint__every=1, checkpoint__keep=0))
    hfgen.train("edm", config, tiny(train__steps=5))
    assert checkpoint_steps() == [1, 2, 3, 4, 5]
    hfgen.train("edm", config, tiny(train__steps=6, checkpoint__keep=2))
    assert checkpoint_steps() == [5, 6]


def test_a_killed_runs_best_model_is_not_taken_for_the_next_runs():
    class Dying(EDM):
        def before_step(self, progress):
            if progress.step == 3:
                kill()

    with pytest.raises(Killed):
        train(Dying, **SCORED)
    assert Path("run/best").exists() and not checkpoint_steps()
    with pytest.raises(UserError, match=r"another run: run\.seed is 1"):
        train(run__seed=1, data__subset=16)
    train(**SCORED)


def test_the_best_model_is_kept_when_the_search_starts_again():
    train(**SCORED)
    before = Path("run/best/unet/diffusion_pytorch_model.safetensors").read_bytes()
    train(train__steps=6, **SCORED | {"eval__samples": 9})
    assert Path("run/superseded/1/best/unet/diffusion_pytorch_model.safetensors").read_bytes() == before


def test_a_run_cannot_start_inside_a_model_or_beside_another_tools_record():
    AutoPipeline.from_pretrained(train()).save_pretrained("model")
    with pytest.raises(UserError, match="holds a model"):
        train(run__dir="model", run__init_from="model")
    put("theirs/run.json", '{"tool": "other"}')
    put("theirs/config.yaml", "mine")
    with pytest.raises(UserError, match="is not hfgen's"):
        train(run__dir="theirs")
    assert sorted(path.name for path in Path("theirs").iterdir()) == ["config.yaml", "run.json"]


def test_other_images_at_the_same_count_are_noticed_and_a_finished_card_stays(capsys):
    data = write_folder("data", 12)
    train(data__source=str(data))
    card = Path("run/pipeline/README.md").read_text()
    paths, others = sorted(data.rglob("*.png")), sorted(write_folder("more", 24).rglob("*.png"))[:-13:-1]
    for path, other in zip(paths, others, strict=True):
        path.write_bytes(other.read_bytes())
    train(data__source=str(data))
    assert "its count is the same, but not its samples" in capsys.readouterr().err
    paths[0].unlink()
    train(data__source=str(data))
    assert Path("run/pipeline/README.md").read_text() == card


@pytest.mark.parametrize(
    ("method", "changes"),
    [("edm", {"model.arch": arch}) for arch in ("ddpmpp", "adm")]
    + [("edm", {"model.arch": "dit", "model.width": 16, "model.heads": 2}), ("edm2", {}), ("stylegan2", {})],
    ids=["ddpmpp", "adm", "dit", "edm2", "stylegan2"],
)
def test_fine_tuning_carries_classes_over_by_name(method, changes):
    def model(folder, names, **more):
        images = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 1), np.uint8)
        np.savez(f"{folder}.npz", images=images, labels=np.arange(12) % len(names), class_names=names)
        settings = QUIET | changes | {"data.source": f"{folder}.npz", "run.dir": folder, "train.steps": 1}
        return AutoPipeline.from_pretrained(hfgen.train(method, runs.tiny_config(method), settings | more))

    def draw(pipe, name):
        return pipe(class_labels=name, latents=torch.ones(1, *pipe.latent_shape), output_type="raw").images

    base = model("base", ["ant", "bird", "cat"])
    torch.manual_seed(0)
    for weight in base.networks().parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    base.save_pretrained("shaken")
    tuned = model("tuned", ["Cat", "dog", "emu", "ant"], **{"run.init_from": "shaken", "optim.lr": 1e-12})
    spread = (draw(base, "cat") - draw(base, "ant")).norm()
    for name in ("cat", "ant"):
        assert (draw(tuned, name) - draw(base, name)).norm() < 0.02 * spread
    assert (draw(tuned, "dog") - draw(base, "bird")).norm() > 0.1 * spread


def test_under_nohup_a_closed_terminal_changes_nothing():
    class HangingUp(EDM):
        def before_step(self, progress):
            signal.raise_signal(signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        train(HangingUp)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert checkpoint_steps() == [4]


@pytest.mark.parametrize(
    ("duration", "saved"), [({"minutes": 10}, [2, 4, 6, 8, 10]), ({"steps": 15}, [3, 6, 9, 12, 15])]
)
def test_a_default_run_is_saved_after_each_fifth(monkeypatch, duration, saved):
    """Each step takes a minute."""
    monkeypatch.setattr(Stopwatch, "seconds", property(lambda watch: 60.0 * (watch._laps + 1)))
    train(checkpoint__keep=0, log__every=0, **{"train__steps": None} | {f"train__{k}": v for k, v in duration.items()})
    assert checkpoint_steps() == saved


@pytest.mark.parametrize("place", ["decoding", "a preview", "an evaluation"])
def test_an_unexpected_error_between_steps_saves_first(monkeypatch, place):
    steps = []

    class Counting(EDM):
        def after_step(self, progress):
            steps.append(progress.step)

    owner, name = {"decoding": (Loader, "poll"), "a preview": (EDM, "preview")}.get(place, (Validation, "score"))
    original = getattr(owner, name)

    def failing(*arguments):
        if len(steps) == 2:
            raise MemoryError
        return original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(owner, name, failing)
        train(Counting, log__preview_every=2, **SCORED)
    assert checkpoint_steps() == [2] and Path("run/pipeline").exists()
    runs.assert_identical(train(**SCORED), train(run__dir="unbroken", **SCORED))
    assert [row.get("eval/fd") for row in metrics()] == [row.get("eval/fd") for row in metrics("unbroken")]


def test_a_kill_in_the_last_evaluation_loses_no_step_and_the_same_command_makes_it_up(monkeypatch):
    settings = SCORED | {"eval__every": 4}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Validation, "score", kill)
        train(**settings)
    assert checkpoint_steps() == [4]
    for folder in ("run", "run", "unbroken"):
        train(run__dir=folder, **settings)
    kept = [[(row["step"], row["loss"], row.get("eval/fd")) for row in metrics(name)] for name in ("run", "unbroken")]
    assert kept[0] == kept[1] and Path("run/log.txt").read_text().count("(best ") == 1 and Path("run/best").exists()


def test_checkpoints_from_before_an_explosion_are_not_pruned():
    class Exploding(EDM):
        def before_step(self, progress):
            self.factor = 1 if progress.step < 4 else 100.0 ** (progress.step - 3) if progress.step < 10 else torch.nan

        def loss(self, batch):
            objective, logged = super().loss(batch)
            return objective * min(self.factor, 1), {"loss": logged["loss"] * self.factor}

    with pytest.raises(HfgenError, match=r"run\.init_from=run/checkpoints/step-00000004 starts it"):
        train(Exploding, checkpoint__every=1, train__steps=20)
    assert checkpoint_steps() == [3, 4, 10, 11]


@pytest.mark.parametrize(
    "file", ["checkpoints/step-00000004/average.safetensors", "ema/step-00000004-std-0.1.safetensors"]
)
def test_damaged_earlier_weights_are_refused(file):
    path = train(ema__snapshot_stds=[0.1]) / file
    model = path.parent if "checkpoints" in file else path
    AutoPipeline.from_pretrained(model)
    path.write_bytes(path.read_bytes()[:-5] + b"\1" * 5)
    with pytest.raises(UserError, match="changed since it was saved"):
        AutoPipeline.from_pretrained(model)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_every_file_has_the_mode_that_the_umask_gives(umask, mode):
    before = os.umask(umask)
    try:
        AutoPipeline.from_pretrained(train(ema__snapshot_stds=[0.1])).save_pretrained("copy")
    finally:
        os.umask(before)
    files = [path for path in Path().rglob("*.*") if path.is_file() and path.name != ".lock"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {mode}


def test_without_flock_a_dead_lock_gives_way_and_a_living_one_holds(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.02)
    (living := lock.Lock(Path(".lock"))).acquire()
    with pytest.raises(Timeout):
        lock.Lock(Path(".lock")).acquire()
    living.release()
    monkeypatch.setattr(lock, "_SILENT_SECONDS", 0.1)
    for age, folder in ((0, "requeued"), (86_400, "forgotten")):
        put(f"{folder}/.lock", "1234\nanother-host\n")
        os.utime(f"{folder}/.lock", (time.time() - age,) * 2)
        assert checkpoint_steps(train(run__dir=folder, train__steps=1)) == [1]
