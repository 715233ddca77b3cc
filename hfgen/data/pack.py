"""Writing a dataset decoded: to one `.npz` file, or to parquet shards that `datasets` reads too."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice
from math import prod
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from hfgen.data.dataset import DataInfo
from hfgen.data.npz import write_npz
from hfgen.data.scan import Scan
from hfgen.errors import UserError
from hfgen.files import replacing

_GROUP_BYTES, _SHARD_BYTES = 2**23, 2**29


def pack(scan: Scan, out: Path) -> None:
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise UserError(f"{out} already exists. Remove it, or choose another name.")

    def batches() -> Iterator[tuple[np.ndarray, list[int]]]:
        yield from scan
        scan.dataset.check_broken(scan.broken.values())  # while the output is still a draft

    if out.suffix.lower() == ".npz":
        write_npz(batches(), out, scan.dataset.info.class_names)
    else:
        _write_parquet(batches(), out.resolve(), scan.dataset.info)


def _write_parquet(batches: Iterable[tuple[np.ndarray, Sequence[int]]], folder: Path, info: DataInfo) -> None:
    """Lossless PNGs in a column `image`, and class ids in `label`. Small row groups keep a stream well shuffled."""
    import datasets

    if info.shape[0] > 4:
        raise UserError(f"Parquet shards hold pictures of up to 4 channels, not {info.shape[0]}. Pack to a .npz file.")
    labelled = {"label": datasets.ClassLabel(names=list(info.class_names))} if info.class_names else {}
    schema = datasets.Features({"image": datasets.Image(), **labelled}).arrow_schema
    group_rows = min(100, max(1, _GROUP_BYTES // prod(info.shape)))
    rows = (
        {"image": {"bytes": _png(pixels), "path": None}, "label": label}
        for images, labels in batches
        for pixels, label in zip(images, labels, strict=True)
    )
    groups = (pa.Table.from_pylist(group, schema) for group in iter(lambda: list(islice(rows, group_rows)), []))
    with replacing(folder) as draft:
        draft.mkdir()
        for shard, first in zip(count(), groups):
            with pq.ParquetWriter(
                draft / f"train-{shard:05d}.parquet", schema, write_statistics=list(labelled)
            ) as writer:
                written = 0
                for group in chain([first], groups):
                    writer.write_table(group)
                    if (written := written + group.nbytes) >= _SHARD_BYTES:
                        break


def _png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()
