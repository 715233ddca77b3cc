"""The networks that diffusion and flow methods choose from by `model.arch`, and their settings."""

import inspect
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hfgen.config.section import AnyCase, Count, Fraction, Listed, Positive, PositiveCount, Probability, Section
from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.networks import transformer
from hfgen.diffusion.networks.mp_unet import EDM2UNet
from hfgen.diffusion.networks.transformer import DiffusionTransformer
from hfgen.diffusion.networks.unet import EDMUNet

Width = Annotated[PositiveCount, Field(ge=4, le=4096, multiple_of=2)]
Levels = Annotated[list[PositiveCount], Listed, Field(min_length=1, max_length=12)]

_ADM_DEFAULTS = {"channels": 192, "channel_mult": [1, 2, 3, 4], "num_blocks": 3, "attn_resolutions": [32, 16, 8]}
_DEFAULTS = {"adm": _ADM_DEFAULTS, "edm2": _ADM_DEFAULTS | {"attn_resolutions": [16, 8], "embed_mult": None}}


class UNetSettings(Section):
    arch: Annotated[Literal["ddpmpp", "ncsnpp", "adm"], AnyCase] = "ddpmpp"
    """ddpmpp, ncsnpp or adm. With adm, the next four default to 192, [1,2,3,4], 3 and [32,16,8]."""
    channels: Width = 128
    """A U-Net's base width."""
    channel_mult: Levels = [2, 2, 2]
    """Each level's width, in multiples of the base. Each level after the first halves the resolution."""
    num_blocks: Annotated[Count, Field(le=64)] = 4
    """Residual blocks at each level."""
    attn_resolutions: Annotated[list[PositiveCount], Listed] = [16]
    """The levels with self-attention, named by their shorter side."""
    dropout: Fraction = 0.13
    """Dropout inside the blocks."""
    embed_mult: PositiveCount = 4
    """The width of a U-Net's embedding, in multiples of the base."""
    noise_mult: PositiveCount | None = None
    """The number of noise features, in multiples of the base; by default 2 for ncsnpp, else 1."""
    fourier: bool | None = None
    """Random Fourier features of the noise level, and not positional ones; by default for ncsnpp."""
    side_path: bool | None = None
    """A shortcut from the input to each level of the encoder; by default for ncsnpp."""
    resample_taps: Annotated[list[Positive], Listed] | None = None
    """The resampling filter, of even length; by default [1,3,3,1] for ncsnpp, else [1,1]."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_architecture(cls, values: Any) -> Any:
        return _DEFAULTS.get(str(values.get("arch")).lower(), {}) | values if isinstance(values, dict) else values


class BackboneSettings(UNetSettings):
    arch: Annotated[Literal["ddpmpp", "ncsnpp", "adm", "dit", "ucgm", "jit"], AnyCase] = "ddpmpp"  # type: ignore[assignment]
    """A U-Net: ddpmpp, ncsnpp or adm. With adm, the next four default to 192, [1,2,3,4], 3 and [32,16,8].
    Or a transformer, which model.size and the keys after it describe: dit, ucgm or jit."""
    size: Annotated[Literal["xs", "s", "b", "l", "xl", "h"], AnyCase] = "b"
    """A transformer's size: xs, s, b, l, xl or h."""
    patch_size: Annotated[PositiveCount, Field(le=256)] | None = None
    """The side of its patches; by default the smallest power of two, from 2, that gives at most 256 of them."""
    width: Annotated[PositiveCount, Field(le=16_384)] | None = None
    """Its width; by default that of the size."""
    depth: Annotated[PositiveCount, Field(le=256)] | None = None
    """Its number of blocks; by default that of the size."""
    heads: PositiveCount | None = None
    """Its attention heads; by default those of the size."""
    mlp_ratio: Annotated[Positive, Field(le=64)] = 4
    """The width of its MLPs, in multiples of its own. A SwiGLU gets two thirds of that, for the same cost."""
    rms_norm: bool | None = None
    """RMSNorm, and not LayerNorm; by default for ucgm and jit."""
    qk_norm: bool | None = None
    """Normalise queries and keys; by default for ucgm and jit."""
    swiglu: bool | None = None
    """SwiGLU, and not GELU; by default for ucgm and jit."""
    rotary: bool | None = None
    """Rotary positions as well as added ones; by default for ucgm and jit."""
    bottleneck: Annotated[Count, Field(le=16_384)] | None = None
    """The width through which patches enter, or 0 for none; by default 128 for jit, and 256 at size h."""
    class_tokens: Annotated[Count, Field(le=1024)] | None = None
    """How many copies of the class's vector join the patches; by default 32 for jit, else none."""
    class_tokens_after: Count | None = None
    """The number of blocks before they join; by default a third."""
    gradient_checkpointing: bool = False
    """Compute a transformer's blocks again in the backward pass, for much less memory and a third more work."""

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if self.arch in transformer.ARCHITECTURES:
            transformer.Plan.make(**self.model_dump())
        elif self.gradient_checkpointing:
            raise ValueError(f"gradient_checkpointing is for transformers; for {self.arch}, lower train.micro_batch")
        return self


