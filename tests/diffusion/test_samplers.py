import copy
import math

import pytest
import torch
from diffusers import EDMDPMSolverMultistepScheduler, EDMEulerScheduler

from hfgen import EDMScheduler, FlowScheduler, HfgenError
from hfgen.diffusion.preconditioning import EDMPrecond
from hfgen.diffusion.samplers import DEFAULT_RANGES, euler, heun, noise_levels, sample
from support import reference

MEAN, STD = 0.3, 0.4


def sample_gaussian(scheduler, noise, steps):
    """Diffusers' usual loop, around the exact denoiser of N(MEAN, STD²)."""
    scheduler.set_timesteps(steps)
    x, generator = noise * scheduler.init_noise_sigma, torch.Generator().manual_seed(0)
    for timestep in scheduler.timesteps:
        sigma = (4 * timestep).exp()
        c = EDMPrecond().coefficients(sigma)
        torch.testing.assert_close(scheduler.scale_model_input(x, timestep), c.c_in * x)
        denoised = MEAN + (x - MEAN) * STD**2 / (STD**2 + sigma**2)
        x = scheduler.step((denoised - c.c_skip * x) / c.c_out, timestep, x, generator=generator).prev_sample
    return x


def exact_flow(noise):
    return MEAN + (80 * noise - MEAN) * STD / math.hypot(STD, 80)


def sample_reference(pipe, name="ddpmpp_edm", steps=6):
    v = reference.vectors(name)
    inputs = {"latents": v["heun_noise"], "class_labels": v.get("heun_class_labels")}
    return pipe(**inputs, num_inference_steps=steps, output_type="raw").images


@pytest.mark.parametrize("steps", [6, 18])
@pytest.mark.parametrize("name", DEFAULT_RANGES)
def test_noise_levels(name, steps):
    expected = pytest.approx(
        reference.FACTS["sigma_schedules"][name][str(steps)], rel=1e-3 if name == "iddpm" else 1e-6
    )
    assert noise_levels(name, steps, *DEFAULT_RANGES[name]) == expected


@pytest.mark.parametrize("key", [key for key in reference.vectors("ddpmpp_edm") if key.startswith("general")])
def test_the_general_sampler_matches_the_reference(key):
    options = dict(zip(("solver", "discretization", "schedule", "scaling"), key.split("_")[1:], strict=True))
    pipe = reference.pipeline("ddpmpp_edm").use_sampler(**options)
    assert reference.error(sample_reference(pipe), reference.vectors("ddpmpp_edm")[key]) < 1e-4


@pytest.mark.parametrize(
    "options",
    [{"alpha": 0.5}, {"schedule": "ve", "alpha": 0.7}, {"schedule": "vp", "scaling": "vp"}, {"scaling": "vp"}],
)
def test_every_schedule_and_scaling_solves_the_same_flow(options):
    noise = torch.linspace(-2, 2, 9)
    torch.testing.assert_close(
        sample_gaussian(EDMScheduler(**options), noise, 256), exact_flow(noise), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("heun", 2)])
def test_solvers_converge_to_the_exact_flow_at_their_order(solver, order):
    noise = torch.linspace(-2, 2, 9)
    errors = [
        (sample_gaussian(EDMScheduler(solver=solver), noise, n) - exact_flow(noise)).abs().max() for n in (64, 128)
    ]
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("options", [{"s_churn": 20}, {"s_churn": 20, "s_min": 0.05, "s_max": 50}])
def test_stochastic_sampling_forgets_its_start_and_keeps_the_distribution(options):
    noise = torch.randn(1, 40_000, generator=torch.Generator().manual_seed(1))
    x = sample_gaussian(EDMScheduler(**options), noise, 128)
    assert (x.mean().item(), x.std().item()) == pytest.approx((MEAN, STD), abs=0.008)
    assert abs(torch.corrcoef(torch.cat([x, noise]))[0, 1]) < 0.05


def test_one_step_returns_the_denoised_start():
    noise = torch.linspace(-2, 2, 9)
    expected = MEAN + (80 * noise - MEAN) * STD**2 / (STD**2 + 80**2)
    torch.testing.assert_close(sample_gaussian(EDMScheduler(), noise, 1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", reference.NETWORKS)
def test_heun_matches_the_reference(name):
    pipe, v = reference.pipeline(name), reference.vectors(name)
    assert reference.error(sample_reference(pipe, name), v["heun_output"]) < 1e-4
    assert pipe.scheduler.sigmas.unique_consecutive().tolist() == pytest.approx(v["heun_sigmas"].tolist(), rel=1e-5)
    assert len(pipe.scheduler.timesteps) == 11


def test_churn_matches_the_reference(monkeypatch):
    pipe, v = reference.pipeline("ddpmpp_edm"), reference.vectors("ddpmpp_edm")
    draws = list(v["churn_noise"][1:5])  # the steps whose level lies between 0.05 and 50
    monkeypatch.setattr("hfgen.diffusion.schedulers.randn_tensor", lambda *_: draws.pop(0).float())
    pipe.scheduler = EDMScheduler(s_churn=2, s_min=0.05, s_max=50, s_noise=1.003)
    assert reference.error(sample_reference(pipe), v["churn_output"]) < 1e-4
    assert not draws


@pytest.mark.parametrize("name", ["ddpmpp_edm", "ncsnpp_ve", "adm_vp"])
def test_diffusers_euler_swaps_in_under_any_preconditioning(name):
    pipe = reference.pipeline(name)
    config = pipe.scheduler.config
    pipe.scheduler = EDMScheduler.from_config(config, solver="euler")
    ours = sample_reference(pipe, name)
    pipe.scheduler = EDMEulerScheduler.from_config(config)
    assert reference.error(sample_reference(pipe, name), ours) < 1e-4


def test_diffusers_dpm_solver_swaps_in_and_reaches_the_same_image():
    pipe = reference.pipeline("ddpmpp_edm")
    heun = sample_reference(pipe, steps=64)
    pipe.scheduler = EDMDPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    assert reference.error(sample_reference(pipe, steps=128), heun) < 0.02


@pytest.mark.parametrize(("solver", "expected"), [(euler, 5 / 8), (heun, 11 / 32)])
def test_a_sampler_runs_with_any_denoiser(solver, expected):
    """With D = x/2, dx/dσ = x/(2σ). From σ = 4 to 1, Euler multiplies x by 5/8, and Heun by 1 − 3·(1/8 + 5/16)/2."""
    assert sample(lambda x, sigma: x / 2, solver(torch.ones(1), [4, 1])).item() == pytest.approx(expected)


def test_a_scheduler_goes_on_from_the_sample_that_it_is_given_and_can_be_copied_afterwards():
    scheduler, velocity = FlowScheduler("heun"), torch.ones(1)
    scheduler.set_timesteps(2)
    for t, x, expected in ((1, 0.0, -0.5), (0.5, -0.5, -0.5), (0.5, 7.0, 6.5)):
        assert scheduler.step(velocity, t, torch.tensor([x])).prev_sample.item() == expected
    with pytest.raises(HfgenError, match="Every step has been taken"):
        copy.deepcopy(scheduler).step(velocity, 0, velocity)


def test_bad_options_are_refused():
    with pytest.raises(HfgenError, match="heun, euler"):
        EDMScheduler(solver="rk4")
    with pytest.raises(HfgenError, match="at least one step"):
        EDMScheduler().set_timesteps(0)
