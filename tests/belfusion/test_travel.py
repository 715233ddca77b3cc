import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import hfgen
from hfgen.belfusion import bones, rollout
from hfgen.belfusion.data.skeleton import upright
from hfgen.belfusion.data.space import rotate_y
from hfgen.belfusion.data.windows import relative
from hfgen.cli import main
from hfgen.errors import UserError
from support.motion import CMU, motion, random_pipeline, save, train, walk
from support.runs import ROOT


def lengths(poses):
    return np.linalg.norm(bones.bones(torch.as_tensor(poses), CMU), axis=-1)


def test_rigid_futures_keep_the_observed_bones_and_pelvis_and_start_without_a_jump():
    pipe, observed = random_pipeline(), 0.7 * walk()
    last = relative(observed)[-1]
    raw, rigid = (pipe(observed, 3, 20, rigid=choice).futures for choice in (None, True))
    imitation = pipe.transfer(walk(1), observed, 20, rigid=True).futures
    assert np.abs(lengths(raw) / lengths(last) - 1).max() > 0.1
    assert np.abs(raw[:, 0] - last).max() > 0.05
    for futures in (rigid, imitation):
        np.testing.assert_allclose(lengths(futures) / lengths(last), 1, atol=1e-5)
        width = np.linalg.norm(futures[:, :, 0] - futures[:, :, 4], axis=2)
        np.testing.assert_allclose(width, np.linalg.norm(last[0] - last[4]), atol=1e-5)
        assert np.abs(futures[:, 0] - (2 * last - relative(observed)[-2])).max() < 0.02


def test_a_long_future_picks_the_pieces_that_keep_moving():
    """Of the candidates, one goes on with a swing, one has half of it, and the others stand still."""
    pose = torch.from_numpy(relative(walk(0, 1)))
    swing = rotate_y(pose.expand(300, -1, -1), torch.sin(torch.arange(300) * torch.pi / 10))

    def draw(seen, count):
        sizes = torch.zeros(1, count, 1, 1, 1)
        sizes[0, 3], sizes[0, 7] = 0.5, 1
        return torch.lerp(seen[:, None, -1:], swing[20:70], sizes)

    past = swing[None, :20]
    long = rollout.sustained(draw, past, draw(past, 8), 200, 30)
    torch.testing.assert_close(long[0, 11:], swing[31:220], atol=1e-4, rtol=0)


def test_a_long_future_does_not_depend_on_its_batch():
    pipe, options = random_pipeline(), {"num_futures": 2, "num_frames": 14, "rigid": True}
    generators = [torch.Generator().manual_seed(seed) for seed in (0, 1, 1)]
    together = pipe(np.stack([walk(0), walk(1)]), generator=generators[:2], **options).futures
    np.testing.assert_allclose(together[1], pipe(walk(1), generator=generators[2], **options).futures, atol=1e-4)


def test_poses_that_are_rigid_already_are_left_alone():
    poses = torch.from_numpy(relative(walk(0, 300)))[None]
    torch.testing.assert_close(bones.rigid(poses, poses[:, :1], CMU), poses, atol=1e-5, rtol=0)


@pytest.mark.parametrize("factor", [100, 1000, 39.37, 0.01])
def test_positions_in_another_unit_are_refused(factor):
    pipe = random_pipeline()
    for call in (lambda: pipe(np.stack([walk(), factor * walk()])), lambda: pipe.transfer(factor * walk(), walk())):
        with pytest.raises(UserError, match="Give positions in metres"):
            call()


def planted(index, frames=450):
    """A walker whose lower toe stands still on the floor."""
    positions = walk(index, frames)
    toes = (positions - positions[:, :1])[:, [4, 8]]
    steps = -np.diff(toes, axis=0)[np.arange(frames - 1), toes[1:, :, 1].argmin(1)] * (1, 0, 1)
    path = np.concatenate([np.zeros((1, 3)), steps.cumsum(0)]) + positions[:, 0] * (0, 1, 0)
    return (positions - positions[:, :1] + path[:, None]).astype(np.float32)


