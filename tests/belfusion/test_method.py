import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hfgen
from hfgen.belfusion.method import BeLFusion
from hfgen.belfusion.stages import Behaviour, draw_codes
from hfgen.config.schema import validate
from hfgen.config.text import find_config, read_config
from hfgen.errors import UserError
from hfgen.runtime.randomness import SampleRandom
from support import runs
from support.motion import TINY, motion, save, train, walk


def build(kind, **changes):
    """A method in eval mode, where it does not augment, and a function that makes the same batch each time."""
    values = {"model.arch": "mlp", "model.channels": 16, "model.latent_size": 8, "model.hidden_size": 8}
    settings = validate(kind.schema, values | {key.replace("__", "."): value for key, value in changes.items()})
    window = {"observed_frames": 3, "future_frames": 6, "multimodal_futures": settings.data.multimodal_futures}
    positions = walk(0, 200) + np.random.default_rng(0).normal(0, 0.01, (200, 20, 3))
    dataset = motion(save("a.npz", positions), stride=24, multimodal_threshold=2, **window)
    torch.manual_seed(0)
    samples = torch.from_numpy(np.stack([record.content for record in dataset.windows.read()]))
    return kind(settings, dataset.info).eval(), lambda: hfgen.Batch(samples, None, SampleRandom.at(0, torch.arange(8)))


def gradient(loss, network):
    loss = loss[0] if isinstance(loss, tuple) else loss
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(network.parameters()))])


def test_the_encoder_descends_what_the_papers_two_passes_add_up_to():
    method, batch = build(Behaviour, method__kl_weight=0.1)
    window, noise = batch().samples.flatten(2), batch().random.normal(8)
    mean, s = method.behaviour.encode(window)
    codes = mean + s.exp() * noise
    reconstruction = (method.behaviour.decode(codes[:, None], window[:, :3])[:, 0] - window[:, 3:]).square().sum() / 8
    auxiliary = (method.adversary(codes, 9) - window).square().sum() / 8
    divergence = -0.5 * (1 + s - mean**2 - s.exp()).sum() / 8
    main = reconstruction + 0.1 * divergence - 1.05 * auxiliary
    torch.testing.assert_close(method.adversary_loss(batch()), auxiliary)
    ours, papers = (gradient(loss, method.behaviour) for loss in (method.loss(batch()), auxiliary + main))
    torch.testing.assert_close(ours, papers, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("choose_by", "multimodal"), [("each", 0), ("code", 0), ("each", 3)])
def test_computing_only_the_winners_again_gives_the_gradient_of_the_minima(choose_by, multimodal):
    options = {"method__choose_by": choose_by, "method__multimodal": "all", "data__multimodal_futures": multimodal}
    method, batch = build(BeLFusion, method__guesses=6, **options)
    samples, _, random = batch()
    observed, futures = samples.flatten(2)[:, :3], samples.flatten(2)[:, 3:].unflatten(1, (-1, 6))
    futures = futures[:, 1:] if multimodal else futures
    windows = torch.cat([observed[:, None].expand(-1, futures.shape[1], -1, -1), futures], dim=2)
    clean = draw_codes(method.behaviour, windows, random)[0].repeat(1, 6 // futures.shape[1], 1)
    timesteps = (10 * random.uniform()).long()
    alpha = method.alphas[timesteps][:, None, None]
    noisy = alpha.sqrt() * clean + (1 - alpha).sqrt() * random.normal(6, 8)
    guesses = method.denoiser(noisy, timesteps, method.observation(observed))
    in_code = (guesses - clean).abs().sum(2)
    in_motion = (method.behaviour.decode(guesses, observed) - method.behaviour.decode(clean, observed)).flatten(2)
    in_motion = in_motion.norm(dim=2)
    assert (in_code.argmin(1) != in_motion.argmin(1)).any()
    best = (in_motion if choose_by == "each" else in_code).argmin(1)
    expected = (in_code.amin(1) + 5 * in_motion[range(8), best]).mean()
    torch.testing.assert_close(method.loss(batch())[0], expected)
    torch.testing.assert_close(gradient(method.loss(batch()), method.denoiser), gradient(expected, method.denoiser))


def test_mixed_precision_keeps_the_gradient():
    method, batch = build(BeLFusion, method__guesses=2)
    with torch.autocast("cpu", torch.bfloat16):
        loss = method.loss(batch())
    mixed, plain = gradient(loss, method.denoiser), gradient(method.loss(batch()), method.denoiser)
    assert torch.cosine_similarity(mixed, plain, dim=0) > 0.9


def test_a_sampled_target_is_one_of_the_similar_futures():
    method, batch = build(BeLFusion, data__multimodal_futures=3)
    method.behaviour.encode = lambda motion: (motion[:, -1, :8], torch.full((len(motion), 8), -100.0))
    similar = batch().samples.flatten(2)[:, 14::6, :8]
    matches = (method._targets(batch())[1] == similar).all(2)
    assert matches.any(1).all()
    assert len(matches.int().argmax(1).unique()) > 1


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("belfusion"), checkpoint__every=1, checkpoint__keep=0)


