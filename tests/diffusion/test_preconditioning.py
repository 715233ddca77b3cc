import math

import pytest
import torch

from hfgen.diffusion.schedulers.preconditioning import EDM, VE, VP, preconditioning
from hfgen.runtime.randomness import SampleRandom
from support import reference

FACTS = reference.FACTS["preconditioning"]


@pytest.mark.parametrize("name", ["vp", "ve", "edm"])
def test_coefficients_and_weights_match_the_reference(name):
    precond, sigma = preconditioning(name), torch.tensor(FACTS["sigma"])
    ours = precond.coefficients(sigma)._asdict() | {"loss_weight": precond.loss_weight(sigma)}
    for key, values in ours.items():
        first = 2 if (name, key) == ("vp", "c_noise") else 0  # the reference loses digits at its two smallest σ
        assert values.tolist()[first:] == pytest.approx(FACTS[name][key][first:], rel=1e-5, abs=1e-7)


def test_vp_time_inverts_sigma_down_to_the_smallest_level():
    t = torch.logspace(-5, 0, 20)
    torch.testing.assert_close(VP().time(VP().sigma(t)), t, rtol=1e-5, atol=0)
    assert VP().sigma_range == pytest.approx((0.0010005, 152.167), rel=1e-5)


@pytest.mark.parametrize("name", reference.NETWORKS[:4])
def test_loss_matches_the_reference(name):
    pipe, v = reference.pipeline(name), reference.vectors(name)
    inputs = v["loss_clean"], v["loss_noisy"], v["loss_sigma"], v.get("heun_class_labels")
    assert reference.error(pipe.preconditioning.loss(pipe.unet, *inputs), v["loss"]) < 1e-4


@pytest.mark.parametrize(
    ("precond", "transform", "mean", "std"),
    [
        (EDM(), torch.log, -1.2, 1.2),
        (VE(), torch.log, math.log(0.02 * 100) / 2, math.log(100 / 0.02) / 12**0.5),
        (VP(), VP().time, 0.5, 1 / 12**0.5),
    ],
)
def test_training_noise_levels(precond, transform, mean, std):
    values = transform(precond.draw_sigma(SampleRandom.at(0, torch.arange(100_000))))
    assert (values.mean().item(), values.std().item()) == pytest.approx((mean, std), abs=0.01 * std)
