"""Stacks of images in `.npy`, `.npz` and idx files."""

import gzip
import math
import posixpath
import re
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np

from hfgen.config.settings import DataSettings
from hfgen.data import splits
from hfgen.data.companions import main_of
from hfgen.data.labels import (
    LABEL_COLUMNS,
    as_caption,
    as_label,
    choose_caption_column,
    choose_number_columns,
    find_column,
    plain,
    same_classes,
    set_classes,
)
from hfgen.data.records import MARK, NUMBERS_MARK, RANGE_MARK, Label, LazyRecords, PackedLatents, Record, Source
from hfgen.data.storage.files import File, LocalFile, suffix_of
from hfgen.data.unpickling import npy_header
from hfgen.errors import HfgenError, UserError, first_line, listing

MAX_ARRAY_BYTES = 2**34
"""The limit on an array that must be loaded whole. A local `.npy` file is mapped instead, and has none."""

OTHER_KINDS = "For physical fields or motion, use their methods, or --kind fields or --kind motion"
_RESHAPE = f"Reshape it to [N, H, W] or [N, H, W, C]. {OTHER_KINDS}"
_FLAT_WIDTHS = (784, 3072, 12_288)
"""The lengths of the flattened images of MNIST, CIFAR and ImageNet-64."""
_IDX_IMAGES = re.compile(r"images[-.]idx3[-.]ubyte(\.gz)?$")


@dataclass
class Stack:
    """One array of images. It is loaded once in each process, and not sent between them."""

    file: File
    key: str | None
    labels: list[Label]
    is_single: bool
    """Whether the array is one image."""
    channels_first: bool
    loaded: np.ndarray | None = field(repr=False, compare=False)
    companions: "dict[str, Stack]" = field(default_factory=dict)
    captions: list[Any] | None = None
    numbers: dict[str, np.ndarray] = field(default_factory=dict)
    kept: list[int] | None = None
    """The array's rows that are in the chosen split, if that is not all. `labels` holds only theirs."""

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
        self._image(0)
        return LazyRecords(self.rows, self._record)

    def _record(self, index: int) -> Record:
        row = index if self.kept is None else self.kept[index]
        companions = {name: stack._image(row) for name, stack in self.companions.items()}
        caption = as_caption(self.captions[row]) if self.captions else None
        numbers = {name: values[row] for name, values in self.numbers.items()}
        name = f"{self.name}, row {row}"
        return Record(name, self._image(row), self.labels[index], caption, companions or None, numbers or None)

    def _image(self, row: int) -> np.ndarray:
        if self.loaded is None:
            self.loaded = load_array(self.file, self.key)
        image = self.loaded if self.is_single else self.loaded[row]
        return np.atleast_3d(image.transpose(1, 2, 0) if self.channels_first else image)


def accepts(file: File) -> bool:
    is_labels = suffix_of(file.name) == "npy" and re.search(r"(?i)(label|(^|/)y[_.-])[^/]*$|(^|/)y\.npy$", file.name)
    return (suffix_of(file.name) in ("npy", "npz") and not is_labels) or _IDX_IMAGES.search(file.name) is not None


