"""Where the messages of an Arrow file lie, read from their headers alone."""

import struct
from collections.abc import Iterator

from hfgen.data.storage.files import File

DICTIONARY, RECORD_BATCH = 2, 3  # message types in Arrow's Message.fbs


def messages(file: File) -> Iterator[tuple[int, int, int, int]]:
    """Offset, type, rows and size of each message of an Arrow file. PyArrow's reader would fetch their bodies too."""
    offset = 8 if file.read_range(0, 6) == b"ARROW1" else 0
    while offset < file.size:
        head = file.read_range(offset, 1024)
        marker, length = struct.unpack_from("<iI", head)
        if marker != -1 or length > 2**26:
            raise ValueError("it is not an Arrow file")
        if length == 0:
            return
        message = head[8:] if length + 8 <= len(head) else file.read_range(offset + 8, length)
        root = struct.unpack_from("<I", message)[0]
        kind, body = _number(message, root, 1, "<B"), _number(message, root, 3, "<Q")
        header = _field(message, root, 2) + _number(message, root, 2, "<I")
        size = 8 + length + body
        if offset + size > file.size:
            raise ValueError("the file is cut short")
        yield offset, kind, _number(message, header, 0, "<Q") if kind == RECORD_BATCH else 0, size
        offset += size


def _field(buffer: bytes, table: int, index: int) -> int:
    """Where field `index` of a FlatBuffers table lies; 0 if it is absent."""
    vtable = table - struct.unpack_from("<i", buffer, table)[0]
    present = 4 + 2 * index < struct.unpack_from("<H", buffer, vtable)[0]
    offset = struct.unpack_from("<H", buffer, vtable + 4 + 2 * index)[0] if present else 0
    return offset and table + offset


def _number(buffer: bytes, table: int, index: int, code: str) -> int:
    position = _field(buffer, table, index)
    return position and struct.unpack_from(code, buffer, position)[0]
