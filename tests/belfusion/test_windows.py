from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hfgen.belfusion.data import sources, windows
from hfgen.belfusion.data.skeleton import SKELETONS, Clip, Skeleton
from hfgen.belfusion.data.space import PoseSpace
from hfgen.belfusion.data.windows import relative
from hfgen.data.loader import Loader
from hfgen.errors import UserError
from hfgen.runtime.randomness import SampleRandom
from support.motion import CMU, motion, reasons, reference, save, walk


def test_an_epoch_holds_every_window_once_and_none_across_clips():
    save("clips/a.npz", walk(0, 80))
    save("clips/b.npz", walk(1, 79))
    expected = [relative(walk(0))[start : start + 75] for start in (0, 2, 4)]
    expected += [relative(walk(1))[start : start + 75] for start in (0, 2, 4)]
    with Loader(motion("clips", stride=2), 0, 2) as loader:
        seen = np.concatenate([share.samples for share in islice(loader, 3)])
    assert sorted(window.tobytes() for window in seen) == sorted(window.tobytes() for window in expected)


def test_short_clips_gaps_and_other_skeletons_are_named():
    holed, lost = walk(1, 200), walk(2, 80)
    holed[90:93, [3, 16], 1], lost[77] = np.nan, 0
    save("clips/gaps.npz", holed)
    save("clips/zeros.npz", lost)
    save("clips/short.npz", walk(0, 40))
    save("clips/tree.npz", walk(), parents=[*CMU.parents[:14], 9, *CMU.parents[15:]])
    dataset = motion("clips", map_rigs=False)
    found = reasons(dataset)
    assert found["gaps.npz"] == (
        "the joints LeftFoot, LeftHand have gaps between 3.00 s and 3.07 s, so 77 of its 126 windows are left out"
    )
    assert found["short.npz"] == "it is too short: 40 frames at 30 fps, of 75 needed"
    assert "the joints LeftArm have other parents" in found["tree.npz"]
    assert "3 of its 6 windows" in found["zeros.npz"]
    assert dataset.info.count == 49 + 3
    assert np.isfinite([record.content for record in dataset.windows.read()]).all()
    with pytest.raises(UserError, match=r"short.npz: it is too short.*\n.*lower data.observed_frames"):
        motion("clips/short.npz")


@pytest.mark.parametrize(
    ("path", "subject"),
    [
        ("02_01.bvh", "02"),
        ("train/S1/walk.npy", "S1"),
        ("walk/S1_a.npy", "S1"),
        ("walk1_subject5.bvh", "subject5"),
        ("CMU/01/01_03.npz", "01"),
        ("anna/walk.bvh", "anna"),
        ("walk.bvh", "walk.bvh"),
    ],
)
def test_the_subject_is_told_from_the_path(path, subject):
    assert sources.with_origin(Clip(path, np.empty(0)), path).subject == subject


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 500)), min_size=2, max_size=30), st.floats(0.01, 0.99))
def test_a_subject_is_never_on_both_sides(sizes, share):
    clips = [Clip(str(index), np.empty(size), subject=str(who)) for index, (who, size) in enumerate(sizes)]
    held = sources.hold_out_subjects(clips, share)
    rest = [clip for clip in clips if clip not in held]
    assert held
    assert rest
    if len({who for who, _ in sizes}) > 1:
        assert not {clip.subject for clip in held} & {clip.subject for clip in rest}


def test_the_same_subjects_are_held_out_for_any_window():
    chosen = [motion("builtin:walkers", validation=0.2, future_frames=frames) for frames in (1, 60)]
    assert len(chosen[0].validation.subjects) == 2
    assert chosen[0].validation.subjects == chosen[1].validation.subjects
    assert len(chosen[0].subjects) == 8


def test_a_validation_split_loses_the_subjects_that_are_trained_on():
    for name in ("train/S1/a", "train/S2/a", "val/S2/b", "val/S3/a"):
        save(f"clips/{name}.npz", walk())
    assert motion("clips", validation="val").validation.subjects == ["S3"]
    assert motion("clips", validation_subjects=["S1"]).subjects == ["S2"]
    with pytest.raises(UserError, match="only subjects that are trained on"):
        motion("clips", validation="train")
    with pytest.raises(UserError, match=r"there is no S7.*S1, S2"):
        motion("clips", subjects=["S7"])
    with pytest.raises(UserError, match="the only one"):
        motion("clips/train/S1/a.npz", validation=0.1)


