"""Model cards. Users' text (names, classes, settings) is escaped, so that it stays text."""

import io
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import yaml
from PIL import Image

from hfgen.files import decode_text
from hfgen.pipelines.layout import CARD, PREVIEW

NVIDIA_LICENSE = "nvidia-source-code-license"
_NVIDIA_TERMS = {
    "cc-by-nc-sa-4.0": "CC BY-NC-SA 4.0: non-commercial use only, with attribution, derivatives under the same terms",
    NVIDIA_LICENSE: "the NVIDIA Source Code License: non-commercial use only, for research or evaluation",
}
_LOADING = re.compile(r'^pipe = AutoPipeline\.from_pretrained\(".*"\)$', re.MULTILINE)


@dataclass(frozen=True)
class Card:
    text: str
    preview: bytes | None = None

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / CARD).is_file():
            return None
        preview = (folder / PREVIEW).read_bytes() if (folder / PREVIEW).is_file() else None
        return cls(decode_text((folder / CARD).read_bytes()), preview)

    def write(self, folder: Path) -> None:
        for name, content in ((CARD, self.text.encode(errors="replace")), (PREVIEW, self.preview)):
            if content is not None:
                (folder / name).unlink(missing_ok=True)  # it may be a link to a file that must not change
                (folder / name).write_bytes(content)

    @property
    def license(self) -> str | None:
        found = dict(re.findall(r"^(license|license_name): ([\w.-]+)$", self.text.partition("\n---")[0], re.MULTILINE))
        return NVIDIA_LICENSE if found.get("license_name") == NVIDIA_LICENSE else found.get("license")

    def noting(self, note: str) -> Self:
        """The card with a closing note, for weights other than those that it was written for."""
        return replace(self, text=f"{self.text}\n## Note\n\n{_escape(note)} The rest describes their run.\n")

    def located_at(self, model: str) -> Self:
        return replace(self, text=_LOADING.sub(lambda _: _loading_line(model), self.text, count=1))


def model_card(
    title: str,
    usage: str,
    *,
    method: str | None = None,
    dataset: str | None = None,
    facts: Mapping[str, str] | None = None,
    settings: str | None = None,
    preview: Image.Image | None = None,
    license: str | None = None,
) -> Card:
    """`dataset` is a Hub id; `facts` become a table; `settings` is YAML."""
    metadata: dict[str, object] = {"library_name": "diffusers", "tags": ["hfgen", *([method] if method else [])]}
    if dataset:
        metadata["datasets"] = [dataset]
    if license:
        metadata |= {"license": "other", "license_name": license} if license == NVIDIA_LICENSE else {"license": license}
    parts = [f"---\n{yaml.safe_dump(metadata)}---", f"# {_escape(title)}", "A generative model made with hfgen."]
    if license in _NVIDIA_TERMS:
        parts.append(
            "These weights come from a snapshot made with NVIDIA's code. NVIDIA publishes that code and its networks "
            f"under {_NVIDIA_TERMS[license]}."
        )
    png = None
    if preview is not None:
        preview.save(buffer := io.BytesIO(), "png")
        png = buffer.getvalue()
        parts.append(f"![Samples from the model]({PREVIEW})")
    code = f"from hfgen import AutoPipeline\n\n{_loading_line('path/to/this/folder')}\n{usage}"
    parts += [
        "## Use",
        _fenced(code, "python"),
        "With hfgen installed, `DiffusionPipeline.from_pretrained(..., trust_remote_code=True)` loads it too.",
    ]
    if facts:
        rows = "\n".join(f"| {name} | {_escape(value)} |" for name, value in facts.items())
        parts += ["## Origin", f"| | |\n|---|---|\n{rows}"]
    if settings:
        parts += ["## Settings", _fenced(settings.rstrip(), "yaml")]
    return Card("\n\n".join(parts) + "\n", png)


def _loading_line(model: str) -> str:
    return f"pipe = AutoPipeline.from_pretrained({json.dumps(model)})"


def _escape(text: str) -> str:
    text = re.sub(r"([\\`*_\[\]|#!~$])", r"\\\1", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
