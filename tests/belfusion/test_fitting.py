from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hfgen.belfusion.data.bvh import read_bvh, write_bvh
from hfgen.belfusion.data.rigs import linked, map_joints
from hfgen.belfusion.data.skeleton import upright
from hfgen.belfusion.fitting import fit_rows
from hfgen.cli import main
from support.data import put, shared_data
from support.motion import CMU, bvh, random_pipeline, save, walk
from support.rigs import person, save_person


def refitted(rig, skeleton, known, step):
    """The rig with its frames after the `known` ones fitted to every `step`-th of its positions, and its links."""
    positions = rig.positions()
    links = map_joints(skeleton, rig.skeleton, positions, {}, True)
    targets = linked(positions, links)[known - 1 + step :: step]
    (rows,), _ = fit_rows(replace(rig, rows=rig.rows[:known]), links, targets[None], rig.fps / step)
    return replace(rig, rows=np.concatenate([rig.rows[:known], rows])), links


def degrees_between(first, second):
    turns = (first.swapaxes(-1, -2) @ second).reshape(-1, 3, 3)
    return np.degrees(Rotation.from_matrix(turns).magnitude()).reshape(first.shape[:2])


@pytest.mark.parametrize("scheme", ["cmu", "mixamo", "unreal"])
def test_fitting_recovers_a_walks_own_channels_from_its_positions(scheme):
    """Between the model's frames too, and while the heading passes the gimbal lock at 90° and the seam at 180°."""
    true = person(scheme, frames=180, fps=60)
    fitted, _ = refitted(true, CMU, 60, 2)
    names = [true.joints[joint].name for joint, _ in true.channels]
    lacking = np.array([any(word in name.lower() for word in ("hand", "wrist", "twist", "ik_")) for name in names])
    assert (fitted.rows[60:, lacking] == true.rows[59, lacking]).all()
    turns = degrees_between(*(rig.local(rig.rows)[1] for rig in (fitted, true)))
    assert turns[:, [joint for (joint, _), lacks in zip(true.channels, lacking, strict=True) if not lacks]].max() < 8
    moved = np.array([kind.endswith("position") for _, kind in true.channels])
    np.testing.assert_allclose(fitted.rows[:, moved], true.rows[:, moved], atol=0.02)
    assert np.abs(np.diff(fitted.rows[:, ~moved], axis=0)).max() < 90


@pytest.mark.parametrize("order", ["XYZ", "XZY", "YXZ", "YZX", "ZXY", "ZYX"])
def test_any_rotation_order_and_position_channels_survive_writing(order):
    rig = read_bvh("a.bvh", bvh([order], frames=20)[0].encode()).rig
    fitted, _ = refitted(rig, rig.skeleton, 10, 1)
    np.testing.assert_allclose(read_bvh("b.bvh", write_bvh(fitted).encode()).positions, rig.positions(), atol=2e-3)


def test_a_hinge_with_one_channel_is_fitted():
    rig = person("cmu")
    knees = [index for index, joint in enumerate(rig.joints) if joint.name in ("LeftLeg", "RightLeg")]
    kept = [joint not in knees or channel == "xrotation" for joint, channel in rig.channels]
    joints = [replace(joint, channels=["xrotation"]) if i in knees else joint for i, joint in enumerate(rig.joints)]
    rig = replace(rig, joints=joints, rows=rig.rows[:, kept])
    assert np.abs(refitted(rig, CMU, 20, 1)[0].positions() - rig.positions()).max() < 0.5


def test_a_real_cartwheel_keeps_its_positions_and_twists():
    true = read_bvh("a.bvh", shared_data("cmu_mocap/bvh/49_06.bvh").read_bytes()).rig
    fitted, links = refitted(true, CMU, 60, 4)
    frames = len(fitted.rows)
    errors = linked(fitted.positions() - true.positions()[:frames], links)
    assert 0.056444 * np.linalg.norm(errors, axis=2).mean() < 0.003
    assert degrees_between(*np.split(fitted.local(fitted.rows)[1][np.r_[: frames - 1, 1:frames]], 2)).max() < 20


@pytest.fixture
def model():
    pipe = random_pipeline()
    pipe.behaviour.coupler.offsets.output.weight.data *= 0.5
    pipe.register_to_config(rigid=True)
    pipe.save_pretrained("model")


@pytest.mark.parametrize("scheme", ["cmu", "mixamo", "lafan1", "smpl"])
def test_pybvh_reads_the_predicted_positions_on_the_clips_own_rig(model, scheme):
    pybvh, clip = pytest.importorskip("pybvh"), str(save_person(scheme, frames=61, fps=60))
    for out in ("out.npz", "out.bvh"):
        main(["predict", "model", clip, "--num", "2", "--out", out])
    arrays, true, written = np.load("out.npz"), person(scheme, frames=61, fps=60), Path("out-1.bvh").read_text()
    assert written.partition("MOTION")[0] == Path(clip).read_text().partition("MOTION")[0]
    read = pybvh.read_bvh_file("out-1.bvh", warn_on_world_up_disagreement=False)
    assert (read.frame_count, read.frame_time) == (8 + 12, pytest.approx(1 / 60))
    positions, links = read.node_positions(), map_joints(CMU, true.skeleton, true.positions(), {}, True)
    np.testing.assert_allclose(positions[:8], true.positions()[-8:], atol=1e-3)
    real = [index for index, link in enumerate(links[1:]) if link.share == 1]
    errors = linked(positions, links)[9::2, 1:] / 100 - (arrays["futures"] + arrays["trajectory"][:, :, None])[1]
    assert np.linalg.norm(errors[:, real], axis=2).mean() < 0.005


def test_a_clip_of_positions_gets_a_rig_in_its_own_unit_and_axes(model):
    clip = str(save("a.npz", 100 * walk() @ upright("z").T))
    for out in ("out.npz", "out.bvh"):
        main(["predict", "model", clip, "--num", "1", "--out", out])
    arrays, read = np.load("out.npz"), read_bvh("out.bvh", Path("out.bvh").read_bytes())
    positions = read.positions[:, read.skeleton.select(CMU.names)[1]] / 100
    np.testing.assert_allclose(positions[:4] @ upright("z"), walk()[-4:], atol=3e-3)
    np.testing.assert_allclose(positions[4:, 1:], arrays["futures"][0] + arrays["trajectory"][0, :, None], atol=5e-3)


def test_a_numbered_file_does_not_replace_the_clip(model, capsys):
    clip = put("take-1.bvh", text := write_bvh(person("cmu")))
    with pytest.raises(SystemExit, match="2"):
        main(["predict", "model", str(clip), "--num", "2", "--out", "take.bvh", "--overwrite"])
    assert "would overwrite the clip" in capsys.readouterr().err
    assert Path(clip).read_text() == text
