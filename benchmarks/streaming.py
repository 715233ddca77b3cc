"""Measure streaming: python benchmarks/streaming.py [--folder DIR] [requests] [parts] [groups]

The Hub is the tests' loopback server. It writes about 7 GB of synthetic images into the folder once.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

ROOT = Path(__file__).parents[1]
TINY_RUN = "data.resolution=4 model.channels=8 model.num_blocks=0 log.preview_every=0 log.trackers=[]".split()


def images(size: tuple[int, int], kind: str, grain: float, count: int) -> list[bytes]:
    random, encoded = np.random.default_rng(0), []
    for _ in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (8, 8, 3), dtype=np.uint8))
        pixels = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC)) + random.normal(0, grain, (*size[::-1], 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), kind, quality=96)
        encoded.append(buffer.getvalue())
    return encoded


def photos() -> list[bytes]:
    """About ImageNet's usual size, and its mean of 115 KB."""
    return images((500, 375), "jpeg", 11, 20)


def write(folder: Path, cells: Callable[[], list[bytes]], files: int, rows: int, group: int, **options: Any) -> Path:
    """Sorted by class. Without options, the pages are as `datasets` writes them."""
    if not folder.exists():
        folder.mkdir(parents=True)
        names = {"label": {"_type": "ClassLabel", "names": [f"class {index}" for index in range(64)]}}
        marks = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}} | names}})}
        options = options or {"use_content_defined_chunking": True, "use_dictionary": False, "compression": "none"}
        source = cycle(cells())
        for index in range(files):
            numbers = range(index * rows, (index + 1) * rows)
            columns = {
                "image": [{"bytes": next(source) + b"%d" % number, "path": None} for number in numbers],
                "label": [64 * number // (files * rows) for number in numbers],
            }
            path = folder / f"train-{index:05d}-of-{files:05d}.parquet"
            pq.write_table(pa.table(columns, metadata=marks), path, group, write_statistics=["label"], **options)
    return folder


def requests(root: Path, hub: Any) -> None:
    from safetensors.numpy import load_file

    folder = write(root / "cifar", lambda: images((32, 32), "png", 6, 500), 1, 50_000, 100)
    size = sum(map(len, hub.add_dataset("me/cifar", folder).files().values()))
    launch: list[Any] = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        ROOT / "accelerate_config.yaml",
    ]
    launch += ["--num_processes", "4", "--main_process_port", "0", ROOT / "train_scripts/train_edm.py", *TINY_RUN]
    launch += ["--config", "quickstart", "train.epochs=5", "train.batch_size=512", "train.threads=1"]
    states = []
    with tempfile.TemporaryDirectory() as runs:
        for name, source in (("hub", "me/cifar"), ("disk", folder)):
            subprocess.run([*launch, f"run.dir={runs}/{name}", f"data.source={source}"], check=True)
            states.append(load_file(max(Path(runs, name).glob("checkpoints/step-*/model.safetensors"))))
    total = hub.requests.total()
    print("five epochs of 50,000 images in 500 row groups, on four processes")
    print(f"  {total} requests, {total / 500:.2f} a row group: {dict(hub.requests)}")
    print(f"  {hub.sent.total():,} bytes for {size:,} stored")
    print(f"  the weights of a run from disk: {all(np.array_equal(states[0][k], states[1][k]) for k in states[1])}")


def cpu_seconds(work: Callable[[], Any]) -> float:
    """Of this thread, and so not the server's."""
    start = time.thread_time()
    work()
    return time.thread_time() - start


def parts(root: Path, hub: Any) -> None:
    from hfgen.config.settings import DataSettings
    from hfgen.data.opening import open_dataset
    from hfgen.data.pixels import Decoder
    from hfgen.data.records import Record

    print("milliseconds of CPU for one image")
    large, small = photos(), images((32, 32), "png", 6, 200)
    for cells, side in ((small, 32), (large, 64), (large, 256), (large, 512)):
        decoder, records = Decoder(3, side, side), [Record("", cell) for cell in islice(cycle(cells), 200)]
        seconds = min(cpu_seconds(lambda: list(map(decoder, records))) for _ in range(3))  # noqa: B023
        print(f"  decoding {np.mean([len(cell) for cell in cells]):,.0f} bytes to {side} px: {5 * seconds:.2f}")
    for group in (100, 870):
        hub.add_dataset(f"me/photos-{group}", write(root / f"photos-{group}", photos, 1, 4 * 870, group))
        blocks = open_dataset(DataSettings(source=f"me/photos-{group}")).source.blocks[1::2]  # opening read others
        for origin in ("the server", "the disk cache"):
            seconds = sum(cpu_seconds(lambda: list(block.read())) for block in blocks)  # noqa: B023
            print(f"  row groups of {group} from {origin}: {1000 * seconds / sum(b.rows for b in blocks):.2f}")


def peak_kib() -> int:
    """Linux's own figure, since `getrusage` would count the parent's memory."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def first_batches(source: str) -> None:
    from hfgen.config.settings import DataSettings
    from hfgen.data.loader import Loader
    from hfgen.data.opening import open_dataset

    imported = peak_kib()
    with Loader(open_dataset(DataSettings(source=source, resolution=(32, 32), cache=False)), 0, 256) as loader:
        classes = min(len(set(batch.labels.tolist())) for batch in islice(loader, 3))
    peak = peak_kib()
    print(
        f"{classes} of 64 classes; a peak of {peak / 1024:,.0f} MiB, {(peak - imported) / 1024:,.0f} above the imports"
    )


def groups(root: Path, hub: Any) -> None:
    print("the first batches of 256, from data that is sorted by class")
    cases = {
        "64 row groups of 100 MB": write(root / "sorted", photos, 16, 4 * 870, 870),
        "one of 490 MB": write(root / "one", photos, 1, 4260, 4260),
        "the same, with PyArrow's defaults": write(root / "one-plain", photos, 1, 4260, 4260, compression="snappy"),
    }
    for name, folder in cases.items():
        print(f"  {name}: ", end="", flush=True)
        subprocess.run([sys.executable, __file__, "--one", folder], check=True)


def main() -> None:
    known = {"requests": requests, "parts": parts, "groups": groups}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(known))
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "hfgen-benchmark"))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        first_batches(options.one)
        return
    sys.path.insert(0, str(ROOT / "tests"))
    from support.hub_server import READ_TOKEN, Hub  # type: ignore[import-not-found]

    hub = Hub()
    with tempfile.TemporaryDirectory() as home:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            del os.environ[name]
        os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=home, HF_TOKEN=READ_TOKEN, HF_HUB_DISABLE_TELEMETRY="1")
        for part in options.parts:
            hub.reset()
            known[part](options.folder, hub)


if __name__ == "__main__":
    main()
