import math
from functools import partial
from itertools import pairwise

import pytest
import torch

from hfgen import EDMScheduler, FlowPipeline, FlowScheduler, UserError
from hfgen.diffusion.samplers import euler, multistep, sample, stable_order, stochastic
from support import reference
from support.paths import Ideal

ONE = torch.ones((), dtype=torch.float64)


def with_slope(slope):
    return lambda x, sigma: x - sigma * slope(sigma)


@pytest.mark.parametrize("steps", range(1, 7))
def test_a_constant_slope_is_integrated_exactly_on_uneven_steps(steps):
    sigmas = [(9 - step) ** 2 for step in range(steps)] + [0]
    assert sample(with_slope(lambda _: 0.25), multistep(ONE, sigmas)) == pytest.approx(1 - 81 / 4)


@pytest.mark.parametrize("degree", range(4))
def test_with_k_slopes_an_even_step_is_exact_for_polynomials_of_a_lower_degree(degree):
    sigmas = [9.0, 8, 7, 6, 5, 4, 3]
    ends = [sample(with_slope(lambda s: s**degree), multistep(ONE, sigmas[: n + 1])) for n in range(degree, 7)]
    exact = [(low ** (degree + 1) - high ** (degree + 1)) / (degree + 1) for high, low in pairwise(sigmas[degree:])]
    assert [after - before for before, after in pairwise(ends)] == pytest.approx(exact)


def test_slopes_from_before_an_edge_or_fresh_noise_are_dropped():
    denoiser, sigmas = with_slope(math.exp), [3.0, 2.5, 2, 1.5, 1, 0.5]
    in_two = sample(denoiser, multistep(sample(denoiser, multistep(ONE, sigmas[:4])), sigmas[3:]))
    assert sample(denoiser, multistep(ONE, sigmas, edges=[1.7])) == in_two != sample(denoiser, multistep(ONE, sigmas))
    raised = [3, 2.5, 2, 1.5 + 1e-12, 1]
    assert sample(denoiser, stochastic(multistep, ONE, sigmas, raised, torch.zeros_like, 1)) == pytest.approx(in_two)
    always = [sigma + 0.1 for sigma in sigmas[:-1]]
    ends = [sample(denoiser, stochastic(own, ONE, sigmas, always, torch.ones_like, 1)) for own in (multistep, euler)]
    assert ends[0] == ends[1]


def test_a_flow_takes_one_call_a_step_forgets_the_last_batch_and_beats_the_other_solvers():
    pipe, noise = FlowPipeline(Ideal(0.5), FlowScheduler()), torch.linspace(-2, 2, 8).reshape(2, 1, 2, 2)

    def error(solver, steps):
        pipe.unet.times.clear()
        found = pipe(None, [0, 0], steps, latents=noise, output_type="raw", solver=solver).images
        assert len(pipe.unet.times) == 9
        return (found - (1 + 0.5 * noise)).abs().max()

    assert error("multistep", 9) == error("multistep", 9) < min(error("heun", 5), error("euler", 9))
    assert pipe.scheduler.config.solver == "heun"


def test_a_guided_flow_starts_anew_where_guidance_begins():
    pipe, noise = FlowPipeline(Ideal(0.5), FlowScheduler("multistep")), torch.ones(1, 1, 2, 2)
    found = pipe(None, [1], 5, 3, latents=noise, output_type="raw", guidance_interval=(0, 0.6)).images

    def guided(x, t):
        return pipe.denoise(x, t).lerp(pipe.denoise(x, t, [1]), 3)

    x = sample(lambda x, t: pipe.denoise(x, t, [1]), multistep(noise, [1, 0.8, 0.6]))
    torch.testing.assert_close(found, sample(guided, multistep(x, [0.6, 0.4, 0.2, 0], order=2)))


@pytest.mark.parametrize("scale", [1, 2, 3, 4, 7])
def test_an_error_decays_under_any_guidance_where_four_slopes_would_oscillate(scale):
    def error(order):
        """Each step should shrink x by about a fifth for each unit of guidance."""
        sigmas = list(range(100, 59, -1))
        return abs(sample(lambda x, sigma: x - sigma * 0.22 * scale * x, multistep(ONE, sigmas, order=order)))

    assert error(stable_order(scale, False)) < 0.01 and (error(4) > 1) == (scale > 1)


def test_strong_guidance_takes_eulers_steps_and_the_next_call_does_not():
    pipe = FlowPipeline(Ideal(0.5), FlowScheduler("multistep"))
    call = partial(pipe, None, [1], 5, latents=torch.ones(1, 1, 2, 2), output_type="raw")
    plain = call(1).images
    assert torch.equal(call(7).images, call(7, solver="euler").images) and torch.equal(call(1).images, plain)


def test_an_edm_model_converges_to_what_heun_gives():
    pipe = reference.pipeline("ddpmpp_edm")
    inputs = {"latents": reference.vectors("ddpmpp_edm")["heun_noise"][:1], "output_type": "raw"}
    inputs["class_labels"] = [0] if pipe.num_classes else None
    converged = pipe(num_inference_steps=40, **inputs).images
    calls = [("multistep", 21), ("heun", 11), ("euler", 21)]
    errors = [reference.error(pipe(num_inference_steps=n, solver=own, **inputs).images, converged) for own, n in calls]
    assert errors[0] < min(errors[1:]) / 2


def test_an_unknown_solver_is_refused():
    with pytest.raises(UserError, match="multistep"):
        EDMScheduler().with_solver("midpoint")