def weights(folder):
    return hfgen.AutoPipeline.from_pretrained(folder).networks().state_dict()


def test_each_stage_trains_only_its_part_and_hands_it_on(finished):
    stages = [finished / "stages" / name for name in ("behaviour", "refinement", "observation")]
    assert [runs.checkpoint_steps(folder)[-1] for folder in (*stages, finished)] == [3, 2, 3, 3]
    first, refined, observation, last = map(weights, (*stages, finished))
    assert all(torch.equal(first[name], refined[name]) == (".encoder." in name) for name in first)
    torch.testing.assert_close({name: last[name] for name in refined | observation}, refined | observation)
    travel = weights(finished / "stages/root_motion")
    torch.testing.assert_close({name: last[name] for name in travel}, travel)
    assert last["denoiser.observations.radius"].max() < 1


@pytest.mark.parametrize("stage", ["behaviour", "refinement", "observation"])
def test_a_run_resumes_inside_any_stage(finished, stage):
    order = ["behaviour", "refinement", "observation"]
    for name in order[: order.index(stage) + 1]:
        shutil.copytree(finished / "stages" / name, f"run/stages/{name}")
    for step in runs.checkpoint_steps(f"run/stages/{stage}")[1:]:
        shutil.rmtree(f"run/stages/{stage}/checkpoints/step-{step:08d}")
    train()
    assert "Resuming at step 1" in Path(f"run/stages/{stage}/log.txt").read_text()
    runs.assert_identical(finished, "run")


def test_stages_run_alone(finished):
    train(run__stage="observation")
    assert [path.name for path in Path("run/stages").iterdir()] == ["observation"]
    with pytest.raises(UserError, match="behaviour has to be trained first"):
        train(run__stage="diffusion")
    runs.assert_identical(finished, train())


def test_a_copy_of_the_stages_serves_another_denoiser(finished):
    shutil.copytree(finished / "stages", "run/stages")
    ours, theirs = weights(train(method__guesses=7, model__channels=24, run__stage="diffusion")), weights(finished)
    assert all(torch.equal(ours[name], theirs[name]) for name in ours if not name.startswith("denoiser"))
    assert len(ours["denoiser.network.stem.bias"]) == 24


def test_fine_tuning_keeps_the_format_and_the_code_ranges(finished):
    save("other.npz", 100 * walk(9, 200), fps=60)
    settings = {"run.init_from": finished, "data.source": "other.npz", "train.steps": 3, "log.preview_every": 0}
    tuned = hfgen.train("belfusion", None, settings | {"run.dir": "run", "log.trackers": []})
    before, after = weights(finished), weights(tuned)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert all(name.startswith(("denoiser.network", "denoiser.time")) for name in changed)
    assert hfgen.AutoPipeline.from_pretrained(tuned).format.fps == 30
    assert not Path("run/stages").exists()


