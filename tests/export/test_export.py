"""Exports give the original's samples in a process without hfgen. No weight is zero, which could hide a fault."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, DiffusionPipeline, DiTTransformer2DModel

import hfgen
from hfgen.cli import main
from hfgen.config.conditions import Conditions
from hfgen.config.schema import validate
from hfgen.diffusion.export.unet import as_unet_2d
from hfgen.diffusion.networks.layers import DoublingConv
from hfgen.diffusion.preconditioning import EDMPrecond, SamplePrecond
from hfgen.export.command import export
from hfgen.models.autoencoder import LatentSpace
from support import runs, stand_ins, stock, without_hfgen

load = hfgen.AutoPipeline.from_pretrained
ADM = {"arch": "adm", "sample_size": 8, "channels": 8, "channel_mult": [1, 2], "num_blocks": 1, "norm_groups": 2}
GAN = {"sample_size": 8, "z_dim": 4, "w_dim": 4, "mapping_layers": 1, "channel_base": 32}
NERF = GAN | {
    "sample_size": 4,
    "render_size": 4,
    "frequencies": 2,
    "field_width": 8,
    "field_layers": 1,
    "field_features": 4,
}
NERF |= {"coarse_samples": 4, "fine_samples": 3, "background_dim": 2, "background_width": 4, "background_layers": 1}
JIT = {"arch": "jit", "sample_size": 4, "width": 16, "depth": 1, "heads": 2, "bottleneck": 4, "class_tokens": 1}


def at_random(network):
    for parameter in network.parameters():
        parameter.data.add_(0.05 * torch.randn_like(parameter))
    return network.eval()


def edm(classes=("a", "b", "c"), **changes):
    torch.manual_seed(0)
    unet = at_random(hfgen.EDMUNet(**ADM | {"num_classes": len(classes)} | changes))
    return hfgen.EDMPipeline.assemble(unet, EDMPrecond(), classes, num_inference_steps=3)


def flow(unet, **convention):
    return hfgen.FlowPipeline(unet, hfgen.FlowScheduler(shift=2), convention=convention, num_inference_steps=2)


def in_latents(pipe, levels=2):
    vae = AutoencoderKL.from_pretrained(stand_ins.vae("vae", levels))
    pipe.use_latents(LatentSpace([0.1, 0, -0.2, 0.3], [1, 2, 0.5, 1]), vae)
    return pipe


def publish(name, pipe, form, call):
    pipe.save_pretrained(name)
    main(["export", name, f"{name}-export", "--format", form])
    main(["push", f"{name}-export", f"me/{name}"])
    Path(f"{name}.txt").write_text(call)


def assert_reproduced(expected, blocked):
    runs.run([sys.executable, without_hfgen.__file__, blocked, *(f"me/{name}" for name in expected)])
    for name, images in expected.items():
        np.testing.assert_allclose(np.load(f"{name}.npy"), images, atol=2e-4, err_msg=name)
        assert Path(f"{name}.png").exists()


def test_diffusers_alone_reproduces_the_samples_from_the_hub(hub):
    seeded = "generator=__import__('torch').Generator().manual_seed(0), output_type='np', num_inference_steps=4"
    conditional = edm(augment_dim=9)
    publish("edm", conditional, "diffusers", f"pipe(2, [2, 0], {seeded}).images")
    expected = {"edm": stock.images(conditional.use_sampler(solver="euler"), class_labels=[2, 0])}

    small = edm(num_blocks=0, channel_mult=[1, 1], bare_levels=1).unet
    small = hfgen.EDMPipeline.assemble(small, SamplePrecond(), "abc", {"sigma_min": 0.05, "sigma_max": 40})
    publish("small", small, "diffusers", f"pipe(2, [2, 0], {seeded}).images")
    expected["small"] = stock.images(small, class_labels=[2, 0], solver="euler")

    stock.dit()
    publish("dit", load("base"), "diffusers", f"pipe([5], guidance_scale=2, {seeded}).images")
    expected["dit"] = stock.images(load("base"), class_labels=[5], guidance_scale=2)

    unet = edm((), sample_size=[5, 3], in_channels=4).unet
    padded = in_latents(flow(unet, prediction_type="sample", time_scale=10, noise_scale=2))
    publish("flow", padded, "diffusers", "(sample(torch.ones(1, 4, 5, 3), steps=4) / 2 + 0.5).clamp(0, 1)")
    padded.scheduler = hfgen.FlowScheduler("euler", 2)
    expected["flow"] = padded(latents=torch.ones(1, 4, 5, 3), num_inference_steps=4, output_type="pt").images
    assert_reproduced(expected, "hfgen,peft")


def test_onnx_alone_reproduces_the_samples_from_the_hub(hub):
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    one_step = hfgen.TBSMPipeline(
        at_random(hfgen.DiffusionTransformer(**JIT)), convention={"prediction_type": "sample"}
    )
    gan = hfgen.StyleGAN2Pipeline(at_random(hfgen.StyleGAN2Generator(label_dim=2, **GAN)))
    pipes = {"edm": edm(num_blocks=0), "tbsm": in_latents(one_step, levels=1), "gan": gan}
    options = {"edm": {"guidance_scale": 2}, "tbsm": {}, "gan": {"truncation_psi": 0.5}}
    expected = {}
    for name, pipe in pipes.items():
        noise = torch.randn(5, *pipe.latent_shape)
        np.save(f"{name}-noise.npy", noise)
        ids = [0, 1, 1, 0, 1] if pipe.num_classes else None
        arguments = options[name] | ({"class_ids": ids} if ids else {})
        publish(name, pipe, "onnx", f"(sample(np.load('{name}-noise.npy'), **{arguments}) / 2 + 0.5).clip(0, 1)")
        expected[name] = pipe(class_labels=ids, latents=noise, output_type="pt", **options[name]).images
    assert_reproduced(expected, "hfgen,torch,diffusers")
    assert str(runs.ROOT).encode() not in Path("edm-export/denoiser.onnx").read_bytes()


def conditioned():
    encoder = hfgen.TextEncoder(stand_ins.text_encoder("words"), length=6)
    numbers = {"number_names": ["n"], "number_mean": [3.0], "number_std": [2.0]}
    conditions = Conditions(8, "upscale", image_channels=3, input_channels=4, upscale=2, has_null=True, **numbers)
    unet = hfgen.EDM2UNet(4, 3, 0, 4, [1], 0, **conditions.network_options)
    pipe = hfgen.EDM2Pipeline.assemble(at_random(unet), EDMPrecond(), num_inference_steps=2)
    pipe.use_conditions(conditions, encoder)
    return pipe


def stylenerf():
    return hfgen.StyleNeRFPipeline(at_random(hfgen.StyleNeRFGenerator(**NERF)))


def multistep():
    """The export's three steps cross the edge of its guidance."""
    pipe = flow(edm(num_blocks=0, bare_levels=1).unet)
    pipe.scheduler = hfgen.FlowScheduler("multistep")
    pipe.register_to_config(guidance_interval=[0.5, 1])
    return pipe


