from itertools import pairwise

import numpy as np
import pytest
import torch
from numpy import cos, pi, sin

from hfgen.diffusionpde import physics
from hfgen.diffusionpde.physics import EQUATIONS, SYMMETRIES


def draw(name, grid, seed=0):
    return EQUATIONS[name].draw(np.random.default_rng(seed), grid)


def residual(name, fields, stored=None):
    """Its root mean square."""
    equation, grid = EQUATIONS[name], fields.shape[-2:]
    values = equation.residual(
        *torch.as_tensor(fields), equation.spacing(stored or grid, np.floor_divide(stored or grid, grid))
    )
    return values.square().mean().sqrt().item()


def nodes(height, width):
    return np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")


def assert_second_order(errors):
    assert [coarse / fine for coarse, fine in pairwise(errors)] == pytest.approx([4] * (len(errors) - 1), rel=0.12)


@pytest.mark.parametrize("grid", [(128, 128), (12, 31), (4, 4)])
@pytest.mark.parametrize("name", ["darcy", "poisson", "helmholtz"])
def test_a_residual_vanishes_on_solver_output_and_on_nothing_near_it(name, grid):
    fields = draw(name, grid)
    assert residual(name, fields) < 1e-10
    assert residual(name, fields * np.array([1, 1.01])[:, None, None]) > 1e-4
    assert not fields[1, [0, -1]].any() and not fields[1, :, [0, -1]].any()


@pytest.mark.parametrize("k", [0, 1])
def test_poisson_and_helmholtz_converge_to_a_manufactured_solution(k):
    errors = []
    for cells in (8, 16, 32):
        x, y = nodes(cells + 1, 2 * cells + 1)
        u = sin(pi * x) * sin(2 * pi * y)
        errors.append(np.abs(physics.solve_helmholtz((k**2 - 5 * pi**2) * u, k) - u).max())
    assert_second_order(errors)


def test_darcy_converges_to_a_manufactured_solution():
    errors = []
    for cells in (8, 16, 32):
        x, y = nodes(cells + 1, 2 * cells + 1)
        a, u = 1 + x + 3 * y**2, sin(pi * x) * sin(2 * pi * y)
        source = 5 * pi**2 * a * u - pi * cos(pi * x) * sin(2 * pi * y) - 12 * pi * y * sin(pi * x) * cos(2 * pi * y)
        errors.append(np.abs(physics.solve_darcy(a, source) - u).max())
    assert_second_order(errors)


def cole_hopf(frames, size, viscosity=0.05):
    """u = −2ν·φ_x/φ for the solution φ = 1.2 + exp(−4π²νt)·cos 2πx of the heat equation."""
    decay, x = np.exp(-4 * pi**2 * viscosity * np.linspace(0, 1, frames))[:, None], np.arange(size) / size
    return 4 * pi * viscosity * decay * sin(2 * pi * x) / (1.2 + decay * cos(2 * pi * x))


def test_burgers_converges_to_the_cole_hopf_solution():
    exact = [cole_hopf(9, size) for size in (16, 32, 64)]
    errors = [np.abs(physics.solve_burgers(u[0], 9, viscosity=0.05) - u).max() for u in exact]
    assert errors[0] > 10 * errors[1] > 100 * errors[2] and errors[2] < 1e-5


def test_the_burgers_residual_is_truncation_error():
    exact = [(torch.tensor(cole_hopf(n + 1, n)), (1 / n, 1 / n)) for n in (64, 128, 256)]
    assert_second_order([physics.burgers_residual(*u, viscosity=0.05).square().mean().sqrt().item() for u in exact])
    drawn = draw("burgers", (128, 128))
    assert residual("burgers", drawn[:, 8:], (128, 128)) < 0.02 * residual(
        "burgers", drawn[:, 8:, ::-1].copy(), (128, 128)
    )


def test_navier_stokes_holds_a_manufactured_steady_flow():
    """ψ = 0.01·(sin 2πx + sin 4πy), in which advection does not vanish; the forcing balances it."""
    x, y = np.meshgrid(np.arange(24) / 24, np.arange(32) / 32, indexing="ij")
    w = 0.04 * pi**2 * (sin(2 * pi * x) + 4 * sin(4 * pi * y))
    advection = -0.0096 * pi**4 * cos(2 * pi * x) * cos(4 * pi * y)
    diffusion = -0.16 * pi**4 * (sin(2 * pi * x) + 16 * sin(4 * pi * y)) * physics.FLOW_VISCOSITY
    assert np.abs(physics.solve_navier_stokes(w, advection - diffusion) - w).max() < 1e-7
    assert np.abs(physics.solve_navier_stokes(w, -advection - diffusion) - w).max() > 0.5


def test_navier_stokes_from_rest_follows_the_closed_form():
    phase, rate = 2 * pi * np.add.outer(np.arange(16), np.arange(16)) / 16, 8 * pi**2 * physics.FLOW_VISCOSITY
    expected = 0.1 * (sin(phase) + cos(phase)) * -np.expm1(-rate) / rate
    np.testing.assert_allclose(physics.solve_navier_stokes(np.zeros((16, 16))), expected, atol=1e-10)


def test_the_random_field_has_the_published_spread():
    assert np.sqrt(np.mean(physics.cosine_amplitudes((128, 128)) ** 2)) == pytest.approx(0.292, abs=5e-4)


def changed(name, fields):
    return SYMMETRIES[name](torch.tensor(fields)[None], torch.tensor([0.3]))[0].numpy()


@pytest.mark.parametrize("name", EQUATIONS)
def test_an_equation_has_exactly_the_symmetries_that_it_lists(name):
    fields = draw(name, (64, 64))

    def misfit(fields):
        if name == "navier-stokes":
            return np.abs(physics.solve_navier_stokes(fields[0]) - fields[1]).max()
        return np.inf if name == "darcy" and fields[0].min() < 0 else residual(name, fields)

    kept = {symmetry for symmetry in SYMMETRIES if misfit(changed(symmetry, fields)) < misfit(fields) + 1e-8}
    composed = {"reflect"} if {"negate", "flip_columns"} <= kept else set()
    assert kept - composed == set(EQUATIONS[name].symmetries)
    assert not any(np.allclose(changed(symmetry, fields), fields) for symmetry in kept)


def test_striding_changes_the_spacing_and_drops_the_flips():
    x, y = nodes(32, 32)
    u = x * (1 - x) * y * (1 - y)
    fields = np.stack([-2 * x * (1 - x) - 2 * y * (1 - y), u])[:, ::2, ::4]
    assert residual("poisson", fields, stored=(32, 32)) < 1e-12 < 0.01 < residual("poisson", fields)
    assert EQUATIONS["darcy"].symmetries_on((32, 32), range(0, 32, 2), range(0, 32, 2)) == ("transpose",)
    assert EQUATIONS["darcy"].symmetries_on((32, 32), range(32), range(0, 32, 2)) == ("flip_rows",)
    assert len(EQUATIONS["darcy"].symmetries_on((421, 421), range(0, 421, 5), range(0, 421, 5))) == 3
