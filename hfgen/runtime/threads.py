"""Background work on daemon threads, so that a stalled download never holds up the process's exit."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(function: Callable[..., T], *arguments: Any) -> Future[T]:
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="hfgen-background", daemon=True).start()
    return future


def thread_map(function: Callable[[Any], T], items: Sequence[Any], threads: int = 16) -> list[T]:
    """`function` over `items`, in their order, on up to `threads` threads."""
    threads = min(threads, len(items))
    if threads <= 1:
        return [function(item) for item in items]
    shares = [in_background(thread_map, function, items[first::threads], 1) for first in range(threads)]
    results = [share.result() for share in shares]
    return [results[index % threads][index // threads] for index in range(len(items))]


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text("utf-8").split()
        cores = min(cores, max(1, round(int(quota) / int(period))))
    return cores