def test_validation_and_animated_previews_serve_the_stages():
    options = {"data__validation_subjects": [2], "train__epoch_samples": 32, "eval__per_epoch": 2, "eval__samples": 8}
    options |= {"log__preview_every": 9, "log__preview_futures": 1, "log__trackers": ["tensorboard"]}
    train(train__steps=4, eval__metrics="ade,loss", data__multimodal_futures=2, train__precision="bf16", **options)
    for folder, metric in (("run/stages/behaviour", "loss"), ("run/stages/observation", "loss"), ("run", "ade")):
        assert [row["step"] for row in runs.metrics(folder) if row.get(f"eval/{metric}")] == [2, 4]
        assert Path(folder, "best/model_index.json").exists()
    events = EventAccumulator("run/tensorboard").Reload()
    for source in ("run/previews/step-00000004.png", io.BytesIO(events.Images("preview")[-1].encoded_image_string)):
        with Image.open(source) as animation:
            assert (animation.is_animated, animation.size) == (True, (336, 504))


def test_training_learns_both_ways_that_a_pose_goes_on():
    """After the same start, the left hand either rises or falls. A mean of the two would miss each by 0.7."""
    ramp = np.concatenate([np.zeros(4), np.linspace(0.2, 1, 5)]).astype(np.float32)
    clips = np.tile(walk(0, 1), (2, 9, 1, 1))
    clips[:, :, 16, 1] += np.stack([ramp, -ramp])
    settings = yaml.safe_load(TINY.read_text())["model"] | {"latent_size": 2, "hidden_size": 16}
    overrides = {f"model.{key}": value for key, value in settings.items()}
    overrides |= {"data.source": save("a.npz", clips), "data.observed_frames": 4, "data.future_frames": 5}
    overrides |= {"data.mirror": False, "data.rotate": False, "behaviour.steps": 300, "observation.steps": 2}
    overrides |= {"behaviour.adversary_weight": 0, "method.guesses": 4, "method.motion_weight": 1, "optim.lr": 1e-2}
    overrides |= {"train.steps": 200, "train.batch_size": 16, "log.preview_every": 0, "log.trackers": []}
    overrides |= {"model.rigid": False, "model.root_motion": False}  # this arm stretches
    pipe = hfgen.AutoPipeline.from_pretrained(hfgen.train("belfusion", None, overrides | {"train.threads": 1}))
    futures = pipe(clips[0, :4], 100, generator=torch.Generator().manual_seed(0)).futures
    lift = futures[:, -1, 15, 1] - (clips[0, 0, 16, 1] - clips[0, 0, 0, 1])
    assert min((abs(lift - 1) < 0.2).mean(), (abs(lift + 1) < 0.2).mean()) > 0.25


@pytest.mark.parametrize(
    ("config", "epochs", "rates"),
    [("h36m", 217, [5e-3, 5e-3 * 0.9**10, 1e-3]), ("amass", 1262, [1e-3, 1e-3 * 0.9**10, 1e-3])],
)
def test_the_papers_configs_give_each_stage_its_schedule(config, epochs, rates):
    settings = validate(BeLFusion.schema, read_config(find_config(config, "belfusion")))
    stages = [validate(stage.method.schema, stage.settings) for stage in BeLFusion.stages(settings)]
    assert [stage.optim.lr for stage in stages] == pytest.approx([*rates, 3e-3], rel=1e-3)
    assert [stage.train.epochs for stage in (*stages, settings)] == [500, 500, 500, epochs / 4, epochs]
    assert (settings.model.rigid, settings.eval.rigid) == (True, False)
    assert all(stage.optim.amsgrad and stage.optim.schedule == "step" for stage in stages)


def test_a_key_of_the_unet_is_refused_for_the_mlp():
    with pytest.raises(UserError, match=r"model\.channel_mult would have no effect"):
        train(model__channel_mult=[1, 2])
    assert not Path("run").exists()
    assert not validate(BeLFusion.schema, {"model.arch": "unet", "model.channel_mult": [1, 2]}).model.ignored_keys()
