"""One diffusion transformer for DiT and SiT (arXiv 2212.09748, 2401.08740), UCGM's variant of them, and JiT."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin  # noqa: F401  (the stock loader looks for ModelMixin in this module)
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import get_timestep_embedding
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from hfgen.diffusion.network_settings import TransformerPlan
from hfgen.diffusion.networks.conditions import ConditionEmbedding, CrossAttention, Tokens, ZeroLinear, check_text_input
from hfgen.diffusion.networks.dropout import Dropout
from hfgen.diffusion.networks.unet import conditioning, embed_conditions
from hfgen.errors import UserError
from hfgen.models.base import StrictModel
from hfgen.models.classes import ClassTable

_EPS, _TIME_FEATURES = 1e-6, 256


def sinusoids(values: Tensor, features: int, cos_first: bool = False) -> Tensor:
    """[N] to [N, features]: sines and cosines at frequencies that fall from 1 towards 1/10,000."""
    return get_timestep_embedding(values, features, flip_sin_to_cos=cos_first, downscale_freq_shift=0)


def patch_grid(height: int, width: int, patch: int) -> tuple[int, int]:
    return -(-height // patch), -(-width // patch)


def smallest_patch(height: int, width: int, max_tokens: int, at_least: int = 1) -> int:
    """The first of at_least·2ⁿ that cuts an image into at most `max_tokens` patches."""
    rows, columns = patch_grid(height, width, at_least)
    return at_least if rows * columns <= max_tokens else smallest_patch(height, width, max_tokens, 2 * at_least)


def to_patches(x: Tensor, patch: int) -> Tensor:
    """[N, C, H, W] to [N, patches, patch·patch·C], row by row. Sides that `patch` does not divide are padded."""
    x = F.pad(x, (0, -x.shape[3] % patch, 0, -x.shape[2] % patch))
    blocks = x.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
    return blocks.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def from_patches(tokens: Tensor, patch: int, height: int, width: int) -> Tensor:
    blocks = tokens.unflatten(2, (patch, patch, -1)).unflatten(1, patch_grid(height, width, patch))
    return blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)[:, :, :height, :width]


def position_table(rows: int, columns: int, width: int) -> Tensor:
    """[rows·columns, width]: the sinusoids of each token's column, then those of its row."""
    index = torch.arange(rows * columns)
    return torch.cat([sinusoids(index % columns, width // 2), sinusoids(index // columns, width // 2)], dim=1)


def rotation_table(rows: int, columns: int, head_width: int, unrotated: int = 0) -> Tensor:
    """[2, unrotated + rows·columns, head_width / 2]: the sines and cosines by which `rotate` turns each token."""
    index = F.pad(torch.arange(rows * columns), (unrotated, 0))
    axes = [sinusoids(place, head_width // 2).unflatten(1, (2, -1)) for place in (index // columns, index % columns)]
    return torch.cat(axes, dim=2).transpose(0, 1).contiguous()


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Rotary positions for [N, tokens, heads, part]: dot products then depend on two tokens' offset alone."""
    sin, cos = table[:, -x.shape[1] :, None]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


def modulate(x: Tensor, shift: Tensor, scale: Tensor, rms: bool) -> Tensor:
    normalise = F.rms_norm if rms else F.layer_norm
    return torch.addcmul(shift, normalise(x, x.shape[-1:], eps=_EPS), 1 + scale)


class Condition(nn.Module):
    """The class's vector, and its sum with those of the time, the augmentation and any `others`; in float32."""

    def __init__(self, width: int, num_classes: int, augment_dim: int) -> None:
        super().__init__()
        self.layer0, self.layer1 = nn.Linear(_TIME_FEATURES, width), nn.Linear(width, width)
        self.label = nn.Linear(num_classes, width) if num_classes else None  # its bias is the null class
        self.class_tables = {"label.weight": ClassTable(is_added=True)} if num_classes else {}
        self.augment = nn.Linear(augment_dim, width, bias=False) if augment_dim else None

    def forward(
        self, time: Tensor, labels: Tensor, augment_labels: Tensor | None, others: Tensor | float = 0.0
    ) -> tuple[Tensor, Tensor]:
        dtype = self.layer0.weight.dtype
        with torch.autocast(time.device.type, enabled=False):
            z = self.layer1(F.silu(self.layer0(sinusoids(time, _TIME_FEATURES, cos_first=True).to(dtype))))
            if self.augment is not None and augment_labels is not None:
                z = z + self.augment(augment_labels.to(dtype))
            if isinstance(others, Tensor):
                z = z + others
            label = torch.zeros_like(z) if self.label is None else self.label(labels.to(dtype))
            return label[:, None], F.silu(z + label)[:, None]


class TransformerBlock(nn.Module):
    """Attention and an MLP. The condition shifts and scales what enters each, and gates what leaves (adaLN-Zero)."""

    def __init__(self, plan: TransformerPlan, mlp_ratio: float, dropout: float, cross: bool = False) -> None:
        super().__init__()
        self.plan, width = plan, plan.width
        # Rounded up to a multiple of 16, on which tensor cores are fast.
        hidden = 16 * math.ceil(width * mlp_ratio * (2 / 3 if plan.swiglu else 1) / 16)
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.qk_gains = nn.Parameter(torch.ones(2, width // plan.heads)) if plan.qk_norm else None
        self.up, self.down = nn.Linear(width, hidden * (2 if plan.swiglu else 1)), nn.Linear(hidden, width)
        self.dropout = Dropout(dropout)
        self.cross = CrossAttention(width, width, plan.heads) if cross else None

    def forward(
        self,
        x: Tensor,
        condition: Tensor,
        rotation: Tensor | None,
        text: Tokens | None = None,
        keys: Tensor | None = None,
    ) -> Tensor:
        """`keys`, [N, 1, 1, tokens], is true for the tokens of x that may be attended to; by default all."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, dim=2)
        x = torch.addcmul(x, gate, self._attend(modulate(x, shift, scale, self.plan.rms_norm), rotation, keys))
        if self.cross is not None and text is not None:
            x = x + self.cross(x, text)
        return torch.addcmul(x, mlp_gate, self._mlp(modulate(x, mlp_shift, mlp_scale, self.plan.rms_norm)))

    def _attend(self, x: Tensor, rotation: Tensor | None, keys: Tensor | None) -> Tensor:
        *pair, value = self.qkv(x).unflatten(2, (3, self.plan.heads, -1)).unbind(2)
        if self.qk_gains is not None:
            pair = [gain * F.rms_norm(h, h.shape[-1:], eps=_EPS) for h, gain in zip(pair, self.qk_gains, strict=True)]
        if rotation is not None:
            pair = [rotate(h, rotation) for h in pair]
        query, key, value = (h.to(value.dtype).transpose(1, 2) for h in (*pair, value))
        return self.proj(F.scaled_dot_product_attention(query, key, value, keys).transpose(1, 2).flatten(2))

    def _mlp(self, x: Tensor) -> Tensor:
        h = self.up(x)
        if not self.plan.swiglu:
            return self.down(self.dropout(F.gelu(h, approximate="tanh")))
        gate, signal = h.chunk(2, dim=2)
        return self.down(self.dropout(F.silu(gate) * signal))


class DiffusionTransformer(StrictModel, ConfigMixin):
    """A transformer over patches, called like `EDMUNet`. What its time and its output mean is up to the pipeline.

    Args:
        arch: `dit`; `ucgm`, which has `rms_norm`, `qk_norm`, `swiglu` and `rotary`; or `jit`, which has those, a
            `bottleneck` and `class_tokens`. These arguments follow `arch` when left at None.
        size: `xs`, `s`, `b`, `l`, `xl` or `h`, which `width`, `depth` and `heads` follow when left at None.
        patch_size: By default the smallest power of two, from 2, that gives at most 256 tokens.
        bottleneck: The width through which patches are projected on their way in; 0 for none.
        class_tokens: How many copies of the class's vector join the patches, after `class_tokens_after` blocks.
        text_input: `pooled`; or with that `cross`, for cross-attention, or `joined`, for tokens before the patches.
    """

    _supports_gradient_checkpointing = True
    _keep_in_fp32_modules = ["embedding", "conditions"]
    _repeated_blocks = ["TransformerBlock"]
    positions: Tensor
    rotation: Tensor | None

    @register_to_config
    def __init__(
        self,
        arch: str = "dit",
        size: str = "b",
        sample_size: int | Sequence[int] = 32,
        in_channels: int = 4,
        num_classes: int = 0,
        augment_dim: int = 0,
        patch_size: int | None = None,
        width: int | None = None,
        depth: int | None = None,
        heads: int | None = None,
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
        rms_norm: bool | None = None,
        qk_norm: bool | None = None,
        swiglu: bool | None = None,
        rotary: bool | None = None,
        bottleneck: int | None = None,
        class_tokens: int | None = None,
        class_tokens_after: int | None = None,
        condition_channels: int = 0,
        text_dim: int = 0,
        text_input: str = "cross",
        number_dim: int = 0,
    ) -> None:
        super().__init__()
        check_text_input(text_input, is_transformer=True)
        self.plan = plan = TransformerPlan.make(**self.config)
        sides = (sample_size, sample_size) if isinstance(sample_size, int) else (sample_size[0], sample_size[1])
        self.sample_shape, self.classes = (in_channels, *sides), num_classes
        self.patch = patch_size or smallest_patch(*sides, max_tokens=256, at_least=2)
        self.gradient_checkpointing = False
        grid, values = patch_grid(*sides, self.patch), in_channels * self.patch**2
        rotation = rotation_table(*grid, plan.width // plan.heads, plan.class_tokens)
        self.register_buffer("positions", position_table(*grid, plan.width), persistent=False)
        self.register_buffer("rotation", rotation if plan.rotary else None, persistent=False)

        self.embedding = Condition(plan.width, num_classes, augment_dim)
        self.squeeze = nn.Linear(values, plan.bottleneck, bias=False) if plan.bottleneck else nn.Identity()
        self.stem = nn.Linear(plan.bottleneck or values, plan.width)
        self.class_places = nn.Parameter(torch.empty(plan.class_tokens, plan.width)) if plan.class_tokens else None
        self.condition_stem = ZeroLinear(condition_channels * self.patch**2, plan.width) if condition_channels else None
        self.conditions, self.joins_text = None, text_input == "joined"
        if text_dim or number_dim:
            self.conditions = ConditionEmbedding(plan.width, text_dim, number_dim, text_input != "pooled")
        cross = bool(text_dim) and text_input == "cross"
        self.blocks = nn.ModuleList(TransformerBlock(plan, mlp_ratio, dropout, cross) for _ in range(plan.depth))
        self.modulation, self.head = nn.Linear(plan.width, 2 * plan.width), nn.Linear(plan.width, values)
        self._initialise()

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor | float,
        class_labels: Tensor | None = None,
        augment_labels: Tensor | None = None,
        return_dict: bool = True,
        condition_image: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        numbers: Tensor | None = None,
        on_block: Callable[[int, Tensor], None] | None = None,
    ) -> Transformer2DModelOutput | tuple[Tensor]:
        """F(sample [N, C, H, W], time [N] or scalar, label rows [N, K] or ids [N], augmentation labels [N, A]).

        `on_block` is given each block's number, from 1, and the tokens of the patches after it.
        """
        if sample.shape[1:] != self.sample_shape:
            raise UserError(
                f"This transformer takes samples of {list(self.sample_shape)}, not {list(sample.shape[1:])}."
            )
        dtype = self.stem.weight.dtype
        others, text = embed_conditions(self, encoder_hidden_states, encoder_attention_mask, numbers)
        time, rows = conditioning(sample, timestep, class_labels, self.classes)
        label, condition = self.embedding(time, rows, augment_labels, others)
        condition = condition.to(dtype)
        x = self.stem(self.squeeze(to_patches(sample.to(dtype), self.patch))) + self.positions.to(dtype)
        if self.condition_stem is not None and condition_image is not None:
            x = x + self.condition_stem(to_patches(condition_image.to(dtype), self.patch))
        rotation, keys = self.rotation, None
        if self.joins_text and text is not None:
            x, rotation, keys = self._join(text, x)
        recomputes = self.gradient_checkpointing and torch.is_grad_enabled()
        for index, block in enumerate(self.blocks):
            if self.class_places is not None and index == self.plan.class_tokens_after:
                x = torch.cat([label.to(dtype) + self.class_places, x], dim=1)
                keys = None if keys is None else F.pad(keys, (self.plan.class_tokens, 0), value=True)
            inputs = x, condition, rotation, text, keys
            x = self._gradient_checkpointing_func(block, *inputs) if recomputes else block(*inputs)
            if on_block:
                on_block(index + 1, x[:, -len(self.positions) :])
        shift, scale = self.modulation(condition).chunk(2, dim=2)
        patches = self.head(modulate(x[:, -len(self.positions) :], shift, scale, self.plan.rms_norm))
        output = from_patches(patches, self.patch, *self.sample_shape[1:])
        return Transformer2DModelOutput(sample=output) if return_dict else (output,)

    def _join(self, text: Tokens, patches: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The text before the patches; a rotation that leaves it as it is, like the first token; and the keys."""
        rotation, keys = self.rotation, None
        if rotation is not None:
            rotation = torch.cat([rotation[:, :1].expand(-1, text.values.shape[1], -1), rotation], dim=1)
        if text.mask is not None:
            keys = F.pad(text.mask, (0, patches.shape[1]), value=True)[:, None, None]
        return torch.cat([text.values.to(patches.dtype), patches], dim=1), rotation, keys

    @torch.no_grad()
    def _initialise(self) -> None:
        """Every block starts as the identity, and the output at zero."""
        for path, layer in self.named_modules():
            if not isinstance(layer, nn.Linear) or isinstance(layer, ZeroLinear):
                continue
            if path.endswith(("modulation", "head", "augment")):
                layer.weight.zero_()
            elif path.startswith("embedding"):
                layer.weight.normal_(std=0.02)
            else:
                nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                layer.bias.zero_()
        if self.class_places is not None:
            self.class_places.normal_(std=0.02)
