"""The summary that a launch prints before training."""

import textwrap
from collections.abc import Sequence

from hfgen.config.schema import show
from hfgen.method import Method
from hfgen.runtime import hardware
from hfgen.runtime.world import World
from hfgen.training.choices import Choices
from hfgen.training.engine import micro_batch_size
from hfgen.training.folder import RunFolder
from hfgen.training.request import Setup
from hfgen.training.schedule import Clock


def summary(
    method: Method, setup: Setup, choices: Choices, world: World, folder: RunFolder, stages: Sequence[str] = ()
) -> str:
    settings, dataset = setup.settings, setup.dataset
    batch, micro = settings.train.batch_size, micro_batch_size(settings, world.size)
    counts = {name: sum(p.numel() for p in network.parameters()) for name, network in method.named_children()}
    mode = {True: "compiled", None: "eager", "auto": "compiled if the run is long"}[choices.pieces.get("compile")]
    sized = " ".join(f"{key}={show(setup.record.settings[key])}" for key in sorted(setup.record.sized))
    rows = {
        "method": method.name,
        "run": str(folder.path),
        "stages": ", ".join([*stages, method.last_stage]) if stages else "",
        "device": f"{hardware.device_name(world.device)}, {choices.threads} threads, {choices.workers} data workers",
        "processes": str(world.size),
        "parameters": ", ".join(f"{count:,} ({name})" for name, count in counts.items() if count),
        "data": "\n".join([f"{settings.data.source}: {dataset.describe()}", *dataset.source.notes]),
        "batch": f"{batch} = {world.size} × {batch // world.size // micro} × {micro} (processes × passes × samples)",
        "duration": Clock.start(settings.train, dataset.info.count).describe(),
        "precision": f"{choices.precision}, {mode}{', CUDA graphs' if 'graphs' in choices.pieces else ''}",
        "seed": f"{settings.run.seed}{', deterministic' if settings.run.deterministic else ''}",
        "sized": "\n".join(textwrap.wrap(sized, 100, break_long_words=False, break_on_hyphens=False)),
    }
    return "\n".join(f"{name:<12}" + text.replace("\n", "\n" + " " * 12) for name, text in rows.items() if text)
