import csv
import json
import shutil
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest

from hfgen import HfgenError
from support.data import NAMES, dataset, encode, image, labelled, numbers, put, read_all, write_folder

BY_THREES = {number: NAMES[number % 3] for number in range(6)}
TABLE = "file_name,label\n" + "".join(f"{number:05d}.png,{name}\n" for number, name in BY_THREES.items())


def flat(count=6):
    return write_folder("data", count, label=lambda number: "")


def test_class_folders_give_labels_and_the_images_own_shape():
    data = dataset(write_folder("data", 6))
    assert labelled(data) == BY_THREES
    assert (data.info.count, data.info.shape) == (6, (1, 8, 8))
    assert dataset("data", conditional=False).info.class_names == ()


def test_numbered_folders_are_in_numeric_order():
    assert dataset(write_folder("data", 12, label=str)).info.class_names == tuple(map(str, range(12)))


@pytest.mark.parametrize("zipped", [False, True])
def test_litter_is_ignored_and_odd_names_are_not(zipped):
    write_folder("data", 6)
    for name in (".ipynb_checkpoints/a.png", "ant/._00000.png", "__MACOSX/ant/a.png", "bee/@eaDir/a.png"):
        put(f"data/{name}", encode(image(99)))
    for name in (".DS_Store", "ant/Thumbs.db", "notes.txt", "LICENSE", "ant/a.png:Zone.Identifier"):
        put(f"data/{name}", "not an image")
    for number, name in {6: "ant/SHOUT.JPG", 7: "bee/no extension", 8: "cat/猫 [test] v1.2"}.items():
        put(f"data/{name}", encode(image(number)))
    data = dataset(shutil.make_archive("archive", "zip", ".", "data") if zipped else "data")
    assert labelled(data) == {number: NAMES[number % 3] for number in range(9)}
    assert not read_all(data)[2]


def test_links_are_followed_but_not_in_circles():
    write_folder("elsewhere", 6)
    Path("data").mkdir()
    for name in NAMES:
        Path("data", name).symlink_to(Path("elsewhere", name).resolve())
    Path("elsewhere/ant/loop").symlink_to(Path("data").resolve())
    assert labelled(dataset("data")) == BY_THREES


def test_globs():
    write_folder("data", 6)
    assert sorted(labelled(dataset("data/[ab]*"))) == [0, 1, 3, 4]
    assert sorted(labelled(dataset("data/**/*[0-2].png"))) == [0, 1, 2]


def test_a_name_never_decides_the_split():
    for number, name in enumerate(["train_1", "test_1", "val-2", "test"]):
        put(f"data/{name}.png", encode(image(number)))
    assert dataset("data").info.count == 4
    vehicles = dataset(write_folder("vehicles", 6, label=lambda number: ["bus", "train", "car"][number % 3]))
    assert (vehicles.info.count, vehicles.info.class_names) == (6, ("bus", "car", "train"))


def test_split_folders():
    write_folder("data", 9, label=lambda number: f"{'train' if number < 6 else 'val'}/{NAMES[number % 3]}")
    data = dataset("data", validation="validation")
    assert labelled(data) == BY_THREES
    assert labelled(data.validation) == labelled(dataset("data", split="val")) == {6: "ant", 7: "bee", 8: "cat"}
    with pytest.raises(HfgenError, match=r"no split test.*train, validation"):
        dataset("data", split="test")
    with pytest.raises(HfgenError, match="is the split that is trained on"):
        dataset("data", validation="train")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", TABLE),
        ("metadata.csv", TABLE.encode("utf-8-sig")),
        ("metadata.csv", TABLE.replace(",", "\t")),
        ("metadata.csv", TABLE.replace("\n", "\r\n,\r\n\r\n")),
        ("metadata.csv", "sep=;\nMy images\n" + TABLE.replace(",", " ; ")),
        ("METADATA.CSV", TABLE.replace("file_name,label", "File Name,Label").replace("png", "PNG")),
        ("metadata.csv", TABLE.replace("3.png,ant", "3.png,Ant").replace("\n0", "\n.\\0")),
        ("metadata.csv", TABLE.replace("label", "species")),
        (
            "metadata.jsonl",
            "\n\n".join(json.dumps({"file_name": f"{n:05d}.png", "label": c}) for n, c in BY_THREES.items()),
        ),
    ],
)
def test_label_tables_as_people_save_them(name, content):
    put(flat() / name, content)
    assert labelled(dataset("data")) == BY_THREES


