"""Forward and backward passes on a run's own batch, under any pieces of the fast path, that leave no trace."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from hfgen.data.loader import LocalBatch
from hfgen.errors import UserError
from hfgen.method import Batch, Phase, Progress
from hfgen.runtime import crashes, hardware
from hfgen.runtime.kernels import Fused
from hfgen.runtime.precision import difference
from hfgen.runtime.randomness import SampleRandom, preserved_generators, seed_generators
from hfgen.training.engine import Engine
from hfgen.training.fast.path import Pieces
from hfgen.training.gradients import Inputs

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

    def __init__(self, engine: Engine, share: LocalBatch, progress: Progress) -> None:
        self.engine, self.share, self.progress = engine, share, progress
        self.method, self.path, self.device = engine.method, engine.fast, engine.world.device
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
            undo.enter_context(_restoring([*self.engine.guards.buffers(), *faint]))
            seed_generators(self.device, 0)
            fill_with_noise(faint)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def smaller_sizes(self) -> list[int]:
        """A few samples, in a number that the method accepts, and then one."""
        engine = self.engine
        for size in range(min(_FEW_SAMPLES, engine.micro_batch), engine.micro_batch):
            try:
                self.method.check(engine.settings, self.method.data, size)
            except UserError:
                continue
            return [size, 1]
        return [engine.micro_batch, 1]

    def results(self, pieces: Pieces, size: int, dropout: bool) -> Results:
        """Without `dropout`, pieces that draw their masks differently can be compared."""
        key = pieces, size, dropout or not self._rates
        if key not in self._results or "graphs" in pieces:
            on_the_cpu = "device" in self.path.choices.pieces and "device" not in pieces
            measure = self._result_on_the_cpu if on_the_cpu else self._result
            with self._using(pieces, size, dropout) as inputs:
                self._results[key] = {phase.name: measure(phase, inputs[phase.name]) for phase in self.engine.phases}
        return self._results[key]

    @contextmanager
    def blurred(self, noise: float) -> Iterator[None]:
        """Inside, each weight is off by about the share `noise`."""
        weights, known, self._results = list(self.method.parameters()), self._results, {}
        try:
            with _restoring(weights):
                seed_generators(self.device, 2)
                for weight in weights:
                    weight.data.addcmul_(weight.data, torch.randn_like(weight), value=noise)
                yield
        finally:
            self._results = known

    def seconds(self, pieces: Pieces, dropout: bool) -> float:
        """Of a micro-batch, with each phase counted as often as it runs. Ask for the `results` first, as a warm-up."""
        key = pieces, dropout or not self._rates
        if key not in self._seconds:
            with self._using(pieces, self.engine.micro_batch, dropout) as inputs:
                times = (self._least_seconds(phase, inputs[phase.name]) / phase.every for phase in self.engine.phases)
                self._seconds[key] = sum(times)
        return self._seconds[key]

    @contextmanager
    def _using(self, pieces: Pieces, size: int, dropout: bool) -> Iterator[dict[str, Inputs]]:
        engine, share = self.engine, self.share
        self.path.use(pieces)
        with ExitStack() as undo:
            for module, name, rate in () if dropout else self._rates:
                setattr(module, name, 0.0)
                undo.callback(setattr, module, name, rate)
            if not pieces:  # tuning cuDNN for the plain path would take longer than the checks
                undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
                torch.backends.cudnn.benchmark = False
            few = LocalBatch(share.samples[:size], share.labels[:size], share.positions[:size], {})
            inputs = engine.inputs(few, self.progress, engine.phases)
            if "graphs" in pieces:
                # On other values than those that are compared, which shows up a graph that ignores its inputs.
                engine.capture({name: values.shuffled() for name, values in inputs.items()})
            yield inputs

    def _result(self, phase: Phase, inputs: Inputs) -> tuple[float, Tensor]:
        """Under fp16, the loss scale falls until nothing overflows, as it does in training."""
        gradient = self.engine.gradients[phase.name]
        for _ in range(_SCALE_STEPS):
            self._restore_buffers()
            seed_generators(self.device, 1)
            loss = self.engine.accumulate(phase, [inputs], alone=True)["loss"] * gradient.passes
            values = _selection(gradient.parameters)
            gradient.clear()
            if (scale := gradient.loss_scale) is None:
                break
            values /= float(scale)
            if values.isfinite().all():
                break
            scale /= _SCALE_FACTOR
        return float(loss), values

    def _result_on_the_cpu(self, phase: Phase, inputs: Inputs) -> tuple[float, Tensor]:
        gradient, shared = self.engine.gradients[phase.name], self.method.mean_across_processes
        self._restore_buffers()
        twin = copy.deepcopy(self.method, {id(shared): shared}).cpu()
        for module in twin.modules():
            vars(module).pop("forward", None)  # a compiled one would call the original's layers
        twins = dict(zip(self.method.parameters(), twin.parameters(), strict=True))
        trained = [twins[parameter].requires_grad_() for parameter in gradient.parameters]
        samples, labels, keys = inputs.map(Tensor.cpu)
        result = twin.phases()[self.engine.phases.index(phase)].loss(Batch(samples, labels, SampleRandom(keys)))
        loss, logged = result if isinstance(result, tuple) else (result, {})
        (loss / gradient.passes).backward(inputs=trained)
        return float(logged.get("loss", loss).detach()), _selection(trained)

    def _least_seconds(self, phase: Phase, inputs: Inputs) -> float:
        times: list[float] = []
        while len(times) < _TIMED_PASSES and sum(times) < _TIMED_SECONDS:
            times.append(seconds_of(partial(self.engine.accumulate, phase, [inputs], alone=True), self.device))
            self.engine.gradients[phase.name].clear()
        return min(times)

    def _restore_buffers(self) -> None:
        for name, saved in self._buffers.items():
            self.method.get_buffer(name).data.copy_(saved)


@contextmanager
def _restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    """In place, so that graphs still point at them. The copies wait on the host."""
    copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, saved in zip(tensors, copies, strict=True):
            tensor.data.copy_(saved)


def _selection(parameters: Sequence[Tensor]) -> Tensor:
    """A bounded number of their gradients' values. The stride fits no kernel's size, so it meets every tap."""
    stride = 1 + 6 * (sum(parameter.numel() for parameter in parameters) // (6 * _KEPT_VALUES))
    found = [parameter.grad.flatten()[::stride].clone() for parameter in parameters if parameter.grad is not None]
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
        parameter.data.add_(torch.randn_like(parameter), alpha=_usual_size(parameter) / 2)


def faint_parameters(method: nn.Module) -> list[nn.Parameter]:
    """Those that are zero, or nearly."""
    parameters = [parameter for parameter in method.parameters() if parameter.numel()]
    sizes = torch.stack([parameter.detach().float().square().mean().sqrt() for parameter in parameters]).tolist()
    return [parameter for parameter, size in zip(parameters, sizes, strict=True) if size < _usual_size(parameter) / 10]