@pytest.mark.parametrize(
    "names",
    [("LeftArm", "RightArm"), ("l_hip", "r_hip"), ("hand.L", "hand.R"), ("LThumb", "RThumb"), ("lfoot", "rfoot")],
)
def test_sides_are_told_from_names(names):
    assert Skeleton.of([-1, 0, 0, 0], ["lowerback", names[1], names[0], "Leg"]).sides == [(2, 1)]


def test_the_presets_hips_are_their_first_pair_and_limbs_match_the_reference():
    assert [skeleton.sides[0] for skeleton in SKELETONS.values()] == [(4, 1), (1, 2), (1, 5)]
    assert CMU.limbs == list(map(tuple, reference()["limbs"].tolist()))


def augmented(mirror, swap_sides, rotate):
    form, poses = motion(save("a.npz", walk())).format, torch.from_numpy(relative(walk(0, 4))).expand(2000, -1, -1, -1)
    poses = poses + 0.01 * torch.arange(19)[:, None] * torch.tensor([0, 1, 0])  # so that left and right differ
    random = SampleRandom.at(0, torch.arange(len(poses)))
    return poses, PoseSpace(form, False).augment(poses, random, mirror, swap_sides, rotate)


def handedness(poses):
    """Whether the toes point forwards, for someone whose left hip is on the left and whose spine rises."""
    across, toes = poses[:, 0, 0] - poses[:, 0, 4], poses[:, 0, 3] - poses[:, 0, 2] + poses[:, 0, 7] - poses[:, 0, 6]
    return (torch.linalg.cross(across, poses[:, 0, 8]) * toes).sum(1) > 0


def test_rotation_is_rigid_about_the_up_axis_by_whole_degrees():
    poses, turned = augmented(False, False, True)
    torch.testing.assert_close(turned[..., 1], poses[..., 1])
    before, after = (torch.complex(values[..., 0], values[..., 2]).flatten(1) for values in (poses, turned))
    ratio = after[:, :1] / before[:, :1]
    torch.testing.assert_close(after, before * ratio, atol=1e-5, rtol=0)
    degrees = ratio.angle().rad2deg()
    assert (degrees - degrees.round()).abs().max() < 1e-2
    assert len(degrees.round().unique()) > 350


def test_half_of_the_mirrored_bodies_are_inside_out_unless_their_sides_are_swapped():
    assert handedness(augmented(True, False, True)[1]).float().mean() == pytest.approx(0.5, abs=0.04)
    poses, swapped = augmented(True, True, True)
    assert handedness(swapped).all()
    assert (swapped[:, 0, 2, 1] != poses[:, 0, 2, 1]).float().mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("normalize", ["standard", "minmax"])
def test_normalisation_fits_the_augmented_poses_and_is_undone(normalize):
    dataset = motion(save("a.npz", walk(0, 450)), normalize=normalize)
    space, poses = PoseSpace(dataset.format, False), torch.from_numpy(relative(walk(0, 450))).repeat(20, 1, 1)[:, None]
    poses = space.augment(poses, SampleRandom.at(0, torch.arange(len(poses))), True, False, True)
    flat, turn = space.encode(poses, 0)
    torch.testing.assert_close(space.decode(flat, turn), poses)
    varied = flat[:, 0, space.scale > 1e-3]
    if normalize == "standard":
        assert varied.mean(0).abs().max() < 0.05
        assert (varied.std(0) - 1).abs().max() < 0.05
    else:
        assert 0.95 < varied.abs().amax(0).min() <= varied.abs().max() < 1.001
    assert dataset.settings.pose_scale == dataset.format.pose_scale


def test_multimodal_sets_match_the_reference_in_any_chunks(monkeypatch):
    values = reference()
    monkeypatch.setattr(windows, "_PAIRS", 50)
    sets = windows.similar_sets(values["observed"][:, -1], 0.5, np.arange(16))
    assert [members.tolist() for members in sets] == [np.flatnonzero(row).tolist() for row in values["mm_mask"]]


def test_a_training_window_carries_the_futures_of_similar_ones():
    first, far = walk(0, 75), walk(0, 75) * (-1, 1, -1)
    second = np.concatenate([first[:15], walk(1, 60)])
    dataset = motion(save("a.npz", np.stack([first, far, second])), multimodal_futures=2)
    records = [record.content for record in dataset.windows.read()]
    assert dataset.info.shape == (195, 19, 3)
    np.testing.assert_allclose(records[0], relative(np.concatenate([first, first[15:], second[15:]])), atol=1e-6)
    np.testing.assert_allclose(records[1], relative(np.concatenate([far, far[15:], far[15:]])), atol=1e-6)
