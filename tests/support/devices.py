"""The GPUs of the tests in `gpu/`. A simulated one cannot be uninstalled, so each case has a process of its own."""

import contextlib
import importlib
import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

SIMULATED = ("h100", "t4", "apple")
SIMULATED_TORCH = "2.13."
_IMPORTS = ("accelerate", "diffusers.pipelines.pipeline_utils", "diffusers.models.autoencoders", "torch._dynamo")
_SECONDS = 600


class Device(NamedTuple):
    kind: str
    """One of `SIMULATED`, or `real`."""
    backend: str

    @property
    def is_simulated(self):
        return self.kind != "real"

    @property
    def name(self):
        """For `Tensor.to`."""
        return "sim" if self.is_simulated else self.backend

    def run(self, function, **arguments):
        """Call a module's function on this device, in the current folder, and fail if it does."""
        __tracebackhide__ = True
        job = function.__code__.co_filename, function.__name__, arguments, Path.cwd(), Path("output.txt").resolve()
        if self.is_simulated:
            _server(self.kind).send(job)
            status = _server(self.kind).recv()
        else:  # a forked process cannot use a real GPU
            status = exit_status(_run_on_a_real_device, *job, method="spawn")
        if status:
            pytest.fail(f"Exit status {status} on {self.kind}:\n{job[-1].read_text()[-8000:]}", pytrace=False)


def find(kind):
    if kind != "real":
        if not torch.__version__.startswith(SIMULATED_TORCH) or sys.platform != "linux":
            pytest.skip(f"the simulated GPU rests on private interfaces of PyTorch {SIMULATED_TORCH}x on Linux")
        return Device(kind, "mps" if kind == "apple" else "cuda")
    if torch.backends.mps.is_available():
        return Device(kind, "mps")
    if not (torch.version.cuda and shutil.which("nvidia-smi") and os.environ["HFGEN_TESTS_OUTER_GPUS"]):
        pytest.skip("this machine has no GPU")
    return Device(kind, "cuda")


def exit_status(work, *arguments, method="fork"):
    process = multiprocessing.get_context(method).Process(target=work, args=arguments)
    process.start()
    process.join(_SECONDS)
    process.kill()
    process.join()
    return process.exitcode


def stop_servers():
    while _servers:
        process, _ = _servers.popitem()[1]
        process.kill()


_servers = {}


def _server(kind):
    """A process that has installed the device and done the imports, and that forks for each case."""
    if kind not in _servers:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(kind, theirs))
        process.start()
        theirs.close()
        _servers[kind] = process, ours
    return _servers[kind][1]


def _serve(kind, pipe):
    from support import simulated_device as sim

    for library in _IMPORTS:  # before the device, which they would take for a real one
        importlib.import_module(library)
    sim.install(getattr(sim, kind.upper()))
    from hfgen.registry import METHODS
    from hfgen.training.fast import checks, trial

    for module in (
        "check.cases",
        "evaluation.evaluating",
        "cli",
        *(kind.partition(":")[0] for kind, _ in METHODS.values()),
    ):
        importlib.import_module(f"hfgen.{module}")
    for operator in ("hfgen::group_norm", "hfgen::group_norm_backward"):
        sim.run_on_host(operator)
    # The simulator's own speed means nothing, so by default no piece is slower than another.
    trial.seconds_of = checks.seconds_of = lambda work, device: 1.0
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(exit_status(_run, *pipe.recv()))


def _run_on_a_real_device(*job):
    del os.environ["TRITON_INTERPRET"], os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ.pop("ACCELERATE_TORCH_DEVICE", None)
    if (visible := os.environ["HFGEN_TESTS_OUTER_GPUS"]) != "all":
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    _run(*job)


def _run(file, name, arguments, folder, output):
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.chdir(folder)
    with output.open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    try:
        runpy.run_path(file)[name](**arguments)
    except BaseException:  # pytest's own failures are no `Exception`
        traceback.print_exc()
        sys.exit(1)
