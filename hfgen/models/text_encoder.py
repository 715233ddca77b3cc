"""A frozen `transformers` text encoder, as a pipeline's component."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from safetensors import SafetensorError
from torch import Tensor

from hfgen import hub
from hfgen.config.conditions import MAX_CAPTION
from hfgen.errors import UserError, first_line, listing
from hfgen.installation import install_command
from hfgen.models.pretrained import load_safely

_FILES = ("config.json", "model*.safetensors*", "tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json")
_PATTERNS = [
    "model_index.json",
    "*.model",
    *_FILES,
    "tokenizer/*",
    "text_encoder/config.json",
    "text_encoder/model.safetensors",
]
_COPY = "transformer"
_LENGTHS = (32, 256)
"""The least and the most tokens of a length that is chosen from the captions."""


class Text(NamedTuple):
    states: Tensor
    """float32 [N, L, width]"""
    mask: Tensor | None
    """bool [N, L]; None if every place counts."""

    @property
    def condition(self) -> dict[str, Tensor]:
        """By the keywords under which a network takes them."""
        masks = {} if self.mask is None else {"encoder_attention_mask": self.mask}
        return {"encoder_hidden_states": self.states, **masks}


class TextEncoder(ModelMixin, ConfigMixin):
    """Turns text into tokens' vectors. A saved one names its model on the Hub, or holds a copy of one from a folder.

    Args:
        name: A `transformers` model, or a Diffusers pipeline with `text_encoder` and `tokenizer`: a Hub id or a folder.
        length: The tokens to which each text is cut or padded; by default `length_for` an empty one.
        pooled: Give one vector for each text, as [N, 1, width].

    CLIP is run as in Stable Diffusion: its padding counts, and there is no mask.
    """

    @register_to_config
    def __init__(self, name: str, revision: str | None = None, length: int | None = None, pooled: bool = False) -> None:
        super().__init__()
        folder, commit = _locate(name, revision)
        with _explained(name), torch.device("cpu"):
            self.model, self.tokenizer = _load(folder)
            self.is_clip = self.model.config.model_type == "clip_text_model"
            self.register_to_config(revision=commit, length=length or self.length_for([""]))
            if self.config.length > self.max_length:
                raise UserError(f"{name} reads at most {self.max_length} tokens. Lower model.text_length to that.")
            self.eval().requires_grad_(False)
            self.takes_additive_mask = not self.is_clip and self._agrees_on_additive_mask()
            self.width = self([""]).states.shape[2]

    @property
    def max_length(self) -> int:
        return min(self.tokenizer.model_max_length, getattr(self.model.config, "max_position_embeddings", 1024))

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(ids) for ids in self.tokenizer([text[:MAX_CAPTION] for text in texts], verbose=False).input_ids]

    def length_for(self, captions: Sequence[str]) -> int:
        """A length with some room above the longest of these."""
        if self.is_clip:
            return self.max_length
        wanted = 16 * (max(self.count_tokens(captions)) * 5 // 64 + 1)
        return min(max(wanted, _LENGTHS[0]), _LENGTHS[1], self.max_length)

    def tokenize(self, texts: Sequence[str], pad: bool = True) -> tuple[Tensor, Tensor]:
        """The tokens' ids and their mask, on the host. Without `pad`, they are as long as the longest text."""
        tokens = self.tokenizer(
            [text[:MAX_CAPTION] for text in texts],
            padding="max_length" if pad or self.is_clip else "longest",
            padding_side="right",
            truncation=True,
            max_length=self.config.length,
            return_attention_mask=True,
            return_tensors="pt",
        )
        return tokens.input_ids, tokens.attention_mask.bool()

    @torch.no_grad()
    def encode(self, ids: Tensor, mask: Tensor) -> Text:
        """From what `tokenize` gives, on this model's device. T5 overflows in fp16, so autocast is off."""
        given = None if self.is_clip else _additive(mask, self.model.dtype) if self.takes_additive_mask else mask
        with torch.autocast(ids.device.type, enabled=False):
            output = self.model(input_ids=ids, attention_mask=given)
        if self.is_clip:
            return Text((output.pooler_output[:, None] if self.config.pooled else output[0]).float(), None)
        states = output[0].float() * mask[:, :, None]
        if self.config.pooled:
            return Text(states.sum(1, keepdim=True) / mask.sum(1)[:, None, None], None)
        missing = self.config.length - ids.shape[1]
        return Text(F.pad(states, (0, 0, 0, missing)), F.pad(mask, (0, missing)))

    @torch.no_grad()
    def _agrees_on_additive_mask(self) -> bool:
        """transformers waits for the device to look into a plain mask. Most models also take one that is finished."""
        ids, mask = self.tokenize(["", "a a a"], pad=False)
        expected = self.model(input_ids=ids, attention_mask=mask)[0]
        try:
            found = self.model(input_ids=ids, attention_mask=_additive(mask, self.model.dtype))[0]
            return torch.allclose(found[mask], expected[mask], atol=1e-4)
        except (ValueError, RuntimeError, IndexError):
            return False

    def forward(self, texts: Sequence[str]) -> Text:
        """Each distinct text is encoded alone, so that its vectors do not depend on the others."""
        device = next(self.parameters()).device
        known = {text: self.encode(*(x.to(device) for x in self.tokenize([text], pad=False))) for text in set(texts)}
        return concatenate([known[text] for text in texts])

    def save_pretrained(self, save_directory: str | Path, **_: Any) -> None:
        folder, config = Path(save_directory), json.loads(self.to_json_string())
        folder.mkdir(parents=True, exist_ok=True)
        if self.config.revision is None:  # from a folder, which others do not have
            with _quietly():
                self.model.save_pretrained(folder / _COPY)
                self.tokenizer.save_pretrained(folder / _COPY)
            config["name"] = None
        (folder / "config.json").write_text(json.dumps(config), "utf-8")

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **options: Any) -> Self | tuple[Self, Any]:
        """From a pipeline's folder `text_encoder`. It stays in float32, whatever type is asked for."""
        folder = Path(pretrained_model_name_or_path, options.get("subfolder") or "")
        config = json.loads((folder / "config.json").read_bytes())
        name = config.get("name") or str(folder / _COPY)
        encoder = cls(name, config.get("revision"), config.get("length"), config.get("pooled", False))
        report: dict[str, list[str]] = {"missing_keys": [], "unexpected_keys": []}  # `_load` has refused any
        return (encoder, report) if options.get("output_loading_info") else encoder


