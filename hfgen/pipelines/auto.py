"""Loading a model without knowing its method."""

from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline

from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.classes import find_class
from hfgen.pipelines.stock import extended


class AutoPipeline:
    """Loads any hfgen model, or a DDPM, DiT or Stable Diffusion of Diffusers, and runs no code from the repository."""

    def __init__(self) -> None:
        raise TypeError("Use AutoPipeline.from_pretrained(model).")

    @staticmethod
    def from_pretrained(pretrained_model_name_or_path: str | Path, **kwargs: Any) -> Any:
        return _AnyPipeline.from_pretrained(pretrained_model_name_or_path, **kwargs)

    @staticmethod
    def from_pipe(pipeline: DiffusionPipeline, **kwargs: Any) -> Any:
        return _AnyPipeline.from_pipe(pipeline, **kwargs)


class _AnyPipeline(Pipeline):
    @classmethod
    def _require(cls, pipeline: Pipeline, finding: str) -> None:
        pass

    @classmethod
    def _saved_class(cls, module: str, name: str, folder: Path) -> Any:
        return extended(find_class(module, name, (DiffusionPipeline,)))
