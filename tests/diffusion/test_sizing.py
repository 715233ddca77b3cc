import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import hfgen
from hfgen.cli import main
from hfgen.config.schema import validate
from hfgen.diffusion.preconditioning import SamplePrecond
from hfgen.runtime.randomness import SampleRandom
from support import paths, runs


def recorded(method, images, **changes):
    hfgen.train(method, None, paths.QUIET | {"train.steps": 1, "model.channels": 8} | changes, data=images)
    return json.loads(Path("run/run.json").read_text())["settings"]


@pytest.mark.parametrize("method", ["edm", "edm2"])
@pytest.mark.parametrize(("spread", "sigma_data"), [(102, 0.8), (0, 0.05)])
def test_sigma_data_is_measured(method, spread, sigma_data):
    images = np.full((16, 8, 8), 125, np.uint8)
    images[:, :4], images[:, 4:] = 125 + spread, 125 - spread
    assert recorded(method, images)["method.sigma_data"] == sigma_data
    assert hfgen.AutoPipeline.from_pretrained("run").preconditioning.sigma_data == sigma_data


def test_the_noise_levels_rise_with_the_contrast_and_the_side():
    def p_mean(side, std):
        return hfgen.EDM.suggest(hfgen.DataInfo(100, (3, side, side), (), std=std), None)["method.p_mean"]

    assert p_mean(16, 0.5) < p_mean(32, 0.5) == 0.3 < p_mean(32, 1) == p_mean(64, 0.5)


@pytest.mark.parametrize("kind", [hfgen.EDM, hfgen.EDM2])
def test_the_noise_levels_fall_to_the_papers_as_a_run_goes_on(kind):
    data = hfgen.DataInfo(100, (3, 32, 32), (), std=0.5)
    method = kind(validate(kind.schema, kind.suggest(data, None), {"model.channels": 8}), data)

    def mean(samples):
        method.before_step(hfgen.Progress(0, samples, 0))
        return method.draw_sigma(SampleRandom.at(0, torch.arange(50_000))).log().mean().item()

    assert list(map(mean, (0, 2e4, 2e6, 2e8, 2e9))) == pytest.approx([0.3, 0.3, -0.45, -1.2, -1.2], abs=0.02)
    method.eval()
    assert mean(2e8) == pytest.approx(0.3, abs=0.02)  # so that validation losses compare


def test_the_sample_preconditioning_is_a_flows():
    precond, sigma = SamplePrecond(), torch.tensor([0.001, 0.25, 1, 4, 1000])
    assert precond.coefficients(sigma).c_noise.tolist() == pytest.approx([0, 2, 5, 8, 10])
    assert precond.predict_x0(lambda x, time: x, torch.ones(5), sigma)[2] == pytest.approx(math.sqrt(0.5))
    t = sigma / (1 + sigma)
    torch.testing.assert_close(precond.loss_weight(sigma), 4 / t.clamp(min=0.2) ** 2)


def test_the_quickstart_resumes_exactly_samples_in_k_calls_and_converts_to_one_step(monkeypatch):
    settings = paths.QUIET | {"data.resolution": 8, "optim.schedule": "constant", "optim.warmup": 0}
    for folder, steps in (("whole", 4), ("run", 2), ("run", 4)):
        hfgen.train("edm", None, settings | {"run.dir": folder, "train.steps": steps})
    runs.assert_identical("run", "whole")
    assert any(key.endswith(".momentum") for key in runs.state())

    calls, forward = [], hfgen.EDMUNet.forward
    monkeypatch.setattr(hfgen.EDMUNet, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    for options, expected in (([], 10), (["--steps", "7"], 7), (["--solver", "heun", "--steps", "7"], 13)):
        calls.clear()
        main(["sample", "run", "--out", "samples.npz", "--num", "1", *options])
        assert len(calls) == expected

    hfgen.train("tbsm", None, paths.QUIET | {"run.dir": "one", "run.init_from": "run", "optim.lr": 1e-12})
    source, converted = map(hfgen.AutoPipeline.from_pretrained, ("run", "one"))
    x = torch.randn(2, 1, 8, 8)
    torch.testing.assert_close(converted.denoise(x / 4, 0.75, [1, 2]), source.denoise(x, 3, [1, 2]))
