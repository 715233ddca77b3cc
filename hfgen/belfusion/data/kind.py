"""Motion capture as data: files to clips, clips to one format, and windows of them to train on."""

import zipfile
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq

from hfgen.belfusion.data import walkers
from hfgen.belfusion.data.dataset import open_motion
from hfgen.belfusion.data.pack import pack
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.data.opening import Kind

_MARKS = {"parents", "joint_names", "clip_offsets", "positions", "positions_3d", "betas"}
"""Names of arrays and columns that only motion has."""


def recognises(source: str) -> bool:
    if source == walkers.SOURCE or source.lower().endswith(".bvh"):
        return True
    try:
        path = Path(source).expanduser()
        files = sorted(islice(path.rglob("*.*"), 200)) if path.is_dir() else [path]
        shards = [file for file in files if file.suffix.lower() in (".npz", ".zip", ".parquet")][:3]
        names = [file.name for file in files if file.suffix != ".npy"] + [
            name for shard in shards for name in _contents(shard)
        ]
    except (OSError, ValueError, RuntimeError, zipfile.BadZipFile):
        return False
    return any(name.lower().endswith(".bvh") or name.removesuffix(".npy") in _MARKS for name in names)


def _contents(path: Path) -> list[str]:
    if path.suffix.lower() == ".parquet":
        return pq.read_schema(path).names
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


KIND = Kind(MotionDataSettings, recognises, open_motion, pack)
