"""A style-based generator as one ONNX graph, from z to the image."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hfgen.export import onnx
from hfgen.export.checking import Export, compare, normal
from hfgen.stylegan2.pipeline import StyledPipeline


def to_onnx(pipeline: StyledPipeline, folder: Path) -> Export:
    noise = pipeline.generator.const_noise()
    return export_styled(pipeline, folder, lambda ws: pipeline.generator(ws, noise), {}, "")


def export_styled(
    pipeline: StyledPipeline, folder: Path, synthesise: Callable[..., Tensor], others: Mapping[str, Tensor], note: str
) -> Export:
    """`synthesise` takes ws and further inputs, whose defaults for one image are `others`. A call takes those too."""
    network, classes = pipeline.generator, pipeline.num_classes
    z, psi = normal(3, *pipeline.latent_shape), torch.tensor([1, 0.7, 0.2])
    inputs = {"z": z, "truncation_psi": psi} | {name: torch.stack([value] * 3) for name, value in others.items()}
    parameters, labels = "", ""
    given: dict[str, Any] = {}
    if classes:
        given = {"class_ids": [index % classes for index in range(3)]}
        inputs["labels"] = torch.eye(classes)[given["class_ids"]]
        parameters, labels = ", class_ids=0", f", labels={onnx.label_rows(classes)}"
    elif network.labels is not None:
        inputs["labels"] = network.labels[torch.arange(3) % len(network.labels)]
        given = {"labels": inputs["labels"].numpy()}
        parameters, labels = ", labels=0", f", labels=each(labels, {network.labels.shape[1]})"

    def generate(z: Tensor, truncation_psi: Tensor, labels: Tensor | None = None, **rest: Tensor) -> Tensor:
        return synthesise(network.w_avg.lerp(network.styles(z, labels), truncation_psi[:, None, None]), **rest)

    error = onnx.write_graph(folder / "generator.onnx", generate, network, inputs, "images")
    parameters += "".join(f", {name}={value.flatten()[0].item():.8g}" for name, value in others.items())
    passed = "".join(f", {name}=each({', '.join(map(str, [name, *value.shape]))})" for name, value in others.items())
    code = f'''{onnx.LOADING}

generator = load("generator.onnx")


def sample(noise, truncation_psi=1{parameters}):
    """Images of [N, C, H, W] in [-1, 1]. Each other argument is one for all of them, or one for each."""

    def each(value, *shape):
        return np.broadcast_to(np.float32(value), (len(noise), *shape)).copy()

    return generator(z=noise, truncation_psi=each(truncation_psi){labels}{passed})'''

    def check(names: dict[str, Any]) -> float:
        expected = pipeline(ws=pipeline.styles(None, inputs.get("labels"), 0.7, latents=z), output_type="raw").images
        return max(error, compare(names["sample"](z.numpy(), 0.7, **given), expected, "sampler"))

    example = f"noise = np.random.default_rng(0).standard_normal((1, {len(z[0])}), np.float32)\n"
    return Export(code, example + 'save(sample(noise)[0], "sample.png")', f"{onnx.NOTE}{note}", check)
