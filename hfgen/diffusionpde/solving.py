"""`hfgen solve`: from a table of sensors to a file of posterior fields and its figure."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hfgen.diffusionpde.data.cf import library
from hfgen.diffusionpde.posterior.problem import LEAST_NOISE
from hfgen.diffusionpde.sensors.table import Noise, read_sensors
from hfgen.errors import UserError
from hfgen.outputs import Outputs

if TYPE_CHECKING:
    from hfgen.diffusionpde.pipeline import DiffusionPDEPipeline, FieldPipelineOutput
    from hfgen.diffusionpde.posterior.observations import Observation


def solve_to(
    out: Path,
    pipeline: "DiffusionPDEPipeline",
    sensors: Path | None,
    noise: Noise,
    count: int,
    seed: int,
    overwrite: bool = False,
    time: str | None = None,
    **options: Any,
) -> Path:
    """Write the posterior to `out`, and return the figure's path, which is beside it."""
    from hfgen.diffusionpde.figures import draw_posterior

    figure = out.with_suffix(".png") if out.suffix.lower() in (".nc", ".npz") else None
    if figure is None or out.is_dir() or figure.is_dir():
        raise UserError(f"--out should name a file that ends in .nc or .npz, not {out}.")
    if sensors is None and (noise is not None or time):
        raise UserError(
            "--noise and --time are those of the sensors. Give --sensors too, or none to draw from the prior."
        )
    is_netcdf, sampler = out.suffix.lower() == ".nc", options.get("sampler", "covariance")
    for name in ("xarray", "netCDF4") if is_netcdf else ():
        library(name)
    outputs = Outputs.beside([out, figure], "fields", overwrite)
    observations, notes = read_sensors(sensors, pipeline, noise, time) if sensors else ([], [])
    for note in notes + _of_noise(pipeline, observations, sampler):
        print(note, file=sys.stderr)
    with outputs.writing(out.name) as draft:
        draft.touch()  # to fail before the work
        posterior = pipeline(observations, generator=pipeline.generators(count, seed), **options)
        if is_netcdf:
            dataset = to_xarray(pipeline, posterior).assign_attrs(sampler=sampler, seed=str(seed))
            dataset.to_netcdf(draft, engine="netcdf4")
        else:
            with draft.open("wb") as file:
                np.savez(file, **posterior)
    with outputs.writing(figure.name) as draft:
        draw_posterior(pipeline, posterior, observations).save(draft, "png")
    return figure


def _of_noise(pipeline: "DiffusionPDEPipeline", observations: "list[Observation]", sampler: str) -> list[str]:
    if observations and sampler in ("diffusionpde", "fundps"):
        return [f"The sampler {sampler} does not use the noise; --guidance weighs its sensors."]
    notes, units = [], pipeline.field_units()
    for seen in map(pipeline.bound, observations):
        if seen.field and seen.noise.min() < (least := LEAST_NOISE * units[seen.field]):
            notes.append(
                f"A noise below {least:.2g}{' of the reading' if pipeline.is_logged(seen.field) else ''} is finer than "
                f"the model of {seen.field} resolves. The samples meet it at the sensors, but gain no more elsewhere."
            )
    return notes


def to_xarray(pipeline: "DiffusionPDEPipeline", posterior: "FieldPipelineOutput") -> Any:
    geometry, frames = pipeline.geometry, pipeline.geometry.frames or 1
    names = [re.sub(r"^\W|[/\x00-\x1f]", "_", name) for name in pipeline.frame_fields]  # as NetCDF allows
    dims = [f"{name}_index" if name in names else name for name in ("sample", "frame")]
    dims += [f"{axis.name}_coordinate" if axis.name in names else axis.name for axis in geometry.axes]
    coordinates: dict[str, Any] = {dims[1]: (dims[1], np.arange(frames), {})}
    for dim, axis in zip(dims[2:], geometry.axes, strict=True):
        coordinates[dim] = dim, np.array(axis.values), {"units": axis.units} if axis.units else {}
    variables = {}
    for index, name in enumerate(names):
        own, units = slice(index, None, len(names)), {"units": geometry.unit(index)} if geometry.unit(index) else {}
        for suffix, values, meaning in (
            ("_mean", posterior.mean[own], "mean"),
            ("_std", posterior.std[own], "standard deviation"),
            ("", posterior.samples[:, own], "samples"),
        ):
            variables[name + suffix] = dims[-values.ndim :], values, units | {"long_name": f"{meaning} of {name}"}
    if len(variables) < 3 * len(names):
        raise UserError("The names of the fields' means and spreads are those of other fields. Write a .npz file.")
    dataset = library("xarray").Dataset(variables, coordinates, {"Conventions": "CF-1.8", "source": "hfgen"})
    for dim in coordinates:
        dataset[dim].encoding["_FillValue"] = None
    return dataset if frames > 1 else dataset.squeeze(dims[1], drop=True)
