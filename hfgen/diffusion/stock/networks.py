"""Diffusers' networks as backbones: building one for the data, and calling it as hfgen's are called.

A network with K classes has K + 1 rows in its class table. The last is the null class.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from hfgen.config.text import Values
from hfgen.diffusion.network_settings import STOCK_NETWORKS, BackboneSettings
from hfgen.errors import UserError, did_you_mean, first_line
from hfgen.models.classes import ClassRows

DIT = "DiTTransformer2DModel"
_SET_BY_THE_DATA = ("sample_size", "in_channels", "num_class_embeds", "num_embeds_ada_norm")
_UNSUPPORTED = ("class_embed_type", "addition_embed_type", "time_cond_proj_dim", "encoder_hid_dim_type")


def is_stock(network: Any) -> bool:
    return type(network).__name__ in STOCK_NETWORKS


def is_dit(network: Any) -> bool:
    return type(network).__name__ == DIT


def needs_whole_timesteps(network: Any) -> bool:
    return is_stock(network) and network.config.get("time_embedding_type") == "learned"


def sample_shape(network: Any) -> tuple[int, ...]:
    size = network.config.sample_size
    return network.config.in_channels, *((size, size) if isinstance(size, int) else size)


def stride(network: Any) -> int:
    return network.config.patch_size if is_dit(network) else 2 ** (len(network.config.block_out_channels) - 1)


def count_classes(network: Any) -> int:
    return network.config.num_embeds_ada_norm if is_dit(network) else (network.config.num_class_embeds or 1) - 1


def class_table_names(network: Any) -> list[str]:
    """A DiT has a copy of the table in every block."""
    return [name for name, _ in network.named_parameters() if name.endswith(("class_embedding.weight", "table.weight"))]


def call(network: Any, x: Tensor, time: Tensor, labels: Tensor | None, **condition: Any) -> Tensor:
    """F(x; time). `labels` are one-hot rows; None or a row of zeros is the null class."""
    check_size(network, *x.shape[2:])
    classes, time = count_classes(network), time.expand(x.shape[0])
    if classes or is_dit(network):
        ids = torch.full(time.shape, classes, device=x.device)
        condition["class_labels"] = ids if labels is None else torch.where(labels.amax(1) > 0, labels.argmax(1), ids)
    if needs_whole_timesteps(network):
        time = time.round().long()
    if "encoder_hidden_states" in condition:
        condition["encoder_hidden_states"] = condition["encoder_hidden_states"].to(network.dtype)
    output = network(x.to(network.dtype), timestep=time, **condition, return_dict=False)[0]
    return output[:, : x.shape[1]].float()  # any further channels are a variance


def build(
    model: BackboneSettings, shape: Sequence[int], num_classes: int, augment_dim: int = 0, text_dim: int = 0
) -> Any:
    """The class that `model.arch` names, with `model.config`, for samples of `shape`."""
    if augment_dim:
        raise UserError(f"A {model.arch} cannot be told how a sample was augmented. Leave method.augment out.")
    kind, (channels, height, width) = getattr(diffusers, model.arch), shape
    accepted = list(inspect.signature(kind.__init__).parameters)[1:]
    config = {key: value for key, value in (model.config or {}).items() if not key.startswith("_")}
    for key in config.keys() - set(accepted):
        raise UserError(f"model.config.{key} is no argument of {model.arch}.{did_you_mean(key, accepted)}")
    has_variance = config.get("out_channels") == 2 * config.get("in_channels", channels)
    config |= {"sample_size": height if height == width else [height, width], "in_channels": channels}
    config["out_channels"] = 2 * channels if has_variance else channels
    if model.arch == DIT:
        config["num_embeds_ada_norm"] = num_classes
    else:
        config["num_class_embeds"] = num_classes + 1 if num_classes else None
    if model.arch == "UNet2DConditionModel":
        if not text_dim:
            raise UserError(f"A {model.arch} needs captions: a column of text, or a .txt file beside each image.")
        config["cross_attention_dim"] = text_dim
    check_config(config, "model.config")
    try:
        network = kind(**config)
    except (TypeError, ValueError, IndexError, NotImplementedError, RuntimeError) as error:
        raise UserError(f"model.config does not describe a {model.arch}: {first_line(error)}.") from None
    check_size(network, height, width)
    _prepare_class_tables(network)
    if model.gradient_checkpointing:
        network.enable_gradient_checkpointing()
    return network


def describe(network: Any) -> Values:
    """The settings under which `build` makes this network again."""
    accepted = inspect.signature(type(network).__init__).parameters.keys() - set(_SET_BY_THE_DATA)
    config = {f"model.config.{key}": value for key, value in network.config.items() if key in accepted}
    return {"model.arch": type(network).__name__, **config}


def check_config(config: Any, subject: str) -> None:
    if config.get("time_embedding_type") == "fourier":
        raise UserError(f"{subject} has a fourier time embedding, which is for score models. hfgen cannot use those.")
    for key in _UNSUPPORTED:
        if config.get(key) is not None:
            raise UserError(f"{subject} sets {key}, so the network needs an input that hfgen does not give it.")


def check_labels(rows: Tensor) -> None:
    if not (((rows == 0) | (rows == 1)).all() and rows.sum(1).max() <= 1):
        raise UserError("A network of Diffusers takes one class for each image, and no blend of classes.")


def check_size(network: Any, height: int, width: int) -> None:
    name, unit = type(network).__name__, stride(network)
    if (name == DIT and height != width) or height % unit or width % unit:
        sides = "equal sides" if name == DIT else "sides"
        raise UserError(f"This {name} needs {sides} that are multiples of {unit}, and is given {height}×{width}.")


@torch.no_grad()
def _prepare_class_tables(network: Any) -> None:
    network.class_tables = dict.fromkeys(class_table_names(network), ClassRows())
    if is_dit(network):
        for block in network.transformer_blocks:  # each would drop labels by itself, from PyTorch's generator
            block.norm1.emb.class_embedder.dropout_prob = 0
    elif isinstance(network.class_embedding, nn.Embedding):
        # New classes change nothing at first. The null class stays at zero, so it is the network without the table.
        network.class_embedding.weight.zero_()
        network.class_embedding.padding_idx = count_classes(network)
