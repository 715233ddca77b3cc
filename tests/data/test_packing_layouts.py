"""Image data as people keep it. Each case writes a small input, and says what `hfgen data pack` must make of it."""

import io
import json
import pickle
import re
import tarfile
import unicodedata
import zipfile
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hfgen.cli import main

CASES = {}
NAMES = ("ant", "bee", "fly")


@dataclass
class Want:
    """What `hfgen data pack SOURCE out.npz SETTINGS` should give. A field that is None is not checked."""

    source: Path
    count: int | None = None
    classes: list[str] | None = None
    settings: list[str] = field(default_factory=list)
    levels: list[tuple[float, float]] | None = None
    """For each image in turn (repeating), the range in which its mean must lie."""
    contrast: int | None = None
    """The least difference between the darkest and the brightest pixel of the whole set."""
    or_refuses: str | None = None
    """Where the input is ambiguous, a refusal that matches this pattern is right too."""
    must_say: str | None = None
    channels: int | None = None
    refused: bool = False


def case(function):
    CASES[function.__name__] = function
    return function


def pixels(index, side=16):
    """Red tells the class, index % 3."""
    values = np.random.default_rng(index).integers(0, 256, (side, side, 3), dtype=np.uint8)
    values[..., 0] = 40 + 80 * (index % 3)
    return values


def encoded(values, form="png"):
    Image.fromarray(values).save(buffer := io.BytesIO(), form)
    return buffer.getvalue()


def put(path, content):
    """An int stands for that image, in the format that the name asks for."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, int):
        content = encoded(pixels(content), "png" if path.suffix == ".png" else "jpeg")
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def mask(index, side=16):
    values = np.zeros((side, side), np.uint8)
    values[2 : 4 + index % 9, 3:12] = 255
    return encoded(values)


def tar_of(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, content in members:
            content = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def parquet_of(path, columns, class_names=None):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table(columns)
    features = {key: {"names": list(names), "_type": "ClassLabel"} for key, names in (class_names or {}).items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)


def cells(count=60):
    return [{"bytes": encoded(pixels(i)), "path": None} for i in range(count)]


def tiff(path, values, **options):
    import tifffile

    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, **options)


RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def meta(key, i):
    return {"key": key, "url": f"u{i}", "caption": f"thing {i}", "status": "success", "width": 16}


def _download(root, form, failed=()):
    for shard in range(3):
        keys = [(f"{shard:05}{i:04}", shard * 20 + i) for i in range(20)]
        members = [
            (f"{key}.{suffix}", content)
            for key, i in keys
            for suffix, content in (
                ("jpg", encoded(pixels(i), "jpeg")),
                ("json", json.dumps(meta(key, i))),
                ("txt", f"thing {i}"),
            )
        ]
        columns = {name: [meta(*pair)[name] for pair in keys] for name in meta("", 0)}
        if form == "files":
            for name, content in members:
                put(root / f"{shard:05}" / name, content)
        elif form == "tar":
            tar_of(root / f"{shard:05}.tar", members)
        else:
            columns["jpg"] = [None if i % 20 in failed else encoded(pixels(i), "jpeg") for _, i in keys]
            columns["status"] = ["failed_to_download" if i % 20 in failed else "success" for _, i in keys]
        parquet_of(root / f"{shard:05}.parquet", columns)
        put(root / f"{shard:05}_stats.json", '{"count": 20}')


def _batch(count=60):
    return {
        b"data": np.stack([pixels(i, 32).transpose(2, 0, 1).ravel() for i in range(count)]),
        b"labels": [i % 3 for i in range(count)],
    }


def _nfd(text):
    return unicodedata.normalize("NFD", text)


@case
def twelve_bits_in_sixteen(root):
    """A camera's 0..4095 in 16-bit files. Right: usable contrast. Not 17 levels next to black."""
    for i in range(60):
        tiff(root / f"{i}.tif", (RAMP * 4095).astype(np.uint16))
    return Want(root, 60, contrast=200)


@case
def signed_ct_slices(root):
    """int16 from -1000 to 1500. Right: usable contrast."""
    for i in range(60):
        tiff(root / f"{i}.tif", (RAMP * 2500 - 1000).astype(np.int16))
    return Want(root, 60, contrast=200)


