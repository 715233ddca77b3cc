"""The page's controls, and the pipeline's call that their values make."""

import html
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr
import numpy as np
from PIL import Image

from hfgen.config.conditions import Conditions
from hfgen.errors import HfgenError, UserError, is_out_of_memory
from hfgen.pipelines import sampling
from hfgen.pipelines.drawing import to_bytes, to_image
from hfgen.pipelines.image import ClassId, ImagePipeline
from hfgen.pipelines.reading import GivenImages

MAX_IMAGES, CANVAS_SIDE = 16, 336
CSS = """
#samples img, #condition img { image-rendering: pixelated; width: 100%; height: 100%; object-fit: contain }
#samples .grid-wrap { max-height: none }
"""
_CONDITIONS = {"paired": "Conditioning image", "upscale": "Small image", "colorize": "Image to colour"}
_NUMBER = "number:"


def build(pipeline: ImagePipeline, name: str) -> gr.Blocks:
    with gr.Blocks(title="hfgen", analytics_enabled=False) as page:
        with gr.Row():
            with gr.Column(scale=2):
                controls = _conditions(pipeline) | _images(pipeline) | _options(pipeline)
            with gr.Column(scale=3):
                button = gr.Button("Generate", variant="primary")
                gallery = gr.Gallery(
                    label=f"Samples of {name}", elem_id="samples", format="png", columns=2, buttons=["download"]
                )

        def show(*values: Any) -> gr.Gallery:
            with _as_messages():
                samples = generate(pipeline, dict(zip(controls, values, strict=True)))
            return gr.Gallery(samples, columns=int(np.ceil(np.sqrt(len(samples)))))

        triggers = [button.click, *([controls["prompt"].submit] if "prompt" in controls else [])]
        gr.on(triggers, show, list(controls.values()), gallery, api_visibility="private")
    return page.queue(max_size=8)


