"""Data that a Python program passes to `hfgen.train`: a `datasets.Dataset`, a map-style torch `Dataset` or an array.

Every process registers its own copy under the same name, which stands for it in `data.source`. Blocks hold only
that name, so the data is never sent between processes.
"""

import hashlib
import io
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from hfgen.config.settings import DataSettings
from hfgen.data import splits
from hfgen.data.companions import main_of
from hfgen.data.formats.columns import Columns, class_names
from hfgen.data.labels import (
    as_caption,
    as_label,
    choose_caption_column,
    choose_label_column,
    choose_number_columns,
    find_column,
    set_classes,
)
from hfgen.data.pixels import channels_last
from hfgen.data.records import Broken, Content, Label, LazyRecords, Record, Source, keep_rows
from hfgen.data.storage.files import LocalFile
from hfgen.errors import UserError, first_line, listing

PREFIX = "python:"

_HASHED_SAMPLES = 256
_registered: dict[str, Any] = {}


@contextmanager
def registered(data: Any) -> Iterator[str]:
    """Yield the `data.source` that stands for `data`. It tells other data apart, wherever reading is repeatable."""
    data = _checked(data)
    parts = list(data.values()) if isinstance(data, Mapping) else [data]
    first, second = ([_checksum(part) for part in parts] for _ in range(2))
    mark = hashlib.sha256(repr(first).encode()).hexdigest()[:12] if first == second else "random"
    name = f"{PREFIX}{type(data).__name__}-{sum(map(len, parts))}-{mark}"
    _registered[name] = data
    try:
        yield name
    finally:
        _registered.pop(name, None)


class Arrays:
    """Images and their labels, as two arrays."""

    def __init__(self, images: Any, labels: Any) -> None:
        if len(images) != len(labels):
            raise UserError(f"data has {len(images):,} images, but {len(labels):,} labels.")
        self.images, self.targets = images, labels

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        return self.images[row], self.targets[row]


def _checked(data: Any) -> Any:
    if isinstance(data, str | Path):
        raise UserError(f"data takes the samples themselves. Give {data} as data.source in the overrides.")
    if isinstance(data, Mapping) and data:
        return {str(split): _checked(part) for split, part in data.items()}
    if isinstance(data, tuple) and len(data) == 2 and np.ndim(data[1][:1]) in (1, 2):
        data = Arrays(*data)
    if isinstance(data, torch.utils.data.IterableDataset) or not (
        hasattr(data, "__len__") and hasattr(data, "__getitem__")
    ):
        raise UserError(
            f"data is {type(data).__name__}, whose samples cannot be read by number, so a run on it could not resume. "
            "Pass a dataset with a length, or stream from the Hub by giving the dataset's id as data.source."
        )
    if not len(data):
        raise UserError("data holds no samples.")
    if isinstance(data, np.ndarray | torch.Tensor) and data.ndim not in (3, 4):
        raise UserError(f"data is an array {list(data.shape)}. Reshape it to [N, H, W], [N, H, W, C] or [N, C, H, W].")
    return data


def _is_table(data: Any) -> bool:
    """Whether it is a `datasets.Dataset` without a transform, whose images can be decoded by the workers."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(data, datasets.Dataset) and data.format["type"] != "custom"


def _checksum(data: Any) -> str:
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, Mapping | tuple | list):
            for item in value.values() if isinstance(value, Mapping) else value:
                add(item)
        elif isinstance(value, np.ndarray | torch.Tensor | Image.Image):
            digest.update(_as_numpy(value).tobytes())
        elif isinstance(value, bytes | str | int | float | np.generic):
            digest.update(value if isinstance(value, bytes) else repr(value).encode())

    table = data.with_format("arrow") if _is_table(data) else None
    for row in range(0, len(data), 1 + len(data) // _HASHED_SAMPLES):
        try:
            add(table[row].to_pydict() if table is not None else data[row])
        except Exception:  # it is named as broken when it is read for training
            add(row)
    return digest.hexdigest()


def _as_numpy(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    return np.asarray(value)


@dataclass(frozen=True)
class Samples:
    name: str
    split: str | None
    rows: int
    columns: Columns | None
    """Of a table, or of samples that are dictionaries."""
    channels: int | None

    size = 0

    @property
    def data(self) -> Any:
        data = _find(self.name)
        return data if self.split is None else data[self.split]

    def read(self) -> Sequence[Record]:
        data, columns = self.data, self.columns
        if columns and _is_table(data):
            table, here = data.select_columns(columns.names).with_format("arrow"), LocalFile(self.name, Path.cwd())
            return LazyRecords(self.rows, lambda row: columns.records(table[row], here, row)[0])
        return LazyRecords(self.rows, lambda row: self._record(data, row))

    def _record(self, data: Any, row: int) -> Record:
        name = f"{self.name}, row {row}"
        try:
            sample, columns = data[row], self.columns
            image, label = self.parts(sample)
            record = Record(name, self._content(image), _label(label))
            if columns is None:
                return record
            return record._replace(
                caption=as_caption(sample[columns.caption]) if columns.caption else None,
                companions={key: self._content(sample[key]) for key in columns.companions} or None,
                numbers={key: _as_numpy(sample[key]) for key in columns.numbers} or None,
            )
        except (UserError, MemoryError):
            raise
        except Exception as error:
            return Record(name, Broken(name, first_line(error)))

    def parts(self, sample: Any) -> tuple[Any, Any]:
        """A sample's image and label."""
        if self.columns:
            return sample[self.columns.image], sample[self.columns.label] if self.columns.label else None
        if isinstance(sample, tuple | list):
            return sample[0], sample[1] if len(sample) > 1 and not _is_image(sample[1]) else None
        return sample, None

    def _content(self, image: Any) -> Content:
        if isinstance(image, Image.Image):
            kind = "tiff" if image.mode in ("CMYK", "F", "I", "LAB", "YCbCr") else "png"
            image.save(buffer := io.BytesIO(), kind, compress_level=0, exif=image.getexif())
            return buffer.getvalue()
        return image if isinstance(image, bytes) else channels_last(_as_numpy(image), self.channels)