def test_pythons_sniffer_misses_the_separator_below_a_title():
    """Which is why the separator is taken from the header line."""
    text = "Images, sorted\n" + TABLE.replace(",", ";")
    with pytest.raises(csv.Error):
        csv.Sniffer().sniff(text, ",;\t|")
    put(flat() / "metadata.csv", text)
    assert labelled(dataset("data")) == BY_THREES


def test_table_names_match_in_either_unicode_form():
    put(Path("data", unicodedata.normalize("NFD", "é.png")), encode(image(0)))
    put("data/metadata.csv", "file_name,label\né.png,café\n")
    assert labelled(dataset("data")) == {0: "café"}


def test_class_ids_as_spreadsheets_write_them():
    cells = ["0", "1.0", "2.00E+00", "NaN", "#DIV/0!", "-1", "2 019"]
    put(flat(7) / "metadata.csv", "file_name,label\n" + "".join(f"{n:05d}.png,{x}\n" for n, x in enumerate(cells)))
    assert labelled(dataset("data")) == {0: "0", 1: "1", 2: "2", 6: "2019"}


def test_captions_are_not_classes():
    put(flat() / "metadata.csv", TABLE.replace("label", "text"))
    assert dataset("data").info.class_names == ()
    assert [record.caption for record in dataset("data").source.blocks[0].read()] == list(BY_THREES.values())
    put("data/metadata.csv", "file_name,text\n" + "".join(f"{n:05d}.png,photo {n}\n" for n in BY_THREES))
    with pytest.raises(HfgenError, match="holds captions"):
        dataset("data", label_column="text")


def test_unlisted_and_missing_files_are_named():
    put(flat(7) / "metadata.csv", TABLE + "gone.png,ant\n")
    for data in (dataset("data"), dataset("data", conditional=False)):
        assert read_all(data)[2] == {"gone.png": "the table lists it, but there is no such file"}
        assert (data.info.count, data.source.left_out) == (6, ["1 image not listed in metadata.csv, such as 00006.png"])
    assert dataset("data", labels="folders").info.count == 7


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file_name,label\n", "it has no rows"),
        (TABLE.encode("utf-16"), r"metadata\.csv is not UTF-8 text\. Save it as UTF-8"),
        (TABLE.replace("ant", "thé").encode("cp1252"), r"metadata\.csv is not UTF-8"),
        (TABLE.replace("ant", '"2,019"'), "line 2: The label 2,019 may be a fraction or thousands"),
        (TABLE.replace("ant", "0.25"), "not a class id"),
        ("only words\n", "no header line with a column file_name"),
        (TABLE + "00000.png,bee\n", "line 8: 00000.png has two labels"),
        (TABLE + "a.png,red, small\n", "line 8 has more cells"),
        (TABLE.replace("\n0", "\nimages/0"), "lists none of the images"),
    ],
)
def test_an_unusable_table_names_the_cause(content, message):
    put(flat() / "metadata.csv", content)
    with pytest.raises(HfgenError, match=message):
        dataset("data")


@pytest.mark.parametrize("has_labels", [True, False])
def test_nvidia_zips_take_labels_from_dataset_json_and_not_from_folders(has_labels):
    names = [f"{number // 3:05d}/img{number:08d}.png" for number in range(6)]
    with zipfile.ZipFile("data.zip", "w") as archive:
        for number, name in enumerate(names):
            archive.writestr(name, encode(image(number)))
        labels = [[name, number % 3] for number, name in enumerate(names)]
        archive.writestr("dataset.json", json.dumps({"labels": labels if has_labels else None}))
    images, labels, _ = read_all(dataset("data.zip"))
    assert (numbers(images), labels) == ([*range(6)], [0, 1, 2] * 2 if has_labels else [0] * 6)


