import pytest
import torch
from diffusers import DiffusionPipeline

import hfgen
from hfgen import AutoPipeline, HfgenError
from hfgen.config.schema import validate
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.flow import Flow
from hfgen.diffusion.tbsm import TBSM
from support import runs
from support.paths import Ideal, batch, build, train

UNET = {"model__channels": 8, "model__channel_mult": [1, 2], "model__num_blocks": 1}


def gaussian(count, std):
    return batch(std * torch.randn(count, 1, 2, 2, generator=torch.Generator().manual_seed(0)), classes=0)


@pytest.mark.parametrize("prediction_type", ["velocity", "sample"])
@pytest.mark.parametrize(("data_time", "noise_scale"), [(0, 1), (1, 2)])
def test_the_ideal_network_reaches_the_least_loss(prediction_type, data_time, noise_scale):
    """For data N(0, s²), the variance of the velocity given x_t integrates over t to π/2·s·noise_scale."""
    convention = {"prediction_type": prediction_type, "data_time": data_time, "noise_scale": noise_scale}
    method = build(Flow, (1, 2, 2), 0, method__t_min=1e-9, **{f"method__{k}": v for k, v in convention.items()})
    method.unet = Ideal(0.6, **convention)
    assert method.loss(gaussian(200_000, 0.6)).item() == pytest.approx(torch.pi / 2 * 0.6 * noise_scale, rel=0.01)


def test_a_clean_samples_error_is_divided_by_no_less_than_t_min():
    """A network that returns 0 has the loss s²·E[1 / max(t, m)²] = s²·(2/m − 1)."""
    method = build(Flow, (1, 2, 2), 0, method__prediction_type="sample", method__t_min=0.25)
    assert method.loss(gaussian(20_000, 0.5)).item() == pytest.approx(0.25 * 7, rel=0.03)


def test_times_are_logit_normal_and_labels_are_sometimes_dropped():
    changes = {"method__times": "logit_normal", "method__p_mean": 0.8, "method__p_std": 0.5}
    method, seen = build(Flow, (1, 2, 2), 1, method__label_dropout=0.25, method__data_time=1, **changes), []
    method.unet.register_forward_pre_hook(
        lambda _, inputs, keywords: seen.extend([*inputs, keywords["class_labels"]]), with_kwargs=True
    )
    method.loss(batch(torch.zeros(5000, 1, 2, 2), classes=1))
    assert [seen[1].logit().mean().item(), seen[1].logit().std().item()] == pytest.approx([-0.8, 0.5], abs=0.02)
    assert seen[2].mean().item() == pytest.approx(0.75, abs=0.02)


def test_the_exported_model_keeps_its_parameterisation_and_sampler_and_fine_tuning_inherits_them():
    stated = {"method__prediction_type": "sample", "method__data_time": 1, "method__time_scale": 50}
    train("flow", run__dir="base", sampler__guidance_scale=2, sampler__solver="euler", **stated)
    ours = AutoPipeline.from_pretrained("base")
    stock = DiffusionPipeline.from_pretrained("base/pipeline", trust_remote_code=True)
    assert (
        ours.parameterisation.prediction_type,
        ours.parameterisation.data_time,
        ours.parameterisation.time_scale,
    ) == ("sample", 1, 50)
    assert (ours.config.guidance_scale, ours.scheduler.config.solver) == (2, "euler")
    images = [pipe(2, generator=torch.manual_seed(0), output_type="raw").images for pipe in (ours, stock)]
    torch.testing.assert_close(*images)
    overrides = {"run.init_from": "base", "train.steps": 1, "optim.lr": 1e-9, "log.preview_every": 0}
    tuned = AutoPipeline.from_pretrained(hfgen.train("flow", overrides=overrides))
    assert tuned.parameterisation == ours.parameterisation
    torch.testing.assert_close(tuned.unet.state_dict(), ours.unet.state_dict())


@pytest.mark.parametrize("arch", ["ddpmpp", "adm", "edm2", "dit"])
def test_any_backbone_learns_a_flow(arch):
    rate = {"edm2": 0.1, "dit": 0.03}.get(arch, 0.01)
    sizes = {"model__patch_size": 2} if arch == "dit" else UNET
    train("flow", model__arch=arch, optim__lr=rate, optim__eps=1e-8, train__steps=20, **sizes)
    losses = [row["loss"] for row in runs.metrics()]
    assert sum(losses[-5:]) < 0.75 * 5 * losses[0]


def test_the_transformer_serves_edm_with_its_augmentation():
    sizes = {"model__width": 16, "model__heads": 2, "model__depth": 1, "model__gradient_checkpointing": True}
    train("edm", run__dir="base", train__steps=4, model__arch="ucgm", method__augment=0.5, **sizes)
    pipe, x = AutoPipeline.from_pretrained("base"), torch.ones(1, 1, 8, 8)
    assert isinstance(pipe.unet, hfgen.DiffusionTransformer)
    assert not torch.equal(pipe.denoise(x, 1.0, 0), pipe.denoise(x, 1.0, 0, augment_labels=torch.ones(1, 9)))
    hfgen.train("edm", overrides={"run.dir": "run", "run.init_from": "base", "train.steps": 1, "log.preview_every": 0})
    assert AutoPipeline.from_pretrained("run").unet.plan == pipe.unet.plan


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method__prediction_type": "noise"}, "predicts the noise"),
        ({"model__heads": 3}, "not a multiple of 4 times its 3 heads"),
        ({"model__class_tokens_after": 2}, "cannot enter after 2 of 2 blocks"),
        ({"sampler__guidance_interval": [0.9, 0.1]}, "lower time comes first"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(HfgenError, match=message):
        train("flow", **changes)


@pytest.mark.parametrize("kind", [Flow, TBSM])
def test_suggestions_are_valid(kind):
    for shape in ((1, 28, 28), (3, 96, 160), (3, 27, 33), (5, 4, 4), (3, 1024, 1024)):
        for gpu_memory in (None, 16 * 2**30):
            sizes = validate(kind.schema, kind.suggest(DataInfo(1000, shape, ("a", "b")), gpu_memory)).train
            assert 1 <= sizes.micro_batch <= sizes.batch_size
