"""Diffusers' own pipelines with tiny random networks, and short runs that start from them."""

from pathlib import Path

import diffusers
import torch

import hfgen
from support import data, stand_ins

UNET = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 4}
UNET |= {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
SD_BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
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


def stable_diffusion(folder="base", checked=False, **scheduler):
    import transformers

    words = stand_ins.text_encoder(f"{folder}-words", "clip")
    tokenizer = transformers.AutoTokenizer.from_pretrained(words, model_max_length=77)
    encoder = transformers.CLIPTextModel.from_pretrained(words)
    vae = diffusers.AutoencoderKL.from_pretrained(stand_ins.vae(f"{folder}-vae", levels=2))
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
    unet = diffusers.UNet2DConditionModel(sample_size=4, cross_attention_dim=8, **UNET | blocks).eval()
    scheduler = diffusers.DDIMScheduler(**SD_BETAS, clip_sample=False, steps_offset=1, **scheduler)
    checker = extractor = None
    if checked:
        small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.CLIPConfig(text_config=small, vision_config=small | {"image_size": 32}, projection_dim=4)
        checker = diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker(config)
        extractor = transformers.CLIPImageProcessor(size=32, crop_size=32)
    parts = vae, encoder, tokenizer, unet, scheduler, checker, extractor
    return _saved(diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=checked), folder)


def captioned(folder="captioned"):
    for number, caption in enumerate(["a red box", "a blue ring", "a dark dot", "light green"]):
        data.put(Path(folder, f"{number}.png"), data.encode(data.image(number)))
        Path(folder, f"{number}.txt").write_text(caption)
    return folder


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