@case
def float_tiffs_scaled_one_by_one(root):
    """Peaks of 1.9, 2.1, 250 and 260. Right: one scale for the set, so that brighter files stay brighter."""
    for i in range(60):
        tiff(root / f"{i:02}.tif", (RAMP * (1.9, 2.1, 250, 260)[i % 4]).astype(np.float32))
    return Want(root, 60, levels=[(0, 3), (0, 3), (100, 140), (100, 140)], or_refuses="(?i)range|values")


@case
def float_tiffs_minus_one_to_one(root):
    """Right: as for arrays, -1 is black and 0 is grey. Not half of the values clipped."""
    for i in range(60):
        tiff(root / f"{i}.tif", (RAMP * 2 - 1).astype(np.float32))
    return Want(root, 60, levels=[(120, 135)])


@case
def white_is_zero_sixteen_bits(root):
    """The file says that 0 is white. Right: a mostly bright image, as in its 8-bit twin."""
    for i in range(60):
        tiff(root / f"{i}.tif", (RAMP * 0.2 * 65535).astype(np.uint16), photometric="miniswhite")
    return Want(root, 60, levels=[(220, 240)])


@case
def grey_images_stored_as_rgb(root):
    """R = G = B everywhere. Right: one channel."""
    for i in range(60):
        put(root / f"{i}.png", encoded(np.dstack([pixels(i)[..., 1]] * 3)))
    return Want(root, 60, channels=1)


@case
def signed_bytes_tiff(root):
    """int8 from -128 to 127. Right: -128 is black. Not mid-grey, as if the bytes were unsigned."""
    for i in range(60):
        tiff(root / f"{i}.tif", np.where(RAMP < 0.75, -128, 127).astype(np.int8))
    return Want(root, 60, levels=[(55, 72)])


@case
def roboflow_masks(root):
    """x.jpg beside x_mask.png. Right: 60 images."""
    for i in range(60):
        put(root / f"train/p{i}_jpg.rf.ab{i}.jpg", i)
        put(root / f"train/p{i}_jpg.rf.ab{i}_mask.png", mask(i))
    return Want(root, 60, [])


@case
def images_and_masks_folders(root):
    """Right: 60 images and no classes. Not the classes images and masks."""
    for i in range(60):
        put(root / f"images/{i}.jpg", i)
        put(root / f"masks/{i}.png", mask(i))
    return Want(root, 60, [])


@case
def controlnet_folder(root):
    """A table with a column for the image and one for its condition. Right: only the images that it names."""
    rows = []
    for i in range(60):
        put(root / f"images/{i}.png", i)
        put(root / f"conditioning_images/{i}.png", mask(i))
        rows.append(
            {"file_name": f"images/{i}.png", "conditioning_file_name": f"conditioning_images/{i}.png", "text": f"t{i}"}
        )
    put(root / "metadata.jsonl", "\n".join(map(json.dumps, rows)))
    return Want(root, 60, [])


@case
def kaggle_train_images_test_images(root):
    """Right: train_images is the training split. The test images are neither trained on nor a class."""
    for i in range(60):
        put(root / f"train_images/{i}.png", i)
    for i in range(20):
        put(root / f"test_images/{i}.png", i)
    return Want(root, 60, [])


@case
def prefixed_splits_hide_classes(root):
    """seg_train/seg_train/<class> beside seg_test/seg_test/<class>. Right: 60 images in the three classes."""
    for i in range(60):
        put(root / f"seg_train/seg_train/{NAMES[i % 3]}/{i}.jpg", i)
    for i in range(21):
        put(root / f"seg_test/seg_test/{NAMES[i % 3]}/{i}.jpg", i)
    return Want(root, 60, list(NAMES))


@case
def splits_inside_classes(root):
    """<class>/train and <class>/test. Right: the test images are left out."""
    for i in range(60):
        put(root / f"{NAMES[i % 3]}/train/{i}.jpg", i)
    for i in range(21):
        put(root / f"{NAMES[i % 3]}/test/{i}.jpg", i)
    return Want(root, 60, list(NAMES))


@case
def classes_repeated_in_a_subfolder(root):
    """The classes, and a second copy of them one level down. Right: no fourth class made of copies."""
    for top in ("", "insects/"):
        for i in range(60):
            put(root / f"{top}{NAMES[i % 3]}/{i}.jpg", i)
    return Want(root, 60, list(NAMES), or_refuses="(?i)cop|duplic|twice|depth")


