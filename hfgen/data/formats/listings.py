"""What the tables beside image files say together: which images are in, and their splits, labels and captions."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from hfgen.config.settings import DataSettings
from hfgen.data import splits
from hfgen.data.companions import Pairs
from hfgen.data.formats.label_tables import NO_TABLE, Entry, Index, Rank, Table, normal_path
from hfgen.data.labels import as_caption, as_label, caption_column, find_column
from hfgen.data.records import Broken, Caption, Label, Source
from hfgen.data.splits import TRAIN
from hfgen.data.storage.files import File
from hfgen.errors import UserError, counted, listing


def splits_of(tables: list[Table], places: list[splits.Place]) -> list[str]:
    """The split of each image. One that a folder or any table holds out is held out, unless `data.labels` lists it."""
    in_split = [place.split for place in places]
    sayings: dict[int, dict[str, Table]] = defaultdict(dict)
    for table in tables:
        for entry in table.entries:
            if entry.image is not None and entry.split is not None:
                sayings[entry.image].setdefault(entry.split, table)
    is_settled = any(table.rank == Rank.STATED and _gives_splits(table) for table in tables)
    for image, said in sayings.items():
        said = {split: table for split, table in said.items() if table.rank == Rank.STATED} or said
        split = min(said, key=lambda name: (name == TRAIN, name))
        is_in_both = split != TRAIN and TRAIN in said and not any(table.has_split_column for table in said.values())
        # trainval.txt lists the validation images too.
        if is_in_both and not is_settled and "val" not in said[TRAIN].stem.lower():
            raise UserError(
                f"{said[TRAIN].name} and {said[split].name} both list {places[image].path}. "
                "Name the table of the training images in data.labels."
            )
        if in_split[image] not in ("validation", "test"):
            in_split[image] = split
    return in_split


@dataclass
class Listings:
    """The tables that list the images of one split."""

    tables: list[Table]
    index: Index
    settings: DataSettings

    @classmethod
    def of(cls, tables: list[Table], chosen: list[int], index: Index, settings: DataSettings) -> Self:
        images = set(chosen)
        tables = [table for table in tables if any(entry.image in images for entry in table.entries)]
        return cls([table for table in tables if table.rank == tables[0].rank or _gives_splits(table)], index, settings)

    def define_the_dataset(self, has_class_folders: bool) -> bool:
        """Beside class folders, a table that was only found and gives no splits may be about anything."""
        return any(table.rank < Rank.FOUND or _gives_splits(table) or not has_class_folders for table in self.tables)

    def select(self, chosen: list[int], pairs: Pairs, source: Source) -> list[int]:
        """The listed images, and those in folders that no table is about."""
        paths, listed, scopes = self.index.paths, set[int | None](), set()
        for table in self.tables:
            own = {entry.image for entry in table.entries}
            is_local = all(image is None or paths[image].startswith(table.folder) for image in own)
            scopes.add(table.folder if is_local else "")
            listed |= own if table.rank == self.tables[0].rank else set()
        beside = {other for own in self.companions(set(chosen)).values() for other in own.values()}
        unlisted = [image for image in chosen if image not in listed and image not in pairs.set_aside]
        dropped = {image for image in unlisted if paths[image].startswith(tuple(scopes))}
        if others := sorted(dropped - beside):
            names = listing((table.name for table in self.tables if table.rank == self.tables[0].rank), 2)
            source.left_out.append(f"{counted(len(others), 'image')} not listed in {names}, such as {paths[others[0]]}")
        kept = set(unlisted) - dropped
        return [image for image in chosen if image in listed or image in kept]

    def note_missing(self, nearby: list[File], source: Source) -> None:
        """A listed file that is absent is broken. In a table that was only found it is a gap, as after a download."""
        present = {normal_path(file.name).casefold() for file in nearby}
        for table in self.tables:
            rows = [entry for entry in table.entries if entry.image is None and entry.split in (None, source.split)]
            paths = (normal_path(posixpath.join(table.folder, entry.name)) for entry in rows if not _failed(entry))
            missing = [path for path in paths if path.casefold() not in present]
            if table.rank == Rank.USUAL:
                source.broken += [Broken(path, "the table lists it, but there is no such file") for path in missing]
            gaps = sum(map(_failed, rows)) + (0 if table.rank == Rank.USUAL else len(missing))
            if gaps:
                source.left_out.append(f"{counted(gaps, 'row')} of {table.name} without an image")

    def labels(self, images: Collection[int], folders: Mapping[int, str], source: Source) -> dict[int, Label]:
        """`folders` are the images' class folders, if they have any. Empty if the tables give no labels to use."""
        wanted, labels, origins = self.settings.label_column, dict[int, Label](), dict[int, str]()
        tables = [table for table in self.tables if table.has_column(wanted)] if wanted else self.tables
        if wanted and self.tables and not tables:
            find_column(self.tables[0].columns, wanted, "data.label_column", self.tables[0].name)
        for table in tables:
            if not labels or table.rank == tables[0].rank:
                self._add_labels(table, images, bool(folders), labels, origins, source)
        if all(label is None for label in labels.values()):
            return {}
        source.label_origin = listing(dict.fromkeys(origins.values()), 2)
        if folders and not wanted and tables[0].rank == Rank.FOUND:
            combined = {(folders.get(image), label) for image, label in labels.items()}
            if not len(combined) == len({name for name, _ in combined}) == len({label for _, label in combined}):
                raise UserError(
                    f"The folders and {source.label_origin} give different classes. "
                    f"Choose with data.labels={NO_TABLE} or data.labels={tables[0].name}."
                )
            return {}
        return labels

    def _add_labels(
        self,
        table: Table,
        images: Collection[int],
        has_folders: bool,
        labels: dict[int, Label],
        origins: dict[int, str],
        source: Source,
    ) -> None:
        column = table.label_column(self.settings, guess=not has_folders)
        cells = [entry.cells.get(column) for entry in table.entries] if column else table.one_hot_labels
        if cells is None:
            others = [name for name in table.columns if name != caption_column(table.columns)]
            if others and not has_folders and table is self.tables[0]:
                source.notes.append(f"data.label_column can name a column of {table.name}: {listing(others)}.")
            return
        is_optional = table.rank == Rank.FOUND and not self.settings.label_column
        own: dict[int, Label] = {}
        for entry, cell in zip(table.entries, cells, strict=True):
            if entry.image is None or entry.image not in images:
                continue
            try:
                label = as_label(cell)
                first = own.setdefault(entry.image, labels.get(entry.image, label))
                if str(first).casefold() != str(label).casefold():
                    raise UserError(f"{entry.name} has two labels, {first} and {label}. Keep one, or set data.labels.")
            except UserError as error:
                if not is_optional or entry.image in labels:
                    raise type(error)(f"{table.name}, line {entry.line}: {error}") from None
                source.notes.append(f"{table.name} gives no classes. Line {entry.line}: {error}")
                return
        labels |= own
        origins |= dict.fromkeys(own, f"the column {column} of {table.name}" if column else table.name)

    def captions(self, images: Collection[int], source: Source) -> dict[int, Caption]:
        """An image that is listed with several captions has them all."""
        texts: dict[int, list[str]] = defaultdict(list)
        wanted = self.settings.caption_column
        if wanted and self.tables and wanted != "txt" and not any(table.has_column(wanted) for table in self.tables):
            find_column(self.tables[0].columns, wanted, "data.caption_column", self.tables[0].name)
        for table in self.tables:
            column = caption_column([name for name in table.columns if name != self.settings.label_column], wanted)
            for entry in table.entries if column else ():
                caption = as_caption(entry.cells.get(column or ""))
                if caption and entry.image is not None and entry.image in images:
                    texts[entry.image] += [caption] if isinstance(caption, str) else caption
                    source.caption_origin = source.caption_origin or f"the column {column} of {table.name}"
        return {image: own[0] if len(own) == 1 else tuple(own) for image, own in texts.items()}

    def numbers(self, images: Collection[int], source: Source) -> dict[int, dict[str, Any]]:
        """The cells of `data.numeric_columns` or, without other labels, of a table of only yes-or-no columns."""
        wanted, found = self.settings.numeric_columns or [], defaultdict[int, dict[str, Any]](dict)
        if not wanted and not source.label_origin:
            wanted = next((table.multi_hot_columns for table in self.tables if table.multi_hot_columns), [])
        for name in wanted:
            tables = [table for table in self.tables if table.has_column(name)] or self.tables[:1]
            for table in tables:
                column = find_column(table.columns, name, "data.numeric_columns", table.name)
                for entry in (entry for entry in table.entries if entry.image in images and entry.image is not None):
                    found[entry.image][name] = entry.cells.get(column)  # type: ignore[index]
        source.number_columns = list(wanted) if found else []
        if found:
            source.notes = [note for note in source.notes if not note.startswith("data.label_column can name")]
        return dict(found)

    def companions(self, images: Collection[int]) -> dict[int, dict[str, int]]:
        """As in `datasets`, the column `NAME_file_name` gives the companion `NAME`."""
        found: dict[int, dict[str, int]] = defaultdict(dict)
        for table in self.tables:
            for column in table.companion_columns:
                for entry in table.entries:
                    other = self.index.find(str(entry.cells.get(column)), table.folder)
                    if entry.image is not None and entry.image in images and other is not None:
                        found[entry.image][column.removesuffix("_file_name")] = other
        return dict(found)


def _gives_splits(table: Table) -> bool:
    return table.has_split_column or table.split is not None


def _failed(entry: Entry) -> bool:
    return str(entry.cells.get("status")).startswith("failed")
