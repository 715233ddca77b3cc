"""The training loop and its step."""

import logging
import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from hfgen.data.loader import Loader, LocalBatch
from hfgen.method import Batch, Method, Progress
from hfgen.run_folder.checkpoints import Tensors
from hfgen.run_folder.folder import RunFolder
from hfgen.runtime.compilation import auto_budget
from hfgen.runtime.cores import CoreSharing
from hfgen.runtime.randomness import derive_seed, seed_generators
from hfgen.runtime.world import World
from hfgen.training.batches import Batches, Prefetcher
from hfgen.training.conditioner import Conditioner
from hfgen.training.console import Console
from hfgen.training.fast.checks import Checks
from hfgen.training.fast.path import FastPath
from hfgen.training.latents import Latents
from hfgen.training.monitor import Monitor
from hfgen.training.phases import PreparedPhase
from hfgen.training.saving import Saver
from hfgen.training.setup import Choices, Setup
from hfgen.training.signals import StopSignals
from hfgen.training.state import TrainingState

log = logging.getLogger(__name__)

_CALIBRATION_BATCH = 50
_TIMED_STEPS = range(5, 20)
"""The steps of a launch whose pace decides `train.compile=auto`."""
_CHECK_EVERY = 100
"""The most steps between two checks of the run's health, each of which waits for the device."""


