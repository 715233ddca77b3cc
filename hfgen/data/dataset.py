"""A dataset: a source's records, chosen and described as training will see them."""

import secrets
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from stat import S_ISREG
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from hfgen import registry
from hfgen.config.conditions import Conditions
from hfgen.config.settings import DataSettings
from hfgen.data import in_memory, selection
from hfgen.data.depth import USUAL_RANGES
from hfgen.data.extras import DataConditions
from hfgen.data.formats.tars import SMALL_DOWNLOAD
from hfgen.data.labels import class_ids, find_id
from hfgen.data.pixels import Decoder
from hfgen.data.records import Block, Broken, Decoded, Decodes, Extras, Label, Record, Source
from hfgen.data.selection import Part
from hfgen.data.sources import list_source
from hfgen.data.storage.files import LocalFile
from hfgen.errors import UserError

READ_DIFFERENTLY = (
    "This run began under hfgen 0.1.0, which read some data differently. "
    "To go on from its weights, start a new run.dir with run.init_from set to this one."
)


class Sample(NamedTuple):
    values: np.ndarray
    """What the decoder gave."""
    label: Any
    """The label vector or the class id, which is 0 when training is unconditional."""
    extras: Extras | None = None

    def flipped(self) -> "Sample":
        extras = self.extras
        if extras and extras.image is not None:
            extras = extras._replace(image=extras.image[:, ::-1])
        return Sample(self.values[:, ::-1], self.label, extras)


@dataclass(frozen=True)
class DataInfo:
    """What a method needs to know of its data."""

    count: int
    shape: tuple[int, ...]
    """Of one sample. For images: channels, height, width."""
    class_names: tuple[str, ...]
    """Empty when training is unconditional."""
    label_dim: int = field(default=0, kw_only=True)
    """The length of the labels, where they are vectors and not classes."""
    conditions: Conditions = field(default=Conditions(), kw_only=True)
    """What `Batch.condition` holds."""
    is_latent: bool = field(default=False, kw_only=True)
    """Whether the samples are an autoencoder's latents."""
    std: float | None = field(default=None, kw_only=True, compare=False)
    """Of images in [−1, 1]. It is measured only for the `suggest` of a method with `method.sigma_data`."""

    @property
    def num_classes(self) -> int:
        return len(self.class_names)


