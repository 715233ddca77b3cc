"""What a model is conditioned on besides classes: the settings, and what a run and its pipeline record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from hfgen.config.section import AnyCase, Fraction, PositiveCount, Section, Text

DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_CAPTION = 4096
"""The characters that are kept of a caption or a prompt."""
TEXT_KEYS = ("text_encoder", "text_revision", "text_length", "text_input")
CONDITION_KEYS = (
    *("conditions", "caption_column", "conditioning_column", "conditioning_source", "task", "upscale"),
    *("conditioning_channels", "conditioning_range", "numeric_columns", "number_mean", "number_std"),
)
"""Those of `data`."""
KINDS = ("captions", "image", "numbers")


@dataclass(frozen=True)
class Conditions:
    text_dim: int = 0
    """The width of the text encoder's tokens; 0 without text."""
    task: str | None = None
    """Where the conditioning image comes from: `paired`, `upscale`, `colorize` or `inpaint`; None without one."""
    image_channels: int = 0
    """Of that image, in pixels."""
    input_channels: int = 0
    """Of what the network is given for it."""
    image_range: Sequence[float] | None = None
    """The stored values that are its black and white, where the data had such a range."""
    scales_bytes: bool = False
    """Whether that range holds for 8-bit files too."""
    is_mask: bool = False
    """Whether it has only a few colours, and so is resized without blending them."""
    background: int = 255
    upscale: int = 1
    noise: float = 0.0
    """The highest level of the noise that was added to the image in training."""
    number_columns: Sequence[str] = ()
    """`data.numeric_columns`"""
    number_names: Sequence[str] = ()
    number_mean: Sequence[float] = ()
    number_std: Sequence[float] = ()
    sample_range: Sequence[float] | None = None
    """`data.value_range`, on which an image that is given to edit is read too."""
    has_null: bool = False
    """Whether training dropped each condition now and then, so that a call may leave it out."""

    def __bool__(self) -> bool:
        return bool(self.text_dim or self.task or self.number_names)

    @property
    def is_back_projected(self) -> bool:
        """Whether results are corrected to shrink to their input. A model that expects noisy inputs may depart."""
        return self.task == "upscale" and not self.noise

    @property
    def network_options(self) -> dict[str, int]:
        """The arguments of a network that takes these. The numbers come with one that says they are present."""
        count = len(self.number_names)
        return {"condition_channels": self.input_channels, "text_dim": self.text_dim, "number_dim": count and count + 1}


class TextSettings(Section):
    text_encoder: Text | None = None
    """For captions: a frozen T5, CLIP or BERT-like `transformers` model, by Hub id or folder. By default
    sentence-transformers/all-MiniLM-L6-v2."""
    text_revision: Text | None = None
    """Its branch, tag or commit on the Hub. A run pins the commit at its start."""
    text_length: Annotated[PositiveCount, Field(ge=2, le=1024)] | None = None
    """The tokens that are read of a caption; by default 77 for CLIP, and else from 32 to 256, as the captions need."""
    text_input: Annotated[Literal["pooled", "cross", "joined"], AnyCase] | None = None
    """How text enters: pooled alone, or also by cross-attention or as a transformer's joined tokens. By default
    joined for a new transformer, and else cross."""

    @classmethod
    def rivals(cls, key: str) -> set[str]:
        return super().rivals(key) | ({"text_revision", "text_length"} if key == "text_encoder" else set())


class ConditionSettings(Section):
    condition_dropout: Fraction = 0.1
    """How often a sample's caption, conditioning image or numbers are dropped. Guidance needs some."""
    condition_noise: Fraction = 0
    """Add noise of a deviation up to this, such as 0.5, to the conditioning image, for inputs less clean than the
    data."""
