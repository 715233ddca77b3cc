"""The scattering loss against closed forms. P is the generator's law, and Q that of the data."""

import math

import pytest
import torch
from scipy.stats import norm
from torch import nn

from hfgen.diffusion.networks.tracker import FeatureNorm, SpectralLinear, Tracker
from hfgen.diffusion.tbsm import bearing, scatter, scattering_vector, self_normalised
from support.paths import energy_distance

N = 400_000


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gaussian_distance(mean, std, other_mean, other_std):
    offset, spread = mean - other_mean, (std**2 + other_std**2) ** 0.5
    folded = spread * (2 / math.pi) ** 0.5 * (-(offset**2) / (2 * spread**2)).exp()
    return 2 * (folded + offset * (offset / (spread * 2**0.5)).erf()) - 2 * (std + other_std) / math.pi**0.5


def test_the_mean_vector_in_one_dimension_is_twice_the_difference_of_the_distribution_functions():
    field = scattering_vector(torch.full((N, 1), 0.5), 1 + 2 * torch.randn(N, 1), torch.randn(N, 1), 1).mean()
    assert field.item() == pytest.approx(2 * (norm.cdf(0.5) - norm.cdf(-0.25)), abs=0.006)


def test_in_any_dimension_it_descends_the_first_variation():
    x, real, source = torch.randn(2, 3, 2, requires_grad=True), 1 + torch.randn(500, 2, 3, 2), torch.randn(500, 2, 3, 2)
    ((x - real).flatten(1).norm(dim=1).mean() - (x - source).flatten(1).norm(dim=1).mean()).backward()
    torch.testing.assert_close(scattering_vector(x.expand_as(real), real, source, 1).mean(0) / 12**0.5, -x.grad)


def test_the_distance_between_two_gaussians():
    assert gaussian_distance(torch.tensor(0.0), 1, 1, 1).item() == pytest.approx(0.5418, abs=1e-4)
    assert energy_distance(torch.randn(4000, 1), 1 + torch.randn(4000, 1)) == pytest.approx(0.5418, abs=0.05)


def test_the_parameter_gradient_is_that_of_the_energy_distance():
    mean, std = parameters = torch.tensor([0.0, 1.0], requires_grad=True)
    (exact,) = torch.autograd.grad(gaussian_distance(mean, std, 1, 2) / 2, parameters)
    assert exact.tolist() == pytest.approx([-0.3453, -0.2413], abs=1e-4)
    projectile, source = parameters[0] + parameters[1] * torch.randn(2, N, 1)
    (scatter(projectile, 1 + 2 * torch.randn(N, 1), source, 1).generator / 2).backward()
    torch.testing.assert_close(parameters.grad, exact, atol=0.006, rtol=0)


@pytest.mark.parametrize("repulsion", [1, 0.9, 0.5])
def test_less_repulsion_shrinks_the_fixed_point(repulsion):
    noise, real = torch.randn(2, N, 1), torch.randn(N, 1)
    for factor, sign in ((0.97, -1), (1.03, 1)):
        std = torch.tensor(factor * repulsion / math.sqrt(2 - repulsion**2), requires_grad=True)
        scatter(std * noise[0], real, std * noise[1], repulsion).generator.backward()
        assert std.grad.sign() == sign


@pytest.mark.parametrize(
    ("count", "dimensions", "repulsion", "floor"),
    [(N, 1, 1, 4 / 3), (200, 2000, 1, 1), (200, 2000, 0.9, 0.91), (200, 2000, 0.5, 0.75), (200, 5, 0, 1)],
)
def test_the_loss_has_a_floor(count, dimensions, repulsion, floor):
    assert scatter(*torch.randn(3, count, dimensions), repulsion).generator.item() == pytest.approx(floor, abs=0.01)


def test_coincident_bodies_give_no_direction():
    x = torch.randn(4, 3, requires_grad=True)
    assert not bearing(x, x).any()
    self_normalised(scatter(x, x, x, 1).generator).backward()
    assert torch.equal(x.grad, torch.zeros(4, 3))


def test_the_tracker_is_asked_on_the_way_to_the_real_source_and_steers_by_its_share():
    projectile, asked = torch.zeros(2, 4, requires_grad=True), []

    def track(query):
        asked.append(query)
        return torch.full_like(query, 5)

    losses = scatter(projectile, torch.full((2, 4), 8.0), -torch.ones(2, 4), 0.75, 0.2, track, torch.tensor([0.5, 1]))
    losses.generator.backward()
    assert asked[0][:, 0].tolist() == [1, 2] and not asked[0].requires_grad
    assert losses.tracker.item() == pytest.approx((5 - 1.75) ** 2)
    torch.testing.assert_close(projectile.grad, torch.full((2, 4), -2 * (0.8 * 1.75 + 0.2 * 5) / 8))


