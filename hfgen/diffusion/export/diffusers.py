"""A diffusion or flow model as Diffusers' own classes: a pipeline where one fits, and else its parts with a loop."""

from pathlib import Path
from typing import Any

import torch
from diffusers import (
    ConsistencyModelPipeline,
    DDPMPipeline,
    EDMEulerScheduler,
    EulerDiscreteScheduler,
    FlowMatchEulerDiscreteScheduler,
)

from hfgen.diffusion.denoiser import Denoiser, FlowParameterisation
from hfgen.diffusion.export.unet import as_unet_2d
from hfgen.diffusion.flow_pipelines import FlowPipeline
from hfgen.diffusion.pipelines import EDMPipelineBase
from hfgen.diffusion.preconditioning import EDMPrecond, SamplePrecond, sample_levels
from hfgen.diffusion.schedulers import FlowScheduler
from hfgen.diffusion.stock import networks
from hfgen.diffusion.stock.pipeline import StockPipeline
from hfgen.errors import UserError
from hfgen.export.checking import Export, compare, normal, number
from hfgen.pipelines.image import ClassId
from hfgen.pipelines.layout import forget_sources

_LOADING = "from diffusers import DiffusionPipeline\n\npipe = DiffusionPipeline.from_pretrained(model)"
_CHECKED_STEPS = 3


def from_stock(pipeline: StockPipeline, folder: Path) -> Export:
    """As it is saved, but a DDPM with classes becomes the one pipeline that gives them to a `UNet2DModel`."""
    stock, arguments = pipeline.to_diffusers(), pipeline.stock_arguments()
    height, width = pipeline.latent_shape[1:]
    if pipeline.num_classes and pipeline.latent_space is None and height == width:
        stock = ConsistencyModelPipeline(pipeline.unet, stock.scheduler)
        arguments = "class_labels=[0], num_inference_steps=50"
    stock.save_pretrained(str(folder))
    forget_sources(folder)

    def check(names: dict[str, Any]) -> float:
        loaded = names["pipe"]
        error = _compare_networks(getattr(loaded, "unet", None) or loaded.transformer, pipeline)
        if space := pipeline.latent_space:
            latents = normal(1, len(space.mean), 4, 4)
            decoded = loaded.vae.decode(latents / loaded.vae.config.scaling_factor).sample
            error = max(error, compare(decoded, space.decode(pipeline.autoencoder(), latents), "autoencoder"))
        return error

    note = f"It is a {type(stock).__name__}, and needs only Diffusers."
    return Export(_LOADING, f'pipe({arguments}).images[0].save("sample.png")', note, check)


def from_edm(pipeline: EDMPipelineBase, folder: Path) -> Export:
    network, precond, config = _stock_network(pipeline), pipeline.preconditioning, pipeline.scheduler.config
    if not isinstance(precond, EDMPrecond):
        raise UserError(f"Diffusers has no scheduler for the preconditioning {precond.name}. Use --format onnx.")
    steps, levels = _calls(pipeline), {key: config[key] for key in ("sigma_min", "sigma_max", "rho")}
    scheduler, spread = EDMEulerScheduler(sigma_data=precond.sigma_data, **levels), (1 + config.sigma_max**-2) ** 0.5
    if isinstance(precond, SamplePrecond):
        scheduler, spread = _for_clean_samples(config.sigma_min), 1.0
        levels = {"sigma_min": config.sigma_min, "sigma_max": scheduler.config.sigma_max}
    pipeline.use_sampler(solver="euler", **levels)
    if _suits_a_pipeline(pipeline, network) and pipeline.latent_shape[1] == pipeline.latent_shape[2]:
        # With EDMEulerScheduler, that pipeline starts from √(σ² + 1)·noise, where the paper has σ·noise.
        return _as_pipeline(ConsistencyModelPipeline(network, scheduler), pipeline, folder, steps, spread)
    loop = """scheduler.set_timesteps(steps)
    x = scheduler.sigmas[0] * noise
    for timestep in scheduler.timesteps:
        x = scheduler.step(network(scheduler.scale_model_input(x, timestep), timestep), timestep, x).prev_sample"""
    return _as_parts(network, scheduler, pipeline, folder, steps, loop)


