import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler

from hfgen import EDMPipeline, EDMScheduler, EDMUNet, HfgenError
from hfgen.diffusion.preconditioning import VEPrecond
from hfgen.pipelines.drawing import to_bytes
from support import reference

NAMES = ["ant", "bee", "cat", "Dog, small", "7"]


@pytest.fixture
def pipe():
    source = reference.pipeline("ddpmpp_edm")
    pipe = EDMPipeline.assemble(source.unet, source.preconditioning, NAMES, num_inference_steps=2)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def raw(pipe, **options):
    return pipe(**{"generator": seeded(), "output_type": "raw"} | options).images


@pytest.mark.parametrize(
    "labels", [["cat", "ant"], ["CAT", 0], torch.tensor([2, 0]), np.array([2, 0]), torch.eye(5)[[2, 0]]]
)
def test_classes_by_name_id_or_row(pipe, labels):
    assert torch.equal(raw(pipe, class_labels=labels), raw(pipe, class_labels=[2, 0]))
    assert not torch.equal(raw(pipe, class_labels=labels), raw(pipe, class_labels=[0, 2]))


def test_one_label_serves_the_batch(pipe):
    assert torch.equal(raw(pipe, class_labels="bee", batch_size=3), raw(pipe, class_labels=[1, 1, 1]))


def test_class_lists_as_typed(pipe):
    assert [pipe.parse_classes(text) for text in ("all", "3, cat", "Dog, small", "7")] == [
        [*range(5)],
        [3, 2],
        [3],
        [4],
    ]


def test_each_image_follows_its_own_generator(pipe):
    pipe.scheduler = EDMScheduler(s_churn=1)
    assert reference.error(raw(pipe, generator=[seeded(1), seeded(2)])[1:], raw(pipe, generator=[seeded(2)])) < 1e-3


def test_output_types_show_the_same_image(pipe):
    x = raw(pipe, batch_size=2)
    pil, array, tensor = (raw(pipe, batch_size=2, output_type=kind) for kind in ("pil", "np", "pt"))
    assert torch.equal(tensor, (x / 2 + 0.5).clamp(0, 1))
    assert np.array_equal(array, tensor.permute(0, 2, 3, 1))
    assert np.abs(np.stack(pil) - 255 * array).max() <= 0.501


def test_every_byte_survives_the_model_range():
    values = torch.arange(256.0)
    assert to_bytes((values / 127.5 - 1).reshape(1, 1, 1, -1)).flatten().tolist() == values.tolist()


def test_guidance_extrapolates_from_the_unconditional_denoiser(pipe):
    noise = torch.randn(1, 3, 8, 8, generator=seeded())
    conditional, unconditional = pipe.denoise(80 * noise, 80, "cat"), pipe.denoise(80 * noise, 80)
    guided = raw(pipe, latents=noise, class_labels="cat", num_inference_steps=1, guidance_scale=3)
    assert reference.error(guided, unconditional + 3 * (conditional - unconditional)) < 1e-4


def test_guidance_matches_the_reference():
    v = reference.vectors("edm2")
    inputs = {"latents": v["heun_noise"], "class_labels": v["heun_class_labels"], "num_inference_steps": 6}
    with pytest.warns(UserWarning):
        assert reference.error(raw(reference.pipeline("edm2"), guidance_scale=2, **inputs), v["guided_output"]) < 1e-4


@pytest.mark.parametrize("classes", [0, 5], ids=["unconditional guide", "autoguidance"])
def test_another_model_guides_with_its_own_preconditioning(pipe, classes):
    torch.manual_seed(0)
    guide = EDMPipeline.assemble(EDMUNet("ncsnpp", 8, 3, classes, 0, 8, [1], 0), VEPrecond())
    guide.unet.head.weight.data.normal_()
    guide.save_pretrained("guide")
    noise = torch.randn(1, 3, 8, 8, generator=seeded())
    ours, theirs = pipe.denoise(80 * noise, 80, 2), guide.denoise(80 * noise, 80, 2 if classes else None)
    for given in (guide, "guide"):
        guided = raw(pipe, latents=noise, class_labels=2, num_inference_steps=1, guidance_scale=3, guide=given)
        assert reference.error(guided, theirs + 3 * (ours - theirs)) < 1e-4


def test_the_guide_is_asked_only_inside_the_interval(pipe):
    guide, asked = reference.pipeline("ddpmpp_edm"), []
    guide.unet.register_forward_pre_hook(lambda _, inputs: asked.append((4 * inputs[1]).exp().item()))
    raw(pipe, guide=guide, guidance_scale=2, guidance_interval=(0.5, 6), num_inference_steps=6)
    assert asked == pytest.approx([5.8389, 5.8389, 0.9654, 0.9654], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "scale", "message"),
    [("ncsnpp_ve", 2, "same channels"), ("adm_vp", 2, "has 4 classes"), ("ddpmpp_edm", 1, "does nothing")],
)
def test_a_guide_that_cannot_work_is_refused(pipe, name, scale, message):
    with pytest.raises(HfgenError, match=message):
        pipe(guide=reference.pipeline(name), guidance_scale=scale)


def test_guidance_without_label_dropout_warns():
    with pytest.warns(UserWarning, match="without label dropout"):
        reference.pipeline("ddpmpp_edm")(guidance_scale=2, num_inference_steps=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_labels": ["catt"]}, "Did you mean cat"),
        ({"class_labels": [5]}, "from 0 to 4"),
        ({"class_labels": [-1]}, "from 0 to 4"),
        ({"class_labels": [[1.0, 0.0]]}, "rows of 5"),
        ({"class_labels": [0, 1], "batch_size": 3}, "batch_size gives 3, class_labels gives 2"),
        ({"latents": torch.zeros(1, 1, 8, 8)}, r"should be \[1, 3, 8, 8\]"),
        ({"output_type": "jpeg"}, "pil, np, pt, raw"),
    ],
)
def test_bad_arguments_are_refused(pipe, options, message):
    with pytest.raises(HfgenError, match=message):
        pipe(**options)


@pytest.mark.parametrize("options", [{"class_labels": [0]}, {"guidance_scale": 2}])
def test_an_unconditional_model_takes_no_classes(options):
    with pytest.raises(HfgenError, match="unconditional"):
        reference.pipeline("ncsnpp_ve")(**options)


def test_a_scheduler_with_another_contract_is_refused(pipe):
    pipe.scheduler = DDIMScheduler()
    with pytest.raises(HfgenError, match="DDIMScheduler cannot sample"):
        pipe()
