"""An ADM U-Net as the `UNet2DModel` that computes the same."""

import re
from typing import Any

import torch
from diffusers import UNet2DModel
from torch import Tensor, nn

from hfgen.diffusion.networks.layers import Attention
from hfgen.diffusion.networks.unet import EDMUNet
from hfgen.errors import UserError

_NAMES = {
    r"^stem\.": "conv_in.",
    r"^head_norm\.": "conv_norm_out.",
    r"^head\.": "conv_out.",
    r"^embedding\.layer0": "time_embedding.linear_1",
    r"^embedding\.layer1": "time_embedding.linear_2",
    r"^encoder\.(\d+)": r"down_blocks.\1.resnets",
    r"^decoder\.(\d+)": r"up_blocks.\1.resnets",
    r"^downs\.(\d+)": r"down_blocks.\1.downsamplers.0",
    r"^ups\.(\d+)": r"up_blocks.\1.upsamplers.0",
    r"^middle": "mid_block.resnets",
    r"resnets\.(\d+)\.attention\.": r"attentions.\1.",
    r"\.norm\.": ".group_norm.",
    r"\.proj\.": ".to_out.0.",
    r"\.(norm|conv)1\.": r".\g<1>2.",
    r"\.(norm|conv)0\.": r".\g<1>1.",
    r"\.affine\.": ".time_emb_proj.",
    r"\.skip\.": ".conv_shortcut.",
}
"""Applied in this order."""


def as_unet_2d(network: Any) -> UNet2DModel:
    """Its class table gains a last row of zeros, the null class. The augmentation's embedding is zero in sampling."""
    if reason := _obstacle(network):
        raise UserError(f"Diffusers has no network that computes the same, since {reason}. Use --format onnx.")
    config, (channels, height, width) = network.config, network.sample_shape
    attends = [any(isinstance(block.attention, Attention) for block in blocks) for blocks in network.encoder]
    (groups,) = _group_counts(network)
    stock = UNet2DModel(
        sample_size=height if height == width else [height, width],
        in_channels=channels,
        out_channels=channels,
        block_out_channels=network.widths,
        layers_per_block=config.num_blocks,
        time_embedding_dim=config.channels * config.embed_mult,
        down_block_types=["AttnDownBlock2D" if own else "ResnetDownsampleBlock2D" for own in attends],
        up_block_types=["AttnUpBlock2D" if own else "ResnetUpsampleBlock2D" for own in reversed(attends)],
        downsample_type="resnet",
        upsample_type="resnet",
        resnet_time_scale_shift="scale_shift",
        add_attention=isinstance(network.middle[0].attention, Attention),
        attention_head_dim=min(_head_widths(network), default=64),
        norm_num_groups=groups,
        attn_norm_num_groups=groups,
        num_class_embeds=config.num_classes + 1 if config.num_classes else None,
    )
    stock.load_state_dict(_bare_levels(network, stock) | _renamed(network.state_dict()))
    return stock.eval()


def _obstacle(network: Any) -> str | None:
    if not isinstance(network, EDMUNet) or network.config.arch != "adm":
        return f"model.arch is {network.config.get('arch', 'edm2')}, and not adm or one of its own classes"
    config = network.config
    if config.num_blocks == 0 and (len(set(network.widths)) > 1 or _head_widths(network.decoder)):
        return "model.num_blocks is 0, which it has only for equally wide levels without attention"
    if config.channel_mult[0] != 1:
        return "model.channel_mult does not begin with 1"
    if (
        config.fourier
        or config.side_path
        or (config.noise_mult or 1) != 1
        or not all(block.resample.is_box for block in network.downs)
    ):
        return "this one has some of NCSN++'s options"
    if len(_group_counts(network)) > 1:
        return "this one's norms differ in their number of groups, which model.norm_groups makes equal"
    if len(_head_widths(network)) > 1:
        return "this one's attention heads differ in width"
    return None


def _bare_levels(network: EDMUNet, stock: UNet2DModel) -> dict[str, Tensor]:
    """The weights of blocks whose residual branches are zero, and whose shortcuts add the skip connection once."""
    weights: dict[str, Tensor] = {}
    for level in range(network.bare_levels):
        depth, identity = len(network.widths) - 1 - level, torch.eye(network.widths[level])[:, :, None, None]
        homes = (f"down_blocks.{level}.", f"up_blocks.{depth - 1}.upsamplers.", f"up_blocks.{depth}.resnets.")
        weights |= {name: 0 * own for name, own in stock.state_dict().items() if name.startswith(homes)}
        for index in range(network.config.num_blocks + 1):
            weights[f"{homes[2]}{index}.conv_shortcut.weight"] = torch.cat([identity, (index == 0) * identity], dim=1)
        if isinstance(narrowing := network.ups[depth - 1].narrow, nn.Conv2d):
            weights[f"{homes[2]}0.conv_shortcut.weight"] = torch.cat([narrowing.weight.detach(), identity], dim=1)
            weights[f"{homes[2]}0.conv_shortcut.bias"] = narrowing.get_parameter("bias").detach()
    return weights


def _group_counts(network: nn.Module) -> set[int]:
    return {layer.num_groups for layer in network.modules() if isinstance(layer, nn.GroupNorm)}


def _head_widths(network: nn.Module) -> set[int]:
    return {layer.proj.in_features // layer.heads for layer in network.modules() if isinstance(layer, Attention)}


def _renamed(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in weights.items():
        if name == "embedding.label.weight":
            renamed["class_embedding.weight"] = torch.cat([tensor.T, torch.zeros_like(tensor.T[:1])])
        elif name not in ("embedding.frequencies", "embedding.augment.weight") and ".narrow." not in name:
            for pattern, replacement in _NAMES.items():
                name = re.sub(pattern, replacement, name)
            if ".qkv." in name:
                renamed |= {
                    name.replace("qkv", f"to_{part}"): own for part, own in zip("qkv", tensor.chunk(3), strict=True)
                }
            else:
                renamed[name] = tensor
    return renamed
