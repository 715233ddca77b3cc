"""Making the most of the device: precision, threads, memory and kernels."""

import contextlib
import ctypes
import logging
import os
import sys
from collections.abc import Iterator

import psutil
import torch

from hfgen.runtime.threads import usable_cores
from hfgen.runtime.world import World

log = logging.getLogger(__name__)


def inference_world(device: str | None = None) -> World:
    """The processes of a command other than training, each on its device or on the one that is named."""
    world = World(device)
    if world.device.type == "cpu":
        keep_freed_memory()
        if "ACCELERATE_MIXED_PRECISION" in os.environ:  # started by the launcher, which leaves it one thread
            torch.set_num_threads(choose_threads(None, world.local_size))
    return world


def choose_threads(wanted: int | None, local_processes: int) -> int:
    """The launcher sets OMP_NUM_THREADS=1 whatever the machine, so only a larger value was set on purpose."""
    stated = os.environ.get("OMP_NUM_THREADS", "")
    if wanted or (stated.isdecimal() and int(stated) > 1):
        return wanted or int(stated)
    return max(1, min(usable_cores(), psutil.cpu_count(logical=False) or sys.maxsize) // local_processes)


@contextlib.contextmanager
def tuned(device: torch.device, threads: int, deterministic: bool) -> Iterator[None]:
    """Set PyTorch's global switches for a run, and put them back afterwards."""

    def switch(threads: int, deterministic: bool, benchmark: bool) -> None:
        torch.set_num_threads(threads)
        if deterministic != torch.are_deterministic_algorithms_enabled():  # the call imports the whole compiler
            torch.use_deterministic_algorithms(deterministic)
        torch.backends.cudnn.benchmark = benchmark

    before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if device.type == "cpu":
        keep_freed_memory()
    switch(threads, deterministic, not deterministic)
    try:
        yield
    finally:
        switch(*before)


def keep_freed_memory() -> None:
    """Stop glibc from returning activations to the kernel after each step, only to fault them in again in the next."""
    trim_threshold, mmap_threshold = -1, -3
    with contextlib.suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)


def gpu_memory(device: torch.device) -> int | None:
    """The bytes that a run is sized for, in half precision; None on a CPU."""
    if device.type == "mps":  # it may take two thirds of the machine's memory, and trains in float32
        return psutil.virtual_memory().total // 3
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def peak_memory(device: torch.device) -> int:
    """Bytes: of the GPU where there is one, else of this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        with contextlib.suppress(RuntimeError):  # not every allocator keeps statistics
            torch.accelerator.reset_peak_memory_stats(device)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def warn_of_idle_gpus(device: torch.device, local_processes: int) -> None:
    if device.type == "cuda" and (visible := torch.cuda.device_count()) > local_processes:
        log.warning(f"Using {local_processes} of {visible} GPUs. To use all, launch with --num_processes {visible}.")
