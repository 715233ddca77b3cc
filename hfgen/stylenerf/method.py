"""StyleGAN2's phases, with a camera for each image, a resolution that grows, and more terms for the generator."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor

from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.errors import UserError
from hfgen.method import Batch, Loss, Method, Optimizer, Phase, Progress
from hfgen.models.encoders import Perceptual
from hfgen.registry import SHAPE_METRICS
from hfgen.runtime.randomness import SampleRandom
from hfgen.stylegan2.method import StyleGAN2
from hfgen.stylegan2.networks import StyleGAN2Discriminator
from hfgen.stylenerf.layers import PixelLayer
from hfgen.stylenerf.networks import Growth, Scene, StyleNeRFGenerator, upsample
from hfgen.stylenerf.pipeline import StyleNeRFPipeline, predict_camera
from hfgen.stylenerf.rendering import on_screen
from hfgen.stylenerf.settings import StyleNeRFSettings
from hfgen.stylenerf.views import contact_sheet

MAGNITUDE_DECAY = 0.999


class StyleNeRF(StyleGAN2):
    name = "stylenerf"
    schema = StyleNeRFSettings
    exports = StyleNeRFPipeline
    metrics = (*Method.metrics, *SHAPE_METRICS)
    next_command = "hfgen render {} --out renders"
    settings: StyleNeRFSettings
    generator: Any
    fade: Tensor

    def __init__(self, settings: StyleNeRFSettings, data: DataInfo) -> None:
        super().__init__(settings, data)
        method, side = settings.method, data.shape[1]
        if method.camera_predictor:
            self.camera_predictor = self._regressor(settings.model.render_size, 3)
        if method.encoder:
            self.encoder = self._regressor(side, settings.model.w_dim)
            self.perceptual = Perceptual(method.encoder_features, data.shape)
        self.frozen = ("perceptual",) if method.encoder else ()
        self.levels, self.is_grown = len(self.generator.blocks), True
        self.register_buffer("fade", torch.ones(()), persistent=False)

    def make_generator(self, label_dim: int, label_pool: int) -> StyleNeRFGenerator:
        (channels, side, _), settings = self.data.shape, self.settings
        model = settings.model.model_dump(exclude={"arch"}) | {"camera": settings.camera.model_dump()}
        return StyleNeRFGenerator(side, channels, label_dim, label_pool=label_pool, **model)

    @property
    def extra_conditions(self) -> int:
        return 3 if self.settings.method.camera_predictor else 0

    @property
    def growth(self) -> Growth:
        return Growth(self.levels, self.fade)

    def phases(self) -> list[Phase]:
        first, *others = super().phases()
        helpers = [getattr(self, name) for name in ("camera_predictor", "encoder") if hasattr(self, name)]
        if helpers:
            first = replace(first, optimizers=[*first.optimizers, Optimizer("helpers", helpers, self.settings.optim)])
        return [first, *others]

    def before_step(self, progress: Progress) -> None:
        """Set the growth. It is kept in buffers, so that CUDA graphs are captured again only when a block is added."""
        start, end = self.settings.method.growth
        if end > start:
            grown = min(max((progress.fraction - start) / (end - start), 0.0), 1.0)
        else:
            grown = float(progress.fraction >= end)
        self.levels, fade = self.generator.growth(grown)
        self.is_grown = grown == 1
        self.generator.progress.fill_(grown)
        self.fade.fill_(fade)

    def generator_loss(self, batch: Batch) -> Loss:
        """softplus(−D(A(G(z)))) + β·L_NeRF-path, plus the losses of the camera predictor and the encoder, if any."""
        method, ws = self.settings.method, self.styles(batch)
        self.ws.add(ws[:, 0].mean(0))
        scene, modes = self.scene(ws, batch)
        image = self.render(scene, batch.random)
        loss = F.softplus(-self.discriminate(image, batch)).mean()
        logged = {"loss": loss, "growth": self.generator.progress}
        if method.nerf_path_weight and self.growth.levels:
            logged["nerf_path"] = self.nerf_path_loss(scene, image, batch.random)
            loss = loss + method.nerf_path_weight * logged["nerf_path"]
        if method.camera_predictor:
            logged["camera"] = F.mse_loss(predict_camera(self.camera_predictor, image), modes)
            loss = loss + logged["camera"]
        if method.encoder:
            logged["reconstruction"] = self.reconstruction_loss(scene, batch)
            loss = loss + logged["reconstruction"]
        return loss, logged

    def nerf_path_loss(self, scene: Scene, image: Tensor, random: SampleRandom) -> Tensor:
        """The squared difference of the image from a rendering without early aggregation, on a random pixel lattice."""
        side = image.shape[2]
        count = min(side, self.settings.method.nerf_path_side)
        stride = side // count
        offsets, index = (random.uniform(2) * stride).long(), torch.arange(count**2, device=image.device)
        rows, columns = offsets[:, :1] + index // count * stride, offsets[:, 1:] + index % count * stride
        traced = self.generator.trace(scene, self.growth, on_screen(rows, columns, side), random)
        pixels = image.flatten(2).take_along_dim((rows * side + columns)[:, None], dim=2)
        return (traced.transpose(1, 2) - pixels).square().sum(1).mean()

    def reconstruction_loss(self, scene: Scene, batch: Batch) -> Tensor:
        """The distance of the real images from renderings of their encoded w, in pixels and in features."""
        ws = (self.generator.w_avg + self.encoder(batch.samples))[:, None].expand_as(scene.ws)
        if self.settings.method.camera_predictor:
            scene = scene._replace(cameras=self.generator.prior.cameras(self.predicted_modes(batch.samples)))
        fake, real = self.render(scene._replace(ws=ws), batch.random), self.real_images(batch)
        factor = self.data.shape[1] // real.shape[2]
        fake_features, real_features = (self.perceptual(upsample(images, factor)) for images in (fake, real))
        return 2 * F.smooth_l1_loss(fake, real) + 10 * (fake_features - real_features).square().sum(1).mean()

    def after_step(self, progress: Progress) -> None:
        super().after_step(progress)
        for layer in self.generator.modules():
            if isinstance(layer, PixelLayer):
                layer.magnitude.lerp_(layer.seen.pop(self.mean_across_processes, layer.magnitude), 1 - MAGNITUDE_DECAY)

    def scene(self, ws: Tensor, batch: Batch) -> tuple[Scene, Tensor]:
        """Draw a camera and a background for each of `ws`. Also return the cameras as modes (see `CameraPrior`)."""
        random, prior = batch.random, self.generator.prior
        modes = prior.modes(random.uniform(3))
        if self.settings.method.data_cameras:
            modes = modes.lerp(self.predicted_modes(batch.samples), random.chance(self.generator.progress, 1))
        return Scene(ws, prior.cameras(modes), random.normal(self.settings.model.background_dim)), modes

    def render(self, scene: Scene, random: SampleRandom) -> Tensor:
        return self.generator(scene, self.growth, self.noise(random), random)

    def synthesise(self, ws: Tensor, batch: Batch) -> Tensor:
        return self.render(self.scene(ws, batch)[0], batch.random)

    def real_images(self, batch: Batch) -> Tensor:
        """At the current resolution, and faded in as the generator's images are."""
        images = F.avg_pool2d(batch.samples, 2 ** (len(self.generator.blocks) - self.growth.levels))
        return upsample(F.avg_pool2d(images, 2), 2).lerp(images, self.growth.fade) if self.growth.levels else images

    def discriminate(self, images: Tensor, batch: Batch) -> Tensor:
        """The camera predictor sees an image before its augmentation, which would change the pose."""
        conditions = [] if batch.labels is None else [batch.labels]
        if self.settings.method.camera_predictor:
            conditions.append(self.predicted_modes(images))
        fade = self.fade if self.levels and not self.is_grown else None
        augmented = self.augment(images, batch.random)
        return self.discriminator(augmented, torch.cat(conditions, 1) if conditions else None, fade)

    @torch.no_grad()
    def predicted_modes(self, images: Tensor) -> Tensor:
        """The predicted cameras, with the angles clamped to near the prior and the radius to within it."""
        angles, radius = predict_camera(self.camera_predictor, images).split([2, 1], dim=1)
        return torch.cat([angles.clamp(-1, 2), radius.clamp(0, 1)], dim=1)

    def preview(self, pipeline: DiffusionPipeline, max_batch: int) -> Image.Image:
        return contact_sheet(pipeline, self.settings.run.seed)

    @classmethod
    def check(cls, settings: StyleNeRFSettings, data: DataInfo, micro_batch: int) -> None:  # type: ignore[override]
        super().check(settings, data, micro_batch)
        model, side = settings.model, data.shape[1]
        if model.render_size > side or model.render_size & (model.render_size - 1):
            raise UserError(
                f"model.render_size={model.render_size} cannot be doubled up to the images' {side} px. "
                f"Set it to a power of two from 8 to {max(8, side)}, or raise data.resolution."
            )
        if side > model.render_size and settings.method.growth[1] and settings.discriminator.arch != "skip":
            raise UserError("Only discriminator.arch=skip can grow. Choose it, or set method.growth=0,0.")
        if model.background != "none" and settings.camera.radius[1] * model.background_start > 1:
            limit = f"{1 / settings.camera.radius[1]:.2g}"
            raise UserError(f"The camera would be out in the background. Set model.background_start below {limit}.")

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        side, shared = data.shape[1], super().suggest(data, gpu_memory, processes)
        if gpu_memory:
            return shared | {"model.render_size": max(8, min(32, side)), "train.micro_batch": 8}
        small = {"render_size": max(8, min(16, side)), "frequencies": 7, "field_width": 32, "field_layers": 3}
        small |= {"field_features": 16, "coarse_samples": 8, "fine_samples": 6, "density_scale": 50}
        small |= {"background_dim": 8, "background_width": 16, "background_layers": 2, "background_samples": 2}
        own = {"method.growth": [0.4, 0.6], "method.nerf_path_side": 8}
        return shared | {f"model.{key}": value for key, value in small.items()} | own

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        """A fully grown model is fine-tuned at its full resolution from the start."""
        inherited = super().inherit(pipeline) | {"method.camera_predictor": pipeline.camera_predictor is not None}
        inherited |= {f"camera.{key}": value for key, value in (pipeline.generator.config.camera or {}).items()}
        return inherited | ({"method.growth": [0, 0]} if pipeline.generator.progress == 1 else {})

    def _regressor(self, side: int, outputs: int) -> StyleGAN2Discriminator:
        """The discriminator's architecture without minibatch statistics, with `outputs` numbers for each image."""
        sizes = {key: self.discriminator.config[key] for key in ("channel_base", "channel_max", "half_levels", "clamp")}
        return StyleGAN2Discriminator(side, self.data.shape[0], mbstd_features=0, outputs=outputs, **sizes)
