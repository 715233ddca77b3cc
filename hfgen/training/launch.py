"""`hfgen.train`: from a method and its settings to a finished run folder."""

import contextlib
import logging
import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hfgen import hub
from hfgen.config.schema import show
from hfgen.config.text import Overrides, parse_overrides, to_yaml
from hfgen.data import in_memory, report
from hfgen.errors import HfgenError, UserError, counted, is_out_of_memory
from hfgen.method import Method
from hfgen.pipelines.repository import Contents
from hfgen.registry import find_method
from hfgen.run_folder.folder import RunFolder
from hfgen.runtime import hardware
from hfgen.runtime.randomness import derive_seed
from hfgen.runtime.world import World
from hfgen.training import conditions
from hfgen.training.console import Console
from hfgen.training.export import outline_card
from hfgen.training.fast.path import WrongDeviceError
from hfgen.training.logger import check_trackers
from hfgen.training.lora import keep_base, start_lora
from hfgen.training.pretrained import Weights, load_pretrained
from hfgen.training.schedule import Clock
from hfgen.training.setup import Choices, Request, Setup
from hfgen.training.sharding import check_sharding
from hfgen.training.stages import Stages
from hfgen.training.trainer import Trainer
from hfgen.training.uploader import Destination, catch_up
from hfgen.training.validation import check_validation

log = logging.getLogger(__name__)


def train(
    method: str | type[Method],
    config: str | Path | None = None,
    overrides: Overrides = (),
    *,
    dry_run: bool = False,
    overwrite: bool = False,
    data: Any = None,
) -> Path:
    """Train, or resume, and return the run folder. Every process of a launch calls this.

    Args:
        method: The name of one of hfgen's methods, or a `Method` subclass.
        config: A YAML file, or the name of one of the method's shipped configs.
        overrides: Settings that beat the config's, as `{"train.steps": 100}` or as `["train.steps=100"]`.
        dry_run: Print what would be done, and write nothing.
        overwrite: Replace another model in `hub.repo_id`, and an edited card there.
        data: Images in place of `data.source`: a `datasets.Dataset`, a map-style torch `Dataset` of images or of
            (image, label) pairs, an array, or a pair of arrays. Every process passes the same.
    """
    if data is not None:
        typed = parse_overrides(overrides)
        if typed.get("data.source"):
            raise UserError("Give either data or data.source, and not both.")
        with in_memory.registered(data) as source:
            return train(method, config, typed | {"data.source": source}, dry_run=dry_run, overwrite=overwrite)
    request = Request.parse(find_method(method), config, overrides)
    check_trackers(request.settings.log.trackers)
    world, console = World(), Console()
    folder = RunFolder.choose(request.settings.run.dir, request.folder_name, request.defining)
    if request.names_only_a_folder:
        record = world.on_main(lambda: folder.read() if folder.manifest.exists() else None)
        request = request.standing_for(record) if record and record.method == request.method.name else request
    with console.attached(verbose=world.is_main):
        _launch(request, folder, world, console, dry_run, overwrite=overwrite)
        if not dry_run and request.settings.run.stage in (None, request.method.last_stage):
            options = conditions.sampling_options(folder.read().settings) if world.is_main else ""
            log.info(f"Next: {request.method.next_command.format(folder.path)}{options}")
    return folder.path


def _launch(
    request: Request,
    folder: RunFolder,
    world: World,
    console: Console,
    dry_run: bool,
    stage_weights: Weights | None = None,
    overwrite: bool = False,
) -> None:
    """One run, after its earlier stages. If it is a stage itself, `stage_weights` holds the weights that it needs."""
    micro_batch = 0
    try:
        setup = world.on_main(lambda: _set_up(request, folder, world, dry_run))
        choices, micro_batch = Choices.make(setup, world), setup.micro_batch(world.size)  # refuses a wrong precision
        stages = Stages(request.method, setup.settings, folder, setup.launcher)
        if dry_run:
            with torch.device("meta"):
                outline = request.method(setup.settings, setup.info)
            log.info(
                f"{to_yaml(setup.record.settings)}\n{summary(outline, setup, choices, world, folder, stages.names)}"
            )
            return
        setup = setup._replace(destination=world.on_main(partial(_begin, setup, folder, overwrite)))
        for stage in world.on_main(stages.due):
            console.file = folder.log if world.is_main else None
            log.info(f"Stage {stage.name}")
            needed = world.on_main(partial(stages.weights, stage.needs))
            _launch(stages.requests[stage.name], folder.stage(stage.name), world, console, False, needed)
        if not stages.reaches_last:
            return
        console.file = folder.log if world.is_main else None
        if stages.names:
            log.info(f"Stage {stages.last}")
            stage_weights = world.on_main(lambda: None if folder.checkpoints.paths() else stages.weights(stages.names))
        with contextlib.suppress(WrongDeviceError):
            _run(request.method, setup, world, folder, console, stage_weights)
            return
        world.device = torch.device("cpu")
        _run(request.method, setup, world, folder, console, stage_weights)
    except RuntimeError as error:
        if not (micro_batch and is_out_of_memory(error)):
            raise
        smaller = f"train.micro_batch={micro_batch // 2}" if micro_batch > 1 else "a smaller model or data.resolution"
        raise UserError(
            f"The GPU ran out of memory with a train.micro_batch of {micro_batch}. Run the same command with {smaller}."
        ) from None
    except HfgenError as error:
        console.record(str(error))
        raise
    finally:
        folder.unlock()


