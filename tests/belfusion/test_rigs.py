from itertools import permutations

import numpy as np
import pytest

from hfgen.belfusion.data.bvh import write_bvh
from hfgen.belfusion.data.dataset import read_clip
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.belfusion.data.skeleton import SKELETONS, upright
from hfgen.belfusion.data.windows import relative
from hfgen.errors import UserError
from support.data import put
from support.motion import CMU, FILES, motion, reasons, save, walk
from support.rigs import SCHEMES, person, save_person

SHORT = {"observed_frames": 3, "future_frames": 4}


def read(path, model, **settings):
    return read_clip(MotionDataSettings(source=str(path), **settings), model)[0]


@pytest.mark.parametrize("helper", ["ik_foot_root", "FootTarget_L", "Trajectory"])
def test_a_floor_root_and_what_hangs_from_it_are_no_part_of_the_pose(helper):
    dataset = motion(put("a.bvh", (FILES / "ik_root.bvh").read_text().replace("ik_foot_root", helper)))
    assert dataset.format.joint_names == ["Hips", "Chest", "LeftHand", "RightHand", "LeftFoot", "RightFoot"]
    assert dataset.format.unit == 0.01
    assert np.ptp(relative(dataset.clips[0].positions), axis=0).max() < 1e-5


@pytest.mark.parametrize(("scheme", "count"), [("mixamo", 25), ("unreal", 28)])
def test_fingers_and_helpers_are_left_out_unless_they_are_named(scheme, count):
    form = motion(path := save_person(scheme), **SHORT).format
    assert (len(form.joint_names), form.unit) == (count, 0.01)
    assert not [name for name in form.joint_names if any(word in name for word in ("Thumb", "ik_", "twist", "root"))]
    thumb = next(name for name in person(scheme).skeleton.names if "Thumb" in name)
    assert motion(path, joints=[*form.joint_names, thumb], **SHORT).format.joint_names[-1] == thumb


@pytest.mark.parametrize("up_axis", ["y", "z", "-x"])
def test_four_legs_stand_on_the_floor(up_axis):
    dataset = motion(FILES / "four_legs.bvh")
    assert dataset.format.up_axis == "y"
    form, positions = dataset.format, dataset.clips[0].positions @ upright(up_axis).T
    skeleton = {"joint_names": form.joint_names, "parents": form.parents}
    assert motion(save("a.npz", positions, **skeleton)).format.up_axis == up_axis
    assert motion(save("a.npz", positions, parents=form.parents, joint_names=None)).format.up_axis == up_axis
    with pytest.raises(UserError, match=r"four legs.*Set data\.up_axis"):
        motion(save("a.npz", positions[[0] * 90], **skeleton))


def test_someone_who_sits_on_the_floor_keeps_the_trunks_axis():
    rig = person("cmu")
    for column, (joint, channel) in enumerate(rig.channels):
        name = rig.joints[joint].name
        if "Leg" in name or name == "Hips":
            rig.rows[:, column] = -90 * (name.endswith("UpLeg") and channel == "xrotation")
    assert motion(put("a.bvh", write_bvh(rig)), **SHORT).format.up_axis == "y"


def test_every_naming_scheme_maps_onto_every_other():
    """It is one person, so each joint must be found where the model's own rig has it. Spines differ in their joints."""
    datasets = {scheme: motion(save_person(scheme), **SHORT) for scheme in SCHEMES}
    for trained, given in permutations(SCHEMES, 2):
        model = datasets[trained]
        errors = np.linalg.norm(read(f"{given}.bvh", model.format).positions - model.clips[0].positions, axis=2).max(0)
        for name, error in zip(model.format.joint_names, errors, strict=True):
            is_between = any(word in name.lower() for word in ("spine", "neck", "_end"))
            assert error < (0.07 if is_between else 1e-4), (trained, given, name)


def test_smpl_arrays_and_the_cmu_skeleton_map_onto_each_other():
    smpl = motion(save_person("smpl"), skeleton="smpl", **SHORT)
    np.save("a.npy", smpl.clips[0].positions)
    clip = read("a.npy", motion(save("b.npz", walk())).format, skeleton="smpl")
    found = {name: SKELETONS["smpl"].names[link.end] for name, link in zip(CMU.names, clip.links, strict=True)}
    assert [found[name] for name in ("LeftFoot", "LeftToeBase", "RightArm", "Spine1")] == [
        *("left_ankle", "left_foot", "right_shoulder", "spine3")
    ]


def test_an_end_site_that_points_sideways_is_not_the_top_of_the_head():
    rig = person("mixamo")
    rig.joints[rig.skeleton.find("Head_End")].offset = [20, 0, 0]
    neck, head, top = read(put("a.bvh", write_bvh(rig)), motion(save("b.npz", walk())).format).positions[0, 11:14]
    np.testing.assert_allclose(top - head, (head - neck) / 2, atol=1e-6)


def test_a_folder_may_mix_rigs():
    for name, scheme in (("a", "cmu"), ("b", "cmu"), ("c", "unreal")):
        put(f"clips/{name}.bvh", write_bvh(person(scheme)))
    assert len(motion("clips", **SHORT).clips) == 3
    assert "lacks the joints Hips" in reasons(motion("clips", map_rigs=False, **SHORT))["c.bvh"]


def test_a_users_own_mapping():
    model = motion(save("a.npz", walk())).format
    odd = save("b.npz", walk(), joint_names=[f"bone.{index}" for index in range(20)])
    with pytest.raises(UserError, match=r"lacks the joints LeftUpLeg.*data\.joint_map=LeftUpLeg=NAME"):
        read(odd, model)
    between = ("Hips", "Spine", "Neck1", "Head_End")
    pairs = [f"{name}=bone.{index}" for index, name in enumerate(CMU.names) if name not in between]
    np.testing.assert_allclose(read(odd, model, joint_map=",".join(pairs)).positions, walk(), atol=1e-6)
    for entry, message in (("LeftHnd=bone.1", "no joint LeftHnd. Did you mean LeftHand"), ("Head=x", "has Head=x")):
        with pytest.raises(UserError, match=message):
            read(odd, model, joint_map=[*pairs, entry])
