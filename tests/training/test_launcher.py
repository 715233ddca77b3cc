"""Runs in processes of their own, many of them started by the real `accelerate launch`."""

import contextlib
import os
import pty
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import hfgen
from hfgen import AutoPipeline, HfgenError
from hfgen.runtime.hardware import choose_threads
from support import forks, runs, toy_gan
from support.data import write_parquet
from support.runs import SCRIPT, arguments, checkpoint_steps, launch, launcher, metrics, state, train

SPLITTABLE = {"method__augment": 0.3, "optim__eps": 1e-2, "optim__lr": 1e-2, "optim__clip_norm": 20}
"""Everything random but dropout, whose masks depend on the split."""


def workers(process):
    """The training processes of a launch. Loader workers, which they fork, are left out."""
    everyone = psutil.Process(process.pid).children(recursive=True)
    return [child for child in everyone if child.ppid() == process.pid and str(SCRIPT) in child.cmdline()]


def wait_for_the_end(process):
    """Where nothing adopts orphans, as in a container, an ended one stays behind as a zombie."""
    deadline = time.monotonic() + 60
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_one_process_two_and_two_with_accumulation_reach_the_same_weights():
    train(run__dir="one", checkpoint__every=3, **SPLITTABLE)
    assert (state("one", 4)["model/unet.head.weight"] - state("one", 3)["model/unet.head.weight"]).abs().max() > 1e-3
    for name, micro_batch in (("two", 4), ("accumulating", 2)):
        command = SCRIPT, *arguments(run__dir=name, train__micro_batch=micro_batch, **SPLITTABLE)
        printed = runs.run([*launcher(2), *command]).stdout if name == "two" else forks.run(2, *command)
        assert printed.count(f"2 × {4 // micro_batch} × {micro_batch}") == 1
        runs.assert_same_up_to_rounding(name, "one")
        for key in ("loss", "grad_norm"):
            assert [row[key] for row in metrics(name)] == pytest.approx([row[key] for row in metrics("one")], rel=1e-4)


def test_all_processes_save_when_the_main_one_fails_in_a_preview():
    Path("failing.py").write_text(
        "import sys, hfgen.cli\n"
        "from hfgen.diffusion.edm import EDM\n"
        "previews = iter([None])\n"
        "EDM.preview = lambda *_: next(previews, 1) and 1 / 0\n"
        "hfgen.cli.main(sys.argv[1:])\n"
    )
    failing = forks.Launch(2, "failing.py", "train", "edm", *arguments(log__preview_every=2))
    assert failing.wait() == [1, 1] and "ZeroDivisionError: division by zero" in failing.printed
    assert checkpoint_steps() == [2]


def test_every_phase_of_a_gan_agrees_across_processes():
    hfgen.train(toy_gan.ToyGAN, overrides=toy_gan.SETTINGS | {"run.dir": "one"})
    forks.run(2, toy_gan.__file__, "run.dir=two", "train.micro_batch=2")
    torch.testing.assert_close(state("two"), state("one"), rtol=1e-4, atol=1e-6)
    assert metrics("two")[0]["r1/loss"] == pytest.approx(metrics("one")[0]["r1/loss"], rel=1e-4)


def test_a_stream_with_a_broken_row_resumes_on_four_processes_and_then_on_one(hub):
    hub.add_dataset("me/uneven", write_parquet("repo", [7, 40, 13], broken={9}))
    settings = SPLITTABLE | {"data__source": "me/uneven", "data__cache": False}
    train(run__dir="unbroken", train__steps=20, **settings)
    train(train__steps=3, **settings)
    printed = forks.run(4, SCRIPT, *arguments(train__steps=16, data__workers=1, train__micro_batch=1, **settings))
    assert printed.count("00001-of-00003.parquet, row 2:") == 1 and "Traceback" not in printed
    train(train__steps=20, **settings)
    runs.assert_same_up_to_rounding("run", "unbroken")


