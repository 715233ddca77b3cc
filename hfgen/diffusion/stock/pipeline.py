"""A model of Diffusers' with hfgen's samplers, which is saved as the pipeline that it came from."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import diffusers
import torch
from safetensors.torch import save_file
from torch import Tensor

from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.pipelines import EDMPipeline
from hfgen.diffusion.schedulers import EDMScheduler
from hfgen.diffusion.stock import networks, stable_diffusion
from hfgen.diffusion.stock.schedule import DiscretePrecond, DiscreteScheduler
from hfgen.errors import UserError
from hfgen.models.base import rebuilt
from hfgen.models.text_encoder import TextEncoder
from hfgen.pipelines import layout
from hfgen.pipelines.card import HERE, Use

DIT_NULL_CLASS = 1000
"""The row that `DiTPipeline` takes for the null class, whatever the size of the table."""

_USUAL_PIPELINES = {
    "UNet2DModel": "DDPMPipeline",
    "DiTTransformer2DModel": "DiTPipeline",
    "UNet2DConditionModel": "StableDiffusionPipeline",
}
_SAVED_OPTIONS = ("id2label", "num_inference_steps", "guidable", "latent_space", "conditions")
_USUAL_GUIDANCE = {"DiTPipeline": 4.0, "StableDiffusionPipeline": 7.5}


class StockPipeline(EDMPipeline):
    """A DDPM, a DiT or Stable Diffusion, called like `EDMPipeline`.

    By default it takes 25 steps of DDIM, with the guidance of Diffusers' pipeline.
    Its network is `unet`, whatever its class. `to_diffusers` gives Diffusers' own pipeline, with its own call.
    """

    default_steps = 25

    @property
    def preconditioning(self) -> DiscretePrecond:
        return DiscretePrecond(**{key: value for key, value in self.config.precond.items() if key != "name"})

    @property
    def stock_class(self) -> str:
        return self.config.precond.get("pipeline") or _USUAL_PIPELINES[type(self.unet).__name__]

    @property
    def default_guidance(self) -> float:
        """That of Diffusers' pipeline, if this model can be guided."""
        return _USUAL_GUIDANCE.get(self.stock_class, 1.0) if self.can_guide_itself else 1.0

    @functools.wraps(EDMPipeline.__call__)
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) < 4:
            keywords.setdefault("guidance_scale", self.default_guidance)
        return super().__call__(*arguments, **keywords)

    @functools.cached_property
    def safety_checker(self) -> stable_diffusion.SafetyChecker | None:
        """Stable Diffusion's, read at first use. As in Diffusers, setting it to None turns it off."""
        if self.text_encoder is None or (self.loaded_from is None and "safety" not in vars(self.text_encoder)):
            return None  # a run's previews and scores show what the model has learnt
        return stable_diffusion.safety_checker_of(self.text_encoder)

    def format_output(
        self, samples: Tensor, output_type: str, return_dict: bool, finish: Callable[[Tensor], Tensor] | None = None
    ) -> Any:
        def checked(images: Tensor) -> Tensor:
            images = finish(images) if finish else images
            return self.safety_checker(images) if self.safety_checker else images

        return super().format_output(samples, output_type, return_dict, checked)

    def note_origin(self, repo_id: str, revision: str) -> None:
        super().note_origin(repo_id, revision)
        if self.text_encoder is not None and Path(self.text_encoder.config.name).name == revision:
            self.text_encoder.register_to_config(name=repo_id, revision=revision)

    def use_sampler(self, **options: Any) -> Self:
        """Switch to hfgen's sampler with these options of `EDMScheduler`, or with `clip_sample`."""
        if type(self.unet).__name__ != "UNet2DModel":  # latents have no limits
            options["clip_sample"] = False
        self.scheduler = DiscreteScheduler(self.preconditioning, **options)
        return self

    def sampler_options(self) -> dict[str, Any]:
        return getattr(self.scheduler, "options", {})

    def restore_sampler(self, options: dict[str, Any]) -> None:
        self.use_sampler(**options)

    def class_id(self, label: int | str) -> int:
        """DiT's names list synonyms, as in "tench, Tinca tinca". Any one of them will do."""
        if isinstance(label, str) and label not in self.class_names:
            wanted = label.casefold()
            label = next((name for name in self.class_names if wanted in name.casefold().split(", ")), label)
        return super().class_id(label)

    def fine_tuning_settings(self) -> Values:
        """Those under which it goes on training as it was trained, at the rates of Diffusers' own examples."""
        precond = self.preconditioning
        settings: Values = {f"method.scheduler_config.{key}": value for key, value in precond.scheduler_config.items()}
        settings |= {"method.precond": precond.name, "method.scheduler": precond.scheduler}
        settings |= {"method.pipeline": self.stock_class, "method.label_dropout": 0.1, "sampler.solver": "euler"}
        settings |= {"optim.name": "adam", "optim.lr": 1e-4, "optim.betas": [0.9, 0.99], "optim.warmup": 0.03}
        settings |= dict.fromkeys(("sampler.steps", "sampler.sigma_min", "sampler.sigma_max"))
        if self.latent_space:  # too large for the batches that a run sizes itself to
            settings |= {"train.batch_size": 32, "train.micro_batch": 8}
        if self.conditions.text_dim:
            settings |= {"data.conditions": ["captions"], "model.text_input": "cross", "optim.lr": 1e-5}
            settings |= {"train.batch_size": 8, "train.micro_batch": 1, "train.steps": 15_000}
        return networks.describe(self.unet) | settings

    def to_diffusers(self) -> Any:
        """Diffusers' own pipeline, on the same weights. A U-Net's classes are left out, as its pipeline takes none."""
        if self.adapter:
            with self.with_lora_fused():
                return self.to_diffusers()
        kind, scheduler = getattr(diffusers, self.stock_class), self.scheduler
        if isinstance(scheduler, EDMScheduler):
            scheduler = self.preconditioning.stock_scheduler()
        if networks.is_dit(self.unet):
            id2label = dict(enumerate(self.class_names))
            pipeline = kind(self._padded_dit(), self._scaled_vae(), scheduler, id2label)
            pipeline.register_to_config(id2label={str(index): name for index, name in id2label.items()})
            return pipeline
        unet = rebuilt(self.unet, {"num_class_embeds": None}) if self.num_classes else self.unet
        if not self.conditions.text_dim:
            return kind(unet, scheduler)
        return kind(unet=unet, scheduler=scheduler, vae=self._scaled_vae(), **stable_diffusion.parts(self.text_encoder))

    def stock_arguments(self) -> str:
        """Code for a call of Diffusers' own pipeline."""
        if networks.is_dit(self.unet):
            return "class_labels=[0]" + ("" if self._has_dit_guidance else ", guidance_scale=1")
        return '"a photograph"' if self.conditions.text_dim else "batch_size=2, num_inference_steps=50"

    def use(self) -> Use:
        arguments, base = self.stock_arguments(), self.adapter and self.adapter.base
        loading = "pipe = DiffusionPipeline.from_pretrained(model)"
        if base and not (base.revision and self.conditions.text_dim and not self.num_classes):
            return super().use()
        if base:  # of Diffusers' pipelines, only Stable Diffusion takes a LoRA
            loading = (
                f"pipe = DiffusionPipeline.from_pretrained({json.dumps(base.model)})\npipe.load_lora_weights(model)"
            )
        code = (
            f"from diffusers import DiffusionPipeline\n\nmodel = {json.dumps(HERE)}\n"
            f'{loading}\npipe({arguments}).images[0].save("sample.png")'
        )
        kind = f"a LoRA for a {self.stock_class}" if base else f"a {self.stock_class}"
        note = f"This is {kind}, and needs no hfgen. hfgen's `AutoPipeline` loads it too"
        takes_no_classes = self.num_classes and not networks.is_dit(self.unet)
        return super().use()._replace(code=code, note=note + (", with its classes." if takes_no_classes else "."))

    def write_whole(self, folder: Path, **options: Any) -> None:
        stock = self.to_diffusers()
        diffusers.DiffusionPipeline.save_pretrained(stock, str(folder), **options)
        if self.num_classes and not networks.is_dit(self.unet):
            save_file({"class_embedding.weight": self.unet.class_embedding.weight.cpu()}, folder / layout.CLASSES)
        own = {key: self.config[key] for key in _SAVED_OPTIONS} | {"num_classes": self.num_classes}
        own["sampler"] = self.sampler_options()
        layout.finish_index(folder, "diffusers", list(stock.components), self.run_id, {layout.OPTIONS_KEY: own})

    def _check_scheduler(self) -> None:
        if not isinstance(self.scheduler, DiscreteScheduler):
            raise UserError(
                f"hfgen samples this model with its own samplers, which use_sampler chooses. For a "
                f"{type(self.scheduler).__name__}, take Diffusers' own pipeline: pipe.to_diffusers()."
            )

    @property
    def _has_dit_guidance(self) -> bool:
        return self.config.guidable and 0 < self.num_classes <= DIT_NULL_CLASS

    def _padded_dit(self) -> Any:
        """With copies of the null class up to the row where `DiTPipeline` looks for it."""
        missing, weights = DIT_NULL_CLASS - self.num_classes, self.unet.state_dict()
        if missing <= 0:
            return self.unet
        tables = {name: weights[name] for name in networks.class_table_names(self.unet)}
        padded = {name: torch.cat([table, table[-1:].expand(missing, -1)]) for name, table in tables.items()}
        return rebuilt(self.unet, {"num_embeds_ada_norm": DIT_NULL_CLASS}, padded)

    def _scaled_vae(self) -> Any:
        """With the `scaling_factor` that the network was trained with."""
        space, vae = self.latent_space, self.autoencoder()
        if space is None or space.unit_range or any(space.mean) or len(set(space.std)) > 1:
            raise UserError(f"A {self.stock_class} can only scale latents by one factor, unlike this model.")
        factor = 0.5 / space.std[0]
        return vae if abs(factor / vae.config.scaling_factor - 1) < 1e-9 else rebuilt(vae, {"scaling_factor": factor})


