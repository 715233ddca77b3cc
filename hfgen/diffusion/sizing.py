"""Networks and schedules that suit the data and the device, for diffusion and flow runs without a config."""

import math

from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.networks.transformer import smallest_patch

SHORT_RUN: Values = {
    "optim.betas": [0.9, 0.99],
    "optim.warmup": 0.03,
    "optim.schedule": "cosine",
    "ema.halflife_kimg": 500,
}
"""A learning-rate schedule and an EMA for runs of any length. The papers' own need long runs."""

CPU_MUON: Values = {
    "optim.name": "muon",
    "optim.momentum": 0.8,
    "optim.betas": [0.8, 0.95],
    "optim.schedule": "linear",
}
"""In the few thousand steps that a CPU takes, short memories and a linear decay learn fastest."""


def suggest_optimizer(gpu_memory: int | None) -> Values:
    return {"optim.name": "muon", "optim.lr": 5e-4} if gpu_memory else CPU_MUON | {"optim.lr": 7e-3}


def suggest_sampler(gpu_memory: int | None) -> Values:
    """For EDM and EDM2. A small network has learnt little at either end of the paper's noise levels."""
    small = {"sampler.steps": 10, "sampler.sigma_min": 0.05, "sampler.sigma_max": 40}
    return {"sampler.solver": "multistep", "sampler.steps": 20, **({} if gpu_memory else small)}


def suggest_noise(data: DataInfo) -> Values:
    """A run starts at the levels that decide an outline, which rise with the contrast and the side.

    On photographs of 32 px, it arrives at the paper's mean of −1.2 after the paper's 200 million samples.
    """
    sigma_data = 0.5 if data.std is None else max(0.05, round(data.std, 2))
    scale = sigma_data / 0.5 * math.sqrt(math.prod(data.shape[1:])) / 32
    p_mean = round(0.3 + math.log(max(0.25, scale)) / 2, 2)
    return {"method.sigma_data": sigma_data, "method.p_mean": p_mean, "method.p_mean_fall": 0.375}


def suggest_small_adm(data: DataInfo, unet: Values) -> Values:
    """For a CPU, in place of `unet`'s shape: wide, shallow and, where the finest detail can be spared, bare on top."""
    if data.conditions.task:
        return {"model.num_blocks": 0}
    levels = len(unet["model.channel_mult"])
    is_bare = levels > 2 and not data.is_latent
    shape = {"model.channel_mult": [1] * levels, "model.num_blocks": 0, "model.embed_mult": 4}
    return shape | {"model.bare_levels": int(is_bare), "model.channels": 48 if is_bare else 32}


def suggest_unet(data: DataInfo, gpu_memory: int | None) -> Values:
    side, pixels = min(data.shape[1:]), math.prod(data.shape[1:])
    levels = 1 + max(0, math.ceil(math.log2(side / 8)))  # halve until the shorter side is 8 or less
    shared = {
        "model.channel_mult": [1] * (levels - 4) + [1, 2, 2, 2][:levels],
        "method.label_dropout": 0.1 if data.num_classes else 0,
        "optim.warmup": 0.03,
        "optim.schedule": "cosine",
    }
    if gpu_memory is None:
        batch_size = 16 if pixels <= 48**2 else 8
        return (
            shared
            | ({"model.text_input": "pooled"} if data.conditions.text_dim else {})
            | {
                "model.channels": 16,
                "model.num_blocks": 1,
                "model.attn_resolutions": [],
                "model.embed_mult": 8,
                "model.dropout": 0,
                "optim.betas": [0.9, 0.99],
                "train.batch_size": batch_size,
                "train.micro_batch": min(batch_size, max(1, 2**18 // pixels)),
                "train.minutes": 10,
            }
        )
    batch_size = 128 if pixels <= 64**2 else 32
    return shared | {
        "model.channels": 128 if data.count >= 10_000 else 64,
        "model.num_blocks": 2,
        "model.attn_resolutions": [side >> level for level in range(levels) if 8 < side >> level <= 16],
        "model.dropout": 0.1,
        "train.batch_size": batch_size,
        "train.micro_batch": min(batch_size, max(1, gpu_memory // 2**16 // pixels)),
        "train.kimg": min(20_000, max(2_000, data.count // 5)),
    }


def suggest_transformer(data: DataInfo, gpu_memory: int | None) -> Values:
    if gpu_memory:
        return {"model.size": "b" if data.count >= 100_000 else "s"}
    return {
        "model.size": "xs",
        "model.patch_size": smallest_patch(data.shape[1], data.shape[2], max_tokens=64, at_least=2),
    }