@case
def img2dataset_files(root):
    """00000/, 00001/, ... hold consecutive images. Right: no classes."""
    _download(root, "files")
    return Want(root, 60, [])


@case
def one_overview_image_in_the_root(root):
    """Class folders, and one overview beside them. Right: the three classes, without the overview."""
    for i in range(60):
        put(root / f"{NAMES[i % 3]}/{i}.png", i)
    put(root / "overview.png", 0)
    return Want(root, 60, list(NAMES))


@case
def kaggle_train_csv(root):
    """train.csv has id,label, without extensions. Right: three classes."""
    for i in range(60):
        put(root / f"train/{i:04x}.jpg", i)
        put(root / f"test/{i + 99:04x}.jpg", i)
    put(root / "train.csv", "id,label\n" + "".join(f"{i:04x},{NAMES[i % 3]}\n" for i in range(60)))
    return Want(root, 60, list(NAMES))


@case
def kaggle_table_renamed(root):
    """The table is renamed. Right: ids without extension or folder still match."""
    for i in range(60):
        put(root / f"train/a{i:04x}.jpg", i)
    put(root / "metadata.csv", "id,label\n" + "".join(f"a{i:04x},{NAMES[i % 3]}\n" for i in range(60)))
    return Want(root, 60, list(NAMES))


@case
def kaggle_column_renamed_too(root):
    """The column id is renamed too. Right: unique stems match."""
    for i in range(60):
        put(root / f"a{i:04x}.jpg", i)
    put(root / "metadata.csv", "file_name,label\n" + "".join(f"a{i:04x},{NAMES[i % 3]}\n" for i in range(60)))
    return Want(root, 60, list(NAMES))


@case
def celeba_attribute_table(root):
    """Right: data.label_column finds its column in the table that is there, or the refusal names that table."""
    for i in range(60):
        put(root / f"faces/faces/{i:06}.jpg", i)
    put(
        root / "list_attr.csv", "image_id,Hat,Smiling\n" + "".join(f"{i:06}.jpg,1,{i % 2 * 2 - 1}\n" for i in range(60))
    )
    return Want(root, 60, settings=["data.label_column=Smiling"], or_refuses=r"list_attr\.csv")


@case
def metadata_parquet(root):
    """`datasets` reads metadata.parquet as it does metadata.csv. Right: three classes."""
    for i in range(60):
        put(root / f"{i}.png", i)
    parquet_of(
        root / "metadata.parquet",
        {"file_name": [f"{i}.png" for i in range(60)], "label": [NAMES[i % 3] for i in range(60)]},
    )
    return Want(root, 60, list(NAMES))


@case
def unrelated_metadata_csv(root):
    """Class folders, and a metadata.csv about something else. Right: the folders, or a refusal with a way to them."""
    for i in range(60):
        put(root / f"{NAMES[i % 3]}/{i}.png", i)
    put(root / "metadata.csv", "image_id,camera\n" + "".join(f"{i},c{i % 2}\n" for i in range(60)))
    return Want(root, 60, list(NAMES), or_refuses=r"\bdata\.\w+|(?i:remove|rename)")


@case
def worded_dots_in_shard_keys(root):
    """p1_jpg.rf.<hash>.jpg with .cls beside it. Right: three classes."""
    tar_of(
        root / "0.tar",
        [
            (f"p{i}_jpg.rf.ab{i}.{s}", c)
            for i in range(60)
            for s, c in (("jpg", encoded(pixels(i), "jpeg")), ("cls", str(i % 3)))
        ],
    )
    return Want(root, 60, ["0", "1", "2"])


@case
def shard_with_named_members(root):
    """s.input.png and s.output.cls, as WebDataset's own examples write them. Right: three classes."""
    tar_of(
        root / "0.tar",
        [
            (f"s{i:04}.{s}", c)
            for i in range(60)
            for s, c in (("input.png", encoded(pixels(i))), ("output.cls", str(i % 3)))
        ],
    )
    return Want(root, 60, ["0", "1", "2"])


