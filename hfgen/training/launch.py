"""`hfgen.train`: from a method and its settings to a finished run folder."""

import contextlib
import logging
from functools import partial
from pathlib import Path

import torch

from hfgen import hub
from hfgen.config.text import Overrides, to_yaml
from hfgen.errors import HfgenError, UserError, is_out_of_memory
from hfgen.method import Method
from hfgen.pipelines.repository import Contents
from hfgen.registry import find_method
from hfgen.runtime import hardware
from hfgen.runtime.randomness import derive_seed
from hfgen.runtime.world import World
from hfgen.training.choices import Choices
from hfgen.training.console import Console
from hfgen.training.engine import Engine, micro_batch_size
from hfgen.training.export import outline_card
from hfgen.training.fast.path import FastPath, WrongDeviceError
from hfgen.training.folder import RunFolder
from hfgen.training.journal import check_trackers
from hfgen.training.latents import Latents
from hfgen.training.loop import Loop
from hfgen.training.publisher import Destination, catch_up
from hfgen.training.request import Request, Setup
from hfgen.training.run import Run
from hfgen.training.stages import Stages
from hfgen.training.summary import summary
from hfgen.training.transfer import Weights, adopt, hand_on
from hfgen.training.validation import check_validation

log = logging.getLogger(__name__)


def train(
    method: str | type[Method],
    config: str | Path | None = None,
    overrides: Overrides = (),
    *,
    dry_run: bool = False,
    overwrite: bool = False,
) -> Path:
    """Train, or resume, and return the run folder. Every process of a launch calls this.

    Args:
        method: The name of one of hfgen's methods, or a `Method` subclass.
        config: A YAML file, or the name of one of the method's shipped configs.
        overrides: Settings that beat the config's, as `{"train.steps": 100}` or as `["train.steps=100"]`.
        dry_run: Print what would be done, and write nothing.
        overwrite: Replace another model in `hub.repo_id`, and an edited card there.
    """
    request = Request.parse(find_method(method), config, overrides)
    check_trackers(request.settings.log.trackers)
    world, console = World(), Console()
    folder = RunFolder.choose(request.settings.run.dir, request.method.name, request.defining)
    if request.names_only_a_folder:
        record = world.on_main(lambda: folder.read() if folder.manifest.exists() else None)
        request = request.standing_for(record) if record and record.method == request.method.name else request
    with console.attached(verbose=world.is_main):
        _launch(request, folder, world, console, dry_run, overwrite=overwrite)
        if not dry_run and request.settings.run.stage in (None, request.method.last_stage):
            log.info(f"Next: {request.method.next_command.format(folder.path)}")
    return folder.path


def _launch(
    request: Request,
    folder: RunFolder,
    world: World,
    console: Console,
    dry_run: bool,
    handed: Weights | None = None,
    overwrite: bool = False,
) -> None:
    """One run, after its earlier stages. If it is a stage itself, `handed` holds the weights that it needs."""
    settings = request.settings
    try:
        setup = world.on_main(lambda: _set_up(request, folder, world, dry_run))
        settings, choices = setup.settings, Choices.make(setup, world)
        stages = Stages(request.method, settings, folder)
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
            handed = world.on_main(lambda: None if folder.checkpoints.paths() else stages.weights(stages.names))
        with contextlib.suppress(WrongDeviceError):
            _run(request.method, setup, choices, world, folder, console, handed)
            return
        world.device = torch.device("cpu")
        _run(request.method, setup, Choices.make(setup, world), world, folder, console, handed)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        size = micro_batch_size(settings, world.size)
        smaller = f"train.micro_batch={size // 2}" if size > 1 else "a smaller model or data.resolution"
        raise UserError(
            f"The GPU ran out of memory with a train.micro_batch of {size}. Run the same command with {smaller}."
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
    if not dry_run and pushing.repo_id and pushing.training_state:
        # Only creating a repository tells whose an id without an owner is.
        repo_id = (
            pushing.repo_id if "/" in pushing.repo_id else hub.prepare_repository(pushing.repo_id, pushing.private)[0]
        )
        catch_up(folder, repo_id, name, request.defining)
        record = recall()
    setup = request.start(world) if record is None else request.resume(record, world)
    request.method.check(setup.settings, setup.info, micro_batch_size(setup.settings, world.size))
    check_validation(setup.settings, setup.dataset)
    return setup


def _begin(setup: Setup, folder: RunFolder, overwrite: bool) -> Destination | None:
    """Make the repository and the run folder."""
    pushing, destination = setup.settings.hub, None
    if pushing.repo_id:
        destination = Destination(*hub.prepare_repository(pushing.repo_id, pushing.private), overwrite)
        there = Contents.fetch(destination.repo_id)
        if not overwrite:
            there.require_room_for(setup.record.id, outline_card(setup))
        log.info(f"Pushing to {there.repo_id}, which is {there.visibility}.")
    folder.lock()
    folder.write(setup.record)
    return destination


def _run(
    kind: type[Method],
    setup: Setup,
    choices: Choices,
    world: World,
    folder: RunFolder,
    console: Console,
    handed: Weights | None,
) -> None:
    settings, dataset = setup.settings, setup.dataset
    with hardware.tuned(world.device, choices.threads, settings.run.deterministic):
        torch.manual_seed(derive_seed(settings.run.seed, "weights"))
        method = kind(settings, setup.info)
        log.info(summary(method, setup, choices, world, folder))
        hardware.warn_of_idle_gpus(world.device, world.local_size)
        if setup.initial_weights:
            adopt(method, setup.initial_weights, setup.initial_classes)
        if handed:
            hand_on(method, handed)
        latents = Latents(dataset, world.device) if settings.data.vae else None
        fast = FastPath(choices, world, folder, micro_batch_size(settings, world.size))
        run = Run(Engine(method, settings, fast, latents), setup, folder)
        run.restore()
        Loop(run, console).train(choices.workers)

    if previews := sorted(folder.previews.glob("step-*")):
        log.info(f"Images: {previews[-1]}")
    if run.validation and folder.best.exists():
        log.info(f"Best model: {folder.best}")
    log.info(f"Model: {folder.pipeline}")