def test_kills_at_any_moment_change_nothing():
    source = str(write_parquet("data", [30, 70]))
    settings = {"data__source": source, "model__dropout": 0.2, "train__steps": 60, "run__deterministic": True}
    train(run__dir="unbroken", **settings)
    delays = random.Random(0)
    for step in (3, 14, 25):  # with a checkpoint after every step, most kills fall inside a save or an export
        started = forks.Launch(1, SCRIPT, *arguments(checkpoint__every=1, data__workers=1, **settings))
        started.wait_until(lambda step=step: any(row["step"] >= step for row in metrics()))
        (decoder,) = (worker := psutil.Process(started.ranks[0].pid)).children()
        worker.suspend()
        if step == 3:
            with pytest.raises(HfgenError, match="Another run is using"):
                train(**settings)
        worker.resume()
        time.sleep(delays.uniform(0, 0.1))
        worker.kill()
        assert started.wait() == [-signal.SIGKILL]
        wait_for_the_end(decoder)
    assert checkpoint_steps()[-1] < 60
    train(**settings)
    runs.assert_identical("run", "unbroken")
    assert [row["step"] for row in metrics()] == [*range(1, 61)]


def test_a_kill_inside_a_save_costs_only_the_steps_since_the_last_one():
    train(train__steps=2, checkpoint__keep=1)
    Path("dying.py").write_text(
        "import os, hfgen.cli, hfgen.run_folder.checkpoints as c\n"
        "c.checksum = lambda path, real=c.checksum: os.kill(os.getpid(), 9) if 'draft' in str(path) else real(path)\n"
        "hfgen.cli.main()\n"
    )
    started = forks.Launch(1, "dying.py", "train", "edm", *arguments(checkpoint__keep=1))
    assert (started.wait(), checkpoint_steps()) == ([-signal.SIGKILL], [2])
    train(checkpoint__keep=1)
    train(run__dir="unbroken")
    runs.assert_identical("run", "unbroken")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000004"]


@pytest.mark.parametrize("target", ["one worker", "the launcher"])
def test_a_signal_makes_all_processes_save_and_exit(target):
    source = str(write_parquet("data", [50]))
    process = runs.start([*launcher(2), SCRIPT, *arguments(train__steps=10**6, data__source=source, data__workers=1)])
    runs.wait_for_step(process, "run", 3)
    ranks = workers(process)
    if target == "one worker":
        ranks[-1].send_signal(signal.SIGUSR1)
    else:
        process.terminate()
    output, _ = process.communicate(timeout=120)
    assert process.returncode != 0 and not psutil.wait_procs(ranks, timeout=30)[1]
    assert checkpoint_steps() == [metrics()[-1]["step"]], output
    assert "The same command resumes" in output


def test_a_hub_outage_for_one_process_makes_all_save_and_fail(hub):
    hub.add_dataset("me/outage", write_parquet("repo", [400, 400]))
    settings = {"data__source": "me/outage", "data__cache": False, "data__shuffle_buffer": 64, **SPLITTABLE}
    settings["data__download"] = False
    hub.fault = lambda method, path: 503 if "train-00000" in path and len(metrics()) >= 2 else None
    started = forks.Launch(2, SCRIPT, *arguments(train__steps=300, data__retry_minutes=0.01, **settings))
    assert started.wait() == [1, 1] and "The Hub kept failing" in started.printed
    stopped = metrics()[-1]["step"]
    assert checkpoint_steps() == [stopped]
    hub.fault = lambda method, path: None
    train(train__steps=stopped + 2, **settings)
    train(train__steps=stopped + 2, run__dir="unbroken", **settings)
    assert metrics()[-1]["loss"] == pytest.approx(metrics("unbroken")[-1]["loss"], rel=1e-2)


