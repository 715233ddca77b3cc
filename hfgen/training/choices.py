"""What a launch decides from the machine that it finds."""

from typing import Literal, NamedTuple, Self

from hfgen.runtime import hardware
from hfgen.runtime.precision import choose_precision, stated_precision
from hfgen.runtime.threads import usable_cores
from hfgen.runtime.world import World
from hfgen.training.request import Setup


class Choices(NamedTuple):
    """The settings that were left to the machine. They are chosen anew at each launch."""

    precision: str
    pieces: dict[str, Literal["auto", True]]
    """The pieces of the fast path to try. `auto` keeps one only if it pays, and compiles only a long run."""
    cpu_kernels: bool
    """Use the CPU's group norm with no check but its own, and with no timing, so that every launch rounds alike."""
    threads: int
    workers: int

    @classmethod
    def make(cls, setup: Setup, world: World) -> Self:
        train, workers = setup.settings.train, setup.settings.data.workers
        if workers is None:
            spare_cores = usable_cores() // world.local_size - 1
            workers = 0 if world.device.type == "cpu" or setup.dataset.source.decoded else max(0, min(8, spare_cores))
        device, deterministic = world.device.type, setup.settings.run.deterministic
        precision = choose_precision(train.precision, world.device)
        wanted: dict[str, Literal["auto", True, False]] = {
            "device": device not in ("cpu", "cuda"),
            "precision": precision != "fp32" and ("auto" if stated_precision(train.precision) == "auto" else True),
            "kernels": train.kernels if device == "cuda" else device == "cpu" and train.kernels is True,
            # Under `auto`, these two may depend on the clock, which a deterministic run must not.
            "compile": train.compile if device == "cuda" and not deterministic else train.compile is True,
            "graphs": device == "cuda" and (train.graphs is True if deterministic and world.size > 1 else train.graphs),
        }
        return cls(
            precision=precision,
            pieces={piece: how for piece, how in wanted.items() if how is not False},
            cpu_kernels=device == "cpu" and train.kernels == "auto",
            threads=hardware.choose_threads(train.threads, world.local_size),
            workers=workers,
        )
