"""Representation alignment (REPA; Yu et al., arXiv 2410.06940): a transformer learns an image encoder's features."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.diffusion.networks.transformer import DiffusionTransformer, patch_grid
from hfgen.errors import UserError
from hfgen.method import Batch, Loss, Method, Optimizer, Phase, Progress
from hfgen.models.encoders import load_encoder

_ENCODER_PATCH = 14
"""DINOv2's. Another encoder's features are resized to the transformer's grid."""


def alignment_loss(projected: Tensor, features: Tensor) -> Tensor:
    """The mean over tokens of −cos(P(h), y), for two tensors of [N, tokens, D]."""
    return -F.cosine_similarity(projected.float(), features.float(), dim=2).mean()


class Aligned(Method):
    """A method with one network, `unet`, and one loss, to which `method.repa_weight` adds the alignment."""

    unet: Any
    sums_over_values = False
    """Whether the loss is a sum over a sample's values. The weight assumes a mean."""
    _aligns = True

    def add_alignment(self) -> None:
        """Call it after building `unet`, whose initial weights then do not depend on it."""
        method, data = self.settings.method, self.settings.data
        if not method.repa_weight:
            return
        assert isinstance(self.unet, DiffusionTransformer)
        depth, (_, height, width) = self.unet.plan.depth, self.data.shape
        self._grid = patch_grid(height, width, self.unet.patch)
        self._block = method.repa_block or max(1, depth // 3)
        if self._block > depth:
            raise UserError(f"method.repa_block is {self._block}, but the transformer has {depth} blocks.")
        image_shape = (data.channels, *data.resolution) if data.vae else self.data.shape
        self.repa_encoder, shape = load_encoder(method.repa_encoder, image_shape, _ENCODER_PATCH * max(self._grid))
        self.frozen, width = (*self.frozen, "repa_encoder"), method.repa_width
        self.projector = nn.Sequential(
            nn.Linear(self.unet.plan.width, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, shape[0]),
        )

    def with_alignment(self, phase: Phase) -> Phase:
        if not self.needs_pixels(self.settings):
            return phase
        optimizers = [*phase.optimizers, Optimizer("projector", [self.projector], self.settings.optim)]
        return replace(phase, loss=lambda batch: self._aligned(phase.loss, batch), optimizers=optimizers)

    def before_step(self, progress: Progress) -> None:
        super().before_step(progress)
        if self.needs_pixels(self.settings):
            self._aligns = progress.step < (self.settings.method.repa_steps or math.inf)

    def _aligned(self, main_loss: Callable[[Batch], Loss], batch: Batch) -> Loss:
        if not self.training:  # the validation loss compares with that of any other run
            return main_loss(batch)
        hidden: list[Tensor] = []

        def keep(block: int, tokens: Tensor) -> None:
            if block == self._block:
                hidden.append(tokens)

        condition: dict[str, Any] = {**batch.condition, "on_block": keep}
        result = main_loss(replace(batch, condition=condition))
        loss, logged = result if isinstance(result, tuple) else (result, {})
        logged = {"loss": loss} | logged
        if not self._aligns:  # DDP still waits for the projector's gradient
            return loss + 0 * self.projector(hidden[0][:1, :1]).sum(), logged
        with torch.no_grad():
            features = self.repa_encoder((batch.samples if batch.pixels is None else batch.pixels) / 2 + 0.5)
            if features.shape[2:] != self._grid:
                features = F.interpolate(features.float(), self._grid, mode="bilinear")
        alignment = alignment_loss(self.projector(hidden[0]), features.flatten(2).mT)
        weight = self.settings.method.repa_weight * (math.prod(self.data.shape) if self.sums_over_values else 1)
        return loss + weight * alignment, logged | {"repa": alignment}

    @classmethod
    def needs_pixels(cls, settings: Any) -> bool:
        return getattr(settings.method, "repa_weight", 0) > 0
