"""From what the user asked for to a run's final settings, its data, and what is chosen for the machine."""

import math
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch

from hfgen.config.conditions import Conditions
from hfgen.config.schema import dump, merge, show, validate
from hfgen.config.settings import DURATIONS, Settings
from hfgen.config.text import Overrides, Values, find_config, parse_overrides, read_config, shipped_configs
from hfgen.data.dataset import READ_DIFFERENTLY, DataInfo, Dataset
from hfgen.data.loader import Loader
from hfgen.data.sources import canonical
from hfgen.errors import UserError
from hfgen.evaluation.names import check_metrics
from hfgen.method import Method
from hfgen.pipelines.drawing import from_bytes
from hfgen.pipelines.image import ImagePipeline
from hfgen.registry import METHODS
from hfgen.run_folder.record import Record, defines_run
from hfgen.runtime import hardware
from hfgen.runtime.launcher import Launcher
from hfgen.runtime.precision import choose_precision, has_native_bf16
from hfgen.runtime.threads import usable_cores
from hfgen.runtime.world import World
from hfgen.training import conditions
from hfgen.training.latents import Encoder
from hfgen.training.lora import RATE_FACTOR, base_sampler, check_lora
from hfgen.training.pretrained import Weights, class_names, data_settings, load_initial, pipeline_weights
from hfgen.training.uploader import Destination

MAX_DEFAULT_SIDE = 1024
_LEAST_FOR_BF16 = 2_000_000
"""In parameters. A smaller network's step is not bound by arithmetic, and keeps rounding alike in every run."""
_SOME_GPU = 2**34
"""The memory that is assumed when a run is sized for a GPU on a machine without one."""


class Setup(NamedTuple):
    settings: Settings
    dataset: Dataset
    info: DataInfo
    """The data as the method sees it: under `data.vae`, in latents."""
    record: Record
    initial_weights: Weights | None
    initial_classes: tuple[str, ...] = ()
    """Those of the model that the initial weights are from."""
    destination: Destination | None = None
    """Where to push, once the Hub has accepted it."""
    launcher: Launcher = Launcher()

    @property
    def asks_to_shard(self) -> bool:
        return self.launcher.shard if self.settings.train.shard is None else self.settings.train.shard

    def micro_batch(self, processes: int) -> int:
        """The largest equal part of a process's local batch that is within `train.micro_batch`."""
        local = self.settings.train.batch_size // processes
        if self.launcher.accumulation_steps:
            return local // self.launcher.accumulation_steps
        largest = min(local, self.settings.train.micro_batch or local)
        return next(size for size in range(largest, 0, -1) if local % size == 0)


