"""Starting a run from another model's weights."""

import logging

import torch
from diffusers import DiffusionPipeline
from torch import Tensor, nn

from hfgen.errors import UserError, listing

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]


def pipeline_weights(pipeline: DiffusionPipeline) -> Weights:
    networks = {name: part for name, part in pipeline.components.items() if isinstance(part, nn.Module)}
    return dict(nn.ModuleDict(networks).state_dict())


@torch.no_grad()
def adopt(method: nn.Module, weights: Weights) -> None:
    """Copy every tensor whose name and shape fit, and report the others."""
    own = method.state_dict()
    fitting = [name for name, tensor in own.items() if name in weights and weights[name].shape == tensor.shape]
    fresh, unused = own.keys() - fitting, weights.keys() - own.keys()
    if 2 * sum(weights[name].numel() for name in fitting) < sum(tensor.numel() for tensor in weights.values()):
        raise UserError("Most weights of run.init_from do not fit this network. Leave the model.* settings out.")
    for name in fitting:
        own[name].copy_(weights[name])
    log.info(f"Took {len(fitting)} tensors from run.init_from.")
    if fresh:
        log.warning(f"Not in run.init_from, or of another shape there, so starting afresh: {listing(sorted(fresh))}.")
    if unused:
        log.warning(f"In run.init_from, but not in this network: {listing(sorted(unused))}.")
