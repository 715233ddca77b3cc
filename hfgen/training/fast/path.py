"""Which pieces of the fast path a run uses, and how it goes on when one of them fails."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NoReturn, TypeVar

import torch
from accelerate import Accelerator
from pydantic import BaseModel, TypeAdapter
from torch import nn

from hfgen import __version__
from hfgen.errors import HfgenError, first_line, is_out_of_memory, without_frames
from hfgen.files import write_text
from hfgen.run_folder.folder import RunFolder
from hfgen.runtime import crashes, hardware, kernels
from hfgen.runtime.compilation import Compiler
from hfgen.runtime.graphs import Graphs
from hfgen.runtime.precision import HALF_TYPES, float32_math
from hfgen.runtime.world import World
from hfgen.training.setup import Choices

log = logging.getLogger(__name__)

T = TypeVar("T")
Pieces = frozenset[str]

PIECES = {
    "device": ("The GPU", "Training on the CPU"),
    "precision": ("The precision {}", "Using fp32"),
    "kernels": ("The fused group norm", "Using PyTorch's"),
    "compile": ("torch.compile", "Running eagerly"),
    "graphs": ("The CUDA graph", "Launching kernels one by one"),
}
"""Each one's name, and what happens without it. Each is checked on top of those before it."""
_MAY_CRASH = ("graphs", "compile", "kernels")
"""The suspects when something fails in the middle of a run."""


class Findings(BaseModel):
    """On one machine, with one precision and one way of splitting the batch. Each table is by piece."""

    failed: dict[str, str] = {}
    """Why a piece is never used."""
    differences: dict[str, float | None] = {}
    """How far its gradient lay from the gradient without it; None if that could not be computed."""
    seconds: dict[str, tuple[float, float]] = {}
    """Of a micro-batch's forward and backward pass, without the piece and with it."""
    slower: list[str] = []
    """The pieces that are not worth using."""


def read_findings(path: Path) -> dict[str, Findings]:
    """By machine. A file that is missing or damaged only means that the checks are made again."""
    try:
        return TypeAdapter(dict[str, Findings]).validate_json(path.read_bytes())
    except (OSError, ValueError):
        return {}


def write_findings(path: Path, machine: str, findings: Findings) -> None:
    everything = read_findings(path) | {machine: findings}
    with suppress(OSError):  # a full disk must not end a run
        write_text(path, json.dumps({name: found.model_dump() for name, found in everything.items()}, indent=1))


class WrongDeviceError(Exception):
    """The run has to start again on the CPU."""