@dataclass
class Request:
    """A launch's arguments, checked as far as they can be without opening anything."""

    method: type[Method]
    quickstart: Values
    stated: Values
    """The config file, under the overrides."""
    sizes_itself: bool
    typed: frozenset[str] = frozenset()
    """The keys that the command itself names."""
    recorded: Record | None = None
    """The run that it stands for, if it gives no defining setting of its own."""
    launcher: Launcher = field(default_factory=Launcher)

    @classmethod
    def parse(cls, method: type[Method], config: str | Path | None, overrides: Overrides) -> "Request":
        typed = parse_overrides(overrides)
        base = shipped_base(method)
        written = {} if config is None else read_config(find_config(config, base))
        if written.get("hub.repo_id", "") is None:  # a run's config.yaml, where hfgen 0.1.0 wrote its default, false
            written.pop("hub.private", None)
        stated = merge(method.schema, written, typed)
        for key in (
            "data.source",
            "data.vae",
            "data.conditioning_source",
            "model.text_encoder",
            "run.init_from",
            "eval.source",
        ):
            if isinstance(stated.get(key), str):
                stated[key] = canonical(stated[key])
        is_bare = config is None and stated.get("data.source") is None and "quickstart" in shipped_configs(base)
        quickstart = read_config(find_config("quickstart", base)) if is_bare else {}
        return cls(
            method, quickstart, stated, config is None and not is_bare, frozenset(typed), launcher=Launcher.read()
        )

    def __post_init__(self) -> None:
        self.given = merge(self.method.schema, self.quickstart, self.stated)
        self.settings = validate(self.method.schema, self.given)
        self.sizes_itself = self.sizes_itself or self.settings.run.size_for is not None
        check_metrics(self.settings.eval.metrics, self.method.metrics)
        given = self.stated if self.settings.run.init_from else self.given  # inherited settings beat the quickstart's
        self.defining = {key: value for key, value in dump(self.settings).items() if key in given and defines_run(key)}
        self.defining["data.source"] = self.settings.data.source
        if self.recorded:
            self.defining = self.recorded.requested

    @property
    def defaults(self) -> Values:
        """The values of the keys that it does not give, where neither the data nor another model decides them."""
        return {} if self.sizes_itself or self.settings.run.init_from else dump(self.settings)

    @property
    def folder_name(self) -> str:
        """A subclass that keeps the name of one of hfgen's methods must not resume that method's runs."""
        method = self.method
        return (
            f"{method.name}-{method.__name__}" if method.name in METHODS and "name" not in vars(method) else method.name
        )

    @property
    def names_only_a_folder(self) -> bool:
        return bool(self.settings.run.dir) and not any(map(defines_run, self.stated))

    def standing_for(self, record: Record) -> "Request":
        """With the run's recorded settings. Only a command that names a repository pushes to one."""
        settings = {key: value for key, value in record.settings.items() if not key.startswith(("hub.", "run.stage"))}
        stated = merge(self.method.schema, settings, self.stated)
        return replace(self, quickstart={}, stated=stated, sizes_itself=False, recorded=record)

    def resume(self, record: Record, world: World) -> Setup:
        durations = [f"train.{unit}" for unit in DURATIONS]
        kept = {k: v for k, v in record.settings.items() if defines_run(k) or k in record.sized or k in durations}
        kept = self.method.schema.unrecorded | kept
        if "data.conditions" in dict(self.method.schema.entries()):  # 0.1.0 knew no others
            kept.setdefault("data.conditions", ["labels"])
        if "data.mixing" in dict(self.method.schema.entries()):
            kept.setdefault("data.mixing", "narrow")
        settings = validate(
            self.method.schema,
            {"data.select_by": "position"} | kept | record.moved(self.defining),  # 0.1.0 did not record its rule
            {k: v for k, v in self.given.items() if not defines_run(k)},
            {"checkpoint.keep": self._checkpoints_to_keep(record)},
        )
        resumed = dump(settings)
        for key in sorted(self.typed & self.defining.keys() - record.settings.keys()):  # newer than the run
            if resumed.get(key) != self.defining[key]:
                raise UserError(
                    f"This run was started with {key}={show(resumed.get(key))}, and keeps that. "
                    "Leave the key out, or choose a new run.dir."
                )
        self._check_batch(settings, world.size)
        try:
            dataset, info, _ = _open(self.method, settings, world)
        except UserError as error:
            if "data.select_by" in record.settings:
                raise
            raise UserError(f"{error} {READ_DIFFERENTLY}") from None
        if dataset.holds_pixels:  # 0.1.0 did not record the range
            data = settings.data.model_copy(update={"value_range": dataset.settings.value_range})
            settings = settings.model_copy(update={"data": data})
        return Setup(settings, dataset, info, record._replace(settings=dump(settings)), None, launcher=self.launcher)

    def _checkpoints_to_keep(self, record: Record) -> int:
        """Fewer than before only if the command itself says so."""
        before, now = record.settings["checkpoint.keep"], self.settings.checkpoint.keep
        if "checkpoint.keep" in self.typed:
            return now
        return before if "checkpoint.keep" not in self.given else max(before, now) if before and now else 0

    def start(self, world: World) -> Setup:
        schema, inherited, weights, license = self.method.schema, {}, None, None
        classes: tuple[str, ...] = ()
        revision = None
        before = None
        if not self.sizes_itself or "train.batch_size" in self.given:
            self._check_batch(self.settings, world.size)
        model, trains_lora = self.settings.run.init_from, self.settings.lora.rank > 0
        pipeline = load_initial(model) if model else None
        if trains_lora:
            check_lora(self.method, self.settings, pipeline)
        if model and pipeline:
            inherited = self.method.inherit(pipeline) | data_settings(pipeline, model, self.stated)
            inherited |= conditions.inherited_settings(pipeline, self.settings.data)
            before = pipeline.conditions if isinstance(pipeline, ImagePipeline) else None
            if not (self.sizes_itself or self.quickstart):  # those runs are short, and need a short average
                inherited["ema.rampup"] = None
            weights, license = pipeline_weights(pipeline), pipeline.card.license if pipeline.card else None
            classes, revision = class_names(pipeline), pipeline.revision
            if trains_lora and "optim.lr" in inherited:
                inherited["optim.lr"] *= RATE_FACTOR
            if trains_lora:
                inherited |= base_sampler(pipeline, schema)
        given = merge(schema, self.quickstart, inherited, self.stated)
        dataset, info, of_text = _open(self.method, validate(schema, given), world, before)
        conditions.check_typed(self.typed, info.conditions)
        memory = hardware.gpu_memory(world.device)
        memory = {"cpu": None, "gpu": memory or _SOME_GPU, None: memory}[self.settings.run.size_for]
        if self.sizes_itself and "method.sigma_data" in dict(schema.entries()) and "method.sigma_data" not in given:
            info = replace(info, std=_measure_std(dataset))
        sized = self.method.suggest(info, memory, world.size) if self.sizes_itself else {}
        sized = {key: value for key, value in sized.items() if not ({key} | schema.rivals(key)) & given.keys()}
        if "train.batch_size" in sized:
            sized["train.batch_size"] += -sized["train.batch_size"] % (
                world.size * (self.launcher.accumulation_steps or 1)
            )
        found = {f"data.{key}": value for key, value in dump(dataset.settings).items()}
        settings = validate(schema, sized, given, found, of_text)
        for key, reason in settings.ignored_keys().items():
            if any(key in (typed, typed.rpartition(".")[0]) for typed in self.typed):
                raise UserError(f"{key} would have no effect, since {reason}. Leave it out.")
        self._check_batch(settings, world.size)
        unrecorded = [
            key for key in inherited if not defines_run(key) and key not in self.stated
        ]  # a resume keeps them
        keys = self.recorded.sized if self.recorded else [*sized, *unrecorded]
        record = Record(self.method.name, dump(settings), self.defining, keys, license, secrets.token_hex(6), revision)
        return Setup(settings, dataset, info, record, None if trains_lora else weights, classes, launcher=self.launcher)

    def _check_batch(self, settings: Settings, processes: int) -> None:
        batch, steps = settings.train.batch_size, self.launcher.accumulation_steps
        if batch % processes:
            raise UserError(
                f"train.batch_size={batch} does not divide among {processes} processes. "
                f"Use a multiple, such as {batch + -batch % processes}, or another number of processes."
            )
        if steps and batch // processes % steps:
            raise UserError(
                f"--gradient_accumulation_steps {steps} does not divide the {batch // processes} samples that each "
                f"process takes of train.batch_size={batch}, which is the whole batch of one update."
            )
        if steps and "train.micro_batch" in self.typed:
            raise UserError("--gradient_accumulation_steps and train.micro_batch both split the batch. Give only one.")


