"""The page's controls, and the pipeline's call that their values make."""

import html
import warnings
from typing import Any

import gradio as gr
import numpy as np
from PIL import Image

from hfgen.errors import HfgenError, UserError, is_out_of_memory
from hfgen.pipelines import sampling
from hfgen.pipelines.drawing import to_image
from hfgen.pipelines.image import ClassId, ImagePipeline

MAX_IMAGES = 16
CSS = "#samples img, #condition img { image-rendering: pixelated; width: 100%; height: 100%; object-fit: contain }"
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
            try:
                with warnings.catch_warnings(record=True) as caught:
                    samples = generate(pipeline, dict(zip(controls, values, strict=True)))
            except (HfgenError, RuntimeError) as error:
                if not (isinstance(error, HfgenError) or is_out_of_memory(error)):
                    raise
                raise gr.Error(html.escape(str(error)), print_exception=False) from None
            for warning in caught:
                if warning.category is UserWarning:
                    gr.Warning(html.escape(str(warning.message)))
            return gr.Gallery(samples, columns=int(np.ceil(np.sqrt(len(samples)))))

        triggers = [button.click, *([controls["prompt"].submit] if "prompt" in controls else [])]
        gr.on(triggers, show, list(controls.values()), gallery, api_visibility="private")
    return page.queue(max_size=8)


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
        return {"canvas": _canvas()}
    if not pipeline.can_edit:
        return {}
    with gr.Accordion("Edit an image", open=False):
        return {"canvas": _canvas(), "strength": gr.Slider(0, 1, 0.8, step=0.05, label="Strength")}


def _canvas() -> gr.ImageEditor:
    return gr.ImageEditor(
        label="Image: paint over what should change",
        elem_id="canvas",
        type="pil",
        format="png",
        sources="upload",
        brush=gr.Brush(colors=["#ff00ff"], color_mode="fixed"),
        layers=False,
        transforms=(),
        buttons=[],
        height=400,
    )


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
    if canvas.get("background") is not None:
        inputs["image"] = canvas["background"]
        if canvas["layers"] and canvas["layers"][0].getbbox():
            inputs["mask_image"] = canvas["layers"][0].getchannel("A")
        if "strength" in values:
            inputs["strength"] = values["strength"]
    if task and "image" not in inputs:
        raise UserError("This model needs an image. Upload one.")
    if task == "inpaint" and "mask_image" not in inputs:
        raise UserError("Paint over the part of the image that should change.")
    return inputs
