"""Scripts in processes of their own, as a launcher starts them, but forked from one that has done the imports.

That saves seconds for each. What depends on `accelerate launch` itself is tested through it, with `runs.launcher`.
"""

import contextlib
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import time
from pathlib import Path

from hfgen.registry import METHODS

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *(f"hfgen.{kind.partition(':')[0]}" for kind, _ in METHODS.values()),
        *("hfgen.training.launch", "hfgen.evaluation.evaluating", "torch._dynamo", "datasets"),
    ]
)
_FIRST_PORT = 12000 + 500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 32)
_PORTS = iter(range(_FIRST_PORT, _FIRST_PORT + 500))
_STARTED = []


def _work(arguments, environment, folder, output):
    os.environ.update(environment)
    os.chdir(folder)
    file = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    sys.argv = arguments
    if arguments[0] == "hfgen":
        runpy.run_module("hfgen", run_name="__main__")
    else:
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")


def free_port():
    """From a range of this pytest worker's own, and below those that the kernel hands out meanwhile."""
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("No port is free.")


def end_all():
    """After a failed test, ranks may be waiting for each other."""
    while _STARTED:
        _STARTED.pop().kill()


class Launch:
    """`arguments` start with a script or with `hfgen`."""

    def __init__(self, processes, *arguments):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": processes}
        handle, self._output = tempfile.mkstemp(dir=os.environ["HF_HOME"])
        os.close(handle)
        self.ranks = []
        for rank in range(processes):
            own = shared | {"LOCAL_WORLD_SIZE": processes, "RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {}
            work = [*map(str, arguments)], {key: str(value) for key, value in own.items()}, Path.cwd(), self._output
            self.ranks.append(CONTEXT.Process(target=_work, args=work))
            self.ranks[-1].start()
            _STARTED.append(self.ranks[-1])

    @property
    def printed(self):
        return Path(self._output).read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert all(rank.is_alive() for rank in self.ranks) and time.monotonic() < deadline, self.printed
            time.sleep(0.005)

    def wait(self):
        """The exit statuses."""
        deadline = time.monotonic() + 300
        for rank in self.ranks:
            rank.join(max(0, deadline - time.monotonic()))
        return [rank.exitcode for rank in self.ranks]


def run(processes, *arguments):
    """What they printed."""
    launch = Launch(processes, *arguments)
    assert launch.wait() == [0] * processes, launch.printed
    return launch.printed
