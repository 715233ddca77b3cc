"""Forward and backward passes on a run's own batch, under any pieces of the fast path, that leave no trace."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from hfgen.data.loader import LocalBatch
from hfgen.errors import UserError
from hfgen.method import Batch, Progress
from hfgen.runtime import crashes, hardware
from hfgen.runtime.kernels import Fused
from hfgen.runtime.precision import difference
from hfgen.runtime.randomness import SampleRandom, preserved_generators, seed_generators
from hfgen.training.fast.path import Pieces
from hfgen.training.phases import PreparedPhase
from hfgen.training.sharding import local_shard, unsharded

if TYPE_CHECKING:
    from hfgen.training.trainer import Trainer

Results = dict[str, tuple[float, Tensor]]
"""For each phase, its loss and an even selection of its gradient's values."""

_FEW_SAMPLES = 4
_KEPT_VALUES = 2**22
_SCALE_STEPS, _SCALE_FACTOR = 7, 16
_TIMED_PASSES, _TIMED_SECONDS = 5, 0.2


def disagreement(found: Results, expected: Results) -> float:
    """The largest relative difference in a loss or a gradient. Where the expected ones are not finite, any will do."""
    errors = [0.0]
    for name, (loss, gradient) in expected.items():
        if math.isfinite(loss) and gradient.isfinite().all():
            found_loss, found_gradient = found[name]
            errors.append(abs(found_loss - loss) / max(1, abs(loss)) if math.isfinite(found_loss) else math.inf)
            errors.append(difference(found_gradient, gradient) if len(found_gradient) == len(gradient) else math.inf)
    return max(errors)


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    crashes.synchronize(device)
    began = time.perf_counter()
    work()
    crashes.synchronize(device)
    return time.perf_counter() - began


class Trial:
    """Inside the context, weights that start at zero are filled with noise, or they would hide the layers before them.

    Afterwards the weights, the buffers, the loss scales and PyTorch's generators are what they were.
    """

    def __init__(self, trainer: "Trainer", local: LocalBatch, progress: Progress) -> None:
        self.trainer, self.local, self.progress = trainer, local, progress
        self.method, self.path, self.device = trainer.method, trainer.fast, trainer.world.device
        self.phases = trainer.state.phases
        self._buffers = {name: buffer.clone() for name, buffer in self.method.named_buffers()}
        self._rates = [(module, name, getattr(module, name)) for module, name in _dropouts(self.method)]
        self._results: dict[tuple[Pieces, int, bool], Results] = {}
        self._seconds: dict[tuple[Pieces, bool], float] = {}

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            undo.callback(hardware.reset_peak_memory, self.device)
            undo.callback(self._restore_buffers)
            undo.enter_context(preserved_generators(self.device))
            faint = faint_parameters(self.method)
            undo.enter_context(_restoring(faint))
            for phase in self.phases:
                undo.callback(phase.scaler.load_state_dict, phase.scaler.state_dict())
            seed_generators(self.device, 0)
            fill_with_noise(faint)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def smaller_sizes(self) -> list[int]:
        """A few samples, in a number that the method accepts, and then one."""
        path = self.path
        for size in range(min(_FEW_SAMPLES, path.choices.micro_batch), path.choices.micro_batch):
            try:
                self.method.check(self.trainer.settings, self.method.data, size)
            except UserError:
                continue
            return [size, 1]
        return [path.choices.micro_batch, 1]

    def results(self, pieces: Pieces, size: int, dropout: bool) -> Results:
        """Without `dropout`, pieces that draw their masks differently can be compared."""
        key = pieces, size, dropout or not self._rates
        if key not in self._results or "graphs" in pieces:
            on_the_cpu = "device" in self.path.choices.pieces and "device" not in pieces
            measure = self._result_on_the_cpu if on_the_cpu else self._result
            with self._using(pieces, size, dropout) as batches:
                self._results[key] = {phase.name: measure(phase, batches[phase.name]) for phase in self.phases}
        return self._results[key]

    @contextmanager
    def blurred(self, noise: float) -> Iterator[None]:
        """Inside, each weight is off by about the share `noise`."""
        weights, known, self._results = list(self.method.parameters()), self._results, {}
        try:
            with _restoring(weights):
                seed_generators(self.device, 2)
                for weight in map(local_shard, weights):
                    weight.addcmul_(weight, torch.randn_like(weight), value=noise)
                yield
        finally:
            self._results = known

    def seconds(self, pieces: Pieces, dropout: bool) -> float:
        """Of a micro-batch, with each phase counted as often as it runs. Ask for the `results` first, as a warm-up."""
        key = pieces, dropout or not self._rates
        if key not in self._seconds:
            with self._using(pieces, self.path.choices.micro_batch, dropout) as batches:
                times = (self._least_seconds(phase, batches[phase.name]) / phase.every for phase in self.phases)
                self._seconds[key] = sum(times)
        return self._seconds[key]

    @contextmanager
    def _using(self, pieces: Pieces, size: int, dropout: bool) -> Iterator[dict[str, Batch]]:
        self.path.use(pieces)
        with ExitStack() as undo:
            for module, name, rate in () if dropout else self._rates:
                setattr(module, name, 0.0)
                undo.callback(setattr, module, name, rate)
            if not pieces:  # tuning cuDNN for the plain path would take longer than the checks
                undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
                torch.backends.cudnn.benchmark = False
            few = self.local._replace(
                samples=self.local.samples[:size],
                labels=self.local.labels[:size],
                positions=self.local.positions[:size],
                extras=self.local.extras[:size],
            )
            batches = self.trainer.batches.for_phases(few, self.progress, [phase.name for phase in self.phases])
            if "graphs" in pieces:
                # On other values than those that are compared, which shows up a graph that ignores its inputs.
                self.trainer.capture({name: _shuffled(batch) for name, batch in batches.items()})
            yield batches

    def _result(self, phase: PreparedPhase, batch: Batch) -> tuple[float, Tensor]:
        """Under fp16, the loss scale falls until nothing overflows, as it does in training."""
        for _ in range(_SCALE_STEPS):
            self._restore_buffers()
            seed_generators(self.device, 1)
            loss = self.trainer.accumulate(phase, [batch], alone=True)["loss"] * self.path.choices.accumulation_steps
            values = _selection(phase.parameters)
            phase.zero_grad()
            if self.path.precision != "fp16":
                break
            values /= phase.scaler.get_scale()
            if values.isfinite().all():
                break
            phase.scaler.update(phase.scaler.get_scale() / _SCALE_FACTOR)
        # Sharded processes pass together, so they must see the same results and decide alike.
        return float(self.trainer.world.mean(loss) if self.path.choices.shard else loss), values

    def _result_on_the_cpu(self, phase: PreparedPhase, batch: Batch) -> tuple[float, Tensor]:
        shared = self.method.mean_across_processes
        self._restore_buffers()
        twin = copy.deepcopy(self.method, {id(shared): shared, id(self.method.examples): self.method.examples}).cpu()
        for module in twin.modules():
            vars(module).pop("forward", None)  # a compiled one would call the original's layers
        twins = dict(zip(self.method.parameters(), twin.parameters(), strict=True))
        trained = [twins[parameter].requires_grad_() for parameter in phase.parameters]
        result = twin.phases()[self.phases.index(phase)].loss(batch.map(Tensor.cpu))
        loss, logged = result if isinstance(result, tuple) else (result, {})
        (loss / self.path.choices.accumulation_steps).backward(inputs=trained)
        return float(logged.get("loss", loss).detach()), _selection(trained)

    def _least_seconds(self, phase: PreparedPhase, batch: Batch) -> float:
        times: list[float] = []
        while len(times) < _TIMED_PASSES and sum(times) < _TIMED_SECONDS:
            times.append(seconds_of(partial(self.trainer.accumulate, phase, [batch], alone=True), self.device))
            phase.zero_grad()
        return min(times)

    def _restore_buffers(self) -> None:
        for name, saved in self._buffers.items():
            self.method.get_buffer(name).data.copy_(saved)


