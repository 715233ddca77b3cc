import json

import numpy as np
import pytest
from PIL import Image

from hfgen.cli import main
from hfgen.data.report import summary
from support.data import NAMES, dataset, encode, image, put, write_folder, write_parquet


def untidy():
    write_folder("data", 12, lambda number: f"{'train' if number < 9 else 'test'}/{NAMES[number % 3]}")
    put("data/train/ant/cut.png", b"")
    put("data/train/overview.png", encode(image(99)))
    put("data/train/scan.dcm", b"DICM")


def test_the_summary_and_inspect_say_the_same(capsys):
    untidy()
    shared = {
        "split": "train, of test, train",
        "classes": "ant (3), bee (3), cat (3)",
        "labels": "from the folders",
        "values": "0 (black) to 255 (white)",
        "left out": "1 image outside the class folders, such as overview.png; 1 .dcm file, in no format that is read",
    }
    assert summary(dataset("data")) == [
        "data: 9 images of 8×8×1, 3 classes",
        *(f"{name}: {text}" for name, text in shared.items()),
        "broken: 1 so far, such as train/ant/cut.png: the file is empty",
    ]
    main(["data", "inspect", "data"])
    lines = capsys.readouterr().out.splitlines()
    assert {f"{name:<11} {text}" for name, text in (shared | {"count": 9, "skipped": 1}).items()} <= set(lines)
    main(["data", "inspect", "data", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["split"], report["labels_from"], report["value_range"]) == ("train", "the folders", [0, 255])


def test_the_summary_counts_the_classes_that_are_trained_on():
    data = dataset(write_parquet("data", [30, 31]), validation=10, mirror=True)
    assert sum(data.class_counts()) == 102
    assert "labels: from the column label" in summary(data)


def test_a_contact_sheet_has_a_row_for_each_class_and_replaces_no_other_file():
    for number in range(9):
        put(f"data/{NAMES[number % 3]}/{number}.png", encode(np.full((8, 8), 50 * (number % 3), np.uint8)))
    main(["data", "inspect", "data", "--sheet", "data/sheet.png"])
    main(["data", "inspect", "data", "--sheet", "data/sheet.png"])
    assert np.asarray(Image.open("data/sheet.png"))[32::66, 160::66, 0].tolist() == [[0] * 3, [50] * 3, [100] * 3]
    assert dataset("data", conditional=False).info.count == 9
    with pytest.raises(SystemExit):
        main(["data", "inspect", "data", "--sheet", "data/ant/0.png"])
    assert Image.open("data/ant/0.png").size == (8, 8)