class Trainer:
    """Every process has one, and calls it alike."""

    def __init__(
        self,
        method: Method,
        setup: Setup,
        choices: Choices,
        accelerator: Accelerator,
        world: World,
        folder: RunFolder,
        console: Console,
    ) -> None:
        self.method, self.settings, self.dataset = method, setup.settings, setup.dataset
        self.choices, self.accelerator, self.world = choices, accelerator, world
        latents = Latents(self.dataset, world.device) if self.settings.data.vae else None
        conditions = method.data.conditions
        conditioner = Conditioner(conditions, self.settings, world.device) if conditions else None
        self.state = TrainingState(
            method, self.settings, world, self.dataset.info.count, latents, conditioner, choices.shard
        )
        self.fast = FastPath(choices, accelerator, world, folder)
        self.batches = Batches(
            method.data,
            self.settings.run.seed,
            self.fast,
            latents,
            setup.dataset.holds_pixels,
            conditioner,
            method.needs_pixels(self.settings),
        )
        self.signals = StopSignals()
        self.monitor = Monitor(self.state, self.dataset, self.batches, self.signals, folder, console)
        self.saver = Saver(self.state, self.monitor, setup, world, folder)
        self.checks = Checks(self)
        threads = choices.threads if world.device.type == "cpu" else 1
        self.cores = CoreSharing(threads, world.local_size, choices.keeps_threads)
        self._timed_from = 0.0

    def train(self) -> None:
        """From the newest checkpoint, or from step 0, to the end of the run."""
        state, world = self.state, self.world
        if not self.saver.restore():
            self._calibrate()
        self.monitor.start()
        if state.awaiting is not None:  # the last launch ended during this evaluation
            with self.monitor.logging():
                self._evaluate()
        if not state.is_over:
            place = {"rank": world.rank, "processes": world.size, "step": state.clock.step, "cursors": state.cursors}
            seed, batch_size = self.settings.run.seed, self.settings.train.batch_size
            loader = Loader(self.dataset, seed, batch_size, workers=self.choices.workers, **place)
            with self.signals, loader, self.monitor.logging(), self.saver.finishing(), self.fast.guarding(), self.cores:
                self._loop(Prefetcher(loader, self.signals, world))
        self.saver.publish(last=True)

    def _loop(self, prefetcher: Prefetcher) -> None:
        state, clock, monitor, first_step = self.state, self.state.clock, self.monitor, self.state.clock.step
        monitor.broken_files = prefetcher.broken
        while not state.is_over:
            with self.saver.saving_on_error():
                local = prefetcher.next()
            self._compile_if_due(clock.step - first_step)
            self.before_step(clock.progress)
            if self.checks.are_due():
                with monitor.stopwatch.paused():
                    self.checks.run(local, clock.progress)
            if clock.step == first_step:
                self._prepare_ddp()
            if clock.step == 0:
                monitor.preview()
            metrics = self.step(local, clock.progress)
            state.cursors, clock.step = local.cursors, clock.step + 1
            monitor.count_step(metrics)
            self._after_step()
            self.cores.adapt()
        monitor.finish()

    # One step

    def before_step(self, progress: Progress) -> None:
        self.batches.keep_pace()
        self._seed_dropout(progress)
        self.method.before_step(progress)

    def step(self, local: LocalBatch, progress: Progress) -> dict[str, Tensor | float]:
        """Run the phases that are due, and update the EMA. The values to log stay on the device."""
        self._seed_dropout(progress)
        due = [phase for phase in self.state.phases if progress.step % phase.every == 0]
        batches = self.batches.for_phases(local, progress, [phase.name for phase in due])
        metrics: dict[str, Tensor | float] = {}
        for phase in due:
            micro_batches = batches[phase.name].split(self.choices.micro_batch)
            logged = self.fast.with_fallback(partial(self.accumulate, phase, micro_batches), phase.ddp is None)
            if self.world.size > 1 and phase.ddp is None:
                phase.average_gradients(self.world)
            prefix = "" if phase is self.state.phases[0] else f"{phase.name}/"
            metrics |= {prefix + name: value for name, value in (logged | self._update(phase, progress)).items()}
        self.method.after_step(progress)
        self.state.update_emas(progress)
        return metrics

    def accumulate(self, phase: PreparedPhase, micro_batches: Sequence[Batch], alone: bool = False) -> Tensors:
        """Leave the gradient on the phase's parameters, and return the values to log. `alone` leaves DDP out."""
        self.state.train_only(phase)
        with self.fast.active():
            if phase.name in self.fast.graphs or (self.world.size > 1 and phase.ddp is None and not alone):
                return self._accumulate_in_buffers(phase, micro_batches)
            model = phase.objective if phase.ddp is None or alone else phase.ddp
            logged: Tensors = {}
            for batch in micro_batches:
                with nullcontext() if batch is micro_batches[-1] else self.accelerator.no_sync(model):
                    logged = _added(logged, self._backward(phase, model, batch))
            return logged

    def _backward(self, phase: PreparedPhase, model: nn.Module, batch: Batch) -> Tensors:
        accelerator = self.accelerator
        accelerator.scaler = phase.scaler if self.fast.precision == "fp16" else None
        try:
            with accelerator.autocast():
                result = model(batch)
            loss, logged = result if isinstance(result, tuple) else (result, {})
            accelerator.backward(loss.float())
        except BaseException:
            phase.zero_grad()  # the pass may be tried again
            raise
        values = {"loss": loss} | logged
        return {name: value.detach().float() / self.choices.accumulation_steps for name, value in values.items()}

    def _update(self, phase: PreparedPhase, progress: Progress) -> dict[str, Tensor | float]:
        """All processes find the same norm here, so they skip the same updates."""
        if self.fast.precision == "fp16":
            for optimizer in phase.optimizers:
                optimizer.unscale(phase.scaler)
            phase.scaler.update()
        norms = torch.stack([optimizer.gradient_norm().to(self.world.device) for optimizer in phase.optimizers])
        skip = ~norms.isfinite().all()
        rates = [self.state.clock.learning_rate(optimizer.settings, progress) for optimizer in phase.optimizers]
        for optimizer, rate, norm in zip(phase.optimizers, rates, norms, strict=True):
            optimizer.step(rate, norm, skip.float())
        phase.count_update(skip)
        return {"lr": rates[0], "grad_norm": norms[0]}

    def _seed_dropout(self, progress: Progress) -> None:
        """PyTorch's own generators are seeded at each step, so a checkpoint need not keep their state."""
        seed = derive_seed(self.settings.run.seed, "dropout", progress.step, self.world.rank)
        seed_generators(self.world.device, seed)

    # The same without DDP: in a CUDA graph, or for a phase that DDP would get wrong

    def _accumulate_in_buffers(self, phase: PreparedPhase, micro_batches: Sequence[Batch]) -> Tensors:
        logged: Tensors = {}
        filled: list[set[int]] = [set() for _ in phase.buffers]
        for buffer in phase.buffers:
            buffer.zero()
        for batch in micro_batches:
            if phase.name in self.fast.graphs:
                values, indices = self.fast.graphs.replay(phase.name, (batch,))
            else:
                values, indices = self._backward_into_buffers(phase, batch)
            logged = _added(logged, values)
            filled = [known.union(new) for known, new in zip(filled, indices, strict=True)]
        for buffer, own in zip(phase.buffers, filled, strict=True):
            buffer.attach(own)
        return logged

    def _backward_into_buffers(self, phase: PreparedPhase, batch: Batch) -> tuple[Tensors, list[list[int]]]:
        """What a graph holds. The gradient of a pass lives only during that pass, in the activations' memory."""
        return self._backward(phase, phase.objective, batch), [buffer.collect() for buffer in phase.buffers]

    @property
    def graphable(self) -> list[PreparedPhase]:
        return [phase for phase in self.state.phases if phase.static and phase.ddp is None]

    def capture(self, batches: dict[str, Batch]) -> None:
        """A graph for each static phase. All warm-ups come first, so that they need no memory beside the graphs'."""
        graphs = self.fast.graphs
        missing = [phase for phase in self.graphable if phase.name not in graphs]
        with self.fast.active():
            for phase in missing:
                self.state.train_only(phase)
                for buffer in phase.buffers:
                    buffer.zero()  # so that it is allocated on the stream that updates the weights
                graphs.warm_up(partial(self._backward_into_buffers, phase), (batches[phase.name],))
            for phase in missing:
                self.state.train_only(phase)
                graphs.capture(phase.name, partial(self._backward_into_buffers, phase), (batches[phase.name],))

    # Before the first step, and between steps

    def _calibrate(self) -> None:
        if count := self.method.calibration_samples:
            with self.state.eval_mode(), self.fast.active():
                self.method.calibrate(self.batches.fixed(self.dataset, count, _CALIBRATION_BATCH))
            self.state.reset_emas()

    def _prepare_ddp(self) -> None:
        """Once it is known which phases are graphed, DDP takes the others that it suits."""
        warnings.filterwarnings("ignore", "Grad strides do not match")  # they differ only along axes of length 1
        warnings.filterwarnings("ignore", ".*broadcast_buffers", FutureWarning)  # Accelerate still passes it
        for phase in self.state.phases:
            if phase.suits_ddp and phase.name not in self.fast.graphs:
                self.state.train_only(phase)
                with self.fast.without_autocast():  # or Accelerate would build it in, where no check could turn it off
                    phase.ddp = self.accelerator.prepare(phase.objective)
            if phase.ddp is not None or (self.world.size == 1 and "graphs" not in self.fast.pieces):
                for buffer in phase.buffers:
                    buffer.release()

    def _compile_if_due(self, steps_taken: int) -> None:
        wanted, clock = self.fast.may_use("compile") and self.choices.pieces["compile"], self.state.clock
        budget = math.inf if wanted is True and steps_taken == 0 else 0
        if wanted == "auto" and steps_taken == _TIMED_STEPS.start:
            self._timed_from = clock.seconds
        if wanted == "auto" and steps_taken == _TIMED_STEPS.stop:
            budget = auto_budget(clock.seconds_left((clock.seconds - self._timed_from) / len(_TIMED_STEPS)))
            if budget:
                self.saver.save_and_export()  # in case the compiler ends the process
                log.info(f"Compiling, for at most {budget:,.0f} seconds.")
        if budget:
            self.fast.compile([network for own in self.state.optimizers for network in own.networks], budget)

    def _after_step(self) -> None:
        """Logging, previews, checkpoints and evaluations that are enabled also run after the final step."""
        state, settings, monitor, saver = self.state, self.settings, self.monitor, self.saver

        def due(every: int) -> bool:
            return every > 0 and (state.clock.step % every == 0 or state.is_over)

        if due(_CHECK_EVERY) or due(monitor.eval_every) or state.losses.first is None:
            monitor.check_health()
        if due(_CHECK_EVERY):
            with saver.saving_on_error():
                monitor.diagnose()
        if due(monitor.eval_every):
            state.awaiting = monitor.meter.read()
        elif due(settings.log.every):
            monitor.report(monitor.meter.read())
        saver.save_what_is_due(due(settings.checkpoint.every))  # before an evaluation, which may fail
        if state.awaiting is not None:
            with saver.saving_on_error() if self.world.size == 1 else nullcontext():  # it may fail in only one
                self._evaluate()
            if state.is_over and not state.clock.done:  # it has run out of patience
                saver.save_what_is_due(True)
        if due(settings.log.preview_every):
            with saver.saving_on_error(), monitor.stopwatch.paused():
                monitor.preview()
        if saver.saved_step == state.clock.step and not state.is_over:
            saver.publish(last=False)

    def _evaluate(self) -> None:
        with self.monitor.stopwatch.paused():  # or evaluating would shorten a run that is measured in minutes
            scores = self.monitor.evaluate()
            self.saver.export_if_best()
        self.monitor.report((self.state.awaiting or {}) | scores)
        self.state.awaiting = None
        self.saver.save_evaluation()


def _added(sums: Tensors, values: Tensors) -> Tensors:
    """New tensors even for the first pass, since the next replay of a graph overwrites its values."""
    return {name: sums.get(name, 0) + value for name, value in values.items()}