@dataclass
class Dataset:
    """Images. Another kind of data subclasses it, for its own `noun`, `info`, `describe` and `facts`."""

    noun: ClassVar[str] = "images"

    settings: DataSettings
    """With the revision, resolution, channel count and conditioning that were chosen."""
    source: Source
    parts: list[Part]
    decoder: Decodes
    hub_id: str | None
    validation: "Dataset | None" = field(default=None, repr=False)
    conditions: DataConditions | None = field(default=None, repr=False, kw_only=True)
    """What is read with each sample besides its label. `with_conditions` chooses it."""

    def plain(self) -> Self:
        """Without those conditions, for a use that needs only the images."""
        return replace(self, conditions=None) if self.conditions else self

    def select(self, open_split: Callable[[str], Source] | None = None) -> Self:
        """Apply `data.validation`, `data.subset` and `data.mirror`. `open_split` serves a validation split's name."""
        parts, held_out, settings = self._divide()
        chosen = replace(self, settings=settings, parts=selection.mirrored(parts) if settings.mirror else parts)
        plain = settings.model_copy(update={"mirror": False})
        if isinstance(settings.validation, str):
            if open_split is None:
                raise UserError(f"{settings.source} has no split {settings.validation}. Give a fraction or a count.")
            other = _relabelled(open_split(settings.validation), self.source, settings)
            renamed = plain.model_copy(update={"split": settings.validation})
            chosen.validation = replace(self, settings=renamed, source=other, parts=whole(other.blocks))
        elif held_out:
            chosen.validation = replace(self, settings=plain, parts=held_out)
        return chosen

    def _divide(self) -> tuple[list[Part], list[Part], DataSettings]:
        """The parts to train on, those to hold out, and the settings that make the same choice again.

        The samples with the lowest keys are held out. The highest of those keys is recorded, so no sample changes
        sides when others come or go.
        """
        settings, total = self.settings, sum(map(len, self.parts))
        share = 0 if isinstance(settings.validation, str) else settings.validation or 0
        count = max(1, round(share * total)) if 0 < share < 1 else int(share)
        if not (count or settings.subset):
            return self.parts, [], settings
        if count >= total:
            raise UserError(f"data.validation={settings.validation} leaves none of the {total} samples to train on.")
        rule = settings.select_by or ("position" if self.is_fixed else selection.choose_rule(self.source))
        settings = settings.model_copy(update={"select_by": rule})
        if rule == "position":
            held_out, parts = selection.take(self.parts, count) if count else ([], self.parts)
            return selection.take(parts, settings.subset)[0] if settings.subset else parts, held_out, settings

        keys, cutoff = selection.sample_keys(self.source, rule), -1
        if count:
            cutoff = max(settings.validation_keys or [int(np.sort(keys)[count - 1])])
            settings = settings.model_copy(update={"validation_keys": [cutoff]})
        kept = np.sort(keys[keys > cutoff])[: settings.subset]
        if not len(kept) or (count and keys.min() > cutoff):
            raise split_is_gone(settings)
        parts = selection.where(self.parts, (cutoff < keys) & (keys <= kept[-1]))
        return parts, selection.where(self.parts, keys <= cutoff), settings

    def check_changed(self) -> None:
        """For a run whose data has changed: refuse if samples that it trained on may now be held out."""
        settings = self.settings
        if settings.select_by == "position" and settings.validation and not isinstance(settings.validation, str):
            raise UserError(
                "The data has changed, and this run holds out samples by their position, so some that it was trained "
                "on would now be held out. Restore the data, or put unseen samples in a split of their own: "
                "data.validation names it for `hfgen eval`, or for a new run.dir with run.init_from set to this one."
            )

    @property
    def is_fixed(self) -> bool:
        """Whether the data cannot change under a run: it is built in, pinned to a commit, or named by its hash."""
        return self.hub_id is not None or str(self.settings.source).startswith(("builtin:", in_memory.PREFIX))

    @property
    def holds_pixels(self) -> bool:
        return isinstance(self.decoder, Decoder) and not self.source.latents

    @property
    def is_deep(self) -> bool:
        """Whether its images have more than 8 bits, and so are float32 from 0 to 255 and not uint8."""
        return isinstance(self.decoder, Decoder) and self.decoder.is_deep

    @property
    def is_rescaled(self) -> bool:
        """Whether its images are anything other than 8-bit ones in a usual range."""
        usual = (None, *USUAL_RANGES, (0, 65_535))
        return isinstance(self.decoder, Decoder) and (self.decoder.is_deep or self.decoder.value_range not in usual)

    @property
    def is_costly(self) -> bool:
        """Whether reading all of it is too much to do unasked."""
        download = sum(block.size for block in self.source.blocks) or self.info.count * 2**18
        return self.hub_id is not None and download > SMALL_DOWNLOAD

    @cached_property
    def info(self) -> DataInfo:
        return DataInfo(
            sum(map(len, self.parts)),
            self.decoder.shape,
            tuple(self.source.classes),
            label_dim=self.source.label_dim,
            conditions=self.conditions.described if self.conditions else Conditions(),
        )

    @cached_property
    def _ids(self) -> dict[Label, int]:
        return class_ids(self.source.classes, self.source.numbers)

    def sample(self, record: Record, decoded: Decoded) -> Sample | Broken:
        """A decoded record with its class id. A label vector also leads the numbers of its extras."""
        if isinstance(decoded, Broken):
            return decoded
        values, extras = decoded if isinstance(decoded, tuple) else (decoded, None)
        label = record.label
        if width := self.source.label_dim:
            if not (isinstance(label, tuple) and len(label) == width):
                return Broken(record.name, f"its label is not {width} finite numbers")
            return Sample(values, label, extras and extras._replace(numbers=label + extras.numbers))
        if not self.source.classes:
            return Sample(values, 0, extras)
        index = find_id(self._ids, label)
        if index is None:
            if self.settings.classes and str(label) == str(len(self.source.classes)):  # in data too large to read first
                raise UserError(
                    f"{record.name} has the label {label}, but data.classes names only the ids below that. If the ids "
                    "start at 1, start a new run with one more class in data.classes, in front, for the id 0."
                )
            reason = "it has no label" if label in (None, -1, "-1") else f"its label {label} is not one of the classes"
            return Broken(record.name, reason)
        return Sample(values, index, extras)

    def find_unlabelled(self) -> None:
        """Count as broken the image files and array rows whose label is known to be missing, as reading them would."""
        source = self.source
        for index, labels in enumerate(source.row_labels or () if source.classes and not source.streamed else ()):
            unknown = {label for label in set(labels) if find_id(self._ids, label) is None}
            records = source.blocks[index].read() if unknown else []
            for row in (row for row in range(len(records)) if labels[row] in unknown):
                broken = self.sample(records[row], np.empty(0))
                if isinstance(broken, Broken) and (index, row) not in source.broken_rows:
                    source.broken.append(broken)
                    source.broken_rows.add((index, row))

    def usable_rows(self) -> Iterator[tuple[int, np.ndarray]]:
        """For each part, its block and those of its rows that are not known to be broken."""
        broken = defaultdict(list)
        for block, row in self.source.broken_rows:
            broken[block].append(row)
        for part in self.parts:
            rows = part.rows(part.nominal)
            yield part.block, rows[~np.isin(rows, broken[part.block])] if part.block in broken else rows

    def class_counts(self) -> list[int] | None:
        """None where they are not known without reading the images."""
        if self.source.row_labels is None or not self.source.classes:
            return None
        counts: Counter[Label] = Counter()
        for block, rows in self.usable_rows():
            counts.update(map(self.source.row_labels[block].__getitem__, rows.tolist()))
        by_id = [0] * len(self.source.classes)
        for label, count in counts.items():
            if (index := find_id(self._ids, label)) is not None:
                by_id[index] += count
        return by_id

    def describe(self) -> str:
        channels, height, width = self.info.shape
        usable = sum(len(rows) for _, rows in self.usable_rows()) if self.source.broken_rows else self.info.count
        count = f"{'' if self.source.exact else 'about '}{usable:,}"
        classes = f"{self.info.num_classes} classes" if self.info.num_classes else "no labels"
        classes = f"label vectors of {self.info.label_dim}" if self.info.label_dim else classes
        held_out = f", {self.validation.info.count:,} more for validation" if self.validation else ""
        latents = ", as latents" if self.settings.vae else ""
        return f"{count} images of {height}×{width}×{channels}{latents}, {classes}{held_out}"

    def facts(self) -> dict[str, Any]:
        """What `hfgen data inspect` reports of this kind of data besides, in JSON's types."""
        return {}

    def digest(self) -> str:
        """Text that changes with the samples' content or labels, and not when the data is copied or moved."""
        if self.is_fixed:
            return self.settings.revision or str(self.settings.source)
        return selection.digest(self.source)

    def layout(self) -> int:
        """A checksum of the blocks' lengths, which is all that the positions of samples depend on."""
        return zlib.crc32(repr([(block.rows, block.size) for block in self.source.blocks]).encode())

    def fingerprint(self) -> str:
        """A key for caches on this machine. It changes with any file, the choice of samples, or how they are read."""
        if str(self.settings.source).startswith(in_memory.PREFIX):  # its name covers only some of its samples
            return secrets.token_hex()
        is_listed = not self.hub_id and self.settings.source not in registry.IMAGE_SOURCES
        files = list_source(self.settings).nearby if is_listed else []
        source, stamps = self.source, [_stamp(file.path) for file in files if isinstance(file, LocalFile)]
        read = self.settings.model_dump(include={"revision", "name", "split", "column", "labels", "label_column"})
        labels, blocks = (source.classes, source.numbers, source.label_dim), [block.name for block in source.blocks]
        return repr((self.hub_id, self.digest(), read, labels, stamps, blocks, self.parts, self.decoder))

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