def _for_clean_samples(sigma_min: float) -> EulerDiscreteScheduler:
    """Its timesteps are the c_noise of `SamplePrecond`. Its pipeline starts at the last level of the table."""
    levels = sample_levels(torch.device("cpu")).double()
    signal = torch.cat([torch.ones(1), 1 / (1 + levels**2)])
    return EulerDiscreteScheduler(
        num_train_timesteps=len(levels),
        trained_betas=(1 - signal[1:] / signal[:-1]).tolist(),
        prediction_type="sample",
        use_karras_sigmas=True,
        sigma_min=sigma_min,
        sigma_max=levels[-1].item(),
    )


def from_flow(pipeline: FlowPipeline, folder: Path) -> Export:
    network, form, steps = _stock_network(pipeline), pipeline.parameterisation, _calls(pipeline)
    shift = pipeline.scheduler.config.get("shift", 1.0)
    scheduler = FlowMatchEulerDiscreteScheduler(shift=shift)
    pipeline.register_to_config(guidance_scale=1.0)
    if (
        form == FlowParameterisation(time_scale=1000)
        and not pipeline.num_classes
        and _suits_a_pipeline(pipeline, network)
    ):
        pipeline.scheduler = scheduler
        return _as_pipeline(DDPMPipeline(network, scheduler), pipeline, folder, steps, 1.0)
    pipeline.scheduler = FlowScheduler("euler", shift)
    output = f"network(x, {number(form.time_scale)} * {'(1 - t)' if form.data_time else 't'})"
    velocity = f"(x - {output}) / t" if form.prediction_type == "sample" else f"-{output}" if form.data_time else output
    loop = f"""scheduler.set_timesteps(sigmas=[1 - step / steps for step in range(steps)])
    x = {number(form.noise_scale)} * noise
    for t, timestep in zip(scheduler.sigmas, scheduler.timesteps):
        x = scheduler.step({velocity}, timestep, x).prev_sample"""
    return _as_parts(network, scheduler, pipeline, folder, steps, loop)


def _stock_network(pipeline: Any) -> Any:
    if pipeline.conditions:
        raise UserError("Diffusers has no classes that take text, images or numbers as hfgen's do. Use --format onnx.")
    return pipeline.unet if networks.is_stock(pipeline.unet) else as_unet_2d(pipeline.unet)


def _calls(pipeline: Any) -> int:
    """So many Euler steps cost what the model's own sampler does. In place of a multistep one, it needs more."""
    pipeline.scheduler.set_timesteps(pipeline.config.num_inference_steps)
    return len(pipeline.scheduler.timesteps) * (3 if pipeline.scheduler.config.get("solver") == "multistep" else 1)


def _padding(pipeline: Any, network: Any) -> tuple[int, ...]:
    """As `F.pad` takes it. hfgen's U-Nets pad by themselves."""
    _, height, width = pipeline.latent_shape
    return 0, -width % networks.stride(network), 0, -height % networks.stride(network)


def _suits_a_pipeline(pipeline: Any, network: Any) -> bool:
    return not (pipeline.latent_space or networks.is_dit(network) or any(_padding(pipeline, network)))


