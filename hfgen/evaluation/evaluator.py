"""Scoring samples against a dataset, with the work shared among all processes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hfgen import registry
from hfgen.data.dataset import Dataset
from hfgen.data.selection import shuffled
from hfgen.errors import UserError
from hfgen.evaluation import fidelity
from hfgen.evaluation.features import STANDARD, FeatureNetwork, Features, Thumbnails
from hfgen.evaluation.metrics import (
    Moments,
    copy_ratios,
    frechet_distance,
    inception_score,
    kernel_distance,
    manifold_scores,
)
from hfgen.evaluation.names import MANIFOLD_METRICS, MODEL_METRICS
from hfgen.evaluation.reference import load_reference
from hfgen.pipelines import sampling
from hfgen.pipelines.drawing import grid
from hfgen.pipelines.examples import Examples
from hfgen.pipelines.image import ClassId, ImagePipeline
from hfgen.runtime.precision import full_precision
from hfgen.runtime.world import World

PAPER_COUNT = 50_000
PAPER_REFERENCE_COUNT = 10_000
"""The size of CIFAR-10's test split, about the smallest that papers compare with."""
COPY_RATIO = 1 / 3
"""A sample whose `copy_ratios` lies below this counts as a copy of a training image."""


@dataclass
class Result:
    """Scores of images. For other data, a subclass states its own `caveat`."""

    scores: dict[str, float]
    count: int
    reference_count: int
    features: str
    neighbours: Image.Image | None = None
    """With `memorization`: in each pair, one of the most suspect samples and its nearest training image."""
    scored: str = field(default="", kw_only=True)
    """Which of the data's samples the scores are of."""

    @property
    def caveat(self) -> str | None:
        if not self.features:
            return None
        reasons = [f"{self.count:,} samples, not {PAPER_COUNT:,}"] if self.count < PAPER_COUNT else []
        if self.reference_count < PAPER_REFERENCE_COUNT:
            reasons.append(f"{self.reference_count:,} reference images, not {PAPER_REFERENCE_COUNT:,} or more")
        if self.features not in STANDARD:
            reasons.append(f"features from {self.features}, not inception or dinov2-large")
        if any(name in registry.PATH_METRICS for name in self.scores):
            reasons.append("path lengths in these features, not in LPIPS")
        return f"These scores do not compare with papers: {'; '.join(reasons)}." if reasons else None

    def report(self) -> dict[str, Any]:
        facts = {"count": self.count, "reference_count": self.reference_count, "features": self.features}
        scores = {name: score if math.isfinite(score) else None for name, score in self.scores.items()}
        return scores | facts | {"scored": self.scored, "comparable": self.caveat is None, "note": self.caveat}


class Sampled(NamedTuple):
    """The samples that a model is scored on."""

    classes: Sequence[int]
    count: int  # type: ignore[assignment]
    seed: int
    batch_size: int


