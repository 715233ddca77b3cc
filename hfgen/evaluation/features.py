"""The networks in whose features pictures are compared."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.errors import UserError, first_line
from hfgen.models import pretrained
from hfgen.precision import full_precision

STANDARD = ("inception", "facebook/dinov2-large")
"""The networks that papers report on."""


class Features(NamedTuple):
    vectors: Tensor
    """[N, D]"""
    logits: Tensor | None = None


class FeatureNetwork(nn.Module):
    """Subclass this for features of your own. `forward` takes uint8 [N, C, H, W], and returns `Features`."""

    name = "custom"
    version: str | None = None
    """Changes whenever the features would. Without one, reference statistics are not cached."""
    has_logits = False

    @torch.no_grad()
    def extract(self, images: np.ndarray, device: torch.device) -> Features:
        """From uint8 [N, H, W, C], on the CPU, in float32 whatever a training run around it uses."""
        with full_precision(device):
            batches = torch.from_numpy(np.ascontiguousarray(images)).permute(0, 3, 1, 2).split(64)
            results = [Features(*self(batch.to(device))) for batch in batches]
        logits = [result.logits.cpu() for result in results if result.logits is not None]
        return Features(torch.cat([result.vectors.cpu() for result in results]), torch.cat(logits) if logits else None)


class Thumbnails(FeatureNetwork):
    """The pixels themselves, as bytes, reduced until the longer side is at most 32."""

    name, version = "thumbnails", "1"

    @staticmethod
    def size(height: int, width: int) -> tuple[int, int]:
        scale = min(1, 32 / max(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def forward(self, images: Tensor) -> Features:
        small = F.interpolate(images.float(), self.size(*images.shape[2:]), mode="bilinear", antialias=True)
        return Features(small.round().to(torch.uint8).permute(0, 2, 3, 1).flatten(1))


class Pixels(Thumbnails):
    """Thumbnails in [0, 1]: a rough measure that needs no download."""

    name = "pixels"

    def forward(self, images: Tensor) -> Features:
        return Features(super().forward(images).vectors / 255)


class Inception(FeatureNetwork):
    """The TensorFlow Inception of 2015-12-05 that FID is defined on, from the package torch-fidelity."""

    name, version, has_logits = "inception", "2015-12-05", True

    def __init__(self) -> None:
        super().__init__()
        try:
            from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
        except (ImportError, RuntimeError) as error:  # a torchvision built for another torch raises the second
            raise UserError(
                f"Inception features need `pip install torch-fidelity`, with a torchvision that matches your torch "
                f"({first_line(error)})."
            ) from None
        try:
            self.network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048", "logits_unbiased"])
        except OSError as error:
            raise UserError(f"Cannot download the Inception weights: {first_line(error)}. Check the network.") from None

    def forward(self, images: Tensor) -> Features:
        return Features(*self.network(pretrained.rgb(images)))


class Transformer(FeatureNetwork):
    """A `transformers` vision model: its pooled output or, for a classifier, what its head takes in and gives out.

    Pictures are resized whole to the model's crop size, bicubically, as is usual for the Fréchet distance in DINOv2.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        transformers, folder = pretrained.import_transformers(name), pretrained.locate(name)
        with pretrained.explained(name):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.has_logits = any(kind.endswith("ForImageClassification") for kind in config.architectures or ())
            loader: Any = transformers.AutoModelForImageClassification if self.has_logits else transformers.AutoModel
            self.network = pretrained.load_safely(loader, folder).float()
            self.side, statistics = pretrained.preprocessing(folder)
        self.register_buffer("statistics", 255 * torch.tensor(statistics)[:, :, None, None])
        weights = sorted(folder.glob("*.safetensors"))
        self.name, self.version = name, repr([(str(file.resolve()), file.stat().st_mtime_ns) for file in weights])

    def forward(self, images: Tensor) -> Features:
        resized = F.interpolate(pretrained.rgb(images).float(), self.side, mode="bicubic", antialias=True)
        mean, std = self.get_buffer("statistics")
        pixels = (resized.round().clamp(0, 255) - mean) / std
        if not self.has_logits:
            output = self.network(pixel_values=pixels)
            pooled = output.get("pooler_output")
            return Features(output.last_hidden_state.mean(1) if pooled is None else pooled.flatten(1))
        taken: list[Tensor] = []
        with self.network.classifier.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])):
            logits = self.network(pixel_values=pixels).logits
        return Features(taken[0].flatten(1), logits)


def load_features(name: str) -> FeatureNetwork:
    built_in = {"inception": Inception, "pixels": Pixels}
    return built_in[name]() if name in built_in else Transformer(pretrained.ALIASES.get(name, name))
