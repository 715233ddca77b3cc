"""Writing decoded samples to a `.npz` file or to parquet shards, batch by batch and in bounded memory."""

import io
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from hfgen.data.dataset import DataInfo
from hfgen.data.depth import BYTES, Stored
from hfgen.data.formats import tiff
from hfgen.data.records import CHANNELS_MARK, MARK, RANGE_MARK, PackedLatents
from hfgen.data.scan import Scan
from hfgen.errors import UserError
from hfgen.files import replacing

_SHARD_BYTES = 2**29


def write_npz(batches: Iterable[Mapping[str, np.ndarray]], path: Path, **whole: np.ndarray) -> None:
    """An array for each name in the batches, joined along the first axis; and the arrays in `whole` as they are."""
    with replacing(path) as draft, ExitStack() as stack:
        spools: dict[str, Any] = {}
        headers: dict[str, dict[str, Any]] = {}
        for batch in batches:  # a header needs the count, which is known only afterwards
            for name, array in batch.items():
                if name not in spools:
                    spools[name] = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
                spools[name].write(array.tobytes())
                count = len(array) + (headers[name]["shape"][0] if name in headers else 0)
                headers[name] = {"descr": array.dtype.str, "fortran_order": False, "shape": (count, *array.shape[1:])}
        archive = stack.enter_context(zipfile.ZipFile(draft, "w"))
        for name, spool in spools.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, headers[name])
                spool.seek(0)
                shutil.copyfileobj(spool, member)
        for name, array in whole.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def write_images(
    batches: Iterable[tuple[np.ndarray, Sequence[Any] | None]],
    path: Path,
    class_names: Sequence[str],
    latents: PackedLatents | None = None,
    is_deep: bool = False,
) -> None:
    """A `.npz` file of `images` ([N, H, W, C]) or `latents` and, where there are some, `labels` and `class_names`."""

    def named(arrays: np.ndarray, labels: Sequence[Any] | None) -> dict[str, np.ndarray]:
        columns = {"latents" if latents else "images": arrays}
        if labels and (class_names or isinstance(labels[0], tuple)):
            columns["labels"] = np.array(labels, np.int64 if class_names else np.float32)
        return columns

    whole = {"class_names": np.array(class_names)} if class_names else {}
    whole |= {MARK: np.array([latents.to_json()])} if latents else {}
    whole |= {RANGE_MARK: np.array(BYTES)} if is_deep else {}
    write_npz((named(*batch) for batch in batches), path, **whole)


def write_shards(groups: Iterator[pa.Table], folder: Path, statistics: Sequence[str] = ()) -> None:
    """Parquet files that `datasets` reads too, with a row group for each table, and statistics of those columns."""
    with replacing(folder) as draft:
        draft.mkdir()
        for shard, first in enumerate(groups):
            path, written = draft / f"train-{shard:05d}.parquet", 0
            with pq.ParquetWriter(path, first.schema, write_statistics=list(statistics)) as writer:
                for group in chain([first], groups):
                    writer.write_table(group)
                    if (written := written + group.nbytes) >= _SHARD_BYTES:
                        break


_GROUP_BYTES = 2**23


def pack(
    scan: Scan, out: Path, latents: PackedLatents | None, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> None:
    """With `latents`, what `transform` makes of each batch is written as such."""
    batches = ((transform(images), labels) for images, labels in scan.checked())
    is_deep = scan.dataset.is_deep and not latents
    if out.suffix.lower() == ".npz":
        write_images(batches, out, scan.dataset.info.class_names, latents, is_deep)
    else:
        _write_parquet(batches, out.resolve(), scan.dataset.info, latents, is_deep)


def _write_parquet(
    batches: Iterable[tuple[np.ndarray, Sequence[int]]],
    folder: Path,
    info: DataInfo,
    latents: PackedLatents | None,
    is_deep: bool,
) -> None:
    """Encoded images in a column `image` or `.npy` files in `latent`, and ids in `label`, in small row groups."""
    import datasets

    if info.shape[0] > 4 and not latents:
        raise UserError(f"Parquet shards hold images of up to 4 channels, not {info.shape[0]}. Pack to a .npz file.")
    column, feature, cell = (
        ("latent", datasets.Value("binary"), _npy) if latents else ("image", datasets.Image(), _encoded)
    )
    labelled = {"label": datasets.ClassLabel(names=list(info.class_names))} if info.class_names else {}
    if info.label_dim:
        labelled = {"label": datasets.List(datasets.Value("float32"), info.label_dim)}
    schema = datasets.Features({column: feature, **labelled}).arrow_schema
    marks = {MARK: latents.to_json()} if latents else {}
    marks |= {RANGE_MARK: "0,65535"} if is_deep else {}
    marks |= {CHANNELS_MARK: "3"} if info.shape[0] == 3 else {}
    schema = schema.with_metadata(schema.metadata | marks)
    group_rows = min(100, max(1, _GROUP_BYTES // (4 * prod(latents.shape) if latents else prod(info.shape))))
    rows = ({column: cell(x), "label": label} for batch in batches for x, label in zip(*batch, strict=True))
    groups = (pa.Table.from_pylist(group, schema) for group in iter(lambda: list(islice(rows, group_rows)), []))
    write_shards(groups, folder, statistics=list(labelled))


def _encoded(pixels: np.ndarray) -> Any:
    """A PNG. Floats get 16 bits, and in colour they become a TIFF, since Pillow writes no such PNG."""
    if pixels.dtype != np.uint8:
        pixels = (pixels * 257).round().astype(np.uint16)
        if pixels.shape[2] > 1:
            return {"bytes": tiff.encode(Stored(pixels), "zlib"), "path": None}
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(buffer := io.BytesIO(), "png")
    return {"bytes": buffer.getvalue(), "path": None}


def _npy(moments: np.ndarray) -> Any:
    np.save(buffer := io.BytesIO(), moments)
    return buffer.getvalue()
