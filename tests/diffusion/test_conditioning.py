"""Runs and pipelines with captions, conditioning images and numbers."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import FrozenDict
from PIL import Image

import hfgen
from hfgen import EDMPipeline, EDMScheduler, UserError
from hfgen.cli import main
from hfgen.config.conditions import Conditions
from hfgen.config.schema import validate
from hfgen.diffusion.guidance import Guidance
from hfgen.diffusion.preconditioning import EDMPrecond
from hfgen.pipelines import tasks
from hfgen.runtime.randomness import SampleRandom
from hfgen.training.conditioner import CaptionCache, kept_conditions
from support import runs, shapes, stand_ins
from support.data import encode, put

QUICK = {"run.dir": "run", "train.steps": 2, "train.batch_size": 8, "train.threads": 1}
QUICK |= {"log.trackers": [], "log.preview_every": 0}


def train(method, *settings):
    merged = QUICK | {key: value for some in settings for key, value in some.items()}
    return load(hfgen.train(method, runs.tiny_config(method), merged))


def load(run):
    pipe = hfgen.AutoPipeline.from_pretrained(run)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def seeded():
    return torch.Generator().manual_seed(0)


def streams(count):
    return SampleRandom.at(0, torch.arange(count))


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    return shapes.settings(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def learnt(everything, tmp_path_factory):
    """A flow that must take a bar's colour from its caption, and its length from the conditioning image."""
    small = {"model.width": 32, "model.depth": 1, "model.class_tokens": 0, "model.class_tokens_after": 0}
    settings = everything | small | {"model.bottleneck": 0, "method.prediction_type": "sample", "optim.eps": 1e-8}
    settings |= {"data.conditions": ["captions", "image"], "data.numeric_columns": None, "method.t_min": 0.5}
    settings |= {"optim.lr": 0.01, "train.steps": 200, "train.batch_size": 16, "log.preview_every": 200}
    return train("flow", settings, {"run.dir": str(tmp_path_factory.mktemp("learnt"))})


# Closed forms


class NearItsCondition(ModelMixin):
    """The best network for x = c + 0.1·n, where D = c + (x − c)·0.01/(0.01 + σ²)."""

    config = FrozenDict(num_classes=0)
    sample_shape = (1, 2, 2)

    def __init__(self):
        super().__init__()
        self.variance, self.seen = torch.nn.Parameter(torch.tensor(0.01)), []

    def forward(self, x, c_noise, class_labels, condition_image, return_dict):
        self.seen.append(condition_image)
        sigma, c = (4 * c_noise).exp(), 0.5 * condition_image[:, :1]
        k = EDMPrecond().coefficients(sigma)
        denoised = c + (x / k.c_in - c) * self.variance / (self.variance + sigma**2)
        return ((denoised - k.c_skip * x / k.c_in) / k.c_out,)


def near_its_condition(**options):
    conditions = Conditions(task="paired", image_channels=1, input_channels=2, **options)
    pipe = EDMPipeline(NearItsCondition(), EDMScheduler(), conditions=asdict(conditions))
    pipe.set_progress_bar_config(disable=True)
    return pipe


def test_samples_have_the_mean_of_their_condition_which_gets_neither_c_in_nor_noise():
    image = torch.tensor([[0.1, 0.4], [0.5, 0.9]])
    samples = near_its_condition()(2000, None, 48, image=image, generator=seeded(), output_type="raw").images[:, 0]
    torch.testing.assert_close(samples.mean(0), 2 * image - 1, atol=0.01, rtol=0)
    assert samples.std(0).mean() == pytest.approx(0.1, abs=0.004)


def test_conditioning_noise_is_one_draw_for_all_steps_keeps_the_variance_and_tells_its_level():
    pipe = near_its_condition(noise=0.5)
    pipe(5000, None, 2, image=torch.ones(2, 2), noise_level=0.5, generator=seeded())
    first, *others = pipe.unet.seen
    assert all(torch.equal(first, other) for other in others) and (first[:, 1] == 0.5).all()
    assert (first[:, 0].mean(), first[:, 0].std()) == pytest.approx((2 / 2**0.5, 1 / 2**0.5), abs=0.02)


def test_guidance_on_text_and_image_is_that_of_instruct_pix2pix():
    def denoiser(x, sigma, text, condition_image=0):
        return torch.tensor({(0, 0): 1.0, (1, 0): 10.0, (1, 1): 100.0}[condition_image, text])

    full, negative = {"condition_image": 1, "text": 1}, {"condition_image": 1, "text": 0}
    guidance = Guidance(denoiser, full, negative, 7.5, 1.5, (0, 2))
    assert guidance.denoise(None, None, 1) == 1 + 1.5 * (10 - 1) + 7.5 * (100 - 10)
    assert guidance.denoise(None, None, 3) == 100


