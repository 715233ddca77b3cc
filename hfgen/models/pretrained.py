"""Finding a `transformers` vision model, and how it wants its images."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from torch import Tensor

from hfgen import hub
from hfgen.errors import UserError, first_line, listing
from hfgen.installation import install_command

ALIASES = {
    **{name: f"facebook/{name}" for name in ("dinov2-small", "dinov2-base", "dinov2-large")},
    **{name: f"microsoft/{name}" for name in ("resnet-18", "resnet-50")},
    "mae-base": "facebook/vit-mae-base",
    "siglip2-base": "google/siglip2-base-patch16-256",
}


def import_transformers(name: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError(f"The features {name} need `{install_command('transformers')}`.") from None
    return transformers


def locate(name: str, weights: bool = True) -> Path:
    """The folder of a model given by folder, Hub id or short name."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    name = ALIASES.get(name, name)
    patterns = ["*config.json", "model*.safetensors*"] if weights else ["*config.json"]
    return hub.download(name, f"the feature network {name}", patterns)


def load_safely(loader: Any, folder: Path, **options: Any) -> Any:
    """No pickles, no code from the repository, and none of the kernels that transformers would fetch for a GPU."""
    return loader.from_pretrained(folder, use_safetensors=True, trust_remote_code=False, use_kernels=False, **options)


class Loaded(NamedTuple):
    model: Any
    folder: Path
    has_head: bool = False
    has_pooler: bool = True
    """False if the weights lack the pooler's, which leaves it random."""


def load_model(name: str, weights: bool = True, head: bool = False) -> Loaded:
    """The model without masking, and without its task's head unless it is a classifier and `head` asks for that."""
    transformers, folder = import_transformers(name), locate(name, weights)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # or it lists each tensor of that head
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0
        head = head and any(kind.endswith("ForImageClassification") for kind in config.architectures or ())
        loader = transformers.AutoModelForImageClassification if head else transformers.AutoModel
        if not weights:
            return Loaded(loader.from_config(config, trust_remote_code=False), folder, head)
        model, report = load_safely(loader, folder, config=config, output_loading_info=True)
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(key for key in report["missing_keys"] if head or "pooler" not in key):  # they would be random
        raise ValueError(f"its weights lack {listing(missing, 3)}")
    return Loaded(model, folder, head, has_pooler=not report["missing_keys"])


def preprocessing(folder: Path) -> tuple[int, list[list[float]]]:
    """The side of the model's input, and the means and deviations of its channels for pixels in [0, 1]."""
    config = json.loads((folder / "preprocessor_config.json").read_bytes())
    size = config.get("crop_size") or config["size"]
    side = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
    return side, [config["image_mean"], config["image_std"]]


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot use {name} as a feature network: {first_line(error)}.") from None


def rgb(images: Tensor) -> Tensor:
    """Grey is repeated, and alpha is dropped."""
    if images.shape[1] > 4:
        raise UserError(f"This feature network takes grey or RGB images, not {images.shape[1]} channels. Use pixels.")
    return images[:, :3] if images.shape[1] >= 3 else images[:, :1].expand(-1, 3, -1, -1)
