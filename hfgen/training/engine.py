"""One training step of any method, and the tensors that the steps change."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from hfgen.config.settings import Settings
from hfgen.data.dataset import Dataset
from hfgen.data.loader import LocalBatch
from hfgen.errors import UserError
from hfgen.method import Method, Optimizer, Phase, Progress
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.stock import extend
from hfgen.runtime.kernels import Fused
from hfgen.runtime.precision import autocast, to_memory_format
from hfgen.runtime.randomness import SampleRandom, derive_seed, seed_generators
from hfgen.training.averaging import Averages, ema_decay, power_decay
from hfgen.training.batches import Batches
from hfgen.training.checkpoints import State
from hfgen.training.fast.path import FastPath
from hfgen.training.gradients import Gradient, GradientBuffer, Inputs
from hfgen.training.latents import Latents
from hfgen.training.schedule import learning_rate
from hfgen.training.updater import Guard, Tensors, Updater

_CALIBRATION_BATCH = 50


def micro_batch_size(settings: Settings, processes: int) -> int:
    """The largest equal part of one process's share of the batch that is within `train.micro_batch`."""
    share = settings.train.batch_size // processes
    return next(size for size in range(min(share, settings.train.micro_batch or share), 0, -1) if share % size == 0)


class Engine:
    def __init__(self, method: Method, settings: Settings, fast: FastPath, latents: Latents | None) -> None:
        self.method, self.settings, self.fast, self.latents = method, settings, fast, latents
        self.world = world = fast.world
        self.learning_rate = learning_rate
        self.micro_batch = micro_batch_size(settings, world.size)
        self.batches = Batches(method.data, fast, self.micro_batch, latents)
        method.mean_across_processes = world.mean
        method.to(world.device).train()
        to_memory_format(method)
        for name in method.frozen:
            method.get_submodule(name).eval().requires_grad_(False)
        averaged, ema = {name: method.get_submodule(name) for name in method.averaged}, settings.ema
        self.averages = Averages(averaged)
        reused = ema.std if (ema.start, ema.every) == (0, 1) else None
        self.profiles = {std: self.averages if std == reused else Averages(averaged) for std in ema.snapshot_stds}
        """The power-function averages of which the run saves snapshots, by relative width."""
        self._extra_profiles = {std: average for std, average in self.profiles.items() if std != reused}
        self.phases = method.phases()
        optimizers = dict.fromkeys(optimizer for phase in self.phases for optimizer in phase.optimizers)
        self.updaters = {optimizer: self._updater(optimizer) for optimizer in optimizers}
        self.buffers = {name: GradientBuffer(updater.parameters.values()) for name, updater in self.updaters.items()}
        self.gradients = {phase.name: self._gradient(phase) for phase in self.phases}
        self.guards = nn.ModuleDict({name: own.guard for name, own in self.gradients.items()}).to(world.device)

    def prepare(self, progress: Progress) -> None:
        """Before each step, and before the fast path is checked for it."""
        self.batches.keep_pace()
        self._seed_dropout(progress)
        self.method.before_step(progress)

    def step(self, share: LocalBatch, progress: Progress) -> dict[str, Tensor | float]:
        """Run the phases that are due and update the averages. The values to log come back on the device."""
        self._seed_dropout(progress)
        due = [phase for phase in self.phases if progress.step % phase.every == 0]
        inputs = self.inputs(share, progress, due)
        metrics: dict[str, Tensor | float] = {}
        for phase in due:
            gradient = self.gradients[phase.name]
            accumulate = partial(self.accumulate, phase, inputs[phase.name].split(self.micro_batch))
            logged = self.fast.surviving(accumulate, repeatable=gradient.ddp is None)
            if self.world.size > 1 and gradient.ddp is None:
                gradient.average()
            prefix = "" if phase is self.phases[0] else f"{phase.name}/"
            metrics |= {prefix + name: value for name, value in (logged | self._update(phase, progress)).items()}
        self.method.after_step(progress)
        self.averages.update(ema_decay(self.settings.ema, progress, self.settings.train.batch_size))
        for std, average in self._extra_profiles.items():
            average.update(power_decay(std, progress.step + 1))
        return metrics

    def inputs(self, share: LocalBatch, progress: Progress, phases: Sequence[Phase]) -> dict[str, Inputs]:
        """For each phase, the same samples with noise of its own."""
        batches, slots = self.batches, torch.from_numpy(share.positions - progress.samples)

        def keys(*purpose: str) -> Tensor:
            seed = derive_seed(self.settings.run.seed, *purpose, progress.step)
            return batches.upload(SampleRandom.at(seed, slots).keys)

        with self.fast.active():
            samples = batches.samples(batches.upload(share.samples), SampleRandom(keys("latents")))
        labels = batches.labels(batches.upload(share.labels))
        return {phase.name: Inputs(samples, labels, keys("noise", phase.name)) for phase in phases}

    def accumulate(self, phase: Phase, parts: Sequence[Inputs], alone: bool = False) -> Tensors:
        """Leave the parts' gradient on the phase's parameters. If `alone`, no other process takes part."""
        self._train_only(phase)
        with self.fast.active():
            return self.gradients[phase.name].accumulate(parts, alone)

    def gains_from(self, piece: str) -> bool:
        """Whether a piece of the fast path has anything to do here."""
        if piece == "kernels":
            return any(isinstance(module, Fused) for module in self.method.modules())
        if piece == "compile":
            return self.fast.compiler is not None
        return piece != "graphs" or bool(self._graphable())

    @property
    def graphs_replace_ddp(self) -> bool:
        return any(gradient.suits_ddp for gradient in self._graphable())

    def compile(self, budget: float = math.inf) -> None:
        self.fast.compile((network for optimizer in self.updaters for network in optimizer.networks), budget)

    def capture(self, inputs: dict[str, Inputs]) -> None:
        """A graph for each static phase. All warm-ups come first, so that they need no memory beside the graphs'."""
        missing = [gradient for gradient in self._graphable() if not gradient.is_graphed]
        for action in (Gradient.warm_up, Gradient.capture):
            for gradient in missing:
                self._train_only(gradient.phase)
                with self.fast.active():
                    action(gradient, inputs[gradient.phase.name])

    def distribute(self) -> None:
        """Once it is known which phases are graphed, give DDP the others that it suits."""
        for gradient in self.gradients.values():
            if gradient.suits_ddp and not gradient.is_graphed:
                self._train_only(gradient.phase)
                gradient.distribute()
        needed = [buffer for own in self.gradients.values() if own.uses_buffers for buffer in own.buffers]
        for buffer in set(self.buffers.values()).difference(needed):
            buffer.release()

    def calibrate(self, dataset: Dataset) -> None:
        if self.method.calibration_samples:
            with self._resting(), self.fast.active():
                self.method.calibrate(self.batches.fixed(dataset, self.method.calibration_samples, _CALIBRATION_BATCH))
            for average in (self.averages, *self._extra_profiles.values()):
                average.update(0)

    def skipped_updates(self) -> tuple[int, int]:
        """How many in all, and how many in a row in the worst phase. This waits for the device."""
        guards = [gradient.guard for gradient in self.gradients.values()]
        return sum(int(guard.skipped) for guard in guards), max(int(guard.streak) for guard in guards)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[Pipeline]:
        """The method's pipeline, on the averaged weights, ready to sample."""
        networks = dict(self.method.named_children()) | dict(self.averages.networks.items())
        with self._resting(), self.fast.active(compiled=False), autocast(self.world.device, self.fast.precision):
            pipeline = extend(self.method.pipeline(networks))
            if self.latents:
                if not isinstance(pipeline, ImagePipeline):
                    raise UserError(f"{type(pipeline).__name__} cannot work in latents. Leave data.vae out.")
                pipeline.use_latents(self.latents.space, self.latents.encoder.vae)
            yield pipeline

    @contextlib.contextmanager
    def _resting(self) -> Iterator[None]:
        modes = {module: module.training for module in self.method.modules()}
        self.method.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def state(self) -> State:
        frozen = tuple(f"{name}." for name in self.method.frozen)
        return {
            "model": {key: value for key, value in self.method.state_dict().items() if not key.startswith(frozen)},
            "average": self.averages.networks.state_dict(),
            **{f"average-{std}": average.networks.state_dict() for std, average in self._extra_profiles.items()},
            "guards": self.guards.state_dict(),
            **{f"optimizer-{optimizer.name}": updater.state() for optimizer, updater in self.updaters.items()},
        }

    def restore(self, state: State) -> None:
        for part, tensors in self.state().items():
            for key, tensor in tensors.items():
                tensor.copy_(state[part][key])
        for optimizer, updater in self.updaters.items():
            updater.restore(state[f"optimizer-{optimizer.name}"])

    def _train_only(self, phase: Phase) -> None:
        if len(self.updaters) > 1:
            for optimizer, updater in self.updaters.items():
                for parameter in updater.parameters.values():
                    parameter.requires_grad_(optimizer in phase.optimizers)

    def _update(self, phase: Phase, progress: Progress) -> dict[str, Tensor | float]:
        """All processes hold the same gradient here, so they skip the same updates."""
        gradient = self.gradients[phase.name]
        updaters, scale = [self.updaters[optimizer] for optimizer in phase.optimizers], gradient.loss_scale
        norms = torch.stack([updater.gradient_norm() for updater in updaters]).to(self.world.device)
        norms = norms if scale is None else norms / scale
        skip = ~norms.isfinite().all()
        rates = [self.learning_rate(updater.settings, progress) for updater in updaters]
        for updater, rate, norm in zip(updaters, rates, norms, strict=True):
            updater.step(rate, norm, skip.float(), scale)
        gradient.guard.record(skip, scales=scale is not None)
        return {"lr": rates[0], "grad_norm": norms[0]}

    def _updater(self, optimizer: Optimizer) -> Updater:
        owned = {parameter for network in optimizer.networks for parameter in network.parameters()}
        named = {name: p for name, p in self.method.named_parameters() if p in owned and p.requires_grad}
        return Updater(named, optimizer.settings, self.world.device)

    def _gradient(self, phase: Phase) -> Gradient:
        # DDP hooks into the parameters themselves, so it serves a phase only if no other trains them.
        others = {optimizer for other in self.phases if other is not phase for optimizer in other.optimizers}
        suits_ddp = self.world.size > 1 and phase.dense and not others & set(phase.optimizers)
        passes = self.settings.train.batch_size // self.world.size // self.micro_batch
        buffers = [self.buffers[optimizer] for optimizer in phase.optimizers]
        return Gradient(phase, Guard(), buffers, self.fast, passes, suits_ddp)

    def _graphable(self) -> list[Gradient]:
        return [gradient for gradient in self.gradients.values() if gradient.phase.static and gradient.ddp is None]

    def _seed_dropout(self, progress: Progress) -> None:
        """Seeded afresh at each step, PyTorch's own generators have no state that a checkpoint must keep."""
        seed = derive_seed(self.settings.run.seed, "dropout", progress.step, self.world.rank)
        seed_generators(self.world.device, seed)
