import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, DiffusionPipeline

import hfgen
from hfgen import AutoPipeline, HfgenError
from hfgen.cli import main
from hfgen.diffusion.edm import EDM
from hfgen.training import latents
from support import reference, runs, stand_ins
from support.data import write_folder
from support.runs import train

LATENT = {"data__source": "data", "data__vae": "vae", "data__resolution": 8, "optim__eps": 1e-2}


@pytest.fixture(autouse=True)
def vae(in_scratch_folder):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=4, latent_channels=4, **blocks).eval()
    vae.quant_conv.bias.data = torch.tensor([3.0, -2, 0, 1, -4, -4, -4, -4])
    vae.save_pretrained("vae")
    write_folder("data", 32)
    return vae


def draw(pipe, output_type):
    return pipe(class_labels=[0, 1], generator=torch.manual_seed(0), output_type=output_type).images


def test_a_method_sees_fresh_standardised_latents():
    seen = []

    class Watching(EDM):
        def loss(self, batch):
            seen.append(batch.samples)
            return super().loss(batch)

    train(Watching, train__batch_size=32, **LATENT)
    latents = torch.cat(seen)
    assert latents.shape == (128, 4, 4, 4)
    assert latents.mean((0, 2, 3)).abs().max() < 0.03
    assert latents.std((0, 2, 3)).tolist() == pytest.approx([0.5] * 4, abs=0.03)
    assert torch.cdist(seen[0].flatten(1), seen[1].flatten(1)).min() > 0.1  # the same images, drawn again
    assert not any("vae" in key or "quant" in key for key in runs.state())


@pytest.mark.parametrize("unit_range", [False, True])
def test_the_exported_pipeline_decodes_on_its_own(vae, hub, unit_range):
    hub.add("models", "me/vae", {f"vae/{file.name}": file.read_bytes() for file in Path("vae").iterdir()})
    statistics = {"data__latent_mean": [1, 2, 3, 4], "data__latent_std": [2, 2, 2, 2]}
    runs.train_edm2(
        **LATENT | {"data__vae": "me/vae"}, data__vae_unit_range=unit_range, log__preview_every=9, **statistics
    )
    hub.reset()
    for pipe in (
        AutoPipeline.from_pretrained("run"),
        DiffusionPipeline.from_pretrained("run/pipeline", trust_remote_code=True),
    ):
        pixels = vae.decode(4 * draw(pipe, "raw") + torch.tensor([1, 2, 3, 4])[:, None, None]).sample
        torch.testing.assert_close(draw(pipe, "pt"), (pixels if unit_range else pixels / 2 + 0.5).clamp(0, 1))
    main(["sample", "run", "--out", "samples.npz", "--num", "3"])
    assert np.load("samples.npz")["images"].shape == (3, 8, 8, 3)


def test_packed_latents_train_like_those_encoded_on_the_fly():
    main(["data", "pack", "data", "latents.npz", "data.vae=vae"])
    train(run__dir="live", **LATENT)
    train(data__source="latents.npz", optim__eps=1e-2, train__micro_batch=2)
    runs.assert_same_up_to_rounding("run", "live")


def test_latent_shards_hold_the_posterior_and_resume(vae):
    main(["data", "pack", "data", "shards", "data.vae=vae", "data.vae_unit_range=true"])
    main(["data", "pack", "shards", "again.npz"])
    main(["data", "pack", "data", "images.npz", "data.channels=3"])
    posterior = vae.encode(torch.tensor(np.load("images.npz")["images"]).permute(0, 3, 1, 2) / 255).latent_dist
    packed = torch.tensor(np.load("again.npz")["latents"]).permute(0, 3, 1, 2)
    torch.testing.assert_close(packed, torch.cat([posterior.mean, posterior.std], dim=1), atol=1e-4, rtol=0)
    scoring = {"eval__every": 9, "eval__source": "data", "eval__features": "pixels", "eval__samples": 8}
    for folder, steps in (("unbroken", 4), ("run", 2), ("run", 4)):
        train(data__source="shards", run__dir=folder, train__steps=steps, **scoring)
    runs.assert_identical("run", "unbroken")
    assert AutoPipeline.from_pretrained("run/best").latent_space.unit_range


def test_fine_tuning_stays_in_the_same_latent_space():
    train(run__dir="base", **LATENT)
    shutil.rmtree("vae")
    overrides = {"run.init_from": "base", "data.source": write_folder("other", 5), "train.steps": 1}
    tuned = AutoPipeline.from_pretrained(hfgen.train("edm", overrides=overrides | {"log.preview_every": 0}))
    assert tuned.latent_space == AutoPipeline.from_pretrained("base").latent_space


def test_a_converted_model_fetches_its_autoencoder_only_to_decode(vae, hub):
    pipe = reference.pipeline("edm2")
    pipe.register_to_config(num_inference_steps=2)
    latents = draw(pipe, "raw")
    hub.add("models", "stabilityai/sd-vae-ft-mse", {file.name: file.read_bytes() for file in Path("vae").iterdir()})
    mean, std = torch.tensor([[5.81, 3.25, 0.12, -2.15], [4.17, 4.62, 3.71, 3.28]])[:, :, None, None]
    torch.testing.assert_close(
        draw(pipe, "pt"), vae.decode(latents / 0.5 * std + mean).sample.clamp(0, 1), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__resolution": 7}, "multiple of 2"),
        ({"data__channels": 1}, "takes 3 channels"),
        ({"data__latent_mean": [0]}, "need 4 values"),
        ({"data__vae": "data"}, "not an AutoencoderKL"),
        ({"data__vae": "nobody/nothing"}, "Cannot find the autoencoder"),
        ({"data__source": "latents.npz", "data__mirror": True}, "data.mirror cannot change them"),
        ({"data__source": "latents.npz", "data__resolution": 4}, "data.resolution cannot change them"),
        ({"data__source": "latents.npz", "eval__every": 2}, "set eval.source"),
    ],
)
def test_settings_that_cannot_work_are_refused(hub, changes, message):
    main(["data", "pack", "data", "latents.npz", "data.vae=vae"])
    with pytest.raises(HfgenError, match=message):
        train(**LATENT | changes)


def test_a_few_images_are_each_encoded_once_for_the_statistics(monkeypatch):
    counts, encode = [], latents.encode
    monkeypatch.setattr(
        latents, "encode", lambda vae, pixels, unit: counts.append(len(pixels)) or encode(vae, pixels, unit)
    )
    write_folder("six", 6)
    runs.train(data__source="six", data__vae=stand_ins.vae("small", levels=2), train__steps=1, train__batch_size=2)
    assert counts == [6, 2]
