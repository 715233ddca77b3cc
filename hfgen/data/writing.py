"""Writing decoded samples to a `.npz` file or to parquet shards, batch by batch and in bounded memory."""

import io
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from hfgen.data.dataset import Dataset, Sample
from hfgen.data.depth import BYTES, Stored
from hfgen.data.formats import tiff
from hfgen.data.records import CHANNELS_MARK, MARK, NUMBERS_MARK, RANGE_MARK, PackedLatents
from hfgen.data.scan import Scan
from hfgen.errors import UserError
from hfgen.files import replacing

_SHARD_BYTES = 2**29


def write_npz(
    batches: Iterable[Mapping[str, np.ndarray]], path: Path, /, last: Any = dict, **whole: np.ndarray
) -> None:
    """An array for each name in the batches, joined along the first axis.

    The arrays in `whole`, and those that `last()` gives after the batches, are written as they are.
    """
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
        for name, array in (whole | last()).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


class Rows(NamedTuple):
    """A batch to write."""

    values: np.ndarray
    labels: Sequence[Any] | None
    others: Mapping[str, Sequence[Any]] = {}
    """The columns `text`, `conditioning_image` and `numbers`, where there are some."""


def write_images(
    batches: Iterable[tuple[Any, ...]],
    path: Path,
    class_names: Sequence[str],
    latents: PackedLatents | None = None,
    is_deep: bool = False,
    number_names: Sequence[str] = (),
) -> None:
    """A `.npz` file of `images` ([N, H, W, C]) or `latents` and, where there are some, `labels` and `class_names`.

    Each batch has the fields of `Rows`.
    """
    captions: list[Sequence[str]] = []

    def named(rows: Rows) -> dict[str, np.ndarray]:
        columns = {"latents" if latents else "images": rows.values}
        if rows.labels and (class_names or isinstance(rows.labels[0], tuple)):
            columns["labels"] = np.array(rows.labels, np.int64 if class_names else np.float32)
        captions.extend(rows.others.get("text", ()))
        return columns | {name: np.array(cells) for name, cells in rows.others.items() if name != "text"}

    def text() -> dict[str, np.ndarray]:
        """[N, captions], filled up with empty ones."""
        most = max(map(len, captions), default=0)
        return {"text": np.array([[*own, *[""] * (most - len(own))] for own in captions])} if most else {}

    whole = {"class_names": np.array(class_names)} if class_names else {}
    whole |= {MARK: np.array([latents.to_json()])} if latents else {}
    whole |= {RANGE_MARK: np.array(BYTES)} if is_deep else {}
    whole |= {NUMBERS_MARK: np.array(number_names)} if number_names else {}
    write_npz((named(Rows(*batch)) for batch in batches), path, text, **whole)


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
    dataset, info = scan.dataset, scan.dataset.info
    batches = (
        Rows(transform(np.stack([x.values for x in samples])), [x.label for x in samples], _others(dataset, samples))
        for samples in scan.checked_samples()
    )
    is_deep, number_names = dataset.is_deep and not latents, info.conditions.number_names[info.label_dim :]
    if out.suffix.lower() == ".npz":
        write_images(batches, out, info.class_names, latents, is_deep, number_names)
    else:
        _write_parquet(batches, out.resolve(), dataset, latents, is_deep, number_names)


def _others(dataset: Dataset, samples: Sequence[Sample]) -> dict[str, list[Any]]:
    conditions, extras = dataset.conditions, [sample.extras for sample in samples if sample.extras]
    columns: dict[str, list[Any]] = {}
    if conditions and conditions.captions:
        columns["text"] = [own.captions for own in extras]
    if conditions and conditions.partners:
        columns["conditioning_image"] = [own.image for own in extras]
    if conditions and conditions.decoder.number_count:
        columns["numbers"] = [own.numbers[dataset.info.label_dim :] for own in extras]
    return columns


def _write_parquet(
    batches: Iterable[Rows],
    folder: Path,
    dataset: Dataset,
    latents: PackedLatents | None,
    is_deep: bool,
    number_names: Sequence[str],
) -> None:
    """Encoded images in a column `image` or `.npy` files in `latent`, and ids in `label`, in small row groups."""
    import datasets

    info = dataset.info
    channels = max(0 if latents else info.shape[0], info.conditions.image_channels)
    if channels > 4:
        raise UserError(f"Parquet shards hold images of up to 4 channels, not {channels}. Pack to a .npz file.")
    column, feature, cell = (
        ("latent", datasets.Value("binary"), _npy) if latents else ("image", datasets.Image(), _encoded)
    )
    labelled = {"label": datasets.ClassLabel(names=list(info.class_names))} if info.class_names else {}
    if info.label_dim:
        labelled = {"label": datasets.List(datasets.Value("float32"), info.label_dim)}
    kinds = {
        "text": datasets.List(datasets.Value("string")),
        "conditioning_image": datasets.Image(),
        "numbers": datasets.List(datasets.Value("float64")),
    }
    others = {name: kinds[name] for name in _others(dataset, [])}
    schema = datasets.Features({column: feature, **labelled, **others}).arrow_schema
    marks = {MARK: latents.to_json()} if latents else {}
    marks |= {RANGE_MARK: "0,65535"} if is_deep else {}
    marks |= {CHANNELS_MARK: "3"} if info.shape[0] == 3 else {}
    marks |= {NUMBERS_MARK: json.dumps(number_names)} if number_names else {}
    schema = schema.with_metadata(schema.metadata | marks)
    group_rows = min(100, max(1, _GROUP_BYTES // (4 * prod(latents.shape) if latents else prod(info.shape))))

    def row(batch: Rows, index: int) -> dict[str, Any]:
        cells = {name: own[index] for name, own in batch.others.items()}
        if "conditioning_image" in cells:
            cells["conditioning_image"] = _encoded(cells["conditioning_image"])
        return {column: cell(batch.values[index]), "label": batch.labels and batch.labels[index], **cells}

    rows = (row(batch, index) for batch in batches for index in range(len(batch.values)))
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