class Evaluator:
    """Every process makes one and calls it alike. Copies are looked for in `training`, by default the same data.

    A model with further conditions is given those of the data. `network` may be None if `psnr` is the only metric.
    """

    def __init__(
        self,
        metrics: Sequence[str],
        network: FeatureNetwork | None,
        dataset: Dataset,
        world: World,
        training: Dataset | None = None,
        scored: str = "",
    ) -> None:
        if "is" in metrics and network is not None and not network.has_logits:
            raise UserError(f"The Inception score needs a classifier, which {network.name} is not. Use inception.")
        self.metrics, self.world, self.shape = metrics, world, dataset.info.shape
        self.class_names, self.scored = dataset.info.class_names, scored
        self.conditions_from = dataset
        self._read: tuple[int, Examples] | None = None
        self.network = None if network is None else network.to(world.device).eval()
        self.reference = None if network is None else load_reference(dataset.plain(), network, world)
        self.class_counts = np.array(world.on_main(lambda: self.reference and self.reference.class_counts.tolist()))
        self.originals = None
        if "memorization" in metrics:
            self.originals = load_reference((training or dataset).plain(), Thumbnails(), world)

    def score_model(self, pipeline: ImagePipeline, count: int, seed: int, batch_size: int, **options: Any) -> Result:
        options, share = pipeline.scoring_options | options, (self.world.rank, self.world.size)
        own: dict[str, float] = {}
        if "psnr" in self.metrics and not pipeline.conditions.task:
            raise UserError("psnr is a score of a model with a conditioning image, and this one has none.")
        if pipeline.conditions:
            examples = self._examples(count)
            if "psnr" in self.metrics:
                own |= fidelity.score_pairs(pipeline, examples, seed, batch_size, self.world, **options)
            if self.network is None:
                pairs = min(len(examples), fidelity.MOST_PAIRS)
                return Result(own, fidelity.DRAWS * pairs, pairs, "", scored=self.scored)
            classes, options = examples.classes(pipeline), options | {"inputs": partial(examples.arguments, pipeline)}
        else:
            classes = list(map(ClassId, self._classes(pipeline.class_names, count)))
        assert self.network is not None
        for names, scores in registry.MODEL_METRICS.items():
            if wanted := [name for name in self.metrics if name in names]:
                sampled = Sampled(classes, count, seed, batch_size)
                own |= registry.load(scores)(wanted, pipeline, self.network.name, sampled, self.world)
        batches = sampling.generate(pipeline, count, seed, classes, batch_size, share, progress=True, **options)
        return self.score_batches(((batch.start, batch.images) for batch in batches), own)

    def _examples(self, count: int) -> Examples:
        if self._read is None or self._read[0] != count:
            self._read = count, Examples.read(self.conditions_from, count)
        return self._read[1]

    def score_batches(self, batches: Iterable[tuple[Any, np.ndarray]], own: dict[str, float] | None = None) -> Result:
        """`batches` are this process's images, each with a key that puts all processes' batches in order."""
        if own is None and (needy := [name for name in self.metrics if name in (*MODEL_METRICS, "psnr")]):
            raise UserError(f"{needy[0]} is a score of a generator. Give the model, and not its samples.")
        assert self.network is not None
        device, mine = self.world.device, []
        for key, images in batches:
            if images.shape[1:] != (*self.shape[1:], self.shape[0]):
                raise UserError(f"The samples are {list(images.shape[1:])}; the data must be read at that size.")
            small = Thumbnails().extract(images, device).vectors if "memorization" in self.metrics else None
            mine.append((key, self.network.extract(images, device), small))
        found = sorted((batch for share in self.world.collect(mine) for batch in share), key=lambda batch: batch[0])
        mine.clear()
        with full_precision(device):
            return self.world.on_main(lambda: self._score(found, own or {}))

    def _score(self, found: list[tuple[Any, Features, Tensor | None]], scores: dict[str, float]) -> Result:
        reference, wanted, device = self.reference, set(self.metrics), self.world.device
        assert self.network is not None and reference is not None and reference.moments is not None
        if (count := sum(len(features.vectors) for _, features, _ in found)) < 8:
            raise UserError(f"Scores need at least 8 samples, not {count}.")
        fake = torch.cat([features.vectors for _, features, _ in found])
        logits = [features.logits for _, features, _ in found if features.logits is not None]
        thumbnails = [small for *_, small in found if small is not None]
        found.clear()  # at 50,000 samples, every copy counts
        real = reference.vectors
        if len(real) > PAPER_COUNT:
            real = real[torch.linspace(0, len(real) - 1, PAPER_COUNT).long()]

        image = None
        if "fd" in wanted:
            scores["fd"] = frechet_distance(reference.moments, Moments.of(fake))
        if "kid" in wanted:
            scores["kid"] = kernel_distance(real.to(device), fake.to(device))
        if "is" in wanted:
            scores["is"] = inception_score(torch.cat(logits))
        if wanted & set(MANIFOLD_METRICS):
            scores |= manifold_scores(real.to(device), fake.to(device))
        del real, fake, logits
        if self.originals:
            scores["memorization"], image = self._find_copies(torch.cat(thumbnails), self.originals.vectors)
        ordered = {
            name: score
            for metric in self.metrics
            for name, score in scores.items()
            if f"{name}_".startswith(f"{metric}_")
        }
        return Result(ordered, count, reference.count, self.network.name, image, scored=self.scored)

    def _find_copies(self, fake: Tensor, real: Tensor) -> tuple[float, Image.Image]:
        ratios, originals = (
            found.cpu() for found in copy_ratios(fake.to(self.world.device), real.to(self.world.device))
        )
        suspects = ratios.argsort()[:32]
        pairs = torch.stack([fake[suspects], real[originals[suspects]]], dim=1)
        images = pairs.reshape(-1, *Thumbnails.size(*self.shape[1:]), self.shape[0]).numpy()
        return int((ratios < COPY_RATIO).sum()) / len(fake), grid(images, columns=8)

    def _classes(self, names: Sequence[str], count: int) -> list[int]:
        """A class for each sample, in the data's proportions where it has the model's classes, in whatever order."""
        if not names:
            return []
        by_name = dict(zip(self.class_names, self.class_counts, strict=False))
        if len(by_name) == len(self.class_counts) and by_name.keys() <= set(names):
            counts = np.array([by_name.get(name, 0) for name in names])
        else:
            counts = self.class_counts if len(self.class_counts) == len(names) else np.ones(len(names))
        ordered = (counts.cumsum() / counts.sum()).searchsorted((np.arange(count) + 0.5) / count)
        return ordered[shuffled(count, "classes")].tolist()
