"""Opening NetCDF and Zarr with xarray, and what the CF conventions say of packing, dimensions and time."""

import json
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hfgen.data.labels import plain
from hfgen.data.storage.files import File, LocalFile, suffix_of
from hfgen.diffusionpde.geometry import EAST, NORTH, Axis
from hfgen.errors import UserError

SUFFIXES = ("nc", "nc4", "cdf", "netcdf", "zarr")

_DECODED = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
PACKING = (*_DECODED, "valid_min", "valid_max", "valid_range")
_ROLES = {
    "time": "time t times validtime date datetime timecounter oceantime frame",
    "grid": "x y rlat rlon nx ny nlat nlon southnorth westeast",
    "level": "z lev level levels plev depth deptht height altitude pressure pressurelevel isobaricinhpa bottomtop nz",
    "channel": "channel channels component variable field band",
    "member": "member memberid number realization ens ensemble sample run trajectory simulation step year month",
}
_CODECS = {"blosc", "zlib", "gzip", "zstd", "lz4", "bz2", "lzma", "shuffle", "delta", "fixedscaleoffset", "quantize"}
_CODECS |= {"bitround", "astype", "packbits", "crc32", "crc32c", "adler32", "fletcher32", "vlen-utf8", "vlen-bytes"}
"""Those that a store of Zarr 2 may name. Another, pickle, would run code."""
_LOCK = threading.RLock()
"""The NetCDF library is not safe for threads."""


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise UserError(f"This needs {name}: pip install xarray netCDF4 h5netcdf h5py zarr cf-units") from None


def is_store(folder: Path) -> bool:
    return (folder / ".zgroup").is_file() or (folder / "zarr.json").is_file()


def with_stores(files: list[File]) -> list[File]:
    """With each Zarr store in place of the files inside it."""
    found: dict[File, None] = {}
    for file in files:
        store = re.match(r"(?i).*?\.zarr(?=/)", file.name)
        if isinstance(file, LocalFile) and not found and is_store(file.root):
            return [LocalFile(file.root.name, file.root.parent)]
        if store and not isinstance(file, LocalFile):
            raise UserError(f"{store[0]} is a Zarr store, which is read only from a folder on disk. Put it there.")
        found[LocalFile(store[0], file.root) if store and isinstance(file, LocalFile) else file] = None
    return list(found)


def accepts(file: File) -> bool:
    return suffix_of(file.name) in SUFFIXES or (isinstance(file, LocalFile) and is_store(file.path))


def is_netcdf(file: File) -> bool:
    """For an HDF5 file: whether its arrays have NetCDF's dimensions."""
    h5py = library("h5py")
    with file.buffered(2**16) as stream, h5py.File(stream) as root:
        items = (root[name] for name in root if isinstance(root.get(name, getlink=True), h5py.HardLink))
        return "_NCProperties" in root.attrs and any("DIMENSION_LIST" in item.attrs for item in items)


@contextmanager
def opened(file: File) -> Iterator[Any]:
    """An `xarray.Dataset` of the values as they are stored. Bounds and grid mappings are among its coordinates."""
    xarray = library("xarray")
    options = {"mask_and_scale": False, "decode_times": False, "decode_timedelta": False, "decode_coords": "all"}
    with _LOCK:
        source: Any
        if isinstance(file, LocalFile) and file.path.is_dir():
            library("zarr")
            _check_codecs(file.path)
            source, reader = file.path, {"engine": "zarr", "consolidated": False}
        else:
            is_hdf5 = _check_self_contained(file)
            engine = "netCDF4" if isinstance(file, LocalFile) else "h5netcdf" if is_hdf5 else "scipy"
            library(engine)
            source = file.path if isinstance(file, LocalFile) else file.buffered(2**18)
            reader = {"engine": engine.lower()}
        with warnings.catch_warnings(action="ignore"):  # of attributes that name variables in other files
            dataset = xarray.open_dataset(source, cache=False, **options, **reader)
        with dataset:
            yield dataset


def _check_codecs(store: Path) -> None:
    for path in store.glob("*/.zarray"):
        array = json.loads(path.read_bytes())
        for codec in filter(None, [array.get("compressor"), *(array.get("filters") or ())]):
            if codec["id"] not in _CODECS:
                raise ValueError(f"{path.parent.name} is stored with the codec {codec['id']}, which is never run")


def _check_self_contained(file: File) -> bool:
    """HDF5 can point at other files on this machine. The result is whether the file is HDF5."""
    if file.read_range(0, 3) == b"CDF":
        return False
    h5py = library("h5py")
    with file.buffered(2**16) as stream, h5py.File(stream) as root:

        def leads_outside(name: str, link: Any) -> str | None:
            item = root[name] if isinstance(link, h5py.HardLink) else None
            is_elsewhere = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
            return name if is_elsewhere or isinstance(link, h5py.ExternalLink) else None

        if name := root.visititems_links(leads_outside):
            raise ValueError(f"{name} is stored in another file; save it into this one")
    return True


