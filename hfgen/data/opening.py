"""Opening a source of images, and telling which kind of data a source holds."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import create_model

from hfgen import registry
from hfgen.config.schema import validate
from hfgen.config.section import Section
from hfgen.config.settings import DataSettings
from hfgen.config.text import Values
from hfgen.data import in_memory
from hfgen.data.dataset import Dataset, whole
from hfgen.data.labels import NumericLabelError, apply_classes, note_unused, refuse_captions_as_classes
from hfgen.data.probing import choose_decoder, examples
from hfgen.data.records import PackedLatents, Source
from hfgen.data.scan import Scan
from hfgen.data.sources import Listing, list_source, open_source
from hfgen.data.storage.files import LocalFile
from hfgen.errors import UserError


def open_dataset(settings: DataSettings, leave_out: Sequence[str] = ()) -> Dataset:
    """`leave_out` names files at the source's root that are not part of it."""
    try:
        return _open(settings, leave_out)
    except NumericLabelError:
        if not settings.label_column:
            raise
    numeric_columns = [settings.label_column, *(settings.numeric_columns or ())]  # that column holds no classes
    return _open(settings.model_copy(update={"label_column": None, "numeric_columns": numeric_columns}), leave_out)


def _open(settings: DataSettings, leave_out: Sequence[str]) -> Dataset:
    open_with: Callable[[DataSettings], Source]
    repository = None
    if settings.source in registry.IMAGE_SOURCES:
        open_with = registry.load(registry.IMAGE_SOURCES[settings.source])
    elif str(settings.source).startswith(in_memory.PREFIX):
        open_with = in_memory.open_source
    else:
        found = _without_folder(list_source(settings, leave_out), settings.conditioning_source)
        open_with, repository = partial(open_source, found), found.repository
    source = open_with(settings)
    if not source.blocks:
        raise UserError(f"{settings.source} holds no images that can be read. {examples(source.broken)}")
    refuse_captions_as_classes(source, settings.label_column, sum(block.rows for block in source.blocks))
    if settings.classes and settings.conditional is not False:
        apply_classes(source, settings.classes)
    source.notes += note_unused(source)
    if source.latents:
        settings = _as_packed(settings, source.latents)
    elif settings.vae and not settings.channels:  # autoencoders are for colour, nearly always
        settings = settings.model_copy(update={"channels": 3})
    decoder = choose_decoder(source, settings, remote=repository is not None)
    has_labels = bool(source.classes or source.label_dim)
    has_others = source.caption_origin or source.companions or source.number_columns
    has_others = has_others or settings.task or settings.conditioning_source
    if settings.conditional is False or (settings.conditions is not None and "labels" not in settings.conditions):
        source.classes, source.label_dim = [], 0
    elif not has_labels and (settings.label_column or (settings.conditional and not has_others)):
        raise UserError(
            f"{settings.source} has no labels, but data.conditional or data.label_column asks for them. Put the "
            "images in class folders, set data.labels or another data.label_column, or leave these keys out."
        )
    # True would make folders into classes when the run resumes, and False would drop its other conditions.
    conditional = None if (has_labels or has_others) and settings.conditional is not False else False
    chosen = {
        "resolution": (decoder.height, decoder.width),
        "channels": decoder.channels,
        "value_range": settings.value_range or decoder.value_range,
        "conditional": True if source.classes or source.label_dim else conditional,
    }
    settings = settings.model_copy(update=chosen | ({"revision": repository.commit} if repository else {}))
    dataset = Dataset(settings, source, whole(source.blocks), decoder, repository.id if repository else None)
    dataset.find_unlabelled()
    if source.generated:
        return dataset.select()
    return dataset.select(lambda split: open_with(settings.model_copy(update={"split": split})))


def _without_folder(found: Listing, folder: str | None) -> Listing:
    """`data.conditioning_source` may lie inside the source."""
    if folder is None:
        return found
    inner = Path(folder).expanduser().resolve()
    files = [file for file in found.files if not (isinstance(file, LocalFile) and file.path.is_relative_to(inner))]
    if not files:
        raise UserError(
            f"data.conditioning_source={folder} holds all of data.source. Name the conditioning images alone."
        )
    return found._replace(files=files)


def _as_packed(settings: DataSettings, latents: PackedLatents) -> DataSettings:
    """Latents cannot be resized or flipped, so such settings must be those that they were packed with."""
    channels, *resolution = latents.picture_shape
    packed = {"channels": channels, "resolution": tuple(resolution), "vae_unit_range": latents.unit_range}
    for key, value in (packed | {"mirror": False}).items():
        if getattr(settings, key) not in (None, value):
            raise UserError(f"{settings.source} holds latents, so data.{key} cannot change them. Set it when packing.")
    return settings.model_copy(update=packed | {"vae": settings.vae or latents.vae})


class Kind(NamedTuple):
    settings: type[DataSettings]
    recognises: Callable[[str], bool]
    """Whether a source is plainly of this kind, told cheaply and without the network. It never raises."""
    open: Callable[[Any], Dataset]
    pack: Callable[[Scan, Path], None]


def find_kind(stated: Values, name: str | None = None) -> Kind | None:
    """The kind that is named, or whose own keys are stated, or that knows the source. None stands for images."""
    kinds = {name: registry.load(kind) for name, kind in reversed(registry.DATA_KINDS.items())}
    if name:
        return kinds.get(name)
    shared = dict(DataSettings.entries()).keys()
    keys = {key.removeprefix("data.") for key in stated} - shared
    by_keys = [kind for kind in kinds.values() if keys & dict(kind.settings.entries()).keys()]
    by_source = [kind for kind in by_keys or kinds.values() if kind.recognises(stated["data.source"])]
    return next(iter(by_source or by_keys), None)


def data_settings(kind: type[DataSettings], *layers: Values) -> Any:
    """The `data.*` keys of `layers`, checked as `kind`."""
    return validate(create_model("DataOnly", __base__=Section, data=(kind, kind())), *layers).data  # type: ignore[attr-defined]