def test_each_loss_reaches_only_its_own_network_and_a_new_tracker_is_silent():
    tracker, (real, source, projectile) = Tracker((3, 4, 5), 0, 8, 1, 2, 6), torch.randn(3, 6, 3, 4, 5)
    assert len(tracker.positions) == 6
    losses = scatter(projectile.requires_grad_(), real, source, 0.9, 0.7, lambda q: tracker(q, None, torch.ones(6)))
    assert losses.generator.item() == pytest.approx(0.3**2 * losses.tracker.item())
    for loss, reached in zip(losses, ([True, False], [False, True]), strict=True):
        gradients = torch.autograd.grad(loss, [projectile, tracker.head.weight], allow_unused=True)
        assert [gradient is not None for gradient in gradients] == reached


def test_a_tracker_learns_the_field_of_each_class():
    tracker, labels = Tracker((1, 1, 1), 2, 16, 1, 2, 1), torch.eye(2).repeat(128, 1)
    adam, means = torch.optim.Adam(tracker.parameters(), 3e-3), (labels @ torch.tensor([1.0, -1]))[:, None, None, None]
    for _ in range(200):
        tracker.refine()
        x, real, source = torch.randn(3, 256, 1, 1, 1)
        scatter(x, means + real, source, 1, 1, lambda query: tracker(query, labels, torch.ones(256))).tracker.backward()
        adam.step()
        adam.zero_grad()
    learnt = tracker(x, labels, torch.ones(256)).reshape(-1, 2).mean(0)
    field = 2 * (0.5 - norm.cdf(-(0.5**0.5)))  # averaged over x
    assert learnt.tolist() == pytest.approx([field, -field], abs=0.1)


@pytest.mark.parametrize(("channels", "count"), [(512, 28_668_672), (768, 29_045_504)])
def test_trackers_have_the_published_size(channels, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in Tracker((channels, 14, 14), 1000, 736, 4, 8, 256).parameters()) == count


def test_a_spectral_layer_has_unit_norm():
    layer = SpectralLinear(6, 9)
    layer.weight.data = 7 * torch.randn(9, 6)
    for _ in range(100):
        layer.refine()
    assert torch.linalg.matrix_norm(layer(torch.eye(6)), 2).item() == pytest.approx(1, abs=1e-4)


def test_features_are_standardised_by_running_moments_and_tokens_get_one_length():
    real = torch.tensor([2.0, -1])[:, None, None] + torch.tensor([3.0, 0.5])[:, None, None] * torch.randn(60, 2, 4, 4)
    plain, whole = FeatureNorm(2, ["mu", "std"]), FeatureNorm(2, ["mu", "std", "rms"])
    for layer in (plain, whole):
        layer.observe(real[:10])
        layer.observe(real[10:])
        layer.update(decay=0)
    torch.testing.assert_close(plain(real), nn.BatchNorm2d(2, eps=1e-12)(real))
    torch.testing.assert_close(whole(real), 2**0.5 * nn.functional.normalize(plain(real), dim=1))
    before = plain.moments.clone()
    for value in (4.0, math.nan):
        plain.observe(torch.full((1, 2, 1, 1), value))
        plain.update(decay=0.75)
        torch.testing.assert_close(plain.moments, 0.75 * before + 0.25 * torch.tensor([[4.0], [16]]))


def test_a_generator_learns_eight_gaussians():
    def ring(count):
        angles = torch.randint(8, (count,)) * math.pi / 4
        return 2 * torch.stack([angles.cos(), angles.sin()], dim=1) + 0.1 * torch.randn(count, 2)

    def generate(count):
        return (z := torch.randn(count, 2)) + mlp(z)

    hidden = [layer for inputs in (2, 64, 64) for layer in (nn.Linear(inputs, 64), nn.ReLU())]
    mlp = nn.Sequential(*hidden, nn.Linear(64, 2))
    for parameter in mlp[-1].parameters():
        parameter.data.zero_()
    adam, average = torch.optim.Adam(mlp.parameters(), 1e-3, fused=True), [p.data.clone() for p in mlp.parameters()]
    assert energy_distance(generate(4000), ring(4000)) > 0.2
    for _ in range(3000):
        with torch.no_grad():
            source = generate(1024)
        self_normalised(scatter(generate(1024), ring(1024), source, 1).generator).backward()
        adam.step()
        adam.zero_grad()
        torch._foreach_lerp_(average, [p.data for p in mlp.parameters()], 0.01)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(average), mlp.parameters())
    points = generate(4000).detach()
    assert energy_distance(points, ring(4000)) < 0.03
    shares = (torch.atan2(points[:, 1], points[:, 0]) * 4 / math.pi).round().long().remainder(8).bincount() / 4000
    assert shares.min() > 0.1 and shares.max() < 0.15
