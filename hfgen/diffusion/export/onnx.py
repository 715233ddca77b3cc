"""A diffusion, flow or one-step model as ONNX graphs, with a sampler in NumPy.

`denoiser.onnx` is D(x; σ), with the preconditioning or the parameterisation inside.
"""

import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hfgen.diffusion.export.conditions import ConditionCode
from hfgen.diffusion.flow_pipelines import FlowPipeline, TBSMPipeline
from hfgen.diffusion.samplers import ADAMS_BASHFORTH, STABLE_ORDERS
from hfgen.diffusion.schedulers import EDMScheduler, FlowScheduler
from hfgen.diffusion.stock.pipeline import StockPipeline
from hfgen.export import onnx
from hfgen.export.checking import Export, compare, normal, number

_CHECKED_STEPS = 3

_HEUN = """
        if sigma_next > 0:
            guess = x + (sigma_next - sigma) * d
            d = (d + (guess - denoise(guess, sigma_next)) / sigma_next) / 2"""
_MULTISTEP = """
        slopes = [d, *slopes][:order]
        d = sum(weight * slope for weight, slope in zip(WEIGHTS[len(slopes) - 1], slopes))"""
_RESTART = """
        if guidance_scale != 1 and any(sigma_next <= edge + 1e-7 < sigma for edge in {edges}):
            slopes = []"""


class _Sampler(NamedTuple):
    """The code that turns `noise` into `x`."""

    constants: str
    parameters: str
    loop: str


def to_onnx(pipeline: Any, folder: Path) -> Export:
    shape, space, denoiser = pipeline.latent_shape, pipeline.latent_space, pipeline.denoiser
    conditions = ConditionCode(pipeline, folder)
    inputs = {"x": normal(3, *shape), "sigma": torch.tensor([0.05, 0.4, 1.0]), **conditions.inputs}
    errors = [
        *conditions.errors,
        onnx.write_graph(folder / "denoiser.onnx", denoiser, pipeline.unet, inputs, "denoised"),
    ]
    loading, result = ['denoiser = load("denoiser.onnx")', *conditions.loading], "x"
    if space:
        vae = pipeline.autoencoder()
        errors.append(
            onnx.write_graph(folder / "decoder.onnx", lambda x: space.decode(vae, x), vae, {"x": inputs["x"]}, "images")
        )
        loading, result = [*loading, 'decoder = load("decoder.onnx")'], "decoder(x=x)"
    is_one_step = isinstance(pipeline, TBSMPipeline)
    guides = conditions.has_null and not is_one_step
    sampler = _one_step(pipeline) if is_one_step else _solver(pipeline, guides)
    parameters = ["noise", *conditions.parameters]
    denoise = ["sigmas = np.full(len(x), sigma, np.float32)", "denoised = denoiser(x=x, sigma=sigmas, **condition)"]
    if guides:
        parameters.append(f"guidance_scale={number(pipeline.default_guidance)}")
        low, high = map(number, pipeline.config.get("guidance_interval", (0, 1)))
        within = f" and {low} + 1e-7 < sigma <= {high} + 1e-7" if (low, high) != (0, 1) else ""
        denoise += [
            f"if guidance_scale != 1{within}:",
            "    base = denoiser(x=x, sigma=sigmas, **condition | null)",
            "    denoised = base + guidance_scale * (denoised - base)",
        ]
    limit = getattr(pipeline.scheduler, "limit", None) if isinstance(pipeline, StockPipeline) else None
    denoise.append("return denoised" if limit is None else f"return np.clip(denoised, -{number(limit)}, {limit})")
    code = f'''{onnx.LOADING}

{_lines([*loading, sampler.constants], 0)}


def sample({", ".join(parameters)}{sampler.parameters}):
    """Images of [N, C, H, W] in [-1, 1].{conditions.meaning}"""
{_lines(["condition, null = {}, {}" if conditions.has_null else "condition = {}", *conditions.code], 1)}

    def denoise(x, sigma):
{_lines(denoise, 2)}

    {sampler.loop}
    return {conditions.finishing.format(result)}'''

    def check(names: dict[str, Any]) -> float:
        noise, guidance = normal(3, *shape), {"guidance_scale": 2} if guides else {}
        steps = {} if is_one_step else {"num_inference_steps": _CHECKED_STEPS}
        levels = {} if is_one_step else {"levels": _levels(pipeline, _CHECKED_STEPS)}
        expected = pipeline(latents=noise, output_type="raw", **conditions.call, **steps, **guidance).images
        expected = conditions.finish(space.decode(pipeline.autoencoder(), expected) if space else expected)
        found = names["sample"](noise.numpy(), **conditions.arguments, **levels, **guidance)
        return max(*errors, compare(found, expected, "sampler"))

    example = f"noise = np.random.default_rng(0).standard_normal({(1, *shape)}, np.float32)\n"
    example += f'save(sample({", ".join(["noise", *conditions.example])})[0], "sample.png")'
    return Export(code, example, onnx.NOTE + conditions.note, check)


def _one_step(pipeline: TBSMPipeline) -> _Sampler:
    return _Sampler("", "", f"x = denoise({number(pipeline.parameterisation.noise_scale)} * noise, 1)")


def _solver(pipeline: Any, guides: bool) -> _Sampler:
    """The model's own, without fresh noise. The pipeline is switched to the same."""
    config = pipeline.scheduler.config
    solver = config.get("solver", "heun")
    if isinstance(pipeline, FlowPipeline):
        pipeline.scheduler = FlowScheduler(solver, config.get("shift", 1))
        start = str(number(pipeline.parameterisation.noise_scale))
    elif isinstance(pipeline, StockPipeline):
        pipeline.use_sampler(solver=solver, clip_sample=config.clip_sample)
        start = "(1 + levels[0] ** 2) ** 0.5"
    else:
        kept = ("sigma_min", "sigma_max", "sigma_data", "rho", "discretization", "snap")
        pipeline.scheduler = EDMScheduler(solver=solver, **{key: config[key] for key in kept if key in config})
        start = "levels[0]"
    levels = ", ".join(f"{level:.7g}" for level in _levels(pipeline, pipeline.config.num_inference_steps))
    constants = textwrap.fill(f"LEVELS = [{levels}]", 110, subsequent_indent=" " * 10)
    start, correction = f"x = {start} * noise", _HEUN if solver == "heun" else ""
    if solver == "multistep":
        constants += f"\nWEIGHTS = {[[round(weight, 7) for weight in row] for row in ADAMS_BASHFORTH]}"
        order = "".join(f"{order} if guidance_scale <= {limit:g} else " for limit, order in STABLE_ORDERS[:-1]) + "1"
        start += f"\n    slopes, order = [], {order if guides else len(ADAMS_BASHFORTH)}"
        correction = _MULTISTEP
        if guides and (edges := [edge for edge in pipeline.config.get("guidance_interval", ()) if 0 < edge < 1]):
            correction += _RESTART.format(edges=edges)
    loop = f"""{start}
    for sigma, sigma_next in zip(levels, levels[1:]):
        d = (x - denoise(x, sigma)) / sigma{correction}
        x = x + (sigma_next - sigma) * d"""
    return _Sampler(constants, ", levels=LEVELS", loop)


def _levels(pipeline: Any, steps: int) -> list[float]:
    pipeline.scheduler.set_timesteps(steps)
    return pipeline.scheduler.sigmas.unique_consecutive().tolist()  # Heun's calls visit each twice


def _lines(lines: list[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in lines if line)
