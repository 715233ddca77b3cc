"""From an encoded image to the pixels that a viewer shows, at the size and channel count that training wants."""

import contextlib
import io
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from hfgen.data.depth import BYTES, Stored, ValueRange, own_range
from hfgen.data.formats import tiff
from hfgen.data.records import Broken, PackedLatents, Record
from hfgen.data.storage.files import LFS_POINTER, File
from hfgen.data.unpickling import read_npy
from hfgen.errors import first_line

MAX_PIXELS = 2**28
"""16,384 × 16,384, which is above any camera's."""

SUFFIXES = frozenset(
    "apng avif bmp dds dib gif heic heif ico j2k jfif jp2 jpe jpeg jpg jxl mpo pbm pcx pgm png pnm ppm psd qoi tga "
    "tif tiff webp".split()
)

_FORMATS = "PNG JPEG WEBP BMP GIF TIFF PPM AVIF HEIF JPEG2000 DIB QOI PSD DDS ICO PCX TGA".split()
_SIGNATURES = rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0{4}|....ftyp(avi|hei|mif)"
_TIFF_SIGNATURES = (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")
_BITS_TAG, _PHOTOMETRIC_TAG, _BANDS_TAG, _SIGN_TAG = 258, 262, 277, 339
_GREY_MODES = ("1", "L", "LA", "La")
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


class UnknownFormatError(ValueError):
    pass


@cache
def _formats() -> list[str]:
    """The formats to try. Those that Pillow hands to another program, such as EPS, are not among them."""
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    if Image.MAX_IMAGE_PIXELS:  # Pillow warns at this size and refuses at twice it
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    return [name for name in _FORMATS if name in Image.OPEN]


def has_signature(start: bytes) -> bool:
    """Whether a file that starts with these bytes is in one of the common formats."""
    return re.match(_SIGNATURES, start, re.DOTALL) is not None


def open_image(content: bytes) -> ImageFile.ImageFile:
    """Read the header only."""
    too_large = ValueError(f"it exceeds the limit of {MAX_PIXELS:,} pixels")
    try:
        image = Image.open(io.BytesIO(content), formats=_formats())
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        if content[4:10] in (b"ftyphe", b"ftypmi"):
            raise ValueError("HEIC images need `pip install pillow-heif`") from None
        if content.startswith(LFS_POINTER):
            raise ValueError("it is a Git LFS pointer; fetch the file with `git lfs pull`") from None
        raise UnknownFormatError("it is not an image in a known format" if content else "the file is empty") from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    return image


def load(content: bytes | np.ndarray) -> Image.Image | Stored:
    """An image of 8 bits with only its header read, or the values of any other."""
    if isinstance(content, np.ndarray):
        return Stored(content)
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        return Stored(channels_last(read_npy(io.BytesIO(content))))
    is_tiff = content.startswith(_TIFF_SIGNATURES)
    try:
        image = open_image(content)
    except UnknownFormatError:
        if not is_tiff:
            raise
        return tiff.read(content)
    if image.format == "JPEG":
        return image
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith(("I", "F")) and (tags.get(_BITS_TAG), tags.get(_SIGN_TAG, (1,))) != ((32,), (1,)):
        values = np.asarray(_upright(image))
        alpha = (values != image.info["transparency"]).astype(np.float32) if "transparency" in image.info else None
        values = tiff.without_no_data(values, tags.get(tiff.NO_DATA_TAG))
        return Stored(values[..., None], alpha, tags.get(_PHOTOMETRIC_TAG) == 0)
    if is_tiff:
        is_bytes = max(tags.get(_BITS_TAG, (1,))) <= 8 and set(tags.get(_SIGN_TAG, (1,))) == {1}
        has_all_bands = image.mode != "RGBX" and tags.get(_BANDS_TAG, 1) == len(image.getbands())
        return image if (is_bytes and has_all_bands) or _needs_conversion(image) else tiff.read(content)
    if image.format == "PNG" and image.tile[0].args in ("RGB;16B", "RGBA;16B") and not _needs_conversion(image):
        return _deep_png(content)
    return image


def channels_last(array: Any, channels: int | None = None) -> np.ndarray:
    """One image, [H, W], [H, W, C] or [C, H, W], as [H, W, C]. The channels are on the shorter of the outer axes."""
    if not (isinstance(array, np.ndarray) and array.ndim in (2, 3) and array.size and array.dtype.kind in "buif"):
        raise ValueError("it holds no grid of numbers, [H, W], [H, W, C] or [C, H, W]")
    is_first = array.ndim == 3 and array.shape[0] < array.shape[2] != channels and array.shape[2] > 4
    if is_first and array.shape[0] == array.shape[1] > 4:  # a small square of many bands
        is_first = False
    return np.atleast_3d(array.transpose(1, 2, 0) if is_first else array)


def _deep_png(content: bytes) -> Stored:
    """Pillow keeps one byte of each 16-bit colour value, so the file is decoded once for each byte."""
    high, low = open_image(content), open_image(content)
    low.tile = [tile._replace(args=str(tile.args).replace("16B", "16L")) for tile in low.tile]
    values = np.asarray(_upright(high), np.uint16) << 8 | np.asarray(_upright(low))
    return Stored(values[..., :3], values[..., 3] / 65_535 if values.shape[2] == 4 else None)


def _needs_conversion(image: Image.Image) -> bool:
    """Whether its colours are not sRGB. Pillow converts those, in 8 bits."""
    profile = image.info.get("icc_profile")
    return image.mode in ("CMYK", "LAB") or bool(
        profile and image.mode[:3] == "RGB" and _transform(profile, image.mode)
    )


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with contextlib.suppress(Exception):  # a viewer shows an image whose EXIF is damaged, too
        ImageOps.exif_transpose(image, in_place=True)
    return image


def natural_shape(content: bytes | np.ndarray) -> tuple[int, int, int]:
    """Channels (without alpha), height and width as a viewer shows them. Only small files are checked to their end."""
    image = load(content)
    if isinstance(image, Stored):
        height, width, channels = image.values.shape
        return channels, height, width
    if len(content) < 2**18 and image.width * image.height < 2**20:
        image.load()
    # Pillow gives a TIFF's size upright already.
    sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    height, width = image.size if sideways else image.size[::-1]
    palette = (image.getpalette() or []) if image.mode in ("P", "PA") else None
    grey = image.mode in _GREY_MODES or (palette is not None and palette[::3] == palette[1::3] == palette[2::3])
    return 1 if grey else 3, height, width


def have_same_proportions(size: Sequence[int], other: Sequence[int]) -> bool:
    """Whether one height and width is the other's at another scale, with its sides rounded."""
    if size[0] == other[0] or size[1] == other[1]:
        return tuple(size) == tuple(other)
    return abs(size[0] * other[1] - size[1] * other[0]) < max(*size, *other)


def is_grey(content: bytes) -> bool:
    """Whether red, green and blue are equal everywhere."""
    image = load(content)
    if not isinstance(image, Stored):
        image.draft(None, (256, 256))
    values = image.values if isinstance(image, Stored) else np.asarray(image.convert("RGB"))
    return bool((values == values[..., :1]).all())


@dataclass(frozen=True)
class Decoder:
    channels: int
    height: int
    width: int
    background: int = 255
    latents: PackedLatents | None = None
    value_range: ValueRange | None = None
    """For values that are not bytes. Without it, each such image is scaled on its own."""
    scales_bytes: bool = False
    """Whether `value_range` holds for bytes too."""
    is_deep: bool = False
    """Whether the set has more than 8 bits, so that samples are float32."""
    nearest: bool = False
    """Resize without blending colours, as a mask needs."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def __call__(self, record: Record) -> np.ndarray | Broken:
        """[H, W, C] from 0 for black to 255 for white, or packed latents as they are."""
        content = record.content
        if isinstance(content, Broken):
            return content
        assert not isinstance(content, File), "fetch the record first"
        try:
            if self.latents:
                return self.latents.read(content)
            image = load(content)
            if not isinstance(image, Stored) and self.scales_bytes:
                image = _as_stored(self._view(image))
            pixels = self._from_stored(image) if isinstance(image, Stored) else self._from_image(self._view(image))
            return pixels.astype(np.float32, copy=False) if self.is_deep else pixels
        except MemoryError:
            raise
        except Exception as error:  # decoders fail on damaged files in every way there is
            return Broken(record.name, first_line(error))

    def _view(self, image: Image.Image) -> Image.Image:
        """Upright, in sRGB, and in mode L, LA, RGB or RGBA."""
        if image.format in ("JPEG", "MPO"):  # skip the detail that the resize would discard
            image.draft(None, (3 * max(self.height, self.width),) * 2)
        profile = _upright(image).info.get("icc_profile")
        if image.mode == "CMYK" and profile:
            return _to_srgb(image, profile).convert("RGB")
        mode = ("L" if image.mode in _GREY_MODES else "RGB") + ("A" if image.has_transparency_data else "")
        image = image if image.mode == mode else image.convert(mode)
        return _to_srgb(image, profile) if profile and mode.startswith("RGB") else image

    def _from_image(self, image: Image.Image) -> np.ndarray:
        if self.channels > 4:
            raise ValueError(f"an image file has at most 4 channels, not {self.channels}")
        mode = ("L", "LA", "RGB", "RGBA")[self.channels - 1]
        if image.mode.endswith("A") and not mode.endswith("A"):
            backdrop = Image.new("RGBA", image.size, (*[self.background] * 3, 255))
            image = Image.alpha_composite(backdrop, image.convert("RGBA")).convert("RGB")
        image = self._fit(image)
        return np.asarray(image if image.mode == mode else image.convert(mode)).reshape(self.height, self.width, -1)

    def _from_stored(self, image: Stored) -> np.ndarray:
        is_bytes = image.values.dtype == np.uint8 and not self.scales_bytes
        if is_bytes and image.alpha is None and not image.white_is_zero:
            return self._from_array(image.values)
        levels = image.levels(BYTES if is_bytes else self.value_range or own_range(image))
        if image.alpha is not None:
            alpha = image.alpha[..., None].astype(np.float32)
            is_kept = self.channels in (2, 4)
            levels = np.dstack([levels, 255 * alpha]) if is_kept else alpha * levels + (1 - alpha) * self.background
        if not self.is_deep:
            return self._from_array(levels.round().astype(np.uint8))
        levels = self._with_channels(levels)
        return levels if levels.shape[:2] == (self.height, self.width) else self._fit_planes(levels).clip(0, 255)

    def _with_channels(self, levels: np.ndarray) -> np.ndarray:
        """For floats, the conversions that Pillow makes among L, LA, RGB and RGBA."""
        count = levels.shape[2]
        if count == self.channels:
            return levels
        if max(count, self.channels) > 4:
            raise ValueError(f"it has {count} channels, not {self.channels}")
        colours = levels[..., : 1 if count < 3 else 3]
        alpha = levels[..., -1:] if count in (2, 4) else np.full_like(levels[..., :1], 255)
        if self.channels < 3 and count >= 3:
            colours = colours @ _LUMA
        colours = np.broadcast_to(colours, (*levels.shape[:2], 1 if self.channels < 3 else 3))
        if self.channels in (2, 4):
            return np.dstack([colours, alpha])
        return colours * (alpha / 255) + self.background * (1 - alpha / 255)

    def _fit_planes(self, pixels: np.ndarray) -> np.ndarray:
        return np.dstack([np.asarray(self._fit(Image.fromarray(plane))) for plane in np.moveaxis(pixels, 2, 0)])

    def _from_array(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.shape == (self.height, self.width, self.channels):
            return pixels
        if pixels.shape[2] == self.channels:  # the channels need not be colours
            return self._fit_planes(pixels)
        if pixels.shape[2] > 4:
            raise ValueError(f"it has {pixels.shape[2]} channels, not {self.channels}")
        return self._from_image(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))

    def _fit(self, image: Image.Image) -> Image.Image:
        """The largest centred box of the right proportions, resized."""
        scale = min(image.width / self.width, image.height / self.height)
        width, height = (max(1, round(side * scale)) for side in (self.width, self.height))
        left, top = (image.width - width) // 2, (image.height - height) // 2
        method = Image.Resampling.NEAREST if self.nearest else Image.Resampling.LANCZOS
        return image.resize((self.width, self.height), method, (left, top, left + width, top + height))


def _as_stored(image: Image.Image) -> Stored:
    values = np.atleast_3d(np.asarray(image))
    return Stored(values[..., :-1], values[..., -1] / 255) if image.mode.endswith("A") else Stored(values)


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    transform = _transform(profile, image.mode)
    return image if transform is None else transform.apply(image)


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where there is nothing to do, or where a viewer would ignore the profile."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in ImageCms.getProfileDescription(source).lower():
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB" if mode == "CMYK" else mode)
    except (ImageCms.PyCMSError, OSError):
        return None
