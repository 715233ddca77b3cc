"""A run that trains only a LoRA. Its checkpoints lack the base model, so it reads that anew at each launch."""

import logging
from typing import Any

from hfgen.config.settings import Settings
from hfgen.config.text import Values
from hfgen.errors import UserError, with_article
from hfgen.files import replacing
from hfgen.method import Method
from hfgen.models import lora
from hfgen.pipelines.auto import AutoPipeline
from hfgen.pipelines.convert import load_any
from hfgen.pipelines.lora import Base
from hfgen.run_folder.folder import RunFolder
from hfgen.run_folder.record import Record
from hfgen.training.pretrained import class_names, load_pretrained, pipeline_weights

log = logging.getLogger(__name__)

RATE_FACTOR = 10
"""Diffusers' examples train a LoRA at so many times the learning rate of the whole model."""


def check_lora(method: type[Method], settings: Settings, base: Any) -> None:
    """`base` is the pipeline of `run.init_from`, if there is one."""
    if not method.lora_bases:
        raise UserError(f"{method.name} cannot train a LoRA. Leave lora.rank out, to train the whole model.")
    if base is None:
        raise UserError("A LoRA adapts a trained model. Set run.init_from, or leave lora.rank out.")
    if not issubclass(type(base), method.lora_bases):
        raise UserError(f"{method.name} cannot train a LoRA for {with_article(type(base).__name__)}.")
    if settings.data.vae and not base.latent_space:
        raise UserError("A LoRA cannot take a model from pixels to latents. Leave data.vae or lora.rank out.")
    lora.import_peft()
    lora.choose_layers(base.unet, settings.lora.targets)


def base_sampler(base: Any, schema: type[Settings]) -> Values:
    """The base's `sampler.*`, so that the run's model samples as the base does with the adapter loaded."""
    values = {**base.config, **base.scheduler.config, "steps": base.config.num_inference_steps}
    return {f"sampler.{key}": values[key] for key in schema.sections()["sampler"].model_fields if key in values}


def keep_base(record: Record, folder: RunFolder) -> None:
    """A base on the Hub is pinned to its commit. One on disk may change or go, so the run keeps a copy."""
    if record.base_revision is None and not (folder.has_begun and folder.lora_base.is_dir()):
        pipeline: Any = load_any(record.settings["run.init_from"])
        if pipeline.adapter:
            pipeline.fuse_lora()
        with replacing(folder.lora_base) as draft:
            pipeline.save_pretrained(draft)


def start_lora(method: Method, record: Record, folder: RunFolder) -> None:
    """Give `method.unet` the base's weights, frozen, and adapters. What the base has no weights for trains whole."""
    settings, network = method.settings.lora, method.get_submodule("unet")
    is_on_the_hub = record.base_revision is not None
    base = Base(record.settings["run.init_from"] if is_on_the_hub else str(folder.lora_base), record.base_revision)
    pipeline = AutoPipeline.from_pretrained(base.model, revision=base.revision)
    if pipeline.adapter:
        pipeline.fuse_lora()
    changed = load_pretrained(method, pipeline_weights(pipeline), class_names(pipeline))
    whole = [name for name, _ in network.named_parameters() if f"unet.{name}" in changed]
    owners = {name.rpartition(".")[0] for name in whole}
    layers = [name for name in lora.choose_layers(network, settings.targets) if name not in owners]
    lora.add_adapters(network, layers, r=settings.rank, lora_alpha=settings.alpha or settings.rank)
    for name in whole:
        network.get_parameter(name).requires_grad_()
    vars(network)["adapter"] = pipeline.describe_as_base()._replace(base=base, whole=tuple(whole))
    count = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
    log.info(f"Training a LoRA of rank {settings.rank} on {len(layers)} layers: {count:,} parameters.")
