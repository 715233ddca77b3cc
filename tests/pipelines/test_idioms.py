"""What users of Diffusers type."""

from pathlib import Path

import pytest
import torch
from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler
from torch.testing import assert_close

import hfgen
from hfgen.diffusion.preconditioning import VEPrecond
from support import runs, stock

load = hfgen.AutoPipeline.from_pretrained


def network(kind=hfgen.EDMUNet, **options):
    torch.manual_seed(0)
    unet = kind(sample_size=4, num_classes=2, channels=8, channel_mult=[1, 2], num_blocks=1, **options)
    for parameter in unet.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    return unet


def flow():
    convention = {"prediction_type": "sample", "time_scale": 10}
    return hfgen.FlowPipeline(network().eval(), hfgen.FlowScheduler(), None, convention, {"0": "cat", "1": "dog"}, 3)


def edm():
    return hfgen.EDMPipeline.assemble(network().eval(), VEPrecond(), ["cat", "dog"], num_inference_steps=3)


def one_step():
    return hfgen.TBSMPipeline(network().eval(), convention={"prediction_type": "edm"})


def ddpm():
    return hfgen.AutoPipeline.from_pipe(stock.ddpm(prediction_type="v_prediction"), num_inference_steps=3)


@pytest.mark.parametrize("make", [flow, edm, one_step, ddpm])
def test_components_and_from_pipe_make_the_same_model_on_the_same_weights(make):
    pipe = make()
    for copy in (type(pipe)(**pipe.components), type(pipe).from_pipe(pipe), hfgen.AutoPipeline.from_pipe(pipe)):
        assert copy.unet is pipe.unet and copy.class_names == pipe.class_names
        assert torch.equal(runs.draw(copy), runs.draw(pipe))


def test_keywords_replace_options_and_another_kind_of_pipeline_is_refused():
    pipe = flow()
    for copy in (
        hfgen.FlowPipeline(**pipe.components, num_inference_steps=7),
        hfgen.FlowPipeline.from_pipe(pipe, num_inference_steps=7),
    ):
        assert copy.config.num_inference_steps == 7 and copy.parameterisation == pipe.parameterisation
    for make in (lambda: hfgen.EDMPipeline(**pipe.components), lambda: hfgen.EDMPipeline.from_pipe(pipe)):
        with pytest.raises(hfgen.UserError, match="EDMPipeline"):
            make()


@pytest.mark.parametrize(("make", "steps"), [(flow, 3), (edm, 3), (one_step, 1), (ddpm, 3)])
def test_a_callback_sees_each_step_and_may_change_or_end_it(make, steps):
    pipe, seen = make(), []
    options = {"latents": torch.ones(1, *pipe.latent_shape), "output_type": "latent"}
    options |= {"class_labels": [0]} if pipe.num_classes else {}

    def watch(own, step, timestep, tensors):
        seen.append((step, tensors["latents"]))
        return tensors

    def clear_and_stop(own, step, timestep, tensors):
        own._interrupt = True
        return {"latents": torch.full_like(tensors["latents"], step)}

    assert not pipe(callback_on_step_end=clear_and_stop, **options).images.any()
    result = pipe(callback_on_step_end=watch, callback_on_step_end_tensor_inputs=["latents"], **options).images
    assert [step for step, _ in seen] == list(range(steps))
    assert torch.equal(seen[-1][1], result) and torch.equal(result, pipe(**options | {"output_type": "raw"}).images)


@pytest.mark.parametrize("kind", [DPMSolverMultistepScheduler, UniPCMultistepScheduler])
def test_multistep_solvers_find_a_gaussians_flow(kind):
    pipe, noise = flow(), torch.randn(1, 3, 4, 4, generator=torch.Generator().manual_seed(0))

    def exact(x, time, **_):  # for data of deviation 0.5
        t = time.reshape(-1, 1, 1, 1) / 10
        return (x * 0.25 * (1 - t) / (0.25 * (1 - t) ** 2 + t**2),)

    pipe.unet.forward = exact
    errors = []
    for scheduler in (hfgen.FlowScheduler("euler"), kind.from_config(pipe.scheduler.config)):
        pipe.scheduler = scheduler
        found = pipe("cat", num_inference_steps=40, latents=noise, output_type="raw").images
        errors.append((found / noise - 0.5).abs().max())
    assert errors[1] < min(0.005, errors[0] / 3)


def test_a_subfolder_and_a_device_map_are_taken(hub):
    pipe = flow()
    pipe.save_pretrained("all/second")
    hub.add("models", "me/all", stock.files(Path("all")))
    for model in ("all", "me/all"):
        assert torch.equal(runs.draw(load(model, subfolder="second", device_map="auto")), runs.draw(pipe))
    assert load("all/second", device_map="meta").device.type == "meta"
    with pytest.raises(hfgen.UserError, match="device_map is one device"):
        load("all/second", device_map="all")


def test_a_cards_code_runs_as_pasted_in_its_folder(monkeypatch):
    flow().save_pretrained("model")
    monkeypatch.chdir("model")
    exec(Path("README.md").read_text().partition("```python")[2].partition("```")[0], {})
    assert Path("sample.png").exists()


@pytest.mark.parametrize("kind", [hfgen.EDMUNet, hfgen.EDM2UNet])
def test_gradient_checkpointing_keeps_less_and_gives_a_unet_the_same_gradient(kind):
    unet, x, results = network(kind, dropout=0.2), torch.ones(2, 3, 4, 4), []
    for switch in (unet.disable_gradient_checkpointing, unet.enable_gradient_checkpointing):
        switch()
        torch.manual_seed(0)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda own, kept=kept: kept.append(own) or own, lambda own: own):
            loss = unet(x, 0.3).sample.square().sum()
        results.append((len(kept), torch.autograd.grad(loss, unet.stem.weight)))
    assert results[1][0] < results[0][0] / 2
    assert_close(results[1][1], results[0][1])
