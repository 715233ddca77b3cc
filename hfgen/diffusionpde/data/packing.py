"""Writing fields in physical units: to a `.npz` file with an array for each, or to parquet with a column for each."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from hfgen.data.scan import Scan
from hfgen.data.writing import write_npz, write_shards
from hfgen.diffusionpde.data.opening import FieldDataset


def pack(scan: Scan, out: Path) -> None:
    assert isinstance(scan.dataset, FieldDataset)
    names = scan.dataset.info.fields
    batches = (dict(zip(names, samples.swapaxes(0, 1), strict=True)) for samples, _ in scan.checked())
    if out.suffix.lower() == ".npz":
        write_npz(batches, out.resolve())
    else:
        write_shards((pa.table({name: _nested(batch[name]) for name in names}) for batch in batches), out.resolve())


def _nested(fields: np.ndarray) -> pa.Array:
    rows = pa.FixedSizeListArray.from_arrays(fields.ravel(), fields.shape[2])
    return pa.FixedSizeListArray.from_arrays(rows, fields.shape[1])
