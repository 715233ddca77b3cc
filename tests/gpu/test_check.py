"""`hfgen check`, on the tiny configs in place of the quickstarts."""

import json
import os
import signal
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch

import hfgen
from hfgen.check import cases, supervisor
from hfgen.cli import main
from hfgen.diffusion.edm import EDM
from hfgen.diffusion.flow import Flow
from support import gpu_runs, runs
from support import simulated_device as sim


def check(*arguments):
    """The exit status, and what was printed."""

    def train(method, config, overrides):
        small = {"train.batch_size": 2, "train.steps": 2} | (
            {"train.kernels": False} if gpu_runs.is_simulated() else {}
        )
        if method == "flow":  # its quickstart is a U-Net, but its tiny config a transformer
            overrides.pop("model.channel_mult", None)
        return hfgen.train(method, runs.tiny_config(method), overrides | small)

    if gpu_runs.is_simulated():
        cases.train, cases.default_batch_size = train, lambda pipeline: 1
        torch.compile = lambda function, dynamic: function
    with redirect_stdout(printed := StringIO()):
        try:
            main(["check", *arguments])
        except SystemExit as stop:
            return stop.code, printed.getvalue()
    return 0, printed.getvalue()


def results(printed):
    return {(case["method"], case["case"]): case["ok"] for case in json.loads(printed)["cases"]}


@pytest.mark.devices("h100", "apple", "real")
def test_it_passes_with_every_piece_of_the_device(device):
    status, printed = check("--methods", "flow,belfusion", "--json")
    pieces = ["device"] if device.backend == "mps" else ["precision", "graphs", "compile"]
    expected = {(method, case): True for method in ("flow", "belfusion") for case in (*pieces, "training")}
    assert results(printed).items() >= (expected | {("flow", "sampling"): True}).items(), printed
    assert status == 0 and json.loads(printed)["ok"] and ("belfusion/behaviour", pieces[0]) in results(printed)


@pytest.mark.devices("h100")
def test_a_mismatch_is_named_and_gives_status_1(device):
    loss = Flow.loss
    Flow.loss = lambda *arguments: loss(*arguments) * (2 if sim.is_capturing() else 1)
    status, printed = check("--methods", "flow")
    failed = [line.split()[:2] for line in printed.splitlines() if "FAILED" in line]
    assert status == 1 and failed[0] == ["flow", "graphs"] and "a simulated GPU, bf16" in printed, printed


@pytest.mark.devices("h100")
@pytest.mark.parametrize(
    ("fault", "case", "words"),
    [("crash", "graphs", "SIGSEGV"), ("error", "training", "KeyError"), ("hang", "training", "hung")],
)
def test_it_survives_a_case_that_ends_badly(device, fault, case, words):
    loss = EDM.loss

    def faulty(*arguments):
        if fault == "crash" and sim.is_capturing():
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "error":
            raise KeyError("unet")
        if fault == "hang":
            Path("hung").touch()
            signal.pause()
        return loss(*arguments)

    poll = supervisor.Connection.poll

    def impatient(pipe, seconds):
        while not poll(pipe, 0.05):
            if (mark := Path("hung")).exists():
                mark.unlink()
                return False
        return True

    EDM.loss, supervisor.Connection.poll = faulty, impatient
    status, printed = check("--methods", "edm", "flow", "--json")
    first = json.loads(printed)["cases"][0]
    assert status == 1 and (first["case"], first["ok"]) == (case, False) and words in first["note"], printed
    assert results(printed)["flow", "sampling"] and results(printed)["flow", "compile"]


@pytest.mark.devices("h100")
def test_on_a_gpu_it_ends_at_its_deadline_and_says_what_it_left(device):
    start = supervisor._Worker.start

    def slow_start(worker):
        machine, now = start(worker), time.monotonic
        time.monotonic = lambda: now() + supervisor.GPU_SECONDS
        return machine

    supervisor._Worker.start = slow_start
    status, printed = check("--methods", "edm")
    assert status == 0 and "2 not run" in printed and "hfgen check --methods edm" in printed, printed
