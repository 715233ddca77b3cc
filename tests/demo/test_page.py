"""Which controls each kind of model gets, and what their values make."""

import numpy as np
import pytest
from PIL import Image

import hfgen
from hfgen.cli import main
from support import runs, shapes, stock

pytest.importorskip("gradio")
from hfgen.demo import page

load = hfgen.AutoPipeline.from_pretrained
COMMON, EDITING = ["Images", "Seed"], ["Edit an image", "Image", "Paint what should change", "Strength"]
CAMERA = ["Yaw, in radians", "Pitch, in radians", "Field of view, in degrees"]


def trained(method, **changes):
    settings = {key: value for key, value in stock.RUN.items() if key != "data.source"} | {"train.steps": 1}
    return load(hfgen.train(method, runs.tiny_config(method), settings | changes))


def labels(pipeline):
    found = [getattr(block, "label", None) for block in page.build(pipeline, "run").blocks.values()]
    return [label for label in found if label and label != "Samples of run"]


@pytest.mark.parametrize(
    ("method", "changes", "expected"),
    [
        ("edm", {"data.conditional": False}, [*EDITING, "Steps"]),
        ("edm", {"method.label_dropout": 0}, ["Classes", *EDITING, "Steps"]),
        ("flow", {"method.label_dropout": 0.1}, ["Classes", *EDITING, "Steps", "Guidance"]),
        ("flow", {"data.task": "inpaint", "data.conditions": ["image"]}, [*EDITING[1:3], "Steps", "Guidance"]),
        ("tbsm", {"method.t_sampling": [1]}, ["Classes"]),
        ("stylegan2", {"data.conditional": False}, ["Truncation"]),
        ("stylenerf", {"data.conditional": False}, ["Truncation", *CAMERA]),
    ],
)
def test_a_page_shows_only_what_the_model_takes(method, changes, expected):
    assert labels(trained(method, **changes)) == [*expected, *COMMON]


def test_every_condition_reaches_the_model_as_it_does_from_the_command_line():
    pipeline = trained("flow", **shapes.settings("data"), **{"train.steps": 3, "optim.lr": 0.1})
    shown = ["Prompt", "Negative prompt", "Classes", "Numbers", "height", "Conditioning image", "Steps", "Guidance"]
    assert labels(pipeline) == [*shown, *COMMON]
    outline = "data/shapes/outlines/1.png"
    values = {"prompt": "a red box", "negative_prompt": "blue", "classes": [2], "number:height": 3, "image": outline}
    values |= {"num_inference_steps": 3, "guidance_scale": 2, "count": 2, "seed": 5}
    options = (
        f"--negative-prompt blue --classes 2 --numbers 3 --image {outline} --steps 3 --guidance 2 --num 2 --seed 5"
    )
    main(["sample", "run", "--out", "out.npz", "--prompt", "a red box", *options.split()])
    images, captions = zip(*page.generate(pipeline, values), strict=True)
    assert np.array_equal(images, np.load("out.npz")["images"]) and captions == (pipeline.class_names[2],) * 2
    for change, message in (({"image": None}, "needs an image"), ({"number:height": None}, "A box is empty")):
        with pytest.raises(hfgen.UserError, match=message):
            page.generate(pipeline, values | change)


def test_the_camera_moves_around_one_object():
    pipeline = trained("stylenerf")
    values = {name: slider.default for name, slider in pipeline.sliders().items()} | {"count": 1, "seed": 0}
    (front, _), (side, _) = (page.generate(pipeline, values | {"yaw": yaw})[0] for yaw in (0, 1))
    assert front != side and front == page.generate(pipeline, values | {"yaw": 0})[0][0]


def test_an_inpainting_model_asks_for_a_mask():
    pipeline = trained("flow", **{"data.task": "inpaint"})
    canvas = {"background": Image.new("RGBA", (8, 8), "white"), "layers": [Image.new("RGBA", (8, 8))]}
    with pytest.raises(hfgen.UserError, match="Paint over"):
        page.generate(pipeline, {"image": "photo.png", "canvas": canvas, "count": 1, "seed": 0})


def test_a_model_without_images_is_refused(capsys):
    trained("belfusion")
    with pytest.raises(SystemExit):
        main(["demo", "run"])
    assert "predict for motion" in capsys.readouterr().err
