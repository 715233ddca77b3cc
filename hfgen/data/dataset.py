"""A dataset: a source's records, chosen and described as training will see them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from hfgen.config.settings import DataSettings
from hfgen.data import objects, selection
from hfgen.data.formats.tars import SMALL_DOWNLOAD
from hfgen.data.labels import class_ids
from hfgen.data.pixels import Decoder
from hfgen.data.records import Block, Broken, Decodes, Label, Record, Source
from hfgen.data.selection import Part
from hfgen.data.sources import list_source
from hfgen.data.storage.local import LocalFile
from hfgen.errors import UserError

Sample = tuple[np.ndarray, Any]
"""What the decoder gave, and the label vector or the class id, which is 0 when training is unconditional."""


@dataclass(frozen=True)
class DataInfo:
    """What a method needs to know of its data."""

    count: int
    shape: tuple[int, ...]
    """Of one sample. For pictures: channels, height, width."""
    class_names: tuple[str, ...]
    """Empty when training is unconditional."""
    label_dim: int = field(default=0, kw_only=True)
    """The length of the labels, where they are vectors and not classes."""

    @property
    def num_classes(self) -> int:
        return len(self.class_names)


@dataclass
class Dataset:
    """Pictures. Another kind of data subclasses it, for its own `noun`, `info`, `describe` and `facts`."""

    noun: ClassVar[str] = "pictures"

    settings: DataSettings
    """With the revision, resolution, channel count and conditioning that were chosen."""
    source: Source
    parts: list[Part]
    decoder: Decodes
    hub_id: str | None
    validation: "Dataset | None" = field(default=None, repr=False)

    def select(self, open_split: Callable[[str], Source] | None = None) -> Self:
        """Apply `data.validation`, `data.subset` and `data.mirror`. `open_split` serves a validation split's name."""
        settings = self.settings
        plain = replace(self, settings=settings.model_copy(update={"mirror": False}))
        chosen = replace(self)
        if isinstance(settings.validation, str):
            if open_split is None:
                raise UserError(f"{settings.source} has no split {settings.validation}. Give a fraction or a count.")
            other = _relabelled(open_split(settings.validation), self.source, settings)
            renamed = plain.settings.model_copy(update={"split": settings.validation})
            chosen.validation = replace(plain, settings=renamed, source=other, parts=whole(other.blocks))
        elif settings.validation:
            total = sum(map(len, self.parts))
            count = max(1, round(settings.validation * total)) if settings.validation < 1 else int(settings.validation)
            if count >= total:
                raise UserError(
                    f"data.validation={settings.validation} leaves none of the {total} samples to train on."
                )
            held_out, chosen.parts = selection.take(self.parts, count)
            chosen.validation = replace(plain, parts=held_out)
        if settings.subset:
            chosen.parts, _ = selection.take(chosen.parts, settings.subset)
        if settings.mirror:
            chosen.parts = selection.mirrored(chosen.parts)
        return chosen

    @property
    def holds_pixels(self) -> bool:
        return isinstance(self.decoder, Decoder) and not self.source.latents

    @property
    def is_costly(self) -> bool:
        """Whether reading all of it is too much to do unasked."""
        download = sum(block.size for block in self.source.blocks) or self.info.count * 2**18
        return self.hub_id is not None and download > SMALL_DOWNLOAD

    @cached_property
    def info(self) -> DataInfo:
        return DataInfo(
            sum(map(len, self.parts)), self.decoder.shape, tuple(self.source.classes), label_dim=self.source.label_dim
        )

    @cached_property
    def _ids(self) -> dict[Label, int]:
        return class_ids(self.source.classes)

    def sample(self, record: Record, pixels: np.ndarray | Broken) -> Sample | Broken:
        """A record's decoded pixels with its class id."""
        if isinstance(pixels, Broken):
            return pixels
        label = record.label
        if width := self.source.label_dim:
            fits = isinstance(label, tuple) and len(label) == width
            return (pixels, label) if fits else Broken(record.name, f"its label is not {width} finite numbers")
        if not self.source.classes:
            return pixels, 0
        index = self._ids.get(label if label in self._ids or not isinstance(label, str) else label.casefold())
        if index is None:
            reason = "it has no label" if label is None else f"its label {label} is not one of the classes"
            return Broken(record.name, reason)
        return pixels, index

    def describe(self) -> str:
        channels, height, width = self.info.shape
        count = f"{'' if self.source.exact else 'about '}{self.info.count:,}"
        classes = f"{self.info.num_classes} classes" if self.info.num_classes else "no labels"
        classes = f"label vectors of {self.info.label_dim}" if self.info.label_dim else classes
        held_out = f", {self.validation.info.count:,} more for validation" if self.validation else ""
        latents = ", as latents" if self.settings.vae else ""
        return f"{count} pictures of {height}×{width}×{channels}{latents}, {classes}{held_out}"

    def facts(self) -> dict[str, Any]:
        """What `hfgen data inspect` reports of this kind of data besides, in JSON's types."""
        return {}

    def fingerprint(self) -> str:
        """Text that changes with the samples: with their files, the choice among them, or how they are decoded."""
        files = [] if self.hub_id or self.settings.source == objects.NAME else list_source(self.settings).companions
        stamps = [file.stamp() for file in files if isinstance(file, LocalFile)]
        read = self.settings.model_dump(include={"revision", "name", "split", "column", "label_column", "classes"})
        return repr((self.hub_id, read, stamps, [block.name for block in self.source.blocks], self.parts, self.decoder))

    def check_broken(self, broken: Iterable[Broken]) -> None:
        """Refuse to go on when more than ten samples, and over 5 % of all, are broken."""
        broken = list(broken)
        lost = sum(entry.samples for entry in broken)
        total = self.info.count // (2 if self.settings.mirror else 1)
        if lost > max(10, total / 20):
            raise UserError(
                f"Too much of {self.settings.source} is broken: at least {lost:,} of {total:,} samples, which is over "
                f"5 %. For example, {broken[0].name}: {broken[0].reason}. `hfgen data inspect` lists them all."
            )


def whole(blocks: list[Block]) -> list[Part]:
    return [Part(index, block.rows, 0, block.rows) for index, block in enumerate(blocks)]


def _relabelled(other: Source, training: Source, settings: DataSettings) -> Source:
    if other.blocks == training.blocks:
        raise UserError(f"data.validation={settings.validation} is the split that is trained on. Name another.")
    if training.classes and other.classes != training.classes[: len(other.classes)]:
        raise UserError(f"The split {settings.validation} has other classes than the training split.")
    return replace(other, classes=training.classes, label_dim=training.label_dim)
