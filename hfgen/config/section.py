"""The base of every group of settings, and the value types that accept what people type."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo


def _whole(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value) else value


def _items(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip(" '\"") for item in value.strip("[]() ").split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


def _size(value: Any) -> Any:
    sides = _items(re.sub("[xX×]", ",", value) if isinstance(value, str) else value)
    return list(sides) * 2 if isinstance(sides, list | tuple) and len(sides) == 1 else sides


def _word(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _switch(value: Any) -> Any:
    words = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
    return words.get(_word(value), _word(value)) if isinstance(value, str) else value


def _typed(value: Any) -> Any:
    """Text as the JSON value that it stands for, where no schema gives a type. Words and lists need no quotes."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(item) for item in value]
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return _typed(_items(value)) if value.startswith("[") or "," in value else value


Listed = BeforeValidator(_items)
"""Lets a list be written `1,2,2` as well as `[1, 2, 2]`."""
AnyCase = BeforeValidator(_word)

Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Text], Listed, Field(min_length=1)]
Words = Annotated[list[Annotated[Text, AnyCase]], Listed]
Auto = Annotated[Literal["auto", True, False], BeforeValidator(_switch)]
Side = Annotated[int, Field(ge=1, le=8192)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_size)]
Arguments = Annotated[dict[str, Any] | None, BeforeValidator(_typed)]
"""Those of another library's class. Each is a key below this one, and a JSON file or text gives them all."""


class Section(BaseModel):
    """A group of settings. The docstring under each field is its entry in `--help`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """Groups of keys that say one thing in different ways. Setting one replaces the others of its group."""
    omitted: ClassVar[tuple[str, ...]] = ()
    """Inherited keys that mean nothing here. They keep their defaults, and are neither listed nor accepted."""

    @model_validator(mode="before")
    @classmethod
    def _choose_alternatives(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for group in cls.alternatives:
            chosen = [key for key in group if values.get(key) is not None]
            if len(chosen) > 1:
                raise ValueError(f"set only one of {' and '.join(chosen)}")
            if chosen:
                values = dict.fromkeys(group) | values
        return values

    def ignored_keys(self) -> dict[str, str]:
        """The keys that its other values make meaningless, each with the reason. Typing one is refused."""
        inner = {name: getattr(self, name).ignored_keys() for name in self.sections()}
        return {f"{name}.{key}": reason for name, keys in inner.items() for key, reason in keys.items()}

    @classmethod
    def sections(cls) -> dict[str, type["Section"]]:
        kinds = {name: field.annotation for name, field in cls.model_fields.items()}
        return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Section)}

    @classmethod
    def own_defaults(cls) -> dict[str, Any]:
        """The keys that this schema presets in its sections, as in `optim: OptimSettings = OptimSettings(lr=0.01)`."""
        presets = {name: cls.model_fields[name].default.model_dump(exclude_unset=True) for name in cls.sections()}
        return {f"{name}.{key}": value for name, preset in presets.items() for key, value in preset.items()}

    @classmethod
    def entries(cls) -> Iterator[tuple[str, FieldInfo]]:
        """Every dotted key below this section, with its field."""
        sections = cls.sections()
        for name, field in cls.model_fields.items():
            if name in sections:
                yield from ((f"{name}.{key}", inner) for key, inner in sections[name].entries())
            elif name not in cls.omitted:
                yield name, field

    @classmethod
    def open_keys(cls) -> list[str]:
        """The keys that hold `Arguments`."""
        return [key for key, field in cls.entries() if field.annotation == dict[str, Any] | None]

    @classmethod
    def omitted_keys(cls) -> set[str]:
        below = {f"{name}.{key}" for name, section in cls.sections().items() for key in section.omitted_keys()}
        return below | set(cls.omitted)

    @classmethod
    def rivals(cls, key: str) -> set[str]:
        """The dotted keys that setting `key` replaces."""
        head, _, rest = key.partition(".")
        if section := cls.sections().get(head):
            return {f"{head}.{rival}" for rival in section.rivals(rest)}
        return {rival for group in cls.alternatives if key in group for rival in group} - {key}
