"""Train generative models on the Hugging Face stack.

The names in `__all__` are the public Python API. They load on first use, so that importing hfgen costs nothing.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "AutoPipeline": "pipelines.auto",
    "Batch": "methods.base",
    "BeLFusionPipeline": "pipelines.belfusion",
    "BehaviourDenoiser": "models.motion",
    "BehaviourModel": "models.motion",
    "DiffusionPDEPipeline": "pipelines.diffusionpde",
    "DiffusionTransformer": "models.transformer",
    "EDM2Pipeline": "pipelines.edm",
    "EDM2UNet": "models.mp_unet",
    "EDMPipeline": "pipelines.edm",
    "EDMScheduler": "schedulers.edm",
    "EDMUNet": "models.unet",
    "FeatureNetwork": "evaluation.features",
    "Features": "evaluation.features",
    "FieldCovariance": "models.covariance",
    "FlowPipeline": "pipelines.flow",
    "FlowScheduler": "schedulers.flow",
    "HfgenError": "errors",
    "Interrupted": "errors",
    "Method": "methods.base",
    "Observation": "pipelines.posterior.observations",
    "ObservationEncoder": "models.motion",
    "Optimizer": "methods.base",
    "Phase": "methods.base",
    "Settings": "config.settings",
    "Stage": "methods.base",
    "StyleGAN2Discriminator": "models.stylegan.discriminator",
    "StyleGAN2Generator": "models.stylegan.generator",
    "StyleGAN2Pipeline": "pipelines.stylegan2",
    "StyleNeRFGenerator": "models.stylenerf.generator",
    "StyleNeRFPipeline": "pipelines.stylenerf",
    "TBSMPipeline": "pipelines.tbsm",
    "evaluate": "evaluation.evaluating",
    "train": "training.launch",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hfgen' has no attribute {name!r}")
    return getattr(import_module(f"hfgen.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
