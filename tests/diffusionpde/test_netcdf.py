"""NetCDF and Zarr: the CF conventions, series of files, levels and time."""

import json
import pickle
import shutil
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray

from hfgen.data.loader import Loader
from hfgen.diffusionpde.data import netcdf
from hfgen.diffusionpde.data.kind import KIND
from hfgen.errors import UserError
from support.data import put, shared_data
from support.fields import LAT, LON, SCIENCE, fields, samples, weather

EXPECTED = weather().t.values[:, None]


def write(files, **options):
    for name, data in files.items():
        Path("data", name).parent.mkdir(exist_ok=True)
        save = data.to_zarr if name.endswith("zarr") else data.to_netcdf
        save(Path("data", name), **options)
    return "data" if len(files) > 1 else f"data/{name}"


def numbers(dataset):
    """Of the frames in each sample."""
    return samples(dataset)[:, :, 0, 0].round().astype(int).tolist()


def packed(data, offset):
    data.t.encoding = {"dtype": "int16", "scale_factor": 1e-3, "add_offset": offset, "_FillValue": -32767}
    return data


def years(part):
    return weather().isel(time=part)


LAYOUTS = {
    "netcdf 4": lambda: write({"t.nc": weather()}),
    "netcdf 3": lambda: write({"t.nc": weather()}, engine="scipy"),
    "zarr 2": lambda: write({"t.zarr": weather()}, zarr_format=2, consolidated=False),
    "zarr 3 by any name": lambda: Path(write({"t.zarr": weather()}, consolidated=False)).rename("store"),
    "stores": lambda: write({"a.zarr": years(slice(9)), "b.zarr": years(slice(9, 20))}, consolidated=False),
    "time last": lambda: write({"t.nc": weather().transpose("lat", "lon", "time")}),
    "packed apart, named out of order": lambda: write(
        {"9.nc": packed(years(slice(9)), 3), "10.nc": packed(years(slice(9, 20)), 15)}
    ),
    "a frame to a file": lambda: write({f"{19 - day}.nc": years(day) for day in range(20)}),
    "with constants": lambda: write(
        {"t.nc": weather().assign(area=years(0).t.drop_vars("time")), "z.nc": years(0).drop_vars("time")}
    ),
    "zip": lambda: shutil.make_archive("all", "zip", Path(write({"t.nc": weather()})).parent),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_fields_with_their_grid(layout):
    source = str(LAYOUTS[layout]())
    dataset = pickle.loads(pickle.dumps(fields(source)))
    np.testing.assert_allclose(samples(dataset), EXPECTED, atol=1e-3)
    geometry = dataset.geometry
    assert (geometry.units, geometry.rows.values, geometry.cols.values) == (("K",), tuple(LAT), tuple(LON))
    assert geometry.wraps == (False, True) and geometry.step == 86400
    assert KIND.open(dataset.settings).settings == dataset.settings and (KIND.recognises(source) or layout == "zip")
    assert numbers(fields(source, frames=18)) == [list(range(start, start + 18)) for start in range(3)]


@pytest.mark.parametrize(
    ("name", "masked", "moments"),
    [(name, 0, (291.63, 1.435)) for name in ("classic.nc", "packed.nc", "packed.h5")]
    + [(name, 12, (291.81, 1.406)) for name in ("fill.h5", "land_1e20.npz", "land_nan.npz")],
)
def test_packing_and_fill_values_are_not_data(name, masked, moments):
    dataset = fields(shutil.copy(SCIENCE / name.replace("packed.h5", "packed.nc"), name))
    values = samples(dataset)
    assert values.shape == (24, 1, 8, 12) and np.isnan(values).sum() == 24 * masked
    assert (*dataset.settings.field_mean, *dataset.settings.field_std) == pytest.approx(moments, abs=5e-3)


def test_a_stated_scale_still_replaces_the_packing_of_hdf5():
    dataset = fields(shutil.copy(SCIENCE / "packed.nc", "packed.h5"), scale=0.001, offset=280)
    assert dataset.settings.field_mean == pytest.approx([291.63], abs=5e-3)


@pytest.mark.parametrize(
    ("stored", "attributes"),
    [
        (7, {"missing_value": 7}),
        (-5, {"valid_min": 0}),
        (900, {"valid_range": [0, 500]}),
        (-32767, {}),
        (3, {"_FillValue": 3}),
    ],
)
def test_plain_hdf5_follows_the_same_conventions(stored, attributes):
    values = np.random.default_rng(0).integers(100, 200, (20, 8, 12), np.int16)
    values[:, 2, 3] = stored
    with h5py.File("d.h5", "w") as file:
        file["p"] = values
        file["p"].attrs.update(attributes | {"scale_factor": 0.5, "add_offset": 1000.0, "units": "hPa"})
    dataset = fields("d.h5")
    np.testing.assert_array_equal(samples(dataset)[:, 0], np.where(values == stored, np.nan, 1000 + values / 2))
    assert dataset.geometry.units == ("hPa",)


def test_levels_members_and_files_by_variable():
    deep = xarray.concat([weather(), weather(EXPECTED[:, 0] + 100)], xarray.DataArray([500, 850], dims="level"))
    source = write({"t.nc": deep, "q.nc": weather(EXPECTED[:, 0] + 200, name="q", units="1")})
    assert fields(source).info.fields == ("q", "t_500", "t_850")
    assert numbers(fields(source, fields="t_850,q"))[3] == [103, 203]
    members = fields(write({"m.nc": deep.rename(level="member")}), frames=3, validation=4)
    assert members.info.count == 2 * 14 and numbers(members.validation) == [
        [16, 17, 18],
        [17, 18, 19],
        [116, 117, 118],
        [117, 118, 119],
    ]


def test_members_that_are_too_short_to_cut_are_held_out_whole():
    members = xarray.concat([weather(start=start).isel(time=[0, 1]).drop_vars("time") for start in (0, 10, 20)], "run")
    dataset = fields(write({"m.nc": members.assign_coords(time=[0, 1])}), frames=2, validation=1)
    assert (numbers(dataset), numbers(dataset.validation)) == ([[0, 1], [10, 11]], [[20, 21]])


def test_windows_cross_files_but_no_gap_in_time():
    source = write(
        {"a.nc": years([0, 1, 2]), "b.nc": years([3, 4, 7, 8]), "c.nc": weather(start=30).isel(time=[0, 1, 2])}
    )
    assert numbers(fields(source, frames=3)) == [[0, 1, 2], [1, 2, 3], [2, 3, 4], [30, 31, 32]]
    assert numbers(fields(source, crop="time=2000-01-05:2000-01")) == [[4], [7], [8]]
    assert numbers(fields(source, validation=2).validation) == [[31], [32]]


def test_a_crop_by_coordinates_crosses_the_seam():
    dataset = fields(write({"t.nc": weather()}), crop="longitude=-60:30,lat=12:15")
    assert (dataset.geometry.rows.values, dataset.geometry.cols.values) == ((15, 14, 13, 12), (-60, -30, 0, 30))
    np.testing.assert_allclose(samples(dataset), EXPECTED[:, :, 2:6][..., [10, 11, 0, 1]], rtol=1e-6)


def test_a_large_series_is_streamed_a_few_frames_at_a_time(monkeypatch):
    monkeypatch.setattr(netcdf, "_HELD_BYTES", 0)
    monkeypatch.setattr(netcdf, "_BLOCK_BYTES", 4 * 96 * 3)
    dataset = fields(write({"a.nc": years(slice(9)), "b.nc": years(slice(9, 20))}), frames=5, cache=False)
    assert dataset.source.streamed and max(block.size for block in dataset.source.blocks) == 4 * 96 * 9
    with Loader(dataset, 0, 4) as loader:
        epoch = np.concatenate([batch.samples for batch in islice(loader, 4)])[:, :, 0, 0].round()
    assert sorted(epoch.tolist()) == [list(range(start, start + 5)) for start in range(16)]


def test_netcdf_is_read_from_the_hub(hub):
    write({"a.nc": years(slice(9))}, engine="scipy"), write({"b.nc": years(slice(9, 20))})
    hub.add_dataset("them/weather", Path("data"))
    np.testing.assert_allclose(samples(fields("them/weather")), EXPECTED, rtol=1e-6)


def with_pickle():
    path = Path(write({"t.zarr": weather()}, zarr_format=2, consolidated=False), "time/.zarray")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"filters": [{"id": "pickle"}]}))
    return "data"


