"""Sampling from a StyleNeRF generator, from any camera."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers import ModelMixin
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor

from hfgen.errors import UserError
from hfgen.pipelines.image import Generators, Labels, Slider
from hfgen.registry import SHAPE_METRICS
from hfgen.stylegan2.pipeline import StyledPipeline, read_target
from hfgen.stylenerf.networks import Scene, upsample
from hfgen.stylenerf.rendering import MAX_PITCH, Cameras
from hfgen.stylenerf.views import extract_mesh

PerImage = float | Sequence[float] | Tensor | None


class Geometry(NamedTuple):
    depth: Tensor
    """[N, 1, H, W]: the foreground's distance along the camera's axis."""
    opacity: Tensor
    normals: Tensor
    """[N, 3, H, W], in the world's axes: x towards the frontal camera, and z up."""


class Projection(NamedTuple):
    """`pipe(**projection._asdict())` shows it."""

    ws: Tensor
    yaw: float
    pitch: float


def predict_camera(predictor: Any, images: Tensor) -> Tensor:
    """The cameras of images of any size, as modes (see `CameraPrior`)."""
    return 0.5 + predictor(F.avg_pool2d(images, images.shape[2] // predictor.config.sample_size))


class StyleNeRFPipeline(StyledPipeline):
    """A generator, and the networks that it was trained with.

    Args:
        generator: The averaged generator, which makes the images.
        discriminator: For fine-tuning. The pipeline loads without it.
        camera_predictor, encoder: If they were trained, `project` starts from their outputs.
        id2label: Class names by id.
    """

    _optional_components = ["discriminator", "camera_predictor", "encoder"]
    dispensable = ("discriminator", "camera_predictor", "encoder")
    own_metrics = SHAPE_METRICS

    def __init__(
        self,
        generator: ModelMixin,
        discriminator: ModelMixin | None = None,
        camera_predictor: ModelMixin | None = None,
        encoder: ModelMixin | None = None,
        id2label: dict[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.register_modules(
            generator=generator, discriminator=discriminator, camera_predictor=camera_predictor, encoder=encoder
        )
        self.register_to_config(id2label=id2label)

    def usage(self) -> str:
        return 'pipe(ws=pipe.styles(), yaw=[-0.3, 0, 0.3]).images[0].save("sample.png")'

    def sliders(self) -> dict[str, Slider]:
        prior = self.generator.prior
        middle = prior.cameras(torch.full((1, 3), 0.5))
        return super().sliders() | {
            "yaw": Slider("Yaw, in radians", round(middle.yaw.item(), 2), -3.14, 3.14, 0.01),
            "pitch": Slider("Pitch, in radians", round(middle.pitch.item(), 2), -1.5, 1.5, 0.01),
            "fov": Slider("Field of view, in degrees", prior.fov, prior.fov / 2, min(170, 2 * prior.fov), 0.5),
        }

    @torch.no_grad()
    def __call__(
        self,
        batch_size: int | None = None,
        class_labels: Labels | None = None,
        truncation_psi: float = 1.0,
        noise_mode: str = "const",
        generator: Generators | None = None,
        latents: Tensor | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        truncation_cutoff: int | None = None,
        ws: Tensor | None = None,
        yaw: PerImage = None,
        pitch: PerImage = None,
        fov: PerImage = None,
        radius: PerImage = None,
        background: Tensor | None = None,
    ) -> Any:
        """Generate images. The arguments up to `ws` are those of `StyleGAN2Pipeline`.

        Args:
            yaw, pitch: In radians, for all images or for each. With one `ws`, lists show it from several sides.
            fov, radius: In degrees, and as the distance from the origin.
            background: The background's latent, [N or 1, background_dim].

        What is left out is drawn as in training. With `ws`, it is the middle of the prior, and a latent of zeros.
        """
        self.check_output_type(output_type)
        styles = self.resolve_styles(
            ws, batch_size, class_labels, truncation_psi, generator, latents, truncation_cutoff
        )
        noise = None
        if ws is None:
            shape = (len(styles), 3 + self.generator.config.background_dim)
            noise = randn_tensor(shape, generator, self.device, torch.float32)
        scene = self.scene(styles, yaw, pitch, fov, radius, background, noise)
        images = self.generator(scene, self.generator.growth(), self.noise(noise_mode, len(scene.ws), generator))
        return self.format_output(upsample(images, self.image_shape[1] // images.shape[2]), output_type, return_dict)

    def geometry(self, ws: Tensor, size: int | None = None, **camera: PerImage) -> Geometry:
        """Depth, opacity and normals, from a ray for each pixel. `camera` is any of yaw, pitch, fov and radius."""
        return Geometry(*self.generator.geometry(self.scene(ws, **camera), size or self.image_shape[1]))  # type: ignore[arg-type]

    def mesh(self, ws: Tensor, resolution: int = 128, threshold: float | None = None) -> Any:
        """The first of `ws` as a `trimesh.Trimesh`: where the density, on a grid of that side, crosses `threshold`."""
        return extract_mesh(self.generator, self.check_styles(ws), resolution, threshold)

    def scene(
        self,
        ws: Tensor,
        yaw: PerImage = None,
        pitch: PerImage = None,
        fov: PerImage = None,
        radius: PerImage = None,
        background: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> Scene:
        """`noise` is unit noise for what is left out: three numbers for each camera, and then its background."""
        prior, width = self.generator.prior, self.generator.config.background_dim
        modes = torch.full((1, 3), 0.5)
        if noise is not None:
            modes = prior.modes(torch.special.ndtr(noise[:, :3]).clamp(1e-6, 1 - 1e-6))
        stated = zip((yaw, pitch, radius, fov), prior.cameras(modes), strict=True)
        camera = [
            torch.as_tensor(own if value is None else value).to(self.device, torch.float32).reshape(-1)
            for value, own in stated
        ]
        if background is None:
            background = torch.zeros(1, width) if noise is None else noise[:, 3:]
        parts = [self.check_styles(ws), *camera, background.to(self.device, torch.float32)]
        if len({len(part) for part in parts} - {1}) > 1 or background.shape[1:] != (width,):
            raise UserError(f"Give one camera and one background (of {width} numbers) for all images, or one for each.")
        ws, *camera, background = (part.expand(max(map(len, parts)), *part.shape[1:]) for part in parts)
        cameras = Cameras(*camera)
        if not (cameras.pitch.abs() <= MAX_PITCH).all() or not cameras.yaw.isfinite().all():
            raise UserError("yaw and pitch are in radians, and pitch lies between −1.57 and 1.57.")
        if not ((cameras.radius > prior.extent) & (cameras.fov > 0) & (cameras.fov < 180)).all():
            raise UserError(f"radius must be over {prior.extent:g}, and fov lies between 0 and 180 degrees.")
        return Scene(ws, cameras, background)

    def orbit(self, num_frames: int) -> dict[str, Tensor]:
        """`yaw` and `pitch` along a closed path: a full turn if the prior has one, else an ellipse within it."""
        prior, angles = self.generator.prior, torch.arange(num_frames) * (2 * math.pi / num_frames)
        reach = 2 / 3 if prior.distribution == "normal" else 0.45
        path = prior.cameras(0.5 + reach * torch.stack([angles.sin(), angles.cos(), 0 * angles], dim=1))
        return {"yaw": angles if prior.yaw[1] - prior.yaw[0] > 6 else path.yaw, "pitch": path.pitch}

    def project(
        self,
        image: Image.Image | str | Path,
        class_labels: Labels | None = None,
        steps: int = 500,
        features: str = "pixels",
        extended: bool = False,
        seed: int = 0,
    ) -> Projection:
        """The ws and the camera whose image is nearest to `image`. The arguments are `StyleGAN2Pipeline`'s."""
        network, random = self.generator, torch.Generator().manual_seed(seed)
        target = read_target(image, self.image_shape).to(self.device)
        w_samples, growth = self.styles(1000, class_labels, generator=random)[:, 0], network.growth()
        with torch.no_grad():
            start = w_samples.mean(0) if self.encoder is None else network.w_avg + self.encoder(target)[0]
            modes = self._initial_camera(start.expand(1, network.num_ws, -1), target)
        default_scene, modes = self.scene(start.expand(1, network.num_ws, -1)), modes.clone().requires_grad_()

        def cameras() -> Cameras:
            return network.prior.cameras(modes)._replace(radius=default_scene.cameras.radius)

        def synthesise(ws: Tensor) -> Tensor:
            image = network(Scene(ws, cameras(), default_scene.background), growth, network.const_noise())
            return upsample(image, target.shape[2] // image.shape[2])

        ws = self.search_styles(synthesise, target, start, w_samples, steps, features, extended, random, [modes])
        return Projection(ws, cameras().yaw.item(), cameras().pitch.item())

    def _initial_camera(self, ws: Tensor, target: Tensor) -> Tensor:
        """Where projection starts: the predicted camera, or else the best of nine yaws across the prior."""
        if self.camera_predictor is not None:
            return predict_camera(self.camera_predictor, target)
        modes = torch.full((9, 3), 0.5, device=self.device)
        modes[:, 0] = torch.linspace(0, 1, 9)
        views = self(ws=ws, yaw=self.generator.prior.cameras(modes).yaw, output_type="raw").images
        return modes[(views - target).square().sum((1, 2, 3)).argmin()][None]
