"""What BeLFusion's stages share: the data, its augmentation, the exported pipeline and the previews."""

import io
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from torch import Tensor

from hfgen.belfusion.animation import animate
from hfgen.belfusion.data.dataset import MotionDataset, MotionInfo, open_motion
from hfgen.belfusion.data.space import PoseSpace
from hfgen.belfusion.networks import BehaviourModel
from hfgen.belfusion.pipeline import BeLFusionPipeline
from hfgen.belfusion.settings import SharedSettings
from hfgen.method import Batch, Method


class MotionMethod(Method):
    metrics: ClassVar[tuple[str, ...]] = ("loss",)
    previews_show_data = True
    settings: SharedSettings
    data: MotionInfo

    def __init__(self, settings: SharedSettings, data: MotionInfo) -> None:
        super().__init__(settings, data)
        self.format = data.format
        self.space = PoseSpace(data.format, settings.model.align_heading)

    @classmethod
    def open_data(cls, settings: Any) -> MotionDataset:
        return open_motion(settings)

    def behaviour_model(self) -> BehaviourModel:
        sizes = self.settings.model.model_dump(include={"context_frames", "latent_size", "hidden_size"})
        return BehaviourModel(3 * self.format.joints, self.format.future_frames, **sizes)

    def flat(self, batch: Batch, augmented: bool, last_observed: int | None = None) -> Tensor:
        """The batch as the networks see it: [N, frames, D]."""
        poses, data = batch.samples, self.settings.data
        if augmented:
            poses = self.space.augment(poses, batch.random, data.mirror, data.swap_sides, data.rotate)
        return self.space.encode(poses, last_observed or self.format.observed_frames - 1)[0]

    def pipeline(self, networks: dict[str, Any], **options: Any) -> BeLFusionPipeline:
        return BeLFusionPipeline(
            behaviour=networks.get("behaviour"),
            observation=networks.get("observation"),
            denoiser=networks.get("denoiser"),
            motion_format=asdict(self.format),
            align_heading=self.settings.model.align_heading,
            **options,
        )

    def beside_the_truth(self, futures: np.ndarray, titles: list[str]) -> Image.Image:
        """A row for each of the data's examples: what really followed, then its [futures, frames, joints, 3]."""
        observed, true = np.split(self.data.examples, [self.format.observed_frames], axis=1)
        panels, titles = np.concatenate([true[:, None], futures], axis=1), ["true", *titles]
        pasts = observed.repeat(len(titles), axis=0)
        gif = animate(pasts, np.concatenate(list(panels)), self.format, titles * len(panels), len(titles))
        return Image.open(io.BytesIO(gif))
