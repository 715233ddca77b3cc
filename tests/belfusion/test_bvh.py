import re
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfgen.belfusion.data.bvh import read_bvh
from hfgen.belfusion.data.dataset import open_motion
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.errors import UserError
from support.data import put, shared_data
from support.motion import FIGURE, FILES, bvh, motion, reasons

ORDERS = ["".join(order) for order in permutations("XYZ")]
SHORT = {"observed_frames": 3, "future_frames": 4}


@given(st.lists(st.sampled_from(ORDERS), min_size=1, max_size=8), st.booleans())
def test_any_rotation_orders_and_position_channels_give_scipys_positions(orders, moving_joints):
    text, positions = bvh(orders, moving_joints=moving_joints)
    clip = read_bvh("a.bvh", text.encode())
    assert (clip.skeleton.names, clip.fps, clip.up_axis) == (tuple(FIGURE), 30, "y")
    np.testing.assert_allclose(clip.positions, positions, atol=1e-5)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace(".", ",").encode(),
        lambda text: text.replace("\n{", " {").replace(" ", "\t").encode(),
        lambda text: text.replace("\n", " \n\n").replace("Frames: 12", "Frames : 13").encode(),
        lambda text: text.replace("Frame Time: 0.033333", "frame time: .033").replace("rotation", "ROTATION").encode(),
    ],
)
def test_exporters_spellings_read_alike(save):
    text, positions = bvh()
    clip = read_bvh("a.bvh", save(text))
    assert clip.fps == 30
    np.testing.assert_allclose(clip.positions, positions, atol=1e-5)


@pytest.mark.parametrize(
    ("frame_time", "fps"),
    [
        *[("0.005000", 200), ("0.005", 200), ("0.004000", 250), ("0.008", 125), ("0.01", 100), ("0.0125", 80)],
        *[(".0083333", 120), ("0.008334", 120), ("0.0042", 240), ("0.016", 60), ("0.017", 60), ("0.042", 24)],
        *[
            ("0.006944", 144),
            ("0.0208", 48),
            ("0.0333667", 29.97),
            ("0.012", 83.333),
            ("0.009", 111.111),
            ("5e-3", 200),
        ],
    ],
)
def test_a_frame_time_is_taken_as_rounded_only_where_it_can_be(frame_time, fps):
    assert read_bvh("a.bvh", bvh()[0].replace("0.033333", frame_time).encode()).fps == fps


def test_three_seconds_at_200_hz_stay_three_seconds():
    assert motion(FILES / "rate200.bvh", fps=30).lengths == [91]


def test_an_opening_t_pose_is_dropped():
    text, positions = bvh()
    rest = " ".join(["0"] * len(text.splitlines()[-1].split()))
    text = text.replace("Frames: 12", "Frames: 13").replace("0.033333\n", f"0.033333\n{rest}\n")
    np.testing.assert_allclose(read_bvh("a.bvh", text.encode()).positions, positions, atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:-700], "should hold 12 frames of 27 numbers"),
        (lambda text: text[:300], "MOTION"),
        (lambda text: text.replace("}\nMOTION", "MOTION"), "closing brace"),
        (lambda text: text.replace("CHANNELS 3", "CHANNELS 4", 1), "channels of LeftLeg"),
        (lambda text: text.replace("0.033333", "30"), "Frame Time is 30"),
        (lambda text: text.replace("MOTION", "ROOT Other\n{\n}\nMOTION"), "second skeleton, Other"),
        (lambda text: text.replace("LeftHand", "Paw"), "lacks the joints LeftHand"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_its_cause(damage, reason):
    for name in ("a", "b"):
        put(f"clips/{name}.bvh", bvh()[0])
    put("clips/c.bvh", damage(bvh()[0]))
    dataset = motion("clips", **SHORT)
    assert dataset.info.count == 12
    assert re.search(reason, reasons(dataset)["c.bvh"])


def test_units_and_rates_may_differ_from_file_to_file():
    put("clips/a.bvh", bvh()[0])
    put("clips/b.bvh", bvh(scale=100, fps=120, frames=45)[0].replace("JOINT ", "JOINT rig:"))
    first, second = motion("clips", fps=30, **SHORT).clips
    np.testing.assert_allclose(second.positions, first.positions, atol=1e-5)


def test_a_stated_unit_that_cannot_be_right_is_refused_for_a_model():
    model = motion(put("a.bvh", bvh()[0]), **SHORT).format
    with pytest.raises(UserError, match=r"a.bvh: in a unit of 0.01 m.*Check data.unit"):
        open_motion(MotionDataSettings(source="a.bvh", unit="cm"), model)


def test_the_cmu_files_give_the_positions_of_their_clips():
    read = motion(shared_data("cmu_mocap/bvh"), skeleton="cmu", unit=0.0254 / 0.45)
    packed = np.load(shared_data("cmu_mocap/cmu_mocap_30fps.npz"))
    clips = dict(zip(packed["clip_names"], np.split(packed["positions"], packed["clip_offsets"][1:-1]), strict=True))
    assert read.subjects == ["02", "05", "35", "49"]
    for clip in read.clips:
        np.testing.assert_allclose(clip.positions, clips[clip.name.removesuffix(".bvh")], atol=1e-6)


@pytest.mark.parametrize(("name", "fps", "up_axis"), [("dab", 30, "z"), ("jesse_dance", 100, "y")])
def test_other_exporters_files_agree_with_pybvh(name, fps, up_axis):
    pybvh, path = pytest.importorskip("pybvh"), shared_data(f"bvh_variants/{name}.bvh")
    clip = read_bvh(name, path.read_bytes())
    expected = pybvh.read_bvh_file(path, warn_on_world_up_disagreement=False).node_positions()
    np.testing.assert_allclose(clip.positions, expected, atol=1e-4)
    assert (clip.fps, motion(path).format.up_axis) == (fps, up_axis)
