import json
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler
from PIL import Image, ImageSequence

import hfgen
from hfgen.belfusion.data.skeleton import upright
from hfgen.belfusion.data.space import rotate_y
from hfgen.belfusion.data.windows import relative
from hfgen.belfusion.pipeline import sqrt_scheduler
from hfgen.cli import main
from hfgen.errors import UserError
from support.motion import CMU, random_pipeline, reference, save, walk


@pytest.fixture
def pipe():
    return random_pipeline()


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


class Toy(torch.nn.Module):
    observations = staticmethod(lambda code: code)

    def forward(self, noisy, timesteps, condition):
        return 0.8 * noisy + 0.05 * timesteps[:, None, None] - 0.2


def test_the_schedule_and_the_ddim_trajectory_match_the_reference(pipe):
    values, scheduler = reference(), sqrt_scheduler(10)
    np.testing.assert_allclose(scheduler.betas, values["betas"], rtol=1e-6)
    np.testing.assert_allclose(scheduler.alphas_cumprod, values["alphas_cumprod"], rtol=2e-5)
    pipe.denoiser, start = Toy(), torch.from_numpy(values["ddim_start"]).float()
    np.testing.assert_allclose(list(pipe.denoising(start, torch.zeros(4, 1))), values["ddim_trajectory"], atol=2e-6)
    (first_guess,) = pipe.denoising(start, torch.zeros(4, 1), steps=1)
    torch.testing.assert_close(first_guess, (0.8 * start + 0.25).clamp(-1, 1))


def test_ancestral_sampling_adds_noise_of_variance_beta(pipe):
    pipe.denoiser = Toy()
    first = next(pipe.denoising(torch.zeros(1, 4000, 8), torch.zeros(1, 1), solver="ddpm", generator=seeded()))
    assert first.var() == pytest.approx(reference()["betas"][9], rel=0.03)


def test_a_saved_pipeline_predicts_the_same_and_knows_its_skeleton(pipe):
    pipe.save_pretrained("model")
    loaded = hfgen.AutoPipeline.from_pretrained("model")
    assert isinstance(loaded.scheduler, DDIMScheduler)
    assert (loaded.format, loaded.format.skeleton) == (pipe.format, CMU)
    np.testing.assert_array_equal(*(one(walk(), 3, generator=seeded()).futures for one in (pipe, loaded)))


def test_futures_do_not_depend_on_the_batch_the_root_or_earlier_frames(pipe):
    together = pipe(np.stack([walk(0), walk(1)]), 3, 14, generator=[seeded(0), seeded(1)]).futures
    alone = pipe(relative(walk(1))[-4:], 3, 14, generator=seeded(1)).futures
    assert alone.shape == (3, 14, 19, 3)
    np.testing.assert_allclose(together[1], alone, atol=1e-5)


def test_futures_turn_with_the_observation_and_keep_its_up_axis(pipe):
    latents, angle = torch.randn(3, 8, generator=seeded()), torch.tensor([2.0])
    plain = pipe(walk(), latents=latents, output_type="pt").futures
    other = rotate_y(torch.from_numpy(walk())[None], angle)[0].numpy() @ upright("z").T
    expected = rotate_y(plain[None], angle)[0].numpy() @ upright("z").T
    np.testing.assert_allclose(pipe(other, latents=latents, up_axis="z").futures, expected, atol=1e-5)


def test_a_roll_out_continues_each_of_its_own_futures(pipe):
    generator = seeded()
    first, second = torch.randn(1, 3, 8, generator=generator), torch.randn(3, 1, 8, generator=generator)
    opening = pipe(walk(), latents=first).futures
    expected = np.concatenate([opening, pipe(opening, latents=second).futures[:, 0]], axis=1)
    np.testing.assert_allclose(pipe(walk(), 3, num_frames=10, generator=seeded()).futures, expected[:, :10], atol=1e-5)


