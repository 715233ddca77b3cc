import json
import tarfile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hfgen import HfgenError
from hfgen.data.formats.tar_blocks import TarBlock
from hfgen.data.scan import Scan
from hfgen.data.storage.files import LocalFile
from support.data import (
    NAMES,
    dataset,
    encode,
    image,
    labelled,
    numbers,
    put,
    read_all,
    table,
    webdataset,
    write_parquet,
    write_tar,
)

BY_THREES = {number: NAMES[number % 3] for number in range(30)}


def hf_dataset(ids):
    features = datasets.Features({"img": datasets.Image(), "kind": datasets.ClassLabel(names=NAMES)})
    columns = {"img": [Image.fromarray(image(number)) for number in ids], "kind": [number % 3 for number in ids]}
    return datasets.Dataset.from_dict(columns, features)


def test_parquet_shards_and_their_splits():
    write_parquet("data", [13, 17])
    write_parquet("data", [4], first=30, split="test", label=lambda number: -1)
    put("data/banner.png", encode(np.zeros((2, 2), np.uint8)))
    assert labelled(dataset("data")) == BY_THREES
    assert dataset("data/train-00001*").info.count == 17
    test = dataset("data", split="test")
    assert (test.info.count, test.info.class_names) == (4, ())


def test_what_datasets_writes():
    hf_dataset(range(30)).to_parquet("one.parquet")
    hf_dataset(range(30)).save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: row)  # leaves a cache file beside the shards
    datasets.DatasetDict(train=hf_dataset(range(30)), extra=hf_dataset([40])).save_to_disk("both")
    for source in ("one.parquet", "saved", "both"):
        assert labelled(dataset(source)) == BY_THREES
        assert dataset(source).info.count == 30
    assert labelled(dataset("both", split="extra")) == {40: "bee"}


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_arrow_files_are_read_batch_by_batch(writer, compression):
    rows = table(range(30), label=lambda number: NAMES[number % 3], names=None)
    with writer("data.arrow", rows.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as file:
        file.write_table(rows, max_chunksize=8)
    data = dataset("data.arrow")
    assert [block.rows for block in data.source.blocks] == [8, 8, 8, 6]
    assert labelled(data) == BY_THREES


@pytest.mark.parametrize(("label", "names"), [(lambda n: n % 3, "012"), (lambda n: "bca"[n % 3], "abc")])
def test_classes_are_found_without_names_in_the_schema(label, names):
    assert dataset(write_parquet("data", [2, 20], label=label, names=None)).info.class_names == tuple(names)


def test_columns_of_pixels_and_of_paths():
    put("images/7.png", encode(image(7)))
    pq.write_table(pa.table({"grid": [image(5).tolist()], "file": ["images/7.png"]}), "data.parquet")
    assert numbers(read_all(dataset("data.parquet"))[0]) == [5]
    assert numbers(read_all(dataset("data.parquet", column="file"))[0]) == [7]


def test_ambiguous_and_unknown_columns_are_refused():
    rows = table(range(3))
    pq.write_table(rows.append_column("second", rows["image"]), "data.parquet")
    with pytest.raises(HfgenError, match=r"Set data\.column to one of image, second"):
        dataset("data.parquet")
    with pytest.raises(HfgenError, match="Did you mean label"):
        dataset("data.parquet", column="image", label_column="lable")


def test_a_condition_and_a_caption_in_columns_or_members_stay_with_their_image():
    rows = table(range(3)).append_column("conditioning_image", table(range(10, 13))["image"])
    pq.write_table(rows.append_column("text", pa.array([["a", "b"], ["c"], ["d"]])), "data.parquet")
    parts = {"mask.png": lambda n: encode(image(10 + n)), "png": lambda n: encode(image(n)), "txt": lambda n: b"c\n"}
    write_tar("data.tar", [(f"{n}.{kind}", make(n)) for n in range(3) for kind, make in parts.items()])
    for source, name, caption in (("data.parquet", "conditioning_image", ("c",)), ("data.tar", "mask.png", "c")):
        data = dataset(source)
        record = data.source.blocks[0].read()[1]
        assert (numbers(read_all(data)[0]), data.source.companions) == ([0, 1, 2], [name])
        assert (record.companions, record.caption) == ({name: encode(image(11))}, caption)


def test_empty_cells_are_gaps_and_not_damage():
    cells = pa.array([encode(image(number)) if number % 2 else None for number in range(60)])
    for statistics in (True, False):
        pq.write_table(pa.table({"jpg": cells}), "data.parquet", row_group_size=7, write_statistics=statistics)
        scan = Scan(data := dataset("data.parquet"))
        assert numbers(np.concatenate([images for images, _ in scan.checked()])) == [*range(1, 60, 2)]
        assert data.source.left_out == (["30 rows without an image"] if statistics else [])


def test_samples_whose_names_share_a_start_keep_their_own_labels():
    parts = {"cls": lambda number: str(number % 3).encode(), "png": lambda number: encode(image(number))}
    members = [(f"p{n // 2}.rf.x{n}.{kind}", make(n)) for n in BY_THREES for kind, make in parts.items()]
    assert labelled(dataset(write_tar("data.tar", members), classes=NAMES)) == BY_THREES


def test_braces_name_shards():
    for shard in range(3):
        write_tar(f"data/shard-{shard:04d}.tar", webdataset(range(10 * shard, 10 * shard + 10)))
    assert numbers(read_all(dataset("data/shard-{0001..0002}.tar"))[0]) == [*range(10, 30)]
    with pytest.raises(HfgenError, match=r"shard-0003\.tar, which does not exist"):
        dataset("data/shard-{0000..0009}.tar")


def test_a_damaged_shard_and_a_damaged_row_group_are_named():
    first, second, _ = sorted(write_parquet("data", [10, 20, 30]).iterdir())
    put(first, first.read_bytes()[:-20])
    put(second, b"PAR1" + bytes(200) + second.read_bytes()[204:])
    images, _, skipped = read_all(dataset("data"))
    assert numbers(images) == [*range(20, 60)]
    assert sorted(skipped) == [first.name, f"{second.name}, rows 0 to 9"]


@pytest.mark.parametrize(("name", "mode"), [("a.tar", "w"), ("a.tar.gz", "w:gz")])
def test_webdataset_shards(name, mode):
    write_tar(f"data/{name}", webdataset(range(20)), mode)
    write_tar("data/b.tar", [("._00020.png", b"litter"), *webdataset(range(20, 30))])
    data = dataset("data", classes=NAMES)
    assert labelled(data) == BY_THREES
    assert (data.info.count, dataset("data").info.class_names) == (30, ("0", "1", "2"))


def test_labels_in_json_members_and_in_folders():
    images = {number: encode(image(number)) for number in BY_THREES}
    cells = [((f"{n}.png", x), (f"{n}.json", json.dumps({"label": BY_THREES[n]}).encode())) for n, x in images.items()]
    assert labelled(dataset(write_tar("json.tar", [member for pair in cells for member in pair]))) == BY_THREES
    folders = [(f"./root/{BY_THREES[number]}/{number}.png", content) for number, content in images.items()]
    assert labelled(dataset(write_tar("folders.tar", folders))) == BY_THREES


def test_a_choice_of_images_in_a_sample_needs_a_column():
    members = [
        (f"{n}.{kind}.png", encode(image(n + shift))) for n in range(3) for kind, shift in (("in", 0), ("out", 9))
    ]
    with pytest.raises(HfgenError, match=r"in\.png, out\.png"):
        dataset(write_tar("data.tar", members))
    assert numbers(read_all(dataset("data.tar", column="out.png"))[0]) == [9, 10, 11]


@given(
    sizes=st.lists(st.lists(st.integers(1, 3000), min_size=1, max_size=3), min_size=1, max_size=12),
    block=st.integers(1, 12),
    prefix=st.sampled_from(["", "long/" * 30]),
    layout=st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
)
def test_tar_blocks_of_any_size_hold_each_sample_once_and_whole(tmp_path_factory, sizes, block, prefix, layout):
    samples = [
        {f"e{m}": (f"{prefix}{n}.e{m}", b"x" * size) for m, size in enumerate(row)} for n, row in enumerate(sizes)
    ]
    path = tmp_path_factory.getbasetemp() / "blocks.tar"
    write_tar(path, [member for sample in samples for member in sample.values()], format=layout)
    file, step = LocalFile(path.name, path.parent), 512 * block
    blocks = [TarBlock(file, start, min(start + step, file.size)) for start in range(0, file.size, step)]
    assert [sample for block in blocks for sample in block.samples()] == samples


def test_a_cut_tar_file_keeps_what_is_whole_and_names_the_rest():
    whole = write_tar("data.tar", webdataset(range(30))).read_bytes()
    put("data.tar", whole[: 20 * 2048 + 1536 + 20])
    images, _, skipped = read_all(dataset("data.tar"))
    assert numbers(images) == [*range(20)]
    assert list(skipped) == ["data.tar/00020.png"]


@pytest.mark.parametrize("padding", [b"", bytes(100_000)], ids=["cut", "zero-filled"])
def test_a_shard_that_stops_between_two_samples_is_named(padding):
    put("data.tar", write_tar("data.tar", webdataset(range(60))).read_bytes()[: 20 * 2048] + padding)
    (broken,) = dataset("data.tar").source.broken
    assert "cut short" in broken.reason and broken.samples == (48 if padding else 1)


def test_unreadable_shards_count_for_all_that_they_held():
    for shard in range(4):
        path = write_tar(f"data/{shard}.tar.gz", webdataset(range(30 * shard, 30 * shard + 30)), "w:gz")
        put(path, path.read_bytes()[: 900 if shard else None])
    data = dataset("data")
    with pytest.raises(HfgenError, match="at least 90"):
        data.check_broken(data.source.broken)


def test_members_of_a_sample_must_lie_together():
    with pytest.raises(HfgenError, match="do not lie together"):
        dataset(write_tar("data.tar", sorted(webdataset(range(5)), key=lambda member: member[0][-3:])))


def test_shards_with_other_classes_are_refused():
    write_parquet("data", [3, 3])
    write_parquet("data", [3], names=["x", "y", "z"])
    with pytest.raises(HfgenError, match="Their ids would be confused"):
        dataset("data")


def test_any_word_can_name_a_split_beside_the_usual_ones():
    for split, size in (("train", 3), ("test", 4), ("extra", 5)):
        write_parquet("data", [size], split=split)
    assert [dataset("data", split=split).info.count for split in (None, "extra")] == [3, 5]


def test_a_categorical_label_in_a_feather_file():
    rows = table(range(30), label=lambda number: NAMES[number % 3], names=None)
    rows = rows.set_column(1, "label", rows["label"].dictionary_encode())
    with pa.ipc.new_file("data.feather", rows.schema) as file:
        file.write_table(rows, max_chunksize=8)
    assert labelled(dataset("data.feather")) == BY_THREES
