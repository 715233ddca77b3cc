"""What streaming costs in requests and bytes, and the disk cache."""

import errno
import shutil
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hfgen import HfgenError
from hfgen.data import report
from hfgen.data.records import read_block
from hfgen.data.storage import cache
from hfgen.data.storage.cache import PAGE_BYTES, DiskCache
from hfgen.data.storage.remote import Repository
from hfgen.runtime.threads import thread_map
from support import forks, runs
from support.data import NAMES, dataset, labelled, run_order, webdataset, write_folder, write_parquet, write_tar

CONTENT = np.random.default_rng(0).bytes(20 * PAGE_BYTES + 100)


def remote_file(hub, download="auto"):
    if ("datasets", "me/raw") not in hub.repos:
        hub.add("datasets", "me/raw", {"data.bin": CONTENT})
    return Repository.pin("me/raw", None, 1, download).files()[0]


@pytest.fixture
def shards(hub):
    """Two files of 16 row groups, each larger than a page. Returns their bytes in all."""
    repo = hub.add_dataset("me/shards", write_parquet("repo", [128, 128], group=8, side=96))
    return sum(map(len, repo.files().values()))


@pytest.fixture
def disk(monkeypatch):
    """Makes the cache's disk as small as is asked, beyond the bytes that are always left."""

    def limit(size):
        def usage(folder):
            used = sum(512 * path.stat().st_blocks for path in Path(folder).iterdir())
            return namedtuple("Usage", "free")(size - used)

        monkeypatch.setattr(cache, "shutil", namedtuple("Module", "disk_usage")(usage))
        monkeypatch.setattr(cache, "SPARE_BYTES", 0)
        cache._space.cache_clear()
        cache._warn_of_disk.cache_clear()

    yield limit
    cache._space.cache_clear()


@pytest.mark.parametrize("download", ["auto", False])
@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_a_block_is_one_request_and_a_signed_url_is_reused(hub, monkeypatch, kind, download):
    monkeypatch.setattr("hfgen.data.formats.tars.SMALL_DOWNLOAD", 0)
    if kind == "parquet":
        write_parquet("repo", [256], group=8, side=96)
    else:
        write_tar("repo/train.tar", webdataset(range(512), 48))
    hub.add_dataset("me/blocks", Path("repo"))
    blocks = dataset("me/blocks", download=download, classes=NAMES).source.blocks
    shutil.rmtree(DiskCache.of("me/blocks", True).folder, ignore_errors=True)
    hub.requests.clear()
    assert sum(len(read_block(block)) for block in blocks) == (256 if kind == "parquet" else 512)
    assert hub.requests.total() == hub.requests["storage"]
    assert len(blocks) - 1 <= hub.requests.total() <= len(blocks)  # a short last one comes with its neighbour's page


def test_an_expired_url_is_resolved_again_without_a_wait(hub, waits):
    file = remote_file(hub, download=False)
    file.read_range(0, 10)
    waits.append(3601)
    hub.requests.clear()
    assert (file.read_range(10, 10), file.read_range(20, 10)) == (CONTENT[10:20], CONTENT[20:30])
    assert hub.requests == {"storage": 3, "resolvers": 1} and waits == [3601]


def test_a_cut_download_goes_on_where_it_stopped(hub):
    file, cuts = remote_file(hub), ["cut"] * 3
    hub.fault = lambda method, path: cuts.pop() if cuts and path.startswith("/signed/") else None
    assert file.read() == CONTENT and not cuts
    assert hub.sent.total() == len(CONTENT)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, len(CONTENT) + 5), st.integers(0, 3 * PAGE_BYTES)), max_size=6))
def test_any_ranges_give_the_files_bytes_and_none_is_sent_twice(hub, ranges):
    file = remote_file(hub)
    shutil.rmtree(file.repository.disk.folder)
    hub.sent.clear()
    for start, length in [*ranges, (0, len(CONTENT))]:
        assert file.read_range(start, length) == CONTENT[start : start + length]
    assert hub.sent.total() == len(CONTENT)


def test_readers_of_one_range_share_its_download(hub):
    assert set(thread_map(lambda file: file.read(), [remote_file(hub)] * 8)) == {CONTENT}
    assert hub.sent.total() == len(CONTENT)


def test_training_starts_before_the_data_is_there_and_later_epochs_download_nothing(hub, shards):
    data = dataset("me/shards", cache=False, shuffle_buffer=64)
    assert hub.sent.total() < 0.3 * shards
    order = run_order(data, 8, 96, processes=2)[0]
    assert shards <= hub.sent.total() < shards + 8 * PAGE_BYTES  # neighbours that are read at once may share a page
    assert order == run_order(dataset("repo", shuffle_buffer=64), 8, 96)[0]


