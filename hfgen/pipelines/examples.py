"""Some samples of a dataset, whose conditions previews and scores give to a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hfgen.data.dataset import Dataset
from hfgen.data.labels import folded
from hfgen.data.loader import Loader
from hfgen.data.records import Extras
from hfgen.pipelines import tasks
from hfgen.pipelines.drawing import from_bytes
from hfgen.pipelines.image import ClassId, ImagePipeline
from hfgen.runtime.randomness import SampleRandom, derive_seed

_MOST_VALUES = 2**29
"""Of the images that are kept."""
_BATCH = 8


@dataclass(frozen=True)
class Examples:
    """Sample i takes the conditions of example i, and they start again when they run out."""

    dataset: Dataset
    stored: Sequence[np.ndarray]
    """The samples as the dataset gives them; empty where there is no conditioning image, and so no use for them."""
    labels: Sequence[Any]
    extras: Sequence[Extras]

    @classmethod
    def read(cls, dataset: Dataset, count: int) -> Self:
        """Up to `count` from all over the dataset, always the same."""
        has_images = bool(dataset.info.conditions.task)
        count = min(count, dataset.info.count, _MOST_VALUES // math.prod(dataset.info.shape) if has_images else count)
        stored, labels, extras = [], [], list[Extras]()
        with Loader(dataset, 0, _BATCH) as loader:
            for local in islice(loader, -(-count // _BATCH)):
                stored += list(local.samples) if has_images else []
                labels += local.labels.tolist()
                extras += local.extras
        return cls(dataset, stored[:count], labels[:count], extras[:count])

    def __len__(self) -> int:
        return len(self.extras)

    def first(self, count: int) -> Self:
        return type(self)(self.dataset, self.stored[:count], self.labels[:count], self.extras[:count])

    def classes(self, pipeline: ImagePipeline) -> list[int]:
        """Each one's class in the model; empty unless the model knows all of the data's."""
        ids = {folded(name): index for index, name in enumerate(pipeline.class_names)}
        own = [ids.get(folded(name), -1) for name in self.dataset.info.class_names]
        return [ClassId(own[label]) for label in self.labels] if own and -1 not in own else []

    def truth(self, pipeline: ImagePipeline, numbers: Sequence[int]) -> Tensor:
        """Their images in [−1, 1], on the host. Packed latents are decoded."""
        stored = torch.from_numpy(np.stack([self.stored[number % len(self)] for number in numbers]))
        if not self.dataset.source.latents:
            return from_bytes(stored)
        space, moments = pipeline.latent_space, stored.permute(0, 3, 1, 2).to(pipeline.device)
        assert space is not None
        with torch.no_grad():
            latents = space.sample(moments, moments.new_zeros(()))
            return space.decode(pipeline.autoencoder(), latents).clamp(-1, 1).cpu()

    def images(self, pipeline: ImagePipeline, numbers: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """Their conditioning images in [−1, 1] and, for inpainting, their masks."""
        rows = [number % len(self) for number in numbers]
        if pipeline.conditions.task == "paired":
            return from_bytes(torch.from_numpy(np.stack([np.asarray(self.extras[row].image) for row in rows]))), None
        random = SampleRandom.at(derive_seed("examples"), torch.tensor(rows))
        return tasks.degrade(pipeline.conditions, self.truth(pipeline, numbers), random)

    def arguments(self, pipeline: ImagePipeline, numbers: Sequence[int]) -> dict[str, Any]:
        """For the call that makes the samples with these numbers."""
        conditions, extras = pipeline.conditions, [self.extras[number % len(self)] for number in numbers]
        arguments: dict[str, Any] = {}
        if conditions.text_dim:
            arguments["prompt"] = [own.captions[0] for own in extras]
        if conditions.number_names:
            arguments["numbers"] = [own.numbers for own in extras]
        if conditions.task:
            image, mask = self.images(pipeline, numbers)
            arguments |= {"image": image / 2 + 0.5} | ({} if mask is None else {"mask_image": mask})
        return arguments
