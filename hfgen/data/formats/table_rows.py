"""The rows of a label table that is no CSV file with a header."""

import io
import json
import posixpath
import re
from collections.abc import Iterator

import pyarrow.parquet as pq

from hfgen.data import pixels
from hfgen.data.formats.columns import class_names, is_encoded
from hfgen.data.formats.delimited import Row
from hfgen.data.storage.files import File, suffix_of
from hfgen.files import decode_text


def headless_rows(text: str, second: str) -> Iterator[Row]:
    """Lines of a file's name and perhaps one value."""
    for number, line in enumerate(text.splitlines(), start=1):
        cells = re.split(r"\s*[,;\t]\s*|(?:(?<=\.\w{3})|(?<=\.\w{4}))\s+|\s+(?=-?\d+(?:\s|$))", line.strip())
        yield number, {"file_name": cells[0]} | ({second: cells[1]} if len(cells) == 2 else {})


def numbered_rows(file: File, nearby: list[File]) -> list[Row]:
    """CUB's `train_test_split.txt`, which gives the images by their numbers in `images.txt`."""
    if posixpath.basename(file.name) != "train_test_split.txt":
        return []
    wanted = file.name.replace("train_test_split", "images")
    texts = [decode_text(one.read(), one.name) for one in (file, *(other for other in nearby if other.name == wanted))]
    flags, *paths = (dict(line.split(maxsplit=1) for line in text.splitlines() if line.strip()) for text in texts)
    names = paths[0] if paths else {}
    return list(enumerate(({"file_name": names.get(key, key), "is_train": flag} for key, flag in flags.items()), 1))


def parquet_rows(file: File) -> Iterator[Row]:
    with file.open() as stream:
        parquet = pq.ParquetFile(stream)
        schema = parquet.schema_arrow
        columns = [f"{one.name}.path" if is_encoded(one.type) else one.name for one in schema]
        rows = parquet.read(columns).to_pylist()
    names = class_names(schema)
    for number, cells in enumerate(rows, start=1):
        ids = {column: cells[column] for column in names if isinstance(cells.get(column), int)}
        yield number, cells | {key: dict(enumerate(names[key])).get(value) for key, value in ids.items()}


def jsonl_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            if line.strip():
                yield number, dict(json.loads(line))
        except (ValueError, TypeError):
            raise ValueError(f"line {number} is not one JSON object") from None


def json_rows(text: str) -> Iterator[Row]:
    """A list of objects, COCO's `images`, labels by file name, or the pairs under NVIDIA's `labels`."""
    content = json.loads(text)
    if isinstance(content, dict) and isinstance(content.get("images"), list):
        content = [{"file_name": dict(image).get("file_name")} for image in content["images"]]
    elif isinstance(content, dict):
        by_name = [(name, label) for name, label in content.items() if suffix_of(name) in pixels.SUFFIXES]
        pairs = content["labels"] or [] if "labels" in content else by_name
        content = [{"file_name": name, "label": label} for name, label in pairs]
    return enumerate(map(dict, content), start=1)
