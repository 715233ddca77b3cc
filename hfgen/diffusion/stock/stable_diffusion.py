"""What Stable Diffusion has besides its networks: CLIP's text encoder, and a safety checker."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfgen import hub
from hfgen.errors import UserError
from hfgen.models.base import weight_files
from hfgen.models.text_encoder import TextEncoder
from hfgen.pipelines.drawing import to_bytes, to_image

_CHECKER, _EXTRACTOR = "safety_checker", "feature_extractor"


def text_encoder_of(pipeline: Any) -> TextEncoder:
    """Of a loaded `StableDiffusionPipeline`."""
    with tempfile.TemporaryDirectory() as scratch:
        pipeline.text_encoder.save_pretrained(Path(scratch, "text_encoder"))
        pipeline.tokenizer.save_pretrained(Path(scratch, "tokenizer"))
        encoder = TextEncoder(scratch).to(pipeline.device)
    vars(encoder)["safety"] = {name: getattr(pipeline, name) for name in (_CHECKER, _EXTRACTOR)}
    return encoder


def check_text_encoder(encoder: TextEncoder) -> None:
    if not encoder.is_clip or encoder.config.pooled or encoder.config.length != encoder.tokenizer.model_max_length:
        raise UserError(
            "A StableDiffusionPipeline gives its network all the tokens of a CLIP text encoder. Set model.text_encoder "
            "to one and model.text_input=cross, and leave model.text_length out; or use method.precond=edm."
        )


def parts(encoder: TextEncoder) -> dict[str, Any]:
    """The arguments of `StableDiffusionPipeline`. It keeps the safety checker of the pipeline that CLIP came from."""
    safety = _safety_of(encoder)
    words = {"text_encoder": encoder.model, "tokenizer": encoder.tokenizer}
    return words | safety | {"requires_safety_checker": safety[_CHECKER] is not None}


class SafetyChecker(NamedTuple):
    model: Any
    feature_extractor: Any

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Images in [−1, 1], with those that it flags made black."""
        pixels = self.feature_extractor(list(map(to_image, to_bytes(images))), return_tensors="pt").pixel_values
        model = self.model.to(images.device)
        checked, _ = model(clip_input=pixels.to(images.device, model.dtype), images=images / 2 + 0.5)
        return 2 * checked - 1


def safety_checker_of(encoder: TextEncoder) -> SafetyChecker | None:
    safety = _safety_of(encoder)
    return None if safety[_CHECKER] is None else SafetyChecker(safety[_CHECKER], safety[_EXTRACTOR])


def _safety_of(encoder: TextEncoder) -> dict[str, Any]:
    return vars(encoder).get("safety") or _safety(encoder.config.name, encoder.config.revision)


def _safety(name: str, revision: str | None) -> dict[str, Any]:
    def pick(names: list[str]) -> list[str]:
        configs = [own for own in names if own.endswith(".json") and own.startswith((_CHECKER, _EXTRACTOR))]
        return ["model_index.json", "config.json", *configs, *weight_files(names, f"{_CHECKER}/")]

    folder = hub.download(name, f"the safety checker of {name}", pick, revision=revision) if revision else Path(name)
    if not (folder / _CHECKER / "config.json").is_file():
        return {_CHECKER: None, _EXTRACTOR: None}
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
    from transformers import CLIPImageProcessor

    checker = StableDiffusionSafetyChecker.from_pretrained(folder / _CHECKER, weights_only=True)
    return {_CHECKER: checker, _EXTRACTOR: CLIPImageProcessor.from_pretrained(folder / _EXTRACTOR)}
