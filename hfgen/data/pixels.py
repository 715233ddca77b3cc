"""From an encoded image to the pixels that a viewer shows, at the size and channel count that training wants."""

import contextlib
import io
import re
import warnings
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from hfgen.data.records import Broken, PackedLatents, Record
from hfgen.errors import first_line

MAX_PIXELS = 2**28
"""16,384 × 16,384, which is above any camera's."""

SUFFIXES = frozenset(
    "apng avif bmp dds dib gif heic heif ico j2k jfif jp2 jpe jpeg jpg jxl mpo pbm pcx pgm png pnm ppm psd qoi tga "
    "tif tiff webp".split()
)

_FORMATS = "PNG JPEG WEBP BMP GIF TIFF PPM AVIF HEIF JPEG2000 DIB QOI PSD DDS ICO PCX TGA".split()
_SIGNATURES = rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0{4}|....ftyp(avi|hei|mif)"
_GREY_MODES = ("1", "L", "LA", "La", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")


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


def open_image(content: bytes) -> Image.Image:
    """Read the header only."""
    too_large = ValueError(f"it exceeds the limit of {MAX_PIXELS:,} pixels")
    try:
        image = Image.open(io.BytesIO(content), formats=_formats())
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        if content[4:10] in (b"ftyphe", b"ftypmi"):
            raise ValueError("HEIC images need `pip install pillow-heif`") from None
        raise ValueError("it is not an image in a known format" if content else "the file is empty") from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    return image


def natural_shape(content: bytes | np.ndarray) -> tuple[int, int, int]:
    """Channels (without alpha), height and width as a viewer shows them. Only small files are checked to their end."""
    if isinstance(content, np.ndarray):
        return content.shape[2], content.shape[0], content.shape[1]
    image = open_image(content)
    if len(content) < 2**18 and image.width * image.height < 2**20:
        image.load()
    # Pillow gives a TIFF's size upright already.
    sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    height, width = image.size if sideways else image.size[::-1]
    palette = (image.getpalette() or []) if image.mode in ("P", "PA") else None
    grey = image.mode in _GREY_MODES or (palette is not None and palette[::3] == palette[1::3] == palette[2::3])
    return 1 if grey else 3, height, width


@dataclass(frozen=True)
class Decoder:
    channels: int
    height: int
    width: int
    background: int = 255
    latents: PackedLatents | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def __call__(self, record: Record) -> np.ndarray | Broken:
        """uint8 [H, W, C], or packed latents as they are."""
        content = record.content
        try:
            if self.latents and isinstance(content, bytes | np.ndarray):
                return self.latents.read(content)
            if isinstance(content, bytes):
                return self._from_image(self._view(open_image(content)))
            if isinstance(content, np.ndarray):
                return self._from_array(content)
        except MemoryError:
            raise
        except Exception as error:  # decoders fail on damaged files in every way there is
            return Broken(record.name, first_line(error))
        assert isinstance(content, Broken), "fetch the record first"
        return content

    def _view(self, image: Image.Image) -> Image.Image:
        """Upright, 8 bits deep, in sRGB, and in mode L, LA, RGB or RGBA."""
        if image.format in ("JPEG", "MPO"):  # skip the detail that the resize would discard
            image.draft(None, (3 * max(self.height, self.width),) * 2)
        image.load()
        profile = image.info.get("icc_profile")
        with contextlib.suppress(Exception):  # a viewer shows an image whose EXIF is damaged, too
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = _to_eight_bits(image)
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

    def _from_array(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.shape == (self.height, self.width, self.channels):
            return pixels
        if pixels.shape[2] == self.channels:  # the channels need not be colours
            return np.dstack([np.asarray(self._fit(Image.fromarray(plane))) for plane in np.moveaxis(pixels, 2, 0)])
        if pixels.shape[2] > 4:
            raise ValueError(f"it has {pixels.shape[2]} channels, not {self.channels}")
        return self._from_image(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))

    def _fit(self, image: Image.Image) -> Image.Image:
        """The largest centred box of the right proportions, resized."""
        scale = min(image.width / self.width, image.height / self.height)
        width, height = (max(1, round(side * scale)) for side in (self.width, self.height))
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return image.resize(
            (self.width, self.height), Image.Resampling.LANCZOS, (left, top, left + width, top + height)
        )


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    peak = float(values.max())
    if image.mode == "F":
        white = 1 if peak < 2 else 255 if peak < 256 else max(peak, 65_535)
    else:
        white = 65_535 if peak <= 65_535 else 2**31 - 1
    grey = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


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
