"""`hfgen solve`"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

from hfgen.cli.options import MODEL_HELP, add_device, add_overwrite, positive
from hfgen.errors import UserError


def add_parser(commands: Any) -> None:
    description = "Draw the fields that agree with some sensors. Sample i depends on the seed and i alone."
    parser = commands.add_parser("solve", help="infer physical fields from sensors", description=description)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    table = "a table such as lat,lon,sst or field,row,col,value; optionally with noise (default: draw from the prior)"
    parser.add_argument("--sensors", type=Path, metavar="FILE.csv", help=table)
    noise = "the standard deviation of the sensors' error, in the model's units: one, or such as a=0.5,u=1e-4"
    parser.add_argument("--noise", type=per_field, metavar="SIGMA", help=noise)
    moment = "of a table with several times, use the lines whose time starts so, or `all` as if they were one"
    parser.add_argument("--time", metavar="TEXT", help=moment)
    parser.add_argument("--num", type=positive, default=100, help="how many samples (default: 100)")
    out = "NetCDF with coordinates and units, or FILE.npz; the figure is written beside it, as FILE.png"
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.nc", help=out)
    add_overwrite(parser)
    add_device(parser)
    group = parser.add_argument_group("sampling")
    samplers = "covariance (default; nothing to tune), diffusionpde, fundps, daps, or gaussian for a Gaussian process"
    group.add_argument("--sampler", type=str.lower, default="covariance", help=samplers)
    group.add_argument("--seed", type=int, default=0, help="(default: 0)")
    group.add_argument("--steps", type=positive, help="sampling steps (default: the sampler's)")
    weights = "DiffusionPDE's ζ, one or such as a=5,u=5000; or FunDPS's λ"
    group.add_argument("--guidance", type=per_field, metavar="W", help=weights)
    group.add_argument("--pde-weight", type=float, metavar="W", help="DiffusionPDE's ζ_pde (default: 1)")
    group.add_argument("--temperature", type=float, metavar="T", help="DAPS's η (default: 0.25)")
    group.add_argument("--batch-size", type=positive, help="(default: by the grid's size and the device)")
    parser.set_defaults(run=run)


def per_field(text: str) -> float | dict[str, float]:
    try:
        pairs = [item.rpartition("=") for item in text.split(",")] if "=" in text else [("", "", text)]
        values = {name.strip(): float(number) for name, _, number in pairs}
        if all(0 <= value < math.inf for value in values.values()) and ("" in values) != ("=" in text):
            return values.get("", values)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is neither a number of 0 or more, such as 0.01, nor like a=0.5,u=1e-4")


def run(options: argparse.Namespace) -> None:
    from hfgen.diffusionpde.pipeline import DiffusionPDEPipeline
    from hfgen.diffusionpde.solving import solve_to
    from hfgen.pipelines.auto import AutoPipeline
    from hfgen.runtime.hardware import inference_world

    world = inference_world(options.device)
    if not world.is_main:
        return
    pipeline = AutoPipeline.from_pretrained(options.model).to(world.device)
    if not isinstance(pipeline, DiffusionPDEPipeline):
        raise UserError(f"{options.model} is no prior over fields. train_diffusionpde.py makes one.")
    pipeline.set_progress_bar_config(disable=None, leave=False)
    out, sensors = options.out.expanduser(), options.sensors and options.sensors.expanduser()
    sampling = {
        "sampler": options.sampler,
        "num_inference_steps": options.steps,
        "guidance_scale": options.guidance,
        "pde_weight": options.pde_weight,
        "temperature": options.temperature,
        "micro_batch": options.batch_size,
    }
    figure = solve_to(
        out, pipeline, sensors, options.noise, options.num, options.seed, options.overwrite, options.time, **sampling
    )
    print(f"Figure: {figure}", file=sys.stderr)
    print(options.out)