def unpacked(stored: np.ndarray, attributes: Mapping[str, Any]) -> np.ndarray:
    """In physical units, with NaN for what is missing or, which xarray leaves out, beyond the valid range."""
    if not any(key in attributes for key in PACKING):
        return stored
    xarray, packing = library("xarray"), {key: np.squeeze(attributes[key])[()] for key in _DECODED if key in attributes}
    if stored.dtype.kind == "i" and stored.itemsize > 1 and "scale_factor" in packing and "_Unsigned" not in packing:
        packing.setdefault("_FillValue", np.iinfo(stored.dtype).min + 1)  # NetCDF's default
    with _LOCK, warnings.catch_warnings(action="ignore"):  # of several fill values
        values = xarray.decode_cf(xarray.Dataset({"v": ("node", stored.ravel(), packing)}))["v"].values
    values = values.reshape(stored.shape)
    low, high = attributes.get("valid_range", (attributes.get("valid_min"), attributes.get("valid_max")))
    for limit, is_beyond in ((low, np.less), (high, np.greater)):
        if limit is not None and np.asarray(limit).dtype.kind in "iuf" and "_Unsigned" not in packing:
            is_physical = np.asarray(limit).dtype.kind == "f" and stored.dtype.kind != "f"
            values = np.where(is_beyond(values if is_physical else stored, limit), np.nan, values)
    return values


def role(array: Any, dim: str) -> str:
    """What a dimension or a scalar coordinate is: one of `_ROLES`, or empty if nothing tells."""
    coordinate = array.coords.get(dim)
    attributes = {} if coordinate is None else coordinate.attrs
    units, letter = str(attributes.get("units", "")), str(attributes.get("axis", "")).upper()
    axis = Axis.of(dim, [0, 1], units)
    if letter in ("X", "Y") or (axis and axis.units in (NORTH, EAST)):
        return "grid"
    if letter == "T" or " since " in units:
        return "time"
    if letter == "Z" or "positive" in attributes or units in ("hPa", "Pa", "millibars", "mbar"):
        return "level"
    named = next((name for name, words in _ROLES.items() if plain(dim) in words.split()), "")
    return named or ("channel" if coordinate is not None and coordinate.dtype.kind in "OSTU" else "")


def labels(array: Any, dim: str) -> list[str]:
    """The names of the slices along a dimension: its coordinates, or else their numbers."""
    names = [f"{value:g}" if isinstance(value, float) else str(value) for value in array[dim].values.tolist()]
    return names if len(set(names)) == len(names) else [str(index) for index in range(len(names))]


class Times(NamedTuple):
    values: np.ndarray
    """Seconds since 1970 for dates, in their own calendar; else as stored."""
    labels: list[str]
    are_dates: bool
    dim: str | None

    def within(self, low: str, high: str) -> np.ndarray:
        """The frames from `low` to `high`. A year or a month includes all of it."""
        pattern = r"\d{4}(-\d\d){0,2}" if self.are_dates else r"-?\d+(\.\d*)?([eE][-+]?\d+)?"
        if not all(re.fullmatch(pattern, end) for end in (low, high) if end):
            raise UserError(f"data.crop: the ends of time={low}:{high} should be written like {self.labels[0][:10]}.")
        if self.are_dates:
            return np.flatnonzero([low <= label and label[: len(high)] <= high for label in self.labels])
        return np.flatnonzero((float(low or "-inf") <= self.values) & (self.values <= float(high or "inf")))


def times(dataset: Any) -> Times | None:
    """Of the time dimension or, in a file of one frame, of its scalar coordinate."""
    names = [name for name in (*dataset.dims, "valid_time", "time") if name in dataset.coords]
    name = next((name for name in names if role(dataset, name) == "time" and dataset[name].ndim <= 1), None)
    if name is None or dataset[name].dtype.kind not in "iuf" or not dataset[name].size:
        return None
    values, attributes, dim = np.ravel(dataset[name].values), dataset[name].attrs, next(iter(dataset[name].dims), None)
    calendar = attributes.get("calendar", "standard")
    if " since " in str(attributes.get("units")):
        cftime = library("cftime")
        with suppress(ValueError, OverflowError):  # "months since" gives no dates, but still an order
            dates = cftime.num2date(values, attributes["units"], calendar)
            seconds = cftime.date2num(dates, "seconds since 1970-01-01", calendar)
            return Times(np.array(seconds, float), [str(date).removesuffix(" 00:00:00") for date in dates], True, dim)
    return Times(values.astype(float), [f"{value:g}" for value in values], False, dim)
