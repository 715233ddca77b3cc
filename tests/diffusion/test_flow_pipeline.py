import numpy as np
import pytest
import torch
from diffusers import EDMEulerScheduler, FlowMatchEulerDiscreteScheduler

from hfgen import FlowPipeline, FlowScheduler, HfgenError, TBSMPipeline
from hfgen.diffusion.denoiser import Denoiser, FlowParameterisation
from hfgen.diffusion.preconditioning import EDMPrecond
from support.paths import Ideal, best_clean

STD = 0.6
NOISE = torch.randn(3, 1, 2, 2, generator=torch.Generator().manual_seed(0))
CONVENTIONS = [
    {"prediction_type": "velocity", "data_time": 0},
    {"prediction_type": "velocity", "data_time": 1, "time_scale": 1000.0},
    {"prediction_type": "sample", "data_time": 1},
    {"prediction_type": "sample", "data_time": 0, "noise_scale": 2.0},
]


def flow(scheduler=None, convention=None, **options):
    return FlowPipeline(Ideal(STD, **convention or {}), scheduler or FlowScheduler(), convention=convention, **options)


def draw(pipe, steps=None, **options):
    pipe.set_progress_bar_config(disable=True)
    return pipe(class_labels=0, num_inference_steps=steps, latents=NOISE, output_type="raw", **options).images


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_every_parameterisation_gives_the_same_clean_sample_and_carries_noise_to_the_data(convention):
    pipe, t = flow(convention=convention), torch.tensor([0.1, 0.5, 1.0])
    expected = best_clean(NOISE, t[:, None, None, None], STD, noise=convention.get("noise_scale", 1))
    torch.testing.assert_close(pipe.denoise(NOISE, t), expected)
    torch.testing.assert_close(draw(pipe, 60), 1 + STD * NOISE, atol=5e-3, rtol=0)


def test_an_edm_denoiser_gives_it_too_and_is_asked_at_sigma_max_for_pure_noise():
    seen = []

    def silent(x, c_noise, class_labels, return_dict):  # the best network for data N(0, σ_data²)
        seen.append((x, (4 * c_noise).exp()))
        return (torch.zeros_like(x),)

    t = torch.tensor([0.1, 0.5, 1.0])
    clean = Denoiser(silent, FlowParameterisation("edm", sigma_data=STD, sigma_max=80))(NOISE, t)
    torch.testing.assert_close(clean[:2], best_clean(NOISE, t[:, None, None, None], STD)[:2])
    assert seen[0][1].tolist() == pytest.approx([1 / 9, 1, 80])
    torch.testing.assert_close(seen[0][0][2], EDMPrecond(STD).coefficients(torch.tensor(80.0)).c_in * 80 * NOISE[2])


@pytest.mark.parametrize(("solver", "order", "calls"), [("euler", 1, 16), ("heun", 2, 31)])
def test_solvers_converge_at_their_order(solver, order, calls):
    pipe = flow(FlowScheduler(solver))
    errors = [(draw(pipe, steps) - 1 - STD * NOISE).norm().item() for steps in (16, 32)]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.15)
    assert pipe.unet.times.index(1, 1) == calls


def test_shifted_euler_steps_equal_those_of_diffusers():
    theirs = FlowMatchEulerDiscreteScheduler(shift=3)
    theirs.set_timesteps(sigmas=[1, 0.75, 0.5, 0.25])
    (ours := FlowScheduler("euler", shift=3)).set_timesteps(4)
    torch.testing.assert_close(ours.sigmas, theirs.sigmas)
    torch.testing.assert_close(draw(flow(FlowMatchEulerDiscreteScheduler()), 200), 1 + STD * NOISE, atol=0.03, rtol=0)


def test_guidance_extrapolates_from_the_null_class_or_from_a_guide():
    """The velocity is linear in the mean, which is 1 for the class and 0 without it."""
    expected = draw(flow()) + 1.5
    torch.testing.assert_close(draw(flow(), guidance_scale=2.5), expected, atol=5e-3, rtol=0)
    torch.testing.assert_close(draw(flow(guidance_scale=2.5)), expected, atol=5e-3, rtol=0)
    guide = FlowPipeline(Ideal(STD, "sample", num_classes=0), FlowScheduler(), convention={"prediction_type": "sample"})
    torch.testing.assert_close(draw(flow(), guidance_scale=2.5, guide=guide), expected, atol=5e-3, rtol=0)
    assert len(guide.unet.times) == 49


def test_guidance_is_computed_only_inside_its_interval():
    pipe = flow(FlowScheduler("euler"))
    draw(pipe, 5, guidance_scale=2, guidance_interval=(0.4, 0.8))
    assert pipe.unet.times == [1, 0.8, 0.8, 0.6, 0.6, 0.4, 0.2]


@pytest.mark.parametrize(
    ("t_sampling", "steps", "times"),
    [
        ([1], None, [1]),
        ([0.5, 1], None, [1]),
        ([0.5, 1], 2, [1, 0.5]),
        ([0.2, 0.4, 0.7, 1], 2, [1, 0.4]),
        ([], 4, [1, 0.75, 0.5, 0.25]),
    ],
)
def test_a_generator_is_called_once_a_step_at_times_that_it_knows(t_sampling, steps, times):
    pipe = TBSMPipeline(Ideal(STD), t_sampling=t_sampling)
    draw(pipe, steps)
    assert pipe.unet.times == times


def test_a_second_step_takes_the_first_result_with_fresh_noise():
    convention = {"noise_scale": 2.0}
    pipe = TBSMPipeline(Ideal(STD, **convention), convention=convention, t_sampling=[0.25, 1])
    fresh = torch.randn(NOISE.shape, generator=torch.Generator().manual_seed(5))
    expected = best_clean(0.75 * 1 + 0.25 * 2 * fresh, 0.25, STD, mean=1, noise=2)
    torch.testing.assert_close(draw(pipe, 2, generator=torch.Generator().manual_seed(5)), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: draw(flow(), 0), "at least one step"),
        (lambda: draw(flow(EDMEulerScheduler())), "cannot sample a flow"),
        (lambda: draw(flow(convention={"prediction_type": "noise"})), "predicts the noise"),
        (lambda: draw(flow(), guidance_scale=2, guide=flow(convention={"noise_scale": 2})), "noise scale"),
        (lambda: draw(flow(), guidance_scale=2, guide=TBSMPipeline(Ideal(STD))), "must be a flow model"),
        (lambda: draw(TBSMPipeline(Ideal(STD)), 2), "at most 1 of the 2 steps"),
        (lambda: draw(TBSMPipeline(Ideal(STD)), guidance_scale=2), "takes no guidance"),
        (lambda: TBSMPipeline(Ideal(STD), latent_space={"mean": [0], "std": [1]})(), "has no autoencoder"),
    ],
)
def test_what_cannot_be_sampled_is_refused(call, message):
    with pytest.raises(HfgenError, match=message):
        call()
