"""Model cards. Users' text (names, classes, settings) is escaped, so that it stays text."""

import contextlib
import io
import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from hfgen.files import decode_text
from hfgen.pipelines.layout import CARD, PREVIEW

HERE = "."
"""How a card's code names the model, until it is pushed."""
NVIDIA_LICENSE = "nvidia-source-code-license"
_OTHER = "other:"
"""Before the name of a licence that the Hub has no id for."""
_NVIDIA_TERMS = {
    "cc-by-nc-sa-4.0": "CC BY-NC-SA 4.0: non-commercial use only, with attribution, derivatives under the same terms",
    NVIDIA_LICENSE: "the NVIDIA Source Code License: non-commercial use only, for research or evaluation",
}
_LOADING = re.compile(r'^(pipe = AutoPipeline\.from_pretrained\(|model = )".*"(?=\)?$)', re.MULTILINE)
_SEAL = re.compile(r"\n<!-- hfgen keeps this card once it has been edited: (\w+) -->\s*\Z")
_USE = re.compile(r"^## Use\n\n(`+)python\n.*?^\1\n.*?(?=\n## |\Z)", re.MULTILINE | re.DOTALL)
_PREVIEW_MARK = "Software", "hfgen preview"
_OF_0_1_0 = re.compile(
    r"---\n(datasets:\n- .*\n)?library_name: diffusers\n(license(_name)?: (other|cc-by-nc-sa-4\.0|nvidia-.*)\n)*"
    r"tags:\n- hfgen\n(- \S+\n)?---\n\n# .*\n\nA generative model made with hfgen\.\n\n"
    r"(These weights come from .*\n\n)?(!\[Samples from the model\]\(preview\.png\)\n\n)?"
    r"## Use\n\n```python\n[^`]*```\n\nWith hfgen installed, .* loads it too\.\n"
    r"(\n## Origin\n\n\| \| \|\n\|---\|---\|\n"
    r"(\| (Method|Data|Data credit|Classes|Trained for|Converted from) \|.*\n)+)?"
    r"(\n## Settings\n\n```yaml\n[^`]*```\n)?(\n## Note\n\n.* The rest describes their run\.\n)*"
)
"""A card as hfgen 0.1.0 wrote it, which has no seal."""


class Use(NamedTuple):
    """What a card says about loading and calling a model."""

    code: str
    """Python. Its line `model = "."` names the repository instead, once the model is pushed."""
    note: str = ""
    """Markdown, below the code."""
    task: str = "other"
    """The Hub's `pipeline_tag`."""
    library: str = "diffusers"
    tags: tuple[str, ...] = ()

    @classmethod
    def of_hfgen(cls, usage: str) -> Self:
        """For a model that needs hfgen. `usage` calls the loaded `pipe`."""
        return cls(
            f"from hfgen import AutoPipeline\n\npipe = AutoPipeline.from_pretrained({json.dumps(HERE)})\n{usage}",
            "With hfgen installed, `DiffusionPipeline.from_pretrained(..., trust_remote_code=True)` loads it too.",
        )


