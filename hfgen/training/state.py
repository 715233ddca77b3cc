"""Everything that training changes, and so everything that a checkpoint keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace

import torch
from torch import nn

from hfgen.config.settings import Settings
from hfgen.data.order import Cursor
from hfgen.errors import UserError
from hfgen.method import Method, Optimizer, Progress
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.stock import extend
from hfgen.run_folder.checkpoints import State
from hfgen.runtime.precision import to_memory_format
from hfgen.runtime.world import World
from hfgen.training.conditioner import Conditioner
from hfgen.training.ema import EMA, ema_decay, power_decay
from hfgen.training.latents import Latents
from hfgen.training.meter import LossLevels
from hfgen.training.muon import hidden_weights
from hfgen.training.optimizers import PreparedOptimizer
from hfgen.training.phases import GradientBuffer, PreparedPhase
from hfgen.training.schedule import Clock
from hfgen.training.sharding import Shards, unsharded_networks
from hfgen.training.validation import BestScore


class TrainingState:
    def __init__(
        self,
        method: Method,
        settings: Settings,
        world: World,
        count: int,
        latents: Latents | None,
        conditioner: Conditioner | None = None,
        shard: bool = False,
    ) -> None:
        """`count` is the size of the data."""
        self.method, self.settings, self.device, self.latents = method, settings, world.device, latents
        self.conditioner = conditioner
        method.mean_across_processes = world.mean
        method.to(world.device).train()
        if not shard:  # FSDP takes only contiguous weights
            to_memory_format(method)
        for name in method.frozen:
            method.get_submodule(name).eval().requires_grad_(False)

        phases = method.phases()
        self.shards = Shards(method, phases, world) if shard else None
        self._gathered: dict[str, nn.Module] = {}
        owner = self.shards.plain if self.shards else method
        averaged, ema = {name: owner.get_submodule(name) for name in method.averaged}, settings.ema
        self.trains_lora = settings.lora.rank > 0
        self.ema = EMA(averaged, self.trains_lora)
        same_std = ema.std if (ema.start, ema.every) == (0, 1) else None
        self.posthoc_emas = {
            std: self.ema if std == same_std else EMA(averaged, self.trains_lora) for std in ema.snapshot_stds
        }
        """The power-function EMAs of which the run saves snapshots, by relative width."""
        self._extra_emas = {std: extra for std, extra in self.posthoc_emas.items() if std != same_std}

        self.optimizers = {own: self._prepare(own) for own in dict.fromkeys(o for p in phases for o in p.optimizers)}
        buffers = {own: GradientBuffer(prepared.parameters.values()) for own, prepared in self.optimizers.items()}
        self.phases: list[PreparedPhase] = []
        for phase in phases:
            # DDP hooks into the parameters themselves, so it serves a phase only if no other trains them.
            is_shared = any(set(phase.optimizers) & set(other.optimizers) for other in phases if other is not phase)
            suits_ddp = world.size > 1 and phase.dense and not (is_shared or shard)
            optimizers, sums = (
                [self.optimizers[own] for own in phase.optimizers],
                [buffers[own] for own in phase.optimizers],
            )
            self.phases.append(PreparedPhase(phase, optimizers, sums, suits_ddp, world.device))
            if shard:
                self.phases[-1].ddp = self.phases[-1].objective

        self.clock = Clock.start(settings.train, count)
        self.cursors: dict[int, Cursor] = {}
        self.losses = LossLevels()
        self.best: BestScore | None = None
        self.awaiting: dict[str, float] | None = None
        """If the present step has not had its evaluation yet: the values to log with the scores."""

    @property
    def is_over(self) -> bool:
        return self.clock.done or (self.best is not None and 0 < self.settings.eval.patience <= self.best.misses)

    def train_only(self, phase: PreparedPhase) -> None:
        if len(self.optimizers) > 1:
            for optimizer in self.optimizers.values():
                for parameter in optimizer.parameters.values():
                    parameter.requires_grad_(optimizer in phase.optimizers)

    def update_emas(self, progress: Progress) -> None:
        self.ema.update(ema_decay(self.settings.ema, progress, self.settings.train.batch_size))
        for std, extra in self._extra_emas.items():
            extra.update(power_decay(std, progress.step + 1))

    def reset_emas(self) -> None:
        for ema in (self.ema, *self._extra_emas.values()):
            ema.update(0)

    def skipped_updates(self) -> tuple[int, int]:
        """How many in all, and how many in a row in the worst phase. This waits for the device."""
        return sum(int(phase.skipped) for phase in self.phases), max(int(phase.streak) for phase in self.phases)

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        modes = {module: module.training for module in self.method.modules()}
        self.method.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """All processes enter it together. Inside, any of them can use `pipeline`, even if the networks are sharded."""
        if self.shards:
            self._gathered = unsharded_networks(dict(self.shards.plain.items()) | dict(self.ema.networks.items()))
        try:
            yield
        finally:
            self._gathered = {}

    @contextmanager
    def pipeline(self) -> Iterator[Pipeline]:
        """The method's pipeline, on the EMA's weights, in eval mode."""
        networks = dict(self.method.named_children()) | dict(self.ema.networks.items()) | self._gathered
        with self.eval_mode():
            pipeline = extend(self.method.pipeline(networks))
            if self.latents:
                if not isinstance(pipeline, ImagePipeline):
                    raise UserError(f"{type(pipeline).__name__} cannot work in latents. Leave data.vae out.")
                pipeline.use_latents(self.latents.space, self.latents.encoder.vae)
            if self.conditioner and isinstance(pipeline, ImagePipeline):
                pipeline.use_conditions(self.conditioner.conditions, self.conditioner.text_encoder)
            if (
                self.settings.data.value_range
                and isinstance(pipeline, ImagePipeline)
                and "conditions" in pipeline.config
            ):
                conditions = replace(pipeline.conditions, sample_range=self.settings.data.value_range)
                pipeline.register_to_config(conditions=asdict(conditions))
            yield pipeline

    def tensors(self) -> State:
        """By the name of the checkpoint's file."""
        scalers = {f"{phase.name}.{key}": value for phase in self.phases for key, value in phase.state().items()}
        optimizers = {f"optimizer-{own.name}": prepared.state() for own, prepared in self.optimizers.items()}
        return self._weights() | {"guards": scalers} | optimizers

    def load_tensors(self, saved: State) -> None:
        for part, tensors in self._weights().items():
            for key, tensor in tensors.items():
                tensor.copy_(saved[part][key])
        for phase in self.phases:
            phase.restore({key: saved["guards"][f"{phase.name}.{key}"] for key in phase.state()})
        for own, prepared in self.optimizers.items():
            prepared.restore(saved[f"optimizer-{own.name}"])

    def _weights(self) -> State:
        frozen = tuple(f"{name}." for name in self.method.frozen)
        weights = {key: value for key, value in self.method.state_dict().items() if not key.startswith(frozen)}
        of_the_base = {name for name, p in self.method.named_parameters() if self.trains_lora and not p.requires_grad}
        return {
            "model": {key: value for key, value in weights.items() if key not in of_the_base},
            "average": self.ema.state_dict(),
            **{f"average-{std}": extra.state_dict() for std, extra in self._extra_emas.items()},
        }

    def _prepare(self, optimizer: Optimizer) -> PreparedOptimizer:
        owned = {parameter for network in optimizer.networks for parameter in network.parameters()}
        named = {name: p for name, p in self.method.named_parameters() if p in owned and p.requires_grad}
        networks = optimizer.networks if optimizer.settings.name == "muon" else ()
        matrices = [weight for network in networks for weight in hidden_weights(network)]
        return PreparedOptimizer(named, optimizer.settings, self.device, matrices)
