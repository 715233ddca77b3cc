"""EDM2: Karras et al. 2024, "Analyzing and Improving the Training Dynamics of Diffusion Models", arXiv 2312.02696."""

from hfgen.config.conditions import TEXT_KEYS
from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.edm import EDMBase
from hfgen.diffusion.networks import condition_options
from hfgen.diffusion.networks.mp_unet import EDM2UNet, force_weight_norm
from hfgen.diffusion.pipelines import EDM2Pipeline
from hfgen.diffusion.preconditioning import EDMPrecond
from hfgen.diffusion.settings import EDM2Settings
from hfgen.diffusion.sizing import suggest_noise, suggest_optimizer, suggest_sampler, suggest_unet
from hfgen.method import Batch, Loss, Progress


class EDM2(EDMBase):
    """A subclass may override `draw_sigma`, `loss_weight` or the whole `loss`."""

    name = "edm2"
    schema = EDM2Settings
    pipeline_class = EDM2Pipeline
    settings: EDM2Settings

    def __init__(self, settings: EDM2Settings, data: DataInfo) -> None:
        super().__init__(settings, data)
        self.precond = EDMPrecond(**settings.method.model_dump(include={"sigma_data", "p_mean", "p_std"}))
        options = settings.model.model_dump(exclude={*TEXT_KEYS, "gradient_checkpointing"}) | condition_options(
            settings.model, data.conditions
        )
        self.unet = EDM2UNet(list(data.shape[1:]), data.shape[0], data.num_classes, **options)
        if settings.model.gradient_checkpointing:
            self.unet.enable_gradient_checkpointing()

    def before_step(self, progress: Progress) -> None:
        super().before_step(progress)
        force_weight_norm(self.unet)

    def loss(self, batch: Batch) -> Loss:
        """λ(σ) / exp(u(σ))·‖D(y + n; σ) − y‖² + u(σ), where u learns the log of the expected error (equation 21)."""
        y, labels, random = batch.with_label_dropout(self.settings.method.label_dropout)
        sigma = self.draw_sigma(random).reshape(-1, 1, 1, 1)
        n = sigma * random.normal(*y.shape[1:])
        denoised = self.denoiser(y + n, sigma, labels=labels, **batch.condition)
        error = self.loss_weight(sigma) * (denoised - y).square()
        u = self.unet.logvar(self.precond.coefficients(sigma).c_noise.flatten()).reshape(-1, 1, 1, 1)
        loss = error / u.exp() + u
        return loss.sum() / len(loss), {"loss": loss.mean(), "error": error.mean()}

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        values = suggest_unet(data, gpu_memory) | suggest_optimizer(gpu_memory) | suggest_noise(data)
        return values | suggest_sampler(gpu_memory) | {"optim.lr": 0.01 if gpu_memory else 0.08}
