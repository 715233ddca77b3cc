"""Images with more than 8 bits: one range for the set, and all bits kept."""

import sys

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image, ImageOps

from hfgen import HfgenError
from hfgen.cli import main
from hfgen.data.opening import open_dataset
from support.data import dataset, encode, image, numbers, put, read_all

RAMP = np.linspace(0, 1, 1024).reshape(32, 32)
TWELVE = (RAMP * 4095).round().astype(np.uint16)
COLOUR = np.dstack([TWELVE, TWELVE.T, 4095 - TWELVE])


def tiff(name, values, **options):
    tifffile.imwrite(put(f"data/{name}.tif", ""), values, **options)


WRITERS = {
    "png": lambda x: put("data/0.png", imagecodecs.png_encode(x)),
    "tiff": lambda x: tiff(0, x),
    "lzw tiff, big-endian": lambda x: tiff(0, x, compression="lzw", byteorder=">"),
    "float tiff": lambda x: tiff(0, x.astype(np.float64), photometric="rgb" if x.ndim == 3 else None),
    "signed tiff": lambda x: tiff(0, x.astype(np.int32), photometric="rgb" if x.ndim == 3 else None),
    "npz": lambda x: np.savez(put("data/0.npz", ""), x[None]),
    "parquet grid": lambda x: pq.write_table(pa.table({"grid": [x.tolist()]}), put("data/0.parquet", "")),
}


@pytest.mark.parametrize("stored", [TWELVE, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("kind", WRITERS)
def test_twelve_bits_are_all_kept(kind, stored):
    WRITERS[kind](stored)
    data = dataset("data")
    assert data.settings.value_range == (0, 4095)
    for opened in (data, open_dataset(data.settings)):
        np.testing.assert_allclose(read_all(opened)[0][0], np.atleast_3d(stored) * (255 / 4095), atol=1e-3)


@pytest.mark.parametrize("stored", [TWELVE, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("out", ["packed", "packed.npz"])
def test_packing_keeps_the_bits_and_the_range(stored, out):
    tiff(0, stored // 8)
    main(["data", "pack", "data", out, "data.value_range=0,4095"])
    np.testing.assert_allclose(read_all(dataset(out))[0][0], np.atleast_3d(stored // 8) * (255 / 4095), atol=3e-3)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ((RAMP * 1000).astype(np.uint16), (0, 1023)),
        ((RAMP * 16_000).astype(np.uint16), (0, 16_383)),
        ((RAMP * 2000 + 29_000).astype(np.uint16), (29_000, 31_000)),
        ((RAMP * 2500 - 1000).astype(np.int16), (-1000, 1500)),
        ((RAMP * 4e9).astype(np.uint32), (0, 2**32 - 1)),
        (RAMP.astype(np.float32) * 0.6, (0, 1)),
        (RAMP.astype(np.float32) / 1024, (0, 1 / 1024)),
        (np.where(RAMP == 1, 65_535, TWELVE).astype(np.uint16), (0, 4095)),
        (np.where(RAMP < 0.1, np.nan, RAMP).astype(np.float32), (0, 1)),
        (np.where(RAMP < 0.1, -3.4e38, RAMP).astype(np.float32), (0, 1)),
    ],
)
def test_the_range_that_is_found(stored, expected):
    tiff(0, stored)
    data = dataset("data")
    assert data.settings.value_range == expected
    assert np.isfinite(read_all(data)[0]).all()


def test_the_range_covers_a_file_that_the_probe_passes_over():
    for number in range(600):
        put(f"data/{number:03d}.png", encode(TWELVE[::8, ::8] * (3 if number == 301 else 1)))
    assert dataset("data").settings.value_range == (0, 3 * int(TWELVE[24, 24]))


def test_pixels_that_a_geotiff_marks_as_missing_are_black():
    tiff(0, np.where(RAMP > 0.5, -9999, RAMP * 2).astype(np.float32), extratags=[(42113, "s", 0, "-9999", True)])
    assert read_all(dataset("data"))[0][0, 16:].max() == 0
    assert dataset("data").settings.value_range == (0, 1)


def test_a_stated_range_is_a_window_also_on_bytes_unless_deeper_images_lie_among_them():
    put("data/0.png", encode(np.uint8(RAMP * 255)))
    assert np.array_equal(
        read_all(dataset("data", value_range=(0, 51)))[0][0, ..., 0], np.uint8(RAMP * 255).clip(0, 51) * 5
    )
    tiff(1, RAMP.astype(np.float32))
    eight, deep = read_all(dataset("data"))[0]
    assert np.abs(eight - deep).max() < 1


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_deep_images_are_resized_converted_and_blended_as_their_8_bit_twins(channels):
    stored = np.dstack([COLOUR, TWELVE // 2 + 2048]) * 16
    put("deep/0.png", imagecodecs.png_encode(stored))
    put("twin/0.png", encode((stored / 257).round().astype(np.uint8)))
    deep, twin = (read_all(dataset(name, channels=channels, resolution=(8, 12)))[0] for name in ("deep", "twin"))
    assert deep.dtype == np.float32 and np.abs(deep - twin).max() < 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_colour_tiff_stands_upright(orientation):
    for name, stored in (("deep", COLOUR[:8] // 17 * np.uint16(257)), ("twin", np.uint8(COLOUR[:8] // 17))):
        tiff(f"{name}/0", stored, extratags=[(274, "H", 1, orientation, True)])
    expected = ImageOps.exif_transpose(Image.open("data/twin/0.tif"))
    assert np.array_equal(read_all(dataset("data/deep"))[0][0], expected)


def test_pages_are_images_but_channels_and_thumbnails_are_not():
    stack = np.stack([image(number) for number in range(10)])
    with tifffile.TiffWriter(put("data/a.tif", "")) as writer:
        writer.write(stack, photometric="minisblack")
        writer.write(stack[0, ::2, ::2], subfiletype=1)
    assert numbers(read_all(dataset("data"))[0]) == [*range(10)]
    assert dataset("data", channels=10).info.count == 1
    tiff("a", stack.reshape(5, 2, 8, 8), imagej=True, metadata={"axes": "ZCYX"})
    assert np.array_equal(read_all(dataset("data"))[0], stack.reshape(5, 2, 8, 8).transpose(0, 2, 3, 1))


def test_without_tifffile_grey_is_read_and_the_rest_names_the_command(monkeypatch):
    tiff("grey/0", TWELVE)
    tiff("colour/0", COLOUR)
    tiff("pages/0", np.stack([TWELVE] * 5))
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert dataset("data/grey").settings.value_range == (0, 4095)
    for name in ("colour", "pages"):
        with pytest.raises(HfgenError, match="pip install tifffile"):
            dataset(f"data/{name}")
