"""From training to `hfgen solve` and `hfgen eval`, with real networks."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import hfgen
from hfgen.cli import main
from hfgen.config.schema import validate
from hfgen.config.text import read_config
from hfgen.diffusionpde.method import DiffusionPDE
from hfgen.diffusionpde.physics import EQUATIONS
from hfgen.errors import UserError
from hfgen.method import Batch
from hfgen.runtime.randomness import SampleRandom
from support import runs
from support.data import put
from support.fields import MEAN, STD, fields, normalised, samples, save_to_disk

TINY = runs.ROOT / "tests/support/tiny/diffusionpde.yaml"
QUIET = {"train.threads": 1, "log.preview_every": 0, "log.trackers": []}
BRIEF = QUIET | {"run.dir": "run", "train.steps": 2, "train.batch_size": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Poisson's equation on 8×8, trained for seconds. Its Jacobian is far from that of the true denoiser."""
    settings = {"data.source": "builtin:poisson", "data.resolution": 8, "data.subset": 1024, "train.batch_size": 32}
    settings |= {"model.channels": 8, "model.channel_mult": [2], "train.steps": 300, "optim.lr": 1e-2}
    settings |= {"method.symmetries": "all", "run.dir": str(tmp_path_factory.mktemp("poisson"))}
    return str(hfgen.train("diffusionpde", "quickstart", QUIET | settings))


@pytest.fixture(scope="module")
def pipe(model):
    pipe = hfgen.AutoPipeline.from_pretrained(model)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture(scope="module")
def simulated():
    random = np.random.default_rng(0)
    return np.stack([EQUATIONS["poisson"].draw(random, (8, 8)) for _ in range(4000)])


def exact_posterior(simulated, nodes, values, noise):
    flat = simulated.reshape(len(simulated), -1)
    across = flat.T @ flat[:, nodes] / len(flat)
    gain = np.linalg.solve(across[nodes] + noise**2 * np.eye(len(nodes)), across.T).T
    return (gain @ values).reshape(2, 8, 8), np.sqrt((flat**2).mean(0) - (gain * across).sum(1)).reshape(2, 8, 8)


@pytest.mark.parametrize(("count", "noise", "steps"), [(16, 2e-4, 32), (64, 2e-5, 32), (64, 2e-5, 12)])
def test_the_default_sampler_is_stable_with_a_trained_network(pipe, simulated, count, noise, steps):
    """Sensors on the boundary, where the data does not vary, are what makes unguarded guidance diverge."""
    random = np.random.default_rng(1)
    nodes = random.choice(64, count, replace=False)
    values = simulated[0, 1].ravel()[nodes] + noise * random.standard_normal(count)
    mean, std = exact_posterior(simulated, 64 + nodes, values, noise)
    sensors = hfgen.Observation.points("u", *divmod(nodes, 8), values, noise)
    result = pipe(sensors, generator=pipe.generators(48, 0), num_inference_steps=steps)
    errors = [np.linalg.norm(result.mean[index] - mean[index]) / np.linalg.norm(mean[index]) for index in (0, 1)]
    width = np.linalg.norm(result.std[0]) / np.linalg.norm(std[0])
    assert errors[0] < 0.3 and errors[1] < 0.25 and 0.7 < width < 1.6


def test_the_pde_term_lowers_the_residual(pipe, simulated):
    sensors = hfgen.Observation.columns("u", [3], simulated[0, 1, :, [3]].T, 2e-4)
    options = {"sampler": "diffusionpde", "num_inference_steps": 50, "guidance_scale": {"u": 30}}
    drawn = [pipe(sensors, generator=pipe.generators(4, 0), pde_weight=weight, **options) for weight in (0, None)]
    without, default = (pipe.residual(torch.tensor(result.samples)).square().mean().sqrt() for result in drawn)
    assert default < 0.8 * without


def test_solve_writes_physical_fields_and_a_figure(model, pipe, capsys):
    table = put("wells.csv", "field;row;col;value\nu;3;4;0,004\nf;6;1;-0,3\n")
    arguments = ["solve", model, "--sensors", str(table), "--noise", "u=1e-4,f=0.01", "--seed", "2", "--steps", "12"]
    main([*arguments, "--num", "6", "--batch-size", "4", "--out", "out/wells.npz"])
    assert capsys.readouterr().out == "out/wells.npz\n"
    saved = np.load("out/wells.npz")
    assert saved["fields"].tolist() == ["f", "u"] and saved["samples"].shape == (6, 2, 8, 8)
    np.testing.assert_allclose(saved["samples"][:, 1, 3, 4], 0.004, atol=1e-3)
    np.testing.assert_allclose(saved["samples"][:, 0, 6, 1], -0.3, atol=0.05)
    np.testing.assert_allclose(
        [saved["mean"], saved["std"]], [saved["samples"].mean(0), saved["samples"].std(0, ddof=1)], atol=1e-6
    )
    assert len(Image.open("out/wells.png").getcolors(2**24)) > 200

    sensors = [hfgen.Observation.points("f", 6, 1, -0.3, 0.01), hfgen.Observation.points("u", 3, 4, 0.004, 1e-4)]
    again = pipe(sensors, generator=pipe.generators(2, 2), num_inference_steps=12)
    np.testing.assert_allclose(again.samples, saved["samples"][:2], atol=1e-4)

    put(table, "field,row,col,value\nu,3,4,0.004\nu,3,9,0.004\n")
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, "--out", "out/wells.npz"])
    assert "wells.csv, line 3" in capsys.readouterr().err
    assert np.array_equal(np.load("out/wells.npz")["samples"], saved["samples"])


