"""Editing without training, against closed forms."""

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, EDMEulerScheduler, FlowMatchEulerDiscreteScheduler, ModelMixin
from diffusers.configuration_utils import FrozenDict
from PIL import Image

from hfgen import EDMPipeline, EDMScheduler, EDMUNet, FlowPipeline, FlowScheduler, TBSMPipeline, UserError
from hfgen.diffusion.preconditioning import EDMPrecond
from hfgen.models.autoencoder import LatentSpace
from support import stand_ins


class TwoPixels(ModelMixin):
    """The best network for two pixels of deviation `std` and correlation 0.9, under EDM's form or a flow's."""

    config = FrozenDict(num_classes=0)
    sample_shape = (1, 1, 2)

    def __init__(self, is_flow, std=0.5):
        super().__init__()
        self.is_flow, self.calls = is_flow, []
        self.covariance = torch.nn.Parameter(std**2 * torch.tensor([[1, 0.9], [0.9, 1]]))

    def clean(self, x, signal, noise):
        system = signal**2 * self.covariance + noise**2 * torch.eye(2)
        return x @ (signal * torch.linalg.solve(system, self.covariance))

    def forward(self, x, time, class_labels, return_dict):
        if self.is_flow:
            self.calls.append((time.item(), x))
            return (self.clean(x, 1 - time, time),)
        sigma = (4 * time).exp()
        c = EDMPrecond().coefficients(sigma)
        self.calls.append((sigma.item(), x / c.c_in))
        return ((self.clean(x / c.c_in, 1, sigma) - c.c_skip * x / c.c_in) / c.c_out,)


def pipeline(kind, scheduler=None, **options):
    if kind == "edm":
        pipe = EDMPipeline(TwoPixels(False, **options), scheduler or EDMScheduler(solver="euler"))
    else:
        convention = {"prediction_type": "sample"}
        pipe = FlowPipeline(TwoPixels(True, **options), scheduler or FlowScheduler("euler"), convention=convention)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("std", [0.5, 1])
@pytest.mark.parametrize("kind", ["edm", "flow"])
def test_inpainting_draws_from_the_posterior_where_pasting_would_give_half_of_its_mean(kind, std):
    seen = torch.tensor([[0.5 + std / 2, 0.0]])  # the first pixel lies one deviation above the mean
    call = {"image": seen, "mask_image": np.array([[False, True]]), "generator": seeded(), "output_type": "raw"}
    pipe = pipeline(kind, std=std)
    with torch.inference_mode():
        first, second = (pipe(4000, num_inference_steps=64, **call).images.flatten(1) / std).T
    assert (first == 1).all()
    assert second.mean() == pytest.approx(0.90, abs=0.03) and second.std() == pytest.approx(0.44, abs=0.04)


@pytest.mark.parametrize(
    ("kind", "scheduler"),
    [
        ("edm", EDMScheduler()),
        ("edm", EDMEulerScheduler()),
        ("flow", FlowScheduler()),
        ("flow", FlowMatchEulerDiscreteScheduler()),
    ],
)
def test_an_edit_takes_the_last_steps_from_the_noised_image(kind, scheduler):
    pipe, noise, image = pipeline(kind, scheduler), torch.tensor([[[[1.0, -2.0]]]]), torch.tensor([[0.75, 0.25]])
    pipe(num_inference_steps=10, latents=noise)
    whole, pipe.unet.calls = pipe.unet.calls, []
    pipe(num_inference_steps=10, latents=noise, image=image, strength=0.35)
    levels = [level for level, _ in pipe.unet.calls]
    assert levels == [level for level, _ in whole[7 * scheduler.order :]]
    signal = 1 if kind == "edm" else 1 - levels[0]
    torch.testing.assert_close(pipe.unet.calls[0][1], signal * (2 * image - 1) + levels[0] * noise)


@pytest.fixture
def in_latents():
    torch.manual_seed(0)
    unet = EDMUNet(sample_size=4, in_channels=4, channels=8, channel_mult=[1], num_blocks=0)
    pipe = EDMPipeline(unet, EDMScheduler(), num_inference_steps=3)
    pipe.use_latents(LatentSpace([0.0] * 4, [1.0] * 4), AutoencoderKL.from_pretrained(stand_ins.vae("vae", 2)))
    return pipe


def test_in_latents_the_known_pixels_are_exact_and_a_strength_of_0_returns_the_image(in_latents):
    photo = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    mask = np.zeros((8, 8), np.uint8)
    mask[:, 3:] = 255
    (result,) = in_latents(image=Image.fromarray(photo), mask_image=Image.fromarray(mask), output_type="uint8").images
    assert (result[:, :3] == photo[:, :3]).all() and (result[:, 3:] != photo[:, 3:]).mean() > 0.9
    assert (in_latents(image=photo, strength=0, output_type="uint8").images == photo).all()


def test_every_form_of_an_image_and_a_mask_gives_the_same(in_latents):
    photo = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    mask = np.tri(8, dtype=np.uint8)
    Image.fromarray(photo).save("photo.png")
    Image.fromarray(mask).save("ones.png")
    Image.fromarray(np.dstack([255 * np.ones_like(photo), 255 * mask])).save("transparent.png")
    forms = [
        ("photo.png", "ones.png"),
        ([Image.fromarray(photo)], Image.fromarray(mask.astype(bool))),
        (photo / 255, "transparent.png"),
        (torch.tensor(photo).permute(2, 0, 1)[None] / 255, torch.tensor(mask.repeat(2, 0).repeat(2, 1)).float()),
    ]
    first, *others = (in_latents(image=i, mask_image=m, generator=seeded(), output_type="pt").images for i, m in forms)
    for other in others:
        torch.testing.assert_close(other, first, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": np.zeros((1, 2)), "strength": 0.05, "num_inference_steps": 10}, "leaves none of the 10 steps"),
        ({"image": np.zeros((1, 2)), "strength": 2}, "from 0 to 1"),
        ({"strength": 0.5}, "needs an image"),
        ({"mask_image": np.zeros((1, 2))}, "needs an image"),
        ({"image": np.zeros((10, 20)), "mask_image": np.zeros((20, 10))}, "does not fit"),
        ({"image": -np.ones((1, 2))}, "should run from 0 to 1"),
        ({"image": "missing.png"}, "Cannot read missing.png"),
        ({"image": [np.zeros((1, 2))] * 2, "batch_size": 3}, "batch_size gives 3, image gives 2"),
        ({"prompt": "a cat"}, "without captions"),
        ({"batch_size": "a cat"}, "without captions"),
        ({"numbers": [1]}, "without numbers"),
    ],
)
def test_what_cannot_be_done_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        pipeline("flow")(**arguments)


def test_a_one_step_model_refuses_to_edit():
    with pytest.raises(UserError, match="cannot edit"):
        TBSMPipeline(TwoPixels(True))(image=np.zeros((1, 2)))