def test_two_machines_train_together_without_a_shared_run_folder(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    train(run__dir="one", **SPLITTABLE)
    train(run__dir="machine0/run", train__steps=2, **SPLITTABLE)
    Path("machine1").mkdir()
    meeting = ["--num_machines", "2", "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    machines = [
        runs.start([*launcher(2, *meeting, "--machine_rank", rank), SCRIPT, *arguments(**SPLITTABLE)], f"machine{rank}")
        for rank in "01"
    ]
    outputs = [machine.communicate(timeout=300)[0] for machine in machines]
    assert [machine.returncode for machine in machines] == [0, 0], outputs
    assert "processes   2" in outputs[0] and not any(Path("machine1").iterdir())
    runs.assert_same_up_to_rounding("machine0/run", "one")


def test_a_batch_that_does_not_divide_is_refused_once():
    result = launch(2, check=False, train__batch_size=7)
    assert result.stderr.count("train.batch_size=7 does not divide among 2 processes. Use a multiple, such as 8") == 1
    assert not Path("run").exists()


def test_on_a_terminal_there_is_a_bar_and_every_core_is_used():
    reader, terminal = pty.openpty()
    command = [
        *launcher(1, "--mixed_precision", "bf16"),
        "-m",
        "hfgen",
        "train",
        "edm",
        *arguments(train__threads=None),
    ]
    with subprocess.Popen(command, stdout=terminal) as process:
        assert process.wait(timeout=300) == 0
    shown = os.read(reader, 2**16).decode()
    assert "100%|" in shown and "left" in shown and "bf16" in shown
    assert f"cpu, {choose_threads(None, 1)} threads" in shown
    assert "%|" not in Path("run/log.txt").read_text() and "s/step" in Path("run/log.txt").read_text()
    assert AutoPipeline.from_pretrained("run").unet.dtype == torch.float32


def test_cores_are_shared_among_local_processes_whatever_the_launcher_set(monkeypatch):
    monkeypatch.setattr("hfgen.runtime.hardware.usable_cores", lambda: 8)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    assert os.environ["OMP_NUM_THREADS"] == "1"
    assert [choose_threads(None, 1), choose_threads(None, 4), choose_threads(3, 1)] == [8, 2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads' names from /proc")
def test_no_thread_of_gloo_outlives_the_interpreter():
    """One that does can abort the process after a finished run, if it is slow to free its last tensor."""
    Path("script.py").write_text(
        "import atexit, os, pathlib, sys\n"
        "names = lambda: [path.read_text() for path in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "report = lambda when: os.write(2, f'{when} {\"pt_gloo_runloop\" in str(names())}'.encode())\n"
        "atexit.register(report, 'at exit:')\n"
        "import hfgen.cli; hfgen.cli.main(sys.argv[1:]); report('after training:')\n"
    )
    printed = runs.run([*launcher(2), "script.py", "train", "edm", *arguments()]).stderr
    assert printed.count("after training: True") == printed.count("at exit: False") == 2, printed


def test_a_check_in_the_middle_of_a_run_leaves_ddp_in_step():
    """Compiled blocks are checked at a later step, by backward passes that DDP must not hear of."""
    Path("late.py").write_text(COMPILING_LATE)
    printed = forks.run(2, "late.py", "train", "edm", *runs.arguments(optim__eps=1e-2))
    assert "Checked against the plain path: compile (0 % off" in printed
    runs.assert_same_up_to_rounding("run", runs.train(run__dir="alone", optim__eps=1e-2))


COMPILING_LATE = """
import torch
from hfgen.cli import main
from hfgen.training import trainer
from hfgen.training.setup import Choices
from hfgen.runtime import compilation
from hfgen.training.fast import trial

make = Choices.make
Choices.make = lambda *arguments: make(*arguments)._replace(pieces={"compile": "auto"})
torch.compile, trial.seconds_of = lambda function, dynamic: function, lambda work, device: (work(), 1.0)[1]
compilation.BUDGET_SHARE, trainer._TIMED_STEPS = 1e9, range(1, 2)
main()
"""
