"""The named arrays in `.npz`, `.npy`, `.mat`, HDF5 and `.pt` files. None of these readers runs code from a file."""

import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import torch

from hfgen.data.formats.arrays import MAX_ARRAY_BYTES, load_array, npz_shapes
from hfgen.data.storage.files import File, LocalFile, suffix_of
from hfgen.diffusionpde.data import cf
from hfgen.errors import HfgenError, UserError, first_line

SUFFIXES = ("npz", "npy", "mat", "h5", "hdf5", "hdf", "pt", "pth")

_MATLAB_NUMBERS = ("double", "single", "logical", "int", "uint")


class Variable(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], Any]
    """An array, or something that reads its rows as they are indexed."""
    attributes: Mapping[str, Any] = {}
    """HDF5's, which may state units and packing."""


def variables(file: File) -> dict[str, Variable]:
    """A `.npy` file's only array is named by the empty string, and one in an HDF5 group by `group/name`."""
    readers = {"npz": _npz, "npy": _npy, "mat": _matlab, "pt": _torch, "pth": _torch}
    found = readers.get(suffix_of(file.name), _hdf5)(file)
    return {name: Variable(tuple(map(int, shape)), cache(load), rest) for name, (shape, load, rest) in found.items()}


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn any error into a UserError that names the file, since each library raises its own for a damaged one."""
    try:
        yield
    except (HfgenError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"Cannot read {name}: {first_line(error)}.") from None


def _npz(file: File) -> dict[str, Variable]:
    return {key: Variable(shape, partial(load_array, file, key)) for key, shape in npz_shapes(file).items()}


def _npy(file: File) -> dict[str, Variable]:
    array = load_array(file, None)
    return {"": Variable(array.shape, lambda: array)}


def _matlab(file: File) -> dict[str, Variable]:
    stream: Any  # SciPy's stubs know only of paths
    with file.buffered(2**16) as stream:
        if scipy.io.matlab.matfile_version(stream)[0] == 2:  # v7.3 is HDF5, with the axes reversed
            return {
                name: Variable(shape[::-1], partial(_reversed, load()))
                for name, (shape, load, _) in _hdf5(file).items()
                if not name.startswith("#")
            }
        stream.seek(0)
        listed = scipy.io.whosmat(stream)

    def load(name: str, shape: tuple[int, ...]) -> np.ndarray:
        stream: Any
        _check_size(8 * math.prod(shape))
        with file.buffered(2**22) as stream:
            return scipy.io.loadmat(stream, variable_names=[name])[name]

    numeric = [(name, shape) for name, shape, kind in listed if kind.startswith(_MATLAB_NUMBERS)]
    return {name: Variable(shape, partial(load, name, shape)) for name, shape in numeric}


def _reversed(dataset: Any) -> np.ndarray:
    """Loaded whole, because a sample is spread over all of the file."""
    _check_size(dataset.nbytes)
    return dataset[()].T


def _hdf5(file: File) -> dict[str, Variable]:
    h5py, found = cf.library("h5py"), {}

    def visit(name: str, item: Any) -> None:
        # External and virtual datasets would make us read other files on this machine.
        if isinstance(item, h5py.Dataset) and item.shape and not (item.external or item.is_virtual):
            stated = {key: item.attrs[key] for key in ("units", *cf.PACKING) if key in item.attrs}
            texts = {key: value.decode(errors="replace") for key, value in stated.items() if isinstance(value, bytes)}
            found[name] = Variable(item.shape, lambda: item, stated | texts)

    opened = h5py.File(file.path, locking=False) if isinstance(file, LocalFile) else h5py.File(file.buffered(2**18))
    opened.visititems(visit)
    return found


def _torch(file: File) -> dict[str, Variable]:
    _check_size(file.size)
    try:
        with file.buffered(2**22) as stream:
            content = torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it is damaged, or holds Python objects, which are never loaded; save plain tensors") from None
    named = content if isinstance(content, dict) else {"": content}
    tensors = {str(name): value.detach() for name, value in named.items() if isinstance(value, torch.Tensor)}
    return {
        name: Variable(tensor.shape, (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy)
        for name, tensor in tensors.items()
    }


def _check_size(size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{size / 2**30:,.0f} GiB exceed the limit of {MAX_ARRAY_BYTES >> 30} GiB; split it into files"
        )
