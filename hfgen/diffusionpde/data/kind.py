"""Fields in `hfgen data`: recognising a source of them, and packing it."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from hfgen.data import splits
from hfgen.data.formats.arrays import npz_shapes
from hfgen.data.opening import Kind
from hfgen.data.scan import Scan
from hfgen.data.storage.files import LocalFile, suffix_of
from hfgen.data.writing import write_npz, write_shards
from hfgen.diffusionpde.data import cf
from hfgen.diffusionpde.data.dataset import FieldDataset, open_fields
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.data.sources import BUILTIN_SOURCES

_OWN_SUFFIXES = ("mat", "h5", "hdf5", "pt", *cf.SUFFIXES)


def recognises(source: str) -> bool:
    if source in BUILTIN_SOURCES or suffix_of(source.rstrip("/")) in _OWN_SUFFIXES or "PDEFieldDataset" in source:
        return True
    path = Path(source).expanduser()
    with suppress(Exception):
        if path.is_dir():
            if cf.is_store(path):
                return True
            names = [file.name for file in path.iterdir()]
            is_published = "metadata.json" in names and b'"stats"' in (path / "metadata.json").read_bytes()
            return is_published or 2 * sum(suffix_of(name) in _OWN_SUFFIXES for name in names) > len(names)
        shapes = npz_shapes(LocalFile(path.name, path.parent))
        words = {word for name in shapes for word in name.split("_")}
        stacks = [shape for shape in shapes.values() if len(shape) == 3]
        are_alike = len(stacks) > 1 and len(set(stacks)) == 1
        return are_alike and "images" not in words and not any(map(splits.is_split_name, words))
    return False


def pack(scan: Scan, out: Path) -> None:
    """Write fields in physical units: to a `.npz` file with an array for each, or to parquet with a column each."""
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


KIND = Kind(FieldDataSettings, recognises, open_fields, pack)