def test_sample_draws_from_the_prior_and_the_card_runs(model, pipe, simulated):
    main(["sample", model, "--out", "prior", "--num", "64", "--steps", "12"])
    assert np.load("prior/fields.npz")["samples"].std((0, 2, 3)) == pytest.approx(simulated.std((0, 2, 3)), rel=0.25)
    exec(pipe.usage(), scope := {"pipe": pipe})
    assert scope["posterior"].std[1, 4, 4] < 0.2 * simulated[:, 1, 4, 4].std()


def test_eval_scores_held_out_fields_under_random_sensors(model, capsys):
    main(
        [
            "eval",
            model,
            "--data",
            "builtin:poisson",
            "--json",
            "--num",
            "16",
            "--steps",
            "12",
            "eval.cases=3",
            "eval.observed=f",
            "eval.block=2",
        ]
    )
    report = json.loads(capsys.readouterr().out)
    assert (report["cases"], report["count"], report["sensors"]) == (3, 16, 16)
    assert report["relative_error_u"] < 0.3 and report["coverage_f"] > 0.7
    assert report["residual_floor"] < 1e-5 < report["residual"]
    assert 0.6 < report["sensor_misfit_floor"] < 1.4 and report["sensor_misfit"] < 2


def test_symmetries_act_in_physical_units():
    settings = {"data.source": "builtin:poisson", "data.resolution": 8, "data.subset": 32, "data.field_mean": [1, 0.1]}
    settings = validate(DiffusionPDE.schema, read_config(TINY), settings, {"method.normalization_scale": 2})
    dataset = DiffusionPDE.open_data(settings.data)
    method = DiffusionPDE(settings.model_copy(update={"data": dataset.settings}), dataset.info)
    clean, pipe = torch.tensor(samples(dataset)), method.pipeline(dict(method.named_children()))
    z = method.normalised(method.augmented(Batch(clean, None, SampleRandom.at(0, torch.arange(32)))))
    changed = torch.stack(list(pipe.to_fields(z).values()), dim=1)
    assert z[:, 0].std() == pytest.approx(2, rel=0.2) and pipe.residual(changed).abs().max() < 1e-4
    assert ((changed - clean).abs().amax((1, 2, 3)) > 0.01).sum() > 24


@pytest.mark.parametrize(("arch", "precond"), [("ddpmpp", "vp"), ("ncsnpp", "ve"), ("adm", "edm"), ("dit", "edm")])
def test_published_data_trains_under_each_network_and_comes_back_in_its_units(arch, precond):
    settings = {"data.source": str(save_to_disk("data", {"data": normalised()}, MEAN, STD)), "data.resolution": [4, 6]}
    settings |= {
        "model.arch": arch,
        "method.precond": precond,
        "method.symmetries": "flip_rows",
        "log.preview_every": 2 * (arch == "adm"),
    }
    settings |= {"model.size": "xs", "model.patch_size": 2} if arch == "dit" else {}
    pipe = hfgen.AutoPipeline.from_pretrained(hfgen.train("diffusionpde", TINY, BRIEF | settings))
    assert (pipe.config.field_mean, pipe.config.field_std, pipe.config.precond["name"]) == (MEAN, STD, precond)
    result = pipe(sampler="gaussian", generator=pipe.generators(50, 0))
    assert np.unique(result.samples[:, 0]).tolist() == [3, 12] and result.mean[1].mean() == pytest.approx(
        0.006, abs=6e-4
    )
    assert pipe(num_inference_steps=3).samples.shape == (1, 2, 4, 6)
    assert arch != "adm" or Image.open("run/previews/step-00000002.png").mode == "RGB"


def test_fine_tuning_on_another_grid_keeps_the_weights_and_measures_the_data_anew(model, pipe):
    settings = {"run.init_from": model, "data.source": "builtin:darcy", "data.resolution": 12, "data.subset": 32}
    settings |= {"optim.lr": 1e-9, "data.validation": 4, "eval.every": 2}
    tuned = hfgen.AutoPipeline.from_pretrained(hfgen.train("diffusionpde", None, BRIEF | settings) / "best")
    torch.testing.assert_close(tuned.unet.state_dict(), pipe.unet.state_dict())
    assert tuned.sample_shape == (2, 12, 12) and tuned.config.field_mean[0] == pytest.approx(7.5, abs=0.2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method.symmetries": "negate"}, "negate is not a symmetry of darcy on 8×8. Valid here: flip_rows"),
        ({"data.source": "fine.npz"}, "all needs data.equation"),
        (
            {"data.source": "fine.npz", "data.equation": "darcy", "method.symmetries": "flip_rows"},
            "far edges. Valid here: transpose",
        ),
        ({"method.augment": 0.1}, "Unknown setting method.augment"),
        ({"data.mirror": True}, "Unknown setting data.mirror"),
    ],
)
def test_an_augmentation_that_breaks_the_equation_is_refused(settings, message):
    np.savez(
        "fine.npz",
        **dict(zip("au", samples(fields("builtin:darcy", resolution=16, subset=4)).swapaxes(0, 1), strict=True)),
    )
    with pytest.raises(UserError, match=message):
        hfgen.train("diffusionpde", TINY, BRIEF | settings)
    assert not Path("run").exists()
