"""The layouts of public datasets: which files are trained on, with which classes and companions."""

import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hfgen import HfgenError
from hfgen.data.opening import open_dataset
from support.data import NAMES, dataset, encode, image, labelled, numbers, put, read_all, table, write_tar

COUNT = 24
BY_THREES = {number: NAMES[number % 3] for number in range(COUNT)}


def fill(template, number):
    """`n` is the image's number, `k` its number within its class, `c` its class and `h` a hash."""
    digest = f"{number * 0x9E3779B97F4A7C15 + 0xABCDEF << 64:040x}"[-40:-16][::-1]
    return template.format(n=number, k=number // 3, c=NAMES[number % 3], i=number % 3, h=digest, s=number // 8)


def write(*templates, tables=None):
    """The first template gives the training images, 0 to 23. The others give images with higher numbers."""
    for group, template in enumerate(templates):
        for number in range(COUNT):
            put(f"data/{fill(template, number)}", encode(image(100 * group + number)))
    for name, (header, *rows) in (tables or {}).items():
        lines = [fill(row, number) for row in rows for number in range(COUNT)]
        put(f"data/{name}", "\n".join([header, *lines] if header else lines))


def check(classes, **settings):
    """Also as a run that resumes opens it, with the settings that it recorded."""
    data = dataset("data", **settings)
    for opened in (data, open_dataset(data.settings)):
        images, _, skipped = read_all(opened)
        assert (sorted(numbers(images)), skipped) == ([*range(COUNT)], {})
        assert labelled(opened) == BY_THREES if classes else opened.info.class_names == ()
    return data


SPLITS = {
    "coco": (False, "train2017/{n}.png", "val2017/{n}.png", "test2017/{n}.png", "unlabeled2017/{n}.png"),
    "cats and dogs": (True, "training_set/training_set/{c}/{n}.png", "test_set/test_set/{c}/{n}.png"),
    "intel": (True, "seg_train/seg_train/{c}/{n}.png", "seg_test/seg_test/{c}/{n}.png", "seg_pred/seg_pred/{n}.png"),
    "gtsrb": (True, "GTSRB/Final_Training/Images/{c}/{k}.png", "GTSRB/Final_Test/Images/{n}.png"),
    "yolo": (False, "images/train/{n}.png", "images/val/{n}.png"),
    "div2k": (False, "DIV2K_train_HR/{n}.png", "DIV2K_valid_HR/{n}.png"),
    "places": (True, "data_256/{c}/{n}.png", "val_256/{n}.png", "test_256/{n}.png"),
    "a test folder beside the classes": (True, "{c}/{n}.png", "test/{n}.png"),
    "a test folder beside loose images": (False, "{n}.png", "Test Images/{n}.png"),
    "splits in the classes' names": (True, "{c}_train/{n}.png", "{c}_test/{n}.png"),
    "joined words": (True, "trainset/{c}/{n}.png", "testset/{c}/{n}.png"),
    "camel case": (True, "TrainingData/{c}/{n}.png", "ValidationData/{c}/{n}.png", "HoldOut/{n}.png"),
    "kaggle stages": (False, "train_v2/{n}.png", "test_stg1/{n}.png", "test_stg2/{n}.png"),
    "mvtec": (True, "{c}/train/good/{n}.png", "{c}/test/crack/{n}.png", "{c}/ground_truth/crack/{n}_mask.png"),
    "validation inside train": (True, "train/train/{c}/{n}.png", "train/val/{c}/{n}.png", "test/{n}.png"),
    "raf-db": (False, "aligned/train_{n:05d}_aligned.png", "aligned/test_{n:04d}_aligned.png"),
    "stl": (True, "train/{c}/{n}.png", "unlabeled/{n}.png"),
    "labelled and not": (True, "labeled/{c}/{n}.png", "unlabeled/{n}.png"),
    "data science bowl": (False, "stage1_train/{h}/images/{h}.png", "stage1_train/{h}/masks/x{n}.png"),
    "kitti": (False, "training/image_2/{n}.png", "training/flow/{n}.png", "training/semantic/{n}.png"),
    "gopro": (False, "train/sharp/{n}.png", "train/blur/{n}.png", "train/blur_gamma/{n}.png"),
    "thumbnails": (True, "{c}/{n}.png", "{c}/thumbnails/{n}.png"),
    "ffhq": (False, "{s:02d}000/{s:02d}{n:03d}.png"),
    "nih": (False, "images_00{s}/images/{n}.png"),
    "parts with classes": (True, "part{s}/{c}/{n}.png"),
    "photos by date": (False, "2021-03-0{s}/IMG_{n}.png"),
    "a copy in a subfolder": (False, "images/{n}.png", "images/images/{n}.png"),
    "classes that count from 0 each": (True, "{c}/img_{k}.png"),
}


@pytest.mark.parametrize("name", SPLITS)
def test_folders(name):
    classes, *templates = SPLITS[name]
    write(*templates)
    check(classes)


PAIRS = {
    "voc": ("JPEGImages/2007_{n}.png", "SegmentationClass/2007_{n}.png", "SegmentationClass"),
    "oxford pets": ("images/pet_{n}.png", "annotations/trimaps/pet_{n}.png", "annotations"),
    "cityscapes": (
        "leftImg8bit/train/ulm/ulm_{n:06d}_leftImg8bit.png",
        "gtFine/train/ulm/ulm_{n:06d}_gtFine_labelIds.png",
        "gtFine",
    ),
    "carvana": ("train/{h}_01.png", "train_masks/{h}_01_mask.gif", "train_masks"),
    "isic": ("ISIC_Training_Input/ISIC_{n}.png", "ISIC_Training_GroundTruth/ISIC_{n}_segmentation.png", None),
    "drive": ("training/images/{n}_training.tif", "training/1st_manual/{n}_manual1.gif", "1st_manual"),
    "deepglobe": ("{n}_sat.png", "{n}_mask.png", "mask"),
    "prefixes": ("img_{n:03d}.png", "mask_{n:03d}.png", "mask"),
    "depth": ("{h}.png", "{h}-depth.png", "depth"),
    "facades": ("base/cmp_b{n}.jpg", "base/cmp_b{n}.png", "png"),
    "fill50k": ("target/{n}.png", "source/{n}.png", "source"),
    "lol": ("our485/high/{n}.png", "our485/low/{n}.png", "low"),
    "div2k": ("DIV2K_train_HR/{n:04d}.png", "DIV2K_train_LR_bicubic/X2/{n:04d}x2.png", None),
    "lungs": ("CXR_png/{h}.png", "masks/{h}_mask.png", "masks"),
    "masks below the images": ("{n}.png", "masks/{n}.png", "masks"),
    "a folder for each sample": ("case_{h}/image.png", "case_{h}/mask.png", "mask"),
    "busi": ("{c}/{c} ({k}).png", "{c}/{c} ({k})_mask.png", "mask"),
    "covid": ("{c}/images/{k}.png", "{c}/masks/{k}.png", "masks"),
    "mirrored classes": ("images/{c}/{k}.png", "segmentations/{c}/{k}.png", "segmentations"),
}


@pytest.mark.parametrize("name", PAIRS)
def test_companions_are_set_aside_and_paired(name):
    images, companions, role = PAIRS[name]
    write(images, companions)
    data = check("{c}" in images)
    assert len(data.source.companions) == 1 and role in (None, *data.source.companions)
    for record in data.source.blocks[0].read():
        number = next(number for number in range(COUNT) if record.content.read() == encode(image(number)))
        assert [file.read() for file in record.companions.values()] == [encode(image(100 + number))]


def test_masks_are_known_by_their_few_colours_whatever_their_folder_is_called():
    for folder, other in (("scans", "lungs"), ("input", "target")):
        shutil.rmtree("data", ignore_errors=True)
        write(folder + "/{n}.png")
        for number in range(COUNT):
            put(f"data/{other}/{number}.png", encode(image(number) > 99))
        assert check(False).source.companions == [other]


def test_folders_of_the_same_names_need_the_column():
    write("day/{h}.png", "night/{h}.png")
    with pytest.raises(HfgenError, match=r"may be pairs.*data\.column"):
        dataset("data")
    assert check(False, column="day").source.companions == ["night"]
    assert dataset("data", classes=["day", "night"]).info.count == 2 * COUNT


@pytest.mark.parametrize(
    "names",
    [
        ("normal", "pneumonia"),
        ("with_mask", "without_mask"),
        ("control", "patient"),
        ("hats", "masks", "shoes"),
        ("high_risk", "low_risk"),
        ("bullet_train", "car", "test_tube"),
        ("00000", "00001", "00002"),
        ("A", "B"),
        ("clear", "rain", "snow"),
        ("cooked", "raw"),
        ("background", "target"),
        ("high", "low", "medium"),
        ("class_0", "class_1"),
    ],
)
def test_classes_that_only_look_like_something_else(names):
    write(*(name + "/{n}.png" for name in names))
    data = dataset("data")
    assert (data.info.class_names, data.info.count) == (names, len(names) * COUNT)


def test_a_folder_that_may_be_a_split_or_a_class_is_refused_with_both_ways_on():
    write("invalid/{n}.png", "valid/{n}.png")
    with pytest.raises(HfgenError, match=r"valid is a split or a class.*data\.split=train.*data\.classes"):
        dataset("data")
    check(False, split="train")
    assert dataset("data", classes=["invalid", "valid"]).info.count == 2 * COUNT


def test_a_split_can_be_named_by_its_folder():
    write("trainA/{n}.png", "trainB/{n}.png", "testA/{n}.png", "testB/{n}.png")
    assert dataset("data").info.class_names == ("A", "B")
    assert min(numbers(read_all(check(False, split="trainA", validation="testA").validation)[0])) == 200


TABLES = {
    "dog breeds": (True, ["train/{h}.jpg", "test/t{h}.jpg"], {"labels.csv": ["id,breed", "{h},{c}"]}),
    "the same ids in both splits": (
        True,
        ["train/{n}.png", "test/{n}.png"],
        {"train.csv": ["id,label", "{n},{c}"], "test.csv": ["id", "{n}"]},
    ),
    "one folder for both splits": (
        True,
        ["images/a{n}.png", "images/b{n}.png"],
        {"train.csv": ["image,label", "images/a{n}.png,{c}"], "sample_submission.csv": ["image,label", "b{n}.png,x"]},
    ),
    "butterflies": (
        True,
        ["train/Image_{n}.jpg", "test/Image_{n}.jpg"],
        {"Training_set.csv": ["filename,label", "Image_{n}.jpg,{c}"], "Testing_set.csv": ["filename", "Image_{n}.jpg"]},
    ),
    "a split column": (
        True,
        ["a{n}.png", "b{n}.png"],
        {"metadata.csv": ["file_name,label,split", "a{n}.png,{c},train", "b{n}.png,{c},test"]},
    ),
    "imagenette": (
        True,
        ["{c}/a{n}.png", "{c}/b{n}.png"],
        {"noisy.csv": ["path,is_valid", "{c}/a{n}.png,False", "{c}/b{n}.png,True"]},
    ),
    "celeba": (
        False,
        ["img/a{n}.png", "img/b{n}.png", "img/c{n}.png"],
        {"list_eval_partition.txt": ["", "a{n}.png 0", "b{n}.png 1", "c{n}.png 2"]},
    ),
    "food-101": (
        True,
        ["images/{c}/1{n}.jpg", "images/{c}/9{n}.jpg"],
        {"meta/train.txt": ["", "{c}/1{n}"], "meta/test.txt": ["", "{c}/9{n}"]},
    ),
    "voc": (
        False,
        ["JPEGImages/a_{n}.jpg", "JPEGImages/b_{n}.jpg"],
        {"Main/train.txt": ["", "a_{n}"], "Main/val.txt": ["", "b_{n}"], "Main/trainval.txt": ["", "a_{n}", "b_{n}"]},
    ),
    "cub": (
        True,
        ["images/{c}/a{n}.jpg", "images/{c}/b{n}.jpg"],
        {
            "images.txt": ["", "1{n} {c}/a{n}.jpg", "9{n} {c}/b{n}.jpg"],
            "train_test_split.txt": ["", "1{n} 1", "9{n} 0"],
        },
    ),
    "only a test list": (False, ["images/a{n}.png", "images/b{n}.png"], {"test_list.txt": ["", "b{n}.png"]}),
    "no header": (True, ["train/a{n}.png"], {"train.csv": ["", "a{n}.png,{c}"]}),
    "paths of another machine": (
        True,
        ["images/{n}.png"],
        {"data.csv": [",path,class", "{n},C:\\Users\\me\\images\\{n}.png,{c}"]},
    ),
    "ids without their zeros": (True, ["train/{n:05d}.png"], {"trainLabels.csv": ["id,label", "{n},{c}"]}),
    "a file list without labels": (
        False,
        ["a{n}.png", "b{n}.png"],
        {"metadata.csv": ["file_name,text", "a{n}.png,t{n}"]},
    ),
    "boxes": (
        False,
        ["train/{n}.png"],
        {"train/_annotations.csv": ["filename,class,xmin", "{n}.png,ant,1", "{n}.png,bee,2"]},
    ),
    "a log beside class folders": (True, ["{c}/{n}.png"], {"train_log.csv": ["step,loss", "{n},0.{n}"]}),
    "a table with ids beside class folders": (True, ["{c}/{n}.png"], {"all.csv": ["file,class_id", "{n}.png,{i}"]}),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables(name):
    classes, templates, tables = TABLES[name]
    write(*templates, tables=tables)
    check(classes)
    check(False, conditional=False)


def test_coco_annotations_divide_one_folder():
    write("images/a{n}.png", "images/b{n}.png")
    for split, start in (("train2017", "a"), ("val2017", "b")):
        images = [{"file_name": f"{start}{number}.png"} for number in range(COUNT)]
        put(f"data/annotations/instances_{split}.json", json.dumps({"images": images}))
    check(False)


def test_a_table_that_is_not_used_is_named_and_so_are_misspelt_keys():
    write("images/{n}.png", "masks/{n}.png", tables={"attributes.csv": ["image_id,Hat,Smiling", "{n}.png,1,{i}"]})
    assert check(False).source.notes == ["data.label_column can name a column of attributes.csv: Hat, Smiling."]
    for key, typed, meant in (("label_column", "Smilin", "Smiling"), ("column", "mask", "masks")):
        with pytest.raises(HfgenError, match=f"Did you mean {meant}"):
            dataset("data", **{key: typed})


def test_roboflows_column_for_each_class():
    rows = [f"{n}.png, {', '.join(str(int(n % 3 == k)) for k in range(3))}" for n in range(COUNT)]
    write("train/{n}.png", "valid/{n}.png")
    put("data/train/_classes.csv", "\n".join(["filename, ant, bee, cat", *rows]))
    check(True)


def test_any_table_can_be_named_and_two_that_disagree_must_be():
    write(
        "{n}.png", tables={"a_labels.csv": ["file,label", "{n}.png,{c}"], "b_labels.csv": ["file,label", "{n}.png,x"]}
    )
    with pytest.raises(HfgenError, match=r"two labels.*data\.labels"):
        dataset("data")
    check(True, labels="a_labels.csv")
    put("elsewhere.json", json.dumps({f"{number}.png": name for number, name in BY_THREES.items()}))
    assert check(True, labels="elsewhere.json").source.label_origin == "the column label of elsewhere.json"
    with pytest.raises(HfgenError, match=r"Did you mean a_labels\.csv"):
        dataset("data", labels="a_label.csv")


def test_folders_and_a_table_that_disagree_are_refused():
    write("site{s}/{n}.png", tables={"labels.csv": ["file,label", "{n}.png,{c}"]})
    with pytest.raises(HfgenError, match=r"data\.labels=folders or data\.labels=labels\.csv"):
        dataset("data")
    check(True, labels="labels.csv")
    assert dataset("data", labels="folders").info.class_names == ("site0", "site1", "site2")


def test_lists_of_several_folds_are_refused_until_one_is_named():
    lists = {"train1.txt": "a", "test1.txt": "b", "train2.txt": "b", "test2.txt": "a"}
    write("a{n}.png", "b{n}.png", tables={name: ["", start + "{n}.png"] for name, start in lists.items()})
    with pytest.raises(HfgenError, match=r"both list.*data\.labels"):
        dataset("data")
    check(False, labels="train1.txt")


def test_captions_and_conditions_of_a_table_and_of_text_files():
    row = '{{"image": "a/{n}.png", "conditioning_image": "b/{n}.png", "text": "photo {n}"}}'
    write("a/{n}.png", "b/{n}.png", tables={"train.jsonl": ["", row]})
    record = check(False).source.blocks[0].read()[1]
    assert (record.caption, record.companions["conditioning_image"].name) == ("photo 1", "b/1.png")
    for number in range(COUNT):
        put(f"data/a/{number}.txt", f"text {number}")
    assert dataset("data/a").source.blocks[0].read()[1].caption.read() == b"text 1"


def test_an_unpacked_test_split_does_not_beat_the_packed_training_split():
    write("train/{c}/{n}.png", "test/{n}.png")
    shutil.make_archive("data/train", "zip", "data", "train")
    shutil.rmtree("data/train")
    check(True)


TRAINING = ["train", "Train", "training", "TRAINING"]
HELD_OUT = ["test", "Test", "testing", "val", "valid", "validation", "Validation", "dev", "eval", "holdout"]
SPELLINGS = ["{}", "{}2017", "{}_set", "seg_{}", "{}-images", "{} data", "flowers_{}_v2", "{}set", "Final_{}"]
FOLDERS = ["{split}/{c}", "{c}/{split}", "{split}", "a/b/{split}/{split}/{c}", "images/{split}", "{c}/{split}/images"]


def in_folders(root, samples, shape):
    for number, split in samples:
        put(root / shape.format(split=split, c=NAMES[number % 3]) / f"{number}.png", encode(image(number)))


def in_an_archive(root, samples, shape, kind):
    in_folders(root.with_name("loose"), samples, shape)
    shutil.make_archive(root / "all", kind, root.with_name("loose"))


def in_an_archive_each(root, samples, shape):
    for split in {split for _, split in samples}:
        in_folders(root.with_name(split), [sample for sample in samples if sample[1] == split], "{c}")
        shutil.make_archive(root / split, "zip", root.with_name(split))


def in_a_column(root, samples, shape):
    in_folders(root, samples, "images")
    put(root / "index.csv", "id,split\n" + "".join(f"{number},{split}\n" for number, split in samples))


def in_a_table_each(root, samples, shape):
    in_folders(root, samples, "images")
    for name in {split for _, split in samples}:
        put(root / f"{name}.csv", "file\n" + "".join(f"{number}.png\n" for number, split in samples if split == name))


def in_a_parquet_column(root, samples, shape):
    rows = table([number for number, _ in samples]).append_column("split", pa.array([split for _, split in samples]))
    pq.write_table(rows, put(root / "all.parquet", ""), row_group_size=5)


def in_a_shard_each(root, samples, shape):
    for name in {split for _, split in samples}:
        pq.write_table(table([n for n, split in samples if split == name]), put(root / f"{name}-0.parquet", ""))


def in_an_array_each(root, samples, shape):
    names = {split for _, split in samples}
    arrays = {name: np.stack([image(n) for n, split in samples if split == name])[..., None] for name in names}
    np.savez(put(root / "all.npz", ""), **arrays)


def in_webdataset(root, samples, shape, by_json):
    members = []
    for number, split in samples:
        key = f"{number}" if by_json else f"{shape.format(split=split, c=NAMES[number % 3])}/{number}"
        described = {"label": number % 3} | ({"split": split} if by_json else {})
        members += [(f"{key}.json", json.dumps(described).encode()), (f"{key}.png", encode(image(number)))]
    write_tar(root / "0.tar", members)


WRITERS = [
    *(in_folders, in_an_archive_each, in_a_column, in_a_table_each),
    *(in_a_parquet_column, in_a_shard_each, in_an_array_each),
    *(partial(in_an_archive, kind=kind) for kind in ("zip", "gztar")),
    *(partial(in_webdataset, by_json=by_json) for by_json in (False, True)),
]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    writer=st.sampled_from(WRITERS),
    shape=st.sampled_from(FOLDERS),
    training=st.sampled_from(TRAINING),
    held_out=st.lists(st.sampled_from(HELD_OUT), min_size=1, max_size=2, unique_by=str.lower),
    spelling=st.sampled_from(SPELLINGS),
    counts=st.tuples(st.integers(3, 12), st.integers(1, 12)),
    conditional=st.sampled_from([None, False]),
)
def test_no_held_out_image_reaches_training(writer, shape, training, held_out, spelling, counts, conditional):
    samples = [(number, spelling.format(training)) for number in range(counts[0])]
    samples += [(100 + number, spelling.format(held_out[number % len(held_out)])) for number in range(counts[1])]
    with tempfile.TemporaryDirectory() as folder:
        writer(Path(folder, "data"), samples, shape)
        data = dataset(Path(folder, "data"), conditional=conditional)
        assert sorted(numbers(read_all(data)[0])) == [*range(counts[0])]
        assert set(data.info.class_names) <= {*NAMES, "0", "1", "2"}
