import numpy as np
import pytest

from hfgen import HfgenError
from support.data import (
    NAMES,
    dataset,
    encode,
    image,
    labelled,
    put,
    read_all,
    write_folder,
    write_parquet,
    write_tar,
)

BY_THREES = {number: NAMES[number % 3] for number in range(12)}


def folders(ids):
    return write_folder("data", 12, lambda number: str(ids[number % 3]))


def label_table(ids):
    rows = "".join(f"{number:05d}.png,{ids[number % 3]}\n" for number in range(12))
    return put(write_folder("data", 12, lambda _: "") / "metadata.csv", f"file_name,label\n{rows}").parent


def array(ids):
    np.savez("data.npz", images=np.stack([image(number) for number in range(12)]), labels=ids * 4)
    return "data.npz"


def parquet(ids):
    return write_parquet("data", [12], group=2, label=lambda number: ids[number % 3], names=None)


def tar(ids):
    samples = ({"cls": str(ids[number % 3]).encode(), "png": encode(image(number))} for number in range(12))
    return write_tar("data.tar", [(f"{n}.{kind}", x) for n, sample in enumerate(samples) for kind, x in sample.items()])


@pytest.mark.parametrize("write", [folders, label_table, array, parquet, tar])
@pytest.mark.parametrize("ids", [[0, 1, 2], [1, 2, 3], [2, 10, 30]])
def test_as_many_names_as_numbered_labels_go_to_them_in_order(write, ids):
    data = dataset(write(ids), classes=NAMES)
    assert (labelled(data), data.source.notes) == (BY_THREES, [])


@pytest.mark.parametrize("write", [folders, label_table, array, parquet, tar])
@pytest.mark.parametrize("ids", [[1, 2, 3], [0, 5, 9], [2019, 2020, 2021], [-2, -1, 3]])
def test_each_number_that_occurs_is_a_class(write, ids):
    data = dataset(write(ids))
    assert data.info.class_names == tuple(map(str, ids))
    assert labelled(data) == {number: str(ids[number % 3]) for number in range(12)}


@pytest.mark.parametrize("write", [label_table, array, parquet, tar])
def test_minus_one_is_a_class_beside_one_alone_or_when_it_is_named(write):
    assert labelled(dataset(write([-1, 1, 1]))) == {number: "1" if number % 3 else "-1" for number in range(12)}
    assert labelled(dataset(write([-1, 0, 1]))) == {number: str(number % 3 - 1) for number in range(12) if number % 3}
    assert len(labelled(dataset(write([-1, 0, 1]), classes=["-1", "0", "1"]))) == 12


def test_a_validation_split_that_lacks_the_first_class_keeps_the_others():
    write_parquet("data", [12], label=lambda number: 1 + number % 3, names=None)
    write_parquet("data", [2], label=lambda number: 2 + number, names=None, split="val")
    assert labelled(dataset("data", validation="val").validation) == {0: "2", 1: "3"}


@pytest.mark.parametrize("spell", [str, "{:02d}".format])
def test_25_names_for_the_folders_1_to_25(spell):
    names = [f"kind {letter}" for letter in "zyxwvutsrqponmlkjihgfedcb"]
    write_folder("data", 50, lambda number: spell(1 + number % 25))
    assert labelled(dataset("data", classes=names)) == {number: names[number % 25] for number in range(50)}
    assert labelled(dataset("data", classes=25)) == {number: str(1 + number % 25) for number in range(50)}


@pytest.mark.parametrize("write", [folders, array])
def test_names_that_are_the_numbers_match_by_name(write):
    data = dataset(write([1, 2, 3]), classes=["3", "1", "2"])
    assert labelled(data) == {number: str(1 + number % 3) for number in range(12)}


@pytest.mark.parametrize(("ids", "unused"), [([0, 1, 3], "c"), ([1, 2, 4], "c")])
def test_a_class_without_samples_shifts_no_other(ids, unused):
    data = dataset(folders(ids), classes=list("abcd"))
    assert labelled(data) == {number: "abd"[number % 3] for number in range(12)}
    assert data.source.notes == [f"No sample has the class {unused}, so the model will not learn it."]


@pytest.mark.parametrize(("write", "names"), [(folders, "abcd"), (folders, "ab"), (array, "ab"), (parquet, "ab")])
def test_names_that_do_not_fit_the_numbers_are_refused(write, names):
    with pytest.raises(HfgenError, match="Give one name for each label"):
        dataset(write([1, 2, 3]), classes=list(names))


def test_a_validation_split_that_lacks_a_class_keeps_the_training_numbers():
    write_folder("data/train", 12, lambda number: str(1 + number % 3))
    write_folder("data/val", 2, lambda number: str(1 + number))
    assert labelled(dataset("data", classes=NAMES, validation="val").validation) == {0: "ant", 1: "bee"}


def test_shards_too_large_to_read_first_never_shift_their_labels(monkeypatch):
    monkeypatch.setattr("hfgen.data.formats.tars.SMALL_ON_DISK", 0)
    for shard in range(8):  # the label 3 lies in a shard that is not probed
        members = [("0.cls", b"3" if shard == 7 else b"1"), ("0.png", encode(image(shard)))]
        write_tar(f"data/{shard}.tar", members)
    with pytest.raises(HfgenError, match="If the ids start at 1"):
        read_all(dataset("data", classes=NAMES))
