"""Measure the data layer: python benchmarks/loading.py [--folder DIR] [speed] [memory] [start]

It writes about 2 GB of synthetic JPEG images into the folder once, and takes a few minutes. Every figure comes from a
process of its own.
"""

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageOps

BATCH = 64
CASES = {"32 px": (32, 32, 40_000), "256 px to 64": (256, 64, 10_000)}  # stored side, training side, images
TINY_RUN = "model.channels=8 model.num_blocks=0 log.preview_every=0 log.every=1 log.trackers=[]".split()


def jpegs(side: int) -> list[bytes]:
    """Smooth colour fields with a little grain, which compress about as photographs do."""
    random, encoded = np.random.default_rng(0), []
    for _ in range(500):
        coarse = Image.fromarray(random.integers(0, 256, (8, 8, 3), dtype=np.uint8))
        pixels = np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC)) + random.normal(
            0, 6, (side, side, 3)
        )
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), "jpeg", quality=90)
        encoded.append(buffer.getvalue())
    return encoded


def parquet(root: Path, side: int, count: int) -> Path:
    folder = root / f"parquet-{side}-{count}"
    if not folder.exists():
        import datasets

        schema = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(10)}).arrow_schema
        folder.mkdir(parents=True)
        images = cycle(jpegs(side))
        for shard in range(count // 2500):
            rows = [{"image": {"bytes": next(images), "path": None}, "label": shard % 10} for _ in range(2500)]
            path = folder / f"train-{shard:05d}.parquet"
            pq.write_table(pa.Table.from_pylist(rows, schema), path, row_group_size=100, write_statistics=["label"])
    return folder


def image_folder(root: Path, count: int) -> Path:
    folder = root / f"folder-{count}"
    if not folder.exists():
        for index, content in enumerate(islice(cycle(jpegs(32)), count)):
            (home := folder / f"class{index % 10}").mkdir(parents=True, exist_ok=True)
            (home / f"{index}.jpg").write_bytes(content)
    return folder


def rate(batches: Iterable[Any], warm_up: int, count: int) -> float:
    iterator = iter(batches)
    list(map(bool, islice(iterator, warm_up // BATCH)))
    start = time.perf_counter()
    return BATCH * sum(1 for _ in islice(iterator, count // BATCH)) / (time.perf_counter() - start)


def read_with_hfgen(source: str, side: int, workers: int, cache: bool, warm_up: int, count: int) -> dict[str, Any]:
    from hfgen.config.settings import DataSettings
    from hfgen.data.loader import Loader
    from hfgen.data.opening import open_dataset

    dataset = open_dataset(DataSettings(source=source, resolution=(side, side), cache=cache))
    with Loader(dataset, 0, BATCH, workers=workers) as loader:
        speed = rate(loader, warm_up, count)
    return {"rate": speed, "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def _fit(side: int, row: dict[str, Any]) -> dict[str, Any]:
    image = ImageOps.fit(row["image"].convert("RGB"), (side, side), Image.Resampling.LANCZOS)
    return {"pixels": np.array(image), "label": row["label"]}


def read_with_datasets(source: str, side: int, workers: int, warm_up: int, count: int) -> dict[str, Any]:
    """The usual recipe: a shuffled stream, a map that resizes, and a DataLoader."""
    import datasets
    from torch.utils.data import DataLoader

    stream = datasets.load_dataset(source, split="train", streaming=True).shuffle(seed=0, buffer_size=1000)
    loader = DataLoader(stream.map(partial(_fit, side), remove_columns="image"), BATCH, num_workers=workers)
    return {"rate": rate(loader, warm_up, count)}


def measure(reader: str, **options: Any) -> dict[str, Any]:
    command = [sys.executable, __file__, "--one", json.dumps({"reader": reader, **options}, default=str)]
    return json.loads(subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()[-1])


def speed(root: Path) -> None:
    print("images per second, decoded and resized from parquet")
    for name, (stored, side, total) in CASES.items():
        common = {"source": parquet(root, stored, total), "side": side, "count": total * 3 // 4}
        for workers in (0, os.cpu_count()):
            theirs = measure("datasets", workers=workers, warm_up=640, **common)["rate"]
            ours = measure("hfgen", workers=workers, cache=False, warm_up=640, **common)["rate"]
            print(f"  {name}, {workers} workers: datasets {theirs:,.0f}, hfgen {ours:,.0f} ({ours / theirs:.2f}×)")
        cached = measure("hfgen", workers=0, cache=True, warm_up=total, **common | {"count": 4 * total})["rate"]
        print(f"  {name}, from the cache: hfgen {cached:,.0f}")


def memory(root: Path) -> None:
    print("peak memory while streaming 64 px images once, without the cache")
    for count in (20_000, 200_000):
        options = {"source": parquet(root, 64, count), "side": 64, "workers": 0, "cache": False}
        print(f"  {count:,} images: {measure('hfgen', warm_up=0, count=count, **options)['peak_mib']:.0f} MiB")


def seconds_to_first_step(run: Path, *settings: str) -> float:
    command = [sys.executable, "-m", "hfgen", "train", "edm", f"run.dir={run}", *TINY_RUN, *settings]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        next(line for line in process.stdout if "s/step" in line)
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def start(root: Path) -> None:
    print("seconds from the command to the end of its first step")
    stream = [f"data.source={parquet(root, 64, 200_000)}", "data.resolution=4", "train.batch_size=512"]
    cases = [
        ("the built-in data, which is all imports", "a", ["data.source=builtin:fashion", "train.steps=1"]),
        ("a folder of 200,000 files", "b", [f"data.source={image_folder(root, 200_000)}", "train.steps=1"]),
        ("a stream of 200,000 images", "c", [*stream, "train.steps=350"]),
        ("that stream, resumed after 179,200", "c", [*stream, "train.steps=351"]),
    ]
    with tempfile.TemporaryDirectory() as runs:
        for name, run, settings in cases:
            print(f"  {name}: {seconds_to_first_step(Path(runs, run), *settings):.1f}")


def main() -> None:
    parts = {"speed": speed, "memory": memory, "start": start}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "hfgen-benchmark"))
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        is_ours = options.one.pop("reader") == "hfgen"
        print(json.dumps(read_with_hfgen(**options.one) if is_ours else read_with_datasets(**options.one)))
    else:
        for part in options.parts:
            parts[part](options.folder)


if __name__ == "__main__":
    main()
