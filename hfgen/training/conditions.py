"""Which conditions a run has: those that its data holds and its method can use, and what they are for the model."""

from dataclasses import replace
from typing import Any

from hfgen.config.conditions import DEFAULT_TEXT_ENCODER, Conditions
from hfgen.config.settings import DataSettings
from hfgen.config.text import Values
from hfgen.data.conditions import asked_for, held_by, with_conditions
from hfgen.data.dataset import DataInfo, Dataset
from hfgen.errors import UserError, listing
from hfgen.method import Method
from hfgen.models.text_encoder import TextEncoder
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.image import ImagePipeline
from hfgen.run_folder.record import without_paths

_WORDS = {"captions": "captions", "image": "a conditioning image", "numbers": "numbers"}


def choose(method: type[Method], settings: Any, dataset: Dataset, before: Conditions | None = None) -> Dataset:
    """The dataset with its conditions. `before` are those of the model that the run starts from."""
    if dataset.noun != "images":
        return dataset
    usable = method.usable_conditions(settings)
    subject = f"this {method.name} run"
    for kind, key in asked_for(dataset.settings).items():
        if kind not in usable:
            raise UserError(
                f"{key} asks for {_WORDS[kind]}, which {subject} cannot use. Leave it out, or train edm, edm2 or flow "
                "with one of hfgen's own networks."
            )
    for kind in held_by(dataset):
        if kind not in usable:
            dataset.source.notes.append(f"The data holds {_WORDS[kind]}, which {subject} cannot use.")
        elif dataset.settings.conditions is not None and kind not in dataset.settings.conditions:
            dataset.source.notes.append(f"The data holds {_WORDS[kind]}, which this run's data.conditions leaves out.")
    if dataset.info.label_dim and not (method.takes_label_vectors or "numbers" in usable):
        raise UserError(
            f"The labels of {dataset.settings.source} are vectors, and {subject} takes only classes. "
            "Choose another data.label_column, or set data.conditional=false."
        )
    return with_conditions(dataset, usable, before)


def for_model(settings: Any, dataset: Dataset, info: DataInfo) -> tuple[DataInfo, Values]:
    """`info` with the conditions as the network is given them, and the text encoder's settings as they were chosen."""
    if dataset.conditions is None:
        return info, {}
    conditions, chosen = dataset.info.conditions, {}
    conditions = replace(conditions, has_null=settings.method.condition_dropout > 0)
    if conditions.task:
        channels = conditions.image_channels
        if dataset.settings.vae and channels not in (1, dataset.info.shape[0]):
            raise UserError(
                f"The autoencoder cannot take {channels} channels. Set data.conditioning_channels to 1 or 3."
            )
        # With a channel that says that it is present, and one for a mask.
        channels = (info.shape[0] if dataset.settings.vae else channels) + (2 if conditions.task == "inpaint" else 1)
        conditions = replace(conditions, input_channels=channels, noise=settings.method.condition_noise)
    if dataset.conditions.captions:
        name = settings.model.text_encoder or DEFAULT_TEXT_ENCODER
        encoder = TextEncoder(name, settings.model.text_revision, settings.model.text_length)
        length = settings.model.text_length or encoder.length_for(dataset.conditions.captions)
        counts = encoder.count_tokens(dataset.conditions.captions)
        if cut := sum(count > length for count in counts):
            dataset.source.notes.append(
                f"{cut} of {len(counts)} captions that were tried are cut to model.text_length, {length} tokens."
            )
        conditions = replace(conditions, text_dim=encoder.width)
        chosen = {
            "model.text_encoder": name,
            "model.text_revision": encoder.config.revision,
            "model.text_length": length,
        }
    return replace(info, conditions=conditions, label_dim=0), chosen


def check_typed(typed: frozenset[str], conditions: Conditions) -> None:
    """Refuse the keys of a condition that the run does not have."""
    needs = dict.fromkeys(("model.text_encoder", "model.text_length", "model.text_input", "log.prompts"), "captions")
    needs["method.condition_noise"] = "image"
    has = {"captions": conditions.text_dim, "image": conditions.task}
    for key in sorted(typed & needs.keys()):
        if not has[needs[key]]:
            raise UserError(f"{key} would have no effect without {_WORDS[needs[key]]}, and this run has none.")


def inherited_settings(pipeline: Pipeline, data: DataSettings) -> Values:
    """The settings under which a run that starts from `pipeline` reads conditions as that model's run did."""
    if not (isinstance(pipeline, ImagePipeline) and pipeline.conditions):
        return {}
    conditions = pipeline.conditions
    values: Values = {}
    if conditions.text_dim and pipeline.text_encoder is not None:
        encoder = pipeline.text_encoder.config
        values |= {"model.text_encoder": encoder.name, "model.text_revision": encoder.revision}
        values["model.text_length"] = encoder.length
    if conditions.task and data.conditional is not False and (data.conditions is None or "image" in data.conditions):
        if conditions.task == "paired":
            values["data.conditioning_channels"] = conditions.image_channels
        else:
            values["data.task"] = conditions.task
        if conditions.task == "upscale":
            values["data.upscale"] = conditions.upscale
        values["method.condition_noise"] = conditions.noise
    return values


def sampling_options(recorded: Values) -> str:
    """What `hfgen sample` needs besides, for a run with these settings."""
    kinds = recorded.get("data.conditions") or ()
    options = ' --prompt "TEXT"' if "captions" in kinds else ""
    options += " --image FILE" if "image" in kinds else ""
    return options + (" --mask FILE" if recorded.get("data.task") == "inpaint" else "")


def describe(settings: Any, info: DataInfo) -> str:
    """For the summary that a run starts with, and for its card."""
    conditions, parts = info.conditions, []
    if conditions.text_dim:
        encoder = without_paths(settings.model.text_encoder)
        parts.append(f"captions of up to {settings.model.text_length} tokens, through {encoder}")
    if conditions.task:
        images = {
            "paired": "a second image",
            "upscale": f"the image, {conditions.upscale} times smaller",
            "colorize": "the image in grey",
            "inpaint": "the image outside a mask",
        }
        parts.append(images[conditions.task])
    if conditions.number_names:
        parts.append(f"the numbers {listing(conditions.number_names)}")
    return "; ".join([*parts, "classes"] if parts and info.class_names else parts)
