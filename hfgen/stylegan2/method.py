"""StyleGAN2-ADA's training step: the two adversarial losses, and a lazy regulariser after each.

G is the generator, D the discriminator, A the augmentation, x a real image and z a latent.
"""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers import DiffusionPipeline
from torch import Tensor, nn

from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.errors import UserError
from hfgen.method import Batch, Loss, Method, Optimizer, Phase, Progress, require_kind
from hfgen.pipelines.image import names_by_id
from hfgen.registry import PATH_METRICS
from hfgen.runtime.randomness import SampleRandom
from hfgen.stylegan2.ada import AdaptiveAugmentation
from hfgen.stylegan2.convolution import input_gradient
from hfgen.stylegan2.layers import MeanAccumulator
from hfgen.stylegan2.networks import StyledGenerator, StyleGAN2Discriminator, StyleGAN2Generator
from hfgen.stylegan2.pipeline import StyledPipeline, StyleGAN2Pipeline
from hfgen.stylegan2.settings import StyleGAN2Settings, paper_rate, sized_for_cpu, sized_for_gpus

W_AVG_DECAY, PL_DECAY = 0.995, 0.99
LABEL_POOL = 1000
"""How many label vectors of the training data the generator keeps."""
COLLAPSE_RATIO, P_WARNING = 0.15, 0.8
_SHARED_BY_BOTH_NETWORKS = {"channel_base", "channel_max", "half_levels", "clamp", "resample_taps"}


