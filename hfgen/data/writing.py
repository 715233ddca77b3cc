"""Writing `.npz` files and parquet shards batch by batch, in bounded memory."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hfgen.data.latents import MARK, PackedLatents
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
) -> None:
    """A `.npz` file of `images` ([N, H, W, C]) or `latents` and, where there are some, `labels` and `class_names`."""

    def named(arrays: np.ndarray, labels: Sequence[Any] | None) -> dict[str, np.ndarray]:
        columns = {"latents" if latents else "images": arrays}
        if labels and (class_names or isinstance(labels[0], tuple)):
            columns["labels"] = np.array(labels, np.int64 if class_names else np.float32)
        return columns

    whole = {"class_names": np.array(class_names)} if class_names else {}
    whole |= {MARK: np.array([latents.to_json()])} if latents else {}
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
