"""Captions, conditioning images and numbers, from every form in which they are kept."""

import json
import shutil
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from hfgen import UserError
from hfgen.cli import main
from hfgen.data import in_memory
from hfgen.data.conditions import with_conditions
from hfgen.data.loader import Loader
from hfgen.data.scan import Scan
from support import shapes
from support.data import dataset, encode, put, write_tar
from support.shapes import caption, height, image, outline

COUNT = 15
ALL = range(COUNT)


def opened(source, **settings):
    return with_conditions(dataset(source, **settings))


def read(data):
    """By each sample's number."""
    samples = [sample for _, chunk in Scan(data).samples() for sample in chunk]
    return {next(n for n in ALL if (image(n) == sample.values).all()): sample.extras for sample in samples}


def columns():
    pictures = {"image": map(image, ALL), "conditioning_image": map(outline, ALL)}
    table = {name: [Image.fromarray(pixels) for pixels in own] for name, own in pictures.items()}
    return datasets.Dataset.from_dict(table | {"text": list(map(caption, ALL)), "height": list(map(height, ALL))})


def imagefolder():
    return shapes.write("data", COUNT), {}


def controlnet():
    for n in ALL:
        put(f"data/images/{n}.png", encode(image(n)))
        put(f"data/conditioning_images/{n}.png", encode(outline(n)))
    names = ({"image": f"images/{n}.png", "conditioning_image": f"conditioning_images/{n}.png"} for n in ALL)
    rows = (row | {"text": caption(n), "height": height(n)} for n, row in enumerate(names))
    put("data/train.jsonl", "\n".join(map(json.dumps, rows)))
    return "data", {}


def second_folder():
    for n in ALL:
        put(f"data/{n}.png", encode(image(n)))
        put(f"data/{n}.txt", f"\ufeff{caption(n)}\r\n")
        put(f"data/drawn/{n}.bmp", encode(outline(n, 16), "bmp"))
    put("data/sizes.csv", "file,height\n" + "".join(f"{n}.png,{height(n)}\n" for n in ALL))
    return "data", {"conditioning_source": "data/drawn"}


def second_archive():
    second_folder()
    shutil.make_archive("drawn", "zip", "data", "drawn")
    shutil.rmtree("data/drawn")
    return "data", {"conditioning_source": "drawn.zip", "workers": 1}


def parquet():
    table = columns().rename_columns({"conditioning_image": "before", "text": "title"})
    table.to_parquet("data.parquet")
    return "data.parquet", {"conditioning_column": "before", "caption_column": "title"}


def webdataset():
    members = {}
    for n in ALL:
        members |= {f"{n}.png": encode(image(n)), f"{n}.control.png": encode(outline(n))}
        members |= {f"{n}.txt": caption(n).encode(), f"{n}.json": json.dumps({"height": float(height(n))}).encode()}
    write_tar("data.tar", members.items())
    return "data.tar", {}


def arrays():
    stacks = {"images": list(map(image, ALL)), "inputs": list(map(outline, ALL))}
    np.savez("data.npz", **stacks, captions=list(map(caption, ALL)), height=list(map(height, ALL)))
    return "data.npz", {}


def assert_whole(data):
    found = read(data)
    assert sorted(found) == list(ALL) and list(data.info.conditions.number_names) == ["height"]
    for n, extras in found.items():
        assert extras.captions == (caption(n),) and extras.numbers == (height(n),)
        assert (extras.image == outline(n)[..., None]).all()
    assert data.settings.number_mean == [4] and data.settings.number_std == pytest.approx([2**0.5])


@pytest.mark.parametrize("form", [imagefolder, controlnet, second_folder, second_archive, parquet, webdataset, arrays])
def test_every_form_gives_each_image_its_own_conditions(form):
    source, settings = form()
    assert_whole(opened(source, numeric_columns=["height"], **settings))
    assert opened(source, conditional=False, column="image" if form is parquet else None).conditions is None


@pytest.mark.parametrize("is_table", [True, False])
def test_so_does_data_from_python(is_table):
    with in_memory.registered(columns() if is_table else list(columns())) as source:
        assert_whole(opened(source, numeric_columns=["height"]))


def test_so_does_a_stream_from_the_hub(hub):
    columns().to_parquet("data.parquet")
    hub.add("datasets", "me/pairs", {"train.parquet": Path("data.parquet").read_bytes()})
    assert_whole(opened("me/pairs", numeric_columns=["height"]))


@pytest.mark.parametrize("out", ["packed", "packed.npz"])
def test_a_pack_keeps_them_all(out):
    main(["data", "pack", shapes.write("data", COUNT), out, "data.numeric_columns=height"])
    assert_whole(data := opened(out))
    assert data.settings.conditions == ["labels", "captions", "image", "numbers"]