def test_a_tenth_of_each_condition_is_dropped_and_half_of_that_together():
    text, image = (~kept_conditions(streams(100_000).uniform(3), 0.1)).T
    shares = [dropped.float().mean() for dropped in (text, image, text & image, text & ~image)]
    assert shares == pytest.approx([0.1, 0.1, 0.0526, 0.0474], abs=0.003)


def test_the_tasks_degrade_as_pillow_does_and_masks_have_every_size():
    pixels = np.random.default_rng(0).integers(64, 192, (16, 16, 3), np.uint8)
    photo, x = Image.fromarray(pixels), torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1
    blurred = photo.resize((4, 4), Image.Resampling.BICUBIC).resize((16, 16), Image.Resampling.BICUBIC)
    for ours, theirs in ((tasks.enlarge(tasks.shrink(x, 4), 4), blurred), (tasks.luminance(x), photo.convert("L"))):
        assert np.abs((ours[0].permute(1, 2, 0).numpy() + 1) * 127.5 - np.atleast_3d(theirs)).max() < 1.5
    areas = tasks.random_masks(streams(2000), 16, 16).mean((1, 2, 3))
    assert areas.min() > 0 and 0.04 < (areas == 1).float().mean() < 0.08 and (areas.histc(5, 0, 1) > 100).all()


def test_augmentation_moves_both_images_alike():
    conditions = Conditions(task="paired", image_channels=1, input_channels=2)
    settings = validate(hfgen.EDM.schema, {"method.augment": 1, "model.channels": 4, "model.num_blocks": 0})
    method, x = hfgen.EDM(settings, hfgen.DataInfo(4, (1, 8, 8), (), conditions=conditions)), torch.randn(4, 1, 8, 8)
    batch = method.augment(hfgen.Batch(x, None, streams(4), {"condition_image": torch.cat([x, x * 0 + 1], dim=1)}))
    torch.testing.assert_close(
        batch.condition["condition_image"], torch.cat([batch.samples, x * 0 + 1], dim=1), atol=1e-3, rtol=0
    )
    assert (batch.samples - x).abs().mean() > 0.3


@pytest.mark.parametrize(("most_bytes", "calls"), [(2**20, 3), (1, 4), (0, 5)])
def test_a_caption_is_encoded_once_while_there_is_room(everything, most_bytes, calls):
    encoder, seen = hfgen.TextEncoder(everything["model.text_encoder"]), []
    batches, cache = (
        (["a box", "red", "a box"], ["red", "a box", ""]),
        CaptionCache(encoder, torch.device("cpu"), most_bytes),
    )
    expected = [encoder(batch) for batch in batches]
    encoder.model.register_forward_hook(lambda *_: seen.append(1))
    torch.testing.assert_close([cache(batch, torch.as_tensor) for batch in batches], expected, atol=0, rtol=0)
    assert len(seen) == calls


# A model that has learnt its conditions


def test_it_takes_the_colour_from_the_prompt_and_the_shape_from_the_image(learnt):
    numbers = range(15)
    call = {"image": [shapes.outline(n) for n in numbers], "generator": seeded(), "output_type": "uint8"}
    samples = learnt([shapes.caption(n) for n in numbers], num_inference_steps=4, **call).images
    assert ((samples > 127) == (np.stack([shapes.image(n) for n in numbers]) > 127)).mean() > 0.995


def test_embeddings_give_what_their_prompts_give_and_a_negative_prompt_is_led_away_from(learnt):
    def draw(**arguments):
        return learnt(
            image=shapes.outline(4), generator=seeded(), output_type="raw", guidance_scale=2, **arguments
        ).images

    (states, mask), negative = learnt.encode_prompt(["a red box", "a box"]), learnt.encode_prompt("a blue box")
    expected = draw(prompt=["a red box", "a box"], negative_prompt="a blue box", num_images_per_prompt=2)
    for masks in ({}, {"prompt_attention_mask": mask}):
        found = draw(prompt_embeds=states, negative_prompt_embeds=negative.states, num_images_per_prompt=2, **masks)
        assert torch.equal(found, expected)
    away = [draw(batch_size=8, negative_prompt=f"a {colour} box").mean((0, 2, 3)).argmin() for colour in shapes.COLOURS]
    assert away == [0, 1, 2]
    with pytest.warns(UserWarning, match="only the first 6 tokens"):
        draw(prompt="a red box " * 10_000)
    with pytest.raises(UserError, match="only through guidance"):
        learnt(image=shapes.outline(4), negative_prompt="a blue box")
    with pytest.raises(UserError, match="needs its conditioning image"):
        learnt("a red box")


