import json

import numpy as np
import pytest

from hfgen.diffusionpde import metrics
from hfgen.diffusionpde.metrics import Ensemble
from support.known_answer import FOLDER

INPUTS = dict(np.load(FOLDER / "metric_inputs.npz"))
CASES = json.loads((FOLDER / "metric_values.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_the_five_metrics_match_posteriorbench(case, monkeypatch):
    monkeypatch.setattr(metrics, "_CHUNK", 8)
    ours, theirs = (Ensemble.of(INPUTS[f"{case}_{side}"], INPUTS[f"{case}_{side}_weights"]) for side in ("pred", "ref"))
    scores = metrics.compare(ours, theirs, CASES[case]["swd_std"] or 1)
    expected = dict(zip(metrics.ENSEMBLE_METRICS, CASES[case]["expected"].values(), strict=True))
    assert scores == pytest.approx(expected, abs=1e-6 if case == "identical" else 1e-8)


def test_the_floor_is_what_a_second_exact_ensemble_scores():
    random = np.random.default_rng(0)

    def exact(count, weights=None):
        return Ensemble.of(1 + random.standard_normal((count, 8, 8)), weights)

    weights = random.random(100)
    scores = [metrics.compare(exact(50), exact(100, weights)) for _ in range(4)]
    floor = metrics.sampling_floor(exact(100, weights), 50, 1, seed=0)
    for name in ("mean_error", "std_error", "mmd", "swd"):
        assert floor[name] == pytest.approx(np.mean([score[name] for score in scores]), rel=0.2)