def test_transfer_joins_the_sources_code_to_the_targets_last_poses():
    model = random_pipeline(align_heading=False, normalize="off")
    pipe = hfgen.BeLFusionPipeline(model.behaviour, motion_format=model.config.motion_format)
    source, target = (torch.from_numpy(relative(walk(index))).flatten(1)[None] for index in (0, 1))
    expected = pipe.behaviour.decode(pipe.behaviour.encode(source[:, :9])[0][:, None], target)[0]
    torch.testing.assert_close(
        pipe.transfer(walk(0), walk(1), 12, output_type="pt").futures.flatten(2)[:, :6], expected
    )
    with pytest.raises(UserError, match="lacks the stages observation, diffusion"):
        pipe(walk())


def test_bad_observations_and_options_are_refused(pipe):
    holed = walk()
    holed[-2, 3] = np.nan
    for arguments, message in (
        ((walk()[:, :17],), r"should be \[frames, 20, 3\].*Hips, LeftUpLeg"),
        ((walk()[:3],), "too short: 3 frames, of 4"),
        ((holed,), "joints LeftFoot have gaps"),
        ((walk(), 2, None, 3), "one of 1, 2, 5, 10"),
    ):
        with pytest.raises(UserError, match=message):
            pipe(*arguments)


def predict(clip, *options, out="out.npz"):
    main(["predict", "model", str(clip), "--out", out, *options])
    return np.load(out)


def test_predict_reads_a_clip_of_any_unit_axis_and_rate_and_answers_in_its_axes(pipe):
    pipe.save_pretrained("model")
    plain = predict(save("a.npz", walk()), "--num", "60")
    assert plain["futures"].shape == (60, 6, 19, 3)
    assert len(np.unique(plain["futures"][:, 0, 0, 0])) == 60
    np.testing.assert_allclose(plain["observed"], relative(walk())[-4:], atol=1e-6)
    with Image.open("out.gif") as animation:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(animation)) == 600 + 5 * 70
        assert animation.size == (672, 504)

    faster = 100 * walk().repeat(2, axis=0) @ upright("z").T
    faster[::2] += 30 * np.random.default_rng(0).normal(0, 0.01, faster[::2].shape)
    np.save("b.npy", faster)
    other = predict("b.npy", "--num", "2", "data.source_fps=60", out="other.npz")
    np.testing.assert_allclose(other["futures"] @ upright("z"), plain["futures"][:2], atol=1e-4)


def test_predict_transfers_a_behaviour(pipe):
    pipe.save_pretrained("model")
    result = predict(save("a.npz", walk(0)), "--behaviour", str(save("b.npz", walk(1))), "--frames", "9")
    np.testing.assert_allclose(result["futures"], pipe.transfer(walk(1), walk(0), 9).futures, atol=1e-5)


@pytest.mark.parametrize(
    ("positions", "fields", "out", "message"),
    [
        (walk(0, 3), {}, "out.npz", "a.npz is too short: 3 frames at 30 fps, of 4 needed"),
        (np.where(np.arange(90)[:, None, None] == 88, np.nan, walk()), {}, "out.npz", "In a.npz, the joints Hips,"),
        (walk(), {"joint_names": [*CMU.names[:-1], "Paw"]}, "out.npz", "a.npz: it lacks the joints RightHand"),
        (walk(), {}, "a.npz", "would overwrite the clip"),
    ],
)
def test_predict_names_what_is_wrong_with_a_clip(pipe, capsys, positions, fields, out, message):
    pipe.save_pretrained("model")
    before = save("a.npz", positions, **fields).read_bytes()
    with pytest.raises(SystemExit, match="2"):
        predict("a.npz", out=out)
    assert message in capsys.readouterr().err
    assert Path("a.npz").read_bytes() == before
    assert not Path("out.npz").exists()


def test_sample_points_to_predict(pipe, capsys):
    pipe.save_pretrained("model")
    with pytest.raises(SystemExit):
        main(["sample", "model", "--out", "samples"])
    assert "hfgen predict" in capsys.readouterr().err
    assert json.loads(Path("model/model_index.json").read_text())["behaviour"] == ["hfgen", "BehaviourModel"]
