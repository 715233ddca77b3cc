"""From what the data gives with each sample to a `Batch`'s conditions, without a wait for the device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfgen.config.conditions import Conditions
from hfgen.data.records import Extras
from hfgen.models.text_encoder import Text, TextEncoder, concatenate
from hfgen.pipelines import tasks
from hfgen.pipelines.drawing import from_bytes
from hfgen.runtime.precision import laid_out
from hfgen.runtime.randomness import SampleRandom

Upload = Callable[[np.ndarray | Tensor], Tensor]

CACHE_BYTES = 2**30
"""Under `data.cache=auto`, the most that is kept of encoded captions, on the device."""
_CHUNK = 32


def kept_conditions(draws: Tensor, probability: float) -> Tensor:
    """[N, K] of True where a condition is kept, from uniform draws [N, K + 1]. Each is dropped with `probability`.

    Half of that drops all together, as guidance needs, and the rest drops each by itself (arXiv 2211.09800).
    """
    together = probability / 2
    return (draws[:, :1] >= together) & (draws[:, 1:] >= together / (1 - together))


class CaptionCache:
    """Encodes each distinct caption once, until its memory is full. A caption's vectors never depend on its batch."""

    def __init__(self, encoder: TextEncoder, device: torch.device, most_bytes: float) -> None:
        self.encoder, self.room = encoder, most_bytes
        self.chunk = 1 if device.type == "cpu" else _CHUNK
        self._kept: dict[str, Text] = {}

    def __call__(self, captions: Sequence[str], upload: Upload) -> Text:
        new = [caption for caption in dict.fromkeys(captions) if caption not in self._kept]
        fresh: dict[str, Text] = {}
        for start in range(0, len(new), self.chunk):
            some = new[start : start + self.chunk]
            tokens = self.encoder.tokenize(some + [""] * (self.chunk - len(some)), pad=self.chunk > 1)
            states, mask = self.encoder.encode(*map(upload, tokens))
            for row, caption in enumerate(some):
                fresh[caption] = Text(states[row, None].clone(), None if mask is None else mask[row, None].clone())
                if self.room > 0:
                    self._kept[caption] = fresh[caption]
                    self.room -= states[row].nbytes + len(caption)
        return concatenate([fresh.get(caption) or self._kept[caption] for caption in captions])


class Conditioner:
    def __init__(self, conditions: Conditions, settings: Any, device: torch.device) -> None:
        self.conditions, self.dropout = conditions, settings.method.condition_dropout
        self.text_encoder, self.captions = None, None
        if conditions.text_dim:
            model = settings.model
            self.text_encoder = TextEncoder(
                model.text_encoder, model.text_revision, model.text_length, pooled=model.text_input == "pooled"
            ).to(device)
            most_bytes = {"auto": CACHE_BYTES, True: float("inf"), False: 0}[settings.data.cache]
            self.captions = CaptionCache(self.text_encoder, device, most_bytes)

    def __call__(
        self,
        extras: Sequence[Extras],
        stored: Tensor,
        labels: Tensor | None,
        random: SampleRandom,
        upload: Upload,
        to_latents: Callable[[Tensor], Tensor] | None,
        drops: bool,
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """The labels, and the other conditions. `stored` are the samples on the device, and `random` is on the host."""
        draws = random.uniform(7)
        choice, level = draws[:, 0], draws[:, 1]
        has_labels, has_text, has_image, has_numbers = kept_conditions(draws[:, 2:], self.dropout if drops else 0).T
        condition: dict[str, Tensor] = {}
        if self.captions is not None:
            chosen = (own.captions[int(u * len(own.captions))] for own, u in zip(extras, choice.tolist(), strict=True))
            captions = [caption if kept else "" for caption, kept in zip(chosen, has_text.tolist(), strict=True)]
            condition |= self.captions(captions, upload).condition
        if self.conditions.number_names:
            numbers = tasks.network_numbers(self.conditions, np.array([own.numbers for own in extras]))
            condition["numbers"] = upload(numbers * has_numbers[:, None])
        if self.conditions.task:
            on_device = SampleRandom(upload(random.keys ^ 1))
            if self.conditions.task == "paired":
                image, mask = from_bytes(upload(np.stack([np.asarray(own.image) for own in extras]))), None
            else:
                image, mask = tasks.degrade(self.conditions, from_bytes(stored), on_device)
            level = upload(self.conditions.noise * level)
            image = tasks.network_image(self.conditions, image, mask, to_latents, level, on_device.normal)
            condition["condition_image"] = laid_out(image * upload(has_image.float())[:, None, None, None])
        return None if labels is None else labels * upload(has_labels.float())[:, None], condition
