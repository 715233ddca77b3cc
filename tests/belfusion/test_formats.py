import json
import os
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest

from hfgen.belfusion.data.kind import recognises
from hfgen.belfusion.data.skeleton import AXES, upright
from hfgen.cli import main
from hfgen.errors import UserError
from support.data import put
from support.motion import CMU, bvh, motion, reasons, save, walk


def assert_holds(dataset, *clips):
    assert len(dataset.clips) == len(clips)
    for read, positions in zip(dataset.clips, clips, strict=True):
        np.testing.assert_allclose(read.positions, positions, atol=1e-5)


@pytest.mark.parametrize("up_axis", AXES)
@pytest.mark.parametrize("scale", [1, 100, 1000])
def test_the_up_axis_and_a_metric_unit_are_found_from_the_figure(up_axis, scale):
    assert np.linalg.det(upright(up_axis)) == 1
    np.save("a.npy", scale * walk() @ upright(up_axis).T)
    dataset = motion("a.npy", skeleton="cmu", source_fps=30)
    assert (dataset.format.up_axis, dataset.format.unit) == (up_axis, 1 / scale)
    assert_holds(dataset, walk())


def test_an_array_needs_a_skeleton_and_a_rate():
    np.save("a.npy", walk())
    with pytest.raises(UserError, match=r"a.npy: it states no skeleton for its 20 joints. Set data.skeleton"):
        motion("a.npy")
    with pytest.raises(UserError, match="it has 20 joints, but the skeleton has 17: pelvis"):
        motion("a.npy", skeleton="h36m", fps=30)
    with pytest.raises(UserError, match=r"Set data.source_fps"):
        motion("a.npy", skeleton="cmu")
    assert motion("a.npy", parents=CMU.parents, joint_names=CMU.names, fps=30).format.skeleton == CMU


def test_the_root_comes_first_whatever_the_files_order():
    order = np.roll(np.arange(20), 5)
    parents = [-1 if CMU.parents[joint] < 0 else list(order).index(CMU.parents[joint]) for joint in order]
    save("a.npz", walk()[:, order], joint_names=np.array(CMU.names)[order], parents=parents)
    assert motion("a.npz").format.joint_names[0] == "Hips"
    assert_holds(motion("a.npz", skeleton="cmu"), walk())


def test_chosen_joints_hang_from_the_nearest_kept_one():
    dataset = motion(save("a.npz", walk()), joints=["hips", "LeftFoot", "RightFoot", "Spine1", "LeftHand", "Head"])
    assert dataset.format.parents == [-1, 0, 0, 0, 3, 3]
    assert_holds(dataset, walk()[:, [0, 3, 7, 10, 16, 12]])
    with pytest.raises(UserError, match="lacks the joints Tail"):
        motion("a.npz", joints=["Hips", "Tail"])


def test_other_rates_are_interpolated():
    drift = np.arange(100)[:, None, None] * np.array([0.01, 0, 0], np.float32)
    dataset = motion(save("a.npz", walk()[0] + drift, fps=50), fps=30, future_frames=10)
    assert_holds(dataset, walk()[0] + drift[:60] * 5 / 3)


@pytest.mark.parametrize(
    "write",
    [
        lambda a, b: np.save("a.npy", np.stack([a, b])),
        lambda a, b: np.save("a.npy", np.array([a, None, b], dtype=object)[::2]),
        lambda a, b: np.save("a.npy", {"joints": np.stack([a, b]), "fps": 30, "caption": "two"}),
        lambda a, b: np.savez_compressed("a.npz", first=np.asfortranarray(a), second=b.astype(">f8")),
        lambda a, b: np.savez("a.npz", positions=np.concatenate([a, b]).reshape(-1, 60), clip_offsets=[0, 90, 180]),
    ],
)
def test_the_usual_layouts_of_arrays(write):
    write(walk(0), walk(1))
    assert_holds(motion("a.np?", skeleton="cmu", fps=30), walk(0), walk(1))


def test_human36m_gets_its_joints_classes_and_split():
    raw = np.random.default_rng(0).normal(0, 0.2, (130, 32, 3)).astype(np.float32)
    actions = {"Directions": raw, "WalkingDog 1": raw, "WalkDog": raw}
    np.savez_compressed("h36m.npz", positions_3d=dict.fromkeys(("S1", "S5", "S9", "S11"), actions))
    training, test = motion("h36m.npz"), motion("h36m.npz", split="test")
    assert (training.subjects, test.subjects) == (["S1", "S5"], ["S9", "S11"])
    assert (training.info.shape, training.format.fps) == ((125, 16, 3), 50)
    assert [clip.label for clip in test.clips] == ["Directions", *["WalkDog"] * 4]
    x, y, z = raw[:, [0, 1, 2, 3, 6, 7, 8, 12, 13, 14, 15, 17, 18, 19, 25, 26, 27]].transpose(2, 0, 1)
    np.testing.assert_array_equal(test.clips[0].positions, np.stack([x, z, -y], axis=2))


