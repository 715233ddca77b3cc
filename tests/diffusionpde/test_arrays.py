"""Arrays without names for their axes: samples, frames, gaps, grids and equations."""

import h5py
import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

from hfgen.diffusionpde.data.kind import KIND
from hfgen.diffusionpde.geometry import Axis
from hfgen.diffusionpde.physics import EQUATIONS
from hfgen.errors import UserError
from support.fields import SCIENCE, A, U, fields, samples, smooth

FILM = np.arange(36.0).reshape(3, 12, 1, 1) + 1e-3 * smooth(1, (24, 24))
"""3 trajectories, whose frames hold their own numbers."""


def npz(**arrays):
    np.savez("data.npz", **arrays)
    return "data.npz"


def mat(**arrays):
    scipy.io.savemat("data.mat", arrays)
    return "data.mat"


def hdf5(arrays):
    with h5py.File("data.h5", "w") as file:
        file.update(arrays)
    return "data.h5"


def numbers(dataset):
    return samples(dataset)[:, :, 0, 0].round().astype(int).tolist()


@pytest.mark.parametrize(("save", "grid", "count"), [(mat, (16, 16), 25), (mat, (24, 16), 10), (npz, (16, 16), 16)])
def test_smooth_fields_show_which_axis_counts_the_samples(save, grid, count):
    values = smooth(count, grid)
    for stored in (values, np.moveaxis(values, 0, -1)):
        dataset = fields(save(k=stored))
        np.testing.assert_allclose(samples(dataset)[:, 0], values, rtol=1e-6)
        assert np.array_equal(samples(KIND.open(dataset.settings)), samples(dataset))


def test_rough_fields_with_their_samples_last_need_their_axes():
    with pytest.raises(UserError, match=r"it is \[12, 8, 50\]. Set data.axes to nhw or hwn"):
        fields(SCIENCE / "samples_last.mat")
    assert samples(fields(SCIENCE / "samples_last.mat", axes="hwn")).shape == (50, 2, 12, 8)


@pytest.mark.parametrize("axes", [None, "nthw", "nthwc"])
def test_the_wells_scalars_and_vectors_are_read_together(axes):
    with h5py.File(SCIENCE / "well.hdf5") as file:
        stored = np.concatenate([file["t0_fields/density"][()][..., None], file["t1_fields/velocity"]], axis=-1)
    stored = np.moveaxis(stored, -1, 2)
    chosen = fields(SCIENCE / "well.hdf5", fields="t0_fields/density_0,t1_fields/velocity_0_0", axes=axes)
    assert np.array_equal(samples(chosen), stored[:, 0, :2])
    frames = fields(SCIENCE / "well.hdf5", axes=axes)
    assert frames.info.fields == ("density", "velocity_0", "velocity_1")
    assert np.array_equal(samples(KIND.open(frames.settings)), stored.reshape(14, 3, 8, 24))
    windows = samples(fields(SCIENCE / "well.hdf5", frames=3, axes=axes))
    assert len(windows) == 10 and np.array_equal(windows[6], stored[1, 1:4].reshape(9, 8, 24))


@pytest.mark.parametrize(
    "write",
    [
        lambda: npz(u=FILM),
        lambda: mat(u=np.moveaxis(FILM, 1, -1)),
        lambda: hdf5({f"{index:04}/u": film[..., None] for index, film in enumerate(FILM)}),
        lambda: [np.savez(f"{index}.npz", u=film) for index, film in enumerate(FILM)] and "*.npz",
    ],
)
def test_every_window_is_a_sample_and_none_leaks(write):
    source = write()
    dataset = fields(source, frames=4)
    assert dataset.info.fields == ("u_0", "u_1", "u_2", "u_3")
    assert numbers(dataset) == [list(range(first, first + 4)) for first in range(36) if first % 12 <= 8]
    divided = fields(source, frames=4, validation=0.2)
    assert (np.max(numbers(divided)), np.min(numbers(divided.validation))) == (27, 28)
    assert (divided.info.count, divided.validation.info.count) == (19, 5)
    some = numbers(fields(source, frames=4, validation=0.2, subset=6))
    assert len(some) == 6 and np.max(some) <= 27


def test_a_field_without_time_is_in_every_frame():
    assert numbers(fields(npz(a=100 + FILM[:, 0], u=FILM), frames=2))[11] == [112, 12, 112, 13]


@pytest.mark.parametrize("fill", [np.nan, 1e20, 9.96921e36, -1e34, -999, -9999])
def test_nodes_that_are_always_missing_are_masked(fill):
    values = (290 + smooth(20)).astype(np.float32)
    values[:, :2, :3] = values[7, 5, 5] = values[9] = fill
    dataset = fields(npz(t=values, u=U))
    assert dataset.info.mask.sum((1, 2)).tolist() == [6, 0] and len(samples(dataset)) == 18
    assert dataset.settings.field_mean[0] == pytest.approx(290, abs=0.1)
    assert len(samples(fields("data.npz", mask="ever"))) == 19


