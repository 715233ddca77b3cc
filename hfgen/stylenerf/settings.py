"""What StyleNeRF adds to StyleGAN2's settings."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hfgen.config.section import AnyCase, Listed, NonNegative, Positive, PositiveCount, Probability, Section, Text
from hfgen.config.settings import EMASettings, TrainSettings
from hfgen.errors import UserError
from hfgen.stylegan2.settings import (
    AdversarialSettings,
    Depth,
    DiscriminatorSettings,
    GeneratorSettings,
    StyleGAN2Settings,
    Width,
)

Interval = Annotated[tuple[float, float], Listed]
SampleCount = Annotated[int, Field(ge=0, le=1024)]


class CameraSettings(Section):
    distribution: Annotated[Literal["normal", "uniform", "sphere"], AnyCase] = "normal"
    """Of yaw and pitch: normal (an interval's half-width is one deviation), uniform, or sphere (uniform by area)."""
    yaw: Interval = (-0.3, 0.3)
    """The interval of the turn to the side, in radians. It must match the data."""
    pitch: Interval = (-0.155, 0.155)
    """The interval of the height above the equator, in radians."""
    radius: Interval = (1.0, 1.0)
    """The interval of the distance from the origin, which is drawn uniformly."""
    fov: Annotated[float, Field(gt=0, lt=180)] = 12
    """The field of view, in degrees."""
    extent: Positive = 0.12
    """Rays are sampled from this far before the origin to this far behind it."""

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        check_camera_prior(self)
        return self


def check_camera_prior(prior: Any) -> None:
    """Refuse cameras that cannot show the object. `prior` is a `CameraSettings` or a `CameraPrior`."""
    yaw, pitch, radius = prior.yaw, prior.pitch, prior.radius
    for name, (low, high) in (("yaw", yaw), ("pitch", pitch), ("radius", radius)):
        if low > high:
            raise UserError(f"camera.{name} is an interval, so its lower end comes first")
    half_widths = 3 if prior.distribution == "normal" else 1
    if abs(sum(pitch) / 2) + half_widths * (pitch[1] - pitch[0]) / 2 > math.pi / 2 + 1e-3:
        raise UserError("camera.pitch reaches past a pole. It is the height above the equator, in radians")
    if yaw[1] - yaw[0] > 2 * math.pi + 0.01:
        raise UserError("camera.yaw spans more than a full turn. It is in radians")
    if yaw[0] == yaw[1] and pitch[0] == pitch[1]:
        raise UserError("A camera that never turns cannot show a shape. Give camera.yaw or camera.pitch a width")
    if radius[0] <= prior.extent:
        raise UserError("The camera would be inside the object. Make camera.radius larger than camera.extent")
    if not 0.1 < radius[0] * math.tan(math.radians(min(prior.fov, 179)) / 2) / prior.extent < 10:
        raise UserError("The object would be tiny in the image, or far larger. Match camera.fov to camera.extent")


class RadianceSettings(GeneratorSettings):
    omitted = ("arch",)

    render_size: Annotated[int, Field(ge=8, le=1024)] = 32
    """The side of the map that is volume-rendered, a power of two. Each doubling beyond it is a 2-D block."""
    frequencies: Annotated[int, Field(ge=1, le=16)] = 10
    """Octaves in the encoding of a position."""
    field_width: Width = 128
    """The width of the foreground field."""
    field_layers: Annotated[Depth, Field(ge=1)] = 8
    """Its depth."""
    field_features: Width = 256
    """The features that the fields hand to the 2-D stage."""
    coarse_samples: Annotated[SampleCount, Field(ge=3)] = 14
    """Stratified samples along a ray."""
    fine_samples: SampleCount = 14
    """Further samples, where the first found a surface."""
    density_scale: Positive = 1
    """A factor on the foreground's density. With a large one, a short run reaches solid surfaces."""
    background: Annotated[Literal["latent", "styled", "none"], AnyCase] = "latent"
    """The background field: latent (with a latent of its own), styled (reading ws) or none."""
    background_dim: Width = 32
    """The length of the background's latent."""
    background_width: Width = 64
    """The width of the background field."""
    background_layers: Annotated[Depth, Field(ge=1)] = 4
    """Its depth."""
    background_samples: Annotated[SampleCount, Field(ge=2)] = 4
    """Its samples along a ray."""
    background_start: Positive = 0.5
    """The background begins at the radius 1 / this."""
    upsampler: Annotated[Literal["nn_cat", "pixelshuffle"], AnyCase] = "nn_cat"
    """The learned part of each doubling: nn_cat or pixelshuffle."""

    def ignored_keys(self) -> dict[str, str]:
        ignored = super().ignored_keys()
        if self.background == "styled":
            ignored["background_dim"] = "model.background=styled reads ws, and has no latent of its own"
        elif self.background == "none":
            keys = (key for key in type(self).model_fields if key.startswith("background_"))
            ignored |= dict.fromkeys(keys, "model.background=none has no background field")
        return ignored


class NeRFMethodSettings(AdversarialSettings):
    growth: Annotated[tuple[Probability, Probability], Listed] = (0.02, 0.2)
    """The fractions of the run between which the 2-D blocks fade in, one after the other. 0,0 starts with all."""
    nerf_path_weight: NonNegative = 2
    """The weight of the NeRF-path loss, between the image and a rendering of single pixels; 0 is off."""
    nerf_path_side: PositiveCount = 16
    """That loss is taken on a lattice of this many pixels a side."""
    camera_predictor: bool = False
    """Train a network that predicts an image's camera, and condition the discriminator on its prediction."""
    data_cameras: bool = False
    """Render from the cameras predicted for real images, more often as the model grows. Needs camera_predictor."""
    encoder: bool = False
    """Also train an encoder from images to w, through which the generator has to reconstruct the real ones."""
    encoder_features: Text = "pixels"
    """Where that reconstruction is also measured: a `transformers` vision model by id or folder."""

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        if self.growth[0] > self.growth[1] or self.growth[1] == 1:
            raise ValueError("method.growth is two fractions of the run, in order, and ends below 1")
        if self.data_cameras and not self.camera_predictor:
            raise ValueError("method.data_cameras needs method.camera_predictor=true")
        return self


class StyleNeRFSettings(StyleGAN2Settings):
    model: RadianceSettings = RadianceSettings(channel_max=1024, use_noise=False)
    camera: CameraSettings = CameraSettings()
    discriminator: DiscriminatorSettings = DiscriminatorSettings(arch="skip", channel_max=512)
    method: NeRFMethodSettings = NeRFMethodSettings()
    ema: EMASettings = EMASettings(halflife_kimg=20)
    train: TrainSettings = TrainSettings(kimg=25_000, batch_size=64)
