"""What a launch decides from the machine it finds, and the summary that it prints before training."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from hfgen import hardware
from hfgen.config.schema import show
from hfgen.methods.base import Method
from hfgen.precision import choose_precision
from hfgen.threads import usable_cores
from hfgen.training.engine import micro_batch_size
from hfgen.training.folder import RunFolder
from hfgen.training.request import Setup
from hfgen.training.schedule import Clock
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


def summary(
    method: Method, setup: Setup, choices: Choices, world: World, folder: RunFolder, stages: Sequence[str] = ()
) -> str:
    settings, dataset = setup.settings, setup.dataset
    batch, micro = settings.train.batch_size, micro_batch_size(settings, world.size)
    counts = {name: sum(p.numel() for p in network.parameters()) for name, network in method.named_children()}
    mode = {True: "compiled", False: "eager", "auto": "compiled if the run is long"}[choices.compiles]
    rows = {
        "method": method.name,
        "run": str(folder.path),
        "stages": ", ".join([*stages, method.last_stage]) if stages else "",
        "device": f"{hardware.device_name(world.device)}, {choices.threads} threads, {choices.workers} data workers",
        "processes": str(world.size),
        "parameters": ", ".join(f"{count:,} ({name})" for name, count in counts.items() if count),
        "data": "\n            ".join([f"{settings.data.source}: {dataset.describe()}", *dataset.source.notes]),
        "batch": f"{batch} = {world.size} × {batch // world.size // micro} × {micro} (processes × passes × samples)",
        "duration": Clock.start(settings.train, dataset.info.count).describe(),
        "precision": f"{choices.precision}, {mode}{', CUDA graphs' if choices.replays else ''}",
        "seed": f"{settings.run.seed}{', deterministic' if settings.run.deterministic else ''}",
        "sized": " ".join(f"{key}={show(setup.record.settings[key])}" for key in sorted(setup.record.sized)),
    }
    return "\n".join(f"{name:<12}{text}" for name, text in rows.items() if text)
