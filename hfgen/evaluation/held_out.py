"""Which samples a model is scored on: by default those that its run held out, when it is given the run's data."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from hfgen.config.schema import show
from hfgen.config.settings import DataSettings
from hfgen.config.text import Values
from hfgen.data.dataset import Dataset
from hfgen.data.selection import checksum
from hfgen.data.sources import canonical, list_source
from hfgen.data.splits import usual_name
from hfgen.errors import UserError
from hfgen.pipelines.base import Pipeline
from hfgen.run_folder.folder import RunFolder

_CHOICES = ("name", "revision", "split", "validation", "validation_subjects", "subjects", "clips")
_FOR_TRAINING = ("workers", "cache", "download", "vae", "vae_unit_range", "latent_mean", "latent_std")


@dataclass(frozen=True)
class Selection:
    stated: Values
    """The user's keys."""
    recorded: Values = field(default_factory=dict)
    """The settings of the model's run, if that was trained on the data that the user names."""
    run: RunFolder | None = None

    @classmethod
    def of(cls, pipeline: Pipeline | None, stated: Values) -> Self:
        run = RunFolder(pipeline.loaded_from.parent) if pipeline and pipeline.loaded_from else None
        if run is None or not run.manifest.is_file():
            return cls(stated)
        recorded = run.read().settings
        is_same = _is_same_data(recorded["data.source"], canonical(stated["data.source"]))
        return cls(stated, recorded if is_same else {}, run)

    @property
    def changed(self) -> set[str]:
        """The keys by which the user asks for other samples than the run's."""
        given = {key: self.stated[f"data.{key}"] for key in _CHOICES if f"data.{key}" in self.stated}
        return {key for key, value in given.items() if show(value) != show(self.recorded.get(f"data.{key}"))}

    @property
    def follows_run(self) -> bool:
        """Whether the run held samples out, and the user has asked for no others."""
        held_out = self.recorded.get("data.validation") or self.recorded.get("data.validation_subjects")
        return bool(held_out) and not self.changed

    def settings(self, kind: type[DataSettings]) -> Values:
        """The user's keys, over those under which the run read and split its data."""
        if not self.follows_run:  # another split of the run's data still has the run's black and white
            return {key: value for key, value in self.recorded.items() if key == "data.value_range"} | self.stated
        known = {f"data.{key}" for key, _ in kind.entries() if key not in _FOR_TRAINING}
        recorded = {key: value for key, value in self.recorded.items() if key in known}
        return {"data.select_by": "position"} | recorded | self.stated  # 0.1.0 did not record its rule

    def check(self, dataset: Dataset) -> None:
        """Refuse if the run held out by position, and the data no longer lies as its first kept checkpoint says."""
        if self.run and self.follows_run and (paths := self.run.checkpoints.paths()):
            facts = self.run.checkpoints.facts(paths[0])
            if facts and facts["data"]["blocks"] != dataset.layout():
                dataset.check_changed()

    def describe(self, dataset: Dataset) -> str:
        """For the report: what `dataset.validation or dataset` is."""
        if dataset.validation:
            samples = f"{dataset.validation.info.count:,} {dataset.noun}"
            return f"the {samples} that the run held out" if self.follows_run else f"{samples} held out as asked"
        split = dataset.source.split
        samples = f"{dataset.info.count:,} {dataset.noun}" + (f" of the split {split}" if split else "")
        if not self.recorded or self.changed - {"validation", "validation_subjects"}:
            return samples
        is_trained = split is None or usual_name(split) == usual_name(self.recorded["data.split"] or "train")
        return f"{samples}, the data that the run was trained on" if is_trained else samples


def _is_same_data(recorded: str, given: str) -> bool:
    """Whether `given` is the recorded source, a copy of it, or its name in another place now that it is gone."""
    if recorded == given or not (Path(recorded).is_absolute() and Path(given).is_absolute()):
        return recorded == given
    outline = _outline(recorded)
    return Path(recorded).name == Path(given).name if outline is None else outline == _outline(given)


def _outline(source: str) -> list[object] | None:
    """The number of its files, and the size and first bytes of some; None if they cannot be read."""
    try:
        files = list_source(DataSettings(source=source)).files
        return [len(files), *((f.size, checksum(f.read_range(0, 2**20))) for f in files[:: 1 + len(files) // 64])]
    except (UserError, OSError):
        return None
