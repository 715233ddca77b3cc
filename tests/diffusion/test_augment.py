import pytest
import torch

from hfgen.diffusion.augment import Augmentation
from hfgen.runtime.randomness import SampleRandom
from support import reference


def test_images_and_labels_match_the_reference():
    v = reference.vectors("augment")
    augmentation = Augmentation(*v["draws"].T)
    assert reference.error(augmentation(v["images"]), v["augmented"]) < 1e-5
    assert reference.error(augmentation.labels, v["augment_labels"]) < 1e-6


def test_closed_gates_change_nothing_even_under_autocast():
    images, nothing = reference.vectors("augment")["images"], Augmentation(*torch.zeros(8, 6))
    with torch.autocast("cpu", torch.bfloat16):
        assert reference.error(nothing(images), images) < 1e-5
    assert not nothing.labels.any()


def test_each_transform_applies_as_often_as_stated():
    drawn = Augmentation.draw(SampleRandom.at(0, torch.arange(100_000)), 0.2)
    rates = [(values != 0).float().mean().item() for values in drawn]
    assert rates == pytest.approx([0.5, 0.1, 0.2, 0.2, 0.2, 0.1, 0.2, 0.2], abs=0.005)
    assert torch.equal(drawn.shift_x != 0, drawn.shift_y != 0)
    assert drawn.zoom[drawn.zoom != 0].std().item() == pytest.approx(1, abs=0.02)
    assert drawn.rotation.abs().max().item() == pytest.approx(torch.pi, abs=0.01)