def test_a_pickle_inside_an_array_file_runs_no_code():
    class Intruder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    np.savez("a.npz", positions_3d={"S1": Intruder()})
    with pytest.raises(UserError, match="mkdir, which is not allowed"):
        motion("a.npz")
    assert not Path("ran").exists()


def test_amass_is_read_as_joints_and_refused_as_poses():
    Path("raw").mkdir()
    np.savez("raw/shape.npz", betas=np.zeros(16), gender="male")
    np.savez("raw/walk.npz", poses=np.zeros((9, 156)), trans=np.zeros((9, 3)), betas=np.zeros(16), mocap_framerate=120)
    with pytest.raises(UserError, match=r"shape.npz: it holds only a body's shape.\n.*not joint positions.*SMPL\+H"):
        motion("raw")
    joints = np.random.default_rng(0).normal(0, 0.1, (400, 52, 3))
    for folder in ("ACCAD/Female1", "CMU/01", "GRAB/s1"):
        Path("amass", folder).mkdir(parents=True)
        np.savez(f"amass/{folder}/walk.npz", joints=joints, mocap_framerate=120.0)
    dataset = motion("amass", skeleton="smpl", fps=60, unit="m", up_axis="y", subjects=["ACCAD", "CMU"])
    assert [(clip.subject, clip.label) for clip in dataset.clips] == [("ACCAD/Female1", "ACCAD"), ("01", "CMU")]
    assert_holds(dataset, joints[::2, :22], joints[::2, :22])


def sequences(*indices, features=None):
    columns = {"motion": [walk(index).tolist() for index in indices], "subject": list(indices)}
    shared = {"parents": CMU.parents, "joint_names": CMU.names, "fps": 30}
    table = datasets.Dataset.from_dict(columns | {key: [value] * len(indices) for key, value in shared.items()})
    return table.cast_column("motion", features) if features else table


@pytest.mark.parametrize("features", [None, datasets.Array3D((None, 20, 3), "float32")])
def test_a_hub_dataset_of_sequences_is_read_split_by_split(hub, features):
    sequences(0, 1, features=features).to_parquet("set/data/train-00000-of-00001.parquet")
    sequences(2, features=features).to_parquet("set/data/test-00000-of-00001.parquet")
    hub.add_dataset("me/motion", Path("set"))
    dataset = motion("me/motion", validation="test")
    assert_holds(dataset, walk(0), walk(1))
    assert_holds(dataset.validation, walk(2))
    assert (dataset.hub_id, len(dataset.settings.revision)) == ("me/motion", 40)


def test_saved_datasets_json_lines_and_archives():
    sequences(0, 1).save_to_disk("saved")
    sequences(0, 1).to_json("rows.jsonl")
    for index in (0, 1):
        save(f"folder/{index}.npz", walk(index))
    for source in ("saved", "rows.jsonl", *(shutil.make_archive("all", kind, "folder") for kind in ("zip", "gztar"))):
        assert_holds(motion(source), walk(0), walk(1))


def test_a_ragged_row_is_named():
    rows = [{"positions": walk().tolist()}, {"positions": [*walk().tolist(), [[0, 0, 0]]]}]
    dataset = motion(put("a.jsonl", "\n".join(map(json.dumps, rows))), skeleton="cmu", fps=30)
    assert reasons(dataset) == {"a.jsonl, row 1": "its frames differ in size"}


@pytest.mark.parametrize("out", ["packed.npz", "packed"])
def test_packed_motion_reads_back_the_same(out, capsys):
    for name, seed in (("S1/a", 0), ("S1/b", 1), ("S2/a", 2)):
        put(f"clips/{name}.bvh", bvh(frames=200, fps=60, scale=100, seed=seed)[0])
    main(["data", "pack", "clips", out])
    assert_holds(motion(out), *(clip.positions for clip in motion("clips").clips))
    capsys.readouterr()
    main(["data", "inspect", out, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [report[key] for key in ("count", "shape", "subjects", "fps")] == [153, [150, 7, 3], ["S1", "S2"], 60]


def test_images_are_not_taken_for_motion():
    np.savez("images.npz", images=np.zeros((2, 8, 8, 3), np.uint8))
    put("damaged.parquet", "text")
    assert not any(map(recognises, ("images.npz", "damaged.parquet", ".", "missing", "me/set", "builtin:fashion")))
