"""The networks in whose features images are compared."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.errors import UserError, first_line
from hfgen.models import pretrained
from hfgen.runtime.precision import full_precision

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
        """From [N, H, W, C], on the CPU, in float32 whatever a training run around it uses."""
        if images.dtype != np.uint8:  # images with more bits are rounded, as a model's samples are
            images = images.round().astype(np.uint8)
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

    Without the pooler's weights it is the class token, and of a model of images and text, the image embedding.
    Images are resized whole to the model's crop size, bicubically, as is usual for the Fréchet distance in DINOv2.
    """

    revision = 2
    """Raise it when this class computes other features from the same files."""

    def __init__(self, name: str) -> None:
        super().__init__()
        with pretrained.explained(name):
            model, folder, self.has_logits, self.has_pooler = pretrained.load_model(name, head=True)
            model = model.float()
            self.network = model if self.has_logits else getattr(model, "vision_model", model)
            self.projection = getattr(model, "visual_projection", nn.Identity())
            self.side, statistics = pretrained.preprocessing(folder)
            self.register_buffer("statistics", 255 * torch.tensor(statistics)[:, :, None, None])
            with torch.no_grad():  # a model that needs more than pixels is refused here
                self(torch.zeros(1, 3, 8, 8, dtype=torch.uint8, device=model.device))
        files = sorted([*folder.glob("*.safetensors"), *folder.glob("*config.json")])
        stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
        self.name, self.version = name, repr((self.revision, stamps))

    def forward(self, images: Tensor) -> Features:
        resized = F.interpolate(pretrained.rgb(images).float(), self.side, mode="bicubic", antialias=True)
        mean, std = self.get_buffer("statistics")
        pixels = (resized.round().clamp(0, 255) - mean) / std
        if not self.has_logits:
            return Features(self.projection(self._pooled(pixels)))
        taken: list[Tensor] = []
        with self.network.classifier.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])):
            logits = self.network(pixel_values=pixels).logits
        return Features(taken[0].flatten(1), logits)

    def _pooled(self, pixels: Tensor) -> Tensor:
        options = {}
        if hasattr(self.network.config, "mask_ratio"):  # MAE sorts its patches by noise, even when it masks none
            patches = (self.side // self.network.config.patch_size) ** 2
            options["noise"] = torch.arange(patches, device=pixels.device).expand(len(pixels), -1)
        output = self.network(pixel_values=pixels, **options)
        if not self.has_pooler:
            return output.last_hidden_state[:, 0]
        pooled = output.get("pooler_output")
        return output.last_hidden_state.mean(1) if pooled is None else pooled.flatten(1)


def load_features(name: str) -> FeatureNetwork:
    built_in = {"inception": Inception, "pixels": Pixels}
    return built_in[name]() if name in built_in else Transformer(pretrained.ALIASES.get(name, name))
