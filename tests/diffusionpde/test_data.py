import json
import pickle
import shutil
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import torch

from hfgen.data.loader import Loader
from hfgen.data.report import inspect
from hfgen.data.scan import Scan
from hfgen.diffusionpde.data.kind import KIND
from hfgen.diffusionpde.physics import solve_darcy
from hfgen.errors import UserError
from support.data import put, shared_data
from support.fields import MEAN, PAIRS, STD, A, U, fields, normalised, samples, save_to_disk


def hdf5(path, arrays, **options):
    with h5py.File(path, "w", **options) as file:
        file.update(arrays)
    return path


def matlab_73(path, arrays):
    hdf5(path, {name: array.T for name, array in arrays.items()}, userblock_size=512)
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


def npz(path="data.npz", **arrays):
    Path(path).parent.mkdir(exist_ok=True)
    np.savez(path, **arrays)
    return path


def npz_files(*parts):
    for number, rows in enumerate(parts):
        npz(f"data/{number:02}.npz", a=A[rows], u=U[rows])
    return "data"


def npy(arrays):
    for name, array in arrays.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        np.save(Path("data", name), array)
    return "data"


def saved(save, path):
    save(path)
    return path


def arrow_with_features():
    import datasets

    features = datasets.Features({"id": datasets.Value("int32"), "data": datasets.Array3D((2, 8, 12), "float64")})
    return save_to_disk("data", {"id": range(20), "data": normalised()}, MEAN, STD, features, num_shards=3)


