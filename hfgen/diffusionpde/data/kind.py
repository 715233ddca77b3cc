"""Physical fields: named float channels on a rectangular grid, in physical units."""

from contextlib import suppress
from pathlib import Path

from hfgen.data import splits
from hfgen.data.formats.arrays import npz_shapes
from hfgen.data.opening import Kind
from hfgen.data.storage.files import LocalFile, suffix_of
from hfgen.diffusionpde.data import generated
from hfgen.diffusionpde.data.opening import open_fields
from hfgen.diffusionpde.data.packing import pack
from hfgen.diffusionpde.data.settings import FieldDataSettings

_OWN_SUFFIXES = ("mat", "h5", "hdf5", "pt")


def recognises(source: str) -> bool:
    if source in generated.SOURCES or suffix_of(source) in _OWN_SUFFIXES or "PDEFieldDataset" in source:
        return True
    path = Path(source).expanduser()
    with suppress(Exception):
        if path.is_dir():
            names = [file.name for file in path.iterdir()]
            is_published = "metadata.json" in names and b'"stats"' in (path / "metadata.json").read_bytes()
            return is_published or 2 * sum(suffix_of(name) in _OWN_SUFFIXES for name in names) > len(names)
        shapes = npz_shapes(LocalFile(path.name, path.parent))
        words = {word for name in shapes for word in name.split("_")}
        stacks = [shape for shape in shapes.values() if len(shape) == 3]
        return (
            len(stacks) > 1 == len(set(stacks)) and "images" not in words and not any(map(splits.is_split_name, words))
        )
    return False


KIND = Kind(FieldDataSettings, recognises, open_fields, pack)
