"""Motion in `hfgen data`: recognising a source of it, and packing it."""

import zipfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hfgen.belfusion.data import walkers
from hfgen.belfusion.data.dataset import MotionDataset, open_motion
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.data.opening import Kind
from hfgen.data.scan import Scan
from hfgen.data.writing import write_npz, write_shards

_GROUP_CLIPS = 16
_MOTION_NAMES = {"parents", "joint_names", "clip_offsets", "positions", "positions_3d", "betas"}
"""Names of arrays and columns that only motion has."""


def recognises(source: str) -> bool:
    if source == walkers.SOURCE or source.lower().endswith(".bvh"):
        return True
    try:
        path = Path(source).expanduser()
        files = sorted(islice(path.rglob("*.*"), 200)) if path.is_dir() else [path]
        shards = [file for file in files if file.suffix.lower() in (".npz", ".zip", ".parquet")][:3]
        names = [file.name for file in files if file.suffix != ".npy"]
        names += [name for shard in shards for name in _contents(shard)]
    except (OSError, ValueError, RuntimeError, zipfile.BadZipFile):
        return False
    return any(name.lower().endswith(".bvh") or name.removesuffix(".npy") in _MOTION_NAMES for name in names)


def _contents(path: Path) -> list[str]:
    if path.suffix.lower() == ".parquet":
        return pq.read_schema(path).names
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def pack(scan: Scan, out: Path) -> None:
    """Write whole clips on one skeleton, in metres with y up: to a `.npz` file, or to parquet shards."""
    dataset = scan.dataset
    assert isinstance(dataset, MotionDataset)
    dataset.check_broken(dataset.source.broken)
    clips, form = dataset.clips, dataset.format
    shared = {"joint_names": form.joint_names, "parents": form.parents, "fps": form.fps, "unit": "m", "up_axis": "y"}
    each = {
        "clip_names": [clip.name.rpartition(", ")[2] for clip in clips],
        "subjects": [clip.subject for clip in clips],
        **({"labels": [clip.label or "" for clip in clips]} if any(clip.label for clip in clips) else {}),
    }
    offsets = np.cumsum([0, *dataset.lengths])
    if out.suffix.lower() == ".npz":
        arrays = {key: np.array(value) for key, value in (shared | each).items()}
        write_npz([], out.resolve(), positions=dataset.windows.positions, clip_offsets=offsets, **arrays)
    else:
        points = pa.FixedSizeListArray.from_arrays(dataset.windows.positions.ravel(), 3)
        frames = pa.FixedSizeListArray.from_arrays(points, len(form.joint_names))
        repeated = {key: [value] * len(clips) for key, value in shared.items()}
        table = pa.table({"positions": pa.LargeListArray.from_arrays(offsets, frames), **each, **repeated})
        write_shards((table.slice(start, _GROUP_CLIPS) for start in range(0, len(clips), _GROUP_CLIPS)), out.resolve())
    scan.count = dataset.info.count


KIND = Kind(MotionDataSettings, recognises, open_motion, pack)