@case
def cached_latents_beside_jpegs(root):
    """Another trainer left x.npz, with float latents [4, h, w], beside each smaller x.jpg. Right: the 60 images."""
    for i in range(60):
        put(root / f"{i}.jpg", i)
        latents = np.random.default_rng(i).normal(size=(4, 8, 8)).astype(np.float32)
        np.savez(root / f"{i}.npz", latents=latents, original_size=[16, 16], crop_ltrb=[0, 0, 16, 16])
    return Want(root, 60, [])


@case
def stale_zip_beside_a_curated_folder(root):
    """The user unzips in place and deletes a quarter of the images. Right: the 45 that are left."""
    with zipfile.ZipFile(root / "archive.zip", "w") as archive:
        for i in range(60):
            archive.writestr(f"{i}.png", encoded(pixels(i)))
    for i in range(45):
        put(root / f"{i}.png", i)
    return Want(root, 45, [])


@case
def larger_zip_without_images(root):
    """Pictures beside a larger annotations.zip. Right: the images. Not "holds no images"."""
    for i in range(60):
        put(root / f"images/{i}.jpg", i)
    with zipfile.ZipFile(root / "annotations.zip", "w") as archive:
        archive.writestr("boxes.json", "0" * 200_000)
    return Want(root, 60, [])


@case
def plus_minus_one_attribute(root):
    """A yes/no column of 1 and -1. Right: two classes and all 60 images."""
    for i in range(60):
        put(root / f"{i:06}.jpg", i)
    put(
        root / "metadata.csv", "file_name,Hat,Smiling\n" + "".join(f"{i:06}.jpg,1,{i % 2 * 2 - 1}\n" for i in range(60))
    )
    return Want(root, 60, ["-1", "1"], ["data.label_column=Smiling"])


@case
def years_as_labels(root):
    """Right: three classes, as folders with those names give. Not 2,022."""
    for i in range(60):
        put(root / f"{i}.png", i)
    put(root / "metadata.csv", "file_name,label\n" + "".join(f"{i}.png,{2019 + i % 3}\n" for i in range(60)))
    return Want(root, 60, ["2019", "2020", "2021"])


@case
def decomposed_class_folders(root):
    """Folders as macOS names them. Right: the classes are spelled as a keyboard types them."""
    for i in range(60):
        put(root / _nfd(("bière", "café", "thé")[i % 3]) / f"{i}.png", i)
    return Want(root, 60, ["bière", "café", "thé"], ["data.classes=bière,café,thé"])


@case
def img2dataset_parquet_with_failed_rows(root):
    """A quarter of the rows are failed downloads, with a null image. Right: the other 45."""
    _download(root, "parquet", failed=(1, 5, 9, 13, 17))
    return Want(root, 45, [])


@case
def cifar_python_archive(root):
    """The archive that NVIDIA's instructions start from. Right: read it, or name CIFAR and where else to get it."""
    members = [
        ("cifar-10-batches-py/data_batch_1", pickle.dumps(_batch(), 2)),
        ("cifar-10-batches-py/readme.html", "x"),
    ]
    tar_of(root / "cifar-10-python.tar.gz", members)
    return Want(root / "cifar-10-python.tar.gz", 60, or_refuses="uoft-cs|(?i:pickle)")


@case
def flat_rows_npz(root):
    """Downsampled ImageNet: `data` [N, 3072] and `labels` from 1. Right: read it, or say to reshape it."""
    root.mkdir(parents=True, exist_ok=True)
    np.savez(
        root / "train_data_batch_1.npz",
        data=_batch()[b"data"],
        labels=[1 + i % 3 for i in range(60)],
        mean=np.zeros(3072),
    )
    return Want(root, 60, or_refuses=r"(?i)reshape|\[N, H, W")


@case
def one_rgba_array_for_each_image(root):
    """x.npy is one image [H, W, 4]. Right: 60 images, or a refusal. Not 960 strips of 16×4."""
    root.mkdir(parents=True, exist_ok=True)
    for i in range(60):
        np.save(root / f"{i}.npy", np.dstack([pixels(i), np.full((16, 16), 255, np.uint8)]))
    return Want(root, 60, [], or_refuses=r"(?i)axes|shape|channel")


@case
def float_rgb_tiffs(root):
    """Right: read them. Not 'not an image'."""
    for i in range(60):
        tiff(root / f"{i}.tif", (pixels(i) / 255).astype(np.float32), photometric="rgb")
    return Want(root, 60)


