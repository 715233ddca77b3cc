"""Strict loading: Diffusers only warns when a weights file does not fit its model."""

import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate import init_empty_weights
from diffusers import ModelMixin
from torch import Tensor

from hfgen.errors import UserError, first_line, listing


def load_strictly(from_pretrained: Callable[..., Any], source: Any, **options: Any) -> Any:
    """Call a model's `from_pretrained` by default on safetensors only, and refuse missing or surplus tensors."""
    wants_report = options.pop("output_loading_info", False)
    model, report = from_pretrained(source, output_loading_info=True, **{"use_safetensors": True} | options)
    for problem, key in (("lack", "missing_keys"), ("hold the unknown", "unexpected_keys")):
        if report[key]:
            raise UserError(
                f"The weights in {source} {problem} {listing(report[key], 4)}, so they do not belong to its "
                "config.json. Save or download the model again."
            )
    # The loader leaves tensors mapped from the file: unaligned, which changes rounding, and lost if it is overwritten.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    for module in model.modules():  # a buffer is a view, and would keep the whole file mapped through its base
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.clone())
    return (model, report) if wants_report else model


def weight_files(names: Sequence[str], folder: str, variant: str | None = None) -> list[str]:
    """Of a repository's files, the weights in `folder`, which is empty or ends in a slash. Safetensors come first."""
    stem = re.escape(folder) + "(diffusion_pytorch_model|pytorch_model|model)"
    stem += (re.escape(f".{variant}") if variant else "") + r"(-\d+-of-\d+)?"
    safe, pickled = (
        [name for name in names if re.fullmatch(rf"{stem}\.{end}", name)] for end in ("safetensors", "bin")
    )
    return safe or pickled


def load_foreign(kind: Any, folder: Path, **options: Any) -> Any:
    """A Diffusers model that others saved. Without safetensors, PyTorch reads only the tensors of its pickle."""
    found = weight_files([path.name for path in folder.glob("*")], "", options.get("variant"))
    is_pickled = any(name.endswith(".bin") for name in found)
    try:
        return load_strictly(kind.from_pretrained, folder, use_safetensors=not is_pickled, **options)
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, TypeError, NotImplementedError, pickle.UnpicklingError) as error:
        raise UserError(f"Cannot load the {kind.__name__} in {folder}: {first_line(error)}.") from None


def rebuilt(network: Any, changes: Mapping[str, Any], tensors: Mapping[str, Tensor] | None = None) -> Any:
    """The network with `changes` to its config, in eval mode, and without any LoRA.

    It shares the weights that `tensors` do not replace.
    """
    config = {key: value for key, value in network.config.items() if key != "_use_default_values"}
    with init_empty_weights():
        copy = type(network).from_config(config | dict(changes))
    weights = {name.replace(".base_layer.", "."): tensor for name, tensor in network.state_dict().items()}
    lowest = min((parameter.dtype for parameter in network.parameters()), key=lambda dtype: dtype.itemsize)
    for name, tensor in (tensors or {}).items():
        usual = tensor.dtype if name.partition(".")[0] in (network._keep_in_fp32_modules or ()) else lowest
        weights[name] = tensor.to(network.device, weights[name].dtype if name in weights else usual)
    copy.load_state_dict({name: weights[name] for name in copy.state_dict() if name in weights}, assign=True)
    return copy.to(network.device).eval()


class StrictModel(ModelMixin):
    """The base of hfgen's networks. They load strictly through any loader, the stock one included."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        options = kwargs | {"use_safetensors": True}
        return load_strictly(super().from_pretrained, pretrained_model_name_or_path, **options)
