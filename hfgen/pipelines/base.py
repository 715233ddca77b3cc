"""What all hfgen pipelines share: saving, strict loading without repository code, and pushing."""

import functools
import inspect
import sys
import tempfile
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from diffusers import DiffusionPipeline, ModelMixin, SchedulerMixin
from safetensors import SafetensorError, safe_open

from hfgen import hub, registry
from hfgen.errors import UserError, did_you_mean, first_line, with_article
from hfgen.files import give_usual_mode
from hfgen.models.base import load_strictly
from hfgen.pipelines import layout
from hfgen.pipelines.acceleration import accelerated
from hfgen.pipelines.card import Card, Use, model_card
from hfgen.pipelines.classes import find_class
from hfgen.pipelines.repository import Contents, upload_pipeline
from hfgen.pipelines.saving import merge

_DOWNLOAD_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")
_OPTIONS = "_pipeline_options"
"""On a network: the names of its pipeline's components, and that pipeline's options."""


class Pipeline(DiffusionPipeline):
    card: Card | None = None
    """The model card that is saved and pushed with the pipeline. Without one, a short card is written."""
    run_id: str | None = None
    """Of the run that trained it."""
    loaded_from: Path | None = None
    """The folder that `from_pretrained` read. It is never saved."""
    revision: str | None = None
    """Its commit, if `from_pretrained` read it from the Hub."""
    dispensable: ClassVar[tuple[str, ...]] = ()
    """The components that sampling does not need, and whose folders may be missing."""
    not_inherited: ClassVar[tuple[str, ...]] = ("vae", "text_encoder")
    """The components whose weights `run.init_from` leaves behind."""
    own_metrics: ClassVar[tuple[str, ...]] = ()
    """What `hfgen eval` reports of it by default, besides what it reports of all images."""
    scoring_options: ClassVar[dict[str, Any]] = {}
    """The arguments under which its samples are scored, where those differ from its defaults."""

    def usage(self) -> str:
        """Python that shows what to do with the loaded `pipe`, for the model card."""
        return "output = pipe()"

    def use(self) -> Use:
        """All that the model card says about loading and calling it."""
        return Use.of_hfgen(self.usage())

    def accelerated(self, precision: str = "auto") -> AbstractContextManager[None]:
        """A context in which, on a GPU, the networks run in half precision and are replayed as CUDA graphs.

        It pays from a few calls with the same batch size on. Do not move the pipeline or replace its parts inside.
        """
        networks = [network for name, network in self.networks().items() if name not in ("vae", "text_encoder")]
        return accelerated(networks, self.device, precision)

    def save_samples(
        self, out: Path, count: int, seed: int, batch_size: int | None, overwrite: bool = False, **sampling: Any
    ) -> None:
        """What `hfgen sample` does with a pipeline that makes no images."""
        raise UserError(
            f"This {type(self).__name__} does not make samples from noise alone. Its README.md shows its use."
        )

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Replace an earlier pipeline of hfgen's there, but for an edited card. Other files need `overwrite=True`."""
        folder, overwrite = Path(save_directory), kwargs.pop("overwrite", False)
        pushing = {key: kwargs.pop(key) for key in ("commit_message", "private", "token", "create_pr") if key in kwargs}
        repo_id = kwargs.pop("repo_id", folder.name)
        if not kwargs.pop("safe_serialization", True):
            raise UserError("hfgen saves weights as safetensors only; leave safe_serialization on.")
        if folder.is_file():
            raise UserError(f"{folder} is a file, and a pipeline is a folder. Choose another name.")
        if (folder / "run.json").is_file() and layout.is_saved_by_hfgen(folder / "pipeline"):
            raise UserError(f"{folder} is a run folder, which loads as the run's own model. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
            draft = Path(scratch)
            self.write(draft, **kwargs)
            (self.card or model_card(type(self).__name__, self.use())).write(draft)
            for weights in draft.rglob("*.safetensors"):
                give_usual_mode(weights)
            merge(draft, folder, overwrite)
        if push_to_hub:
            self.push_to_hub(repo_id, overwrite=overwrite, **pushing)

    def write(self, folder: Path, **options: Any) -> None:
        """Put the components and the index into an empty folder."""
        super().save_pretrained(str(folder), **options)
        layout.finish_index(folder, type(self).__module__, list(self.components), self.run_id)

    def push_to_hub(
        self,
        repo_id: str,
        commit_message: str | None = None,
        private: bool | None = None,
        token: str | None = None,
        create_pr: bool = False,
        overwrite: bool = False,
        **saving: Any,
    ) -> str:
        """Upload the pipeline and its card, and return the commit's URL.

        A new repository is private, unless `private=False`. A card that was edited there stays, unless `overwrite`.
        """
        repo_id = repo_id if create_pr else hub.prepare_repository(repo_id, private, token)[0]
        there, message = Contents.fetch(repo_id, token), commit_message or "Upload the pipeline"
        with tempfile.TemporaryDirectory() as scratch:
            self.save_pretrained(scratch, **saving)
            url = upload_pipeline(Path(scratch), there, message, overwrite, token=token, create_pr=create_pr)
        print(f"Pushed to {repo_id}, which is {there.visibility}.", file=sys.stderr)
        return url

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | Path,
        *,
        torch_dtype: torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        variant: str | None = None,
        trust_remote_code: bool = False,
        use_safetensors: bool = True,
        low_cpu_mem_usage: bool = True,
        subfolder: str | None = None,
        device_map: str | torch.device | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load a run folder, a pipeline folder, a Hub id, or one of a run's checkpoints or EMA snapshots.

        Whatever the three flags say, no code from it runs. `device_map` is one device, or `auto` for the best one.
        Other keywords are the Hub client's (`revision`, `token`, `cache_dir`, `force_download`, `local_files_only`),
        or replace a component or an option of the pipeline.
        """
        download = {key: kwargs.pop(key) for key in _DOWNLOAD_OPTIONS if key in kwargs}
        model, weights = layout.earlier_weights(pretrained_model_name_or_path)
        folder = layout.locate(model, subfolder, variant, **download)
        index = layout.read_index(folder)
        pipeline = cls._load(folder, index, {"torch_dtype": dtype or torch_dtype, "variant": variant}, kwargs, download)
        pipeline.card, pipeline.run_id = Card.read(folder), index.get(layout.RUN_KEY)
        pipeline.loaded_from = folder.resolve()
        pipeline.revision = None
        if not Path(model).expanduser().exists():
            commit = next(path.name for path in (folder, *folder.parents) if path.parent.name == "snapshots")
            pipeline.note_origin(str(model), commit)
        if weights is not None:
            pipeline.blend({weights: 1.0})
            pipeline.card = pipeline.card and pipeline.card.noting(
                f"The weights are those of {Path(pretrained_model_name_or_path).name}."
            )
        return pipeline if device_map is None else pipeline.to(_one_device(device_map))

    @classmethod
    def _load(
        cls,
        folder: Path,
        index: dict[str, Any],
        model_options: dict[str, Any],
        kwargs: dict[str, Any],
        download: dict[str, Any],
    ) -> Any:
        if entry := index.get(layout.LORA_KEY):
            return cls._load_lora(folder, entry, model_options | kwargs | download)
        module, name = layout.pipeline_class(index)
        if layout.is_stock(index):
            layout.check_stock(name, str(folder))
            pipeline = registry.load(f"{registry.STOCK_PIPELINES[name]}:load")(folder, index, model_options, **kwargs)
            cls._require(pipeline, f"{folder} holds {with_article(name)}")
            return pipeline
        kind = cls._saved_class(module, name, folder)
        parameters = list(inspect.signature(kind.__init__).parameters)[1:]
        if unknown := sorted(kwargs.keys() - parameters):
            raise UserError(f"from_pretrained has no argument {unknown[0]}.{did_you_mean(unknown[0], parameters)}")

        components, _ = kind._get_signature_keys(kind)
        for name in parameters:
            is_newer = name in kind._optional_components and name not in index  # than the release that saved this
            if is_newer or (name in kind.dispensable and not (folder / name).is_dir()):
                kwargs.setdefault(name, None)
            elif name in components and name not in kwargs:
                kwargs[name] = _load_component(folder / name, index.get(name), model_options)
            elif name in index:
                kwargs.setdefault(name, index[name])
        try:
            return kind(**kwargs)
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(f"The parts and options of {folder} do not fit together: {first_line(error)}.") from error

    @classmethod
    def _load_lora(cls, folder: Path, entry: dict[str, Any], options: dict[str, Any]) -> Any:
        """Its base model, which then takes the adapter."""
        try:
            model, revision = entry["base_model"] or str((folder / layout.BASE).resolve()), entry["revision"]
            pipeline = cls.from_pretrained(model, **options | {"revision": revision})
            pipeline.become(folder, entry, model, revision)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{folder / layout.INDEX} is damaged: {first_line(error)}. Save it again.") from None
        return pipeline

    def note_origin(self, repo_id: str, revision: str) -> None:
        """It has been loaded from this commit on the Hub."""
        self.revision = revision

    @classmethod
    def from_pipe(cls, pipeline: DiffusionPipeline, **kwargs: Any) -> Self:
        """Another pipeline on the same weights, from one of hfgen's or of Diffusers. Keywords replace its parts."""
        dtype, name = kwargs.pop("dtype", kwargs.pop("torch_dtype", None)), type(pipeline).__name__
        if isinstance(pipeline, Pipeline):
            kind = cls if issubclass(cls, type(pipeline)) else type(pipeline)
            given = pipeline.components | pipeline.options
            for key in kwargs.keys() - given.keys():
                raise UserError(f"from_pipe has no argument {key}.{did_you_mean(key, given)}")
            copy = kind(**given | kwargs)
            copy.card, copy.run_id = pipeline.card, pipeline.run_id
        else:
            layout.check_stock(name, "The pipeline")
            copy = registry.load(f"{registry.STOCK_PIPELINES[name]}:wrap")(pipeline, **kwargs)
        cls._require(copy, f"The pipeline is {with_article(name)}")
        return copy if dtype is None else copy.to(dtype=dtype)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Make `Pipeline(**pipe.components)` keep the options of `pipe`, which say what its networks' outputs mean."""
        super().__init_subclass__(**kwargs)
        if build := vars(cls).get("__init__"):
            cls.__init__ = _with_options_of_components(build)  # type: ignore[method-assign]

    @property
    def components(self) -> dict[str, Any]:
        components = super().components
        for name, part in components.items():
            if isinstance(part, torch.nn.Module) and name not in self.not_inherited:
                vars(part)[_OPTIONS] = set(components), self.options
        return components

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that it was built with, but for its components."""
        return {name: self.config[name] for name in self._get_signature_keys(self)[1] if name in self.config}

    def networks(self) -> torch.nn.ModuleDict:
        return torch.nn.ModuleDict(
            {name: part for name, part in self.components.items() if isinstance(part, torch.nn.Module)}
        )

    @torch.no_grad()
    def blend(self, shares: dict[Path, float]) -> None:
        """Set the parameters to a weighted sum of those in some files, and the buffers to those of the last."""
        own, parameters = self.networks().state_dict(), dict(self.networks().named_parameters())
        for index, (path, share) in enumerate(shares.items()):
            try:
                with safe_open(path, "pt") as file:
                    found = 0
                    for name in sorted(file.keys()):
                        tensor = file.get_tensor(name)
                        found = tensor_checksum(tensor, found)
                        if name not in parameters:
                            own[name].copy_(tensor)
                        else:
                            total = own[name] if index else own[name].zero_()
                            total.add_(tensor.to(total.device), alpha=share)
                    if (file.metadata() or {}).get("crc32", str(found)) != str(found):
                        raise RuntimeError("it has changed since it was saved")
            except (SafetensorError, KeyError, RuntimeError) as error:
                raise UserError(f"{path} is damaged, or belongs to another model: {first_line(error)}.") from None

    @classmethod
    def _require(cls, pipeline: "Pipeline", finding: str) -> None:
        if not isinstance(pipeline, cls):
            raise UserError(f"{finding}, not {with_article(cls.__name__)}. Use AutoPipeline.")

    @classmethod
    def _saved_class(cls, module: str, name: str, folder: Path) -> Any:
        if name not in (parent.__name__ for parent in cls.__mro__):
            raise UserError(f"{folder} holds {with_article(name)}, not {with_article(cls.__name__)}. Use AutoPipeline.")
        return cls


def _with_options_of_components(build: Callable[..., None]) -> Callable[..., None]:
    parameters = inspect.signature(build).parameters

    @functools.wraps(build)
    def with_options(self: Pipeline, *arguments: Any, **keywords: Any) -> None:
        marks = (getattr(part, _OPTIONS) for part in keywords.values() if hasattr(part, _OPTIONS))
        names, options = next(marks, (set(), {}))
        if options and not arguments and names <= keywords.keys():
            if lost := sorted(options.keys() - parameters.keys()):
                raise UserError(
                    f"These components are of another kind of model: {type(self).__name__} has no {lost[0]}."
                )
            keywords = options | keywords
        build(self, *arguments, **keywords)

    return with_options


def tensor_checksum(tensor: torch.Tensor, before: int) -> int:
    """A file's is taken over its tensors, in the order of their names."""
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, before)


def _one_device(device_map: Any) -> torch.device:
    if device_map in ("auto", "balanced"):
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.device(device_map)
    except (RuntimeError, TypeError):
        raise UserError(f"device_map is one device, such as cuda, or auto. It cannot be {device_map!r}.") from None


def _load_component(folder: Path, entry: Any, model_options: dict[str, Any]) -> Any:
    if not isinstance(entry, list) or len(entry) != 2:
        raise UserError(f"{folder.parent / layout.INDEX} does not name the component {folder.name}.")
    if entry[0] is None:
        return None
    kind = find_class(str(entry[0]), str(entry[1]), (ModelMixin, SchedulerMixin))
    try:
        if not folder.is_dir():
            raise FileNotFoundError("the folder is missing")
        if issubclass(kind, SchedulerMixin):
            return kind.from_pretrained(folder)
        return load_strictly(kind.from_pretrained, folder, **model_options)
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise UserError(f"Cannot load {folder}: {first_line(error)}. Save or download the model again.") from None
