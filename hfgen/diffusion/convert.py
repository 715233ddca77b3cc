"""A snapshot of NVlabs/edm or NVlabs/edm2 as a pipeline.

The architecture is read from the tensors' names and shapes, since a snapshot records only the constructor arguments
that were passed, if any. The two projects lay their U-Nets out alike.
"""

import math
import re
from typing import Any

from diffusers import ModelMixin
from torch import Tensor

from hfgen.diffusion.networks.mp_unet import EDM2UNet
from hfgen.diffusion.networks.unet import EDMUNet
from hfgen.diffusion.pipelines import EDM2Pipeline, EDMPipeline
from hfgen.diffusion.preconditioning import EDMPrecond, IDDPMPrecond, Preconditioning, VEPrecond, VPPrecond
from hfgen.errors import UserError
from hfgen.pipelines.snapshot import Stored

Tensors = dict[str, Tensor]


class _Layout:
    """What a snapshot's U-Net shows of its construction."""

    def __init__(self, network: Stored) -> None:
        self.network = network
        self.tensors = {name: tensor.float() for name, tensor in network.tensors()}
        sizes = {match.groups() for name in self.tensors if (match := re.match(r"dec\.(\d+)x(\d+)_block0", name))}
        self.sizes = sorted(([int(side) for side in size] for size in sizes), reverse=True)
        self.levels = [f"{height}x{width}" for height, width in self.sizes]
        self.blocks: dict[str, Stored] = network.state["_modules"]["dec"].state["_modules"]

    def shape(self, name: str, axis: int) -> int:
        """Of a layer's weight; 0 if there is no such layer."""
        return self.tensors[f"{name}.weight"].shape[axis] if f"{name}.weight" in self.tensors else 0

    def setting(self, name: str, default: Any) -> Any:
        """A constructor argument or, failing that, an attribute of the network or of its first decoder block."""
        holders = (self.network.arguments, self.network.state, self.blocks[f"{self.levels[-1]}_in0"].state)
        return next((holder[name] for holder in holders if name in holder), default)

    def widths(self, conv: str) -> list[int]:
        return [self.shape(f"dec.{level}_block0.{conv}", 0) for level in self.levels]

    def config(self, channels: int, conv: str) -> dict[str, Any]:
        """The arguments that both of our U-Nets take."""
        attending = {name.split("_")[0][4:] for name in self.tensors if re.match(r"dec\.\w+_block\d+\..*qkv", name)}
        return {
            "sample_size": self.sizes[0] if len(set(self.sizes[0])) > 1 else self.sizes[0][0],
            "channels": channels,
            "channel_mult": [width // channels for width in self.widths(conv)],
            "num_blocks": sum(name.startswith(f"{self.levels[0]}_block") for name in self.blocks) - 1,
            "attn_resolutions": [min(size) for size, n in zip(self.sizes, self.levels, strict=True) if n in attending],
            "dropout": self.setting("dropout", 0.0),
        }

    def load_into(self, unet: ModelMixin, rules: list[tuple[str, str]]) -> ModelMixin:
        rules = [*rules, (r"^enc\.\w+_conv\.", "stem."), (r"^dec\.\w+_in(\d)", r"middle.\1"), (r"^out_conv", "head")]
        for index, level in enumerate(self.levels):
            depth = len(self.levels) - 1 - index
            rules += [
                (rf"^enc\.{level}_block", f"encoder.{index}."),
                (rf"^enc\.{level}_down", f"downs.{index - 1}"),
                (rf"^enc\.{level}_aux_residual\.weight", f"side_paths.{index - 1}.conv.weight"),
                (rf"^enc\.{level}_aux_residual", f"side_paths.{index - 1}"),
                (rf"^dec\.{level}_block", f"decoder.{depth}."),
                (rf"^dec\.{level}_up", f"ups.{depth - 1}"),
            ]
        weights = {}
        for name, tensor in self.tensors.items():
            for pattern, replacement in rules:
                name = re.sub(pattern, replacement, name)
            if ".qkv." in name:  # the snapshot interleaves query, key and value with a stride of 3
                tensor = tensor.unflatten(0, (-1, 3)).transpose(0, 1).flatten(0, 1)
            if not name.endswith("resample_filter"):
                weights[name] = tensor.flatten(1) if re.search(r"\.(qkv|proj)\.weight", name) else tensor
        unet.load_state_dict(weights)
        return unet.eval()


def convert_edm(snapshot: dict[str, Any]) -> EDMPipeline:
    denoiser = snapshot["ema"]
    precond, layout = _preconditioning(denoiser), _Layout(denoiser.state["_modules"]["model"])
    tensors, top = layout.tensors, layout.levels[0]
    if any(re.search("_aux_(skip|down|up)", name) for name in tensors):
        raise UserError("The snapshot's network has a `skip` encoder or decoder, which hfgen does not have.")
    adm, side_path = layout.network.class_name == "DhariwalUNet", any("_aux_residual" in name for name in tensors)
    features, in_channels = layout.shape("map_layer0", 1), layout.shape(f"enc.{top}_conv", 1)
    channels = features if adm else layout.shape(f"enc.{top}_conv", 0)
    kernel = next((tensor for name, tensor in tensors.items() if name.endswith("resample_filter")), None)
    taps = [1, 1] if kernel is None else (kernel[0, 0].sum(0) / kernel[0, 0, 0].sum()).tolist()
    unet = EDMUNet(
        arch="adm" if adm else "ncsnpp" if side_path else "ddpmpp",
        in_channels=in_channels,
        num_classes=layout.shape("map_label", 1),
        augment_dim=layout.shape("map_augment", 1),
        embed_mult=layout.shape("map_layer0", 0) // channels,
        fourier="map_noise.freqs" in tensors,
        noise_mult=features // channels,
        side_path=side_path,
        resample_taps=taps,
        **layout.config(channels, "conv0"),
    )
    fourier = tensors.pop("map_noise.freqs", None)
    tensors["map_frequencies"] = unet.embedding.frequencies if fourier is None else 2 * math.pi * fourier
    for name in filter(re.compile(r"(dec\.\w+_aux|out)_conv").match, tensors):
        tensors[name] = tensors[name][:in_channels]  # iDDPM also predicts a variance, which sampling never reads
    rules = [
        (r"^map_", "embedding."),
        (r"^(dec\.\w+_aux|out)_norm", "head_norm"),
        (r"^dec\.\w+_aux_conv", "head"),
        (r"\.norm2\.", ".attention.norm."),
        (r"\.(qkv|proj)\.", r".attention.\1."),
    ]
    return EDMPipeline.assemble(layout.load_into(unet, rules), precond, guidable=layout.setting("label_dropout", 0) > 0)


def convert_edm2(snapshot: dict[str, Any]) -> EDM2Pipeline:
    denoiser = snapshot["ema"]
    layout = _Layout(denoiser.state["_modules"]["unet"])
    layout.tensors |= {name: tensor.float() for name, tensor in denoiser.tensors() if name.startswith("logvar")}
    features, embed_dim = layout.shape("emb_noise", 1), layout.shape("emb_noise", 0)
    channels = layout.setting("model_channels", math.gcd(features, embed_dim, *layout.widths("conv_res0")))
    # Each block with attention bounds the channels of a head from above; the tightest bound fits them all.
    head_bounds = [
        layout.shape(f"dec.{name}.attn_proj", 0) // block.state["num_heads"]
        for name, block in layout.blocks.items()
        if block.state["num_heads"]
    ]
    unet = EDM2UNet(
        in_channels=layout.shape("out_conv", 0),
        num_classes=layout.shape("emb_label", 1),
        head_channels=layout.setting("channels_per_head", min(head_bounds, default=2**16)),
        noise_mult=features // channels,
        embed_mult=embed_dim // channels,
        logvar_channels=layout.shape("logvar_linear", 1),
        label_balance=layout.setting("label_balance", 0.5),
        concat_balance=layout.setting("concat_balance", 0.5),
        res_balance=layout.setting("res_balance", 0.3),
        attn_balance=layout.setting("attn_balance", 0.3),
        clamp=layout.setting("clip_act", 256.0),
        resample_taps=list(layout.setting("resample_filter", (1, 1))),
        **layout.config(channels, "conv_res0"),
    )
    layout.load_into(unet, [(r"\.attn_", ".")])
    space = _latent_space(snapshot.get("encoder"))
    return EDM2Pipeline.assemble(unet, EDMPrecond(denoiser.state["sigma_data"]), guidable=False, latent_space=space)


def _preconditioning(denoiser: Stored) -> Preconditioning:
    state = denoiser.state
    match denoiser.class_name:
        case "VPPrecond":
            return VPPrecond(state["beta_d"], state["beta_min"], state["M"], state["epsilon_t"])
        case "VEPrecond":
            return VEPrecond(state["sigma_min"], state["sigma_max"])
        case "iDDPMPrecond":
            return IDDPMPrecond(state.get("M", 1000), state.get("C_1", 0.001), state.get("C_2", 0.008))
    return EDMPrecond(state["sigma_data"])


def _latent_space(encoder: Stored | None) -> dict[str, Any] | None:
    """The snapshot's model works on z·scale + bias."""
    if encoder is None or "vae_name" not in encoder.state:
        return None
    scale, bias = encoder.state["scale"].value, encoder.state["bias"].value
    name = str(encoder.state["vae_name"])
    return {"mean": (-bias / scale).tolist(), "std": (0.5 / scale).tolist(), "unit_range": True, "vae": name}