@case
def multiband_tiffs(root):
    """Thirteen 16-bit bands. Right: read them, or say that this kind of TIFF is not read."""
    for i in range(60):
        tiff(
            root / f"{i}.tif", np.zeros((16, 16, 13), np.uint16) + 900, photometric="minisblack", planarconfig="contig"
        )
    return Want(root, 60, or_refuses="TIFF|band")


@case
def multipage_tiff_stacks(root):
    """Three stacks of 20 slices. Right: 60 images."""
    for k in range(3):
        tiff(root / f"{k}.tif", np.stack([pixels(i)[..., 1] for i in range(20)]), photometric="minisblack")
    return Want(root, 60)


@case
def unread_files_among_images(root):
    """Most of the set is DICOM. Right: a note that 50 files were passed over."""
    for i in range(10):
        put(root / f"{i}.png", i)
    for i in range(50):
        put(root / f"{i}.dcm", bytes(128) + b"DICM" + bytes(999))
    return Want(root, 10, must_say="dcm")


@case
def git_lfs_pointers(root):
    """A clone made without Git LFS. Right: a refusal that says so."""
    put(
        root / "data/train-0.parquet",
        "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 99999\n",
    )
    return Want(root, must_say="(?i)lfs", refused=True)


@case
def pack_of_nothing(root):
    """The only image is large and cut short. Right: status 2. Not status 0 and a .npz file without arrays."""
    put(root / "0.jpg", encoded(pixels(0, 1100), "jpeg")[:400_000])
    return Want(root, refused=True)


@case
def kaggle_nested_train_train(root):
    for i in range(60):
        put(root / f"train/train/{NAMES[i % 3]}/{i}.jpg", i)
        put(root / f"test/test/{i}.jpg", i)
    return Want(root, 60, list(NAMES))


@case
def dataset_inside_itself(root):
    for top in ("", "scans/"):
        for i in range(60):
            put(root / f"{top}train/{NAMES[i % 3]}/{i}.jpg", i)
            put(root / f"{top}test/{NAMES[i % 3]}/{i}.jpg", i)
    return Want(root, 60, list(NAMES))


@case
def bool_attribute_parquet(root):
    parquet_of(root / "data/train-0.parquet", {"image": cells(), "Smiling": [i % 2 == 0 for i in range(60)]})
    return Want(root, 60, ["0", "1"], ["data.label_column=Smiling"])


@case
def img2dataset_tars(root):
    _download(root, "tar")
    return Want(root, 60, [])


@case
def nvidia_zip_unlabelled(root):
    root.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(root / "set.zip", "w") as archive:
        for i in range(60):
            archive.writestr(f"{i // 20:05}/img{i:08}.png", encoded(pixels(i)))
        archive.writestr("dataset.json", '{"labels": null}')
    return Want(root / "set.zip", 60, [])


@case
def roboflow_folders(root):
    for split, count in (("train", 60), ("valid", 12), ("test", 6)):
        for i in range(count):
            put(root / f"{split}/{NAMES[i % 3]}/p{i}_jpg.rf.{i * 7919:032x}.jpg", i)
    put(root / "README.roboflow.txt", "export")
    return Want(root, 60, list(NAMES), ["data.validation=valid"])


@case
def roboflow_yolo(root):
    for split, count in (("train", 60), ("valid", 12), ("test", 6)):
        for i in range(count):
            put(root / f"{split}/images/p{i}_jpg.rf.{i * 7919:032x}.jpg", i)
            put(root / f"{split}/labels/p{i}_jpg.rf.{i * 7919:032x}.txt", "0 .5 .5 .1 .1")
    put(root / "data.yaml", "nc: 1")
    return Want(root, 60, [])


@case
def captions_beside_images(root):
    for i in range(60):
        put(root / f"img/10_thing/{i}.png", i)
        put(root / f"img/10_thing/{i}.txt", "a caption")
        put(root / f"img/10_thing/{i}.caption", "a caption")
    return Want(root, 60, [])


