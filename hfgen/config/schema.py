"""From layers of dotted keys to checked settings, with messages that name the key."""

import json
import textwrap
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from hfgen.config.section import Section
from hfgen.config.text import Values, flatten, nest
from hfgen.errors import UserError, did_you_mean, first_line

S = TypeVar("S", bound=Section)


def merge(schema: type[Section], *layers: Values) -> Values:
    """Lay each of `layers` over those before it. A key also removes its alternatives from them."""
    known, open_keys = dict(schema.entries()), schema.open_keys()
    merged: Values = {}
    for layer in layers:
        layer = {key: value for key, value in layer.items() if value is not None or key not in schema.sections()}
        for key in open_keys:
            if isinstance(layer.get(key), str):
                layer |= flatten(_read_json(key, layer.pop(key)), f"{key}.")
        for key, value in layer.items():
            if key.rpartition(".")[0] in open_keys:
                merged.pop(key.rpartition(".")[0], None)
            elif key in open_keys:
                merged = {name: value for name, value in merged.items() if not name.startswith(f"{key}.")}
            elif key not in known:
                raise UserError(_unknown(key, list(known)))
            for rival in schema.rivals(key) if value is not None else ():
                merged.pop(rival, None)
        merged |= layer
    return merged


def validate(schema: type[S], *layers: Values) -> S:
    values = merge(schema, schema.own_defaults(), *layers)
    try:
        return schema.model_validate(nest(values))
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            path = [str(part) for part in problem["loc"]]
            key = next((key for key in values if path[: key.count(".") + 1] == key.split(".")), ".".join(path))
            subject = f"{key}={show(values[key])}" if key in values else key or "Settings"
            reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable")[0]
            problems.setdefault(key, f"{subject}: {reason}.{_meaning(schema, key)}")
        raise UserError("\n".join(problems.values())) from None


def dump(settings: Section) -> Values:
    """Every key with its value, in JSON's types."""
    omitted = settings.omitted_keys()
    return {key: value for key, value in flatten(settings.model_dump(mode="json")).items() if key not in omitted}


def show(value: Any) -> str:
    """A value as it would be typed after `key=`."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def describe(schema: type[Section]) -> str:
    """Every key with its default and its meaning, for `--help`."""
    defaults = dump(schema())
    return "\n".join(
        f"  {key}={show(defaults[key])}\n"
        + textwrap.fill(field.description or "", 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
        for key, field in schema.entries()
    )


def _read_json(key: str, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text if text.lstrip().startswith("{") else Path(text).expanduser().read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{key} should be a JSON object, or a file that holds one: {first_line(error)}.") from None


def _meaning(schema: type[Section], key: str) -> str:
    field = dict(schema.entries()).get(key)
    return f"\n  {key}: {field.description}" if field and field.description else ""


def _unknown(key: str, known: list[str]) -> str:
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f"{key} is a section, not a setting. Set one of its keys, such as {inside[0]}."
    elsewhere = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
    hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else did_you_mean(key, known)
    return f"Unknown setting {key}.{hint} --help lists them all."
