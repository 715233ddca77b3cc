"""Each sample's conditioning image: which of its companions that is, or which file of a second folder."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hfgen.config.settings import DataSettings
from hfgen.data import pixels
from hfgen.data.companions import is_condition
from hfgen.data.detection import detect
from hfgen.data.formats import images
from hfgen.data.labels import plain
from hfgen.data.pixels import Decoder
from hfgen.data.probing import choose_decoder, some_records
from hfgen.data.records import Block, Broken, Content, LazyRecords, Record, Source, fetch
from hfgen.data.sources import list_source
from hfgen.data.storage.files import File
from hfgen.errors import UserError, did_you_mean, listing

_MASK_COLOURS, _LOOKS = 32, 16
_DARK = 64
"""A mask whose values are all below this holds class ids, and is brightened."""


@dataclass(frozen=True)
class Partners:
    companion: str | None
    by_stem: dict[str, list[tuple[list[str], File]]]
    """Without a `companion`: the second folder's files, each with the folders that it lies in."""
    origin: str

    @classmethod
    def choose(cls, source: Source, settings: DataSettings) -> Self | None:
        """What the settings name, or else a companion whose name says that it is a condition or an input."""
        if settings.conditioning_source:
            return cls(None, _index(settings), settings.conditioning_source)
        wanted = settings.conditioning_column
        if wanted is None:
            names = [name for name in source.companions if is_condition(name)]
        else:
            spellings = {plain(wanted), plain(wanted).removesuffix("filename"), f"{plain(wanted)}s"}
            names = [name for name in source.companions if plain(name) in spellings]
            names = names or [name for name in source.companions if plain(name.partition(".")[0]) in spellings]
        if wanted and not names:
            raise UserError(
                f"data.conditioning_column={wanted}: {settings.source} has no such column or folder of images."
                f"{did_you_mean(wanted, source.companions)} Its companions: {listing(source.companions) or 'none'}."
            )
        if len(names) > 1:
            raise UserError(
                f"Each image of {settings.source} has several conditioning images. Set data.conditioning_column to "
                f"one of {listing(names)}, or set data.conditional=false."
            )
        return cls(names[0], {}, names[0]) if names else None

    def of(self, record: Record) -> Content:
        found = (record.companions or {}).get(self.companion) if self.companion else self._by_name(record.name)
        return Broken(record.name, f"it has no conditioning image in {self.origin}") if found is None else found

    def _by_name(self, name: str) -> File | None:
        """The file of the same stem whose folders end as the image's do."""
        of_a_row = re.search(r", row \d+ \((.*)\)$", name)
        *folders, stem = posixpath.splitext(of_a_row[1] if of_a_row else name)[0].split("/")
        matches = [
            (min(len(own), len(folders)), file)
            for own, file in self.by_stem.get(stem, ())
            if all(a == b for a, b in zip(reversed(own), reversed(folders), strict=False))
        ]
        best = [file for depth, file in matches if depth == max(depth for depth, _ in matches)]
        return best[0] if len(best) == 1 else None

    def find_missing(self, source: Source) -> None:
        """Count as broken the image files that have no partner, as reading them would. Refuse a shared partner."""
        for index, block in enumerate(source.blocks):
            records = block.read() if isinstance(block, images.ImageFiles) else ()
            owners: dict[str, str] = {}
            for row, record in enumerate(records):
                partner = self.of(record)
                if isinstance(partner, Broken) and (index, row) not in source.broken_rows:
                    source.broken.append(partner)
                    source.broken_rows.add((index, row))
                elif isinstance(partner, File) and not self.companion:
                    first = owners.setdefault(partner.name, record.name)
                    if first != record.name:
                        raise UserError(
                            f"{partner.name} in {self.origin} has the name of both {first} and {record.name}. "
                            "Give the conditioning images the same folders as the images."
                        )


@dataclass(frozen=True)
class _PartnerBlock:
    """A block with each record's conditioning image in place of its own."""

    block: Block
    partners: Partners

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def rows(self) -> int:
        return self.block.rows

    @property
    def size(self) -> int:
        return self.block.size

    def read(self) -> Sequence[Record]:
        records = self.block.read()
        return LazyRecords(len(records), lambda row: Record(records[row].name, self.partners.of(records[row])))


def choose_partner_decoder(source: Source, partners: Partners, settings: DataSettings, remote: bool) -> Decoder:
    """At the samples' size, with the channels and the range of values that the conditioning images have."""
    own = Source([_PartnerBlock(block, partners) for block in source.blocks], streamed=source.streamed)
    stated = {"channels": settings.conditioning_channels, "value_range": settings.conditioning_range}
    decoder = choose_decoder(own, settings.model_copy(update=stated | {"source": partners.origin}), remote)
    records = list(some_records(own, remote).values())
    found = [values for record in records[:: 1 + len(records) // _LOOKS] if (values := _colours(record)) is not None]
    if not found or max(map(len, found)) > _MASK_COLOURS:
        return decoder
    highest = max(int(values.max()) for values in found)
    if decoder.value_range is None and 0 < highest < _DARK:
        decoder = replace(decoder, value_range=(0.0, 1.0 if highest == 1 else 2.0 * highest), scales_bytes=True)
    return replace(decoder, nearest=True)


def _colours(record: Record) -> np.ndarray | None:
    """The distinct colours of an image at its own size; None if it is broken."""
    fetched = fetch(record)
    if not isinstance(fetched.content, bytes | np.ndarray):
        return None
    try:
        decoded = Decoder(*pixels.natural_shape(fetched.content))(fetched)
    except Exception:  # decoders fail on damaged files in every way there is
        return None
    if isinstance(decoded, Broken):
        return None
    values = decoded.reshape(-1, decoded.shape[2])
    return np.unique(values[:: 1 + len(values) // 2**14], axis=0)


def _index(settings: DataSettings) -> dict[str, list[tuple[list[str], File]]]:
    own = DataSettings(
        source=settings.conditioning_source, download=settings.download, retry_minutes=settings.retry_minutes
    )
    try:
        detected = detect(list_source(own).files, f"data.source={own.source}", own)
    except UserError as error:
        raise UserError(str(error).replace("data.source", "data.conditioning_source")) from None
    if detected.format is not images:
        raise UserError(f"data.conditioning_source={own.source} should hold image files, with the images' names.")
    shared = posixpath.commonpath([posixpath.dirname(file.name) for file in detected.files])
    by_stem = defaultdict(list)
    for file in detected.files:
        *folders, stem = posixpath.splitext(file.name[len(shared) :].lstrip("/"))[0].split("/")
        by_stem[stem].append((folders, file))
    return dict(by_stem)
