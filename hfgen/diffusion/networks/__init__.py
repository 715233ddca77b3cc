"""U-Nets and transformers, and building the one that `model.arch` names."""

import inspect
from collections.abc import Sequence
from typing import Any

from hfgen.config.conditions import KINDS, Conditions, TextSettings
from hfgen.config.section import Section
from hfgen.config.text import Values
from hfgen.diffusion.network_settings import STOCK_NETWORKS, TRANSFORMERS, BackboneSettings
from hfgen.diffusion.networks.mp_unet import EDM2UNet
from hfgen.diffusion.networks.transformer import DiffusionTransformer
from hfgen.diffusion.networks.unet import EDMUNet
from hfgen.diffusion.stock import networks as stock


def build_backbone(
    model: BackboneSettings,
    shape: Sequence[int],
    num_classes: int,
    augment_dim: int = 0,
    conditions: Conditions | None = None,
) -> Any:
    """The network for samples of `shape`. It is given those of the settings that its class takes."""
    if model.arch in STOCK_NETWORKS:
        return stock.build(model, shape, num_classes, augment_dim, conditions.text_dim if conditions else 0)
    kinds = {"edm2": EDM2UNet} | dict.fromkeys(TRANSFORMERS, DiffusionTransformer)
    kind, values = kinds.get(model.arch, EDMUNet), model.model_dump()
    values |= {"sample_size": list(shape[1:]), "in_channels": shape[0]}
    values |= {"num_classes": num_classes, "augment_dim": augment_dim}
    values |= condition_options(model, conditions or Conditions())
    accepted = inspect.signature(kind.__init__).parameters
    unset = {key for key in ("embed_mult", "resample_taps") if values[key] is None}
    network = kind(**{key: values[key] for key in accepted if key in values and key not in unset})
    if model.gradient_checkpointing:
        network.enable_gradient_checkpointing()
    if isinstance(network, EDM2UNet):
        network.logvar_linear.requires_grad_(False)  # only EDM2's own loss trains it
    return network


def usable_conditions(model: TextSettings) -> tuple[str, ...]:
    arch = getattr(model, "arch", None)
    if arch in STOCK_NETWORKS:
        return ("captions",) if arch == "UNet2DConditionModel" else ()
    return KINDS


def condition_options(model: TextSettings, conditions: Conditions) -> dict[str, Any]:
    """A network without text records `cross`, since that leaves it unchanged if a later run adds text."""
    usual = "joined" if getattr(model, "arch", None) in TRANSFORMERS else "cross"
    return conditions.network_options | {"text_input": (model.text_input or usual) if conditions.text_dim else "cross"}


def is_static(network: Any) -> bool:
    """Whether its training can be a CUDA graph. Gradient checkpointing reads the random generator's state."""
    return not network.is_gradient_checkpointing


def describe_backbone(network: Any, section: type[Section]) -> Values:
    """The keys of `section` under which the network is built again. Dropout is a choice of each run."""
    if stock.is_stock(network):
        return stock.describe(network)
    config = {"arch": "edm2"} | dict(network.config)
    return {f"model.{key}": config[key] for key, _ in section.entries() if key in config and key != "dropout"}