def test_scores_use_the_datas_conditions_and_add_psnr(learnt, everything):
    right = hfgen.evaluate(learnt, everything["data.source"], features="pixels", num=16).scores
    assert list(right) == ["fd", "kid", "psnr", "psnr_mean"] and right["psnr_mean"] >= right["psnr"] > 18
    shutil.copytree(everything["data.source"], "shuffled")
    for number in range(24):
        put(f"shuffled/outlines/{number}.png", encode(shapes.outline(number + 2)))
    assert hfgen.evaluate(learnt, "shuffled", "psnr", num=16).scores["psnr"] < right["psnr"] - 3
    with pytest.raises(UserError, match="scored on its data's captions"):
        hfgen.evaluate(learnt, "builtin:fashion", "psnr")


def test_the_preview_shows_condition_sample_and_truth_and_stays_off_the_card(learnt):
    preview = np.asarray(Image.open(learnt.loaded_from.parent / "previews/step-00000200.png"))
    condition, sample, truth = np.split(preview[:, -3 * 56 :] > 127, 3, axis=1)
    assert (condition[..., 0] == truth.any(2)).all() and (sample == truth).mean() > 0.98 and preview[:, :100].min() < 99
    assert learnt.card.preview is None and "box" not in learnt.card.text and "a second image" in learnt.card.text


def test_a_prompt_stays_text_in_a_file_name(learnt):
    put("sketch.png", encode(shapes.outline(1)))
    prompts = ["--prompt", "../../a <b>red</b> box", "--prompt", "箱" * 300]
    with pytest.warns(UserWarning, match="first 6 tokens"):
        main(["sample", str(learnt.loaded_from), "--out", "out", "--num", "2", "--image", "sketch.png", *prompts])
    names = sorted(path.name for path in Path("out").glob("0*"))
    assert names == ["000000-sketch-a-b-red-b-box.png", f"000001-sketch-{'箱' * 24}.png"]


# Runs


@pytest.mark.parametrize(
    ("method", "added"), [("edm", {"data.task": "colorize"}), ("edm2", {"data.task": "inpaint"}), ("flow", {})]
)
def test_a_model_that_gains_conditions_is_unchanged_at_first(everything, method, added):
    source = {"data.source": everything["data.source"]}
    before = train(method, source, {"data.conditions": ["labels"], "run.dir": "before", "optim.lr": 0.1})
    after = train(method, everything, added, {"run.init_from": "before", "optim.lr": 1e-12})
    x, inputs = torch.randn(2, 3, 8, 8), {"prompt": "a red box", "numbers": {"height": 6}, "image": shapes.image(0)}
    inputs |= {"mask_image": np.eye(8)} if method == "edm2" else {}
    expected = before.denoise(x, 0.5, "red")
    torch.testing.assert_close(after.denoise(x, 0.5, "red", **inputs), expected)
    assert (expected - before.denoise(x, 0.5, "blue")).abs().max() > 1e-5


@pytest.mark.parametrize(("method", "network"), [("edm", {}), ("flow", {"model.class_tokens": 0})])
def test_a_model_that_gains_classes_is_unchanged_at_first(method, network):
    before = train(method, network, {"data.conditional": False, "run.dir": "before", "optim.lr": 0.1})
    after = train(method, network, {"run.init_from": "before", "optim.lr": 1e-12})
    x = torch.randn(2, *before.latent_shape, generator=seeded())
    assert after.num_classes == 10
    torch.testing.assert_close(after.denoise(x, 0.5, 3), before.denoise(x, 0.5))


def test_a_deep_image_is_edited_on_the_range_that_the_model_was_trained_on():
    for level in range(8):
        put(f"scans/{level}.png", encode(np.full((8, 8), 585 * level, np.uint16)))
    pipe = train("edm", {"data.source": "scans"})
    kept = pipe(image="scans/2.png", strength=0, output_type="pt").images
    torch.testing.assert_close(kept, torch.full_like(kept, 2 / 7))


