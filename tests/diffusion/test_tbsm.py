import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline

import hfgen
from hfgen import AutoPipeline, HfgenError
from hfgen.cli import main
from hfgen.diffusion.tbsm import TBSM
from support import reference, runs, stand_ins
from support.data import dataset, read_all, write_folder
from support.paths import QUIET, batch, build, dotted, energy_distance, shake, train

IMAGES = 2 * torch.rand(6, 1, 8, 8, generator=torch.Generator().manual_seed(0)) - 1


def ready(**changes):
    method = build(TBSM, **changes)
    shake(method.unet)
    method.calibrate(iter([batch(IMAGES)]))
    return method


def calls(method, images=IMAGES):
    seen = []
    method.unet.register_forward_pre_hook(
        lambda net, inputs, given: seen.append((*inputs, given["class_labels"], net.training, torch.is_grad_enabled())),
        with_kwargs=True,
    )
    method.loss(batch(images))
    return seen


def convert(model, **changes):
    small = {"tracker.width": 8, "tracker.depth": 1, "method.tracking": 0.5, "data.source": "builtin:fashion"}
    return hfgen.train("tbsm", overrides=QUIET | small | {"run.init_from": model} | dotted(changes))


def test_at_the_start_each_loss_counts_as_its_weight_and_the_tracker_is_silent():
    objective, logged = ready(method__tracking=0.7).loss(batch(IMAGES))
    assert objective.item() == pytest.approx(2 * (1 + 2))
    for name in ("0-pixels", "1-random-convnet"):
        assert logged[f"space/{name}"].item() == pytest.approx(0.3**2 * logged[f"tracker/{name}"].item())
    assert logged["loss"].item() == pytest.approx((logged["space/0-pixels"] + 2 * logged[f"space/{name}"]).item() / 3)


def test_the_generated_source_has_its_own_noise_the_same_class_and_no_dropout_or_gradient():
    method = ready(model__dropout=0.5, method__noise_scale=2, method__t_sampling=[0.25, 1])
    (x, t, labels, *modes), (noise, one, same_labels, *source_modes) = calls(method, torch.ones(2000, 1, 8, 8))
    assert (modes, source_modes, method.unet.training) == ([True, True], [False, False], True)
    assert set(t.tolist()) == {0.25, 1} and t.mean().item() == pytest.approx(0.625, abs=0.03)
    assert one.eq(1).all() and torch.equal(labels, same_labels) and labels.sum(1).eq(1).all()
    assert [x[t < 1].mean().item(), x[t < 1].std().item(), noise.std().item()] == pytest.approx(
        [0.75, 0.5, 2], abs=0.02
    )
    assert (x * noise)[t == 1].mean().abs() < 0.05


def test_without_repulsion_there_is_no_second_call_and_without_a_list_times_are_uniform():
    ((_, t, *_),) = calls(ready(method__repulsion=0, method__t_sampling=[]), torch.ones(2000, 1, 8, 8))
    torch.testing.assert_close(t.sort().values, torch.linspace(0, 1, 2000), atol=0.04, rtol=0)


@pytest.mark.parametrize("space", ["pixels", "random-convnet"])
def test_an_untrained_generator_gets_a_gradient(space):
    method = build(TBSM, method__spaces=space, method__space_weights=None, method__tracking=0)
    method.calibrate(iter([batch(IMAGES)]))
    method.loss(batch(IMAGES))[0].backward()
    assert method.unet.head.weight.grad.abs().mean() > 1e-4


def test_the_statistics_follow_the_real_images_of_all_processes():
    method = ready()
    before = torch.stack([(IMAGES / 2 + 0.5).mean(), (IMAGES / 2 + 0.5).square().mean()])
    torch.testing.assert_close(method.norms[0].moments[:, 0], before)
    method.mean_across_processes = lambda own: own / 2  # as if another had only black images
    method.loss(batch(torch.ones_like(IMAGES)))
    method.after_step(None)
    torch.testing.assert_close(method.norms[0].moments[:, 0], (before + 0.5) / 2)


