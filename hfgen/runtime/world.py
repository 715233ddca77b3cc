"""The processes of a run, and how they agree.

Gradients travel through Accelerate's process group. Decisions (stop, save, this went wrong) travel through a Gloo group
beside it, on the hosts, so that taking one never makes a host wait for its device.
"""

import atexit
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, AutocastKwargs, DistributedDataParallelKwargs, DistributedType, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import GradientAccumulationPlugin, parse_flag_from_env, patch_environment, reduce
from torch import Tensor

from hfgen.errors import HfgenError, UserError, first_line

T = TypeVar("T")


@cache
def _host_group() -> Any:
    atexit.register(_disconnect)
    return dist.new_group(backend="gloo", timeout=timedelta(hours=6))  # the main process may scan or upload for long


def _disconnect() -> None:
    """End Gloo's threads while Python is whole. One that frees a tensor during the shutdown aborts the process."""
    if dist.is_initialized():
        # NCCL's group is left alone: closing it can wait for a process that has died.
        dist.destroy_process_group(None if dist.get_backend() == "gloo" else _host_group())
    _host_group.cache_clear()
    gc.collect()  # a group's threads end with the last reference to it


def _checked(device: str) -> torch.device:
    try:
        return torch.empty(1, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"Cannot use the device {device}: {first_line(error)}. Try --device cpu.") from None


class World:
    def __init__(self, device: str | None = None) -> None:
        """Each process works on the device that Accelerate gives it, unless one is named."""
        launched = int(os.environ.get("WORLD_SIZE", "1"))
        # Without `cpu`, several processes on a machine with no GPU would each train alone.
        on_cpu = launched > 1 and not (torch.cuda.is_available() or torch.xpu.is_available())
        lacks_nccl = torch.cuda.is_available() and not dist.is_nccl_available()  # as on Windows
        backend = {"backend": "gloo"} if lacks_nccl and "LOCAL_RANK" in os.environ else {}
        state = PartialState(cpu=on_cpu or parse_flag_from_env("ACCELERATE_USE_CPU"), **backend)
        if state.device.type == "xla":
            raise UserError("Accelerate's --tpu is not supported: hfgen does not run on TPUs.")
        self.size, self.rank = state.num_processes, state.process_index
        if self.size != launched:
            raise UserError(f"{launched} processes were launched, but they are not connected. Use `accelerate launch`.")
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self.is_main = self.rank == 0
        own = state.device
        self.device = _checked(device) if device else torch.device("cpu") if own.type == "cpu" else own
        if self.size > 1:
            _host_group()

    @contextmanager
    def accelerator(self, precision: str, accumulation_steps: int, is_sharded: bool) -> Iterator[Accelerator]:
        """An `Accelerator` for one run, on this world's device.

        Accelerate keeps its settings once for the whole process, and refuses to change them. So the run has settings
        of its own, and afterwards the program's own `Accelerator` finds its settings as they were.
        """
        before = {kind: kind._shared_state for kind in (PartialState, AcceleratorState, GradientState)}
        PartialState._shared_state = before[PartialState] | {"device": self.device}
        if PartialState._shared_state["distributed_type"] == DistributedType.FSDP:  # left by the program's own
            PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        AcceleratorState._shared_state, GradientState._shared_state = {}, {}
        handlers = [DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)]
        # Autocast's cache would keep a whole copy of every weight that has been gathered.
        handlers += [AutocastKwargs(cache_enabled=False)] if is_sharded else []
        try:
            with patch_environment(ACCELERATE_USE_FSDP="false"):  # the trainer shards, in the same way on any device
                accelerator = Accelerator(
                    mixed_precision=precision if precision in ("bf16", "fp16") else "no",
                    gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=accumulation_steps),
                    dynamo_backend="no",  # `Compiler` compiles block by block, which can be checked and undone
                    kwargs_handlers=handlers,
                )
            yield accelerator
        finally:
            for kind, state in before.items():
                kind._shared_state = state

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` in the main process. Every process gets its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        failure = None
        if self.is_main:
            try:
                outcome[0] = work()
            except Exception as error:  # another library's may not survive being sent
                failure, is_own = error, isinstance(error, HfgenError)
                outcome[1] = error if is_own else RuntimeError(f"The main process failed: {error!r}")
        dist.broadcast_object_list(outcome, src=0, group=_host_group())
        if outcome[1] is not None:
            raise failure or outcome[1]
        return outcome[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=_host_group())
        return values

    def collect(self, value: T) -> list[T]:
        """Every process's value for the main one, and an empty list for the others."""
        values = [value] * self.size if self.is_main else []
        if self.size > 1:
            dist.gather_object(value, values if self.is_main else None, dst=0, group=_host_group())
        return values

    def maxima(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        merged = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(merged, dist.ReduceOp.MAX, group=_host_group())
        return merged.tolist()

    def mean(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else reduce(tensor, "mean")

    def average_in_place(self, tensor: Tensor) -> None:
        """Unlike `mean`, it makes no copy."""
        dist.all_reduce(tensor.div_(self.size))
