"""Starting a run from another model's weights."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from hfgen.config.text import Values
from hfgen.data.labels import folded
from hfgen.data.sources import canonical
from hfgen.errors import UserError, listing
from hfgen.method import Method
from hfgen.models.autoencoder import downscale, load_vae
from hfgen.models.classes import ClassRows, ClassTable, class_tables
from hfgen.pipelines import layout
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.convert import load_any
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.lora import LoraPipeline

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]


def load_initial(model: str) -> Pipeline:
    """The model of `run.init_from`, with any LoRA fused."""
    pipeline = load_any(model)
    if isinstance(pipeline, LoraPipeline) and pipeline.adapter:
        base, revision = pipeline.adapter.base, pipeline.revision
        pipeline.fuse_lora()
        pipeline.revision = revision
        if base and pipeline.latent_space:  # the LoRA's own folder has no autoencoder
            pipeline.register_to_config(latent_space=pipeline.config.latent_space | {"vae": base.model})
    return pipeline


def pipeline_weights(pipeline: Pipeline) -> Weights:
    left = tuple(f"{name}." for name in pipeline.not_inherited)
    return {name: tensor for name, tensor in pipeline.networks().state_dict().items() if not name.startswith(left)}


def class_names(pipeline: Pipeline) -> tuple[str, ...]:
    return tuple(pipeline.class_names) if isinstance(pipeline, ImagePipeline) else ()


def data_settings(pipeline: Pipeline, model: str, stated: Values) -> Values:
    """The settings under which new data is read as the data of `pipeline`, loaded from `model`, was."""
    if not isinstance(pipeline, ImagePipeline):
        return {}
    space, (channels, *size) = (
        pipeline.latent_space,
        pipeline.latent_shape if pipeline.latent_space else pipeline.image_shape,
    )
    vae = space and stated.get("data.vae", space.vae or canonical(str(layout.earlier_weights(model)[0])))
    if not (space and vae):
        return {"data.channels": channels, "data.resolution": size}
    autoencoder = load_vae(vae)
    return {
        "data.channels": autoencoder.config.in_channels,
        "data.resolution": [side * downscale(autoencoder) for side in size],
        "data.vae": vae,
        "data.vae_unit_range": space.unit_range,
        "data.latent_mean": space.mean,
        "data.latent_std": space.std,
    }


@torch.no_grad()
def load_pretrained(method: Method, weights: Weights, classes: Sequence[str] = ()) -> set[str]:
    """Copy every tensor whose name and shape fit, and report the others. `classes` are those of the weights.

    Returns the names of the method's tensors that are not copies of the given ones.
    """
    own, given = method.state_dict(), weights
    if tuple(classes) != method.data.class_names:
        weights = _for_other_classes(method, weights, classes)
    fitting = [name for name, tensor in own.items() if name in weights and weights[name].shape == tensor.shape]
    networks = {name.partition(".")[0] for name in weights}
    trained = {name.partition(".")[0] for name, _ in method.named_parameters()} - set(method.frozen)
    fresh = {name for name in own.keys() - fitting if name.partition(".")[0] in networks}
    unused = weights.keys() - own.keys()
    if 2 * sum(weights[name].numel() for name in fitting) < sum(tensor.numel() for tensor in weights.values()):
        raise UserError("Most weights of run.init_from do not fit this network. Leave the model.* settings out.")
    for name in fitting:
        own[name].copy_(weights[name])
    for name, table in class_tables(method).items():
        if isinstance(table, ClassTable) and table.is_added and name in fresh and not classes:
            for parameter in method.get_submodule(name.rpartition(".")[0]).parameters():
                parameter.zero_()  # so that a model which gains classes is unchanged at first
    log.info(f"Took {len(fitting)} tensors from run.init_from.")
    if trained - networks:
        log.info(f"Starting afresh: {listing(sorted(trained - networks))}.")
    if fresh:
        log.warning(f"Only these are starting afresh, as run.init_from has none that fit: {listing(sorted(fresh))}.")
    if unused:
        log.warning(f"In run.init_from, but not in this network: {listing(sorted(unused))}.")
    return own.keys() - {name for name in fitting if weights[name] is given[name]}


def _for_other_classes(method: Method, weights: Weights, old: Sequence[str]) -> Weights:
    """With class embeddings in which each class has the vector that its name had, and a new one a fresh vector."""
    new = method.data.class_names
    places = {synonym: index for index, name in enumerate(old) for synonym in folded(name).split(", ")}
    places |= {folded(name): index for index, name in enumerate(old)}
    places |= {name: index for index, name in enumerate(old)}
    sources = [places.get(name, places.get(folded(name))) for name in new]
    found, own = {name: table for name, table in class_tables(method).items() if name in weights}, method.state_dict()
    rows = {name: table for name, table in found.items() if isinstance(table, ClassRows)}
    tables = {name: table for name, table in found.items() if isinstance(table, ClassTable)}
    weights = weights | {name: table.rearranged(weights[name], sources) for name, table in rows.items()}
    if not (old and new):
        return weights
    if set(sources) == {None}:
        is_nameless = list(old) == [str(index) for index in range(len(old))]  # as a converted snapshot is
        return weights if is_nameless else {name: tensor for name, tensor in weights.items() if name not in tables}
    if added := [name for name, source in zip(new, sources, strict=True) if source is None]:
        log.info(f"New classes: {listing(added)}. The others keep what they have learnt.")
    fitting = [name for name in tables if len(weights[name]) == len(own[name])]
    return weights | {name: tables[name].rearranged(own[name], weights[name], sources, len(old)) for name in fitting}
