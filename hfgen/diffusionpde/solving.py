"""From a sensor table to a file of posterior fields and its figure."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from hfgen.diffusionpde.posterior.sensors import Noise, read_sensors
from hfgen.errors import UserError
from hfgen.outputs import Outputs

log = logging.getLogger(__name__)

_UNUSUAL = 10
"""In standard deviations of a field."""


def solve_to(
    out: Path,
    pipeline: Any,
    sensors: Path | None,
    noise: Noise,
    count: int,
    seed: int,
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Write `samples`, `mean`, `std` and `fields` to `out`, and return the figure's path, which is beside it."""
    from hfgen.diffusionpde.figures import draw_posterior

    figure = out.with_suffix(".png") if out.suffix.lower() == ".npz" else None
    if figure is None or out.is_dir() or figure.is_dir():
        raise UserError(f"--out should name a file that ends in .npz, not {out}.")
    if sensors is None and noise is not None:
        raise UserError("--noise is that of the sensors. Give --sensors too, or neither to draw from the prior.")
    outputs, config = Outputs.beside([out, figure], "fields", overwrite), pipeline.config
    observations = read_sensors(sensors, pipeline.fields, pipeline.sample_shape[1:], noise) if sensors else []
    for observation in observations:
        index = pipeline.fields.index(observation.field)
        mean, std = config.field_mean[index], config.field_std[index]
        if (distance := (observation.values - mean).abs()).max() > _UNUSUAL * std:
            log.warning(
                f"warning: A sensor of {observation.field} reads {observation.values[distance.argmax()]:g}, but the "
                f"training data has {mean:.3g} ± {std:.3g}. Check its units."
            )
    with outputs.writing(out.name) as draft, draft.open("wb") as file:  # opened first, to fail before the work
        posterior = pipeline(observations, generator=pipeline.generators(count, seed), **options)
        np.savez(file, **posterior)
    with outputs.writing(figure.name) as draft:
        draw_posterior(posterior, observations).save(draft, "png")
    return figure
