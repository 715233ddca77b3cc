"""What a launch decides from the machine it finds, and the summary that it prints before training."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from hfgen.config.schema import show
from hfgen.data.workers import usable_cores
from hfgen.methods.base import Method
from hfgen.training import hardware
from hfgen.training.engine import micro_batch_size
from hfgen.training.folder import RunFolder
from hfgen.training.request import Setup
from hfgen.training.schedule import Clock
from hfgen.world import World


class Choices(NamedTuple):
    """The settings that were left to the machine. They are chosen anew at each launch."""

    precision: str
    compiles: bool
    threads: int
    workers: int

    @classmethod
    def make(cls, setup: Setup, world: World) -> Self:
        train, workers = setup.settings.train, setup.settings.data.workers
        if workers is None:
            spare_cores = usable_cores() // world.local_size - 1
            workers = 0 if world.device.type == "cpu" or setup.dataset.source.decoded else max(0, min(8, spare_cores))
        return cls(
            precision=hardware.choose_precision(train.precision, world.device),
            compiles=world.device.type == "cuda" if train.compile == "auto" else train.compile,
            threads=hardware.choose_threads(train.threads, world.local_size),
            workers=workers,
        )


def summary(
    method: Method, setup: Setup, choices: Choices, world: World, folder: RunFolder, stages: Sequence[str] = ()
) -> str:
    settings, dataset = setup.settings, setup.dataset
    batch, micro = settings.train.batch_size, micro_batch_size(settings, world.size)
    counts = {name: sum(p.numel() for p in network.parameters()) for name, network in method.named_children()}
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
        "precision": f"{choices.precision}, {'compiled' if choices.compiles else 'eager'}",
        "seed": f"{settings.run.seed}{', deterministic' if settings.run.deterministic else ''}",
        "sized": " ".join(f"{key}={show(setup.record.settings[key])}" for key in sorted(setup.record.sized)),
    }
    return "\n".join(f"{name:<12}{text}" for name, text in rows.items() if text)