def test_large_values_and_a_saved_runs_values_are_data():
    assert fields(npz(n=1e20 * np.exp(3 * smooth(20)))).settings.fill_values == []
    saved = {"fields": "u", "resolution": (8, 12), "field_mean": 0, "field_std": 1, "scale": 1, "offset": 0}
    dataset = fields(npz(u=np.where(A == 3, -999, U + 5)), **saved)
    assert samples(dataset).min() == -999 and not any(dataset.info.logged + dataset.info.by_node)


def test_any_size_is_reached_from_end_to_end():
    ramp = np.add.outer(np.linspace(0, 1, 21), np.linspace(0, 2, 21)) * np.arange(1, 4)[:, None, None]
    source = npz(a=np.where(ramp > 1.4, 12, 3), u=ramp)
    assert np.array_equal(samples(fields(source, resolution=5))[:, 1], ramp[:, ::5, ::5].astype(np.float32))
    odd = samples(fields(source, resolution=[8, 30]))
    np.testing.assert_allclose(odd[0, 1], np.add.outer(np.linspace(0, 1, 8), np.linspace(0, 2, 30)), rtol=1e-6)
    assert np.unique(odd[:, 0]).tolist() == [3, 12]
    np.testing.assert_allclose(
        samples(fields(source, crop="4:12,:-1", resolution=4))[:, 1], ramp[:, 4:12:2, :20:5], rtol=1e-6
    )


def test_coordinates_are_kept_where_their_order_is_known():
    lines = {"x": np.linspace(0, 1, 12), "y": np.linspace(0, 2, 8)}
    assert fields(npz(u=U, **lines)).geometry.describe() == "y 0 to 2, x 0 to 1"
    assert not fields(npz(u=U[:, :, :8], x=lines["y"], y=lines["y"])).geometry.has_coordinates
    published = hdf5(
        {"nu": A[..., :8], "tensor": U[:, None, :, :8], "x-coordinate": lines["y"], "y-coordinate": lines["y"]}
    )
    assert fields(published).geometry.rows.name == "x"


@given(st.floats(0, 11.99), st.integers(-2, 2), st.sampled_from([30, -30]), st.sampled_from([0, -180, 270]))
def test_a_longitude_is_found_in_any_convention(position, turns, step, first):
    axis = Axis.of("lon", (first + step * np.arange(12)) % 360)
    found = axis.locate(first + step * position + 360 * turns)
    assert found == pytest.approx(position, abs=2e-3) and axis.at(found) % 360 == pytest.approx(
        (first + step * found) % 360
    )


@pytest.mark.parametrize("name", EQUATIONS)
def test_the_equation_is_checked_against_the_data(name):
    random, equation = np.random.default_rng(0), EQUATIONS[name]
    solved = np.stack([equation.draw(random, (64, 64)) for _ in range(2)], axis=1)
    fitting = dict(zip(equation.fields, solved, strict=True))
    assert f"obeys {name}" in " ".join(fields(npz(**fitting), equation=name, resolution=16).source.notes)
    with pytest.raises(UserError, match=f"does not obey data.equation={name}"):
        fields(npz(**fitting | {equation.fields[-1]: -3 * solved[-1]}), equation=name)


def test_skew_and_a_fixed_pattern_are_found_and_said():
    noise = smooth(40)
    source = npz(
        k=np.exp(noise), rain=np.expm1(noise).clip(0), t=290 + noise + np.arange(12), u=noise, a=A.repeat(2, 0)
    )
    dataset = fields(source)
    assert (dataset.settings.log_fields, dataset.settings.node_fields) == (["k", "rain"], ["t"])
    assert "logarithm of k, rain" in dataset.source.notes[0] and "t node by node" in dataset.source.notes[1]
    assert not any(fields(source, log_fields="[]").info.logged)


@pytest.mark.parametrize(
    ("write", "settings", "message"),
    [
        (lambda: npz(u=U), {"log_fields": "u"}, "u goes down to -0.0.* no logarithm"),
        (lambda: npz(u=U), {"node_fields": "v"}, "there is no field v"),
        (lambda: npz(u=np.where(A == 3, np.nan, U)), {}, "20 of 20 frames .* have gaps .* data.mask=ever"),
        (lambda: npz(u=FILM[:, :3]), {"frames": 2}, "whether the axis of 3 in the field u .* is time"),
        (lambda: npz(u=np.ones((3, 9, 9, 9))), {}, "no 3-D volumes"),
        (lambda: hdf5({"t0_fields/p": np.ones((2, 3, 8, 8, 8))}), {}, "t0_fields/p in data.h5 is a 3-D volume"),
        (
            lambda: hdf5({"p": np.ones((2, 3, 8, 8, 8)), "z-coordinate": np.arange(8)}),
            {},
            "p in data.h5 is a 3-D volume",
        ),
    ],
)
def test_a_mistake_is_named(write, settings, message):
    with pytest.raises(UserError, match=message):
        fields(write(), **settings)
