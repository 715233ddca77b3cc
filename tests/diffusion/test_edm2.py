from functools import partial
from pathlib import Path

import pytest
import torch

from hfgen import AutoPipeline, Batch, EDM2Pipeline, EDM2UNet
from hfgen.config.schema import validate
from hfgen.config.text import find_config, read_config
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.edm2 import EDM2
from hfgen.diffusion.networks.mp_unet import MPLayer
from hfgen.diffusion.settings import EDM2Settings
from hfgen.method import Progress
from hfgen.training.schedule import learning_rate
from support import forks, reference, runs
from support.runs import metrics, state, train_edm2

COUNTS = {key[5:]: count for key, count in reference.FACTS["parameter_counts"].items() if key.startswith("edm2-")}
SMALL = {"model__channel_mult": [1], "model__num_blocks": 0, "model__head_channels": 4, "optim__eps": 1e-2}


def preset(name, **overrides):
    return validate(EDM2Settings, read_config(find_config(name, "edm2")), overrides)


@pytest.mark.parametrize("name", COUNTS)
def test_presets_have_the_published_parameter_counts(name):
    classes = () if name.endswith("-uncond") else ("",) * 1000
    with torch.device("meta"):
        method = EDM2(preset(name.removesuffix("-uncond")), DataInfo(1, (4 if "512" in name else 3, 64, 64), classes))
    assert sum(p.numel() for p in method.parameters()) == COUNTS[name]


def test_the_learning_rate_matches_the_reference():
    facts, optim = reference.FACTS["edm2_learning_rate"], preset("img512-s").optim
    rates = [learning_rate(optim, Progress(seen // 2048, seen, 0)) for seen in facts["images_seen"]]
    assert rates == pytest.approx(facts["value"])


def test_uncertainty_and_loss_match_the_reference():
    pipe, v = reference.pipeline("edm2"), reference.vectors("edm2")
    assert reference.error(pipe.logvar(v["sigma"]), v["logvar"]) < 1e-4

    class Replay:
        """Gives the method the reference's noise levels and noise."""

        def normal(self, *shape):
            noise = (v["loss_noisy"] - v["loss_clean"]) / v["loss_sigma"][:, None, None, None]
            return noise if shape else v["loss_sigma"].log() + 0.4

    method = EDM2(
        preset("img64-xs", **{"model.channels": 8, "method.p_mean": -0.4, "method.p_std": 1}),
        DataInfo(1, (4, 8, 8), ()),
    )
    method.unet = pipe.unet
    objective, _ = method.loss(Batch(v["loss_clean"], v["heun_class_labels"], Replay()))
    assert objective.item() == pytest.approx(v["loss"].sum().item() / 2, rel=1e-4)


def test_a_fresh_network_keeps_magnitudes_and_its_forward_pass_changes_nothing():
    torch.manual_seed(0)
    unet = EDM2UNet(32, 3, 10, channels=32, channel_mult=[1, 2], num_blocks=1, attn_resolutions=[]).train()
    before, magnitudes = {key: value.clone() for key, value in unet.state_dict().items()}, []
    for block in (*unet.encoder[0], *unet.encoder[1], *unet.decoder[0], *unet.decoder[1]):
        block.register_forward_hook(lambda _, __, output: magnitudes.append(output.square().mean().sqrt().item()))
    assert not unet(torch.randn(4, 3, 32, 32), 0.0, torch.arange(4)).sample.any()
    assert magnitudes == pytest.approx([1] * 6, abs=0.3)
    torch.testing.assert_close(unet.state_dict(), before, rtol=0, atol=0)


def test_training_learns_and_keeps_the_weights_on_their_sphere():
    train_edm2(optim__lr=0.05, train__steps=60, log__every=20)
    assert metrics()[-1]["error"] < 0.8 * metrics()[0]["error"]
    pipe = AutoPipeline.from_pretrained("run")
    assert type(pipe) is EDM2Pipeline
    for name, layer in pipe.unet.named_modules():
        if isinstance(layer, MPLayer) and name != "logvar_linear":
            sizes = state()[f"model/unet.{name}.weight"].flatten(1).square().mean(1).sqrt()
            assert (sizes - 1).abs().max() < 0.06, name  # one step's worth


@pytest.mark.parametrize(
    "change", [{"train__micro_batch": 2}, {"train__compile": True}], ids=["accumulated", "compiled"]
)
def test_forced_normalisation_is_safe(change, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    train_edm2(run__dir="plain", **SMALL)
    train_edm2(**SMALL, **change)
    assert "unavailable" not in Path("run/log.txt").read_text()
    runs.assert_same_up_to_rounding("run", "plain")


def test_half_precision_follows_full_precision():
    train_edm2(run__dir="full", **SMALL)
    train_edm2(train__precision="bf16", **SMALL)
    assert metrics()[-1]["grad_norm"] == pytest.approx(metrics("full")[-1]["grad_norm"], rel=0.03)


def test_the_script_resumes_on_two_processes():
    train_edm2(run__dir="unbroken", **SMALL)
    train_edm2(train__steps=2, **SMALL)
    arguments = [argument for argument in runs.arguments(**SMALL) if not argument.startswith(runs.OF_EDM)]
    forks.run(2, runs.script("edm2"), *arguments)
    runs.assert_same_up_to_rounding("run", "unbroken")
