"""The samplers, on priors whose denoiser and posterior are known."""

import numpy as np
import pytest
import torch

from hfgen import FieldCovariance, Observation
from hfgen.errors import UserError
from support.known_answer import ANSWERS, draw, errors, exact_pipeline, observation, roots, stds


@pytest.fixture(scope="module")
def pipe():
    return exact_pipeline("gaussian")


def closed_form(matrix, values, noise):
    """The posterior mean and standard deviation [2, 16, 16] under physical observations matrix·x."""
    root = roots("gaussian")[0].numpy() * np.repeat(stds("gaussian"), 256) * 2
    across = root.T @ (root @ matrix.T)
    gain = np.linalg.solve(matrix @ across + np.diag(np.broadcast_to(noise, len(values)) ** 2), across.T).T
    return (gain @ values).reshape(2, 16, 16), np.sqrt((root**2).sum(0) - (gain * across).sum(1)).reshape(2, 16, 16)


def relative(ours, exact):
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("prior", "limits"), [("gaussian", (0.03, 0.05)), ("mixture", (0.07, 0.16))])
def test_the_default_sampler_finds_the_known_posterior_in_64_calls(prior, limits):
    pipe = exact_pipeline(prior)
    found = np.mean([errors(pipe, prior, case, 1000) for case in range(3)], axis=0)
    print(f"\n{prior}: mean error {found[0]:.3f}, std error {found[1]:.3f}")
    assert (found <= limits).all()
    assert (pipe.calls, pipe.passes) == (3 * 63, 3 * 63)


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"sampler": "gaussian"}, (0, 0), (0.04, 0.09)),
        ({"sampler": "fundps"}, (0, 0), (0.1, 0.12)),
        ({"sampler": "diffusionpde", "num_inference_steps": 500}, (0.05, 0.1), (0.25, 0.25)),
        ({"sampler": "daps"}, (0, 0), (0.07, 0.11)),
        ({"sampler": "daps", "temperature": 1}, (0, 0.35), (0.08, 0.55)),  # DAPS proper is known to be too wide
    ],
)
def test_the_other_samplers_come_as_near_as_they_should(options, least, most):
    prior = "decoupled" if options["sampler"] == "daps" else "gaussian"
    found = errors(exact_pipeline(prior), prior, 0, 128, **options)
    assert (least <= found).all() and (found <= most).all(), found


def test_a_mixed_problem_with_points_columns_and_block_means(pipe):
    truth, nodes = pipe.to_fields(draw("gaussian", 1, seed=5)), np.eye(512).reshape(512, 2, 16, 16)
    f, u = truth["f"][0].numpy(), truth["u"][0].numpy()
    observations = [
        Observation.points("f", [0, 9], [3, 15], f[[0, 9], [3, 15]], noise=[0.01, 0.3]),
        Observation.columns("u", [2, 11], u[:, [2, 11]], noise=1e-3),
        Observation.block_means("f", (4, 8), f.reshape(4, 4, 2, 8).mean((1, 3)), noise=0.02),
    ]
    parts = [
        nodes[:, 0, [0, 9], [3, 15]],
        nodes[:, 1][:, :, [2, 11]],
        nodes[:, 0].reshape(512, 4, 4, 2, 8).mean((2, 4)),
    ]
    matrix = np.concatenate([part.reshape(512, -1) for part in parts], axis=1).T
    mean, std = closed_form(matrix, matrix @ np.ravel([f, u]), [0.01, 0.3] + [1e-3] * 32 + [0.02] * 8)
    result = pipe(observations, 300, generator=torch.Generator().manual_seed(0), micro_batch=300)
    for channel in range(2):
        assert (
            relative(result.mean[channel], mean[channel]) < 0.05 and relative(result.std[channel], std[channel]) < 0.07
        )


COLS, VALUES = [2, 8, 13], np.array([0.4, -0.3, 0.1])


def exponential(rate):
    """With so little noise, it says what f itself would with a noise of 0.01."""
    seen = np.exp(rate * VALUES)
    return Observation(lambda fields: (rate * fields["f"][:, 5, COLS]).exp(), seen, 0.01 * rate * seen)


def test_a_nonlinear_operator_gives_the_posterior_of_its_linearisation():
    pipe, (mean, std) = exact_pipeline("decoupled"), closed_form(np.eye(512)[[82, 88, 93]], VALUES, 0.01)
    result = pipe(exponential(1), generator=pipe.generators(48, 0))
    np.testing.assert_allclose([result.mean[0, 5, COLS], result.std[0, 5, COLS]], [VALUES, [0.01] * 3], atol=0.003)
    assert np.sqrt(np.mean(((result.mean[0] - mean[0]) / std[0]) ** 2)) < 0.35  # the prior's mean is at 3.4