class MagnitudeSettings(Section):
    head_channels: PositiveCount = 64
    """Channels for each attention head of EDM2's U-Net. A narrower block has no attention."""
    logvar_channels: PositiveCount = 128
    """The number of noise features from which EDM2's U-Net estimates the loss's uncertainty."""
    label_balance: Probability = 0.5
    """In EDM2's U-Net, the class's share of the embedding."""
    concat_balance: Probability = 0.5
    """In EDM2's U-Net, a skip connection's share of a decoder block's input."""
    res_balance: Probability = 0.3
    """In EDM2's U-Net, the residual branch's share of a block's output."""
    attn_balance: Probability = 0.3
    """In EDM2's U-Net, attention's share of a block's output."""
    clamp: Positive | None = 256
    """In EDM2's U-Net, the limit on every block's output; null for none."""


class AnyBackboneSettings(MagnitudeSettings, BackboneSettings):
    arch: Annotated[Literal["ddpmpp", "ncsnpp", "adm", "edm2", "dit", "ucgm", "jit"], AnyCase] = "dit"  # type: ignore[assignment]
    """A U-Net: ddpmpp, ncsnpp, adm or edm2. With the last two, the next four default to ADM's 192, [1,2,3,4], 3 and
    [32,16,8] or [16,8]. Or a transformer, which model.size and the keys after it describe: dit, ucgm or jit."""
    dropout: Fraction = 0
    """Dropout inside the blocks."""
    embed_mult: PositiveCount | None = 4  # type: ignore[assignment]
    """The width of a U-Net's embedding, in multiples of the base; for edm2, by default that of the widest level."""


def build_backbone(model: UNetSettings, data: DataInfo, augment_dim: int = 0) -> Any:
    """The network that `model.arch` names. It is given those of the settings that mean something to it."""
    kinds = {"edm2": EDM2UNet} | dict.fromkeys(transformer.ARCHITECTURES, DiffusionTransformer)
    kind, values = kinds.get(model.arch, EDMUNet), model.model_dump()
    values |= {"sample_size": list(data.shape[1:]), "in_channels": data.shape[0], "num_classes": data.num_classes}
    values |= {"augment_dim": augment_dim}
    accepted = inspect.signature(kind.__init__).parameters
    unset = {key for key in ("embed_mult", "resample_taps") if values[key] is None}
    network = kind(**{key: values[key] for key in accepted if key in values and key not in unset})
    if values.get("gradient_checkpointing"):
        network.enable_gradient_checkpointing()
    if isinstance(network, EDM2UNet):
        network.logvar_linear.requires_grad_(False)  # only EDM2's own loss trains it
    return network


def is_static(network: Any) -> bool:
    """Whether training it can be replayed as a graph. Gradient checkpointing reads the random generator's state."""
    return not network.is_gradient_checkpointing


def describe_backbone(network: Any, section: type[Section]) -> Values:
    """The keys of `section` under which the network is built again. Dropout is a choice of each run."""
    config = {"arch": "edm2"} | dict(network.config)
    return {f"model.{key}": config[key] for key in section.model_fields if key in config and key != "dropout"}
