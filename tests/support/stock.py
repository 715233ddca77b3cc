"""Diffusers' own pipelines with tiny random networks, and short runs that start from them."""

import diffusers
import torch

import hfgen
from support import stand_ins

UNET = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 4}
UNET |= {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
DIT = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
RUN = {"run.dir": "run", "data.source": "builtin:fashion", "train.steps": 2, "train.batch_size": 4, "train.threads": 1}
RUN |= {"log.every": 1, "log.preview_every": 0, "log.trackers": [], "optim.schedule": "constant", "optim.warmup": 0}


def ddpm(folder="base", kind="DDPM", **scheduler):
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(sample_size=8, **UNET).eval()
    pipe = getattr(diffusers, f"{kind}Pipeline")(unet, getattr(diffusers, f"{kind}Scheduler")(**scheduler))
    return _saved(pipe, folder)


def dit(folder="base"):
    vae = diffusers.AutoencoderKL.from_pretrained(stand_ins.vae(f"{folder}-vae", levels=2))
    transformer = diffusers.DiTTransformer2DModel(sample_size=4, out_channels=8, **DIT).eval()
    names = {index: f"thing {index}" for index in range(1000)} | {5: "bag, handbag"}
    pipe = diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler(clip_sample=False), names)
    pipe.register_to_config(id2label=names)
    return _saved(pipe, folder)


def _saved(pipe, folder):
    pipe.save_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def tune(base="base", method="edm", **changes):
    """Keys are written with `__` for the dot."""
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return hfgen.train(method, overrides=RUN | {"run.init_from": base} | changes)


def images(pipe, steps=4, **arguments):
    """Two of them in [0, 1], from a pipeline of hfgen's or of Diffusers."""
    pipe.set_progress_bar_config(disable=True)
    arguments = arguments or {"batch_size": 2}
    generator = torch.Generator().manual_seed(0)
    return torch.as_tensor(pipe(num_inference_steps=steps, generator=generator, output_type="np", **arguments).images)


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
