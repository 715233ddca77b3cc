import gzip
import struct
from pathlib import Path

import numpy as np
import pytest

import hfgen
from hfgen import HfgenError
from support.data import dataset, image, labelled, put, read_all

IMAGES = np.stack([image(number) for number in range(6)])
COLOUR = np.stack([IMAGES, 255 - IMAGES, IMAGES // 2], axis=3)
LABELS = np.array([0, 1, 2, 0, 1, 2], np.uint8)
FASHION = Path("/usr/share/datasets/fashion-mnist")


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(
    "stored",
    [COLOUR, COLOUR.transpose(0, 3, 1, 2), np.asfortranarray(COLOUR), COLOUR / 255, COLOUR / 127.5 - 1,
     COLOUR.astype(np.float32), COLOUR.astype(np.int64), COLOUR.astype(np.uint16) * 257],
)  # fmt: skip
@pytest.mark.parametrize("name", ["data.npy", "data.npz"])
def test_layouts_and_value_ranges(stored, name):
    (np.save if name.endswith("npy") else np.savez_compressed)(name, stored)
    assert np.array_equal(read_all(dataset(name))[0], COLOUR)


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS},
        {"x_test": IMAGES[:2], "y_test": LABELS[:2], "x_train": IMAGES, "y_train": LABELS[:, None]},
        {"images": IMAGES, "target": np.eye(3)[LABELS]},
        {"images": IMAGES, "labels": np.array(list("abcabc"))},
    ],
)
def test_labels_in_npz_files(arrays):
    np.savez("data.npz", **arrays)
    images, labels, _ = read_all(dataset("data.npz"))
    assert np.array_equal(images[..., 0], IMAGES) and labels == LABELS.tolist()


@pytest.mark.parametrize(("images", "labels"), [("{}_images.npy", "{}_labels.npy"), ("x_{}.npy", "y_{}.npy")])
def test_a_npy_file_finds_the_labels_beside_it(images, labels):
    for split, count in (("train", 6), ("test", 2)):
        np.save(images.format(split), IMAGES[:count])
        np.save(labels.format(split), LABELS[:count])
    assert read_all(dataset(images.format("train")))[1] == read_all(dataset("."))[1] == LABELS.tolist()


@pytest.mark.parametrize("stored", [COLOUR[0], COLOUR[0].transpose(2, 0, 1)], ids=["HWC", "CHW"])
def test_an_array_of_one_image_is_one_image(stored):
    np.save("one.npy", stored)
    np.savez("one.npz", image=stored)
    for name in ("ant/0", "ant/1", "bee/2"):
        np.save(put(f"data/{name}.npy", ""), stored)
    for source, count in (("one.npy", 1), ("one.npz", 1), ("data", 3)):
        assert np.array_equal(read_all(dataset(source))[0], COLOUR[[0] * count])
    assert dataset("data").info.class_names == ("ant", "bee")


def test_three_grey_images_are_a_stack_by_their_labels_their_neighbours_or_the_channels():
    np.savez("labelled.npz", images=IMAGES[:3], labels=LABELS[:3])
    np.save(put("shards/0.npy", ""), IMAGES)
    np.save("shards/1.npy", IMAGES[:3])
    counts = [dataset("labelled.npz"), dataset("shards"), dataset("shards/1.npy", channels=1)]
    assert [data.info.count for data in counts] == [3, 9, 3]


def test_masks_in_an_array_of_their_own_are_companions():
    np.savez("both.npz", scans=IMAGES, masks=IMAGES > 99)
    np.save(put("data/images.npy", ""), IMAGES)
    np.save("data/masks.npy", IMAGES > 99)
    for data in (dataset("both.npz"), dataset("data")):
        assert np.array_equal(read_all(data)[0][..., 0], IMAGES)
        assert np.array_equal(data.source.blocks[0].read()[4].companions["masks"][..., 0], IMAGES[4] > 99)


def test_a_split_that_an_archive_lacks_is_refused():
    with pytest.raises(HfgenError, match=r"no split test"):
        dataset("builtin:fashion", split="test")


def test_idx_files_packed_or_not():
    put("data/train-images-idx3-ubyte.gz", gzip.compress(idx(IMAGES)))
    put("data/train-labels-idx1-ubyte", idx(LABELS))
    put("data/t10k-images-idx3-ubyte.gz", idx(IMAGES[4:]))
    for source in ("data", "data/train-images-idx3-ubyte.gz"):
        images, labels, _ = read_all(dataset(source))
        assert np.array_equal(images[..., 0], IMAGES) and labels == LABELS.tolist()
    assert np.array_equal(read_all(dataset("data", split="test"))[0][..., 0], IMAGES[4:])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": IMAGES, "b": IMAGES}, "Set data.column"),
        ({"images": IMAGES, "labels": LABELS[:5]}, "6 images but labels of shape"),
        ({"images": IMAGES * np.nan}, "no finite values"),
        ({"images": IMAGES.reshape(6, -1)}, r"Reshape it to \[N, H, W\].*--kind"),
        ({"images": IMAGES.astype(object)}, "pickled"),
        ({"images": IMAGES, "labels": LABELS / 7}, "not a class id"),
    ],
)
def test_unusable_arrays_name_the_cause(arrays, message):
    np.savez("data.npz", **arrays)
    with pytest.raises(HfgenError, match=message):
        dataset("data.npz")


@pytest.mark.parametrize(
    ("content", "message"), [(idx(IMAGES)[:-1], "cut short"), (struct.pack(">4I", 0x803, 2**31, 28, 28), "limit of 16")]
)
def test_idx_files_that_claim_too_much(content, message):
    with pytest.raises(HfgenError, match=message):
        dataset(put("train-images-idx3-ubyte", content))


def test_the_builtin_data_is_small_balanced_and_credited():
    folder = Path(hfgen.__file__).parent / "data" / "builtin"
    assert (folder / "fashion.npz").stat().st_size <= 1_500_000
    assert "Zalando" in (folder / "fashion-license.txt").read_text()
    data = dataset("builtin:fashion")
    assert np.bincount(read_all(data)[1]).tolist() == [330] * 10
    assert (data.info.shape, data.info.class_names[9]) == ((1, 28, 28), "Ankle boot")


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_builtin_data_comes_from_the_real_training_set():
    full, builtin = dataset(FASHION), dataset("builtin:fashion")
    assert (full.info.count, full.info.class_names) == (60_000, tuple("0123456789"))
    real, ours = ({(x.tobytes(), y) for x, y in zip(*read_all(data)[:2], strict=True)} for data in (full, builtin))
    assert ours < real


@pytest.mark.parametrize(
    "marks",
    [
        {"split": ["test", "train", "train", "test", "train", "train"]},
        {"split": np.array([b"Test", b"Train", b"Train", b"Test", b"Train", b"Train"])},
        {"is_train": [False, True, True, False, True, True]},
    ],
)
def test_an_array_that_names_each_rows_split_keeps_the_test_rows_out(marks):
    np.savez("all.npz", images=IMAGES, labels=list("xaxbab"), **marks)
    assert labelled(dataset("all.npz")) == {1: "a", 2: "x", 4: "a", 5: "b"}
    assert labelled(dataset("all.npz", split="test")) == {0: "x", 3: "b"}