def with_link():
    with h5py.File(write({"t.nc": weather()}), "r+") as file:
        file["other"] = h5py.ExternalLink("other.nc", "t")
    return "data"


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (
            lambda: write({"a.nc": weather(), "b.nc": weather(start=20, units="degC")}),
            {},
            "differs in its units between a.nc and b.nc",
        ),
        (lambda: write({"a.nc": weather(), "b.nc": weather(start=20, lat=LAT[::-1])}), {}, "differs in its lat"),
        (lambda: write({"a.nc": weather(), "b.nc": weather(start=20, name="q")}), {}, "b.nc lacks the field t"),
        (lambda: write({"t.nc": weather().expand_dims(z=6)}), {}, "t in t.nc is a 3-D volume, .* data.fields=t_5"),
        (lambda: write({"t.nc": weather().isel(lat=0)}), {}, r"no field on a grid .* t\(time, lon\)"),
        (
            lambda: write({"t.nc": weather()}),
            {"frames": 21},
            "longer than any run of evenly spaced frames, which is 20",
        ),
        (
            lambda: write({"t.nc": weather()}),
            {"crop": "time=1990:1999"},
            "leaves no frames .* 2000-01-01 to 2000-01-20",
        ),
        (lambda: write({"t.nc": weather()}), {"crop": "lat=40:50"}, "no stretch of the 8 nodes of lat 17 to 10"),
        (lambda: write({"t.nc": weather()}), {"crop": "depth=0:5"}, "one range for each of the grid's two axes"),
        (lambda: write({"t.nc": weather()}), {"crop": "0,4,0,4"}, "0 is no range"),
        (lambda: put("t.nc", "not NetCDF"), {}, "Cannot read t.nc"),
        (with_pickle, {}, "the codec pickle, which is never run"),
        (with_link, {}, "other is stored in another file"),
    ],
)
def test_a_mistake_is_named(make, settings, message):
    with pytest.raises(UserError, match=message):
        fields(make(), **settings)


@pytest.mark.parametrize(
    ("name", "field", "shape", "moments", "masked"),
    [
        ("A1B_north_america", None, (240, 1, 37, 49), (286.478, 10.599), 0),
        ("E1_north_america", None, (240, 1, 37, 49), (286.036, 10.663), 0),
        ("ostia_monthly", None, (54, 1, 18, 432), (300.808, 1.978), 2055),
        ("test4", "t", (1, 2, 181, 360), (263.016, 17.371), 0),
        ("test4", "z", (1, 2, 181, 360), (33_657, 20_306), 0),
    ],
)
def test_public_files_have_their_documented_statistics(name, field, shape, moments, masked):
    values = samples(fields(shared_data(f"netcdf/{name}.nc"), fields=field)).astype(float)
    assert values.shape == shape and np.isnan(values[0]).sum() == masked
    assert (np.nanmean(values), np.nanstd(values)) == pytest.approx(moments, rel=3e-5, abs=6e-4)