def test_a_huge_archive_member_is_refused_without_unpacking_it():
    shutil.make_archive("data", "zip", flat())
    with zipfile.ZipFile("data.zip", "a") as archive:
        archive.writestr("bomb.png", b"x")
        archive.getinfo("bomb.png").file_size = 2**40
    assert "limit of 512 MiB" in read_all(dataset("data.zip"))[2]["bomb.png"]


def test_images_of_many_sizes_get_a_stated_default():
    for number in range(5):
        put(f"data/{number}.png", encode(np.full((100 + number, 300, 3), (9, 0, 0), np.uint8)))
    data = dataset("data")
    assert data.info.shape == (3, 64, 64)
    assert "differ in size; using 64×64" in data.source.notes[0]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("./dta", {}, "does not exist. Did you mean data"),
        ("builtin:mnist", {}, "builtin:fashion"),
        ("empty", {}, "holds no files"),
        ("notes", {}, "holds no images, zip, .*It holds a.txt"),
        ("notes/*.png", {}, "holds no files"),
        ("cut.zip", {}, "not a whole archive"),
        ("data", {"conditional": True}, "has no labels"),
        ("data", {"name": "large"}, "no named configurations"),
        ("data", {"validation": 6}, "leaves none"),
    ],
)
def test_unusable_sources_name_the_remedy(source, settings, message):
    flat()
    Path("empty").mkdir()
    put("notes/a.txt", "text")
    put("cut.zip", b"PK\x03\x04")
    with pytest.raises(HfgenError, match=message):
        dataset(source, **settings)


def test_stated_classes_match_folders_by_name():
    data = dataset(write_folder("data", 6), classes=["cat", "bee", "ant"])
    assert (labelled(data), data.info.class_names) == (BY_THREES, ("cat", "bee", "ant"))


@pytest.mark.parametrize("kind", [None, "zip", "tar", "gztar"])
def test_an_archive_reads_as_its_folder_does(kind):
    for number in range(12):
        split = "train" if number < 6 else ["test", "unlabeled"][number % 2]
        put(f"data/{split}/{NAMES[number % 3]}/images/{NAMES[number % 3]}.{number}.png", encode(image(number)))
        put(f"data/{split}/{NAMES[number % 3]}/images/{NAMES[number % 3]}.{number}.txt", "a caption")
    put("data/preview.png", encode(image(99)))
    source = shutil.make_archive("archive", kind, "data") if kind else "data"
    assert labelled(dataset(source)) == BY_THREES
    assert sorted(labelled(dataset(source, split="unlabeled"))) == [7, 9, 11]


def test_a_label_table_inside_a_tar():
    put(flat() / "metadata.csv", TABLE)
    assert labelled(dataset(shutil.make_archive("archive", "tar", "data"))) == BY_THREES


def test_an_archive_for_each_class_or_for_each_part():
    for name in NAMES:
        shutil.make_archive(f"classes/{name}", "tar", write_folder("data", 6) / name)
    assert labelled(dataset("classes")) == labelled(dataset(shutil.make_archive("all", "tar", "classes"))) == BY_THREES
    for part in ("parts/one", "parts/two"):
        shutil.make_archive(part, "zip", "data")
    put("parts/three.zip", b"PK")
    assert (dataset("parts").info.count, labelled(dataset("parts"))) == (12, BY_THREES)
    assert [(entry.name, entry.samples) for entry in dataset("parts").source.broken] == [("three.zip", 6)]


@pytest.mark.parametrize("cut", [lambda tar: tar[:20_480], lambda tar: tar[:20_480].ljust(len(tar), b"\0")])
def test_a_cut_archive_is_refused(cut):
    whole = Path(shutil.make_archive("whole", "tar", write_folder("data", 60))).read_bytes()
    with pytest.raises(HfgenError, match="Copy it again"):
        dataset(put("cut.tar", cut(whole)))


def test_class_folders_beat_files_that_only_might_hold_labels():
    write_folder("data", 6)
    put("data/dataset.json", '{"name": "pets"}')
    put("data/metadata.csv", "file_name,license\n" + "".join(f"{c}/{n:05d}.png,CC0\n" for n, c in BY_THREES.items()))
    assert labelled(dataset("data")) == BY_THREES