def _set_up(request: Request, folder: RunFolder, world: World, dry_run: bool) -> Setup:
    """A launch that is refused here has written nothing, unless it fetches its state from the Hub."""
    name, pushing = request.method.name, request.settings.hub
    recall = partial(folder.recall, name, request.defining, request.defaults)
    record = recall()
    if not dry_run and (folder.manifest.exists() or pushing.training_state):
        folder.lock()
    destination = None
    if not dry_run and pushing.repo_id and pushing.training_state:
        if "/" not in pushing.repo_id:  # only creating a repository tells whose it is
            destination = Destination(*hub.prepare_repository(pushing.repo_id, pushing.private))
        repo_id = destination.repo_id if destination else pushing.repo_id
        catch_up(folder, repo_id, name, request.defining)
        record = recall()
    setup = request.start(world) if record is None else request.resume(record, world)
    request.method.check(setup.settings, setup.info, setup.micro_batch(world.size))
    check_validation(setup.settings, setup.dataset)
    if setup.asks_to_shard:
        check_sharding(request.method, setup.settings, world.device)
    return setup._replace(destination=destination)


def _begin(setup: Setup, folder: RunFolder, overwrite: bool) -> Destination | None:
    """Make the repository and the run folder."""
    pushing, destination = setup.settings.hub, None
    if pushing.repo_id:
        destination = setup.destination or Destination(*hub.prepare_repository(pushing.repo_id, pushing.private))
        destination = destination._replace(overwrite=overwrite)
        there = Contents.fetch(destination.repo_id)
        if not overwrite:
            there.require_room_for(setup.record.id, outline_card(setup))
        log.info(f"Pushing to {there.repo_id}, which is {there.visibility}.")
    folder.lock()
    folder.write(setup.record)
    if setup.settings.lora.rank:
        keep_base(setup.record, folder)
    return destination


def _run(
    kind: type[Method],
    setup: Setup,
    world: World,
    folder: RunFolder,
    console: Console,
    stage_weights: Weights | None,
) -> None:
    settings = setup.settings
    torch.manual_seed(derive_seed(settings.run.seed, "weights"))
    method = kind(settings, setup.info)
    choices = Choices.make(setup, world, sum(parameter.numel() for parameter in method.parameters()))
    with (
        hardware.tuned(world.device, choices.threads, settings.run.deterministic),
        world.accelerator(choices.precision, choices.accumulation_steps, choices.shard) as accelerator,
    ):
        log.info(summary(method, setup, choices, world, folder))
        hardware.warn_of_idle_gpus(world.device, world.local_size)
        if settings.lora.rank:
            start_lora(method, setup.record, folder)
        elif setup.initial_weights:
            load_pretrained(method, setup.initial_weights, setup.initial_classes)
        if stage_weights:
            method.load_state_dict(stage_weights, strict=False)  # a later stage may need only some of them
        trainer = Trainer(method, setup, choices, accelerator, world, folder, console)
        trainer.train()

    if previews := sorted(folder.previews.glob("step-*")):
        log.info(f"Preview: {previews[-1]}")
    if trainer.monitor.validation and folder.best.exists():
        log.info(f"Best model: {folder.best}")
    log.info(f"Model: {folder.pipeline}")


def summary(
    method: Method, setup: Setup, choices: Choices, world: World, folder: RunFolder, stages: Sequence[str] = ()
) -> str:
    settings, dataset = setup.settings, setup.dataset
    split = f"{world.size} × {choices.accumulation_steps} × {choices.micro_batch}"
    counts = {name: sum(p.numel() for p in network.parameters()) for name, network in method.named_children()}
    mode = {True: "compiled", None: "eager", "auto": "compiled if the run is long"}[choices.pieces.get("compile")]
    effective = set(setup.record.sized) - settings.ignored_keys().keys()
    sized = " ".join(f"{key}={show(setup.record.settings[key])}" for key in sorted(effective))
    rows = {
        "method": method.name,
        "run": str(folder.path),
        "stages": ", ".join([*stages, method.last_stage]) if stages else "",
        "device": f"{hardware.device_name(world.device)}, {counted(choices.threads, 'thread')}, "
        f"{counted(choices.workers, 'data worker')}",
        "processes": f"{world.size}{', sharded' if choices.shard else ''}",
        "parameters": ", ".join(f"{count:,} ({name})" for name, count in counts.items() if count),
        "data": "\n".join(report.summary(dataset)),
        "conditions": conditions.describe(settings, setup.info),
        "batch": f"{settings.train.batch_size} = {split} (processes × passes × samples)",
        "duration": Clock.start(settings.train, dataset.info.count).describe(),
        "precision": f"{choices.precision}, {mode}{', CUDA graphs' if 'graphs' in choices.pieces else ''}",
        "seed": f"{settings.run.seed}{', deterministic' if settings.run.deterministic else ''}",
        "sized": "\n".join(textwrap.wrap(sized, 100, break_long_words=False, break_on_hyphens=False)),
    }
    return "\n".join(f"{name:<12}" + text.replace("\n", "\n" + " " * 12) for name, text in rows.items() if text)
