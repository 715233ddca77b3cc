"""StyleNeRF's generator: it volume-renders a small map of features, and upsamples that to the image."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin  # noqa: F401  (the stock loader looks for ModelMixin in this module)
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from hfgen.errors import UserError
from hfgen.runtime.randomness import SampleRandom
from hfgen.stylegan2.convolution import Filter
from hfgen.stylegan2.layers import Mapping, NetworkSpec, manual_precision
from hfgen.stylegan2.networks import StyledGenerator
from hfgen.stylenerf.layers import LatentField, StyledField, UpsamplingBlock
from hfgen.stylenerf.rendering import CameraPrior, Cameras, Samples, march, march_background, pixel_grid

CHUNK_RAYS = {"cpu": 2**11, "mps": 2**13, "cuda": 2**15}
"""Outside training, about how many rays are in memory at once."""


class Scene(NamedTuple):
    ws: Tensor
    cameras: Cameras
    background: Tensor
    """The background's latent, [N, background_dim]."""


class Growth(NamedTuple):
    """How many 2-D blocks are active, and the blending weight of the last one."""

    levels: int
    fade: Tensor | float = 1.0


class StyleNeRFGenerator(StyledGenerator, ConfigMixin):
    """From a scene to an image. The arguments that it shares with `StyleGAN2Generator` mean the same.

    Args:
        render_size: The side of the map that is rendered. Blocks double it up to `sample_size`.
        camera: The fields of a `CameraPrior`.
        frequencies, field_width, field_layers, field_features: The foreground's encoding, trunk and output.
        coarse_samples, fine_samples: Stratified and importance samples along a ray.
        density_scale: A factor on the foreground's density, which is per unit of length.
        background: `latent`, a field with a latent of its own; `styled`, one that reads ws; or `none`.
        background_start: The background begins at the radius 1 / this.
    """

    _repeated_blocks = ["StyledField", "UpsamplingBlock"]
    progress: Tensor
    """α: from 0, the rendered map alone, to 1, the full resolution."""

    @register_to_config
    def __init__(
        self,
        sample_size: int = 256,
        out_channels: int = 3,
        label_dim: int = 0,
        z_dim: int = 512,
        w_dim: int = 512,
        mapping_layers: int = 8,
        mapping_rate: float = 0.01,
        embed_dim: int | None = None,
        mapping_dim: int | None = None,
        render_size: int = 32,
        camera: dict[str, Any] | None = None,
        frequencies: int = 10,
        field_width: int = 128,
        field_layers: int = 8,
        field_features: int = 256,
        coarse_samples: int = 14,
        fine_samples: int = 14,
        density_scale: float = 1.0,
        background: str = "latent",
        background_dim: int = 32,
        background_width: int = 64,
        background_layers: int = 4,
        background_samples: int = 4,
        background_start: float = 0.5,
        upsampler: str = "nn_cat",
        channel_base: int = 32768,
        channel_max: int = 1024,
        half_levels: int = 4,
        clamp: float | None = 256,
        use_noise: bool = False,
        resample_taps: Sequence[float] = (1, 3, 3, 1),
        label_pool: int = 0,
    ) -> None:
        spec = NetworkSpec(sample_size, "skip", channel_base, channel_max, half_levels, clamp, resample_taps)
        if render_size not in spec.sides:
            raise UserError(f"render_size must be a power of two, from 4 to the resolution, not {render_size}.")
        sides = [side for side in spec.sides if side > render_size]
        first_row = field_layers + 2
        if background == "styled":
            first_row += background_layers + 2
        mapping = Mapping(z_dim, label_dim, w_dim, mapping_layers, mapping_rate, embed_dim, mapping_dim)
        noise_sides = [side for side in sides for _ in range(2)] if use_noise else []
        super().__init__(mapping, first_row + 2 * len(sides) + 1, noise_sides, label_pool)
        self.spec, self.first_row, self.prior = spec, first_row, CameraPrior(**camera or {})
        self.filter = Filter(resample_taps)
        self.foreground = StyledField(3, frequencies, field_width, field_layers, field_features, out_channels, w_dim)
        outer = (4, frequencies, background_width, background_layers, field_features, out_channels)
        self.outside: LatentField | StyledField | None = None
        if background != "none":
            self.outside = StyledField(*outer, w_dim) if background == "styled" else LatentField(*outer, background_dim)
        widths = [field_features, *map(spec.channels, sides)]
        self.blocks = nn.ModuleList(
            UpsamplingBlock(inputs, side, spec, w_dim, out_channels, upsampler, use_noise)
            for inputs, side in zip(widths, sides, strict=False)
        )
        self.register_buffer("progress", torch.ones(()))

    def growth(self, progress: float | None = None) -> Growth:
        """The growth at `progress`. By default that is the model's own, and reading it waits for the device."""
        position = len(self.blocks) * (float(self.progress) if progress is None else progress)
        return Growth(int(position) + 1, position % 1) if 0 < position < len(self.blocks) else Growth(round(position))

    def forward(
        self, scene: Scene, growth: Growth, noise: Tensor | None = None, random: SampleRandom | None = None
    ) -> Tensor:
        """The image, `render_size`·2^levels wide. `random` adds the jitter and the density noise of training."""
        side, channels = self.config.render_size, self.config.out_channels
        with manual_precision(self.w_avg) as half:
            rendered = self._in_chunks(partial(self._aggregated, scene, half, random), scene, side, random)
            image, x = rendered.unflatten(1, (side, side)).tensor_split([channels], dim=3)
            image, maps = image.permute(0, 3, 1, 2), self.noise_maps(noise, 2 * len(self.blocks))
            for level, block in enumerate(self.blocks[: growth.levels]):
                x = x.to(self.spec.dtype(side << (level + 1), half))
                x, colour = block(x, self._rows(scene.ws, level), maps[2 * level : 2 * level + 2], upsamples=True)
                previous, image = image, self.filter.up(image) + colour.permute(0, 3, 1, 2)
            return upsample(previous, 2).lerp(image, growth.fade) if growth.levels else image

    def trace(self, scene: Scene, growth: Growth, screen: Tensor, random: SampleRandom | None = None) -> Tensor:
        """The NeRF path: the colours at `screen`, [N, P, channels], with every sample sent through the blocks alone."""
        with manual_precision(self.w_avg) as half:
            parts = [
                (samples.weights, read_out(samples.hidden))
                for samples, read_out in self._fields(scene, half, random, screen)
            ]
            weights, values = (torch.cat(part, dim=2) for part in zip(*parts, strict=True))
            return (weights[..., None] * self.colours(values, scene.ws, growth, half)).sum(2)

    def colours(
        self, values: Tensor, ws: Tensor, growth: Growth | None = None, half: torch.dtype = torch.float32
    ) -> Tensor:
        """The colours of single points, from a field's output there. The blocks act on each point alone."""
        (colour, x), (levels, fade) = values.tensor_split([self.config.out_channels], dim=3), growth or self.growth()
        for level, block in enumerate(self.blocks[:levels]):
            x = x.to(self.spec.dtype(self.config.render_size << (level + 1), half))
            x, detail = block(x, self._rows(ws, level), [None, None], upsamples=False)
            colour = colour + detail * (fade if level == levels - 1 else 1)
        return colour

    def traced_image(self, scene: Scene, growth: Growth) -> Tensor:
        side = self.config.render_size << growth.levels
        return _as_maps(self._in_chunks(partial(self.trace, scene, growth), scene, side), side)

    def geometry(self, scene: Scene, side: int) -> tuple[Tensor, Tensor, Tensor]:
        """The foreground's expected depth and its opacity, [N, 1, side, side], and its normals in the world's axes."""

        def render_rays(screen: Tensor) -> Tensor:
            origins, directions = scene.cameras.rays(screen)
            depths, weights, _ = self._march(scene, torch.float32, None, origins, directions)
            with torch.enable_grad():
                points = (origins[:, :, None] + depths[..., None] * directions[:, :, None]).requires_grad_()
                (gradients,) = torch.autograd.grad(self.foreground(points, scene.ws)[0].sum(), points)
            opacity, normals = weights.sum(2), -F.normalize((weights[..., None] * gradients).sum(2), dim=2)
            depth = torch.where(opacity > 1e-4, (weights * depths).sum(2) / opacity, depths.amax(2))
            return torch.cat([depth[..., None], opacity[..., None], normals], dim=2)

        with torch.no_grad(), manual_precision(self.w_avg):
            depth, opacity, normals = _as_maps(self._in_chunks(render_rays, scene, side), side).split([1, 1, 3], dim=1)
        return depth, opacity, normals

    def _aggregated(self, scene: Scene, half: torch.dtype, random: SampleRandom | None, screen: Tensor) -> Tensor:
        """Early aggregation: each ray's colour and features, summed over its samples."""
        sums = [
            read_out((weights[:, :, None].to(hidden.dtype) @ hidden)[:, :, 0], mass=weights.sum(2, keepdim=True))
            for (_, weights, hidden), read_out in self._fields(scene, half, random, screen)
        ]
        return sum(sums[1:], sums[0])

    def _fields(
        self, scene: Scene, half: torch.dtype, random: SampleRandom | None, screen: Tensor
    ) -> Iterator[tuple[Samples, Callable[..., Tensor]]]:
        """Each field's samples, weighted by their share of the pixel, and what turns them into colour and features."""
        origins, directions = scene.cameras.rays(screen)
        front, config = self._march(scene, half, random, origins, directions), self.config
        yield front, lambda hidden, mass=1.0: self.foreground.read_out(hidden, scene.ws, mass)
        outside = self.outside
        if outside is not None:
            code = scene.ws[:, self.foreground.rows :] if outside.rows else scene.background
            limits = config.background_start, config.background_samples
            back = march_background(lambda points: outside(points, code), origins, directions, *limits, random)
            transmittance = 1 - front.weights.sum(2, keepdim=True)
            yield (
                back._replace(weights=transmittance * back.weights),
                lambda hidden, mass=1.0: outside.read_out(hidden, code, mass),
            )

    def _march(self, scene: Scene, half: torch.dtype, random: SampleRandom | None, *rays: Tensor) -> Samples:
        config, (origins, directions) = self.config, rays
        field = partial(self.foreground, ws=scene.ws, dtype=self.spec.dtype(config.render_size, half))
        counts, closed = (config.coarse_samples, config.fine_samples), self.outside is None
        return march(field, origins, directions, self.prior.extent, counts, config.density_scale, closed, random)

    def _in_chunks(
        self, render_rays: Callable[[Tensor], Tensor], scene: Scene, side: int, random: SampleRandom | None = None
    ) -> Tensor:
        """Render in chunks of rays. Training uses one chunk, or its random numbers would depend on the batch size."""
        is_whole = random or torch.compiler.is_exporting()  # an export takes any batch size
        rays = side**2 if is_whole else max(1, CHUNK_RAYS.get(scene.ws.device.type, CHUNK_RAYS["cpu"]) // len(scene.ws))
        return torch.cat(
            [render_rays(screen) for screen in pixel_grid(side, scene.ws.device).split(rays, dim=1)], dim=1
        )

    def _rows(self, ws: Tensor, level: int) -> Tensor:
        return ws[:, self.first_row + 2 * level :][:, :3]


def upsample(images: Tensor, factor: int) -> Tensor:
    return F.interpolate(images, scale_factor=factor, mode="bilinear") if factor > 1 else images


def _as_maps(values: Tensor, side: int) -> Tensor:
    return values.transpose(1, 2).unflatten(2, (side, side))