def test_without_downloads_nothing_is_kept(hub, shards):
    labelled(data := dataset("me/shards", download=False))
    assert not DiskCache.of("me/shards", True).folder.exists()
    assert "download: not kept on disk" in report.summary(data)


def test_a_new_commit_downloads_only_the_files_that_changed(hub):
    repo = hub.add("datasets", "me/edited", {"a.bin": b"same", "b.bin": b"old"})
    for content in (b"old", b"new"):
        repo.commit(repo.files() | {"b.bin": content})
        assert [file.read() for file in Repository.pin("me/edited", None, 1, "auto").files()] == [b"same", content]
    assert hub.sent == {"a.bin": 4, "b.bin": 6}


@pytest.mark.parametrize(("download", "share"), [("auto", 0.5), (True, 0.9)])
def test_the_cache_keeps_to_its_share_of_the_disk(hub, disk, caplog, download, share):
    disk(size := 16 * 2**16)
    file = remote_file(hub, download)
    assert file.read() == file.read() == CONTENT
    kept = 2 * len(CONTENT) - hub.sent.total()
    assert share * size - 2 * PAGE_BYTES < kept <= share * size
    assert caplog.text.count("downloaded again in every epoch") == 1
    assert "downloaded again in every epoch" in file.repository.disk.describe(len(CONTENT))


@pytest.mark.parametrize("fault", ["full", "a file in the folder's place"])
def test_a_disk_that_cannot_be_written_costs_only_downloads(hub, shards, monkeypatch, fault):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "full":
        monkeypatch.setattr(cache, "_write", full)
    else:
        Path("assets").touch()
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(Path("assets").resolve()))
    data = dataset("me/shards")
    assert run_order(data, 8, 32)[0] == run_order(dataset("repo"), 8, 32)[0]
    assert report.summary(data)


def test_a_damaged_page_costs_only_its_download(hub):
    file = remote_file(hub)
    file.read()
    path = max(file.repository.disk.folder.iterdir(), key=lambda path: path.stat().st_size)
    stored = bytearray(path.read_bytes())
    stored[3 * 2**16 + 500] ^= 1
    stored[7 * 2**16 : 8 * 2**16] = stored[: 2**16]  # a whole page, in the wrong place
    path.write_bytes(stored[:-1])
    hub.sent.clear()
    assert file.read() == file.read() == CONTENT
    assert hub.sent.total() == 2 * PAGE_BYTES + 100


def test_damaged_notes_are_asked_for_again(hub, shards):
    expected = labelled(dataset("me/shards"))
    for path in filter(Path.is_file, DiskCache.of("me/shards", True).folder.iterdir()):
        path.write_bytes(path.read_bytes()[:20])
    assert labelled(dataset("me/shards")) == expected


@pytest.mark.parametrize(("kind", "outage"), [("parquet", "HF_HUB_OFFLINE"), ("images", 503), ("zip", 429)])
def test_a_cached_dataset_is_read_offline(hub, waits, monkeypatch, caplog, kind, outage):
    if kind == "zip":
        shutil.make_archive("repo/all", "zip", write_folder("loose", 30))
    else:
        write_parquet("repo", [30]) if kind == "parquet" else write_folder("repo", 30)
    hub.add_dataset("me/kept", Path("repo"))
    expected = labelled(dataset("me/kept"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "HF_HUB_OFFLINE")
    hub.fault = lambda method, path: 503 if outage == 503 else None
    hub.limits["api"] = 0 if outage == 429 else 1000
    assert labelled(dataset("me/kept")) == expected
    assert "out of reach" in caplog.text and sum(waits) <= 2


def test_what_is_not_cached_is_an_error_offline_and_not_a_broken_block(hub, shards, monkeypatch):
    dataset("me/shards")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HfgenError, match=r"train-0000.*Unset HF_HUB_OFFLINE"):
        labelled(dataset("me/shards"))


def test_processes_share_one_download_and_the_run_resumes_offline(hub, monkeypatch):
    """For five epochs, with the weights of a run from disk."""
    hub.add_dataset("me/shared", write_parquet("repo", [512], group=8, side=96))
    common = {"train__batch_size": 128, "train__steps": 20, "data__cache": False, "data__shuffle_buffer": 64}
    for name, source in (("run", "me/shared"), ("disk", "repo")):
        forks.run(2, runs.SCRIPT, *runs.arguments(run__dir=name, data__source=source, **common))
    runs.assert_identical("run", "disk")
    assert hub.requests.total() <= 64 + 20 and hub.requests["resolvers"] <= 12
    assert hub.sent.total() < 1.1 * next(Path("repo").iterdir()).stat().st_size

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name, source in (("run", "me/shared"), ("disk", "repo")):
        runs.train(run__dir=name, data__source=source, **common | {"train__steps": 22, "data__download": True})
    runs.assert_identical("run", "disk")
    assert runs.checkpoint_steps()[-1] == 22
