"""Row groups of the size that `datasets` writes: mixed as well as small ones, and held on disk."""

import errno
import io
import json
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hfgen.data.order import Plan
from hfgen.data.records import read_block
from hfgen.data.selection import Part
from hfgen.data.storage.scratch import LARGE_BYTES, Scratch
from support import runs
from support.data import dataset, encode, image, run_order, table, webdataset, write_parquet, write_tar


@pytest.fixture
def small_limits(monkeypatch):
    """Every block counts as large, and `narrow` has room for two of `write_parquet`'s."""
    for module in ("order", "records", "storage.scratch", "formats.tables"):
        monkeypatch.setattr(f"hfgen.data.{module}.LARGE_BYTES", 100)
    monkeypatch.setattr("hfgen.data.formats.tables._SLICE_BYTES", 500)
    monkeypatch.setattr("hfgen.data.order._LANES_BYTES", {"narrow": 4500, "wide": 2**20})


def plan(groups, rows, size, mixing):
    parts = [Part(index, rows, 0, rows) for index in range(groups)]
    return Plan.for_stream(parts, 0, 256, [size] * groups, 16_384, mixing)


def classes_in_the_first_batch(plan, class_rows):
    random, found = np.random.default_rng(0), set()
    for lane in range(plan.lanes):
        rows = [piece.part.block * len(piece.part) + piece.rows(len(piece.part)) for piece in plan.windows(lane, 0)[0]]
        found |= set(random.choice(np.concatenate(rows), 256 // plan.lanes, replace=False) // class_rows)
    return len(found)


def test_imagenet_sorted_by_class_is_mixed_whatever_its_row_groups():
    assert classes_in_the_first_batch(plan(1473, 870, 10**8, "wide"), 1281) >= 64
    assert classes_in_the_first_batch(plan(12_810, 100, 115 * 10**5, "wide"), 1281) >= 64
    assert classes_in_the_first_batch(plan(1473, 870, 10**8, "narrow"), 1281) <= 16


@pytest.mark.parametrize(
    ("groups", "megabytes", "narrow", "wide"),
    [(2, 100, 16, 16), (40, 100, 8, 32), (1473, 100, 8, 64), (300, 490, 2, 16), (500, 1, 16, 16), (2000, 12, 64, 64)],
)
def test_the_number_of_lanes(groups, megabytes, narrow, wide):
    """`narrow` is the order of 0.1.0, which its runs resume in."""
    assert [plan(groups, 100, megabytes * 10**6, mixing).lanes for mixing in ("narrow", "wide")] == [narrow, wide]


def test_a_run_that_recorded_no_mixing_resumes_in_its_narrow_order(small_limits):
    source = str(write_parquet("data", [200]))
    runs.train(run__dir="unbroken", data__source=source, data__mixing="narrow")
    runs.train(data__source=source, data__mixing="narrow", train__steps=2)
    record = json.loads(Path("run/run.json").read_text())
    del record["settings"]["data.mixing"], record["requested"]["data.mixing"], record["settings"]["data.download"]
    Path("run/run.json").write_text(json.dumps(record))
    runs.train(data__source=source)
    runs.assert_identical("run", "unbroken")
    assert run_order(dataset(source), 8, 2)[0] != run_order(dataset(source, mixing="narrow"), 8, 2)[0]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "tar"])
def test_a_block_on_disk_has_the_records_of_one_in_memory(kind, request):
    if kind == "parquet":
        write_parquet("data", [45], group=20, broken={7})
    elif kind == "tar":
        write_tar("data/train.tar.gz", webdataset(range(45)), "w:gz")
    else:
        Path("data").mkdir()
        with pa.ipc.new_stream("data/train.arrow", table([0]).schema) as file:
            file.write_table(table(range(45)), max_chunksize=20)
    blocks = dataset("data").source.blocks
    expected = [list(read_block(block)) for block in blocks]
    request.getfixturevalue("small_limits")
    assert [list(read_block(block)) for block in blocks] == expected and sum(map(len, expected)) == 45


def test_a_large_row_group_is_one_request_and_is_not_held_in_memory(hub):
    cells = [encode(image(number, 256), "bmp") for number in range(300)]
    rows = pa.table({"image": cells, "label": [0, 1] * 150})
    Path("repo").mkdir()
    pq.write_table(rows, "repo/train.parquet", use_dictionary=False, write_batch_size=8)
    hub.add_dataset("me/large", Path("repo"))
    (block,) = dataset("me/large", download=False).source.blocks
    hub.requests.clear()
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    records = read_block(block)
    held = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    tracemalloc.stop()
    assert block.size > LARGE_BYTES and held < block.size / 10
    assert [record.content for record in records] == cells and hub.requests == {"storage": 1}


@pytest.mark.parametrize("room", [0, 5, 12, 99])
def test_what_the_disk_has_no_room_for_stays_in_memory(monkeypatch, room):
    class Filling(io.FileIO):
        def write(self, content):
            if self.tell() >= room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content[: room - self.tell()])

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda buffering: Filling("scratch", "w+"))
    content, kept = bytes(range(30)), Scratch(LARGE_BYTES + 1)
    for start in range(0, 30, 6):
        kept.append(content[start : start + 6])
    assert all(kept.read(start, stop) == content[start:stop] for stop in range(31) for start in range(stop + 1))
    assert Path("scratch").stat().st_size == min(room, 30)