@contextmanager
def _restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    """In place, so that graphs still point at them. The copies wait on the host."""
    copies = [local_shard(tensor).to("cpu", copy=True) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, saved in zip(tensors, copies, strict=True):
            local_shard(tensor).copy_(saved)


def _shuffled(batch: Batch) -> Batch:
    """In another order and with other noise, but laid out alike."""
    rolled = batch.map(lambda tensor: torch.empty_like(tensor).copy_(tensor.roll(1, 0)))
    return replace(rolled, random=SampleRandom(batch.random.keys ^ 1))


def _selection(parameters: Sequence[Tensor]) -> Tensor:
    """A bounded number of their gradients' values. The stride fits no kernel's size, so it meets every tap."""
    stride = 1 + 6 * (sum(parameter.numel() for parameter in parameters) // (6 * _KEPT_VALUES))
    found = [
        unsharded(parameter.grad).flatten()[::stride].clone() for parameter in parameters if parameter.grad is not None
    ]
    return torch.cat(found).float().cpu()


def _dropouts(method: nn.Module) -> list[tuple[nn.Module, str]]:
    """The layers that drop something, each with the name of its rate."""
    kinds = {nn.modules.dropout._DropoutNd: "p", Fused: "dropout", nn.MultiheadAttention: "dropout"}
    layers = ((layer, name) for layer in method.modules() for kind, name in kinds.items() if isinstance(layer, kind))
    return [(layer, name) for layer, name in layers if getattr(layer, name)]


def _usual_size(parameter: Tensor) -> float:
    return (parameter.numel() / len(parameter)) ** -0.5 if parameter.ndim > 1 else 0.2


def fill_with_noise(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        local_shard(parameter).add_(torch.randn_like(local_shard(parameter)), alpha=_usual_size(parameter) / 2)


def faint_parameters(method: nn.Module) -> list[nn.Parameter]:
    """Those that are zero, or nearly."""
    parameters = [parameter for parameter in method.parameters() if parameter.numel()]
    sizes = torch.stack([unsharded(own.detach()).float().square().mean().sqrt() for own in parameters]).tolist()
    return [parameter for parameter, size in zip(parameters, sizes, strict=True) if size < _usual_size(parameter) / 10]
