"""The `model.*` keys of the diffusion and flow methods. Like all settings, they import no PyTorch."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from hfgen.config.conditions import TextSettings
from hfgen.config.section import (
    AnyCase,
    Arguments,
    Count,
    Fraction,
    Listed,
    Positive,
    PositiveCount,
    Probability,
    Section,
)
from hfgen.errors import UserError, listing

UNETS, TRANSFORMERS = ("ddpmpp", "ncsnpp", "adm"), ("dit", "ucgm", "jit")
STOCK_NETWORKS = ("UNet2DModel", "DiTTransformer2DModel", "UNet2DConditionModel")
SIZES = {
    "xs": (128, 4, 4),
    "s": (384, 12, 6),
    "b": (768, 12, 12),
    "l": (1024, 24, 16),
    "xl": (1152, 28, 16),
    "h": (1280, 32, 16),
}
"""Width, depth and heads. All but `xs` are published sizes."""

Width = Annotated[PositiveCount, Field(ge=4, le=4096, multiple_of=2)]
Levels = Annotated[list[PositiveCount], Listed, Field(min_length=1, max_length=12)]

_ADM_DEFAULTS = {"channels": 192, "channel_mult": [1, 2, 3, 4], "num_blocks": 3, "attn_resolutions": [32, 16, 8]}
_DEFAULTS = {"adm": _ADM_DEFAULTS, "edm2": _ADM_DEFAULTS | {"attn_resolutions": [16, 8], "embed_mult": None}}

_UNET_KEYS = (
    "channels channel_mult num_blocks attn_resolutions embed_mult noise_mult fourier side_path resample_taps "
    "norm_groups bare_levels"
).split()
_TRANSFORMER_KEYS = (
    "size patch_size width depth heads mlp_ratio rms_norm qk_norm swiglu rotary bottleneck class_tokens "
    "class_tokens_after"
).split()


def _architecture(value: Any) -> Any:
    """In any letter case."""
    classes = {name.lower(): name for name in STOCK_NETWORKS}
    return classes.get(value.lower(), value.lower()) if isinstance(value, str) else value


OwnArch = Literal["ddpmpp", "ncsnpp", "adm", "dit", "ucgm", "jit"]
StockArch = Literal["UNet2DModel", "DiTTransformer2DModel", "UNet2DConditionModel"]


class TransformerPlan(NamedTuple):
    """What an architecture and a size stand for. Each of these can be set by itself, too."""

    width: int
    depth: int
    heads: int
    rms_norm: bool
    qk_norm: bool
    swiglu: bool
    rotary: bool
    bottleneck: int
    class_tokens: int
    class_tokens_after: int

    @classmethod
    def make(cls, arch: str, size: str, **stated: Any) -> "TransformerPlan":
        for word, choices in ((arch, TRANSFORMERS), (size, SIZES)):
            if word not in choices:
                raise UserError(
                    f"A transformer has no architecture or size {word!r}. Choose one of {listing(choices)}."
                )
        stated = {key: stated[key] for key in cls._fields if stated.get(key) is not None}
        modern, jit = arch != "dit", arch == "jit"
        extras = (256 if size == "h" else 128, 32) if jit else (0, 0)
        after = stated.get("depth", SIZES[size][1]) // 3
        plan = cls(*SIZES[size], modern, modern, modern, modern, *extras, after)._replace(**stated)
        if plan.width % (4 * plan.heads):
            raise UserError(f"a width of {plan.width} is not a multiple of 4 times its {plan.heads} heads")
        if plan.class_tokens_after >= plan.depth:
            raise UserError(f"class tokens cannot enter after {plan.class_tokens_after} of {plan.depth} blocks")
        return plan


class BackboneSettings(TextSettings):
    arch: Annotated[Literal[OwnArch, StockArch], BeforeValidator(_architecture)] = "ddpmpp"
    """A U-Net: ddpmpp, ncsnpp or adm. With adm, the next four default to 192, [1,2,3,4], 3 and [32,16,8].
    Or a transformer, which model.size and the keys after it describe: dit, ucgm or jit.
    Or a class of Diffusers: UNet2DModel, DiTTransformer2DModel or UNet2DConditionModel."""
    config: Arguments = None
    """That class's arguments: a config.json, or keys such as model.config.layers_per_block. The data sets the size,
    the channels and the classes."""
    channels: Width = 128
    """A U-Net's base width."""
    channel_mult: Levels = [2, 2, 2]
    """Each level's width, in multiples of the base. Each level after the first halves the resolution."""
    num_blocks: Annotated[Count, Field(le=64)] = 4
    """Residual blocks at each level."""
    bare_levels: Annotated[Count, Field(le=11)] = 0
    """How many of the finest levels have no blocks. One makes a step about three times cheaper, and costs detail."""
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
    norm_groups: Annotated[PositiveCount, Field(le=256)] | None = None
    """The groups of all its norms, which an export to Diffusers needs to be equal; by default a quarter of each
    norm's channels, up to 32."""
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
    """Compute the blocks again in the backward pass, for much less memory and a third more work."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_architecture(cls, values: Any) -> Any:
        return _DEFAULTS.get(str(values.get("arch")).lower(), {}) | values if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if self.text_input == "joined" and self.arch not in TRANSFORMERS:
            raise ValueError(f"text_input=joined is for transformers; for {self.arch}, choose cross or pooled")
        if self.arch in TRANSFORMERS:
            TransformerPlan.make(**self.model_dump())
        return self

    def ignored_keys(self) -> dict[str, str]:
        if self.arch in STOCK_NETWORKS:
            keys = {*_UNET_KEYS, *_TRANSFORMER_KEYS, "dropout"}
            return dict.fromkeys(sorted(keys), f"model.config describes a {self.arch}")
        if self.arch in TRANSFORMERS:
            return dict.fromkeys([*_UNET_KEYS, "config"], f"model.arch={self.arch} is a transformer")
        return dict.fromkeys([*_TRANSFORMER_KEYS, "config"], f"model.arch={self.arch} is a U-Net")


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
    arch: Annotated[Literal[OwnArch, "edm2", StockArch], BeforeValidator(_architecture)] = "dit"  # type: ignore[assignment]
    """A U-Net: ddpmpp, ncsnpp, adm or edm2. With the last two, the next four default to ADM's 192, [1,2,3,4], 3 and
    [32,16,8] or [16,8]. Or a transformer, which model.size and the keys after it describe: dit, ucgm or jit.
    Or a class of Diffusers: UNet2DModel, DiTTransformer2DModel or UNet2DConditionModel."""
    dropout: Fraction = 0
    """Dropout inside the blocks."""
    embed_mult: PositiveCount | None = 4  # type: ignore[assignment]
    """The width of a U-Net's embedding, in multiples of the base; for edm2, by default that of the widest level."""

    def ignored_keys(self) -> dict[str, str]:
        if self.arch == "edm2":
            keys = ("fourier", "side_path", "norm_groups", "bare_levels")
            ignored = dict.fromkeys(keys, "model.arch=edm2 has no such option")
        else:
            ignored = dict.fromkeys(MagnitudeSettings.model_fields, f"model.arch={self.arch} is not EDM2's U-Net")
        return super().ignored_keys() | ignored


class MPUNetSettings(MagnitudeSettings, TextSettings):
    channels: Width = 192
    """The base width."""
    channel_mult: Levels = [1, 2, 3, 4]
    """Each level's width, in multiples of the base. Each level after the first halves the resolution."""
    num_blocks: Annotated[Count, Field(le=64)] = 3
    """Residual blocks at each level."""
    attn_resolutions: Annotated[list[PositiveCount], Listed] = [16, 8]
    """The levels with self-attention, named by their shorter side."""
    dropout: Fraction = 0
    """Dropout inside the blocks."""
    embed_mult: PositiveCount | None = None
    """The width of the embedding, in multiples of the base; by default that of the widest level."""
    noise_mult: PositiveCount | None = None
    """The number of noise features, in multiples of the base; by default the first level's width."""
    resample_taps: Annotated[list[Positive], Listed] = [1, 1]
    """The resampling filter, of even length."""
    gradient_checkpointing: bool = False
    """Compute the blocks again in the backward pass, for much less memory and a third more work."""
    text_input: Annotated[Literal["pooled", "cross"], AnyCase] | None = None
    """How text enters: pooled alone or, by default, also by cross-attention."""