def _as_pipeline(stock: Any, pipeline: Any, folder: Path, steps: int, spread: float) -> Export:
    """`pipeline` has the same sampler. It starts from noise that is smaller by the factor `spread`."""
    stock.save_pretrained(str(folder))
    forget_sources(folder)

    def check(names: dict[str, Any]) -> float:
        loaded, ids = names["pipe"], _some_classes(pipeline)
        loaded.set_progress_bar_config(disable=True)
        options = {"num_inference_steps": _CHECKED_STEPS, "output_type": "np"} | ({"class_labels": ids} if ids else {})
        noise = torch.randn(2, *pipeline.latent_shape, generator=torch.Generator().manual_seed(0))
        found = loaded(batch_size=2, generator=torch.Generator().manual_seed(0), **options).images
        error = compare(found, pipeline(latents=spread * noise, **options).images, "pipeline")
        return max(error, _compare_networks(loaded.unet, pipeline))

    arguments = f"{'class_labels=[0], ' if pipeline.num_classes else ''}num_inference_steps={steps}"
    note = f"It is a {type(stock).__name__} with Euler's sampler, and needs only Diffusers. Always give the steps."
    if pipeline.num_classes:
        note += f" Give a class for each image of `batch_size`, from 0 to {pipeline.num_classes - 1}."
    return Export(_LOADING, f'pipe({arguments}).images[0].save("sample.png")', note, check)


def _as_parts(network: Any, scheduler: Any, pipeline: Any, folder: Path, steps: int, loop: str) -> Export:
    """`loop` is the code that turns `noise` into `x`."""
    (channels, height, width), space = pipeline.latent_shape, pipeline.latent_space
    parts = {"unet": network, "scheduler": scheduler} | ({"vae": pipeline.autoencoder()} if space else {})
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    forget_sources(folder)
    kinds = {name: type(part).__name__ for name, part in parts.items()}
    loading = "\n".join(f'{name} = {kind}.from_pretrained(model, subfolder="{name}")' for name, kind in kinds.items())
    padded = f"torch.nn.functional.pad(x, {_padding(pipeline, network)})" if any(_padding(pipeline, network)) else "x"
    has_labels = pipeline.num_classes or networks.is_dit(network)
    labels = ", class_labels=torch.tensor(class_ids).expand(len(x))" if has_labels else ""
    result = "x"
    if space:
        loading += f"\nmean, std = torch.tensor({[space.mean, space.std]})[:, :, None, None]"
        result = ("2 * {} - 1" if space.unit_range else "{}").format("vae.decode(2 * x * std + mean).sample")
    code = f'''import torch
from diffusers import {", ".join(sorted(kinds.values()))}
from diffusers.utils import pt_to_pil

{loading}


@torch.no_grad()
def sample(noise, {"class_ids=0, " if has_labels else ""}steps={steps}):
    """Images of [N, C, H, W] in [-1, 1]."""

    def network(x, time):
        return unet({padded}, time.expand(len(x)){labels}).sample[:, :{channels}, :{height}, :{width}]

    {loop}
    return {result}'''

    def check(names: dict[str, Any]) -> float:
        noise, ids = normal(2, channels, height, width), _some_classes(pipeline)
        expected = pipeline(None, ids, _CHECKED_STEPS, latents=noise, output_type="raw").images
        expected = space.decode(pipeline.autoencoder(), expected) if space else expected
        found = names["sample"](noise, steps=_CHECKED_STEPS, **({"class_ids": list(map(int, ids))} if ids else {}))
        return compare(found, expected, "sampler")

    example = f'pt_to_pil(sample(torch.randn(1, {channels}, {height}, {width})))[0].save("sample.png")'
    note = "It needs only Diffusers. None of its pipelines fits this model, so the code has Euler's sampler itself."
    return Export(code, example, note, check)


def _some_classes(pipeline: Any) -> list[int] | None:
    return [ClassId(0), ClassId(pipeline.num_classes - 1)] if pipeline.num_classes else None


def _compare_networks(loaded: Any, pipeline: Any) -> float:
    """Images are clamped, which could hide a difference."""
    x, ids, condition = normal(2, *pipeline.latent_shape), _some_classes(pipeline), {}
    if pipeline.conditions.text_dim:
        condition = pipeline.encode_prompt(["", "a photograph"]).condition
    if ids and networks.count_classes(loaded):
        condition["labels"] = pipeline.label_rows(ids)
    sigma, precond = torch.tensor([0.3, 1.0]), pipeline.denoiser.parameterisation
    return compare(
        Denoiser(loaded, precond)(x, sigma, **condition), pipeline.denoiser(x, sigma, **condition), "network"
    )