def test_gauss_newton_steps_reach_the_exact_draw_of_daps():
    pipe = exact_pipeline("decoupled")
    nonlinear, linear = (
        pipe(seen, generator=pipe.generators(4, 0), sampler="daps", num_inference_steps=20).samples
        for seen in (exponential(3), Observation.points("f", [5] * 3, COLS, VALUES, 0.01))
    )
    np.testing.assert_allclose(nonlinear, linear, atol=0.01)


@pytest.mark.parametrize("sampler", ["covariance", "diffusionpde", "fundps", "daps", "gaussian"])
def test_a_sample_depends_on_its_generator_alone(pipe, sampler):
    options = {"sampler": sampler} | ({} if sampler == "gaussian" else {"num_inference_steps": 10})
    options |= {"guidance_scale": 1} if sampler in ("diffusionpde", "fundps") else {}
    many, few = (
        pipe(observation("gaussian", 0), generator=pipe.generators(count, 3), micro_batch=size, **options).samples[:, 0]
        for count, size in ((5, 5), (3, 2))
    )
    np.testing.assert_allclose(many[:3], few, atol=1e-3)
    assert np.abs(many[0] - many[1]).max() > 0.1


def test_strong_modes_keep_their_spread_under_a_low_starting_noise():
    """The leading mode has a standard deviation of about 7; at 128×128 it is as large against σ = 80."""
    pipe = exact_pipeline("gaussian")
    pipe.scheduler = type(pipe.scheduler)(sigma_max=8)
    result = pipe(batch_size=1000, generator=torch.Generator().manual_seed(0), micro_batch=1000)
    assert np.sqrt(np.mean(result.samples[:, 1] ** 2)) == pytest.approx(ANSWERS["gaussian_std_u"], rel=0.05)


def test_few_components_and_a_cosine_spectrum_stand_in_for_the_whole_covariance():
    assert (errors(exact_pipeline("gaussian", rank=32), "gaussian", 0, 400) < (0.03, 0.06)).all()


def test_what_the_components_miss_is_measured_on_other_samples():
    samples = torch.randn(64, 1, 32, 24, generator=torch.Generator().manual_seed(0))
    covariance = FieldCovariance([1, 32, 24], 32)
    covariance.fit(samples)
    basis, flat = covariance.basis(), samples.flatten(1).double()
    torch.testing.assert_close(basis.synthesise(basis.analyse(flat)), flat, rtol=0, atol=1e-4)
    assert covariance.variances[32:].sum() == pytest.approx(32 * 24 - 32, rel=0.05)  # in-sample, it would be 260


POINT = Observation.points("u", [1], [1], [0.0], 1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pipe: pipe(Observation.points("v", [1], [1], [0], 1)), "no field v. It has f, u"),
        (
            lambda pipe: pipe(Observation.points("u", [16], [1], [0], 1)),
            "row 16, col 1 is off the model's grid, whose rows run from 0 to 15",
        ),
        (lambda pipe: pipe(Observation.points("u", [1, 2], [1, 2], [0], 1)), r"has 1 values, .* gives \[16, 2\]"),
        (lambda pipe: Observation.points("u", [np.nan], [1], [0], 1), "finite numbers"),
        (lambda pipe: Observation.points("u", [1], [1], [np.nan], 1), "must be finite"),
        (lambda pipe: Observation.points("u", [1], [1], [0], -1), "0 or more"),
        (lambda pipe: pipe(Observation(lambda x: x["u"].detach().sum((1, 2)), [0], 1)), "must be differentiable"),
        (lambda pipe: pipe(Observation(lambda x: x["u"][:, 0, 0].log(), [0], 1)), "not finite on noisy fields"),
        (lambda pipe: pipe(Observation(lambda x: x["u"][:, 0, 0].exp(), [1], 1), sampler="gaussian"), "only linear"),
        (lambda pipe: pipe(POINT, sampler="dap"), "Did you mean daps?"),
        (lambda pipe: pipe(POINT, guidance_scale=2), "covariance takes no guidance_scale; that is for diffusionpde"),
        (lambda pipe: pipe(POINT, sampler="diffusionpde", guidance_scale={"f": 1}), "names f, but not u"),
        (lambda pipe: pipe(POINT, sampler="diffusionpde", pde_weight=1), "has no residual"),
        (lambda pipe: pipe(POINT, sampler="fundps", guidance_scale=1e5, num_inference_steps=9), "diverged. Lower"),
        (lambda pipe: pipe(POINT, 10**7), "At most 131,072 samples"),
        (lambda pipe: pipe([Observation.columns("u", range(16), np.zeros((16, 16)), 1)] * 17), "up to 4,096 observed"),
    ],
)
def test_a_mistake_is_named(pipe, call, message):
    with pytest.raises(UserError, match=message):
        call(pipe)
