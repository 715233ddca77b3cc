"""Diffusers' own models: they equal their pipelines, train as they were trained, and are saved as they came."""

import json
import os
import re
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DDPMScheduler, DiffusionPipeline
from diffusers.training_utils import compute_snr
from torch.testing import assert_close

import hfgen
from hfgen.cli import main
from hfgen.config.schema import validate
from hfgen.diffusion.stock.schedule import DiscretePrecond
from hfgen.runtime.randomness import SampleRandom
from support import downloads, runs, stock

load = hfgen.AutoPipeline.from_pretrained


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [0.0100013, 3.42414, 157.407]),
        (stock.SD_BETAS, [0.0291675, 1.61289, 14.6146]),
        ({"beta_schedule": "squaredcos_cap_v2"}, [0.0064271, 1.01239, 20_291]),
        (stock.SD_BETAS | {"rescale_betas_zero_snr": True}, [0.0291675, 1.76808, 4096]),
    ],
)
def test_the_noise_levels_are_the_schedulers_and_give_back_their_timesteps(config, expected):
    precond = DiscretePrecond(scheduler_config=config)
    sigmas = precond.sigmas()
    assert sigmas[[0, 499, 999]].tolist() == pytest.approx(expected, rel=1e-4)
    assert torch.equal(precond.timestep(sigmas), torch.arange(1000.0))
    between = torch.tensor([1e-5, (sigmas[7] * sigmas[8]).sqrt(), 1e9])
    assert precond.timestep(between).tolist() == pytest.approx([0, 7.5, 999], abs=1e-4)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("clip", [False, True])
def test_eulers_sampler_is_ddim(prediction, clip):
    theirs = stock.ddpm(kind="DDIM", prediction_type=prediction, clip_sample=clip)
    expected = stock.images(theirs, batch_size=2, use_clipped_model_output=True)
    assert_close(stock.images(load("base")), expected, atol=1e-4, rtol=0)


@pytest.mark.downloads
def test_eulers_sampler_is_ddim_on_the_published_cifar10_model():
    ours = load(downloads.download("google/ddpm-cifar10-32", "hfgen.pipelines.layout.locate"))
    theirs = DDIMPipeline(ours.unet, DDIMScheduler.from_config(ours.scheduler.config, clip_sample=False))
    expected = stock.images(theirs, batch_size=1)
    assert_close(stock.images(ours.use_sampler(clip_sample=False), batch_size=1), expected, atol=1e-4, rtol=0)
    assert ours.card.license == "apache-2.0"


@pytest.mark.parametrize("guidance", [1, 3])
def test_a_dit_equals_its_pipeline(guidance):
    expected = stock.images(stock.dit(), class_labels=[5, 7], guidance_scale=guidance)
    found = stock.images(load("base"), class_labels=["handbag", 7], guidance_scale=guidance)
    assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("gamma", [None, 5])
def test_the_loss_is_that_of_diffusers_trainers(prediction, gamma):
    changes = {"method.precond": "discrete", "method.scheduler_config.prediction_type": prediction}
    changes |= {"model.arch": "UNet2DModel", "model.config": json.dumps(stock.UNET), "method.snr_gamma": gamma}
    method = hfgen.EDM(validate(hfgen.EDM.schema, changes), hfgen.DataInfo(6, (3, 8, 8), ()))
    clean, scheduler = torch.rand(6, 3, 8, 8) * 2 - 1, DDPMScheduler()
    found = method.loss(hfgen.Batch(clean, None, SampleRandom.at(0, torch.arange(6))))[1]["loss"]

    random = SampleRandom.at(0, torch.arange(6))
    t, noise = (1000 * random.uniform()).long(), random.normal(3, 8, 8)
    target = {"epsilon": noise, "v_prediction": scheduler.get_velocity(clean, noise, t), "sample": clean}[prediction]
    errors = (method.unet(scheduler.add_noise(clean, noise, t), t).sample - target).square().mean((1, 2, 3))
    if gamma:
        snr = compute_snr(scheduler, t)
        errors = errors * snr.clamp(max=gamma) / {"epsilon": snr, "v_prediction": snr + 1, "sample": 1}[prediction]
    assert found.item() == pytest.approx(errors.mean().item(), rel=1e-4)