def concatenate(texts: Sequence[Text]) -> Text:
    masks = [text.mask for text in texts if text.mask is not None]
    return Text(torch.cat([text.states for text in texts]), torch.cat(masks) if masks else None)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """[N, 1, L, L], to be added to attention's logits."""
    return (~mask[:, None, None]).to(dtype).expand(-1, -1, mask.shape[1], -1) * torch.finfo(dtype).min


def _locate(name: str, revision: str | None) -> tuple[Path, str | None]:
    """Its folder and, for a model on the Hub, its commit."""
    _import_transformers()
    is_pinned = revision is not None and hub.looks_like_repo_id(name)
    if Path(name).expanduser().is_dir() and not is_pinned:
        return Path(name).expanduser(), None
    folder = hub.download(name, f"the text encoder {name}", _PATTERNS, revision=revision)
    return folder, folder.name


def _load(folder: Path) -> tuple[Any, Any]:
    """The encoder alone, of a model that may also have a decoder, an image tower or a task's head; its tokenizer."""
    transformers = _import_transformers()
    is_pipeline = (folder / "text_encoder" / "config.json").is_file()
    weights, words = (folder / "text_encoder", folder / "tokenizer") if is_pipeline else (folder, folder)
    with _quietly():
        config = transformers.AutoConfig.from_pretrained(weights, trust_remote_code=False)
        if config.model_type in ("clip", "clip_text_model"):
            loader, config = transformers.CLIPTextModel, getattr(config, "text_config", config)
        elif type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
            loader = transformers.AutoModelForTextEncoding
        elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder:
            loader = transformers.AutoModel
        else:
            raise ValueError(f"it is a {config.model_type} model, and not a T5, CLIP or BERT-like one")
        model, report = load_safely(loader, weights, config=config, dtype=torch.float32, output_loading_info=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(words, trust_remote_code=False)
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):  # they would be random
        raise ValueError(f"its weights lack {listing(missing, 3)}")
    if not any((words / name).is_file() for name in (*tokenizer.vocab_files_names.values(), "tokenizer.json")):
        raise ValueError("it has no tokenizer")  # transformers would make one that knows no word
    return model, tokenizer


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError(
            f"Captions and prompts need `{install_command('transformers')}`. "
            "To train without them, set data.conditional=false."
        ) from None
    return transformers


@contextmanager
def _quietly() -> Iterator[None]:
    """Or transformers lists each tensor that it leaves out, and draws progress bars."""
    logging = _import_transformers().utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if has_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot use {name} as a text encoder: {first_line(error)}.") from None
