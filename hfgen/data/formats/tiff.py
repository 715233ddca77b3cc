"""TIFF files that Pillow does not read whole: of many bands or pages, and colour with more than 8 bits."""

import io
import logging
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import IO, Any

import numpy as np
from PIL import Image

from hfgen.data.depth import Stored
from hfgen.data.storage.files import MAX_FILE_BYTES, File, check_size, suffix_of
from hfgen.errors import HfgenError, UserError
from hfgen.runtime.threads import thread_map

SUFFIXES = ("tif", "tiff")
INSTALL = "`pip install tifffile imagecodecs`"
NO_DATA_TAG = 42113
"""GDAL's tag for the value of missing pixels."""

_PROBED_FILES = 2000
_WHITE_IS_ZERO, _RGB = 0, 2
_ALPHAS = (1, 2)
_UPRIGHT = {2: (0, 1), 3: (2, 0), 4: (2, 1), 5: (3, 1), 6: (3, 0), 7: (1, 1), 8: (1, 0)}
"""For each orientation, the quarter turns to the left and whether to mirror afterwards."""

for _name in ("PIL.TiffImagePlugin", "tifffile"):  # what they log is reported as the file's fault
    logging.getLogger(_name).setLevel(logging.CRITICAL)


def _library() -> Any:
    try:
        import tifffile
    except ImportError:
        raise UserError(f"this kind of TIFF needs {INSTALL}") from None
    return tifffile


def read(content: bytes) -> Stored:
    """The first image."""
    with _library().TiffFile(io.BytesIO(content)) as tiff:
        return _stored([tiff.pages.first])


def _stored(pages: list[Any]) -> Stored:
    """The image whose channels these pages are."""
    first = pages[0]
    if len(pages) * prod(first.shape) * first.dtype.itemsize > 4 * MAX_FILE_BYTES:
        raise ValueError(f"it unpacks to over {4 * MAX_FILE_BYTES >> 30} GiB")
    if first.photometric > _RGB or first.dtype.kind not in "buif":
        raise ValueError("its colours are neither grey nor RGB")
    planes = (np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray() for page in pages)
    values, alpha = np.dstack(list(planes)), None
    turns, mirrored = _UPRIGHT.get(first.tags.valueof(274), (0, 0))
    values = np.rot90(values, turns)[:, :: -1 if mirrored else 1]
    if values.shape[2] in (2, 4) and first.extrasamples and first.extrasamples[-1] in _ALPHAS:
        opaque = np.iinfo(values.dtype).max if values.dtype.kind in "ui" else 1
        values, alpha = values[..., :-1], (values[..., -1] / opaque).clip(0, 1)
    return Stored(without_no_data(values, first.tags.valueof(NO_DATA_TAG)), alpha, first.photometric == _WHITE_IS_ZERO)


def without_no_data(values: np.ndarray, tag: str | None) -> np.ndarray:
    with suppress(TypeError, ValueError):
        return np.where(values == float(tag), np.nan, values).astype(np.float32)  # type: ignore[arg-type]
    return values


@dataclass(frozen=True, slots=True)
class Page(File):
    """One image of a stack, which reads as a TIFF file of its own."""

    stack: File
    number: int
    indices: tuple[int, ...]
    """The pages that hold its channels."""
    count: int
    """How many images the stack holds."""

    @property
    def remote(self) -> bool:
        return self.stack.remote

    @property
    def size(self) -> int:
        return self.stack.size // self.count

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.read())

    def read(self) -> bytes:
        with self.stack.buffered(2**16) as stream, _library().TiffFile(stream, name="stack") as tiff:
            pages = [tiff.pages[index] for index in self.indices]
            check_size(sum(page.nbytes for page in pages))
            if pages[0].photometric > _RGB:  # a palette or CMYK, which Pillow converts
                stream.seek(0)
                image = Image.open(stream, formats=["TIFF"])
                image.seek(self.indices[0])
                image.convert("RGB").save(buffer := io.BytesIO(), "tiff", compression="raw")
                return buffer.getvalue()
            return encode(_stored(pages))


def encode(image: Stored, compression: str | None = None) -> bytes:
    values, colours = image.values, image.values.shape[2]
    extras = ["unspecified"] * (0 if colours == 3 else colours - 1)
    if image.alpha is not None:
        opaque = np.iinfo(values.dtype).max if values.dtype.kind in "ui" else 1
        values, extras = np.dstack([values, (image.alpha * opaque).astype(values.dtype)]), ["unassalpha"]
    _library().imwrite(
        buffer := io.BytesIO(),
        values[..., 0] if values.shape[2] == 1 else values,
        photometric="rgb" if colours == 3 else "miniswhite" if image.white_is_zero else "minisblack",
        planarconfig="contig" if values.shape[2] > 1 else None,
        extrasamples=extras or None,
        compression=compression,
    )
    return buffer.getvalue()


def pages(files: list[File], channels: int | None) -> dict[int, list[File]]:
    """The images of those files that are stacks, by index. A large set has none if a sample of its TIFFs has none."""
    indices = [index for index, file in enumerate(files) if suffix_of(file.name) in SUFFIXES]
    most, threads = (8, 8) if files[0].remote else (_PROBED_FILES, 1)

    def stacks(chosen: list[int]) -> dict[int, list[File]]:
        found = thread_map(lambda index: _pages_of(files[index], channels), chosen, threads)
        return {index: own for index, own in zip(chosen, found, strict=True) if own}

    return stacks(indices) if len(indices) <= most or stacks(indices[:: 1 + len(indices) // most]) else {}


def _pages_of(file: File, channels: int | None) -> list[File]:
    """Empty for a file of one page. Thumbnails and the levels of a pyramid are no pages."""
    try:
        with file.buffered(2**16) as stream:
            try:
                tifffile = _library()
            except UserError:
                if getattr(Image.open(stream, formats=["TIFF"]), "is_animated", False):
                    raise UserError(f"{file.name} has several pages. To read them, run {INSTALL}.") from None
                return []
            with tifffile.TiffFile(stream, name="stack") as tiff:
                if not tiff.pages.is_multipage:
                    return []
                series, shape = tiff.series[0], tiff.pages.first.shape
                indices = [index for index in range(len(tiff.pages)) if tiff.pages[index].shape == shape]
                each = series.shape[-3] if series.axes.endswith("CYX") else 1
    except HfgenError:
        raise
    except Exception:  # it is named as broken when it is decoded
        return []
    if len(shape) == 2 and channels == len(indices):
        each = len(indices)
    groups = [tuple(indices[start : start + each]) for start in range(0, len(indices) - each + 1, each)]
    numbered = enumerate(groups if len(indices) > 1 else (), start=1)
    return [Page(f"{file.name}, page {number}", file, number, group, len(groups)) for number, group in numbered]