def test_an_edit_is_ddim_from_the_noised_image_and_a_mask_keeps_the_rest():
    theirs, image = stock.ddpm(kind="DDIM", clip_sample=False, prediction_type="v_prediction"), torch.rand(1, 3, 8, 8)
    noise, ours = torch.randn(1, 3, 8, 8), load("base")
    theirs.scheduler.set_timesteps(4)
    x = theirs.scheduler.add_noise(2 * image - 1, noise, theirs.scheduler.timesteps[2])
    for t in theirs.scheduler.timesteps[2:]:
        x = theirs.scheduler.step(theirs.unet(x, t).sample, t, x).prev_sample
    found = ours(image=image, strength=0.5, latents=noise, num_inference_steps=4, output_type="raw").images
    assert_close(found, x, atol=1e-4, rtol=0)
    mask = (torch.arange(8) >= 4).float().expand(1, 1, 8, 8)
    painted = ours(image=image, mask_image=mask, num_inference_steps=4, output_type="pt").images
    assert_close(painted[..., :4], image[..., :4])
    assert not torch.allclose(painted, image, atol=0.1)


def test_a_ddpm_from_the_hub_is_fine_tuned_resumed_and_saved_as_it_came(hub):
    stock.ddpm(variance_type="fixed_large")
    flat = {Path(name).name: content for name, content in stock.files(Path("base")).items()}
    card = b"---\r\nlicense: other\r\nlicense_name: 'own-terms'\r\n---\r\n"
    hub.add("models", "them/ddpm", flat | {"README.md": card, "modeling.py": b"1 / 0", "diffusion_model.pt": b"junk"})
    plain = {"data__conditional": False}
    stock.tune("them/ddpm", train__steps=3, hub__repo_id="me/tuned", **plain)
    for steps in (1, 3):
        stock.tune("them/ddpm", run__dir="resumed", train__steps=steps, **plain)
    runs.assert_identical("run", "resumed")
    assert not any(path.suffix in (".py", ".pt") for path in load("them/ddpm").loaded_from.iterdir())

    theirs, ours = DiffusionPipeline.from_pretrained("me/tuned"), load("me/tuned")
    assert type(theirs) is diffusers.DDPMPipeline and theirs.scheduler.config.variance_type == "fixed_large"
    assert torch.equal(theirs.unet.conv_out.weight, runs.state()["average/unet.conv_out.weight"])
    expected = stock.images(DDIMPipeline(theirs.unet, theirs.scheduler), batch_size=2, use_clipped_model_output=True)
    assert_close(stock.images(ours), expected, atol=1e-4, rtol=0)
    wanted = {"base_model": "them/ddpm", "license_name": "own-terms", "pipeline_tag": "unconditional-image-generation"}
    assert wanted.items() <= ours.card.metadata.items()
    exec(re.search("```python\n(.*?)```", ours.card.text, re.DOTALL)[1].replace("=50", "=2"), {})
    assert Path("sample.png").exists()


def test_a_ddpm_gains_classes_and_diffusers_samples_it_without_them():
    stock.ddpm(kind="DDIM", clip_sample=False)
    stock.tune(run__dir="still", train__steps=1, optim__lr=1e-12)
    before = stock.images(load("base"))
    assert_close(stock.images(load("still"), class_labels=["Bag", 0]), before, atol=1e-4, rtol=0)
    stock.tune(optim__lr=0.01, train__batch_size=32)
    ours, theirs = load("run"), DiffusionPipeline.from_pretrained("run/pipeline")
    without = stock.images(ours, class_labels=torch.zeros(2, 10))
    assert type(theirs) is DDIMPipeline
    assert_close(stock.images(theirs), without, atol=1e-4, rtol=0)
    assert (stock.images(ours, class_labels=["Bag", 0]) - without).abs().max() > 1e-3
    assert torch.equal(ours.unet.class_embedding.weight, runs.state()["average/unet.class_embedding.weight"])
    with pytest.raises(hfgen.UserError, match="no blend of classes"):
        ours(class_labels=torch.full((1, 10), 0.1))
    main(["sample", "run/checkpoints/step-00000002", "--out", "samples.npz", "--num", "2", "--steps", "2"])
    assert np.load("samples.npz")["labels"].tolist() == [0, 1]


