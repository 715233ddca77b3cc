"""Train generative models on the Hugging Face stack.

The names below are the public Python API, with their arguments and the members that the manual names. All else,
every submodule included, is private. The names load on first use, so that importing hfgen costs nothing.
"""

from importlib import import_module
from typing import Any

from hfgen import installation as _installation

__version__ = "0.2.0"

_installation.hide_broken_transformers()

_PUBLIC = {
    # Training and scoring
    "training.launch": ("train",),
    "cli": ("train_script",),
    "evaluation.evaluating": ("evaluate",),
    "evaluation.features": ("FeatureNetwork", "Features"),
    "errors": ("HfgenError", "Interrupted", "UserError"),
    # Pipelines
    "pipelines.auto": ("AutoPipeline",),
    "diffusion.pipelines": ("EDMPipeline", "EDM2Pipeline"),
    "diffusion.flow_pipelines": ("FlowPipeline", "TBSMPipeline"),
    "diffusion.stock.pipeline": ("StockPipeline",),
    "stylegan2.pipeline": ("StyleGAN2Pipeline",),
    "stylenerf.pipeline": ("StyleNeRFPipeline",),
    "diffusionpde.pipeline": ("DiffusionPDEPipeline",),
    "diffusionpde.posterior.observations": ("Observation",),
    "belfusion.pipeline": ("BeLFusionPipeline",),
    # Their components, which saved pipelines name
    "diffusion.networks.unet": ("EDMUNet",),
    "diffusion.networks.mp_unet": ("EDM2UNet",),
    "diffusion.networks.transformer": ("DiffusionTransformer",),
    "stylegan2.networks": ("StyleGAN2Generator", "StyleGAN2Discriminator"),
    "stylenerf.networks": ("StyleNeRFGenerator",),
    "diffusionpde.covariance": ("FieldCovariance",),
    "belfusion.networks": ("BehaviourModel", "ObservationEncoder", "BehaviourDenoiser"),
    "belfusion.root_motion": ("RootMotion",),
    "models.text_encoder": ("TextEncoder",),
    "diffusion.schedulers": ("EDMScheduler", "FlowScheduler"),
    # The methods, to subclass
    "diffusion.edm": ("EDM",),
    "diffusion.edm2": ("EDM2",),
    "diffusion.flow": ("Flow",),
    "diffusion.tbsm": ("TBSM",),
    "stylegan2.method": ("StyleGAN2",),
    "stylenerf.method": ("StyleNeRF",),
    "diffusionpde.method": ("DiffusionPDE",),
    "belfusion.method": ("BeLFusion",),
    # For a method of your own
    "method": ("Method", "Phase", "Optimizer", "Stage", "Batch", "Progress"),
    "data.dataset": ("DataInfo",),
    "runtime.randomness": ("SampleRandom",),
    "config.section": ("Section",),
    "config.settings": ("Settings", "OptimSettings", "EMASettings", "TrainSettings"),
    "pipelines.base": ("Pipeline",),
    "pipelines.image": ("ImagePipeline",),
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hfgen' has no attribute {name!r}")
    return getattr(import_module(f"hfgen.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