def test_a_pair_is_flipped_and_cropped_as_one():
    data = opened(shapes.write("data", COUNT), mirror=True, resolution=(8, 4))
    with Loader(data, 0, 2 * COUNT) as loader:
        (batch,) = islice(loader, 1)
    partners = np.stack([extras.image for extras in batch.extras])
    assert ((batch.samples.max(3, keepdims=True) > 127) == (partners > 127)).all()
    assert (partners[:, 0, 0] > 127).sum() == (partners[:, 0, -1] > 127).sum() == COUNT


def test_a_missing_partner_and_one_of_another_shape_are_named():
    source, settings = second_folder()
    Path("data/drawn/3.bmp").unlink()
    put("data/drawn/4.bmp", encode(np.zeros((8, 10), np.uint8), "bmp"))
    list(scan := Scan(opened(source, **settings)))
    assert {name: entry.reason for name, entry in scan.broken.items()} == {
        "3.png": "it has no conditioning image in data/drawn",
        "4.png": "it is 8×8, but its conditioning image 4.bmp is 8×10",
    }
    for path in Path("data/drawn").iterdir():
        path.rename(path.with_stem(f"other-{path.stem}"))
    with pytest.raises(UserError, match=r"0\.png: it has no conditioning image"):
        opened(source, **settings)


def test_a_partner_is_never_taken_from_another_folder_or_shared():
    for name in ("data/ant/1", "data/bee/1", "data/bee/2", "drawn/ant/1", "drawn/bee/2", "flat/1", "flat/2"):
        put(f"{name}.png", encode(image(0)))
    assert [entry.name for entry in opened("data", conditioning_source="drawn").source.broken] == ["bee/1.png"]
    with pytest.raises(UserError, match=r"both ant/1\.png and bee/1\.png"):
        opened("data", conditioning_source="flat")


def test_masks_are_used_only_if_named_and_their_ids_are_neither_blended_nor_black():
    for n in ALL:
        put(f"data/images/{n}.png", encode(image(n)))
        put(f"data/masks/{n}.png", encode(outline(n, 24) // 255 * 3))
    assert (plain := opened("data")).conditions is None and "data.conditioning_column" in plain.source.notes[-1]
    found = read(opened("data", conditioning_column="masks"))
    assert all((extras.image[..., 0] == 128 * (outline(n) > 0)).all() for n, extras in found.items())


def test_inspect_counts_missing_and_cut_captions_and_boxes_are_no_captions(capsys):
    for n in ALL:
        put(f"data/{n}.png", encode(image(n)))
        put(f"data/{n}.txt", {0: "", 1: "long " * 2000, 2: "café".encode("utf-16")}.get(n, caption(n)))
    main(["data", "inspect", "data", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["count"], report["captions_missing"], report["captions_cut"]) == (COUNT - 1, 1, 1)
    assert "2.txt is not UTF-8" in report["skipped"][0]["reason"]
    for n in ALL:
        put(f"data/{n}.txt", "0 0.5 0.5 0.25 0.25")
    assert opened("data").conditions is None


def test_multi_hot_labels_and_a_label_column_of_fractions_become_numbers():
    for n in ALL:
        put(f"data/{n}.png", encode(image(n)))
    put("data/metadata.csv", "file_name,odd,big\n" + "".join(f"{n}.png,{n % 2},{int(n > 7)}\n" for n in ALL))
    table = columns().select_columns("image").add_column("labels", [[0] * (n % 2) + [1] * (n > 7) for n in ALL])
    table.cast_column("labels", datasets.List(datasets.ClassLabel(names=["odd", "big"]))).to_parquet("tags.parquet")
    for data in (opened("data"), opened("tags.parquet")):
        assert data.info.conditions.number_names == ("odd", "big")
        assert all(extras.numbers == (n % 2, n > 7) for n, extras in read(data).items())
    put("data/metadata.csv", "file_name,size\n" + "".join(f"{n}.png,{n / 2}\n" for n in ALL))
    assert all(extras.numbers == (n / 2,) for n, extras in read(opened("data", label_column="size")).items())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"caption_column": "txet"}, "Did you mean text"),
        ({"conditioning_column": "depth"}, "no such column or folder"),
        ({"conditioning_source": "/no/where"}, r"data\.conditioning_source=/no/where does not exist"),
        ({"numeric_columns": ["text"]}, "its text is a .* box, and not a number"),
        ({"task": "upscale", "upscale": 3}, "does not divide"),
        ({"task": "colorize", "channels": 1}, "needs colour images"),
        ({"task": "inpaint", "conditional": False}, r"data\.conditions=image"),
        ({"conditions": ["numbers"]}, "has none"),
    ],
)
def test_a_condition_that_cannot_be_had_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        opened(shapes.write("data", COUNT), **settings)
