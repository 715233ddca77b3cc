"""Scripts in processes of their own, as a launcher starts them, but forked from one that has done the imports.

That saves seconds for each. What depends on `accelerate launch` itself is tested through it, with `runs.launcher`.
"""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import time
from pathlib import Path

from hfgen.methods.registry import METHODS

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *(f"hfgen.methods.{name}" for name in METHODS),
        *("hfgen.training.launch", "hfgen.evaluation.evaluating", "torch._dynamo", "datasets"),
    ]
)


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


class Launch:
    """`arguments` start with a script or with `hfgen`."""

    def __init__(self, processes, *arguments):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": processes}
        handle, self._output = tempfile.mkstemp(dir=os.environ["HF_HOME"])
        os.close(handle)
        self.ranks = []
        for rank in range(processes):
            own = shared | {"LOCAL_WORLD_SIZE": processes, "RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {}
            work = [*map(str, arguments)], {key: str(value) for key, value in own.items()}, Path.cwd(), self._output
            self.ranks.append(CONTEXT.Process(target=_work, args=work))
            self.ranks[-1].start()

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
        for rank in self.ranks:
            rank.join(300)
        statuses = [rank.exitcode for rank in self.ranks]
        for rank in self.ranks:
            rank.kill()
        return statuses


def run(processes, *arguments):
    """What they printed."""
    launch = Launch(processes, *arguments)
    assert launch.wait() == [0] * processes, launch.printed
    return launch.printed