class FastPath:
    """It starts as the plain path: float32, PyTorch's own operators, launched one by one. `Checks` admits pieces."""

    def __init__(self, choices: Choices, accelerator: Accelerator, world: World, folder: RunFolder) -> None:
        self.choices, self.accelerator, self.world, self.folder = choices, accelerator, world, folder
        accelerator.native_amp = False
        self.pieces: Pieces = frozenset()
        """Those in use."""
        self.unchecked = set(choices.pieces)
        """Those that must be compared with the plain path before the next step."""
        self.graphs = Graphs(world.device)
        self.compiler: Compiler | None = None
        software = f"torch {torch.__version__}, hfgen {__version__}"
        batch = f"{choices.precision}, {world.size} × {choices.micro_batch} samples at once"
        self.machine = f"{hardware.device_name(world.device)}, {software}, {batch}"
        self.findings = Findings()

    @property
    def precision(self) -> str:
        return self.choices.precision if "precision" in self.pieces else "fp32"

    def may_use(self, piece: str) -> bool:
        """A piece that the user has asked for is not left out for being slow."""
        is_slow = piece in self.findings.slower and self.choices.pieces.get(piece) == "auto"
        return piece in self.choices.pieces and piece not in self.findings.failed and not is_slow

    def name(self, piece: str) -> str:
        return PIECES[piece][0].format(self.choices.precision)

    def compile(self, networks: Iterable[nn.Module], budget: float = math.inf) -> None:
        """Compile them during the next check, for at most about `budget` seconds."""
        self.compiler = Compiler(networks, budget, self.choices.compile_options)
        self.unchecked.add("compile")

    def use(self, pieces: Iterable[str]) -> None:
        if frozenset(pieces) != self.pieces:
            self.graphs.close()  # they hold the kernels of the old pieces
            self.pieces = frozenset(pieces)
            self.unchecked |= self.pieces & {"compile", "graphs"}
            self.accelerator.native_amp = self.precision in HALF_TYPES  # on a CPU too, where Accelerate ignores fp16

    @contextmanager
    def without_autocast(self) -> Iterator[None]:
        before, self.accelerator.native_amp = self.accelerator.native_amp, False
        try:
            yield
        finally:
            self.accelerator.native_amp = before

    @contextmanager
    def active(self, compiled: bool = True) -> Iterator[None]:
        """Everything but autocast, which must not cover a backward pass."""
        compiler = self.compiler if compiled and "compile" in self.pieces else None
        with (
            float32_math(self.precision),
            kernels.allowed("kernels" in self.pieces or self.choices.cpu_kernels),
            compiler.in_use() if compiler else nullcontext(),
        ):
            yield

    def drop(self, piece: str, reason: str) -> None:
        """For good, in this run on this machine."""
        if piece != "kernels" or reason != self.own_failure(piece):  # the kernel has already warned
            log.warning(f"{self.name(piece)} is unavailable ({reason}). {PIECES[piece][1]}.")
        self.findings.failed[piece] = reason
        self.unchecked.add(piece)  # so that the other processes hear of it
        self.use(self.pieces - {piece})
        self.save()
        if piece == "device":
            raise WrongDeviceError

    def own_failure(self, piece: str) -> str | None:
        """Kernels and compiled blocks fall back by themselves when a forward pass fails. This is why they have."""
        if piece == "compile":
            return self.compiler.failure if self.compiler else None
        return kernels.failures.get(self.world.device.type) if piece == "kernels" else None

    def save(self) -> None:
        if self.world.is_main:
            write_findings(self.folder.fast_path, self.machine, self.findings)

    def with_fallback(self, work: Callable[[], T], repeatable: bool = True) -> T:
        """Do the work. If it fails and then succeeds without some piece, that piece is dropped."""
        # Processes must agree on the loss scale, so with several the precision cannot change in the middle of a step.
        suspects = [piece for piece in (*_MAY_CRASH, "precision") if piece in self.pieces]
        suspects = [piece for piece in suspects if piece != "precision" or self.world.size == 1]
        try:
            return work()
        except Exception as error:
            if not suspects or isinstance(error, HfgenError) or not crashes.is_responsive(self.world.device):
                raise
            if not repeatable:
                self.give_up(error)
            failure = without_frames(error)
        before = self.pieces
        for culprits in dict.fromkeys([*((piece,) for piece in suspects), tuple(suspects)]):
            self.use(before.difference(culprits))
            with suppress(Exception):
                result = work()
                for piece in culprits:
                    self.drop(piece, first_line(failure))
                return result
        self.use(before)
        raise failure

    def give_up(self, error: Exception, culprit: str | None = None) -> NoReturn:
        """For work that the processes do together, and that one of them cannot repeat."""
        if is_out_of_memory(error) or _is_of_another_process(error):
            raise error
        crashes.blame([culprit] if culprit else [])
        raise self._fatal(error) from error

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Around all steps of a launch. If the process or its GPU dies inside, the next launch knows what to omit."""
        with ExitStack() as stack:
            stack.callback(self.graphs.close)
            if self.choices.pieces:
                self._recall()
                stack.enter_context(crashes.noted_in(self.folder.crash_note(self.world.rank)))
            try:
                yield
            except RuntimeError as error:
                if not self.choices.pieces or crashes.is_responsive(self.world.device):
                    raise
                raise self._fatal(error) from error

    def _fatal(self, error: Exception) -> Exception:
        culprits = crashes.pieces_in(self.folder.crash_note(self.world.rank), PIECES)[-1:]
        culprits = culprits or [piece for piece in _MAY_CRASH if piece in self.pieces]
        if not culprits:
            return HfgenError(f"The GPU failed: {first_line(error)}. The same command resumes the run.")
        crashes.blame(culprits)
        return HfgenError(
            f"The fast path failed, and this process cannot recover: {first_line(error)}. The same command resumes "
            f"the run without: {', '.join(culprits)}."
        )

    def _recall(self) -> None:
        """Load the findings of earlier launches, and drop the pieces that the last one's crash note names."""
        world, folder = self.world, self.folder
        self.findings = world.on_main(lambda: read_findings(folder.fast_path)).get(self.machine, Findings())
        note = folder.crash_note(world.rank)
        blamed = crashes.pieces_in(note, PIECES)
        # NCCL aborts a process whose peer has gone, which is no fault of the fast path.
        if not blamed and crashes.has_fatal_signal(note, counts_aborts=world.size == 1):
            blamed = [piece for piece in _MAY_CRASH if self.may_use(piece)]
        for piece in (piece for found in world.gather(blamed) for piece in found):
            self.findings.failed.setdefault(piece, "an earlier launch died while using it")
            self.save()
        note.unlink(missing_ok=True)
        for piece in [piece for piece in self.findings.failed if piece in self.choices.pieces]:
            unavailable = f"{self.name(piece)} is unavailable ({self.findings.failed[piece]}). {PIECES[piece][1]}."
            log.warning(f"{unavailable} To try it again, delete {folder.fast_path}.")
            if piece == "device":
                raise WrongDeviceError


def _is_of_another_process(error: Exception) -> bool:
    return isinstance(error, torch.distributed.DistError) or "gloo" in str(error).lower()