def split_is_gone(settings: DataSettings) -> UserError:
    return UserError(
        f"{settings.source} no longer has both the samples that the run trained on and those that it held out. "
        "Restore them, or start a new run.dir without data.validation_keys."
    )


def _stamp(path: Path) -> tuple[object, ...]:
    """The ctime is included, since it also changes with the permissions and when a copy keeps the mtime."""
    try:
        status = path.stat()
    except OSError:
        return (str(path),)
    return (str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns) if S_ISREG(status.st_mode) else ()


def _has_same_classes(other: Source, training: Source) -> bool:
    """Whether each label of another split means the class that it means in training. The split may lack some."""
    if other.labels is None:
        return other.classes == training.classes[: len(other.classes)]
    own, known = class_ids(other.classes, other.numbers), class_ids(training.classes, training.numbers)
    ids = ((find_id(own, label), find_id(known, label)) for label in other.labels)
    names = ((other.classes[a], None if b is None else training.classes[b]) for a, b in ids if a is not None)
    return all(same is not None and (name.isdecimal() or name.casefold() == same.casefold()) for name, same in names)


def _relabelled(other: Source, training: Source, settings: DataSettings) -> Source:
    if other.blocks == training.blocks:
        raise UserError(f"data.validation={settings.validation} is the split that is trained on. Name another.")
    if training.classes and not settings.classes and not _has_same_classes(other, training):
        raise UserError(f"The split {settings.validation} has other classes than the training split.")
    return replace(other, classes=training.classes, numbers=training.numbers, label_dim=training.label_dim)