def shipped_base(method: type[Method]) -> str:
    """The name of the shipped method that it is or derives from, whose configs it takes; else its own."""
    names = (vars(kind).get("name", "") for kind in method.__mro__)
    return next((name for name in names if name in METHODS), method.name)


def _open(
    method: type[Method], settings: Settings, world: World, before: Conditions | None = None
) -> tuple[Dataset, DataInfo, Values]:
    """The data; the same as the method sees it; and the settings of the text encoder, if there are captions."""
    dataset = method.open_data(settings.data)
    if dataset.holds_pixels and not settings.data.resolution and max(dataset.info.shape[1:]) > MAX_DEFAULT_SIDE:
        raise UserError(
            f"The images are {'×'.join(map(str, dataset.info.shape[1:]))}, too large to train on unasked. "
            "Set data.resolution, for example to 64."
        )
    if dataset.source.latents and method.needs_pixels(settings):
        raise UserError(
            f"{settings.data.source} holds only latents, and these settings need the images too. "
            "Give the images as data.source, with data.vae."
        )
    dataset = conditions.choose(method, settings, dataset, before)
    dataset.check_broken(dataset.source.broken)
    info = dataset.info
    if dataset.settings.vae:
        encoder = Encoder(dataset, world.device)
        dataset.settings, info = encoder.with_statistics(), encoder.info
    return dataset, *conditions.for_model(settings, dataset, info)


