"""Admitting the pieces of the fast path: each must agree with the path without it, and must not be slower."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from hfgen.data.loader import LocalBatch
from hfgen.errors import HfgenError, first_line, is_out_of_memory, without_frames
from hfgen.method import Progress
from hfgen.runtime import crashes
from hfgen.runtime.kernels import Fused
from hfgen.runtime.precision import HALF_TOLERANCE, HALF_TYPES
from hfgen.training.fast.path import PIECES, Pieces
from hfgen.training.fast.trial import Results, Trial, disagreement, seconds_of

if TYPE_CHECKING:
    from hfgen.training.trainer import Trainer

log = logging.getLogger(__name__)

TOLERANCE = 0.01
"""The largest relative difference between two gradients in float32. Half precision adds thrice its own rounding."""
NEVER_ROUNDING = 0.9
"""A gradient that is missing, or doubled, differs by 1."""
SLOWER = 1.1
"""A piece is slower if it takes this many times as long, which noise in the timing does not explain."""
LAUNCH_BOUND = 0.85
"""Graphs replace DDP if a step then takes at most this share of the time, with the exchange of gradients after it."""
CPU_BF16 = 0.85
"""A CPU uses bf16 unasked only if a pass then takes at most this share of the time."""
MAX_CHANGES = 12
"""How often a method's Python attributes may change before graphs are given up."""

_SAME_MASKS = ("compile", "graphs")
"""The pieces that draw dropout's masks as the path without them does."""


class _Outcome(NamedTuple):
    value: Any = None
    error: Exception | None = None

    @property
    def reason(self) -> str | None:
        return None if self.error is None else first_line(self.error)


class _Difference(NamedTuple):
    error: float | None
    """None if the path without the piece does not run."""
    limit: float


