"""Reading other people's pickles without running them: every global that one names must be an inert stand-in."""

import io
import pickle
import pickletools
from collections.abc import Mapping
from typing import IO, Any, ClassVar

import numpy as np


class _Dtype:
    """A numeric dtype. NumPy's own would accept a state that turns it into one that holds objects."""

    kinds: ClassVar[str] = "biuf"

    def __init__(self, code: str, *_flags: bool) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in self.kinds:
            raise pickle.UnpicklingError(f"it holds NumPy data of type {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _AnyDtype(_Dtype):
    kinds = "biufSUO"


class Array:
    """Its `value` is the array. One of objects becomes their list or, without axes, the object itself."""

    def __init__(self, *_placeholders: Any) -> None:
        self.value: Any = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, kind, fortran, raw = state
        if kind.dtype.hasobject:
            self.value = list(raw) if shape else raw[0]
        else:
            self.value = np.frombuffer(raw, kind.dtype).reshape(shape, order="F" if fortran else "C")


NUMERIC_ARRAYS: dict[str, Any] = {
    "numpy.core.multiarray._reconstruct": Array,
    "numpy.core.multiarray.scalar": lambda kind, raw: np.frombuffer(raw, kind.dtype)[0].item(),
    "numpy.dtype": _Dtype,
    "numpy.ndarray": Array,
}


class _Bounded:
    """A stream that gives at most `size` bytes at a time, since asking a file for more allocates them."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self.file, self.readline, self.size = file, file.readline, size

    def read(self, length: int) -> bytes:
        return self.file.read(min(length, self.size))


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], allowed: Mapping[str, Any]) -> None:
        super().__init__(file)
        self.file, self.allowed = file, allowed

    def load(self) -> Any:
        """Python's reader allocates whatever lengths and memo indices a pickle states, so they are checked first."""
        start = self.file.tell()
        bounded: Any = _Bounded(self.file, self.file.seek(0, io.SEEK_END) - start)
        self.file.seek(start)
        for count, (opcode, argument, _) in enumerate(pickletools.genops(bounded)):
            limit = {"PUT": count + 1, "LONG_BINPUT": count + 1, "FRAME": bounded.size}.get(opcode.name)
            if limit is not None and not 0 <= argument <= limit:  # type: ignore[operator]
                raise pickle.UnpicklingError("it is truncated or damaged")
        self.file.seek(start)
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        known = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if known not in self.allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return self.allowed[known]


def npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    old = np.lib.format.read_magic(stream) == (1, 0)
    bounded: Any = _Bounded(stream, 2**16)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(bounded)


def read_npy(stream: IO[bytes]) -> Any:
    """The array in a `.npy` stream. Where NumPy pickled it, the dicts and lists of arrays that it holds."""
    shape, fortran, dtype = npy_header(stream)
    if dtype.hasobject:
        allowed = NUMERIC_ARRAYS | {"numpy.dtype": _AnyDtype, "collections.OrderedDict": dict}
        return _plain(Unpickler(stream, allowed).load(), {})
    return np.frombuffer(stream.read(), dtype, int(np.prod(shape))).reshape(shape, order="F" if fortran else "C")


def _plain(value: Any, seen: dict[int, Any]) -> Any:
    """Without stand-ins. What the pickle shares stays shared, so that a small file cannot unfold into a huge one."""
    if id(value) not in seen:
        if isinstance(value, Array):
            seen[id(value)] = _plain(value.value, seen)
        elif isinstance(value, dict):
            seen[id(value)] = {str(key): _plain(item, seen) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            seen[id(value)] = [_plain(item, seen) for item in value]
    return seen.get(id(value), value)