def test_a_dit_keeps_the_classes_that_it_knew_and_guides_in_its_own_pipeline():
    table = stock.dit().transformer.transformer_blocks[1].norm1.emb.class_embedder.embedding_table.weight
    stock.tune(optim__lr=1e-12)
    ours, theirs = load("run"), DiffusionPipeline.from_pretrained("run/pipeline")
    bag = ours.class_id("Bag")
    expected = table[[5 if index == bag else 1000 for index in range(11)]]
    assert_close(ours.unet.transformer_blocks[1].norm1.emb.class_embedder.embedding_table.weight, expected)
    assert type(theirs) is diffusers.DiTPipeline and theirs.get_label_ids(["Bag"]) == [bag]
    arguments = {"class_labels": [int(bag), 0], "guidance_scale": 3}
    assert_close(stock.images(ours, **arguments), stock.images(theirs, **arguments), atol=1e-4, rtol=0)
    assert json.loads(Path("run/run.json").read_text())["settings"]["data.latent_std"] == [0.5 / 0.18215] * 4


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_stable_diffusion_equals_its_pipeline(prediction):
    theirs = stock.stable_diffusion(prediction_type=prediction)
    arguments = {"prompt": ["a red box", "blue"], "negative_prompt": ["dark", ""], "height": 8, "width": 16}
    expected = stock.images(theirs, **arguments)
    for ours in (load("base"), hfgen.AutoPipeline.from_pipe(theirs)):
        assert_close(stock.images(ours, **arguments), expected, atol=1e-4, rtol=0)
    options = {"latents": torch.randn(1, 4, 4, 4), "num_inference_steps": 2, "output_type": "latent"}
    assert_close(ours("dot", **options).images, theirs("dot", **options).images, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("threshold", [-2, 2], ids=["flags all", "flags none"])
def test_stable_diffusions_safety_checker_blackens_what_it_flags(threshold):
    theirs = stock.stable_diffusion(checked=True)
    theirs.safety_checker.concept_embeds_weights.data.fill_(threshold)  # a cosine is compared with it
    theirs.save_pretrained("base")
    expected = stock.images(theirs, prompt="a red box")
    assert (expected.max() == 0) == (threshold < 0)
    for ours in (load("base"), hfgen.AutoPipeline.from_pipe(theirs)):
        assert_close(stock.images(ours, prompt="a red box"), expected, atol=1e-4, rtol=0)
        ours.safety_checker = None
        assert stock.images(ours, prompt="a red box").max() > 0


def test_stable_diffusion_is_fine_tuned_on_captions_and_keeps_its_other_parts(hub):
    before = stock.stable_diffusion(checked=True)
    hub.add("models", "them/sd", stock.files(Path("base")))
    for steps in (1, 2):
        stock.tune("them/sd", data__source=stock.captioned(), train__steps=steps, optim__lr=0.01)
    theirs, ours = DiffusionPipeline.from_pretrained("run/pipeline"), load("run")
    assert type(theirs) is diffusers.StableDiffusionPipeline and ours.card.metadata["pipeline_tag"] == "text-to-image"
    for part in ("text_encoder", "vae", "safety_checker"):
        assert_close(getattr(theirs, part).state_dict(), getattr(before, part).state_dict(), atol=0, rtol=0)
    assert torch.equal(theirs.unet.conv_out.weight, runs.state()["average/unet.conv_out.weight"])
    assert not torch.equal(theirs.unet.conv_out.weight, before.unet.conv_out.weight)
    theirs.safety_checker = ours.safety_checker = None
    assert_close(stock.images(ours, prompt="a red box"), stock.images(theirs, prompt="a red box"), atol=1e-4, rtol=0)
    assert not any(os.environ["HF_HOME"].encode() in content for content in stock.files(Path("run/pipeline")).values())
    main(["export", "run", "exported"])
    with pytest.raises(hfgen.UserError, match="captions"):
        stock.tune("them/sd", run__dir="other")


def test_a_dit_drops_no_label_by_itself_in_training():
    changes = {"model.arch": "DiTTransformer2DModel", "model.config": json.dumps(stock.DIT)}
    data = hfgen.DataInfo(6, (3, 4, 4), ("a", "b"))
    method = hfgen.Flow(validate(hfgen.Flow.schema, changes), data)
    x, labels = torch.randn(64, 3, 4, 4), torch.eye(2).repeat(32, 1)
    assert torch.equal(method.train().denoiser(x, 0.5, labels=labels), method.eval().denoiser(x, 0.5, labels=labels))


def test_pickled_weights_and_old_class_names_load(hub):
    theirs = stock.dit()
    shutil.rmtree("base")
    theirs.save_pretrained("base", safe_serialization=False)
    files = stock.files(Path("base"))
    for name in ("model_index.json", "transformer/config.json"):
        files[name] = files[name].replace(b"DiTTransformer2DModel", b"Transformer2DModel")
    hub.add("models", "them/dit", files)
    arguments = {"class_labels": [1], "guidance_scale": 1}
    assert_close(stock.images(load("them/dit"), **arguments), stock.images(theirs, **arguments), atol=1e-4, rtol=0)
    stock.tune("them/dit", train__steps=1)

    torch.save({"weight": Path("ran")}, "base/transformer/diffusion_pytorch_model.bin")
    with pytest.raises(hfgen.UserError, match="Cannot load the DiTTransformer2DModel"):
        load("base")


@pytest.mark.parametrize("name", ["StableDiffusionXLPipeline", "FluxPipeline"])
def test_other_pipelines_are_refused_by_name_before_their_weights_are_fetched(name, hub):
    index = json.dumps({"_class_name": name, "unet": ["diffusers", "UNet2DConditionModel"]}).encode()
    hub.add("models", f"them/{name}", {"model_index.json": index, "unet/diffusion_pytorch_model.safetensors": b""})
    hub.fault = lambda method, path: pytest.fail(path) if path.endswith(".safetensors") else None
    with pytest.raises(hfgen.UserError, match=f"them/{name} is a {name}, which hfgen cannot use"):
        stock.tune(f"them/{name}")


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("tbsm", {}, "predicts the noise"),
        ("flow", {}, "no flow"),
        ("edm", {"method__augment": 0.1}, "Leave method.augment out"),
        ("edm", {"model__channels": 8}, "model.channels would have no effect"),
        ("edm", {"data__resolution": 7}, "multiples of 2"),
        ("edm", {"model__config__layer_per_block": 2}, "Did you mean layers_per_block"),
        ("edm", {"model__config__time_embedding_type": "fourier"}, "fourier"),
        ("edm", {"method__scheduler": "FlowMatchEulerDiscreteScheduler"}, "Cannot build"),
        ("edm", {"method__pipeline": "DiTPipeline"}, "cannot hold"),
    ],
)
def test_what_cannot_work_is_refused(method, changes, message):
    stock.ddpm()
    with pytest.raises(hfgen.UserError, match=message):
        stock.tune(method=method, **changes)


@pytest.mark.parametrize(("method", "arch"), [("edm", "UNet2DModel"), ("flow", "dittransformer2dmodel")])
def test_a_class_of_diffusers_trains_from_scratch(method, arch):
    config = stock.UNET if arch == "UNet2DModel" else stock.DIT
    typed = [
        f"model.config.{key}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for key, value in config.items()
    ]
    main(["train", method, *runs.typed(stock.RUN), "data.resolution=8", f"model.arch={arch}", *typed])
    hfgen.train(method, "run/config.yaml", {"run.dir": "run", "train.steps": 3})
    pipe = load("run")
    assert type(pipe.unet).__name__.lower() == arch.lower() and pipe.num_classes == 10
    assert all(pipe.unet.config[key] in (value, list(np.atleast_1d(value))) for key, value in config.items())
    saved = runs.state()
    assert all(torch.equal(value, saved[f"average/unet.{key}"]) for key, value in pipe.unet.state_dict().items())
    assert not torch.equal(stock.images(pipe, class_labels=[1]), stock.images(pipe, class_labels=[2]))