def test_a_run_trains_its_flow_first_and_conversion_brings_one_call_to_the_data():
    model = {"model__width": 32, "optim__eps": 1e-8, "train__batch_size": 32, "ema__decay": 0.8, "log__every": 50}
    method = {"method__tracking": 0, "method__repulsion": 1, "method__t_sampling": 1, "method__spaces": "pixels"}
    flow = {"flow__duration": 1.5, "flow__lr": 0.01, "flow__times": "logit_normal", "flow__p_mean": 3}
    method |= {"method__time_scale": 30, "method__space_weights": None}
    train("tbsm", train__steps=100, optim__lr=3e-3, **model, **method, **flow)
    assert runs.checkpoint_steps("run/stages/flow") == [150]
    images, labels = read_all(dataset("builtin:fashion", resolution=8, subset=1000))[:2]
    coats = torch.tensor(images[np.equal(labels, 4)]).flatten(1) / 127.5 - 1
    noise = torch.randn(200, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    pipes = [AutoPipeline.from_pretrained(run) for run in ("run/stages/flow", "run")]
    before, after = (pipe.denoise(noise, 1, [4] * 200).flatten(1).detach() for pipe in pipes)
    assert energy_distance(after, coats) < energy_distance(before, coats) / 3
    assert after.std(0).mean() / coats.std(0).mean() > 0.8 > before.std(0).mean() / coats.std(0).mean()
    main(["sample", "run", "--out", "samples.npz", "--num", "3"])
    assert np.load("samples.npz")["images"].shape == (3, 8, 8, 1)


@pytest.mark.parametrize("name", ["ddpmpp_edm", "edm2"])
def test_it_starts_as_the_denoiser_that_it_is_given(name):
    (runs.train_edm2 if name == "edm2" else runs.train)(run__dir="base", method__sigma_data=0.7, optim__lr=0.02)
    convert("base", optim__lr=1e-12, method__sigma_max=20)
    base, ours = AutoPipeline.from_pretrained("base"), AutoPipeline.from_pretrained("run")
    stock = DiffusionPipeline.from_pretrained("run/pipeline", trust_remote_code=True)
    for pipe in (ours, stock):
        images = pipe(class_labels=3, latents=IMAGES, output_type="raw").images
        torch.testing.assert_close(images, base.denoise(20 * IMAGES, 20, [3] * 6), atol=2e-4, rtol=0)


def test_latent_models_learn_through_their_decoder_and_frozen_networks_stay_out_of_checkpoints():
    stand_ins.vae("vae", levels=2)
    stand_ins.feature_network("net")
    source = str(write_folder("data", 16))
    train("flow", run__dir="base", data__source=source, data__vae="vae")
    shutil.rmtree("vae")
    changes = {"data__source": source, "method__spaces": "net", "model__gradient_checkpointing": True}
    for folder, steps in (("whole", 2), ("run", 1), ("run", 2)):
        convert("base", run__dir=folder, train__steps=steps, optim__schedule="constant", optim__warmup=0, **changes)
    runs.assert_identical("whole", "run")
    base, ours = AutoPipeline.from_pretrained("base"), AutoPipeline.from_pretrained("run")
    assert not torch.equal(ours.unet.head.weight, base.unet.head.weight)
    torch.testing.assert_close(ours.vae.state_dict(), base.vae.state_dict())
    assert ours(2, output_type="np").images.shape == (2, 8, 8, 3)
    kept = {key.partition(".")[0] for key in runs.state() if not key.startswith("guards")}
    parts = ("model/unet", "model/trackers", "model/norms", "optimizer-unet/unet", "optimizer-trackers/trackers")
    assert kept == {*parts, "average/unet"}

    with pytest.raises(HfgenError, match="needs the autoencoder"):
        convert("base", run__dir="other", data__vae=None, **changes)
    shutil.rmtree("base/pipeline/vae")
    base.register_modules(vae=None)
    base.save_pretrained("bare")
    with pytest.raises(HfgenError, match=r"without an autoencoder. Set data.vae"):
        convert("bare", run__dir="other", **changes)


@pytest.mark.parametrize("name", ["adm_vp", "ncsnpp_ve"])
def test_a_start_that_predicts_noise_is_refused(name):
    reference.pipeline(name).save_pretrained("base")
    with pytest.raises(HfgenError, match="predicts the noise"):
        convert("base")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method__feature_norm": "mu,rms"}, "rms turns a pixel of one channel into its sign"),
        ({"method__prediction_type": "epsilon"}, "predicts the noise"),
        ({"method__t_sampling": 0.5}, "needs a 1"),
        ({"method__space_weights": 1}, "1 values for 2 spaces"),
        ({"method__spaces": "pixels,resnet18"}, "Did you mean resnet-18"),
        ({"method__spaces": "pixels,nobody/nothing", "flow__duration": 1}, "Cannot find the feature network"),
        ({"tracker__heads": 3}, "does not divide among 3 heads"),
        ({"method__prediction_type": "edm", "flow__duration": 1}, "a flow cannot train"),
        ({"eval__metrics": "loss"}, "loss"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_anything_is_written(hub, changes, message):
    with pytest.raises(HfgenError, match=message):
        train("tbsm", **changes)
    assert not Path("run").exists()
