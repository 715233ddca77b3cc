"""Writing a function of tensors as an ONNX graph that takes any batch size."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hfgen.errors import HfgenError, UserError, first_line
from hfgen.export.checking import compare

LOADING = '''from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

folder = Path(model)
if not folder.is_dir():
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(model))


def load(name):
    session = onnxruntime.InferenceSession(str(folder / name))
    return lambda **inputs: session.run(None, inputs)[0]


def save(image, name):
    """One of [C, H, W] in [-1, 1]."""
    pixels = np.clip(image * 127.5 + 128, 0, 255).astype(np.uint8)
    Image.fromarray(pixels.transpose(1, 2, 0) if 1 < len(pixels) <= 4 else np.hstack(pixels)).save(name)
'''
"""How every card's code begins."""

NOTE = "It needs only `onnxruntime`, NumPy and Pillow, and `huggingface_hub` to download it. Any batch size works."


def label_rows(classes: int) -> str:
    """Code for `labels`, from the argument `class_ids`, for `len(noise)` images."""
    return f"np.eye({classes + 1}, {classes}, dtype=np.float32)[np.broadcast_to(class_ids, len(noise))]"


def write_graph(
    path: Path, function: Callable[..., Tensor], owner: nn.Module, inputs: Mapping[str, Tensor], output: str
) -> float:
    """`function` takes three samples of `inputs` by keyword, and `owner` holds its weights.

    Returns the largest difference between the two, which is taken at another batch size than was traced.
    """
    runtime = _import_runtime()
    expected, names = function(**inputs), list(inputs)
    graph, example = _Graph(function, owner, names).eval(), tuple(value[:2].clone() for value in inputs.values())
    shapes = (tuple({0: "batch"} for _ in names),)
    try:
        with _quietly():
            options: dict[str, Any] = {"input_names": names, "output_names": [output], "dynamic_shapes": shapes}
            program = torch.onnx.export(graph, example, dynamo=True, verbose=False, **options)
    except torch.onnx.errors.OnnxExporterError as error:
        raise HfgenError(f"PyTorch cannot export {path.name}: {first_line(error.__cause__ or error)}.") from error
    assert program is not None
    parts: list[Any] = [program.model.graph, *program.model.graph.all_nodes()]
    for part in parts:
        part.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path)
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    if not all(isinstance(value.shape[0], str) for value in session.get_inputs()):
        raise HfgenError(f"The exported {path.name} would take only one batch size, so nothing was written.")
    return compare(session.run(None, {name: value.numpy() for name, value in inputs.items()})[0], expected, path.name)


class _Graph(nn.Module):
    def __init__(self, function: Callable[..., Tensor], owner: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.function, self.owner, self.names = function, owner, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(**dict(zip(self.names, inputs, strict=True)))


def _import_runtime() -> Any:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  (PyTorch's exporter needs it)
    except ImportError:
        raise UserError("Exporting to ONNX needs `pip install onnx onnxscript onnxruntime`.") from None
    return onnxruntime


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of much that does not bear on the result, which is checked anyway."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