@contextmanager
def _as_messages() -> Iterator[None]:
    """Show mistakes and warnings on the page, which reads them as HTML."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    except (HfgenError, RuntimeError) as error:
        if not (isinstance(error, HfgenError) or is_out_of_memory(error)):
            raise
        message = re.sub(r"\S*[0-9a-f]{64}[/\\]", "", str(error))  # an upload, without Gradio's folder
        raise gr.Error(html.escape(message), print_exception=False) from None
    for warning in caught:
        if warning.category is UserWarning:
            gr.Warning(html.escape(str(warning.message)))


def _conditions(pipeline: ImagePipeline) -> dict[str, Any]:
    conditions, controls = pipeline.conditions, dict[str, Any]()
    if conditions.text_dim:
        controls["prompt"] = gr.Textbox(label="Prompt")
        if "guidance_scale" in pipeline.sliders():
            controls["negative_prompt"] = gr.Textbox(label="Negative prompt", info="It needs guidance above 1.")
    if pipeline.num_classes:
        choices = [(name, index) for index, name in enumerate(pipeline.class_names)]
        controls["classes"] = gr.Dropdown(choices, multiselect=True, label="Classes", info="They are taken in turn.")
    if names := conditions.number_names:
        with gr.Accordion("Numbers", open=len(names) <= 8), gr.Row():
            for name, mean in zip(names, conditions.number_mean, strict=True):
                controls[_NUMBER + name] = gr.Number(float(f"{mean:.4g}"), label=name)
    return controls


def _images(pipeline: ImagePipeline) -> dict[str, Any]:
    task = pipeline.conditions.task
    if task in _CONDITIONS:  # as a file, so that it is read as the training data was
        options: dict[str, Any] = {"type": "filepath", "image_mode": None, "sources": "upload", "buttons": []}
        return {"image": gr.Image(label=_CONDITIONS[task], elem_id="condition", height=280, **options)}
    if task:
        return _painting(pipeline)
    if not pipeline.can_edit:
        return {}
    with gr.Accordion("Edit an image", open=False):
        return _painting(pipeline) | {"strength": gr.Slider(0, 1, 0.8, step=0.05, label="Strength")}


def _painting(pipeline: ImagePipeline) -> dict[str, Any]:
    """The canvas gets a copy of a fixed size. With its own uploads, it would hang on a large photograph."""
    file = gr.File(label="Image", elem_id="file", height=140)
    canvas = gr.ImageEditor(
        label="Paint what should change",
        elem_id="canvas",
        type="pil",
        format="png",
        sources=(),
        brush=gr.Brush(CANVAS_SIDE // 16, ["#ff00ff"], color_mode="fixed"),
        layers=False,
        transforms=(),
        buttons=[],
        height=CANVAS_SIDE + 80,
        visible=False,
    )

    def show(path: str | None) -> Any:
        with _as_messages():
            return gr.update(value=path and _copy_to_paint_on(pipeline, path), visible=bool(path))

    file.change(show, file, canvas, api_visibility="private")
    return {"image": file, "canvas": canvas}


def _copy_to_paint_on(pipeline: ImagePipeline, path: str) -> Image.Image:
    image = GivenImages(path, "image")
    size = image.sizes[0]
    height, width = (max(1, round(side * CANVAS_SIDE / max(size))) for side in size)
    pixels = image.read(3, *min(size, (height, width)), Conditions(image_range=pipeline.conditions.sample_range))
    return to_image(to_bytes(pixels)[0]).resize((width, height), Image.Resampling.NEAREST)


def _options(pipeline: ImagePipeline) -> dict[str, Any]:
    controls: dict[str, Any] = {
        argument: gr.Slider(min(low, default), max(high, default), default, step=step, label=label)
        for argument, (label, default, low, high, step) in pipeline.sliders().items()
    }
    controls["count"] = gr.Slider(1, MAX_IMAGES, 4, step=1, precision=0, label="Images")
    return controls | {"seed": gr.Number(0, label="Seed", precision=0)}


def generate(pipeline: ImagePipeline, values: dict[str, Any]) -> list[tuple[Image.Image, str | None]]:
    """The images that `hfgen sample` makes of the same inputs, each with its class."""
    if any(value is None for name, value in values.items() if name not in ("image", "canvas", "classes")):
        raise UserError("A box is empty. Enter a number there.")
    inputs = _inputs(pipeline, values)
    classes = list(map(ClassId, values.get("classes") or ([] if inputs else range(pipeline.num_classes))))
    inputs |= {name: type(slider.step)(values[name]) for name, slider in pipeline.sliders().items()}
    is_large = pipeline.conditions.task == "upscale"  # the input sets the size
    size = 1 if is_large else sampling.default_batch_size(pipeline)
    names, samples = pipeline.class_names, []
    for batch in sampling.generate(pipeline, values["count"], values["seed"], classes, size, **inputs):
        captions = [names[label] for label in batch.labels] if batch.labels else [None] * len(batch.images)
        samples += list(zip(map(to_image, batch.images), captions, strict=True))
    return samples


def _inputs(pipeline: ImagePipeline, values: dict[str, Any]) -> dict[str, Any]:
    inputs = {name: values[name] for name in ("prompt", "negative_prompt", "image") if values.get(name)}
    if names := pipeline.conditions.number_names:
        inputs["numbers"] = {name: values[_NUMBER + name] for name in names}
    canvas, task = values.get("canvas") or {}, pipeline.conditions.task
    if "image" in inputs:
        if canvas.get("layers") and canvas["layers"][0].getbbox():
            inputs["mask_image"] = canvas["layers"][0].getchannel("A")
        if "strength" in values:
            inputs["strength"] = values["strength"]
    if task and "image" not in inputs:
        raise UserError("This model needs an image. Upload one.")
    if task == "inpaint" and "mask_image" not in inputs:
        raise UserError("Paint over the part of the image that should change.")
    return inputs
