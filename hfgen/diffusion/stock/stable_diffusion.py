"""What Stable Diffusion has besides its networks: CLIP's text encoder, and a safety checker."""

import tempfile
from pathlib import Path
from typing import Any

from hfgen import hub
from hfgen.errors import UserError
from hfgen.models.base import weight_files
from hfgen.models.text_encoder import TextEncoder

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
    safety = vars(encoder).get("safety") or _safety(encoder.config.name, encoder.config.revision)
    words = {"text_encoder": encoder.model, "tokenizer": encoder.tokenizer}
    return words | safety | {"requires_safety_checker": safety[_CHECKER] is not None}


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