@pytest.mark.parametrize("make", [conditioned, stylenerf, multistep])
def test_other_kinds_of_model_pass_the_onnx_exports_own_comparison(make):
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    make().save_pretrained("model")
    assert export("model", Path("out"), "onnx") < 1e-4


def test_other_kinds_of_model_pass_the_diffusers_exports_own_comparison():
    stock.ddpm()
    stock.tune(optim__lr=0.01)
    dit = DiTTransformer2DModel(sample_size=4, num_embeds_ada_norm=2, **stock.DIT).eval()
    flow(edm(()).unet, time_scale=1000).save_pretrained("velocity")
    flow(dit, data_time=1).save_pretrained("reversed")
    in_latents(edm(in_channels=4)).save_pretrained("latent")
    for model in ("run", "velocity", "reversed", "latent"):
        assert export(model, Path(f"{model}-out"), "diffusers") < 1e-4
    kinds = [type(DiffusionPipeline.from_pretrained(f"{model}-out")).__name__ for model in ("run", "velocity")]
    assert kinds == ["ConsistencyModelPipeline", "DDPMPipeline"]


@pytest.mark.parametrize(("memory", "count", "side"), [(None, 100, 28), (2**34, 100, 32), (2**34, 50_000, 16)])
def test_the_automatically_sized_edm_is_a_unet_of_diffusers(memory, count, side):
    data = hfgen.DataInfo(count, (3, side, side), ("a", "b"))
    unet = at_random(hfgen.EDM(validate(hfgen.EDM.schema, hfgen.EDM.suggest(data, memory)), data).unet)
    x, time, ids = torch.randn(1, 3, side, side), torch.tensor([0.3]), torch.tensor([1])
    with torch.no_grad():
        expected = unet(x, time, ids).sample
        torch.testing.assert_close(as_unet_2d(unet)(x, time, ids).sample, expected, rtol=0, atol=1e-4 * expected.std())


@pytest.mark.parametrize(("bare_levels", "num_blocks"), [(1, 1), (2, 2)])
def test_bare_levels_become_blocks_that_do_nothing(bare_levels, num_blocks):
    unet = edm(channel_mult=[1, 2, 3], bare_levels=bare_levels, num_blocks=num_blocks).unet
    inputs = torch.randn(2, 3, 8, 8), torch.tensor([0.3, 2]), torch.tensor([1, 0])
    torch.testing.assert_close(as_unet_2d(unet)(*inputs).sample, unet(*inputs).sample)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"arch": "ddpmpp"}, "ddpmpp"),
        ({"norm_groups": None}, "model.norm_groups"),
        ({"num_blocks": 0, "channel_mult": [1, 2]}, "num_blocks"),
    ],
)
def test_what_diffusers_cannot_compute_is_refused_with_the_reason(changes, reason):
    edm(**changes).save_pretrained("model")
    with pytest.raises(hfgen.UserError, match=f"{reason}.*Use --format onnx"):
        export("model", Path("out"), "diffusers")
    assert not Path("out").exists()


def test_text_in_a_models_options_never_becomes_code():
    flow(edm().unet, noise_scale="1\nopen('ran', 'w')\ndef rest():\n    x = 1").save_pretrained("model")
    with pytest.raises(hfgen.UserError, match="should be a number"):
        export("model", Path("out"), "diffusers")
    assert not Path("ran").exists()


def test_an_export_that_differs_is_refused_and_one_that_agrees_replaces_nothing_unasked(monkeypatch):
    edm().save_pretrained("model")
    with monkeypatch.context() as patch:
        patch.setattr(DoublingConv, "forward", lambda self, x, own=DoublingConv.forward: own(self, x).flip(3))
        with pytest.raises(hfgen.HfgenError, match="differs from the original"):
            export("model", Path("out"), "diffusers")
    assert {path.name for path in Path().iterdir()} == {"model"}
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(hfgen.UserError, match="already exists"):
        export("model", Path("out"), "diffusers")
    export("model", Path("out"), "diffusers", overwrite=True)
    assert Path("out/notes.txt").read_text() == "mine" and Path("out/model_index.json").exists()