DARCY = {"lognorm_a_data": A + 1, "thresh_a_data": A, "thresh_p_data": U}
FRAMES = np.stack([U * frame / 9 for frame in range(10)], axis=-1)
LAYOUTS = {
    "npz": (lambda: npz(x=A.astype(np.int16), y=U, times=np.arange(5)), "x y"),
    "npz with splits": (lambda: npz(x_train=A, y_train=U, x_test=A[:3], y_test=U[:3]), "x y"),
    "npz shards": (lambda: npz_files(slice(0, 5), slice(5, 20)), "a u"),
    "npz each": (lambda: npz_files(*range(20)), "a u"),
    "mat": (lambda: saved(lambda path: scipy.io.savemat(path, DARCY | {"note": "text"}), "darcy.mat"), "a u"),
    "mat 7.3": (lambda: matlab_73("darcy.mat", DARCY), "a u"),
    "mat poisson": (lambda: matlab_73("poisson.mat", {"f_data": A, "phi_data": U}), "f u"),
    "mat flow": (lambda: matlab_73("ns.mat", {"a": A, "u": FRAMES, "t": np.ones((1, 10))}), "w0 w1"),
    "pdebench": (lambda: hdf5("2D.hdf5", {"nu": A, "tensor": U[:, None], "x-coordinate": np.arange(8)}), "a u"),
    "pdebench groups": (
        lambda: hdf5(
            "2D.h5",
            {
                f"{i:04}/{k}": v
                for i in range(20)
                for k, v in (("data", PAIRS[i].transpose(1, 2, 0)), ("grid/x", A[0, 0]))
            },
        ),
        "data_0 data_1",
    ),
    "pt": (
        lambda: saved(
            lambda path: torch.save({"x": torch.tensor(A), "y": torch.tensor(U), "visc": 0.01}, path), "d.pt"
        ),
        "x y",
    ),
    "npy": (lambda: npy({"pairs.npy": PAIRS}), "pairs_0 pairs_1"),
    "npy each": (lambda: npy({f"darcy_{i:02}.npy": PAIRS[i].transpose(1, 2, 0) for i in range(20)}), "data_0 data_1"),
    "npy by field": (lambda: npy({"a.npy": A, "u.npy": U}), "a u"),
    "npy folders": (lambda: npy({f"{k}/{i:02}.npy": x[i] for k, x in (("a", A), ("u", U)) for i in range(20)}), "a u"),
    "zip": (lambda: shutil.make_archive("all", "zip", npy({"a.npy": A, "u.npy": U})), "a u"),
    "arrow normalised": (arrow_with_features, "a u"),
    "arrow physical": (lambda: save_to_disk("data", {"a": A[:, None], "u": U[:, None]}, MEAN, STD), "a u"),
    "arrow layers": (
        lambda: save_to_disk("data", {"a": PAIRS, "u": PAIRS}, [*MEAN, MEAN[0]], [*STD, STD[0]]),
        "sigma_t1 sigma_t2 u",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_physical_fields(layout):
    write, names = LAYOUTS[layout]
    dataset = pickle.loads(pickle.dumps(fields(write())))
    assert dataset.info.fields == tuple(names.split())
    np.testing.assert_allclose(samples(dataset)[:, :2], PAIRS, rtol=1e-6)
    assert dataset.settings.field_std[:2] == pytest.approx(STD, rel=0.05)
    assert dataset.info.levels[:2] == ((3, 12), None)
    again = KIND.open(dataset.settings)  # as a run that resumes does
    assert again.settings == dataset.settings and np.array_equal(samples(again), samples(dataset))


def test_published_statistics_are_read_and_follow_the_chosen_fields():
    source = save_to_disk("data", {"data": normalised()}, MEAN, STD)
    dataset = fields(source, fields=["u"], field_names=["pressure"])
    assert (dataset.info.fields, dataset.settings.field_mean, dataset.settings.field_std) == (
        ("pressure",),
        [0.006],
        [0.004],
    )
    np.testing.assert_allclose(samples(dataset)[:, 0], U, rtol=1e-6)
    np.testing.assert_allclose(samples(fields(source, scale=[1])), normalised(), rtol=1e-6)
    assert fields(source, scale=[1]).settings.field_std == pytest.approx([0.5, 0.5], rel=0.05)


def test_values_that_fit_neither_reading_of_the_statistics_are_refused():
    with pytest.raises(UserError, match=r"neither .* nor normalised\. Set data\.scale=1"):
        fields(save_to_disk("data", {"data": 1000 * PAIRS}, MEAN, STD))


def test_scale_and_offset_undo_another_normalisation():
    dataset = fields(npz(a=0.2 * A - 1.5, u=115 * U - 0.9), scale=[5, 1 / 115], offset=[7.5, 0.9 / 115])
    np.testing.assert_allclose(samples(dataset), PAIRS, atol=1e-8)


def test_frames_and_axes_can_be_chosen():
    np.testing.assert_allclose(
        samples(fields(npz(v=FRAMES), fields="v_9,v_3", axes="nhwt")), np.stack([U, U / 3], 1), rtol=1e-6
    )
    np.testing.assert_allclose(samples(fields(npz(a=A.T, u=U.T), axes="whn")), PAIRS, rtol=1e-6)
    np.testing.assert_allclose(samples(fields(npz(a=A, u=U), resolution=[4, 3])), PAIRS[..., ::2, ::4], rtol=1e-6)


def test_splits_inside_one_file():
    dataset = fields(hdf5("d.h5", {"train/u": U[:15], "val/u": U[15:]}), validation="val")
    np.testing.assert_allclose(samples(dataset.validation)[:, 0], U[15:], rtol=1e-6)
    assert (dataset.info.count, dataset.info.fields) == (15, ("u",))


def with_nan(rows):
    u = U.copy()
    u[rows, 2, 3] = np.nan
    return npz(a=A, pressure=u)


@pytest.mark.parametrize(
    ("write", "settings", "message"),
    [
        (lambda: npz(a=A, pressure=np.nan * U), {}, "the field pressure holds NaN"),
        (lambda: npz(a=A, wall=0 * U + 0.1), {}, "The field wall is constant, at 0.1"),
        (lambda: npz(v=np.ones((3, 8, 8, 8))), {}, "which axes of the field v .* Set data.axes"),
        (lambda: npz(v=np.ones((8, 8, 100))), {}, "which axis of the field v .* nhw or hwn"),
        (lambda: npy({"0.npy": A, "1.npy": A}), {}, "whether the field data .* is one sample or several"),
        (lambda: npy({"a_0.npy": A[0], "a_1.npy": A[1], "u_0.npy": U[0]}), {}, "do not pair up"),
        (lambda: npz(a=A, u=U[:5]), {}, "a has 20, u has 5"),
        (lambda: npz(a=A, u=U[:, :4]), {}, "a is 8×12, u is 4×12"),
        (lambda: npz(a=A, u=U + 1j), {}, "the field u holds complex128"),
        (lambda: npz(perm=A, u=U), {"fields": "prem,u"}, "no field prem. Did you mean perm?"),
        (lambda: npz(a=A, u=U), {"fields": "u,u"}, "names the field u twice"),
        (lambda: npz(a=A, u=U), {"equation": "darcy"}, "does not obey data.equation=darcy"),
        (lambda: npz(a=A, u=U), {"equation": "burgers"}, "burgers needs the fields u, not a, u"),
        (lambda: npz(a=A, u=U), {"field_std": "1,2,3"}, "data.field_std has 3 numbers"),
        (lambda: npz(a=A, u=U), {"validation": "test"}, "has no split test"),
        (lambda: npz(a=A, v=FRAMES), {}, "has 11 channels"),
        (lambda: npz(line=A[0]), {}, r"no field on a grid. A sample there has line \[12\]"),
        (lambda: npz(a=A.astype(object)), {}, "pickled Python objects"),
        (lambda: saved(lambda path: torch.save({"x": Path("x")}, path), "d.pt"), {}, "never loaded"),
        (lambda: put("d.mat", "not MATLAB"), {}, "Cannot read d.mat"),
        (lambda: put("d.h5", "not HDF5"), {}, "Cannot read d.h5"),
        (lambda: put("data/notes.txt", "text").parent, {}, "holds no NetCDF"),
        (lambda: "builtin:fashion", {}, "The built-in ones are builtin:darcy"),
    ],
)
def test_a_mistake_is_named(write, settings, message):
    with pytest.raises(UserError, match=message):
        fields(write(), **settings)


def test_one_bad_sample_is_skipped_by_name():
    report = inspect(Scan(fields(with_nan(7))), everything=False)
    assert report["count"] == 19 and report["fields"] == ["a", "pressure"]
    assert report["skipped"] == [{"file": "data.npz, row 7", "reason": "the field pressure holds NaN or a fill value"}]


def test_hdf5_cannot_point_at_other_files():
    U.tofile("other.bin")
    with h5py.File("d.h5", "w") as file:
        file["a"] = A
        file.create_dataset("u", U.shape, U.dtype, external="other.bin")
    assert fields("d.h5").info.fields == ("a",)


def test_a_task_streams_from_its_folder_on_the_hub_in_one_order_for_any_processes(hub, tmp_path):
    save_to_disk("repo/PDEFieldDataset_hf/Darcy_Multimode", {"data": normalised()}, MEAN, STD, num_shards=4)
    save_to_disk("repo/PDEFieldDataset_hf/Poisson_Multimode", {"a": U, "u": A}, MEAN[::-1], STD[::-1])
    save_to_disk("repo/PosteriorDataset_hf/Darcy_Multimode/test", {"a_ref": A})
    hub.add_dataset("them/bench", tmp_path / "repo")
    dataset = fields("them/bench", name="Darcy_Multimode")
    np.testing.assert_allclose(samples(dataset), PAIRS, rtol=1e-6)
    by_url = fields("hf://datasets/them/bench/PDEFieldDataset_hf/Poisson_Multimode")
    np.testing.assert_allclose(samples(by_url), PAIRS[:, ::-1], rtol=1e-6)

    def epoch(processes):
        found = {}
        for rank in range(processes):
            with Loader(dataset, 0, 4, rank=rank, processes=processes) as loader:
                for share in islice(loader, 5):
                    found |= dict(zip(share.positions.tolist(), share.samples[:, 1, 0, 0].tolist(), strict=True))
        return [found[position] for position in range(20)]

    assert epoch(1) == epoch(2) and sorted(epoch(1)) == pytest.approx(sorted(U[:, 0, 0]))


def test_hdf5_is_read_from_the_hub(hub, tmp_path):
    Path("repo").mkdir()
    hdf5("repo/darcy.hdf5", {"nu": A, "tensor": U[:, None]})
    hub.add_dataset("them/pdebench", tmp_path / "repo")
    np.testing.assert_allclose(samples(fields("them/pdebench")), PAIRS, rtol=1e-6)


def test_built_in_samples_solve_their_equation_and_the_splits_differ():
    dataset = fields("builtin:darcy", resolution=[6, 9], subset=8, validation="test", workers=1)
    drawn = samples(dataset)
    np.testing.assert_allclose(drawn[:, 1], [solve_darcy(a) for a in drawn[:, 0].astype(float)], atol=1e-8)
    assert dataset.settings.equation == "darcy" and len(np.unique(drawn, axis=0)) == 8
    first = [part.decoder(part.source.blocks[0].read()[0]) for part in (dataset, dataset.validation)]
    assert not np.array_equal(*first)
    alone = fields("builtin:darcy", resolution=[6, 9], subset=8, fields="u", workers=0)
    assert np.array_equal(samples(alone), drawn[:, 1:]) and alone.settings.equation is None


@pytest.mark.parametrize("out", ["packed.npz", "packed"])
def test_packed_fields_read_back_in_physical_units(out):
    KIND.pack(Scan(fields(save_to_disk("data", {"data": normalised()}, MEAN, STD))), Path(out))
    assert fields(out).info.fields == ("a", "u")
    np.testing.assert_allclose(samples(fields(out)), PAIRS, rtol=1e-6)


def test_fields_are_told_from_images():
    put("published/metadata.json", json.dumps({"stats": {}}))
    assert all(map(KIND.recognises, ["builtin:darcy", "d.mat", "published", npz("pair.npz", x=A, y=U)]))
    images = [npz("one.npz", images=A), npz("splits.npz", x_train=A, x_test=A), "builtin:fashion", "missing", "."]
    assert not any(map(KIND.recognises, images))


def test_third_party_darcy_has_its_documented_statistics():
    dataset = fields(shared_data("darcy"))
    assert (dataset.info.count, dataset.info.shape, dataset.info.levels) == (1000, (2, 16, 16), ((0, 1), None))
    assert (dataset.settings.field_mean[1], dataset.settings.field_std[1]) == pytest.approx((0.3863, 0.34), abs=1e-4)
    coarse, fine = (fields(shared_data(f"darcy/darcy_test_{side}.npz"), resolution=16) for side in (16, 32))
    assert np.array_equal(samples(coarse), samples(fine))