def test_root_motion_is_learnt_from_the_data_for_any_heading():
    source = save("a.npz", np.stack([planted(index) for index in range(4)]))
    options = {"root_motion__steps": 150, "optim__eps": 1e-8, "train__batch_size": 16, "data__future_frames": 20}
    train(run__stage="root_motion", data__source=source, data__subjects=None, data__stride=1, **options)
    network = hfgen.AutoPipeline.from_pretrained("run/stages/root_motion").root_motion
    clip = torch.from_numpy(planted(40, 300))[None]
    true = rotate_y(clip, torch.tensor([2.0]))
    with torch.no_grad():
        path = network.trajectory(relative(true), true[:, :15, 0])
    errors, distance = path - true[:, 15:, 0], true[0, :, 0].diff(dim=0)[:, ::2].norm(dim=1).sum()
    assert errors[0, :, ::2].norm(dim=1).max() < 0.1 * distance
    assert errors[0, :, 1].abs().mean() < 0.01 < 0.1 < np.ptp(true[0, :, 0, 1].numpy())


@pytest.fixture
def travelling():
    """An untrained model, whose footing is always the left toe."""
    pipe, network = random_pipeline(), hfgen.RootMotion(19, 30, [0, 4])
    network.head.bias.data[4] = 100
    return hfgen.BeLFusionPipeline(**pipe.components | {"root_motion": network}, rigid=True)


def test_the_footing_stands_still_and_the_figure_stays_on_the_floor(travelling):
    observed = walk() + np.float32([5, 2, -3])
    positions = travelling(observed @ upright("z").T, 3, 20, up_axis="z").positions @ upright("z")
    assert (
        np.ptp(positions[:, 10:, 4, ::2], axis=1).max() < 1e-5 < 0.01 < np.ptp(positions[:, 10:, 0, ::2], axis=1).max()
    )
    assert np.abs(positions[:, 0, 0] - observed[-1, 0]).max() < 0.06
    assert 2 - 1e-5 < positions[..., 1].min(2).min() <= positions[..., 1].min(2).max() < 2.03


def test_a_figure_of_half_the_size_goes_half_as_far(travelling):
    small, large = (travelling(size * walk(), latents=torch.ones(1, 8)).positions for size in (0.4, 0.8))
    np.testing.assert_allclose(2 * small, large, atol=1e-5)


def test_predicted_arrays_are_clips_in_their_turn(travelling):
    travelling.save_pretrained("model")
    main(["predict", "model", str(save("a.npz", 100 * walk() @ upright("z").T)), "--num", "3", "--out", "one.npz"])
    main(["predict", "model", "one.npz", "data.clips=2", "--num", "1", "--out", "two.npz"])
    one, two = dict(np.load("one.npz")), np.load("two.npz")
    np.testing.assert_allclose(two["observed"], one["futures"][2, -4:], atol=1e-5)
    np.testing.assert_allclose(two["observed_trajectory"], one["trajectory"][2, -4:], atol=1e-5)
    assert motion("one.npz", observed_frames=4, future_frames=6).format.skeleton == CMU

    released = ("futures", "observed", "root", "joint_names", "parents", "fps", "up_axis")
    np.savez("old.npz", **{key: one[key] for key in released})
    main(["predict", "model", "old.npz", "--num", "1", "--out", "two.npz"])
    np.testing.assert_allclose(np.load("two.npz")["observed"], one["futures"][0, -4:], atol=1e-5)


def test_a_run_of_the_first_release_stays_in_place_even_when_it_goes_on():
    shutil.unpack_archive(ROOT / "tests/compatibility/format-1/belfusion.zip", ".")
    for steps in (3, 4):
        hfgen.train("belfusion", overrides={"run.dir": "run", "train.steps": steps})
    pipe = hfgen.AutoPipeline.from_pretrained("run")
    assert (pipe.root_motion, pipe.config.rigid, Path("run/stages/root_motion").exists()) == (None, False, False)
    assert (pipe(walk(), 2).trajectory == walk()[-1, 0]).all()
    with pytest.raises(UserError, match="has no root motion"):
        train("tuned", run__init_from="run", model__root_motion=True)
