"""Reading NVIDIA's `network-snapshot-*.pkl` files without running the code inside them.

A snapshot is a pickle that carries its classes' source text. Every global it names is looked up in an allow-list of
inert stand-ins, and any other is refused.
"""

import io
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hfgen.data.unpickling import NUMERIC_ARRAYS, Unpickler
from hfgen.errors import UserError, first_line


class Stored:
    """What a snapshot holds of one object: the name of its class and its attributes."""

    class_name = "ModuleDict"

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.state = state

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that were passed to its constructor."""
        return dict(self.state.get("_init_kwargs") or {})

    def tensors(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """The parameters and buffers of this module and those below it, by dotted name."""
        for name, tensor in {**self.state["_parameters"], **self.state["_buffers"]}.items():
            if tensor is not None:
                yield prefix + name, tensor
        for name, module in self.state["_modules"].items():
            if module is not None:
                yield from module.tensors(f"{prefix}{name}.")


class _Mapping(dict[str, Any]):
    """A dict that, like the class it stands for, accepts attributes."""


def _persistent(record: dict[str, Any]) -> Stored:
    stored = Stored()
    stored.class_name, stored.state = record["class_name"], record["state"]
    return stored


def _tensor(storage: Any, offset: int, shape: tuple[int, ...], stride: tuple[int, ...], *_autograd: Any) -> Tensor:
    # `as_strided` checks its bounds, where `set_` would grow the storage to whatever size the file claims.
    return torch.empty(0, dtype=storage.dtype).set_(storage.untyped()).as_strided(shape, stride, offset)


_ALLOWED: dict[str, Any] = NUMERIC_ARRAYS | {
    "builtins.set": set,
    "collections.OrderedDict": OrderedDict,
    "dnnlib.util.EasyDict": _Mapping,
    "torch._utils._rebuild_parameter": lambda tensor, *_autograd: tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.nn.modules.container.ModuleDict": Stored,
    "torch.storage._load_from_bytes": lambda raw: torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True),
    "torch_utils.persistence._reconstruct_persistent_obj": _persistent,
}


class _Unpickler(Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" == "dnnlib.tflib.network.Network":
            raise pickle.UnpicklingError("it is a TensorFlow snapshot, and only PyTorch ones can be converted")
        packages = ("torch_utils.persistence", "dnnlib.util")  # forks keep these inside a package of their own
        return super().find_class(next((known for known in packages if module.endswith(f".{known}")), module), name)


def read_snapshot(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")
            snapshot = _Unpickler(file, _ALLOWED).load()
    except Exception as error:  # a damaged pickle can fail in any way
        raise UserError(f"Cannot read {path} as a network snapshot: {first_line(error)}. Nothing in it ran.") from None
    if not isinstance(snapshot, dict):
        raise UserError(f"{path} is a pickle, but not a network snapshot.")
    return snapshot
