"""Writing fields in physical units: to a `.npz` file with an array for each, or to parquet with a column for each."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hfgen.data.fields.opening import FieldDataset
from hfgen.data.scan import Scan
from hfgen.files import refuse_to_overwrite, replacing

_SHARD_BYTES = 2**29


def pack(scan: Scan, out: Path) -> None:
    assert isinstance(scan.dataset, FieldDataset)
    refuse_to_overwrite(out)

    def batches() -> Iterator[np.ndarray]:
        yield from (samples for samples, _ in scan)
        scan.dataset.check_broken(scan.broken.values())  # while the output is still a draft

    with replacing(out.resolve()) as draft:
        (_write_npz if out.suffix.lower() == ".npz" else _write_parquet)(batches(), draft, scan.dataset.info.fields)


def _write_npz(batches: Iterator[np.ndarray], path: Path, names: tuple[str, ...]) -> None:
    with ExitStack() as stack:
        spools, count = [stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for _ in names], 0
        for batch in batches:  # the headers need the count, which is known only afterwards
            count += len(batch)
            for channel, spool in enumerate(spools):
                spool.write(batch[:, channel].astype("<f4").tobytes())
        header = {"descr": "<f4", "fortran_order": False, "shape": (count, *batch.shape[2:])}
        archive = stack.enter_context(zipfile.ZipFile(path, "w"))
        for name, spool in zip(names, spools, strict=True):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                spool.seek(0)
                shutil.copyfileobj(spool, member)


def _write_parquet(batches: Iterator[np.ndarray], folder: Path, names: tuple[str, ...]) -> None:
    def column(field: np.ndarray) -> pa.Array:
        rows = pa.FixedSizeListArray.from_arrays(field.ravel(), field.shape[2])
        return pa.FixedSizeListArray.from_arrays(rows, field.shape[1])

    groups = (pa.table([column(field) for field in batch.swapaxes(0, 1)], list(names)) for batch in batches)
    folder.mkdir()
    for shard, first in enumerate(groups):
        with pq.ParquetWriter(folder / f"train-{shard:05d}.parquet", first.schema) as writer:
            written = 0
            for group in chain([first], groups):
                writer.write_table(group)
                if (written := written + group.nbytes) >= _SHARD_BYTES:
                    break
