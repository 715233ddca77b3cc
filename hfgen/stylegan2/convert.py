"""A snapshot of NVlabs/stylegan2-ada-pytorch as a pipeline. Its networks record their constructors' arguments."""

import re
from typing import Any

from diffusers import ModelMixin

from hfgen.errors import UserError
from hfgen.pipelines.snapshot import Stored
from hfgen.stylegan2.networks import StyleGAN2Discriminator, StyleGAN2Generator
from hfgen.stylegan2.pipeline import StyleGAN2Pipeline

_GENERATOR_ORDER = "z_dim c_dim w_dim img_resolution img_channels mapping_kwargs synthesis_kwargs".split()
_DISCRIMINATOR_ORDER = (
    "c_dim img_resolution img_channels architecture channel_base channel_max num_fp16_res conv_clamp cmap_dim "
    "block_kwargs mapping_kwargs epilogue_kwargs"
).split()
_NAMES = {
    **{name: name for name in ("z_dim", "w_dim", "channel_base", "channel_max", "use_noise")},
    "architecture": "arch",
    "c_dim": "label_dim",
    "img_resolution": "sample_size",
    "num_layers": "mapping_layers",
    "lr_multiplier": "mapping_rate",
    "embed_features": "embed_dim",
    "layer_features": "mapping_dim",
    "num_fp16_res": "half_levels",
    "conv_clamp": "clamp",
    "resample_filter": "resample_taps",
    "cmap_dim": "projection_dim",
    "mbstd_group_size": "mbstd_group",
    "mbstd_num_channels": "mbstd_features",
}


def convert_stylegan2(snapshot: dict[str, Any]) -> StyleGAN2Pipeline:
    """Some snapshots are published with the averaged generator alone."""
    averaged, live, discriminator = (snapshot.get(key) for key in ("G_ema", "G", "D"))
    return StyleGAN2Pipeline(
        _generator(averaged or snapshot["G"]),
        discriminator and _discriminator(discriminator),
        averaged and live and _generator(live),
    )


def _generator(stored: Stored) -> ModelMixin:
    config, channels = _config(stored, _GENERATOR_ORDER)
    network = StyleGAN2Generator(out_channels=channels, **config)
    rules = {f"synthesis.b{side}.": f"blocks.{level}." for level, side in enumerate(network.spec.sides)}
    return _load(network, stored, rules | {"mapping.w_avg": "w_avg"})


def _discriminator(stored: Stored) -> ModelMixin:
    config, channels = _config(stored, _DISCRIMINATOR_ORDER)
    network = StyleGAN2Discriminator(in_channels=channels, **config)
    rules = {f"b{side}.": f"blocks.{level}." for level, side in enumerate(network.spec.sides[:0:-1])}
    return _load(network, stored, rules | {"b4.": "head."})


def _config(stored: Stored, order: list[str]) -> tuple[dict[str, Any], int]:
    given = dict(zip(order, stored.state.get("_init_args") or (), strict=False)) | stored.arguments
    groups = [given, *(value for name, value in given.items() if name.endswith("_kwargs") and value)]
    for group in groups:
        if group.get("activation", "lrelu") != "lrelu":
            raise UserError(
                f"The snapshot's activation is {group['activation']}, and hfgen's networks have only lrelu."
            )
    stated = {_NAMES[name]: value for group in groups for name, value in group.items() if name in _NAMES}
    return {"half_levels": 0, "clamp": None} | stated, given["img_channels"]


def _load(network: ModelMixin, stored: Stored, prefixes: dict[str, str]) -> ModelMixin:
    weights = {}
    for name, tensor in stored.tensors():
        old = next((old for old in prefixes if name.startswith(old)), "")
        name = re.sub(r"^mapping\.fc", "mapping.layers.", prefixes.get(old, "") + name.removeprefix(old))
        if not name.endswith("resample_filter"):
            weights[name] = tensor.float()
    network.load_state_dict(weights)
    return network.eval()
