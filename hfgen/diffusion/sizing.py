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


CPU_NOISE: Values = {"method.p_mean": -0.1}
"""A small network that trains for minutes gains most from higher noise levels than the papers'."""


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
