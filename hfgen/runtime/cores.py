"""Sharing a CPU's cores with other busy programs.

PyTorch's threads wait for each other hundreds of times in a step. If one of them has to queue for a core, a step takes
several times as long as on a single thread.
"""

import threading
import time
from typing import Self

import psutil
import torch

from hfgen.runtime.threads import in_background

_INTERVAL_SECONDS = 0.5


class CoreSharing:
    """Between steps, it takes only as many threads as there are cores to be had.

    The number of threads changes rounding. A run that must be `exact` keeps them all, and stops them from spinning.
    """

    def __init__(self, threads: int, local_processes: int, exact: bool) -> None:
        self.threads, self.local_processes, self.exact = threads, local_processes, exact
        process = psutil.Process()
        self.cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(psutil.cpu_count() or 1)
        self._spare_team: threading.Event | None = None
        self._last = self._clocks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.threads > 1:
            self._use(self.threads)

    def adapt(self) -> None:
        if self.threads > 1 and time.monotonic() - self._last[0] >= _INTERVAL_SECONDS:
            before, self._last = self._last, self._clocks()
            passed, own, busy = (now - then for now, then in zip(self._last, before, strict=True))
            idle = max(0, len(self.cores) - busy / passed)
            self._use(max(1, min(self.threads, round(own / passed + idle / self.local_processes))))

    def _clocks(self) -> tuple[float, float, float]:
        """The time, this process's CPU time, and that of all processes on its cores."""
        times = [core for index, core in enumerate(psutil.cpu_times(percpu=True)) if index in self.cores]
        return time.monotonic(), time.process_time(), sum(core.user + core.system for core in times)

    def _use(self, threads: int) -> None:
        if not self.exact:
            torch.set_num_threads(threads)
        elif threads < self.threads and self._spare_team is None:
            self._spare_team = threading.Event()
            in_background(_hold_a_team, self._spare_team)
        elif threads == self.threads and self._spare_team is not None:
            self._spare_team.set()
            self._spare_team = None


def _hold_a_team(until: threading.Event) -> None:
    """GNU's OpenMP stops spinning while it has more threads than cores. It has no call to ask for that."""
    torch.ones(2**17).neg_()  # a parallel operation, for which this thread gets a team of its own
    until.wait()
