import math

import prdc
import pytest
import torch

from hfgen.evaluation import metrics
from hfgen.evaluation.metrics import (
    Moments,
    copy_ratios,
    frechet_distance,
    inception_score,
    kernel_distance,
    manifold_scores,
)
from support.fidelity import import_torch_fidelity


def gaussian(count, width, seed):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def sets():
    return gaussian(300, 12, 0) @ gaussian(12, 12, 1) / 3, 0.8 * gaussian(300, 12, 2) + 0.2


def test_frechet_distance_of_two_gaussians():
    rotation = torch.linalg.qr(gaussian(3, 3, 0)).Q
    a = gaussian(200_000, 3, 1) * torch.tensor([1, 2, 3]) @ rotation
    b = (gaussian(200_000, 3, 2) * torch.tensor([2, 2, 1]) + torch.tensor([1, 0, 2])) @ rotation
    assert frechet_distance(Moments.of(a), Moments.of(b)) == pytest.approx((1 + 4) + (1 + 0 + 4), rel=0.01)


def test_moments_add_up_and_a_singular_covariance_is_no_obstacle():
    few = gaussian(10, 50, 0) + 100
    assert frechet_distance(Moments.of(few[:3]) + Moments.of(few[3:]), Moments.of(few)) < 1e-3


def test_kernel_distance_of_two_gaussians():
    """In one dimension, (xy + 1)³ makes the MMD² a sum over the differences of the first three moments."""
    shift = 0.5
    expected = 3 * shift**2 + 3 * shift**4 + (shift**3 + 3 * shift) ** 2
    a, b = gaussian(100_000, 1, 0), gaussian(100_000, 1, 1)
    assert kernel_distance(a, b + shift, subset_size=500) == pytest.approx(expected, rel=0.1)
    assert abs(kernel_distance(a, b, subset_size=500)) < 0.03


def test_inception_score_counts_the_classes_that_are_confidently_covered():
    assert inception_score(50 * torch.eye(8).repeat_interleave(2000, dim=0)) == pytest.approx(8, rel=0.01)
    assert inception_score(gaussian(1, 8, 0).expand(100, 8)) == pytest.approx(1)


def test_manifold_scores_of_one_gaussian_and_of_half_of_it():
    real, fake = gaussian(3000, 2, 0), gaussian(3000, 2, 1)
    same = manifold_scores(real, fake)
    assert (same["density"], same["coverage"]) == pytest.approx((1, 1 - 2**-5), abs=0.03)
    half = manifold_scores(real, torch.cat([fake[:, :1].abs(), fake[:, 1:]], 1))
    assert (half["precision"], half["recall"]) == pytest.approx((same["precision"], 0.5), abs=0.03)


@pytest.mark.parametrize("offset", [0, 1000])
def test_manifold_scores_match_prdc_in_chunks_too(sets, offset, monkeypatch):
    monkeypatch.setattr(metrics, "_DISTANCES_AT_ONCE", 300 * 7)
    real, fake = sets[0], sets[1][:250]
    expected = prdc.compute_prdc(real.double().numpy(), fake.double().numpy(), nearest_k=5)
    assert manifold_scores(real + offset, fake + offset, k=5) == pytest.approx(expected, abs=1e-3)


def test_scores_match_torch_fidelity(sets):
    fidelity, (real, fake) = import_torch_fidelity(), sets
    statistics = [fidelity.metric_fid.fid_features_to_statistics(features.double()) for features in sets]
    (fd,) = fidelity.metric_fid.fid_statistics_to_metric(*statistics, verbose=False).values()
    assert frechet_distance(Moments.of(real), Moments.of(fake)) == pytest.approx(fd, rel=1e-6)
    kid = fidelity.metric_kid.kid_features_to_metric(real, fake, kid_subset_size=300, kid_subsets=1, verbose=False)
    assert kernel_distance(real, fake) == pytest.approx(kid["kernel_inception_distance_mean"], rel=1e-4)
    score = fidelity.metric_isc.isc_features_to_metric(3 * real, splits=1)["inception_score_mean"]
    assert inception_score(3 * real, splits=1) == pytest.approx(score, rel=1e-6)


def test_copies_stand_out_from_new_samples():
    real, new = gaussian(500, 100, 0), gaussian(20, 100, 1)
    ratios, originals = copy_ratios(torch.cat([real[40:60] + 0.1 * new, new]), real)
    assert originals[:20].tolist() == [*range(40, 60)]
    assert ratios[:20].tolist() == pytest.approx([0.1 / math.sqrt(2)] * 20, abs=0.03)
    assert ratios[20:].min() > 0.9
