"""LoRA (Hu et al., arXiv 2106.09685) on a network, through peft: a layer's W acts as W + (α/r)·B·A."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from hfgen.errors import UserError, did_you_mean, first_line, listing
from hfgen.installation import install_command
from hfgen.models.base import rebuilt

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
DEFAULT_TARGETS = {
    "EDMUNet": ("qkv", "proj", "conv0", "conv1", "affine"),
    "DiffusionTransformer": ("qkv", "proj", "up", "down"),
    "UNet2DModel": (*_ATTENTION, "conv1", "conv2", "time_emb_proj"),
    "DiTTransformer2DModel": (*_ATTENTION, "net.0.proj", "net.2"),
    "UNet2DConditionModel": _ATTENTION,
}
"""By the network's class. A U-Net with little attention needs its convolutions adapted too."""

_CONFIG_KEY, _OWN_KEY = "lora_adapter_metadata", "hfgen"
_SCALING = ("r", "lora_alpha", "alpha_pattern", "use_rslora")
_PREFIXES = ("unet.", "transformer.")


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise UserError(f"LoRA needs `{install_command('peft')}`.") from None
    return peft


def adaptable_layers(network: nn.Module) -> list[str]:
    """A subclass of these two may use its weight in another way than peft's adapter does."""
    return [name for name, layer in network.named_modules() if type(layer) in (nn.Linear, nn.Conv2d)]


def choose_layers(network: nn.Module, targets: Sequence[str] | None) -> list[str]:
    """Those whose names end in one of `targets`; by default the usual ones for the network."""
    layers, kind = adaptable_layers(network), type(network).__name__
    if not layers or not (targets or kind in DEFAULT_TARGETS):
        raise UserError(f"LoRA cannot adapt the layers of this {kind}. Leave lora.rank out, to train them all.")
    ends = targets or DEFAULT_TARGETS[kind]
    matches = {end: [name for name in layers if f".{name}".endswith(f".{end}")] for end in ends}
    for end in targets or ():
        if not matches[end]:
            known = sorted({name.rpartition(".")[2] for name in layers})
            raise UserError(
                f"lora.targets: {end} matches no layer.{did_you_mean(end, known)} Known: {listing(known, 30)}."
            )
    return sorted({name for names in matches.values() for name in names})


def add_adapters(network: nn.Module, layers: Sequence[str], **config: Any) -> None:
    """B starts at zero, so nothing changes yet. Only the adapters require gradients afterwards."""
    peft = import_peft()
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=list(layers), **config), network)


def fused(network: Any, scale: float = 1.0) -> Any:
    """A network without adapters whose weights hold `scale` times their effect. The given one stays as it is."""
    merged = {}
    with torch.no_grad():
        for name, layer in network.named_modules():
            if hasattr(layer, "lora_A"):
                weight = layer.base_layer.weight
                merged[f"{name}.weight"] = weight.float() + scale * layer.get_delta_weight("default").float()
    return rebuilt(network, {}, merged)


def save_adapter(network: Any, path: Path, prefix: str, whole: Collection[str], own: Mapping[str, Any]) -> None:
    """In Diffusers' format. The tensors named in `whole` are saved as they are, and `own` in the header."""
    weights = network.state_dict()
    tensors = {name.replace(".default.", "."): tensor for name, tensor in weights.items() if ".lora_" in name}
    tensors |= {name: weights[name] for name in whole}
    config = network.peft_config["default"].to_dict()
    config = {key: config[key] for key in (*_SCALING, "rank_pattern")}
    config["target_modules"] = sorted({name.partition(".lora_")[0] for name in tensors if ".lora_" in name})
    header = {"format": "pt", _CONFIG_KEY: json.dumps({f"{prefix}.{key}": value for key, value in config.items()})}
    header[_OWN_KEY] = json.dumps({"whole": sorted(whole), **own})
    save_file({f"{prefix}.{name}": tensor.cpu().contiguous() for name, tensor in tensors.items()}, path, header)


class AdapterFile:
    """A LoRA in Diffusers' format, with or without the name of a pipeline's component before its keys."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata() or {}
                tensors = {_plain(key): file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            config = {_plain(key): value for key, value in json.loads(header.get(_CONFIG_KEY, "{}")).items()}
            self.own: dict[str, Any] = dict(json.loads(header.get(_OWN_KEY, "{}")))
            self.whole = {name: tensors.pop(name) for name in self.own.get("whole", ())}
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"Cannot read {path} as a LoRA in safetensors: {first_line(error)}.") from None
        self.tensors: dict[str, Tensor] = tensors
        self.scaling = {key: config[key] for key in _SCALING if key in config}

    def add_to(self, network: nn.Module, scale: float) -> None:
        """Every tensor must find its layer. Diffusers' loader only warns of those that do not."""
        layers = [name for name in adaptable_layers(network) if f"{name}.lora_A.weight" in self.tensors]
        wanted = {f"{name}.lora_{half}.weight" for name in layers for half in "AB"}
        if not layers:
            raise UserError(f"{self.name} matches no layer of this model. It holds {listing(self.tensors, 2)}.")
        if wanted != self.tensors.keys():
            unmatched = listing(sorted(wanted ^ self.tensors.keys()), 2)
            raise UserError(f"{self.name} does not match the layers of this model's network: {unmatched}.")
        ranks = {f"^{name}": len(self.tensors[f"{name}.lora_A.weight"]) for name in layers}
        scaling = self.scaling if "lora_alpha" in self.scaling else {"alpha_pattern": ranks}  # else α = r
        add_adapters(network, layers, rank_pattern=ranks, **scaling)
        for key, tensor in self.tensors.items():
            parameter = network.get_parameter(key.replace(".weight", ".default.weight"))
            if parameter.shape != tensor.shape:
                shapes = f"{list(tensor.shape)}, and not {list(parameter.shape)}"
                raise UserError(f"{self.name} is for another model: {key} is {shapes}.")
            parameter.data.copy_(tensor * (scale if ".lora_B." in key else 1))
        network.eval()


def _plain(key: str) -> str:
    key = next((key.removeprefix(prefix) for prefix in _PREFIXES if key.startswith(prefix)), key)
    return key.replace(".lora.down.", ".lora_A.").replace(".lora.up.", ".lora_B.")  # as Diffusers' trainers write it
