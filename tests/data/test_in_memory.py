import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from hfgen import HfgenError
from hfgen.data.in_memory import registered
from support.data import NAMES, dataset, image, labelled, numbers, read_all, run_order

IMAGES, LABELS = np.stack([image(number) for number in range(30)]), np.arange(30) % 3


class Pairs(torch.utils.data.Dataset):
    classes = NAMES

    def __len__(self):
        return 30

    def __getitem__(self, row):
        return Image.fromarray(IMAGES[row]), row % 3


def table(rows=range(30)):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    columns = {"image": [Image.fromarray(IMAGES[row]) for row in rows], "label": [row % 3 for row in rows]}
    return datasets.Dataset.from_dict(columns, features)


FORMS = {
    "array": (lambda: IMAGES, None),
    "tensor from -1 to 1": (lambda: torch.tensor(IMAGES)[:, None] / 127.5 - 1, None),
    "two arrays": (lambda: (IMAGES, LABELS), "012"),
    "TensorDataset": (lambda: torch.utils.data.TensorDataset(torch.tensor(IMAGES) / 255, torch.tensor(LABELS)), "012"),
    "pairs": (Pairs, NAMES),
    "dictionaries": (lambda: [{"pixel_values": x[None], "label": NAMES[n % 3]} for n, x in enumerate(IMAGES)], NAMES),
    "datasets": (table, NAMES),
    "datasets, selected and formatted": (
        lambda: table(range(29, -1, -1)).select(range(29, -1, -1)).with_format("torch"),
        NAMES,
    ),
    "datasets with a transform": (lambda: table().with_transform(lambda rows: rows), "012"),
    "DatasetDict": (lambda: datasets.DatasetDict(test=table([1]), train=table()), NAMES),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_from_python_has_the_order_of_the_same_data_in_a_file(form):
    make, names = FORMS[form]
    np.save("data.npy", IMAGES)
    with registered(make()) as source:
        data = dataset(source)
        assert np.array_equal(read_all(data)[0][..., 0], IMAGES)
        assert labelled(data) == {n: names[n % 3] for n in range(30)} if names else not data.info.class_names
        assert run_order(data, 4, 10, processes=2) == run_order(dataset("data.npy"), 4, 10)


def test_splits_of_a_dictionary_and_of_a_column():
    with_column = table().add_column("split", ["train"] * 20 + ["test"] * 10)
    for data in (with_column, datasets.DatasetDict(train=table(range(20)), test=table(range(20, 30)))):
        with registered(data) as source:
            opened = dataset(source, validation="test")
            assert numbers(read_all(opened)[0]) + numbers(read_all(opened.validation)[0]) == [*range(30)]


def test_the_name_follows_the_content():
    def name(data):
        with registered(data) as source:
            return source

    assert name(IMAGES) == name(IMAGES.copy()) != name(IMAGES[::-1])
    assert name(table()) == name(table()) != name(table(range(29, -1, -1)))
    with pytest.raises(HfgenError, match="Pass it again"):
        dataset(name(IMAGES))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: table().to_iterable_dataset(), r"dataset's id as data\.source"),
        (lambda: torch.utils.data.DataLoader(Pairs()), "cannot be read by number"),
        (lambda: IMAGES.reshape(30, -1), "Reshape it"),
        (lambda: (IMAGES, LABELS[:5]), "30 images, but 5 labels"),
        (lambda: "photos", r"as data\.source"),
        (list, "no samples"),
    ],
)
def test_what_cannot_be_used_names_the_way_on(make, message):
    with pytest.raises(HfgenError, match=message), registered(make()):
        pass
