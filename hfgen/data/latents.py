"""Data that `hfgen data pack` has already put through an autoencoder."""

import io
import json
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from hfgen.errors import UserError, first_line
from hfgen.files import FORMAT_VERSION, check_version

MARK = "hfgen_latents"
"""The key under which a parquet schema or an `.npz` file describes its latents."""


@dataclass(frozen=True)
class PackedLatents:
    """Each sample is float32 [h, w, 2C]: the posterior's means, then its standard deviations."""

    vae: str
    unit_range: bool
    picture_shape: tuple[int, ...]
    shape: tuple[int, int, int]
    """2C, h and w."""

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str | bytes, where: str) -> Self:
        try:
            fields = json.loads(text)
            check_version(fields["format_version"], where)
            return cls(fields["vae"], fields["unit_range"], tuple(fields["picture_shape"]), tuple(fields["shape"]))
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise UserError(f"{where} does not describe its latents: {first_line(error)}. Pack it again.") from None

    def read(self, content: bytes | np.ndarray) -> np.ndarray:
        moments = np.load(io.BytesIO(content), allow_pickle=False) if isinstance(content, bytes) else content
        if moments.shape != (*self.shape[1:], self.shape[0]) or not np.isfinite(moments).all():
            raise ValueError("it does not hold finite latents of the stated shape")
        return moments.astype(np.float32, copy=False)
