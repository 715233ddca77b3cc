"""Strict loading: Diffusers only warns when a weights file does not fit its model."""

from collections.abc import Callable
from typing import Any

from diffusers import ModelMixin

from hfgen.errors import UserError, listing


def load_strictly(from_pretrained: Callable[..., Any], source: Any, **options: Any) -> Any:
    """Call a model's `from_pretrained` on safetensors only, and refuse missing or surplus tensors."""
    wants_report = options.pop("output_loading_info", False)
    model, report = from_pretrained(source, output_loading_info=True, **options | {"use_safetensors": True})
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


class StrictModel(ModelMixin):
    """The base of hfgen's networks. They load strictly through any loader, the stock one included."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        return load_strictly(super().from_pretrained, pretrained_model_name_or_path, **kwargs)
