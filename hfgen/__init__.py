"""Train generative models on the Hugging Face stack.

The names below are the public Python API, with their arguments and the members that the manual names. All else,
every submodule included, is private. The names load on first use, so that importing hfgen costs nothing.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    # Training and scoring
    "training.launch": ("train",),
    "cli": ("train_script",),
    "evaluation.evaluating": ("evaluate",),
    "evaluation.features": ("FeatureNetwork", "Features"),
    "errors": ("HfgenError", "Interrupted", "UserError"),
    # Pipelines
    "pipelines.auto": ("AutoPipeline",),
    "pipelines.edm": ("EDMPipeline", "EDM2Pipeline"),
    "pipelines.flow": ("FlowPipeline",),
    "pipelines.tbsm": ("TBSMPipeline",),
    "pipelines.stylegan2": ("StyleGAN2Pipeline",),
    "pipelines.stylenerf": ("StyleNeRFPipeline",),
    "pipelines.diffusionpde": ("DiffusionPDEPipeline",),
    "pipelines.posterior.observations": ("Observation",),
    "pipelines.belfusion": ("BeLFusionPipeline",),
    # Their components, which saved pipelines name
    "models.unet": ("EDMUNet",),
    "models.mp_unet": ("EDM2UNet",),
    "models.transformer": ("DiffusionTransformer",),
    "models.stylegan.generator": ("StyleGAN2Generator",),
    "models.stylegan.discriminator": ("StyleGAN2Discriminator",),
    "models.stylenerf.generator": ("StyleNeRFGenerator",),
    "models.covariance": ("FieldCovariance",),
    "models.motion": ("BehaviourModel", "ObservationEncoder", "BehaviourDenoiser"),
    "schedulers.edm": ("EDMScheduler",),
    "schedulers.flow": ("FlowScheduler",),
    # For a method of your own
    "methods.base": ("Method", "Phase", "Optimizer", "Stage", "Batch", "Progress"),
    "data.dataset": ("DataInfo",),
    "randomness": ("SampleRandom",),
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
