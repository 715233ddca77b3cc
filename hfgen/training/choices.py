"""What a launch decides from the machine that it finds."""

from typing import Literal, NamedTuple, Self

from hfgen import hardware
from hfgen.precision import choose_precision
from hfgen.threads import usable_cores
from hfgen.training.request import Setup
from hfgen.world import World


class Choices(NamedTuple):
    """The settings that were left to the machine. They are chosen anew at each launch."""

    precision: str
    compiles: Literal["auto", True, False]
    """`auto` leaves it to the loop, which knows the run's length once it has timed some steps."""
    replays: bool
    threads: int
    workers: int

    @classmethod
    def make(cls, setup: Setup, world: World) -> Self:
        train, workers = setup.settings.train, setup.settings.data.workers
        if workers is None:
            spare_cores = usable_cores() // world.local_size - 1
            workers = 0 if world.device.type == "cpu" or setup.dataset.source.decoded else max(0, min(8, spare_cores))
        on_cuda = world.device.type == "cuda"
        may_decide = on_cuda and not setup.settings.run.deterministic  # the decision depends on the clock
        return cls(
            precision=choose_precision(train.precision, world.device),
            compiles=train.compile if train.compile != "auto" or may_decide else False,
            replays=on_cuda and (world.size == world.local_size if train.graphs == "auto" else train.graphs),
            threads=hardware.choose_threads(train.threads, world.local_size),
            workers=workers,
        )