class StyleGAN2(Method):
    name = "stylegan2"
    schema = StyleGAN2Settings
    exports: ClassVar[type[StyledPipeline]] = StyleGAN2Pipeline
    averaged = ("generator",)
    metrics = (*Method.metrics, *PATH_METRICS)
    takes_label_vectors = True
    calibration_samples = LABEL_POOL
    settings: StyleGAN2Settings
    mean_length: Tensor
    data_spread: Tensor

    def __init__(self, settings: StyleGAN2Settings, data: DataInfo) -> None:
        super().__init__(settings, data)
        channels, side, _ = data.shape
        label_dim = data.num_classes or data.label_dim
        label_pool = min(data.count, LABEL_POOL) if data.label_dim else 0
        self.generator = self.make_generator(label_dim, label_pool)
        options = settings.model.model_dump(include=_SHARED_BY_BOTH_NETWORKS)
        options |= settings.discriminator.model_dump(exclude={"lr", "freeze"}, exclude_none=True)
        self.discriminator = StyleGAN2Discriminator(side, channels, label_dim + self.extra_conditions, **options)
        self.discriminator.freeze(settings.discriminator.freeze)
        self.augment = AdaptiveAugmentation(settings.method, settings.train.batch_size)
        gamma = settings.method.gamma
        self.gamma = 0.0002 * side**2 / settings.train.batch_size if gamma is None else gamma
        self.ws, self.lengths = MeanAccumulator(settings.model.w_dim), MeanAccumulator()
        self.register_buffer("mean_length", torch.zeros(()))
        self.register_buffer("data_spread", torch.zeros(()))

    def make_generator(self, label_dim: int, label_pool: int) -> StyledGenerator:
        channels, side, _ = self.data.shape
        return StyleGAN2Generator(side, channels, label_dim, label_pool=label_pool, **self.settings.model.model_dump())

    @property
    def extra_conditions(self) -> int:
        """How many numbers the discriminator is conditioned on besides the label."""
        return 0

    def phases(self) -> list[Phase]:
        method = self.settings.method
        g = self._lazy_adam("generator", self.generator, None, method.pl_every)
        d = self._lazy_adam("discriminator", self.discriminator, self.settings.discriminator.lr, method.r1_every)
        phases = [Phase("generator", self.generator_loss, [g], static=True)]
        if method.pl_weight > 0:
            phases.append(Phase("path_length", self.path_length_loss, [g], method.pl_every, static=True))
        phases.append(Phase("discriminator", self.discriminator_loss, [d], static=True))
        if self.gamma > 0:
            phases.append(Phase("r1", self.r1_loss, [d], method.r1_every, static=True))
        return phases

    def generator_loss(self, batch: Batch) -> Loss:
        """The non-saturating loss: softplus(−D(A(G(z))))."""
        ws = self.styles(batch)
        self.ws.add(ws[:, 0].mean(0))
        return F.softplus(-self.discriminate(self.synthesise(ws, batch), batch)).mean()

    def path_length_loss(self, batch: Batch) -> Loss:
        """(‖Jᵀy‖ − a)² on half of the batch, with J = ∂G/∂w, y ~ N(0, I/HW), and a the running mean of ‖Jᵀy‖."""
        method = self.settings.method
        half = batch.part(slice(max(1, len(batch.samples) // 2)))

        def image_times_y(ws: Tensor) -> Tensor:
            images = self.synthesise(ws, half)
            return images * half.random.normal(*images.shape[1:]) / images.shape[2]

        lengths = input_gradient(image_times_y, self.styles(half)).square().sum(2).mean(1).sqrt()
        self.lengths.add(lengths.mean())
        a = self.mean_length.lerp(lengths.mean(), 1 - PL_DECAY)
        penalty = (lengths - a).square().mean()
        return method.pl_every * method.pl_weight * penalty, {"loss": penalty, "length": lengths.mean()}

    def discriminator_loss(self, batch: Batch) -> Loss:
        """softplus(D(A(G(z)))) + softplus(−D(A(x)))"""
        with torch.no_grad():
            generated = self.synthesise(self.styles(batch), batch)
        fake = self.discriminate(generated, batch)
        real = self.discriminate(self.real_images(batch), batch)
        real_sign = real.sign().mean()
        self.augment.signs.add(real_sign)
        logged = {"real": real.mean(), "fake": fake.mean(), "real_sign": real_sign, "augment_p": self.augment.p}
        return (F.softplus(fake) + F.softplus(-real)).mean(), logged

    def r1_loss(self, batch: Batch) -> Loss:
        """γ/2·‖∇ₓD(A(x))‖². Like the path length, it is multiplied by the interval at which it runs."""
        gradient = input_gradient(lambda x: self.discriminate(x, batch), self.real_images(batch))
        penalty = gradient.square().sum((1, 2, 3)).mean()
        return self.settings.method.r1_every * self.gamma / 2 * penalty, {"loss": penalty}

    def after_step(self, progress: Progress) -> None:
        w_avg, mean = self.generator.w_avg, self.mean_across_processes
        w_avg.lerp_(self.ws.pop(mean, w_avg), max(1 - W_AVG_DECAY, 1 / (progress.step + 1)))
        self.mean_length.lerp_(self.lengths.pop(mean, self.mean_length), 1 - PL_DECAY)
        self.augment.adapt(progress.step, mean)

    def styles(self, batch: Batch) -> Tensor:
        """New ws for the batch's labels. Style mixing takes the rows after a random cutoff from a second z."""
        generator, random, z_dim = self.generator, batch.random, self.settings.model.z_dim
        ws = generator.styles(random.normal(z_dim), batch.labels)
        probability = self.settings.method.style_mixing
        if not probability:
            return ws
        cutoff = 1 + (random.uniform(1) * (generator.num_ws - 1)).floor()
        mixed = random.chance(probability, 1) * (torch.arange(generator.num_ws, device=ws.device) >= cutoff)
        return torch.where(mixed.bool()[:, :, None], generator.styles(random.normal(z_dim), batch.labels), ws)

    def noise(self, random: SampleRandom) -> Tensor | None:
        size = self.generator.noise_size
        return random.normal(size) if size else None

    def synthesise(self, ws: Tensor, batch: Batch) -> Tensor:
        return self.generator(ws, self.noise(batch.random))

    def real_images(self, batch: Batch) -> Tensor:
        return batch.samples

    def discriminate(self, images: Tensor, batch: Batch) -> Tensor:
        return self.discriminator(self.augment(images, batch.random), batch.labels)

    def pipeline(self, networks: dict[str, Any]) -> StyledPipeline:
        components = {name: networks.get(name) for name in ("generator", *self.exports.dispensable)}
        return self.exports(**components, id2label=names_by_id(self.data.class_names))

    def calibrate(self, batches: Iterator[Batch]) -> None:
        """Keep some label vectors. For the collapse warning, measure the distance between images of like labels."""
        spreads, labels = [], []
        for images, rows, _ in batches:
            rows = images.new_zeros(len(images), 1) if rows is None else rows
            partners = torch.cdist(rows, rows).fill_diagonal_(math.inf).argmin(1)
            spreads.append((images - images[partners]).square().mean())
            labels.append(rows)
        self.data_spread.copy_(torch.stack(spreads).mean().sqrt())
        pool = self.generator.labels
        if pool is not None:
            pool.copy_(torch.cat(labels)[: len(pool)])

    def diagnose(self, pipeline: DiffusionPipeline) -> Iterator[str]:
        if self.augment.adjustment and self.augment.p > P_WARNING:
            yield (
                f"The augmentation probability has passed {P_WARNING} and is capped at 1, so the transforms may leak "
                "into the samples. More data helps, and so do data.mirror, a higher method.gamma and run.init_from."
            )
        random = torch.Generator().manual_seed(0)
        _, labels = pipeline.prepare_inputs(4, None, random, None)
        first, second = (
            pipeline(ws=pipeline.styles(4, labels, generator=random), output_type="raw").images for _ in range(2)
        )
        if (first - second).square().mean().sqrt() < COLLAPSE_RATIO * self.data_spread:
            yield (
                "The generator is collapsing: different latents give nearly the same image. Start a new run with a "
                "higher method.gamma, a lower optim.lr or method.augment=ada. run.init_from takes any checkpoint."
            )

    @classmethod
    def check(cls, settings: StyleGAN2Settings, data: DataInfo, micro_batch: int) -> None:
        _, height, width = data.shape
        if height != width or height < 4 or height & (height - 1):
            nearest = max(4, 2 ** round(math.log2(min(height, width))))
            raise UserError(
                f"{cls.name} makes square images whose side is a power of two, not {height}×{width}. "
                f"Set data.resolution={nearest}."
            )
        group = settings.discriminator.mbstd_group
        if settings.discriminator.mbstd_features and micro_batch % group:
            raise UserError(
                f"A micro-batch of {micro_batch} breaks the discriminator's minibatch-std groups of {group}. Choose a "
                f"train.batch_size and a train.micro_batch that give each process a multiple of {group}, or set "
                f"discriminator.mbstd_group={math.gcd(micro_batch, group)}."
            )

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        side = min(data.shape[1], 4096)
        return sized_for_gpus(side, processes) if gpu_memory else sized_for_cpu(side, processes)

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        require_kind(pipeline, cls.exports)
        networks = {"model": pipeline.generator, "discriminator": pipeline.discriminator}
        architecture = {
            f"{section}.{key}": network.config[key]
            for section, network in networks.items()
            for key in cls.schema.sections()[section].model_fields.keys() - {"half_levels", "mbstd_group"}
            if network is not None and key in network.config
        }
        return architecture | {
            "method.ada_kimg": 100,
            "ema.rampup": None,
            "optim.lr": paper_rate(pipeline.image_shape[1]),
        }

    def _lazy_adam(self, name: str, network: nn.Module, rate: float | None, interval: int) -> Optimizer:
        """Lazy regularisation adds one update per `interval` steps, so the rate and the betas are corrected for it."""
        optim, ratio = self.settings.optim, interval / (interval + 1)
        scaled = {"lr": (rate or optim.lr) * ratio, "betas": tuple(beta**ratio for beta in optim.betas)}
        return Optimizer(name, [network], optim.model_copy(update=scaled))
