from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hfgen import HfgenError
from hfgen.config.settings import DataSettings
from hfgen.data import selection
from hfgen.data.dataset import Dataset
from hfgen.data.pixels import Decoder
from hfgen.data.records import Broken, Record, Source
from hfgen.data.selection import Part
from support.data import dataset, image, numbers, put, read_all, run_order, write_folder, write_parquet


@dataclass
class Shard:
    """A block in memory. It may misjudge its length, as a tar block does."""

    ids: range
    rows: int
    broken: set = field(default_factory=set)
    reads: int = 0
    name = "shard"
    size = 1000

    def read(self):
        self.reads += 1
        return [Record(str(n), Broken(str(n), "bad") if n in self.broken else image(n, 2)[..., None]) for n in self.ids]


def stream(sizes, estimate=None, broken=(), **settings):
    ends = np.cumsum(sizes).tolist()
    shards = [Shard(range(end - n, end), estimate or n, set(broken)) for n, end in zip(sizes, ends, strict=True)]
    parts = [Part(index, shard.rows, 0, shard.rows) for index, shard in enumerate(shards)]
    settings = DataSettings(**{"shuffle_buffer": 64, "cache": False} | settings)
    return Dataset(settings, Source(shards, streamed=True), parts, Decoder(1, 2, 2), None)


SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=12)
BATCHES = st.sampled_from([4, 12, 20, 32])


@given(SIZES, BATCHES, st.integers(0, 99))
def test_every_epoch_holds_every_sample_once(sizes, batch, seed):
    total = sum(sizes)
    order, _ = run_order(stream(sizes), batch, 3 * total // batch + 1, seed=seed)
    for epoch in range(3):
        assert sorted(order[epoch * total : (epoch + 1) * total]) == [*range(total)]


@settings(max_examples=20)
@given(
    sizes=SIZES,
    batch=BATCHES,
    estimate=st.sampled_from([None, 7]),
    broken=st.sets(st.integers(1, 100), max_size=5),
    launches=st.lists(st.tuples(st.integers(1, 9), st.sampled_from([1, 2, 4]), st.booleans()), min_size=1, max_size=3),
)
def test_resuming_on_any_number_of_processes_continues_the_same_order(sizes, batch, estimate, broken, launches):
    order, cursors = [], {}
    for steps, processes, cache in launches:
        data = stream(sizes, estimate, broken, cache=cache)
        more, cursors = run_order(data, batch, steps, processes, step=len(order) // batch, cursors=cursors)
        order += more
    assert order == run_order(stream(sizes, estimate, broken), batch, len(order) // batch)[0]
    assert not broken & set(order)


def test_blocks_of_unknown_length_are_still_seen_evenly():
    counts = Counter(run_order(stream([5, 60, 20, 35] * 4, estimate=30), 16, 1500)[0])
    assert len(counts) == 480
    assert min(counts.values()) >= 40 and max(counts.values()) <= 60


def test_the_order_changes_with_the_seed_and_the_epoch():
    for data in (stream([25] * 4), dataset(write_folder("data", 100))):
        order = run_order(data, 20, 10)[0]
        assert sorted(order[:100]) == sorted(order[100:]) == [*range(100)]
        assert order[:100] != order[100:] and order != run_order(data, 20, 10, seed=1)[0]


@pytest.mark.parametrize("sizes", [[400] * 10, [20] * 200, [4000]])
def test_shards_sorted_by_class_give_mixed_batches(sizes):
    classes = np.array(run_order(stream(sizes), 64, 60)[0]).reshape(60, 64) // 400
    assert min(len(set(batch)) for batch in classes.tolist()) >= 9
    assert max(np.bincount(batch).max() for batch in classes) <= 16


def test_resuming_deep_in_a_stream_reads_only_the_current_blocks():
    _, cursors = run_order(stream([50] * 400), 16, 1000)
    run_order(data := stream([50] * 400), 16, 1, step=1000, cursors=cursors)
    assert sum(shard.reads for shard in data.source.blocks) <= 3 * 16


@pytest.mark.parametrize("cache", [True, False])
def test_the_cache_decodes_and_reads_once(cache, monkeypatch):
    decoded, decode = [], Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda self, record: decoded.append(record.name) or decode(self, record))
    run_order(data := stream([5] * 128, cache=cache), 16, 200)
    assert (len(decoded) == 640) == cache
    assert (sum(shard.reads for shard in data.source.blocks) <= 128 + 3 * 16) == cache


def test_each_process_decodes_only_its_share(monkeypatch):
    data = dataset(write_folder("data", 400), cache=False)
    decoded, decode = [], Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda self, record: decoded.append(record.name) or decode(self, record))
    run_order(data, 8, 40, processes=4)
    assert 320 <= len(decoded) <= 320 + 8 * 6  # each reads up to six batches ahead


@pytest.mark.parametrize("kind", ["folder", "parquet"])
def test_workers_and_broken_files_leave_the_other_samples_in_place(kind):
    write = {"folder": lambda name: write_folder(name, 60), "parquet": lambda name: write_parquet(name, [45, 15])}[kind]
    clean = run_order(dataset(write("clean")), 12, 10)[0]
    if kind == "folder":
        put(write("dirty") / "bee" / "00007.png", b"\x89PNG cut short")
    else:
        write_parquet("dirty", [45, 15], broken={7})
    dirty = run_order(dataset("dirty"), 12, 10)[0]
    assert [ours for ours, theirs in zip(clean, dirty, strict=True) if ours != theirs] == [7, 7]
    assert run_order(dataset("dirty"), 12, 10, processes=2, workers=2)[0] == dirty


def test_wholly_broken_data_is_an_error_and_not_a_hang():
    with pytest.raises(HfgenError, match="Nearly all of the data is broken"):
        run_order(stream([10], broken=range(10)), 4, 1)


@given(SIZES, st.integers(1, 600))
def test_taking_rows_splits_the_source_exactly(sizes, count):
    sizes = sizes * 20
    taken, rest = selection.take([Part(index, size, 0, size) for index, size in enumerate(sizes)], count)
    rows = [[(part.block, row) for part in parts for row in part.rows(part.nominal)] for parts in (taken, rest)]
    assert len(rows[0]) == min(count, sum(sizes))
    assert sorted(rows[0] + rows[1]) == [(block, row) for block, size in enumerate(sizes) for row in range(size)]


@pytest.mark.parametrize("write", [lambda: write_folder("data", 90), lambda: write_parquet("data", [30, 60])])
def test_subset_validation_and_mirror(write):
    data = dataset(write(), subset=20, validation=0.2)
    kept, held_out = (set(numbers(read_all(part)[0])) for part in (data, data.validation))
    assert (len(kept), len(held_out), kept & held_out) == (20, 18, set())
    assert set(run_order(data, 10, 6, seed=5)[0]) == kept and max(kept) - min(kept) > 45

    mirrored = dataset("data", subset=20, validation=0.2, mirror=True)
    images = read_all(mirrored)[0]
    assert np.array_equal(images[20:], images[:20, :, ::-1])
    assert sorted(run_order(mirrored, 10, 4)[0]) == sorted(numbers(images))
    assert mirrored.validation.info.count == 18
