import numpy as np
import pytest
import torch

from hfgen.belfusion import metrics
from hfgen.evaluation.metrics import Moments, frechet_distance
from support.motion import reference

VALUES = {name: torch.from_numpy(value) for name, value in reference().items()}
PREDICTIONS, TARGET, SETS = VALUES["predictions"].double(), VALUES["target"].double(), VALUES["mm_mask"].bool()


def assert_matches(ours, name):
    np.testing.assert_allclose(ours, VALUES[name], rtol=1e-5, atol=1e-7)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(metrics, "_CHUNK", 2)


def test_accuracy_matches_the_reference_window_by_window():
    ade, fde = metrics.displacement_errors(PREDICTIONS, TARGET)
    pairs = [metrics.multimodal_errors(own, TARGET[members]) for own, members in zip(PREDICTIONS, SETS, strict=True)]
    for name, values in zip(("ade", "fde", "mmade", "mmfde"), (ade, fde, *torch.tensor(pairs).T), strict=True):
        assert_matches(values, f"{name}_per_window")


def test_diversity_matches_the_reference():
    assert_matches([metrics.diversity(own) for own in PREDICTIONS], "apd_per_window")
    assert_matches([metrics.diversity(TARGET[members]) for members in SETS], "gt_apd")


def test_cmd_matches_the_reference_by_class_and_as_one():
    speeds = metrics.speeds(PREDICTIONS).mean(1), metrics.speeds(TARGET)
    assert_matches(metrics.cumulative_motion_distance(*speeds, VALUES["classes"]), "cmd")
    assert_matches(metrics.cumulative_motion_distance(*speeds, torch.zeros(16)), "cmd_single_class")


def test_limb_errors_match_the_reference():
    for name, values in metrics.limb_errors(PREDICTIONS, TARGET, VALUES["limbs"].tolist()).items():
        assert_matches(values, f"{name}_per_window")


def test_the_frechet_distance_matches_the_reference():
    real, generated = (Moments.of(VALUES[f"fid_features_{kind}"]) for kind in ("real", "generated"))
    assert_matches(frechet_distance(real, generated), "fid")


def test_kinetic_features_of_a_steady_glide():
    glide = torch.tensor([0.3, 0, 0.4]) * torch.tensor([-1.0, 0, 1])[:, None] + torch.tensor([0, 1.2, 0])
    features = metrics.kinetic_features(glide[None, :, None], fps=10)
    torch.testing.assert_close(features, torch.tensor([[1.2, (1.3 + 1.2 + 1.3) / 3, 5, 0]]))