def test_an_upscaler_in_latents_takes_any_small_image_and_becomes_a_one_step_model(everything):
    settings = everything | {"data.task": "upscale", "data.upscale": 2, "data.vae": stand_ins.vae("vae", 2)}
    first = train("edm2", settings, {"run.dir": "first", "log.preview_every": 2, "optim.lr": 0.1})
    (large,) = first(image=np.full((3, 5, 3), 0.4), generator=seeded()).images
    assert (
        large.size == (10, 6) and np.abs(np.asarray(large.resize((5, 3), Image.Resampling.BICUBIC)) - 102.0).max() < 5
    )
    assert not any("text_encoder" in key for key in runs.state("first"))
    again = QUICK | {
        "data.source": everything["data.source"],
        "data.numeric_columns": "height",
        "run.init_from": "first",
    }
    again |= {
        "method.spaces": "pixels",
        "method.tracking": 0.5,
        "tracker.width": 8,
        "tracker.heads": 2,
        "tracker.depth": 0,
    }
    one_step = load(hfgen.train("tbsm", overrides=again))
    assert one_step.conditions == first.conditions
    given = {"prompt": "a red box", "image": np.zeros((4, 4, 3)), "numbers": [2]}
    others = {"prompt": "a blue ring", "image": np.ones((4, 4, 3)), "numbers": [6]}
    samples = [
        one_step(generator=seeded(), output_type="raw", **given | {key: other}).images for key, other in others.items()
    ]
    assert not any(torch.equal(one_step(generator=seeded(), output_type="raw", **given).images, x) for x in samples)


def test_packed_latents_keep_their_pairs_and_captions(everything):
    vae = stand_ins.vae("vae", 2)
    main(["data", "pack", everything["data.source"], "packed", f"data.vae={vae}"])
    text = {key: value for key, value in everything.items() if key.startswith("model")}
    train("flow", text, {"data.source": everything["data.source"], "data.vae": vae, "log.every": 1, "run.dir": "loose"})
    pipe = train("flow", text, {"data.source": "packed", "log.preview_every": 2})
    assert pipe.conditions == load("loose").conditions and pipe.conditions.input_channels == 5


def test_label_vectors_are_standardised_and_given_as_class_labels():
    labels = np.array([[number, 100.0] for number in range(16)]) + 0.5
    np.savez("data.npz", images=np.stack([shapes.image(number) for number in range(16)]), labels=labels)
    pipe = train("flow", {"data.source": "data.npz", "optim.lr": 0.1, "train.steps": 4, "log.preview_every": 4})
    assert list(pipe.conditions.number_mean) == [8, 100.5] and pipe.conditions.number_std == pytest.approx(
        [21.25**0.5, 1]
    )
    seen = []
    pipe.unet.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["numbers"]), with_kwargs=True)
    pipe(class_labels=[[8 + 21.25**0.5, 100.5]])
    assert seen[0].tolist() == [pytest.approx([1, 0, 1])]
    with pytest.raises(UserError, match=r"2 finite numbers for each image: label\[0\], label\[1\]"):
        pipe(numbers=[1, 2, 3])


def test_a_saved_run_keeps_the_conditions_that_it_had(everything):
    settings = {"data.source": shapes.write("data"), "data.conditions": ["labels"]}
    train("edm", settings)
    record = json.loads(Path("run/run.json").read_text())
    for part in ("settings", "requested"):  # as hfgen 0.1.0 wrote it
        del record[part]["data.conditions"]
    Path("run/run.json").write_text(json.dumps(record))
    assert not train("edm", {"data.source": settings["data.source"], "train.steps": 3}).conditions
    assert "Resuming at step 2" in Path("run/log.txt").read_text()


def test_a_card_of_a_text_model_shows_samples_but_no_caption(everything):
    text = {"data.conditions": ["captions"], "data.numeric_columns": None, "log.preview_every": 1}
    pipe = train("flow", everything, text, {"log.prompts": '[a box, "a ring, red"]'})
    assert Image.open("run/previews/step-00000002.png").size == (192 + 8 * 56, 2 * 56)
    assert Image.open("run/pipeline/preview.png").size == (8 * 56, 2 * 56) and "box" not in pipe.card.text
    assert str(Path(everything["model.text_encoder"]).parent) not in pipe.card.text


def test_a_method_that_cannot_use_a_condition_says_so(everything, capsys):
    settings = {"data.source": everything["data.source"]}
    hfgen.train("stylegan2", runs.tiny_config("stylegan2"), settings, dry_run=True)
    assert "The data holds captions, which this stylegan2 run cannot use." in capsys.readouterr().out
    with pytest.raises(UserError, match=r"data\.task asks for a conditioning image, which this stylegan2 run cannot"):
        hfgen.train("stylegan2", runs.tiny_config("stylegan2"), settings | {"data.task": "upscale"}, dry_run=True)
    with pytest.raises(UserError, match="no effect without captions"):
        train("edm", {"model.text_encoder": everything["model.text_encoder"]})