def _find(name: str) -> Any:
    if name not in _registered:
        raise UserError(f"{name} was passed from Python. Pass it again, as in hfgen.train(..., data=dataset).")
    return _registered[name]


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image | bytes) or getattr(value, "ndim", 0) >= 2


def _label(value: Any) -> Label:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        values = _as_numpy(value)
        is_one_hot = values.size > 1 and np.isin(values, (0, 1)).all() and values.sum() == 1
        value = int(values.argmax()) if is_one_hot else values.item() if values.size == 1 else values.tolist()
    return as_label(value)


def open_source(settings: DataSettings) -> Source:
    name, split = str(settings.source), None
    data, source = _find(name), Source([])
    if isinstance(data, Mapping):
        source.splits = list(data)
        source.split = split = splits.choose(data, settings.split)
        data = data[split]
    columns = _columns(data, settings)
    block = Samples(name, split, len(data), columns, settings.channels)
    source.blocks = [block]
    names: Sequence[Any] = getattr(data, "classes", None) or ()
    if columns:
        columns.describe(source)
    if columns and _is_table(data):
        names = class_names(data.features.arrow_schema).get(columns.label or "", [])
        source.row_labels = [list(map(as_label, _column(data, columns.label)))] if columns.label else None
    elif settings.conditional is not False and block.parts(data[0])[1] is not None:
        source.row_labels, source.label_origin = [_labels(block)], source.label_origin or "the samples"
    if split is None:
        _choose_split(data, source, settings)
    if source.row_labels:
        is_covered = all(not isinstance(label, int) or label < len(names) for label in source.row_labels[0])
        set_classes(source, source.row_labels[0], list(map(str, names)) if is_covered else ())
    if name.endswith("-random"):
        source.notes.append(
            "Its samples differ from one reading to the next, so a resumed run is not exact. "
            "They are drawn once and kept, unless data.cache=false."
        )
    return source


def _choose_split(data: Any, source: Source, settings: DataSettings) -> None:
    for column in filter(splits.may_hold_splits, data.column_names) if _is_table(data) else ():
        words = dict(enumerate(class_names(data.features.arrow_schema).get(column, [])))
        values = _column(data, column)
        in_split = splits.in_column(column, [words.get(value, value) for value in values] if words else values)
        if in_split and column != settings.label_column:
            source.splits = sorted(set(in_split))
            source.split = splits.choose(source.splits, settings.split)
            keep_rows(source, [[split == source.split for split in in_split]])
            return
    splits.choose([splits.TRAIN], settings.split)


def _column(data: Any, name: str) -> list[Any]:
    return data.select_columns(name).with_format("arrow")[:].column(name).to_pylist()


def _columns(data: Any, settings: DataSettings) -> Columns | None:
    if _is_table(data):
        return Columns.choose(data.features.arrow_schema, settings, "data")
    try:
        first = data[0]
    except Exception as error:
        raise UserError(f"Cannot read the first sample of data: {first_line(error)}.") from error
    if not isinstance(first, Mapping):
        return None
    images = [key for key, value in first.items() if _is_image(value)]
    chosen = (
        [find_column(list(first), settings.column, "data.column", "data")]
        if settings.column
        else main_of(images, settings.conditioning_column)
    )
    if len(chosen) != 1:
        raise UserError(f"Cannot tell which entry is the image. Set data.column to one of {listing(chosen or first)}.")
    others = [key for key in first if key not in images]
    label = choose_label_column(others, settings, "data")
    caption = choose_caption_column([key for key in others if key != label], settings, "data")
    companions = tuple(key for key in images if key != chosen[0])
    return Columns(chosen[0], label, caption, companions, choose_number_columns(others, settings, "data"))


def _labels(block: Samples) -> list[Label]:
    """From the dataset's `targets`, as torchvision's have them, if those agree with some samples; else from all."""
    records, targets = block.read(), getattr(block.data, "targets", None)
    if targets is not None and len(targets) == block.rows:
        labels = list(map(_label, targets))
        if all(records[row].label == labels[row] for row in range(0, block.rows, 1 + block.rows // 64)):
            return labels
    return [record.label for record in records]
