import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hfgen import HfgenError
from hfgen.data.loader import Loader
from hfgen.data.opening import open_dataset
from hfgen.data.report import inspect
from hfgen.data.scan import Scan
from hfgen.data.sources import canonical
from hfgen.data.storage import archives
from support.data import (
    NAMES,
    dataset,
    encode,
    image,
    labelled,
    put,
    run_order,
    table,
    webdataset,
    write_folder,
    write_parquet,
    write_tar,
)

BY_THREES = {number: NAMES[number % 3] for number in range(30)}

CARD = """---
configs:
- config_name: small
  default: true
  data_files:
  - {split: train, path: small/train-*}
  - {split: later, path: small/test-*}
- config_name: other
  data_files: other/*
---
"""


def write_arrow(folder, rows, batch):
    folder.mkdir(exist_ok=True)
    with pa.ipc.new_stream(folder / "train.arrow", rows.schema) as file:
        file.write_table(rows, max_chunksize=batch)


WRITERS = {
    "parquet": lambda folder: write_parquet(folder / "data", [13, 17]),
    "tar": lambda folder: write_tar(folder / "train-0.tar", webdataset(range(30))),
    "arrow": lambda folder: write_arrow(folder, table(range(30)), 8),
    "images": lambda folder: write_folder(folder, 30),
    "zip": lambda folder: shutil.make_archive(folder / "all", "zip", write_folder("loose", 30)),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_streams_from_the_hub(hub, tmp_path, kind):
    WRITERS[kind](tmp_path / "repo")
    hub.add_dataset(f"me/{kind}", tmp_path / "repo")
    data = dataset(f"me/{kind}", classes=NAMES if kind == "tar" else None)
    assert labelled(data) == BY_THREES
    assert set(run_order(data, 6, 20, processes=2, workers=1)[0]) == set(BY_THREES)


def test_an_images_name_never_decides_its_split(hub):
    names = ["train_0.png", "test_1.png", "val.png"]
    hub.add("datasets", "me/names", {name: encode(image(number)) for number, name in enumerate(names)})
    assert dataset("me/names").info.count == 3


@pytest.mark.parametrize("remote", [True, False])
def test_configurations_and_splits_come_from_the_card(hub, tmp_path, remote):
    write_parquet("repo/small", [30])
    write_parquet("repo/small", [2], first=30, split="test")
    write_parquet("repo/other", [3], first=40)
    put("repo/README.md", CARD)
    hub.add_dataset("me/card", tmp_path / "repo")
    source = "me/card" if remote else "repo"
    assert labelled(dataset(source)) == BY_THREES
    assert sorted(labelled(dataset(source, split="later"))) == [30, 31]
    assert sorted(labelled(dataset(source, name="other"))) == [40, 41, 42]
    assert sorted(labelled(dataset("hf://datasets/me/card@main/other/*.parquet"))) == [40, 41, 42]
    with pytest.raises(HfgenError, match=r"small.*other.*data\.name"):
        dataset(source, name="large")
    with pytest.raises(HfgenError, match="train, later"):
        dataset(source, split="validation")


@pytest.mark.parametrize(
    ("pasted", "meant"),
    [
        ("https://huggingface.co/datasets/me/cats", "me/cats"),
        ("hf.co/datasets/me/cats/viewer/default/train?row=3", "me/cats"),
        ("https://huggingface.co/datasets/me/cats/tree/v1/a%20b", "hf://datasets/me/cats@v1/a b"),
        (
            "https://huggingface.co/datasets/me/cats/resolve/main/a.zip?download=true",
            "hf://datasets/me/cats@main/a.zip",
        ),
        ("me/cats@refs/convert/parquet", "hf://datasets/me/cats@refs/convert/parquet"),
    ],
)
def test_an_address_is_understood_as_it_is_pasted(pasted, meant):
    assert canonical(pasted) == meant


def test_pasted_addresses_and_braces_are_read(hub):
    hub.add_dataset("me/pasted", write_parquet("repo/data", [13, 17, 5]).parent)
    assert dataset("https://huggingface.co/datasets/me/pasted").info.count == 35
    assert dataset("https://huggingface.co/datasets/me/pasted/tree/main/data").info.count == 35
    assert labelled(dataset("hf://datasets/me/pasted/data/train-{00000..00001}-of-00003.parquet")) == BY_THREES


def test_the_hubs_own_conversion_keeps_configurations_and_splits_apart(hub):
    files = {}
    for path, ids in {"small/train": range(30), "small/test": [40], "large/partial-train": [50, 51]}.items():
        pq.write_table(table(ids), "one.parquet")
        files[f"{path}/0000.parquet"] = Path("one.parquet").read_bytes()
    repo = hub.add("datasets", "me/converted", files)
    repo.branches["refs/convert/parquet"] = repo.branches["main"]
    repo.commit({})
    data = dataset("me/converted@refs/convert/parquet", name="small")
    assert labelled(data) == labelled(open_dataset(data.settings)) == BY_THREES
    assert sorted(labelled(dataset("hf://datasets/me/converted@~parquet", name="large"))) == [50, 51]
    assert sorted(labelled(dataset("hf://datasets/me/converted@refs/convert/parquet/small/test"))) == [40]
    with pytest.raises(HfgenError, match=r"data\.name: large, small"):
        dataset("me/converted@refs/convert/parquet")


@pytest.mark.parametrize("kind", ["tar", "gztar"])
def test_a_large_tar_of_a_folder_keeps_its_classes_and_splits(hub, monkeypatch, kind):
    monkeypatch.setattr("hfgen.data.formats.tars.SMALL_DOWNLOAD", 0)
    write_folder("loose", 40, lambda number: f"{'train' if number < 30 else 'test'}/{NAMES[number % 3]}")
    hub.add_dataset(f"me/large-{kind}", Path(shutil.make_archive("repo/all", kind, "loose")).parent)
    data = dataset(f"me/large-{kind}")
    hub.sent.clear()
    assert (labelled(data), hub.sent.total()) == (BY_THREES, 0)


def test_the_revision_is_pinned(hub):
    repo = hub.add_dataset("me/moving", write_parquet("repo", [30]))
    data, first = dataset("me/moving"), repo.branches["main"]
    repo.commit({})
    assert data.settings.revision == first
    assert labelled(data) == labelled(dataset("me/moving", revision=first)) == BY_THREES


@pytest.mark.parametrize(("option", "message"), [("gated", "gated. Accept its terms"), ("private", "if it is private")])
def test_gated_and_private_datasets_need_a_token(hub, monkeypatch, option, message):
    hub.add_dataset(f"me/{option}", write_parquet("repo", [30]), **{option: True})
    with monkeypatch.context() as anonymous:
        anonymous.delenv("HF_TOKEN")
        with pytest.raises(HfgenError, match=f"{message}.*hf auth login"):
            dataset(f"me/{option}")
    assert labelled(dataset(f"me/{option}")) == BY_THREES


def test_a_table_on_the_hub_cannot_read_local_files(hub):
    secret = put("secret.png", encode(image(1))).resolve()
    pq.write_table(pa.table({"image": [{"bytes": None, "path": str(secret)}]}), put("repo/train.parquet", ""))
    hub.add_dataset("me/paths", secret.parent / "repo")
    with pytest.raises(HfgenError, match="only a path"):
        dataset("me/paths")


@pytest.mark.parametrize("kind", ["parquet", "tar", "arrow"])
def test_each_process_downloads_about_its_share(hub, tmp_path, monkeypatch, kind):
    for module in ("dataset", "formats.tars"):
        monkeypatch.setattr(f"hfgen.data.{module}.SMALL_DOWNLOAD", 0)
    count, side = 3200, 96 if kind == "tar" else 48
    if kind == "parquet":
        write_parquet("repo", [400] * 8, side=side)
    elif kind == "tar":
        write_tar("repo/train.tar", webdataset(range(count), side))
    else:
        write_arrow(tmp_path / "repo", table(range(count), side=side), 20)
    total = sum(map(len, hub.add_dataset("me/large", tmp_path / "repo").files().values()))
    data = dataset("me/large", cache=False, download=False, shuffle_buffer=64, classes=NAMES)
    assert inspect(Scan(data), everything=False)["count"] == pytest.approx(count, rel=0.03)
    assert hub.sent.total() < 0.2 * total

    hub.sent.clear()
    with Loader(data, 0, 32, rank=1, processes=4) as loader:
        assert len(np.concatenate([batch.positions for batch in islice(loader, count // 32)])) == count // 4
    assert 0.2 * total < hub.sent.total() < 0.5 * total


@pytest.mark.parametrize("fault", [403, 429, 500, 503, "cut", "page"])
def test_passing_faults_are_retried_at_the_same_position(hub, waits, fault):
    hub.add_dataset("me/flaky", write_parquet("repo", [40, 20]))
    data = dataset("me/flaky", cache=False, download=False)
    expected = run_order(data, 6, 10)[0]
    faults = [fault, None, fault, fault]
    hub.fault = lambda method, path: faults.pop() if faults and path.startswith("/signed/") else None
    assert run_order(data, 6, 10)[0] == expected
    assert not faults


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(("fault", "message"), [(503, "kept failing"), (403, "refused access")])
def test_a_lasting_fault_is_neither_the_end_of_the_data_nor_a_broken_file(hub, tmp_path, kind, fault, message):
    WRITERS[kind](tmp_path / "repo")
    hub.add_dataset(f"me/down-{kind}", tmp_path / "repo")
    data = dataset(f"me/down-{kind}", retry_minutes=0.001, download=False)
    archives._opened.cache_clear()  # its buffer holds all of so small an archive
    hub.fault = lambda method, path: fault
    with pytest.raises(HfgenError, match=message):
        run_order(data, 6, 10)


def test_a_pinned_dataset_is_waited_for(hub, waits):
    commit = hub.add_dataset("me/pinned", write_parquet("repo", [30])).branches["main"]
    faults = [503] * 8
    hub.fault = lambda method, path: faults.pop() if faults else None
    assert dataset("me/pinned", revision=commit).info.count == 30
