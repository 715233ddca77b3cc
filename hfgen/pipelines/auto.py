"""Loading a model without knowing its method."""

from pathlib import Path
from typing import Any

from hfgen.pipelines.base import Pipeline


class AutoPipeline:
    """Loads any hfgen model as the pipeline class that saved it, and runs no code from the repository."""

    def __init__(self) -> None:
        raise TypeError("Use AutoPipeline.from_pretrained(model).")

    @staticmethod
    def from_pretrained(pretrained_model_name_or_path: str | Path, **kwargs: Any) -> Any:
        return Pipeline.from_pretrained(pretrained_model_name_or_path, **kwargs)
