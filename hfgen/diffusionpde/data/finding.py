"""Which of a source's files hold the fields that were asked for."""

from types import ModuleType
from typing import NamedTuple

from hfgen.data import splits
from hfgen.data.sources import Listing
from hfgen.data.storage import archives
from hfgen.data.storage.files import File, suffix_of
from hfgen.diffusionpde.data import arrays, tables
from hfgen.diffusionpde.data.containers import reading
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.errors import UserError, listing

CASES_FOLDER = "PosteriorDataset_hf"
"""In PosteriorBench's repository, the test cases. They have the same names as its training sets."""


class Found(NamedTuple):
    format: ModuleType
    splits: splits.Splits
    companions: list[File]

    def metadata(self, file: File) -> File | None:
        """The `metadata.json` beside a file or, for a split of a `DatasetDict`, one folder up."""
        folders = file.name.split("/")[:-1]
        by_name = {other.name: other for other in self.companions}
        names = ("/".join([*folders[:depth], "metadata.json"]) for depth in (len(folders), len(folders) - 1))
        return next((by_name[name] for name in names if name in by_name), None)


def find(listed: Listing, settings: FieldDataSettings, cases: bool = False) -> Found:
    """With `cases`, test cases are preferred to training data of the same name."""
    files, companions = listed.files, listed.companions
    archives.forget_archives()
    if listed.whole and splits.are_left_to_datasets(files, any(map(tables.accepts, files))):
        return Found(tables, splits.by_datasets(files, settings)[0], companions)
    if settings.name:
        if not (named := [file for file in files if settings.name in file.name.split("/")[:-1]]):
            folders = dict.fromkeys(filter(None, (file.name.rpartition("/")[0] for file in files)))
            remedy = f"It has {listing(folders)}." if folders else "Leave it out."
            raise UserError(f"data.name={settings.name}: {settings.source} has no such folder. {remedy}")
        files = named
    files = [file for file in files if (CASES_FOLDER in file.name) == cases] or files
    if not any(tables.accepts(file) or arrays.accepts(file) for file in files):
        with reading(str(settings.source)):
            packed = [file for file in files if archives.is_tar(file) or suffix_of(file.name) == "zip"]
            inside = sorted((member for file in packed for member in archives.members(file)), key=lambda m: m.name)
        files, companions = inside or files, inside or companions
    for kind in (tables, arrays):
        if chosen := [file for file in files if kind.accepts(file)]:
            inner = dict.fromkeys(arrays.splits_in(chosen[0]), chosen) if kind is arrays and len(chosen) == 1 else {}
            return Found(kind, inner or splits.by_layout(chosen, companions, True, settings.split), companions)
    raise UserError(
        f"data.source={settings.source} holds no .npz, .npy, .mat, HDF5, .pt, Arrow or parquet files. "
        f"It holds {listing((file.name for file in files), 3)}."
    )
