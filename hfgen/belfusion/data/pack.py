"""`hfgen data pack` for motion: whole clips on one skeleton, in metres with y up, in a form that reads back quickly."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from hfgen.belfusion.data.dataset import MotionDataset
from hfgen.data.scan import Scan
from hfgen.data.writing import write_npz, write_shards

_GROUP_CLIPS = 16


def pack(scan: Scan, out: Path) -> None:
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
