"""One training step of any method, and the tensors that the steps change."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hfgen import graphs
from hfgen.config.settings import Settings
from hfgen.data.dataset import Dataset
from hfgen.data.loader import Share
from hfgen.errors import UserError
from hfgen.methods.base import Method, Optimizer, Phase, Progress
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.stock import extend
from hfgen.precision import autocast, to_memory_format
from hfgen.randomness import SampleRandom, derive_seed
from hfgen.training.averaging import Averages, ema_decay, power_decay
from hfgen.training.batches import Batches
from hfgen.training.compilation import Compiler
from hfgen.training.gradients import Gradient
from hfgen.training.latents import Latents
from hfgen.training.schedule import learning_rate
from hfgen.training.updater import Guard, Tensors, Updater
from hfgen.world import World

State = dict[str, Tensors]

_CALIBRATION_BATCH = 50
_STEPS_AHEAD = 2


def micro_batch_size(settings: Settings, processes: int) -> int:
    """The largest equal part of one process's share of the batch that is within `train.micro_batch`."""
    share = settings.train.batch_size // processes
    return next(size for size in range(min(share, settings.train.micro_batch or share), 0, -1) if share % size == 0)


class Engine:
    def __init__(
        self, method: Method, settings: Settings, world: World, precision: str, replays: bool, latents: Latents | None
    ) -> None:
        self.latents = latents
        self.method, self.settings, self.world, self.precision = method, settings, world, precision
        self.micro_batch = micro_batch_size(settings, world.size)
        self.batches = Batches(method.data, world.device, precision, self.micro_batch, latents)
        method.mean_across_processes = world.mean
        method.to(world.device).train()
        to_memory_format(method, world.device)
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
        self.guards = nn.ModuleDict({phase.name: Guard(precision == "fp16") for phase in self.phases}).to(world.device)
        self.replayed = [phase.name for phase in self.phases if replays and phase.static]
        self.gradients = {
            phase.name: Gradient(phase, self._guard(phase), world, precision, self._overlaps(phase))
            for phase in self.phases
        }
        self.compiler: Compiler | None = None
        self._in_flight: deque[torch.Event] = deque()
        self._record_anew()

    def compile(self, budget: float = math.inf) -> None:
        """Compile the trained networks during the next step, for at most about `budget` seconds."""
        self.compiler = Compiler((network for optimizer in self.updaters for network in optimizer.networks), budget)
        self._record_anew()

    def step(self, share: Share, progress: Progress) -> dict[str, Tensor | float]:
        """Run the phases that are due and update the averages. The values to log come back on the device."""
        seed = self.settings.run.seed
        self._seed_dropout(derive_seed(seed, "dropout", progress.step, self.world.rank))
        slots = torch.from_numpy(share.positions - progress.samples)

        def keys(*purpose: str) -> Tensor:
            return self.batches.upload(SampleRandom.at(derive_seed(seed, *purpose, progress.step), slots).keys)

        samples = self.batches.samples(self.batches.upload(share.samples), SampleRandom(keys("latents")))
        labels = self.batches.labels(self.batches.upload(share.labels))
        metrics: dict[str, Tensor | float] = {}
        self.method.before_step(progress)
        for phase in self.phases:
            if progress.step % phase.every == 0:
                logged = self._accumulate(phase, samples, labels, keys("noise", phase.name)) | self._update(
                    phase, progress
                )
                prefix = "" if phase is self.phases[0] else f"{phase.name}/"
                metrics |= {prefix + name: value for name, value in logged.items()}
        self.method.after_step(progress)
        self.averages.update(ema_decay(self.settings.ema, progress, self.settings.train.batch_size))
        for std, average in self._extra_profiles.items():
            average.update(power_decay(std, progress.step + 1))
        self._keep_pace()
        return metrics

    def calibrate(self, dataset: Dataset) -> None:
        if self.method.calibration_samples:
            with self._resting():
                self.method.calibrate(self.batches.fixed(dataset, self.method.calibration_samples, _CALIBRATION_BATCH))
            for average in (self.averages, *self._extra_profiles.values()):
                average.update(0)

    def skipped_updates(self) -> tuple[int, int]:
        """How many in all, and how many in a row in the worst phase. This waits for the device."""
        guards = [guard for guard in self.guards.values() if isinstance(guard, Guard)]
        return sum(int(guard.skipped) for guard in guards), max(int(guard.streak) for guard in guards)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[Pipeline]:
        """The method's pipeline, on the averaged weights, ready to sample."""
        networks = dict(self.method.named_children()) | dict(self.averages.networks.items())
        with self._resting(), autocast(self.world.device, self.precision):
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

    def _accumulate(self, phase: Phase, samples: Tensor, labels: Tensor | None, keys: Tensor) -> dict[str, Tensor]:
        """Leave the gradient of the global batch on the phase's parameters."""
        if len(self.updaters) > 1:
            for optimizer, updater in self.updaters.items():
                for parameter in updater.parameters.values():
                    parameter.requires_grad_(optimizer in phase.optimizers)
        with self.compiler.in_use() if self.compiler else contextlib.nullcontext():
            return self.gradients[phase.name](samples, labels, keys, self.micro_batch)

    def _update(self, phase: Phase, progress: Progress) -> dict[str, Tensor | float]:
        """All processes hold the same gradient here, so they skip the same updates."""
        guard = self._guard(phase)
        updaters, scale = [self.updaters[optimizer] for optimizer in phase.optimizers], guard.loss_scale
        norms = torch.stack([updater.gradient_norm() for updater in updaters]).to(self.world.device)
        norms = norms if scale is None else norms / scale
        skip = ~norms.isfinite().all()
        rates = [learning_rate(updater.settings, progress) for updater in updaters]
        for updater, rate, norm in zip(updaters, rates, norms, strict=True):
            updater.step(rate, norm, skip.float(), scale)
        guard.record(skip)
        return {"lr": rates[0], "grad_norm": norms[0]}

    def _updater(self, optimizer: Optimizer) -> Updater:
        owned = {parameter for network in optimizer.networks for parameter in network.parameters()}
        named = {name: p for name, p in self.method.named_parameters() if p in owned and p.requires_grad}
        return Updater(named, optimizer.settings, self.world.device)

    def _overlaps(self, phase: Phase) -> bool:
        """DDP hooks into the parameters themselves, so it serves a phase only if no other trains them."""
        others = {optimizer for other in self.phases if other is not phase for optimizer in other.optimizers}
        is_plain = phase.dense and phase.name not in self.replayed and not others & set(phase.optimizers)
        return self.world.size > 1 and is_plain

    def _record_anew(self) -> None:
        if self.replayed and (recorder := graphs.recorder_for(self.world.device)):
            for name in self.replayed:
                self.gradients[name].record_with(recorder)

    def _keep_pace(self) -> None:
        """Let the host run only a little ahead of a GPU, so that the clock and a signal mean what they say."""
        if self.world.device.type == "cuda":
            self._in_flight.append(torch.cuda.current_stream().record_event())
            if len(self._in_flight) > _STEPS_AHEAD:
                self._in_flight.popleft().synchronize()

    def _guard(self, phase: Phase) -> Guard:
        guard = self.guards[phase.name]
        assert isinstance(guard, Guard)
        return guard

    def _seed_dropout(self, seed: int) -> None:
        """Seeded afresh at each step, PyTorch's own generators have no state that a checkpoint must keep."""
        torch.default_generator.manual_seed(seed)
        if self.world.device.type != "cpu":
            torch.get_device_module(self.world.device).manual_seed(seed)
