"""Finding the label and caption columns, and turning labels into classes."""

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
CAPTION_COLUMNS = ("text", "caption", "prompt", "captions", "editprompt", "txt")
FOLDERS = "the folders"
"""As the origin of labels."""


class NumericLabelError(UserError):
    """A label column holds fractions or lists of integers, which make no classes."""


def plain(column: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", column.casefold())


def folded(name: str) -> str:
    """A class's name without case, and with its accents composed, as a keyboard types them."""
    return unicodedata.normalize("NFC", name).casefold()


def find_column(columns: Sequence[str], wanted: str, key: str, where: str) -> str:
    """The column that the setting `key` names."""
    matches = [wanted] if wanted in columns else [column for column in columns if plain(column) == plain(wanted)]
    if not matches:
        raise UserError(
            f"{key}={wanted}: {where} has no such column.{did_you_mean(wanted, columns)} It has {listing(columns, 20)}."
        )
    return matches[0]


def caption_column(columns: Sequence[str], wanted: str | None = None) -> str | None:
    names = (plain(wanted),) if wanted else CAPTION_COLUMNS
    return next((column for name in names for column in columns if plain(column) == name), None)


def choose_caption_column(columns: Sequence[str], settings: DataSettings, where: str) -> str | None:
    wanted = settings.caption_column
    return find_column(columns, wanted, "data.caption_column", where) if wanted else caption_column(columns)


def choose_number_columns(columns: Sequence[str], settings: DataSettings, where: str) -> tuple[str, ...]:
    return tuple(find_column(columns, name, "data.numeric_columns", where) for name in settings.numeric_columns or ())


def as_caption(value: Any) -> str | tuple[str, ...] | None:
    if isinstance(value, list):
        return tuple(text.strip() for text in value if isinstance(text, str)) or None
    return (value.strip() or None) if isinstance(value, str) else None


def choose_label_column(
    columns: Sequence[str], settings: DataSettings, where: str, likely: Sequence[str] = ()
) -> str | None:
    """The column named in the settings, else one with a usual name, else the only one that is `likely`."""
    if settings.conditional is False:
        return None
    if settings.label_column:
        return find_column(columns, settings.label_column, "data.label_column", where)
    taken = {plain(name) for name in (settings.caption_column or "", *(settings.numeric_columns or ()))}
    columns, likely = ([column for column in some if plain(column) not in taken] for some in (columns, likely))
    usual = [column for name in LABEL_COLUMNS for column in columns if plain(column) == name]
    likely = [column for column in likely if plain(column) not in CAPTION_COLUMNS]
    if not usual and len(likely) > 1:
        raise UserError(
            f"{where} has several label columns: {listing(likely)}. "
            "Choose one with data.label_column, or none with data.conditional=false."
        )
    return next(iter(usual or likely), None)


def as_label(value: Any) -> Label:
    """A class id or name, a vector, or None for the marks of a missing label: nothing, NaN, spreadsheet errors."""
    if isinstance(value, list) and value and all(isinstance(item, int | float) for item in value):
        return tuple(map(float, value)) if all(map(math.isfinite, value)) else None
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", " ".join(value.split())).strip("\0\u200b\u200e\u200f\ufeff")
        if re.fullmatch(r"|nan|NaN|NULL|#N/A|#[A-Z/0]+[!?]", text):
            return None
        if re.fullmatch(r"\d{1,3}( \d{3}){1,2}", text):
            return text.replace(" ", "")
        if re.fullmatch(r"[1-9]\d{0,2}[.,](?!000)\d{3}", text):
            raise UserError(f"The label {text} may be a fraction or thousands. Write class ids without separators.")
        if not re.fullmatch(r"-?\d{1,9}([.,]\d*)?([eE][-+]\d\d)?", text):
            return text
        label = as_label(float(text.replace(",", ".")))
        return None if label is None else str(label)
    if value is None or value != value:
        return None
    if isinstance(value, int | float) and value % 1 == 0:
        return int(value)
    raise (NumericLabelError if isinstance(value, float) else UserError)(
        f"The label {str(value)[:40]} is not a class id, a class name or a list of numbers. "
        "Choose another data.label_column, name its column in data.numeric_columns, or set data.conditional=false."
    )


def set_classes(source: Source, labels: Iterable[Label], names: Sequence[str] = ()) -> None:
    """Each label that occurs is a class, unless the data has `names` for the ids from 0.

    Numbers are sorted by value, and names by spelling. Names that differ only in case are one, spelled as most are.
    """
    counts = Counter(label for label in labels if isinstance(label, int | str))
    source.labels, source.numbers = set(counts), None
    if all(map(_is_id, counts)):
        numbers = _numbers(counts)
        if names:
            source.classes = [unicodedata.normalize("NFC", name) for name in names] if max([-1, *numbers]) >= 0 else []
            return
        source.classes = list(map(str, numbers))
        source.numbers = None if numbers == list(range(len(numbers))) else numbers
    else:
        spellings: dict[str, str] = {}
        for label, _ in counts.most_common():
            if str(label) != "-1":
                spellings.setdefault(str(label).casefold(), str(label))
        source.classes = list(names) or sorted(spellings.values(), key=str.casefold)
    _check_count(len(source.classes))


def _numbers(labels: Iterable[int | str], stated: Sequence[str] = ()) -> list[int]:
    """The numbered labels, in order. −1 marks a missing label, except beside 1 alone or other negative numbers."""
    numbers = sorted({int(label) for label in labels if _is_id(label)})
    is_missing = numbers[:1] == [-1] and numbers != [-1, 1] and "-1" not in stated
    return numbers[1:] if is_missing else numbers


def note_unused(source: Source) -> list[str]:
    """A remark if some of the named classes have no sample."""
    if source.labels is None or not source.exact:
        return []
    ids = class_ids(source.classes, source.numbers)
    used = {find_id(ids, label) for label in source.labels}
    unused = [name for index, name in enumerate(source.classes) if index not in used]
    return [f"No sample has the class {listing(unused, 4)}, so the model will not learn it."] if unused else []


def refuse_captions_as_classes(source: Source, column: str | None, count: int) -> None:
    if column and plain(column) in CAPTION_COLUMNS and 2 * len(source.classes) > count:
        raise UserError(
            f"data.label_column={column} holds captions: it would make {len(source.classes):,} classes of {count:,} "
            "images. To condition on them, leave the key out."
        )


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
    names = [unicodedata.normalize("NFC", name) for name in stated] if count is None else numbered(count)
    labels = {label for label in source.labels or () if isinstance(label, int | str)}
    numbers = _numbers(labels, names)
    words = {str(label).casefold() for label in labels if not _is_id(label)}
    if words and count == len(source.classes):
        return
    are_folders = source.label_origin == FOLDERS
    source.classes, source.numbers = names, None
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
    return isinstance(label, int) or (label.removeprefix("-").isdecimal() and len(label) < 10)


def _check_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise UserError(
            f"The labels make {count:,} classes; the limit is {MAX_CLASSES:,}. "
            "Choose another data.label_column, or set data.conditional=false."
        )
