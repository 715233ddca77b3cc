"""Reading what goes with each sample: its captions, its conditioning image and its numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hfgen.config.conditions import MAX_CAPTION, Conditions
from hfgen.data import pixels
from hfgen.data.pairs import Partners
from hfgen.data.pixels import Decoder
from hfgen.data.records import Broken, Caption, Extras, Record, fetch
from hfgen.data.storage.files import File
from hfgen.errors import first_line
from hfgen.files import decode_text

PARTNER = "partner"
_CAPTION_BYTES = 2**20


def read_captions(caption: Caption) -> tuple[str, ...]:
    """Each on one line, and cut to its limit. A sample without one has the empty caption."""
    if isinstance(caption, File):
        if caption.size > _CAPTION_BYTES:
            raise ValueError(f"{caption.name} exceeds the limit of {_CAPTION_BYTES >> 20} MiB for a caption")
        caption = decode_text(caption.read(), caption.name)
    texts = (
        " ".join(text.split())[:MAX_CAPTION] for text in ((caption,) if isinstance(caption, str) else caption or ())
    )
    return tuple(text.encode(errors="replace").decode() for text in texts if text) or ("",)


def read_numbers(cells: Mapping[str, Any] | None) -> dict[str, float]:
    """By name. The numbers of a list are called `column[0]`, `column[1]` and so on."""
    numbers = {}
    for column, cell in (cells or {}).items():
        cell = cell.tolist() if hasattr(cell, "tolist") else cell
        is_list = isinstance(cell, list | tuple)
        for index, value in enumerate(cell if is_list else [cell]):
            numbers[f"{column}[{index}]" if is_list else column] = _number(value, column)
    return numbers


def _number(value: Any, column: str) -> float:
    text = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip().lower()
    try:
        number = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        shown = "missing" if value is None or not text else f"{text[:20]}, and not a number such as 1.5"
        raise ValueError(f"its {column} is {shown}")
    return number


@dataclass(frozen=True)
class ExtrasDecoder:
    """Decodes a record that `DataConditions.select` has given. It is small, since it is sent with every batch."""

    decoder: Decoder
    partner_decoder: Decoder | None
    number_count: int

    def __call__(self, record: Record) -> tuple[np.ndarray, Extras] | Broken:
        sample = self.decoder(record)
        if isinstance(sample, Broken):
            return sample
        try:
            numbers = tuple(read_numbers(record.numbers).values())
            if len(numbers) != self.number_count:
                raise ValueError(f"it has {len(numbers)} numbers, and the others have {self.number_count}")
            return sample, Extras(read_captions(record.caption), self._partner(record), numbers)
        except (ValueError, OSError) as error:
            return Broken(record.name, first_line(error))

    def _partner(self, record: Record) -> np.ndarray | None:
        if self.partner_decoder is None:
            return None
        partner = (record.companions or {})[PARTNER]
        if isinstance(partner, Broken):
            raise ValueError(
                partner.reason
                if partner.reason.startswith("it has no")
                else f"its conditioning image: {partner.reason}"
            )
        subject = f"its conditioning image {partner.name}" if isinstance(partner, File) else "its conditioning image"
        fetched = fetch(Record(record.name, partner))
        image = self.partner_decoder(fetched)
        if isinstance(image, Broken):
            raise ValueError(f"{subject} cannot be read: {image.reason}")
        assert isinstance(fetched.content, bytes | np.ndarray) and isinstance(record.content, bytes | np.ndarray)
        own = self.decoder.shape[1:] if self.decoder.latents else pixels.natural_shape(record.content)[1:]
        other = pixels.natural_shape(fetched.content)[1:]
        if not pixels.have_same_proportions(own, other):
            raise ValueError(f"it is {own[0]}×{own[1]}, but {subject} is {other[0]}×{other[1]}")
        return image


@dataclass(frozen=True)
class DataConditions:
    """Those that a dataset is read with."""

    described: Conditions
    """As far as the data decides them."""
    captions: tuple[str, ...]
    """Some from all over the data; none if captions are not read."""
    partners: Partners | None
    decoder: ExtrasDecoder

    def select(self, record: Record) -> Record:
        """The record with only what is to be read."""
        return record._replace(
            caption=record.caption if self.captions else None,
            companions={PARTNER: self.partners.of(record)} if self.partners else None,
            numbers=record.numbers if self.decoder.number_count else None,
        )


def fetch_all(record: Record) -> Record:
    """The record with no file left in it."""
    caption, partner = record.caption, (record.companions or {}).get(PARTNER)
    try:
        caption = read_captions(caption)
    except (ValueError, OSError) as error:
        return Record(record.name, Broken(record.name, first_line(error)))
    companions = None if partner is None else {PARTNER: fetch(Record(record.name, partner)).content}
    return fetch(record)._replace(caption=caption, companions=companions)


def files_of(record: Record) -> list[File]:
    parts = (record.content, record.caption, *(record.companions or {}).values())
    return [part for part in parts if isinstance(part, File)]
