"""What a run has learnt about its fast path, kept in its folder so that the next launch decides alike."""

import contextlib
import json
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from hfgen.files import write_text


class Findings(BaseModel):
    """On one machine, with one precision and one way of splitting the batch. Each table is by piece."""

    failed: dict[str, str] = {}
    """Why a piece is never used."""
    differences: dict[str, float | None] = {}
    """How far its gradient lay from the gradient without it; None if that could not be computed."""
    seconds: dict[str, tuple[float, float]] = {}
    """Of a micro-batch's forward and backward pass, without the piece and with it."""
    slower: list[str] = []
    """The pieces that are not worth using."""


def read_findings(path: Path) -> dict[str, Findings]:
    """By machine. A file that is missing or damaged only means that the checks are made again."""
    try:
        return TypeAdapter(dict[str, Findings]).validate_json(path.read_bytes())
    except (OSError, ValueError):
        return {}


def write_findings(path: Path, machine: str, findings: Findings) -> None:
    everything = read_findings(path) | {machine: findings}
    with contextlib.suppress(OSError):  # a full disk must not end a run
        write_text(path, json.dumps({name: found.model_dump() for name, found in everything.items()}, indent=1))
