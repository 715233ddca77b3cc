import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from hfgen.data.pixels import Decoder, natural_shape
from hfgen.data.records import Broken, Record
from support.data import encode

RAMP = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)
COLOUR = np.dstack([RAMP, RAMP.T, 255 - RAMP])


def decode(content, channels=3, size=(8, 8), **options):
    return Decoder(channels, *size, **options)(Record("name", content))


def difference(actual, expected):
    return np.abs(actual.astype(int) - np.atleast_3d(expected)).max()


@pytest.mark.parametrize(
    ("content", "expected", "tolerance"),
    [
        pytest.param(encode(COLOUR, "bmp"), COLOUR, 0, id="bmp"),
        pytest.param(encode(COLOUR, "tiff", compression="tiff_lzw"), COLOUR, 0, id="tiff"),
        pytest.param(encode(COLOUR, "webp", lossless=True), COLOUR, 0, id="webp"),
        pytest.param(encode(COLOUR, "jpeg", quality=100, subsampling=0, progressive=True), COLOUR, 4, id="jpeg"),
        pytest.param(
            encode(COLOUR, "gif", save_all=True, append_images=[Image.new("RGB", (8, 8))]), COLOUR, 0, id="gif"
        ),
        pytest.param(encode(Image.fromarray(COLOUR).quantize(64)), COLOUR, 0, id="palette"),
        pytest.param(encode(Image.fromarray(COLOUR).convert("CMYK"), "jpeg", quality=100), COLOUR, 3, id="cmyk"),
        pytest.param(encode(RAMP), RAMP, 0, id="grey"),
        pytest.param(encode(RAMP > 100), 255 * (RAMP > 100), 0, id="1 bit"),
        pytest.param(encode(RAMP.astype(np.uint16) * 257), RAMP, 0, id="16-bit png"),
        pytest.param(encode(RAMP.astype(">u2") * 257, "tiff"), RAMP, 0, id="16-bit tiff"),
        pytest.param(encode(RAMP.astype(np.uint16) * 257, "ppm"), RAMP, 0, id="16-bit pgm"),
        pytest.param(encode(RAMP.astype(np.float32) / 255, "tiff"), RAMP, 0, id="float tiff"),
    ],
)
def test_formats_depths_and_modes(content, expected, tolerance):
    assert difference(decode(content), expected) <= tolerance


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, np.fliplr),
        (3, lambda x: np.rot90(x, 2)),
        (5, lambda x: x.swapaxes(0, 1)),
        (6, np.rot90),
        (8, lambda x: np.rot90(x, -1)),
    ],
)
@pytest.mark.parametrize("kind", ["png", "tiff", "jpeg"])
def test_images_stand_upright(orientation, stored, kind):
    upright, exif = RAMP[:4], Image.Exif()
    exif[0x0112] = orientation
    content = encode(
        np.ascontiguousarray(stored(upright)), kind, exif=exif, **{"quality": 100} if kind == "jpeg" else {}
    )
    assert natural_shape(content) == (1, 4, 8)
    assert difference(decode(content, 1, (4, 8)), upright) <= (2 if kind == "jpeg" else 0)


@pytest.mark.parametrize("background", [255, 0])
def test_transparency_is_blended_onto_the_background(background):
    alpha = RAMP.T[..., None] / 255
    for front in (COLOUR, RAMP[..., None]):
        blended = decode(encode(np.dstack([front, RAMP.T])), background=background)
        assert difference(blended, alpha * front + (1 - alpha) * background) <= 1
    keyed = decode(encode(Image.fromarray(RAMP).convert("P"), transparency=4), 1, background=background)
    assert keyed[0, :3, 0].tolist() == [0, background, 8]


def test_alpha_is_kept_on_request():
    assert difference(decode(encode(np.dstack([COLOUR, RAMP.T])), 4), np.dstack([COLOUR, RAMP.T])) == 0


def test_a_colour_profile_is_applied():
    """This profile is sRGB with red and green exchanged."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sGRB".encode("utf-16-be"))
    assert difference(decode(encode(COLOUR, icc_profile=swapped)), COLOUR[..., [1, 0, 2]]) <= 2
    assert difference(decode(encode(COLOUR, icc_profile=b"nonsense")), COLOUR) == 0


def test_the_centre_is_cropped_and_resized_with_lanczos():
    wide = np.random.default_rng(0).integers(0, 256, (16, 32, 3), dtype=np.uint8)
    assert difference(decode(encode(wide), size=(16, 16)), wide[:, 8:24]) == 0
    halved = np.asarray(Image.fromarray(wide).resize((16, 8), Image.Resampling.LANCZOS))
    assert difference(decode(encode(wide)), halved[:, 4:12]) == 0
    assert difference(decode(np.dstack([wide, wide]), 6), np.dstack([halved, halved])[:, 4:12]) == 0


def test_a_large_jpeg_is_decoded_small_without_changing_the_result():
    content = encode(Image.fromarray(COLOUR).resize((640, 480), Image.Resampling.BICUBIC), "jpeg", quality=95)
    full = decode(content, size=(480, 640))
    assert difference(decode(content, size=(16, 16)), decode(full, size=(16, 16))) <= 2


def claiming_size(side):
    png = encode(RAMP)
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (encode(COLOUR, "bmp")[:-40], "truncated"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not an image"),
        (claiming_size(17_000), "limit of 268,435,456 pixels"),
        (claiming_size(100_000), "limit of 268,435,456 pixels"),
    ],
)
def test_broken_images_give_a_reason(content, reason):
    result = decode(content)
    assert isinstance(result, Broken) and reason in result.reason


@pytest.mark.parametrize("kind", ["tiff", "jpeg"])
def test_a_large_sideways_image_gives_its_upright_size_unread(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert natural_shape(encode(Image.new("L", (1000, 1200)), kind, exif=exif)) == (1, 1000, 1200)
