import math
from types import SimpleNamespace

import pytest
import torch

from hfgen import EDM, Batch, DataInfo
from hfgen.config.schema import validate
from hfgen.diffusion.preconditioning import EDMPrecond, VEPrecond, VPPrecond, preconditioning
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
    torch.testing.assert_close(VPPrecond().time(VPPrecond().sigma(t)), t, rtol=1e-5, atol=0)
    assert VPPrecond().sigma_range == pytest.approx((0.0010005, 152.167), rel=1e-5)


@pytest.mark.parametrize("name", reference.NETWORKS[:4])
def test_loss_matches_the_reference(name):
    pipe, v = reference.pipeline(name), reference.vectors(name)
    shape, sigma = v["loss_clean"].shape[1:], v["loss_sigma"]
    settings = validate(EDM.schema, {"method.augment": 0, "model.channels": 4, "model.num_blocks": 0})
    method = EDM(settings, DataInfo(1, shape, ()))
    method.unet, method.precond, method.draw_sigma = pipe.unet, pipe.preconditioning, lambda _: sigma
    noise = SimpleNamespace(normal=lambda *_: (v["loss_noisy"] - v["loss_clean"]) / sigma[:, None, None, None])
    objective, _ = method.loss(Batch(v["loss_clean"], v.get("heun_class_labels"), noise))
    assert objective.item() == pytest.approx(v["loss"].sum().item() / len(sigma), rel=1e-4)
    denoised = pipe.denoiser(v["loss_noisy"], sigma, labels=v.get("heun_class_labels"))
    elements = method.loss_weight(sigma[:, None, None, None]) * (denoised - v["loss_clean"]).square()
    assert reference.error(elements, v["loss"]) < 1e-4


@pytest.mark.parametrize(
    ("precond", "transform", "mean", "std"),
    [
        (EDMPrecond(), torch.log, -1.2, 1.2),
        (VEPrecond(), torch.log, math.log(0.02 * 100) / 2, math.log(100 / 0.02) / 12**0.5),
        (VPPrecond(), VPPrecond().time, 0.5, 1 / 12**0.5),
    ],
)
def test_training_noise_levels(precond, transform, mean, std):
    values = transform(precond.draw_sigma(SampleRandom.at(0, torch.arange(100_000))))
    assert (values.mean().item(), values.std().item()) == pytest.approx((mean, std), abs=0.01 * std)