@case
def zip_beside_its_contents(root):
    root.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(root / "archive.zip", "w") as archive:
        for i in range(60):
            put(root / f"{NAMES[i % 3]}/{i}.jpg", i)
            archive.write(root / f"{NAMES[i % 3]}/{i}.jpg", f"{NAMES[i % 3]}/{i}.jpg")
    return Want(root, 60, list(NAMES))


@case
def parquet_all_minus_one(root):
    parquet_of(root / "data/train-0.parquet", {"image": cells(), "label": [i % 3 for i in range(60)]}, {"label": NAMES})
    parquet_of(root / "data/test-0.parquet", {"image": cells(30), "label": [-1] * 30}, {"label": NAMES})
    return Want(root, 30, [], ["data.split=test"])


@case
def parquet_two_image_columns(root):
    masks = [{"bytes": mask(i), "path": None} for i in range(60)]
    parquet_of(root / "data/train-0.parquet", {"image": cells(), "conditioning_image": masks, "text": ["t"] * 60})
    return Want(root, 60, [], or_refuses=r"data\.column")


@case
def parquet_img_fine_coarse(root):
    labels = {"fine_label": [i % 3 for i in range(60)], "coarse_label": [0] * 60}
    parquet_of(root / "train-0.parquet", {"img": cells(), **labels}, {"fine_label": NAMES, "coarse_label": ["insect"]})
    return Want(root, 60, list(NAMES), or_refuses=r"data\.label_column")


@case
def parquet_labels_are_lists_of_ids(root):
    """`labels` is a list of ids of varying length. Right: read as unlabelled."""
    parquet_of(root / "train-0.parquet", {"image": cells(), "labels": [list(range(1 + i % 3)) for i in range(60)]})
    return Want(root, 60, [])


@case
def metadata_beside_zip(root):
    root.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(root / "images.zip", "w") as archive:
        for i in range(60):
            archive.writestr(f"x_train_{i}.jpg", encoded(pixels(i), "jpeg"))
    put(
        root / "metadata.jsonl",
        "\n".join(json.dumps({"file_name": f"x_train_{i}.jpg", "label": NAMES[i % 3]}) for i in range(60)),
    )
    return Want(root, 60, list(NAMES))


@case
def split_words_in_image_names(root):
    for i, name in enumerate(["train", "a train", "test tubes", *map(str, range(57))]):
        put(root / f"{name}.png", i)
    return Want(root, 60, [])


@case
def one_array_for_each_image(root):
    """x.npy is one image [H, W, 3]. Right: 60 images."""
    root.mkdir(parents=True, exist_ok=True)
    for i in range(60):
        np.save(root / f"{i}.npy", pixels(i))
    return Want(root, 60, [], or_refuses=r"(?i)stack|\[N, H, W")


@case
def float_tiffs_zero_to_one(root):
    for i in range(60):
        tiff(root / f"{i}.tif", RAMP.astype(np.float32))
    return Want(root, 60, levels=[(120, 135)])


@case
def numbered_folders_from_zero(root):
    for i in range(60):
        put(root / f"{i % 12}/{i}.png", i)
    return Want(root, 60, [str(k) for k in range(12)])


@case
def numbered_folders_from_one(root):
    """Folders 1, 2, 3. Right: each image keeps its folder's name, and `class_labels=[1]` is not the folder 2."""
    for i in range(60):
        put(root / f"{1 + i % 3}/{i}.png", i)
    return Want(root, 60, ["1", "2", "3"])


@case
def stated_classes_in_another_order(root):
    for i in range(60):
        put(root / f"{NAMES[i % 3]}/{i}.png", i)
    return Want(root, 60, ["fly", "ant", "bee"], ["data.classes=fly,ant,bee"])


@case
def stated_count_with_folders_from_one(root):
    for i in range(60):
        put(root / f"{1 + i % 3}/{i}.png", i)
    return Want(root, 60, None, ["data.classes=3"], or_refuses="classes")


@case
def symlinked_images(root):
    for i in range(60):
        put(root / f"store/other/{i}.png", i)
        (root / f"set/{NAMES[i % 3]}").mkdir(parents=True, exist_ok=True)
        (root / f"set/{NAMES[i % 3]}/{i}.png").symlink_to(f"../../store/other/{i}.png")
    return Want(root / "set", 60, list(NAMES))


