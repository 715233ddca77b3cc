import gzip
import struct
from pathlib import Path

import numpy as np
import pytest

import hfgen
from hfgen import HfgenError
from support.data import dataset, image, put, read_all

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


def test_a_split_that_an_archive_lacks_is_refused():
    with pytest.raises(HfgenError, match=r"no array for data\.split=test"):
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
        ({"images": IMAGES * 7.0}, "values run from"),
        ({"images": IMAGES * np.nan}, "values run from"),
        ({"images": COLOUR[0]}, "not images"),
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
