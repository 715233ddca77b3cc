import json

import numpy as np
import pytest
import torch

import hfgen
from hfgen.diffusionpde.metrics import ENSEMBLE_METRICS, coverage, leave_one_out_coverage
from hfgen.errors import UserError
from support.fields import save_to_disk
from support.known_answer import draw, exact_pipeline

NOISE = 2e-4
SENSORS = np.random.default_rng(0).integers(0, 16, (24, 2))


@pytest.fixture(scope="module")
def pipe():
    return exact_pipeline("gaussian")


def physical(pipe, count, seed):
    return torch.stack(list(pipe.to_fields(draw("gaussian", count, seed)).values()), dim=1).numpy()


def write_cases(pipe, observe, metadata):
    """Two cases, each with 100 exact posterior samples of f, by Matheron's rule."""
    pool = physical(pipe, 4000, seed=1).astype(float)
    seen = observe(pool[:, 1]).reshape(len(pool), -1)
    gain = np.linalg.solve(
        seen.T @ seen + len(pool) * NOISE**2 * np.eye(seen.shape[1]), seen.T @ pool[:, 0].reshape(-1, 256)
    )
    for case, split in enumerate(["validation", "test"]):
        misfit = seen[case] - seen[100:200] + NOISE * np.random.default_rng(case).standard_normal(seen[100:200].shape)
        row = {"a_ref": pool[case, 0], "u_ref": pool[case, 1], "metadata": metadata(pool[case, 1])}
        row |= {
            "posterior_samples_a": pool[100:200, 0] + (misfit @ gain).reshape(-1, 16, 16),
            "posterior_weights": np.full(100, 3.0),
        }
        save_to_disk(f"bench/PosteriorDataset_hf/Poisson/{split}", {name: [value] for name, value in row.items()})
    save_to_disk("bench/PDEFieldDataset_hf/Poisson", {"a": pool[:4, 0], "u": pool[:4, 1]})


def block_means(u):
    return u.reshape(-1, 4, 4, 4, 4).mean((2, 4))


@pytest.mark.parametrize(
    ("observe", "metadata"),
    [
        (lambda u: u[:, *SENSORS.T], lambda u: {"sensor_coords": SENSORS.tolist()}),
        (block_means, lambda u: json.dumps({"obs_u_channel0": block_means(u)[0].tolist()})),
    ],
)
def test_an_exact_prior_scores_at_the_floor_on_cases_in_posteriorbenchs_layout(pipe, observe, metadata):
    write_cases(pipe, observe, metadata)
    settings = {"data.name": "Poisson", "eval.noise": NOISE}
    report = hfgen.evaluate(pipe, "bench", overrides=settings).report()
    assert (report["cases"], report["count"]) == (2, 100)
    for name in [*ENSEMBLE_METRICS[:4], "relative_error_f", "coverage_f"]:
        assert report[name] == pytest.approx(report[f"{name}_floor"], rel=0.3), name
    vague = hfgen.evaluate(
        pipe, "bench", "mmd", overrides=settings | {"eval.noise": 0.1, "eval.sampler": "gaussian", "eval.cases": 1}
    )
    assert list(vague.scores) == ["mmd", "mmd_floor"] and vague.scores["mmd"] > 2 * vague.scores["mmd_floor"]


def test_held_out_fields_are_matched_by_name_and_are_covered(pipe):
    f, u = physical(pipe, 20, seed=2).swapaxes(0, 1)
    np.savez("held.npz", u_test=u, f_test=f, u_train=0 * u, f_train=f)
    settings = {"eval.sampler": "gaussian", "eval.columns": 2, "eval.observed": "f,u", "eval.noise": "0.05,1e-4"}
    result = hfgen.evaluate(pipe, "held.npz", overrides=settings)
    assert (result.reference_count, result.facts["sensors"]) == (20, 64)
    assert result.scores["coverage_f"] == pytest.approx(0.9, abs=0.04)
    assert result.scores["sensor_misfit"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metrics": "mmd"}, "mmd compare with reference posteriors"),
        ({"metrics": "fd"}, "Unknown metric fd"),
        ({"metrics": "residual"}, "has no residual"),
        ({"features": "pixels"}, "without features"),
        ({"overrides": {"eval.observed": "p"}}, "no field p"),
        ({"overrides": {"eval.sensors": 300}}, "more than a 16×16 grid has"),
        ({"overrides": {"data.fields": "u"}}, "The model has the fields f, u"),
    ],
)
def test_a_mistake_is_named(pipe, arguments, message):
    np.savez("held.npz", **dict(zip("fu", physical(pipe, 2, seed=2).swapaxes(0, 1), strict=True)))
    with pytest.raises(UserError, match=message):
        hfgen.evaluate(pipe, "held.npz", **arguments)


def test_the_floor_of_the_coverage_leaves_each_sample_out():
    samples = np.random.default_rng(0).standard_normal((6, 30, 30))
    assert leave_one_out_coverage(samples) == pytest.approx(
        np.mean([coverage(np.delete(samples, i, 0), samples[i]) for i in range(6)])
    )
