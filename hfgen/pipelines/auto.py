"""Loading a model without knowing its method."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
from diffusers import DiffusionPipeline

import hfgen
from hfgen.errors import UserError, with_article
from hfgen.pipelines import layout
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.stock import extended


class AutoPipeline:
    """Loads any hfgen model as the pipeline class that saved it, and runs no code from the repository."""

    def __init__(self) -> None:
        raise TypeError("Use AutoPipeline.from_pretrained(model).")

    @staticmethod
    def from_pretrained(pretrained_model_name_or_path: str | Path, **kwargs: Any) -> Any:
        return _AnyPipeline.from_pretrained(pretrained_model_name_or_path, **kwargs)


class _AnyPipeline(Pipeline):
    @classmethod
    def _saved_class(cls, name: str, folder: Path) -> Any:
        """One of hfgen's, one of Diffusers', or one that the running program has defined."""
        if name in hfgen.__all__:
            return layout.find_class("hfgen", name, (Pipeline,))
        if name in dir(diffusers):
            return extended(layout.find_class("diffusers", name, (DiffusionPipeline,)))
        for kind in _descendants(DiffusionPipeline):
            if kind.__name__ == name and not kind.__module__.startswith("hfgen."):
                return extended(kind)
        raise UserError(
            f"{folder} holds {with_article(name)}, which is not a class that this hfgen loads. Import it first."
        )


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