@dataclass(frozen=True)
class Card:
    text: str
    preview: bytes | None = None

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / CARD).is_file():
            return None
        preview = (folder / PREVIEW).read_bytes() if (folder / PREVIEW).is_file() else None
        return cls(decode_text((folder / CARD).read_bytes(), folder / CARD), preview)

    def write(self, folder: Path) -> None:
        for name, content in ((CARD, self.text.encode(errors="replace")), (PREVIEW, self.preview)):
            if content is not None:
                (folder / name).unlink(missing_ok=True)  # it may be a link to a file that must not change
                (folder / name).write_bytes(content)

    @property
    def metadata(self) -> dict[str, Any]:
        """The YAML at its top; empty if there is none that can be read."""
        header = re.match(r"\s*---\r?\n(.*?)\n---", self.text, re.DOTALL)
        with contextlib.suppress(yaml.YAMLError, TypeError, ValueError):
            return dict(yaml.safe_load(header[1] if header else ""))
        return {}

    @property
    def license(self) -> str | None:
        license, name = (self.metadata.get(key) for key in ("license", "license_name"))
        if license == "other" and isinstance(name, str):
            return name if name == NVIDIA_LICENSE else _OTHER + name
        license = license[0] if isinstance(license, list) and license else license
        return license if isinstance(license, str) else None

    @property
    def is_edited(self) -> bool:
        text = self.text.replace("\r\n", "\n")
        if _SEAL.search(text):
            return _sealed(text).strip() != text.strip()
        return not _OF_0_1_0.fullmatch(text)

    @property
    def settings(self) -> set[str]:
        """The lines of a run's settings."""
        found = re.search(r"^## Settings\n\n`+yaml\n(.*?)^```", self.text.replace("\r\n", "\n"), re.S | re.M)
        return set(found[1].splitlines()) if found else set()

    def users_files(self) -> set[str]:
        """Which of the card and its preview are the user's work."""
        files = {CARD} if self.is_edited and self.text.strip() else set()
        is_marked = self.preview is not None and "\0".join(_PREVIEW_MARK).encode() in self.preview
        is_of_0_1_0 = not self.is_edited and not _SEAL.search(self.text)
        return files | ({PREVIEW} if self.preview and not is_marked and not is_of_0_1_0 else set())

    def noting(self, note: str) -> Self:
        """The card with a closing note, for weights other than those that it was written for."""
        return self._changed(f"{_SEAL.sub('', self.text)}\n## Note\n\n{_escape(note)} The rest describes their run.\n")

    def for_use(self, use: Use) -> Self:
        """For the same model in another form, such as an export. Of someone else's card, the licence stays."""
        metadata = self.metadata
        if self.is_edited:
            return replace(self, text=model_card("Model", use, license=self.license).text, preview=None)
        metadata |= {"library_name": use.library, "pipeline_tag": use.task}
        metadata["tags"] = [*(tag for tag in metadata["tags"] if tag != "lora"), *use.tags]
        body = _USE.sub(lambda _: f"{_use_section(use)}\n", _SEAL.sub("", self.text).partition("\n---")[2], count=1)
        return replace(self, text=_sealed(f"---\n{yaml.safe_dump(metadata)}---{body}"))

    def located_at(self, model: str) -> Self:
        return self._changed(_LOADING.sub(lambda found: found[1] + json.dumps(model), self.text, count=1))

    def _changed(self, text: str) -> Self:
        """A change by hfgen does not count as an edit."""
        return replace(self, text=_sealed(text) if _SEAL.search(self.text) and not self.is_edited else text)


def model_card(
    title: str,
    use: Use,
    *,
    method: str | None = None,
    dataset: str | None = None,
    facts: Mapping[str, str] | None = None,
    settings: str | None = None,
    preview: Image.Image | None = None,
    license: str | None = None,
    base_model: str | None = None,
) -> Card:
    """`dataset` and `base_model` are Hub ids; `facts` become a table; `settings` is YAML."""
    metadata: dict[str, object] = {"library_name": use.library, "pipeline_tag": use.task}
    metadata["tags"] = ["hfgen", *([method] if method else []), *use.tags]
    if base_model:
        metadata["base_model"] = base_model
    if dataset:
        metadata["datasets"] = [dataset]
    if license and (license == NVIDIA_LICENSE or license.startswith(_OTHER)):
        metadata |= {"license": "other", "license_name": license.removeprefix(_OTHER)}
    elif license:
        metadata["license"] = license
    parts = [f"---\n{yaml.safe_dump(metadata)}---", f"# {_escape(title)}", "A generative model made with hfgen."]
    if license in _NVIDIA_TERMS:
        parts.append(
            "These weights come from a snapshot made with NVIDIA's code. NVIDIA publishes that code and its networks "
            f"under {_NVIDIA_TERMS[license]}."
        )
    png = None
    if preview is not None:
        info, buffer = PngInfo(), io.BytesIO()
        info.add_text(*_PREVIEW_MARK)
        preview.save(buffer, "png", pnginfo=info)
        png = buffer.getvalue()
        parts.append(f"![Samples from the model]({PREVIEW})")
    parts.append(_use_section(use))
    if facts:
        rows = "\n".join(f"| {name} | {_escape(value)} |" for name, value in facts.items())
        parts += ["## Origin", f"| | |\n|---|---|\n{rows}"]
    if settings:
        parts += ["## Settings", _fenced(settings.rstrip(), "yaml")]
    return Card(_sealed("\n\n".join(parts) + "\n"), png)


def _use_section(use: Use) -> str:
    return "\n\n".join(part for part in ("## Use", _fenced(use.code, "python"), use.note) if part)


def _sealed(text: str) -> str:
    """With a checksum in a closing comment, by which an edit can be told."""
    body = _SEAL.sub("", text)
    checksum = zlib.crc32(body.encode(errors="replace"))
    return f"{body}\n<!-- hfgen keeps this card once it has been edited: {checksum:x} -->\n"


def _escape(text: str) -> str:
    text = re.sub(r"([\\`*_\[\]|#!~$])", r"\\\1", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
