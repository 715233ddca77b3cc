"""From Diffusers' pipelines, saved or loaded, to a `StockPipeline`."""

import inspect
from dataclasses import asdict
from pathlib import Path
from typing import Any

import diffusers
from safetensors import SafetensorError
from safetensors.torch import load_file

from hfgen.config.conditions import Conditions
from hfgen.diffusion.schedulers import EDMScheduler
from hfgen.diffusion.stock import networks, stable_diffusion
from hfgen.diffusion.stock.pipeline import StockPipeline
from hfgen.diffusion.stock.schedule import DiscretePrecond
from hfgen.errors import UserError, did_you_mean, first_line
from hfgen.models.autoencoder import LatentSpace
from hfgen.models.base import load_foreign, rebuilt
from hfgen.models.text_encoder import TextEncoder
from hfgen.pipelines import layout
from hfgen.pipelines.classes import find_class

_MODELS = {
    "DDPMPipeline": {"unet": "UNet2DModel"},
    "DDIMPipeline": {"unet": "UNet2DModel"},
    "DiTPipeline": {"transformer": networks.DIT, "vae": "AutoencoderKL"},
    "StableDiffusionPipeline": {"unet": "UNet2DConditionModel", "vae": "AutoencoderKL"},
}
_OLD_NAMES = {"Transformer2DModel": networks.DIT}


def load(folder: Path, index: dict[str, Any], model_options: dict[str, Any], **given: Any) -> StockPipeline:
    """No code in the folder runs. `given` replaces components and options."""
    name, own = layout.pipeline_class(index)[1], dict(index.get(layout.OPTIONS_KEY, {}))
    parts = {}
    for part, expected in _MODELS[name].items():
        found = _class_name(index, part, folder)
        if _OLD_NAMES.get(found, found) != expected:
            raise UserError(f"The {part} of {folder} is a {found}, where hfgen needs a {expected}.")
        home = _home(folder, part)
        parts[part] = given.pop(part, None) or load_foreign(getattr(diffusers, expected), home, **model_options)
    kind = find_class("diffusers", _class_name(index, "scheduler", folder), (diffusers.SchedulerMixin,))
    try:
        scheduler = given.pop("scheduler", None) or kind.from_pretrained(_home(folder, "scheduler"))
        network = _with_classes(parts.get("unet") or parts["transformer"], own.pop("num_classes", None), folder)
    except UserError:
        raise
    except (OSError, ValueError, TypeError, RuntimeError, NotImplementedError, SafetensorError) as error:
        raise UserError(f"Cannot load {folder}: {first_line(error)}. Save or download the model again.") from None
    options = {"id2label": index.get("id2label"), "vae": parts.get("vae")} | own | given
    if name == "StableDiffusionPipeline" and "text_encoder" not in options:
        options["text_encoder"] = TextEncoder(str(folder.resolve()))
    return _assemble(name, network, scheduler, **options)


def wrap(pipeline: Any, **given: Any) -> StockPipeline:
    """One of Diffusers' pipelines, on the same weights."""
    network = getattr(pipeline, "unet", None) or pipeline.transformer
    names: dict[str, list[str]] = {}
    for synonym, index in getattr(pipeline, "labels", {}).items():
        names.setdefault(str(index), []).append(synonym)
    id2label = {index: ", ".join(synonyms) for index, synonyms in names.items()} or None
    options = {"id2label": id2label, "vae": getattr(pipeline, "vae", None), "scheduler": pipeline.scheduler} | given
    if hasattr(pipeline, "tokenizer") and "text_encoder" not in options:
        options["text_encoder"] = stable_diffusion.text_encoder_of(pipeline)
    return _assemble(type(pipeline).__name__, _with_classes(network, None, Path()), **options)


def _assemble(
    name: str, network: Any, scheduler: Any, sampler: dict[str, Any] | None = None, **options: Any
) -> StockPipeline:
    known = list(inspect.signature(StockPipeline.__init__).parameters)[1:]
    for key in options.keys() - set(known):
        raise UserError(f"from_pretrained has no argument {key}.{did_you_mean(key, known)}")
    networks.check_config(network.config, f"The network of this {name}")
    vae = options["vae"]
    channels = vae.config.latent_channels if vae else network.config.in_channels
    if network.config.in_channels != channels or network.config.out_channels not in (None, channels, 2 * channels):
        raise UserError(f"The network of this {name} also takes an image, as for inpainting. hfgen cannot use it.")
    accepted = inspect.signature(type(scheduler).__init__).parameters
    config = {key: value for key, value in scheduler.config.items() if key in accepted}
    precond = DiscretePrecond(type(scheduler).__name__, config, name)
    if vae and not options.get("latent_space"):
        space = LatentSpace([0.0] * channels, [0.5 / vae.config.scaling_factor] * channels)
        options["latent_space"] = asdict(space)
    if options.get("text_encoder") and not options.get("conditions"):
        options["conditions"] = asdict(Conditions(text_dim=options["text_encoder"].width, has_null=True))
    pipeline = StockPipeline(network, EDMScheduler(), precond={"name": precond.name, **asdict(precond)}, **options)
    return pipeline.use_sampler(**sampler or {})


def _with_classes(network: Any, count: int | None, folder: Path) -> Any:
    """Undo what `StockPipeline.to_diffusers` did to a network of `count` classes. None is for others' networks."""
    if networks.is_dit(network):
        if count is None or count == networks.count_classes(network):
            return network
        weights = network.state_dict()
        tables = {name: weights[name][: count + 1].clone() for name in networks.class_table_names(network)}
        return rebuilt(network, {"num_embeds_ada_norm": count}, tables)
    if network.config.num_class_embeds:
        raise UserError("This pipeline's U-Net needs class labels, which the pipeline itself does not give it.")
    if not count:
        return network
    return rebuilt(network, {"num_class_embeds": count + 1}, load_file(folder / layout.CLASSES))


def _class_name(index: dict[str, Any], part: str, folder: Path) -> str:
    entry = index.get(part)
    if not isinstance(entry, list) or len(entry) != 2:
        raise UserError(f"{folder / layout.INDEX} does not name the component {part}.")
    return str(entry[1])


def _home(folder: Path, part: str) -> Path:
    """The first pipelines on the Hub keep all their files in one folder."""
    return folder / part if (folder / part).is_dir() else folder
