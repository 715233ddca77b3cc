"""Stacks of images in `.npy`, `.npz` and idx files."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from hfgen.config.settings import DataSettings
from hfgen.data.labels import LABEL_COLUMNS, as_label, classes_of, find_column, plain, same_classes
from hfgen.data.records import MARK, Label, LazyRecords, PackedLatents, Record, Source
from hfgen.data.storage.files import File, LocalFile, suffix_of
from hfgen.data.unpickling import npy_header
from hfgen.errors import HfgenError, UserError, first_line, listing

MAX_ARRAY_BYTES = 2**34
"""The limit on an array that must be loaded whole. A local `.npy` file is mapped instead, and has none."""

_IDX_IMAGES = re.compile(r"images[-.]idx3[-.]ubyte(\.gz)?$")


@dataclass
class Stack:
    """One array of images. It is loaded once in each process, and not sent between them."""

    file: File
    key: str | None
    labels: list[Label]
    channels_first: bool
    value_range: tuple[float, float] | None
    """The values of black and white; None where they are taken as they are."""
    loaded: np.ndarray | None = field(repr=False, compare=False)

    size = 0

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def rows(self) -> int:
        return len(self.labels)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"loaded": None}

    def read(self) -> Sequence[Record]:
        if self.loaded is None:
            self.loaded = load_array(self.file, self.key)
        return LazyRecords(self.rows, self._record)

    def _record(self, row: int) -> Record:
        assert self.loaded is not None
        pixels = np.atleast_3d(self.loaded[row].transpose(1, 2, 0) if self.channels_first else self.loaded[row])
        if self.value_range and pixels.dtype != np.uint8:
            low, high = self.value_range
            pixels = np.nan_to_num((pixels.astype(np.float32) - low) * (255 / (high - low)))
            pixels = pixels.round().clip(0, 255).astype(np.uint8)
        return Record(f"{self.name}, row {row}", pixels, self.labels[row])


def accepts(file: File) -> bool:
    is_labels = suffix_of(file.name) == "npy" and re.search(r"(?i)(label|(^|/)y[_.-])[^/]*$|(^|/)y\.npy$", file.name)
    return (suffix_of(file.name) in ("npy", "npz") and not is_labels) or _IDX_IMAGES.search(file.name) is not None


def read(files: list[File], companions: list[File], settings: DataSettings) -> Source:
    source, by_name = Source([], decoded=True), {file.name: file for file in companions}
    labels: list[Label] = []
    for file in files:
        if file.name.endswith(".gz") and file.name.removesuffix(".gz") in by_name:
            continue
        try:
            stack = _read_stack(file, by_name, settings, source)
        except HfgenError:
            raise
        except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error, struct.error) as error:
            raise UserError(f"Cannot read {file.name}: {first_line(error)}.") from None
        source.blocks.append(stack)
        labels += stack.labels
    source.classes = source.classes or classes_of(labels)
    source.labels = set(labels)
    return source


def _read_stack(file: File, companions: dict[str, File], settings: DataSettings, source: Source) -> Stack:
    key, labels = None, None
    if suffix_of(file.name) == "npz":
        shapes = npz_shapes(file)
        if MARK in shapes:
            source.latents = PackedLatents.from_json(str(load_array(file, MARK)[0]), file.name)
        key = _image_key(shapes, settings, file.name)
        if label_key := _label_key(shapes, key, settings, file.name):
            labels = load_array(file, label_key)
            if "class_names" in shapes:
                names = [str(name) for name in load_array(file, "class_names")]
                source.classes = same_classes(source.classes, names, file.name)
    elif settings.conditional is not False:
        name = re.sub(r"images(?=[^/]*$)([-.]idx)?3?", lambda m: f"labels{m[1]}1" if m[1] else "labels", file.name)
        name = re.sub(r"(^|/)[xX](?=[_.-][^/]*$)", r"\1y", name)
        spellings = (name, name.removesuffix(".gz"), f"{name}.gz") if name != file.name else ()
        labels = next((load_array(companions[name], None) for name in spellings if name in companions), None)

    images = load_array(file, key)
    if source.latents:
        return Stack(file, key, _as_labels(labels, len(images)), False, None, images)
    if images.ndim not in (3, 4) or not images.size or images.dtype.kind not in "buif" or images.shape[2] < 4:
        raise ValueError(f"it holds {images.dtype} {list(images.shape)}, not images [N, H, W] or [N, H, W, C]")
    channels_first = images.ndim == 4 and images.shape[1] < images.shape[3] != settings.channels and images.shape[3] > 4
    low, high = _value_range(images)
    if images.dtype.kind == "f":
        source.notes.append(f"The values in {file.name} are taken to run from {low:g} (black) to {high:g} (white).")
    return Stack(file, key, _as_labels(labels, len(images)), channels_first, (low, high), images)


def _image_key(shapes: dict[str, tuple[int, ...]], settings: DataSettings, where: str) -> str:
    if settings.column:
        return find_column(list(shapes), settings.column, "data.column", where)
    stacks = [key for key, shape in shapes.items() if len(shape) >= 3]
    chosen = [key for key in stacks if (settings.split or "train") in key]
    if not chosen and settings.split not in (None, "train") and settings.split not in where:
        raise UserError(f"{where} has no array for data.split={settings.split}. It has {listing(stacks)}.")
    chosen = chosen or [key for key in stacks if key == "images"] or stacks
    if len(chosen) != 1:
        arrays = listing(f"{key} {list(shape)}" for key, shape in shapes.items())
        raise UserError(f"Cannot tell which array of {where} holds the images: {arrays}. Set data.column.")
    return chosen[0]


def _label_key(shapes: dict[str, tuple[int, ...]], image_key: str, settings: DataSettings, where: str) -> str | None:
    if settings.conditional is False:
        return None
    if settings.label_column:
        return find_column(list(shapes), settings.label_column, "data.label_column", where)
    partners = (re.sub("images?", "labels", image_key), re.sub("^[xX]", "y", image_key), image_key.replace("_0", "_1"))
    usual = [key for key in shapes if key in partners] + [key for key in shapes if plain(key) in LABEL_COLUMNS]
    return next((key for key in usual if len(shapes[key]) in (1, 2)), None)


def _as_labels(labels: np.ndarray | None, count: int) -> list[Label]:
    if labels is None:
        return [None] * count
    if labels.shape[:1] != (count,):
        raise ValueError(f"it has {count} images but labels of shape {list(labels.shape)}")
    if labels.ndim == 2 and labels.shape[1] == 1 and (labels.dtype.kind != "f" or not (labels % 1 > 0).any()):
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    return [as_label(label) for label in labels.tolist()]


def _value_range(images: np.ndarray) -> tuple[float, float]:
    """The values of black and white, judged from up to 1,000 images."""
    if images.dtype in (np.uint8, np.uint16):
        return 0, np.iinfo(images.dtype).max
    probe = images[:: max(1, len(images) // 1000)]
    least, most = float(probe.min()), float(probe.max())
    for low, high in ((0, 1), (-1, 1), (0, 255)):
        if low - 0.01 <= least and most <= high + 0.01:
            return low, high
    raise ValueError(f"its values run from {least:g} to {most:g}; scale them to [0, 1], [-1, 1] or [0, 255]")


def npz_shapes(file: File) -> dict[str, tuple[int, ...]]:
    with file.buffered(2**22) as stream, zipfile.ZipFile(stream) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        return {name.removesuffix(".npy"): npy_header(archive.open(name))[0] for name in names}


def load_array(file: File, key: str | None) -> np.ndarray:
    with file.buffered(2**22) as stream:
        if key is not None:
            with zipfile.ZipFile(stream) as archive:
                member = archive.open(f"{key}.npy")
                return _read_values(member, *npy_header(member))
        if suffix_of(file.name) == "npy":
            shape, fortran, dtype = npy_header(stream)
            if isinstance(file, LocalFile) and not dtype.hasobject:
                return np.asarray(np.load(file.path, mmap_mode="r"))
            return _read_values(stream, shape, fortran, dtype)
        zipped = stream.read(2) == b"\x1f\x8b"  # browsers unpack these files and keep the name
        stream.seek(0)
        idx: Any = gzip.GzipFile(fileobj=stream) if zipped else stream
        magic, rank = struct.unpack(">3sB", idx.read(4))
        if magic != b"\0\0\x08":
            raise ValueError("it is not an idx file of bytes")
        return _read_values(idx, struct.unpack(f">{rank}I", idx.read(4 * rank)), False, np.dtype(np.uint8))


def _read_values(stream: IO[bytes], shape: tuple[int, ...], fortran: bool, dtype: np.dtype) -> np.ndarray:
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded; save plain arrays")
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_ARRAY_BYTES:
        raise ValueError(
            f"its {size / 2**30:,.0f} GiB exceed the limit of {MAX_ARRAY_BYTES >> 30} GiB; use a .npy file"
        )
    content = stream.read(size)
    if len(content) < size:
        raise ValueError("the file is cut short")
    return np.frombuffer(content, dtype).reshape(shape, order="F" if fortran else "C")