def are_image_files(files: list[File], channels: int | None) -> bool:
    """Whether these are `.npy` files of one image each, going by a few of them."""
    if len(files) < 2 or any(suffix_of(file.name) != "npy" for file in files):
        return False
    for file in files[:: 1 + len(files) // 8]:
        with _reading(file), file.buffered(2**12) as stream:
            shape = npy_header(stream)[0]
        is_plane = len(shape) == 2 and shape[1] not in _FLAT_WIDTHS and max(shape) <= 8 * min(shape)
        has_bands = len(shape) == 3 and (shape[0] == shape[1] != shape[2] or channels == shape[0] > 1)
        if not (is_plane or has_bands or _is_one_image(shape)):
            return False
    return True


def _is_one_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and (shape[0] in (3, 4) or shape[2] <= 4 < shape[1])


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except (HfgenError, MemoryError):
        raise
    except Exception as error:  # NumPy, zipfile and gzip fail on damaged files in many ways
        raise UserError(f"Cannot read {file.name}: {first_line(error)}.") from None


def read(files: list[File], nearby: list[File], settings: DataSettings) -> Source:
    source, by_name = Source([], decoded=True), {file.name: file for file in nearby}
    files = [file for file in files if not (file.name.endswith(".gz") and file.name.removesuffix(".gz") in by_name)]
    stems = {file: posixpath.basename(file.name) for file in files}
    main = set(main_of(list(stems.values())))
    stacks, names = list[Stack](), list[str]()
    for file in (file for file in files if stems[file] in main):
        with _reading(file):
            stacks.append(_read_stack(file, by_name, settings, source))
            names = same_classes(names, source.classes, file.name)
    for file in (file for file in files if stems[file] not in main):
        source.left_out.append(f"the companion images in {file.name}")
        if len(stacks) == 1 and suffix_of(file.name) == "npy":
            with _reading(file), file.buffered(2**12) as stream:
                _add_companion(stacks[0], stems[file].removesuffix(".npy"), file, None, npy_header(stream)[0])
    if len(stacks) > 1 and not all(stack.is_single for stack in stacks):  # a last shard of three images is no image
        stacks = [_as_several(stack) for stack in stacks]
    stacks = _in_chosen_split(stacks, settings, source)
    source.blocks, source.row_labels = list(stacks), [stack.labels for stack in stacks]
    source.companions = list(stacks[0].companions)
    set_classes(source, (label for stack in stacks for label in stack.labels), names)
    return source


def _in_chosen_split(stacks: list[Stack], settings: DataSettings, source: Source) -> list[Stack]:
    row_splits = [_row_splits(stack, settings) for stack in stacks]
    named = {split for own in row_splits for split in own}
    if not named or not splits.choose_inside(source, named, settings.split):
        return stacks
    for stack, own in zip(stacks, row_splits, strict=True):
        if own:
            stack.kept = [row for row, split in enumerate(own) if split == source.split]
            stack.labels = [stack.labels[row] for row in stack.kept]
    return [stack for stack in stacks if stack.rows]


def _row_splits(stack: Stack, settings: DataSettings) -> list[str]:
    """Each row's split, if an array of its `.npz` file names them."""
    shapes = npz_shapes(stack.file) if stack.key else {}
    for key, shape in shapes.items():
        if shape == (stack.rows,) and splits.may_hold_splits(key) and key != settings.label_column:
            with _reading(stack.file):
                values = load_array(stack.file, key)
            if found := splits.in_column(key, (values.astype(str) if values.dtype.kind == "S" else values).tolist()):
                return found
    return []


def _as_several(stack: Stack) -> Stack:
    if not (stack.is_single and stack.channels_first and stack.loaded is not None):
        return stack
    return replace(stack, labels=[None] * len(stack.loaded), is_single=False, channels_first=False)


def _add_companion(stack: Stack, name: str, file: File, key: str | None, shape: tuple[int, ...]) -> None:
    if len(shape) in (3, 4) and shape[0] == stack.rows:
        stack.companions[name] = Stack(file, key, stack.labels, False, _has_channels_first(shape, None), None)


def _read_stack(file: File, nearby: dict[str, File], settings: DataSettings, source: Source) -> Stack:
    key, labels, shapes, others = None, None, {}, list[str]()
    if suffix_of(file.name) == "npz":
        shapes = npz_shapes(file)
        if MARK in shapes:
            source.latents = PackedLatents.from_json(str(load_array(file, MARK)[0]), file.name)
        if RANGE_MARK in shapes:
            black, white = load_array(file, RANGE_MARK).tolist()
            source.value_range = black, white
        key, others = _image_key(shapes, settings, source, file.name)
        if label_key := _label_key(shapes, key, settings, file.name):
            labels, source.label_origin = load_array(file, label_key), f"the array {label_key}"
            if "class_names" in shapes:
                source.classes = [str(name) for name in load_array(file, "class_names")]
    elif settings.conditional is not False:
        name = re.sub(r"images(?=[^/]*$)([-.]idx)?3?", lambda m: f"labels{m[1]}1" if m[1] else "labels", file.name)
        name = re.sub(r"(^|/)[xX](?=[_.-][^/]*$)", r"\1y", name)
        spellings = (name, name.removesuffix(".gz"), f"{name}.gz") if name != file.name else ()
        if beside := next((nearby[name] for name in spellings if name in nearby), None):
            with _reading(beside):
                labels, source.label_origin = load_array(beside, None), beside.name
            labels = labels if labels.ndim < 3 else None

    images = load_array(file, key)
    if source.latents:
        stack = Stack(file, key, _as_labels(labels, len(images)), False, False, images)
        return _with_conditions(stack, others, shapes, settings, source)
    if images.ndim not in (3, 4) or not images.size or images.dtype.kind not in "buif":
        raise UserError(f"{file.name} holds {images.dtype} {list(images.shape)}, not images. {_RESHAPE}.")
    is_grey_stack = images.shape[2] > 4 and (settings.channels == 1 or (labels is not None and len(labels) > 1))
    if _is_one_image(images.shape) and not is_grey_stack:
        return Stack(file, key, _as_labels(labels, 1), True, images.shape[2] > 4, images)
    channels_first = _has_channels_first(images.shape, settings.channels)
    stack = Stack(file, key, _as_labels(labels, len(images)), False, channels_first, images)
    return _with_conditions(stack, others, shapes, settings, source)


def _with_conditions(
    stack: Stack, others: list[str], shapes: dict[str, tuple[int, ...]], settings: DataSettings, source: Source
) -> Stack:
    """With the other arrays of its `.npz` file that have a row for each image."""
    file = stack.file
    for other in others:
        _add_companion(stack, other, file, other, shapes[other])
    if settings.conditional is False:
        return stack
    keys = [key for key, shape in shapes.items() if shape[:1] == (stack.rows,) and len(shape) < 3]
    if key := choose_caption_column(keys, settings, file.name):
        stack.captions, source.caption_origin = load_array(file, key).tolist(), f"the array {key}"
    if NUMBERS_MARK in shapes:
        source.number_columns, source.number_names = ["numbers"], list(map(str, load_array(file, NUMBERS_MARK)))
    else:
        source.number_columns = list(choose_number_columns(keys, settings, file.name))
    stack.numbers = {key: load_array(file, key) for key in source.number_columns}
    return stack


def _has_channels_first(shape: tuple[int, ...], channels: int | None) -> bool:
    return len(shape) == 4 and shape[1] < shape[3] != channels and shape[3] > 4


def _image_key(
    shapes: dict[str, tuple[int, ...]], settings: DataSettings, source: Source, where: str
) -> tuple[str, list[str]]:
    """The array of the images, and the other stacks of its split."""
    stacks = {key: splits.parse(key).split or splits.TRAIN for key, shape in shapes.items() if len(shape) >= 3}
    if settings.column:
        key = find_column(list(shapes), settings.column, "data.column", where)
        return key, [other for other, split in stacks.items() if other != key and split == stacks.get(key)]
    split = splits.choose_inside(source, stacks.values(), settings.split)
    in_split = [key for key, own in stacks.items() if split in (own, None)]
    chosen = [key for key in in_split if key == "images"] or main_of(in_split, settings.conditioning_column)
    chosen = [key for key in chosen if key.lower().startswith("x")] or chosen
    arrays = listing(f"{key} {list(shape)}" for key, shape in shapes.items())
    if not chosen:
        raise UserError(f"{where} holds no images, but {arrays or 'nothing'}. {_RESHAPE}.")
    if len(chosen) > 1:
        raise UserError(
            f"Cannot tell which array of {where} holds the images: {arrays}. Set data.column. {OTHER_KINDS}."
        )
    return chosen[0], [key for key in in_split if key != chosen[0]]


def _label_key(shapes: dict[str, tuple[int, ...]], image_key: str, settings: DataSettings, where: str) -> str | None:
    if settings.conditional is False:
        return None
    if settings.label_column:
        return find_column(list(shapes), settings.label_column, "data.label_column", where)
    partners = (re.sub("images?", "labels", image_key), re.sub("^[xX]", "y", image_key), image_key.replace("_0", "_1"))
    usual = [key for key in shapes if key in partners] + [key for key in shapes if plain(key) in LABEL_COLUMNS]
    return next(
        (key for key in usual if len(shapes[key]) in (1, 2) and key not in (settings.numeric_columns or ())), None
    )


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
    content = bytearray()
    while len(content) < size and (chunk := stream.read(min(size - len(content), 2**26))):  # a header may lie
        content += chunk
    if len(content) < size:
        raise ValueError("the file is cut short")
    return np.frombuffer(content, dtype).reshape(shape, order="F" if fortran else "C")