class Checks:
    """Every process has one and calls it alike. What fails in one process is dropped in all."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.path, self.world = trainer, trainer.fast, trainer.world
        self._attributes: dict[str, Any] = {}
        self._changes = 0

    def are_due(self) -> bool:
        """Ask before each step, once the method has prepared for it."""
        path = self.path
        if not path.choices.pieces:
            return False
        for piece in path.pieces:
            if reason := path.own_failure(piece):
                path.drop(piece, reason)
        if path.pieces & {"graphs", "compile"} and self._changes <= MAX_CHANGES and (name := self._changed()):
            self._changes += 1
            if self._changes <= MAX_CHANGES:
                path.unchecked |= path.pieces
            elif "graphs" in path.pieces:
                path.drop("graphs", f"the method's attribute {name} keeps changing, and is no buffer")
        return bool(self.world.maxima(bool(path.unchecked))[0])

    def run(self, local: LocalBatch, progress: Progress) -> None:
        path = self.path
        for failed, unchecked in self.world.gather((path.findings.failed, path.unchecked)):
            path.unchecked |= unchecked
            for piece in failed.keys() - path.findings.failed.keys():
                path.drop(piece, failed[piece])
        candidates = [piece for piece in PIECES if path.may_use(piece) and self._has_work(piece)]
        due = [piece for piece in candidates if piece in path.unchecked]
        kept = frozenset(candidates)
        if due:
            untimed = set(due) - path.findings.seconds.keys()
            with Trial(self.trainer, local, progress) as trial:
                kept = self._admit(trial, candidates, {*due, "graphs"})
            path.save()
            self._report([piece for piece in due if piece in kept], untimed)
        path.use(kept)
        path.unchecked.clear()
        self._attributes = self._python_attributes()

    def _admit(self, trial: Trial, candidates: list[str], due: set[str]) -> Pieces:
        findings, kept, doubted = self.path.findings, Pieces(), []
        for piece in candidates:
            if piece in due:
                if self._compare(trial, piece, kept) and self._needs_timing(piece):
                    self._time(trial, piece, kept)
                    doubted += [piece] if self._is_slower(piece) else []
                if piece in findings.failed:
                    continue
            kept |= {piece}
        kept = kept.difference(findings.failed)
        for piece in reversed(doubted):
            # While launching is the bottleneck, a piece that adds launches looks slower than it is inside a graph.
            if "graphs" in kept and piece != "graphs":
                self._time(trial, piece, kept - {piece})
            if self._is_slower(piece) and piece not in findings.failed:
                self._leave_out(piece)
            kept = Pieces(filter(self.path.may_use, kept))
        if "compile" in kept and not kept.issuperset(doubted):  # on other pieces, it is other code
            self._compare(trial, "compile", kept - {"compile", "graphs"})
            kept = kept.difference(findings.failed)
        if "graphs" in kept and any(self.world.gather(self.path.pieces != kept)):  # the one compared has been closed
            self._compare(trial, "graphs", kept - {"graphs"})
        return kept.difference(findings.failed)

    def _compare(self, trial: Trial, piece: str, base: Pieces) -> bool:
        """Drop the piece unless it agrees with `base`. Returns whether both could take a whole micro-batch."""
        whole, dropout = [self.path.choices.micro_batch], piece in _SAME_MASKS
        is_sharded = self.path.choices.shard  # then a pass that fails leaves the other processes waiting
        on_few = piece == "device" or is_sharded
        sizes = whole if dropout else trial.smaller_sizes() if on_few else whole + trial.smaller_sizes()
        for size in sizes:  # the path without a piece may need more memory than the run has
            expected = self._attempt(partial(trial.results, base, size, dropout))
            if expected.error and is_sharded:
                raise expected.error
            if expected.error is None or not is_out_of_memory(expected.error):
                break
        is_whole = size == self.path.choices.micro_batch and expected.error is None
        if is_whole and self._needs_timing(piece):  # now, since going back to `base` would close a graph
            self._attempt(partial(trial.seconds, base, dropout))
        with crashes.trying(piece, self.world.device):
            found = self._attempt(partial(self._difference, trial, piece, base, size, expected.value))
        if found.error and is_sharded:
            self.path.give_up(found.error, piece)
        # An operator that the GPU lacks, or an error of the plain path, is the method's own.
        if found.error and piece == "device":
            raise found.error
        if found.error and expected.error and (base <= {"device"} or is_out_of_memory(expected.error)):
            raise expected.error

        reason = self.path.own_failure(piece) or found.reason
        error, limit = found.value or _Difference(None, 0)
        if error is not None and error > limit:
            reason = reason or f"its results differ from those without it by {_percent(error)}"
        self.path.findings.differences[piece] = error if error is None or math.isfinite(error) else None
        self._drop_everywhere(piece, reason)
        if expected.error and piece not in self.path.findings.failed:
            name, why = self.path.name(piece), expected.reason
            log.warning(f"{name} is used unchecked, since the method does not run without it ({why}).")
        return all(self.world.gather(is_whole))

    def _needs_timing(self, piece: str) -> bool:
        """Only once, so that every launch of a run decides alike."""
        is_settled = piece in self.path.findings.seconds or piece in self.path.findings.failed
        is_untimed = self.trainer.settings.run.deterministic or self.path.choices.shard
        return not (is_settled or piece == "device" or is_untimed)

    def _difference(self, trial: Trial, piece: str, base: Pieces, size: int, expected: Results | None) -> _Difference:
        """Where rounding flips a leaky ReLU or the choice of a minimum, a gradient jumps without any fault.

        So a large difference gets a second look, at weights that are blurred by about as much as rounding. A fault
        shows there too. How far the blur alone moves the gradient tells how large such jumps are.
        """
        results = partial(trial.results, size=size, dropout=piece in _SAME_MASKS)
        found = results(base | {piece})
        if expected is None:
            return _Difference(None, 0)
        rounding = self.path.findings.differences.get("precision") if "precision" in base else 0
        error, limit = disagreement(found, expected), TOLERANCE + 3 * (HALF_TOLERANCE if rounding is None else rounding)
        limit = HALF_TOLERANCE if piece == "precision" else limit
        if limit < error < math.inf and piece != "graphs":
            with trial.blurred(torch.finfo(HALF_TYPES.get(self.path.choices.precision, torch.float16)).eps):
                blurred = results(base)
                error = min(error, disagreement(results(base | {piece}), blurred))
            limit += 2 * disagreement(blurred, expected) if piece == "precision" else 0
        return _Difference(error, min(limit, NEVER_ROUNDING))

    def _time(self, trial: Trial, piece: str, base: Pieces) -> None:
        dropout = piece in _SAME_MASKS or "graphs" in base
        with crashes.trying(piece, self.world.device):
            timed = self._attempt(partial(trial.seconds, base | {piece}, dropout))
        without = self._attempt(partial(trial.seconds, base, dropout))
        self._drop_everywhere(piece, timed.reason)
        times = self.world.maxima(*(math.inf if outcome.error else outcome.value for outcome in (without, timed)))
        if piece == "graphs" and self._graphs_replace_ddp:
            times[1] += self._exchange_seconds()
        if all(map(math.isfinite, times)):
            self.path.findings.seconds[piece] = times[0], times[1]

    def _exchange_seconds(self) -> float:
        """For each micro-batch, of averaging the gradients. DDP would do that during the backward pass."""
        exchanges = [partial(own.average_gradients, self.world) for own in self.trainer.state.phases if own.suits_ddp]
        times = [sum(seconds_of(exchange, self.world.device) for exchange in exchanges) for _ in range(2)]
        return self.world.maxima(min(times))[0] / self.path.choices.accumulation_steps

    def _has_work(self, piece: str) -> bool:
        if piece == "kernels":
            return any(isinstance(module, Fused) for module in self.trainer.method.modules())
        if piece == "compile":
            return self.path.compiler is not None
        return piece != "graphs" or bool(self.trainer.graphable)

    @property
    def _graphs_replace_ddp(self) -> bool:
        return any(phase.suits_ddp for phase in self.trainer.graphable)

    def _is_slower(self, piece: str) -> bool:
        without, timed = self.path.findings.seconds.get(piece, (1, 0))
        limit = LAUNCH_BOUND if piece == "graphs" and self._graphs_replace_ddp else SLOWER
        if piece == "precision" and self.world.device.type == "cpu":
            limit = CPU_BF16
        return timed > limit * without and self.path.choices.pieces[piece] == "auto"

    def _leave_out(self, piece: str) -> None:
        without, timed = self.path.findings.seconds[piece]
        times = f"{1000 * timed:.3g} ms a pass, against {1000 * without:.3g} without it"
        if piece == "graphs" and self._graphs_replace_ddp:
            log.info(f"Launching kernels is not the bottleneck, so DDP stays (a CUDA graph takes {times}).")
        else:
            log.info(f"{self.path.name(piece)} is no faster here ({times}). {PIECES[piece][1]}.")
        self.path.findings.slower.append(piece)

    def _attempt(self, work: Callable[[], Any]) -> _Outcome:
        try:
            return _Outcome(work())
        except HfgenError:
            raise
        except Exception as error:
            if not crashes.is_responsive(self.world.device):
                raise
            return _Outcome(error=without_frames(error))

    def _drop_everywhere(self, piece: str, reason: str | None) -> None:
        if reasons := [found for found in self.world.gather(reason) if found]:
            self.path.drop(piece, reasons[0])

    def _report(self, pieces: list[str], untimed: set[str]) -> None:
        findings, parts = self.path.findings, []
        for piece in pieces:
            error, times = findings.differences.get(piece), findings.seconds.get(piece)
            if error is not None:
                speed = f", {times[0] / times[1]:.1f}× the speed" if times and piece in untimed else ""
                parts.append(f"{self.path.precision if piece == 'precision' else piece} ({_percent(error)} off{speed})")
        if parts:
            log.info(f"Checked against the plain path: {', '.join(parts)}.")

    def _python_attributes(self) -> dict[str, Any]:
        method = self.trainer.method
        return vars(method) | dict(method.named_buffers(recurse=False))

    def _changed(self) -> str | None:
        """An attribute of the method that has another value than when graphs were captured, which they cannot see."""
        for name, value in self._python_attributes().items():
            old = self._attributes.get(name)
            if value is not old and not (isinstance(value, int | float | str) and value == old):
                return name
        return None


def _percent(share: float) -> str:
    return f"{100 * share:.2g} %" if share < 0.995 else f"{100 * share:,.0f} %"
