"""Small datasets whose images carry their own number, written in every format."""

import io
import json
import os
import tarfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from hfgen.config.settings import DataSettings
from hfgen.data.loader import Loader
from hfgen.data.opening import open_dataset
from hfgen.data.scan import Scan

NAMES = ["ant", "bee", "cat"]


def shared_data(name):
    """A file of third-party data, which the repository does not hold."""
    path = Path(os.environ.get("HFGEN_TEST_DATA", "/nonexistent"), name)
    if not path.exists():
        pytest.skip(f"needs {name} in the folder that HFGEN_TEST_DATA names")
    return path.resolve()


def image(number, side=8):
    """Grey noise, with `number` in its first two pixels."""
    pixels = np.random.default_rng(number).integers(0, 256, (side, side), dtype=np.uint8)
    pixels[0, :2] = divmod(number, 256)
    return pixels


def numbers(images):
    return (images[:, 0, 0, 0].astype(int) * 256 + images[:, 0, 1, 0]).tolist()


def encode(image, kind="png", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def put(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_folder(folder, count, label=lambda number: NAMES[number % 3]):
    for number in range(count):
        put(Path(folder, label(number), f"{number:05d}.png"), encode(image(number)))
    return Path(folder)


def table(ids, label=lambda number: number % 3, names=NAMES, broken=(), side=8):
    cells = [b"garbage" if number in broken else encode(image(number, side)) for number in ids]
    columns = {"image": [{"bytes": cell, "path": None} for cell in cells], "label": [label(number) for number in ids]}
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": names}}
    return pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})} if names else None)


def write_parquet(folder, sizes, group=10, first=0, split="train", **options):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for shard, size in enumerate(sizes):
        path = Path(folder, f"{split}-{shard:05d}-of-{len(sizes):05d}.parquet")
        pq.write_table(
            table(range(first, first + size), **options), path, row_group_size=group, write_statistics=["label"]
        )
        first += size
    return Path(folder)


def write_tar(path, members, mode="w", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return Path(path)


def webdataset(ids, side=8, prefix=""):
    for number in ids:
        yield f"{prefix}{number:05d}.cls", str(number % 3).encode()
        yield f"{prefix}{number:05d}.png", encode(image(number, side))


def dataset(source, **settings):
    return open_dataset(DataSettings(source=str(source), **settings))


def read_all(data):
    """Images, labels, and the reasons for what was skipped, in source order."""
    batches = list(scan := Scan(data))
    labels = [label for _, batch in batches for label in batch]
    return np.concatenate([images for images, _ in batches]), labels, {b.name: b.reason for b in scan.broken.values()}


def labelled(data):
    """The class name of each image, by its number."""
    images, labels, _ = read_all(data)
    return {number: data.info.class_names[label] for number, label in zip(numbers(images), labels, strict=True)}


def run_order(data, batch_size, steps, processes=1, seed=0, **options):
    """The images' numbers in the order of their positions in the run, and the cursors at the end."""
    by_position, cursors = {}, {}
    for rank in range(processes):
        with Loader(data, seed, batch_size, rank=rank, processes=processes, **options) as loader:
            for batch in islice(loader, steps):
                assert len(batch.samples) == batch_size // processes
                by_position |= dict(zip(batch.positions.tolist(), numbers(batch.samples), strict=True))
            cursors |= batch.cursors
    assert len(by_position) == batch_size * steps
    return [by_position[position] for position in sorted(by_position)], cursors
