"""The names of the scores of images."""

from collections.abc import Sequence

from hfgen import registry
from hfgen.errors import UserError, did_you_mean, listing

MANIFOLD_METRICS = ("precision", "recall", "density", "coverage")
SAMPLE_METRICS = ("fd", "kid", *MANIFOLD_METRICS, "is", "memorization", "psnr")
MODEL_METRICS = tuple(name for names in registry.MODEL_METRICS for name in names)
"""Those that need a model of a certain kind, and not only its samples."""
IMAGE_METRICS = (*SAMPLE_METRICS, *MODEL_METRICS)


def is_better(metric: str, score: float, than: float) -> bool:
    return score > than if metric in (*MANIFOLD_METRICS, "is", "flatness", "psnr") else score < than


def check_metrics(wanted: Sequence[str], known: Sequence[str]) -> None:
    for name in wanted:
        if name not in known:
            raise UserError(f"Unknown metric {name}.{did_you_mean(name, known)} Choose among {listing(known, 20)}.")