def _measure_std(dataset: Dataset) -> float | None:
    """Of up to 256 images. Latents and fields are scaled to a known one."""
    if not dataset.holds_pixels or dataset.settings.vae:
        return None
    count = max(1, min(256, dataset.info.count, 2**24 // math.prod(dataset.info.shape)))
    with Loader(dataset, 0, count) as loader:
        return float(from_bytes(torch.from_numpy(next(iter(loader)).samples)).std(correction=0))


class Choices(NamedTuple):
    """The settings that were left to the machine. They are chosen anew at each launch."""

    precision: str
    pieces: dict[str, Literal["auto", True]]
    """The pieces of the fast path to try. `auto` keeps one only if it pays, and compiles only a long run."""
    cpu_kernels: bool
    """Use the CPU's group norm with no check but its own, and with no timing, so that every launch rounds alike."""
    compile_options: dict[str, Any] | None
    micro_batch: int
    accumulation_steps: int
    threads: int
    keeps_threads: bool
    """Even beside other busy programs. Only a run that depends on the clock anyway may do without some."""
    workers: int
    shard: bool

    @classmethod
    def make(cls, setup: Setup, world: World, parameters: int = 0) -> Self:
        train, workers = setup.settings.train, setup.settings.data.workers
        if workers is None:
            spare_cores = usable_cores() // world.local_size - 1
            workers = 0 if world.device.type == "cpu" or setup.dataset.source.decoded else max(0, min(8, spare_cores))
        device, deterministic = world.device.type, setup.settings.run.deterministic
        launcher, micro_batch = setup.launcher, setup.micro_batch(world.size)
        stated = (launcher.precision or "auto") if train.precision == "auto" else train.precision
        precision = choose_precision(stated, world.device)
        if stated == "auto" and parameters >= _LEAST_FOR_BF16 and has_native_bf16(world.device) and not deterministic:
            precision = "bf16"  # the checks keep it only if it is faster
        compiles = True if train.compile == "auto" and launcher.compile_options else train.compile
        wanted: dict[str, Literal["auto", True, False]] = {
            "device": device not in ("cpu", "cuda"),
            "precision": precision != "fp32" and ("auto" if stated == "auto" else True),
            "kernels": train.kernels if device == "cuda" else device == "cpu" and train.kernels is True,
            # Under `auto`, these two may depend on the clock, which a deterministic run must not.
            "compile": compiles if device == "cuda" and not deterministic else compiles is True,
            "graphs": device == "cuda" and (train.graphs is True if deterministic and world.size > 1 else train.graphs),
        }
        shard = setup.asks_to_shard and world.size > 1
        if shard:
            wanted["graphs"] = False
        return cls(
            precision=precision,
            pieces={piece: how for piece, how in wanted.items() if how is not False},
            cpu_kernels=device == "cpu" and train.kernels == "auto",
            compile_options=launcher.compile_options,
            micro_batch=micro_batch,
            accumulation_steps=train.batch_size // world.size // micro_batch,
            threads=hardware.choose_threads(train.threads or launcher.threads, world.local_size),
            keeps_threads=bool(
                train.threads or launcher.threads or deterministic or compiles is True or not train.minutes
            ),
            workers=workers,
            shard=shard,
        )
