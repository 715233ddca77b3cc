import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from hfgen.data.warp import gather_bilinearly
from hfgen.runtime.randomness import SampleRandom
from hfgen.stylegan2.ada import Augmentation, Draw, band_filters
from hfgen.stylegan2.settings import AUGMENT_PIPELINES, TRANSFORMS
from support import reference

V = load_file(reference.FOLDER.with_name("stylegan2") / "ada.safetensors")


def drawn(count, p, transforms=TRANSFORMS, shape=(3, 8, 8)):
    return Augmentation.draw(SampleRandom.at(0, torch.arange(count)), p, transforms, shape)


@pytest.mark.parametrize("pipeline", ["blit", "geom", "color", "filter", "cutout", "bgc"])
def test_pipelines_match_the_reference(pipeline):
    for q, expected in zip(V["q"], V[pipeline], strict=True):
        draw = Draw(torch.ones(4, 2), q.expand(4, 2), (2 * q - 1).erfinv().expand(4, 2))
        once = draw._replace(applied=torch.eye(4)[:, :1].expand(4, 2))
        draws = {name: once if name == "rotate" else draw for name in AUGMENT_PIPELINES[pipeline]}
        assert reference.error(Augmentation(draws)(V["input"]), expected) < 1e-4


def test_the_bands_match_the_reference():
    assert reference.error(torch.tensor(band_filters()).float(), V["filter_bank"]) < 1e-6


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_nothing_changes_at_probability_zero(channels):
    images = torch.randn(2, channels, 8, 8, generator=torch.manual_seed(0))
    assert reference.error(drawn(2, 0, shape=images.shape[1:])(images), images) < 1e-4


def test_each_transform_is_applied_with_probability_p():
    draws = drawn(20_000, torch.tensor(0.3), shape=(1,)).draws
    rates = {name: float(draw.applied[: 2 if name == "rotate" else 1].amax(0).mean()) for name, draw in draws.items()}
    assert rates == pytest.approx(dict.fromkeys(TRANSFORMS, 0.3), abs=0.012)
    noisy = drawn(2000, 1, ["noise"])(torch.zeros(2000, 3, 8, 8))
    assert noisy.std() == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("deterministic", [False, True])
def test_first_and_second_derivatives_are_those_of_the_matrix(deterministic):
    augment = drawn(1, 1, AUGMENT_PIPELINES["bg"])
    matrix = torch.cat([augment(pixel.reshape(1, 1, 4, 4)).reshape(1, 16) for pixel in torch.eye(16)]).T
    x = torch.randn(16, generator=torch.manual_seed(0), requires_grad=True)

    def derivatives(function):
        (first,) = torch.autograd.grad(function(x).pow(3).sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)[0]

    torch.use_deterministic_algorithms(deterministic)
    try:
        found = derivatives(lambda x: augment(x.reshape(1, 1, 4, 4)))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(found, derivatives(matrix.mv), rtol=1e-3, atol=1e-3)


def test_gathering_equals_grid_sample():
    torch.manual_seed(0)
    images, grid = torch.randn(2, 3, 5, 7), torch.randn(2, 4, 6, 2)
    torch.testing.assert_close(gather_bilinearly(images, grid), F.grid_sample(images, grid, align_corners=False))
