"""Small images with every kind of condition, which can each be told from the image itself."""

import json
from pathlib import Path

import numpy as np

from support import stand_ins
from support.data import encode, put

COLOURS = ("red", "green", "blue")


def image(number, side=8):
    """A bar on the left, whose colour and length follow from its number."""
    pixels = np.zeros((side, side, 3), np.uint8)
    pixels[: height(number) * side // 8, : side // 2, number % 3] = 255
    return pixels


def height(number):
    return 2 + number % 5


def caption(number):
    return f"a {COLOURS[number % 3]} box"


def outline(number, side=8):
    return image(number, side).max(2)


def write(folder, count=24, labels=True):
    """In the layout of an `imagefolder`."""
    rows = []
    for number in range(count):
        put(f"{folder}/images/{number}.png", encode(image(number)))
        put(f"{folder}/outlines/{number}.png", encode(outline(number)))
        row = {"file_name": f"images/{number}.png", "conditioning_image_file_name": f"outlines/{number}.png"}
        row |= {"text": caption(number), "height": height(number)}
        rows.append(row | ({"label": COLOURS[number % 3]} if labels else {}))
    put(f"{folder}/metadata.jsonl", "\n".join(map(json.dumps, rows)))
    return str(Path(folder).resolve())


def settings(folder):
    """Those of a run with classes, captions, pairs and numbers."""
    encoder = stand_ins.text_encoder(Path(folder, "encoder").resolve())
    source = {"data.source": write(Path(folder, "shapes")), "data.numeric_columns": ["height"]}
    return source | {"model.text_encoder": encoder, "model.text_length": 6}
