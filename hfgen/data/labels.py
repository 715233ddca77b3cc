"""Finding the label column, and turning the values in it into classes."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from hfgen.config.settings import DataSettings
from hfgen.data.records import Label, Source
from hfgen.errors import UserError, did_you_mean, listing

MAX_CLASSES = 100_000

LABEL_COLUMNS = ("label", "labels", "class", "cls", "classid", "classname", "classlabel", "category", "target")


def plain(column: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", column.casefold())


def find_column(columns: Sequence[str], wanted: str, key: str, where: str) -> str:
    """The column that the setting `key` names."""
    matches = [wanted] if wanted in columns else [column for column in columns if plain(column) == plain(wanted)]
    if not matches:
        raise UserError(
            f"{key}={wanted}: {where} has no such column.{did_you_mean(wanted, columns)} It has {listing(columns, 20)}."
        )
    return matches[0]


def choose_label_column(
    columns: Sequence[str], settings: DataSettings, where: str, likely: Sequence[str] = ()
) -> str | None:
    """The column named in the settings, else one with a usual name, else the only one that is `likely`."""
    if settings.conditional is False:
        return None
    if settings.label_column:
        return find_column(columns, settings.label_column, "data.label_column", where)
    usual = [column for name in LABEL_COLUMNS for column in columns if plain(column) == name]
    if not usual and len(likely) > 1:
        raise UserError(
            f"{where} has several label columns: {listing(likely)}. "
            "Choose one with data.label_column, or none with data.conditional=false."
        )
    return next(iter(usual or likely), None)


def as_label(value: Any) -> Label:
    """A class id or name, a vector, or None for the marks of a missing label: nothing, NaN, −1, spreadsheet errors."""
    if isinstance(value, list) and value and all(isinstance(item, int | float) for item in value):
        return tuple(map(float, value)) if all(map(math.isfinite, value)) else None
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", " ".join(value.split())).strip("\0\u200b\u200e\u200f\ufeff")
        if re.fullmatch(r"|nan|NaN|NULL|#N/A|#[A-Z/0]+[!?]", text):
            return None
        if not re.fullmatch(r"-?\d{1,9}([.,]\d*)?([eE][-+]\d\d)?", text):
            return text
        label = as_label(float(text.replace(",", ".")))
        return None if label is None else str(label)
    if value is None or value != value:
        return None
    if isinstance(value, int | float) and value % 1 == 0:
        return int(value) if value >= 0 else None
    raise UserError(
        f"The label {str(value)[:40]} is not a class id, a class name or a list of numbers. "
        "Choose another data.label_column, or set data.conditional=false."
    )


def classes_of(labels: Iterable[Label]) -> list[str]:
    """Ids keep their value. Names are sorted, and those that differ only in case are one, in its commonest spelling.

    Among names, a number is a name like any other.
    """
    counts = Counter(label for label in labels if isinstance(label, int | str))
    if all(map(_is_id, counts)):
        return numbered(max((int(label) for label in counts), default=-1) + 1)
    spellings: dict[str, str] = {}
    for label, _ in counts.most_common():
        spellings.setdefault(str(label).casefold(), str(label))
    _check_count(len(spellings))
    return sorted(spellings.values(), key=str.casefold)


def note_unused(source: Source) -> list[str]:
    """A remark if some classes have no sample, as happens when ids do not start at 0."""
    if source.labels is None or not source.exact:
        return []
    ids = class_ids(source.classes, source.numbers)
    used = {find_id(ids, label) for label in source.labels}
    unused = [name for index, name in enumerate(source.classes) if index not in used]
    return [f"No sample has the class {listing(unused, 4)}, so the model will not learn it."] if unused else []


def same_classes(known: list[str], found: list[str], where: str) -> list[str]:
    if known and found and known != found:
        raise UserError(
            f"{where} has the classes {listing(found, 4)}, but the files before it have {listing(known, 4)}. "
            "Their ids would be confused. Use one of them, or set data.conditional=false."
        )
    return known or found


def numbered(count: int) -> list[str]:
    _check_count(count)
    return [str(index) for index in range(count)]


def stated_count(stated: Sequence[str]) -> int | None:
    """The number of classes, if `data.classes` gives that and not their names."""
    return int(stated[0]) if len(stated) == 1 and stated[0].isdecimal() else None


def apply_classes(source: Source, stated: list[str]) -> None:
    """Give `source` the classes of `data.classes`, and decide which numbered label stands for which."""
    count = stated_count(stated)
    names = stated if count is None else numbered(count)
    labels = {label for label in source.labels or () if isinstance(label, int | str)}
    numbers = sorted({int(label) for label in labels if _is_id(label)})
    words = {str(label).casefold() for label in labels if not _is_id(label)}
    if words and count == len(found := source.classes or classes_of(labels)):
        source.classes = found
        return
    are_folders = len(source.classes) == len(labels)  # numbers in a column are ids, which make a class 0 too
    source.classes = names
    if not numbers or words & {name.casefold() for name in names}:
        return
    if count is None and all(map(_is_id, names)) and set(numbers) <= set(map(int, names)):
        source.numbers = list(map(int, names))
    elif len(numbers) == len(names):
        source.numbers = numbers
    elif numbers[0] > 0 and numbers[-1] == len(names):
        source.numbers = list(range(1, len(names) + 1))
    elif numbers[-1] >= len(names) or (are_folders and numbers[0] > 0 and count is None):
        raise UserError(
            f"data.classes gives {len(names)} classes, but the data has the {len(numbers)} labels "
            f"{listing(map(str, numbers), 4)}, up to {numbers[-1]}. Give one name for each label, in order, "
            f"or one for each number from 0 to {numbers[-1]}."
        )
    if count is not None and source.numbers:
        source.classes = list(map(str, source.numbers))


def class_ids(classes: Sequence[str], numbers: Sequence[int] | None = None) -> dict[Label, int]:
    """The id of every label that a record may carry: a number, also as text, or a name, also in lower case."""
    ids = numbers or range(len(classes))
    by_number: list[Iterable[Label]] = [ids, map(str, ids)]
    by_name: list[Iterable[Label]] = [map(str.casefold, classes), classes]
    spellings = by_name + by_number if numbers else by_number + by_name  # the later ones win
    return {label: index for labels in spellings for index, label in enumerate(labels)}


def find_id(ids: dict[Label, int], label: Label) -> int | None:
    """`ids` is from `class_ids`. Letter case and leading zeros count only where they tell classes apart."""
    if label in ids or not isinstance(label, str):
        return ids.get(label)
    return ids.get(int(label) if _is_id(label) else label.casefold())


def _is_id(label: int | str) -> bool:
    return isinstance(label, int) or (label.isdecimal() and len(label) < 10)


def _check_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise UserError(
            f"The labels make {count:,} classes; the limit is {MAX_CLASSES:,}. "
            "Choose another data.label_column, or set data.conditional=false."
        )
