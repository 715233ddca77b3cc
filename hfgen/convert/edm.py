"""A snapshot of NVlabs/edm as an `EDMPipeline`."""

import math
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from hfgen.convert.snapshot import Stored, read_snapshot
from hfgen.errors import UserError
from hfgen.models.unet import EDMUNet
from hfgen.pipelines.edm import EDMPipeline
from hfgen.schedulers.preconditioning import EDM, VE, VP, Preconditioning

_DEFAULTS: dict[str, dict[str, Any]] = {
    "SongUNet": {"model_channels": 128, "channel_mult": [1, 2, 2, 2], "num_blocks": 4, "attn_resolutions": [16]},
    "DhariwalUNet": {
        "model_channels": 192,
        "channel_mult": [1, 2, 3, 4],
        "num_blocks": 3,
        "attn_resolutions": [32, 16, 8],
    },
}


def convert_edm(path: Path) -> EDMPipeline:
    denoiser = read_snapshot(path).get("ema")
    if not isinstance(denoiser, Stored):
        raise UserError(f"{path} has no averaged network under `ema`, so it is not an EDM snapshot.")
    precond = _preconditioning(denoiser)
    network = denoiser.state["_modules"]["model"]
    unet = EDMUNet(**_unet_config(network))
    unet.load_state_dict(_weights(network, unet))
    return EDMPipeline.assemble(unet.eval(), precond, guidable=network.arguments.get("label_dropout", 0) > 0)


def _preconditioning(denoiser: Stored) -> Preconditioning:
    state = denoiser.state
    match denoiser.class_name:
        case "VPPrecond":
            return VP(state["beta_d"], state["beta_min"], state["M"], state["epsilon_t"])
        case "VEPrecond":
            return VE(state["sigma_min"], state["sigma_max"])
        case "EDMPrecond":
            return EDM(state["sigma_data"])
    raise UserError(f"The snapshot holds a {denoiser.class_name}. Only VP, VE and EDM preconditioning convert.")


def _unet_config(network: Stored) -> dict[str, Any]:
    given = _DEFAULTS[network.class_name] | network.arguments
    if "img_resolution" not in given:
        raise UserError("The snapshot does not record its network's constructor arguments, so it cannot be converted.")
    if "skip" in (given.get("encoder_type"), given.get("decoder_type")):
        raise UserError("The snapshot's network has a `skip` encoder or decoder, which hfgen does not have.")
    side_path = given.get("encoder_type") == "residual"
    return {
        "arch": "adm" if network.class_name == "DhariwalUNet" else "ncsnpp" if side_path else "ddpmpp",
        "sample_size": given["img_resolution"],
        "in_channels": given["in_channels"],
        "num_classes": given.get("label_dim", 0),
        "augment_dim": given.get("augment_dim", 0),
        "channels": given["model_channels"],
        "channel_mult": list(given["channel_mult"]),
        "num_blocks": given["num_blocks"],
        "attn_resolutions": list(given["attn_resolutions"]),
        "dropout": given.get("dropout", 0.1),
        "embed_mult": given.get("channel_mult_emb", 4),
        "fourier": given.get("embedding_type") == "fourier",
        "noise_mult": given.get("channel_mult_noise", 1),
        "side_path": side_path,
        "resample_taps": list(given.get("resample_filter", (1, 1))),
    }


def _renames(unet: EDMUNet) -> list[tuple[str, str]]:
    """Patterns for the snapshot's names, with their replacements."""
    rules = [
        (r"^map_", "embedding."),
        (r"^enc\.\w+_conv\.", "stem."),
        (r"^dec\.\w+_in(\d)", r"middle.\1"),
        (r"^(dec\.\w+_aux|out)_norm", "head_norm"),
        (r"^(dec\.\w+_aux|out)_conv", "head"),
        (r"\.norm2\.", ".attention.norm."),
        (r"\.(qkv|proj)\.", r".attention.\1."),
    ]
    levels = len(unet.encoder)
    for level in range(levels):
        side, depth = unet.config.sample_size >> level, levels - 1 - level
        rules += [
            (rf"^enc\.{side}x{side}_block", f"encoder.{level}."),
            (rf"^enc\.{side}x{side}_down", f"downs.{level - 1}"),
            (rf"^enc\.{side}x{side}_aux_residual\.weight", f"side_paths.{level - 1}.conv.weight"),
            (rf"^enc\.{side}x{side}_aux_residual", f"side_paths.{level - 1}"),
            (rf"^dec\.{side}x{side}_block", f"decoder.{depth}."),
            (rf"^dec\.{side}x{side}_up", f"ups.{depth - 1}"),
        ]
    return rules


def _weights(network: Stored, unet: EDMUNet) -> dict[str, Tensor]:
    weights = {"embedding.frequencies": unet.embedding.frequencies}
    rules = _renames(unet)
    for name, tensor in network.tensors():
        tensor = tensor.float()
        if name == "map_noise.freqs":
            weights["embedding.frequencies"] = 2 * math.pi * tensor
        elif not name.endswith("resample_filter"):
            for pattern, replacement in rules:
                name = re.sub(pattern, replacement, name)
            if ".qkv." in name:  # the snapshot interleaves query, key and value with a stride of 3
                tensor = tensor.unflatten(0, (-1, 3)).transpose(0, 1).flatten(0, 1)
            weights[name] = tensor.flatten(1) if ".attention." in name and tensor.ndim == 4 else tensor
    return weights