def check_trainable(settings: Any, info: DataInfo) -> None:
    """Refuse a run under `method.precond=discrete` whose model could not be saved as a pipeline of Diffusers."""
    arch, data, pipeline = settings.model.arch, settings.data, settings.method.pipeline
    DiscretePrecond.from_settings(settings.method)
    if arch not in _USUAL_PIPELINES:
        raise UserError(f"method.precond=discrete is for Diffusers' networks, such as UNet2DModel, and not for {arch}.")
    if pipeline not in (None, _USUAL_PIPELINES[arch]) and (arch, pipeline) != ("UNet2DModel", "DDIMPipeline"):
        raise UserError(f"A {pipeline} cannot hold a {arch}. Leave method.pipeline out.")
    if (arch == "UNet2DModel") == bool(data.vae):
        remedy = "pixels. Leave data.vae out" if data.vae else "latents. Set data.vae"
        raise UserError(f"A {_USUAL_PIPELINES[arch]} works in {remedy}, or use method.precond=edm.")
    if info.conditions.text_dim:
        model = settings.model
        pooled = model.text_input == "pooled"
        stable_diffusion.check_text_encoder(
            TextEncoder(model.text_encoder, model.text_revision, model.text_length, pooled)
        )
    if data.vae and (data.vae_unit_range or any(data.latent_mean) or len(set(data.latent_std)) > 1):
        raise UserError(
            f"A {_USUAL_PIPELINES[arch]} only scales latents by one factor. Set data.latent_mean to zeros, and every "
            "value of data.latent_std to 0.5 over the autoencoder's scaling_factor."
        )
