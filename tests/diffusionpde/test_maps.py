"""Masks, logarithms, coordinates and units, from training to results."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray
from scipy import stats

import hfgen
from hfgen import Observation
from hfgen.cli import main
from hfgen.diffusionpde import figures
from hfgen.diffusionpde.metrics import crps
from hfgen.errors import UserError
from support import runs
from support.data import put
from support.fields import LAT, LON, smooth, untrained, weather

LAND = np.zeros((8, 12), bool)
LAND[:3, :4] = True
PATTERN = 300 - 2 * LAT[:, None] + np.zeros(12)


def sea(count, seed=0):
    return np.where(LAND, np.nan, PATTERN + smooth(count, seed=seed))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sea")
    weather(sea(300)).to_netcdf(folder / "sea.nc", encoding={"t": {"_FillValue": 1e20}})
    settings = {
        "data.source": folder / "sea.nc",
        "data.resolution": None,
        "data.subset": None,
        "run.dir": folder / "run",
    }
    settings |= {"method.symmetries": [], "method.covariance_rank": 64, "train.steps": 3, "train.batch_size": 4}
    settings |= {"train.threads": 1, "log.trackers": [], "log.preview_every": 0, "sampler.steps": 12}
    return str(hfgen.train("diffusionpde", runs.tiny_config("diffusionpde"), settings))


def test_stations_become_a_map_with_coordinates_and_units(model, capsys):
    put("stations.csv", "lat,lon,t (degC)\n12.5,-45,3.5\n14,120,-2\n11,60,\n")
    main(["solve", model, "--sensors", "stations.csv", "--noise", "0.05", "--num", "32", "--out", "map.nc"])
    assert "t: 2 sensors by lat and lon" in capsys.readouterr().err
    result = xarray.load_dataset("map.nc")
    assert (
        result.t.dims == ("sample", "lat", "lon") and result.t_std.units == "K" and result.lat.units == "degrees_north"
    )
    assert np.array_equal(result.lat, LAT) and np.array_equal(result.lon, LON)
    assert all(np.array_equal(np.isnan(values), LAND) for values in (result.t_mean, result.t_std, result.t[0]))
    at_station = result.t.interp(lat=12.5, lon=315)
    assert (at_station.mean(), at_station.std()) == pytest.approx((276.65, 0.05), abs=0.03)
    pipe = hfgen.AutoPipeline.from_pretrained(model)
    np.testing.assert_allclose(pipe.locate(latitude=12.5, lon=-45), (4.5, 10.5))
    exec(pipe.usage(), {"pipe": pipe})


def test_north_is_up_and_the_axes_have_units(model, monkeypatch):
    monkeypatch.setattr(figures._Sheet, "rendered", lambda sheet: sheet.figure)
    pipe = hfgen.AutoPipeline.from_pretrained(model)
    panels = figures.draw_posterior(pipe, pipe(sampler="gaussian", batch_size=3), []).axes
    assert panels[0].get_ylim() == (9.5, 17.5)
    assert {"lat (°N)", "K"} <= {panel.get_ylabel() for panel in panels}


def test_the_loss_starts_at_the_gaussians_and_ignores_the_land(model):
    pipe = hfgen.AutoPipeline.from_pretrained(model)
    clean = 0.5 * pipe.covariance.nodes.standardise(torch.tensor(sea(200, seed=1)[:, None]).float())
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    pipe.unet.requires_grad_(False)
    denoised = pipe.denoise(clean + noise, 1.0)
    assert (
        torch.equal(denoised, pipe.denoise(clean + noise + 9 * torch.tensor(LAND), 1.0))
        and not denoised.numpy()[..., LAND].any()
    )
    error = (denoised - clean)[..., torch.tensor(~LAND)].square().mean().sqrt()
    assert error.item() == pytest.approx(pipe.covariance.error(torch.tensor(1.0)).item(), rel=0.1) and error < 0.3
    with pytest.raises(UserError, match="row 1, col 1 is on a masked node"):
        pipe(Observation.points("t", 1, 1, 270, 0.1))


def test_eval_scores_other_files_in_kelvin_beside_the_baselines(model, capsys):
    """The test file runs from south to north, and its longitudes from −180."""
    flipped = weather(sea(40, seed=1)).isel(lat=slice(None, None, -1)).roll(lon=6, roll_coords=True)
    flipped.assign_coords(lon=LON - 180).to_netcdf("other.nc")
    main(["eval", model, "--data", "other.nc", "--json", "--num", "12", "eval.cases=4", "eval.noise=0.1"])
    report = json.loads(capsys.readouterr().out)
    assert report["units"] == {"t": "K"} and report["rmse_t_climatology"] == pytest.approx(1, abs=0.25)
    assert report["rmse_t"] == pytest.approx(report["rmse_t_gaussian"], rel=0.25) and report["rmse_t"] < 0.5
    assert (
        report["crps_t"] == pytest.approx(report["rmse_t"] / np.sqrt(np.pi), rel=0.2)
        and 0.8 < report["coverage_t"] < 0.97
    )
    for other, message in [
        (weather(sea(4), units="degC"), "is in degC"),
        (weather(sea(4), lat=LAT + 3), "model's grid is lat 17"),
    ]:
        other.to_netcdf("other.nc")
        with pytest.raises(UserError, match=message):
            hfgen.evaluate(model, "other.nc")


def test_crps_is_that_of_a_gaussian_however_few_the_samples():
    exact = 1 * (2 * stats.norm.cdf(1) - 1) + 2 * stats.norm.pdf(1) - 1 / np.sqrt(np.pi)
    assert crps(np.random.default_rng(0).standard_normal((3, 50_000)), np.ones(50_000)) == pytest.approx(
        exact, rel=0.01
    )


@pytest.mark.parametrize(("value", "noise"), [(5, 0.05), (0.5, 0.5), (-0.2, 0.3), (3, 100)])
def test_a_log_normal_field_stays_positive_and_has_its_exact_posterior(value, noise):
    logs = 1.5 * np.random.default_rng(0).standard_normal((2000, 4, 4))
    np.savez("k.npz", k=np.exp(logs))
    pipe = untrained("k.npz")
    drawn = pipe(
        Observation.points("k", 1, 2, value, noise), 2000, "gaussian", generator=torch.Generator().manual_seed(0)
    ).samples
    t = np.linspace(-9, 9, 20_001)
    weights = stats.norm.pdf(t, 0, 1.5) * stats.norm.pdf(value, np.exp(t), noise)
    mean = np.average(t, weights=weights)
    std, found = np.sqrt(np.average((t - mean) ** 2, weights=weights)), np.log(drawn[:, 0, 1, 2])
    assert drawn.min() > 0 and (found.mean(), found.std()) == pytest.approx((mean, std), abs=0.1 * std)


def test_rain_is_never_negative_and_a_block_mean_of_it_is_met():
    np.savez("rain.npz", rain=np.expm1(1.5 * smooth(200)).clip(0))
    pipe = untrained("rain.npz")
    result = pipe(
        Observation.block_means("rain", 2, [[3.0]], 0.1), generator=pipe.generators(4, 0), num_inference_steps=12
    )
    assert result.samples.min() == 0 and result.mean[0, :2, :2].mean() == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize("options", [{"num_inference_steps": 32}, {"sampler": "gaussian"}])
def test_a_fine_noise_is_met(model, options):
    pipe = hfgen.AutoPipeline.from_pretrained(model)
    result = pipe(
        Observation.points("t", [5, 7], [5, 9], [276, 281], [3e-4, 0.2]), generator=pipe.generators(48, 0), **options
    )
    assert result.std[0, [5, 7], [5, 9]] == pytest.approx([3e-4, 0.2], rel=0.3)


def test_a_forecast_is_a_posterior():
    """The weather moves east by a node a day, and fades into new weather."""
    frames, fresh = [smooth(1)[0]], smooth(600, seed=1)
    for new in fresh:
        frames.append(0.95 * np.roll(frames[-1], 1, axis=1) + 0.31 * new)
    weather(np.array(frames[:-1])).to_netcdf("drift.nc")
    pipe = untrained("drift.nc", frames=2)
    posterior = pipe(Observation.nodes("t_0", frames[-1], 0.01), sampler="gaussian", generator=pipe.generators(100, 0))
    forecast = pipe.to_xarray(posterior).sel(frame=1)
    assert np.std(forecast.t_mean - 0.95 * np.roll(frames[-1], 1, axis=1)) < 0.2
    assert forecast.t_std.mean() == pytest.approx(0.31, abs=0.1)


def test_a_symmetry_must_keep_the_mask(model):
    source = Path(model).with_name("sea.nc")
    with pytest.raises(UserError, match=r"flip_rows is not a symmetry .* with its mask"):
        hfgen.train("diffusionpde", None, {"data.source": source, "method.symmetries": "flip_rows"}, dry_run=True)