@case
def symlinked_splits(root):
    for i in range(60):
        put(root / f"store/a/{NAMES[i % 3]}/{i}.png", i)
        put(root / f"store/b/{NAMES[i % 3]}/{i}.png", i)
    (root / "set").mkdir()
    (root / "set/train").symlink_to("../store/a")
    (root / "set/val").symlink_to("../store/b")
    return Want(root / "set", 60, list(NAMES))


@case
def hub_cache_snapshot(root):
    parquet_of(root / "blobs/0a1b", {"image": cells(), "label": [i % 3 for i in range(60)]}, {"label": NAMES})
    (root / "snapshots/abc/data").mkdir(parents=True)
    (root / "snapshots/abc/data/train-00000-of-00001.parquet").symlink_to("../../../blobs/0a1b")
    put(
        root / "blobs/ff",
        "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: data/train-*\n---\n",
    )
    (root / "snapshots/abc/README.md").symlink_to("../../blobs/ff")
    return Want(root / "snapshots/abc", 60, list(NAMES))


@case
def decomposed_file_names(root):
    for i in range(60):
        put(root / _nfd(f"été {i}.png"), i)
    put(root / "metadata.csv", "file_name,label\n" + "".join(f"été {i}.png,{NAMES[i % 3]}\n" for i in range(60)))
    return Want(root, 60, list(NAMES))


@case
def tiny_imagenet(root):
    for i in range(60):
        put(root / f"train/{NAMES[i % 3]}/images/{i}.JPEG", i)
        put(root / f"val/images/val_{i}.JPEG", i)
        put(root / f"test/images/test_{i}.JPEG", i)
    put(root / "val/val_annotations.txt", "".join(f"val_{i}.JPEG\t{NAMES[i % 3]}\t0\t0\t9\t9\n" for i in range(60)))
    return Want(root, 60, list(NAMES))


@case
def dots_in_shard_keys(root):
    tar_of(
        root / "0.tar",
        [
            (f"v1.0/22.{i:02} take 2.0.{s}", c)
            for i in range(60)
            for s, c in (("png", encoded(pixels(i))), ("cls", str(i % 3)))
        ],
    )
    return Want(root, 60, ["0", "1", "2"])


@case
def shard_with_left_and_right(root):
    tar_of(root / "0.tar", [(f"s{i:04}.{s}", encoded(pixels(i))) for i in range(60) for s in ("left.png", "right.png")])
    return Want(root, 60, or_refuses=r"data\.column")


@case
def grey_alpha_among_colour(root):
    for i in range(60):
        root.mkdir(exist_ok=True, parents=True)
        Image.fromarray(pixels(i)).convert(("RGB", "LA", "RGBA", "P", "L", "1")[i % 6]).save(root / f"{i}.png")
    return Want(root, 60, [])


@case
def continuous_labels(root):
    for i in range(60):
        put(root / f"f[{i}.0]_r[0].png", i)
    put(root / "dataset.json", json.dumps({"labels": [[f"f[{i}.0]_r[0].png", [i + 0.0, 0.5]] for i in range(60)]}))
    return Want(root, 60, [])


@case
def cats_and_dogs_by_file_name(root):
    for i in range(60):
        put(root / f"train/{NAMES[i % 3]}.{i}.jpg", i)
    return Want(root, 60, [])


@pytest.mark.parametrize("name", CASES)
def test_a_layout_is_read_as_it_is_meant(name, capsys):
    Path("data").mkdir()
    want, status = CASES[name](Path("data").resolve()), 0
    try:
        main(["data", "pack", str(want.source), "out.npz", *want.settings])
    except SystemExit as error:
        status = error.code
    said = capsys.readouterr().err
    assert re.search(want.must_say or "", said)
    if want.refused or (status == 2 and want.or_refuses):
        assert status == 2 and re.search(want.or_refuses or "", said) and not Path("out.npz").exists()
        return
    assert status == 0, said
    packed = np.load("out.npz")
    images, classes = packed["images"], [str(name) for name in packed.get("class_names", [])]
    assert want.count in (None, len(images))
    assert want.classes in (None, classes)
    assert want.channels in (None, images.shape[-1])
    assert int(images.max()) - int(images.min()) >= (want.contrast or 0)
    for mean, (low, high) in zip(images.mean((1, 2, 3)), cycle(want.levels or [(0, 255)])):
        assert low <= mean <= high
