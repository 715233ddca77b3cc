"""Settings as text: YAML files and `key=value` arguments, both read into flat dictionaries with dotted keys.

Scalars stay strings until the schema gives them a type. So `1e-3` is a number where one is expected, although YAML 1.1
says otherwise, and a split called `no` or a revision `0123` is never mangled.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from hfgen.errors import UserError, did_you_mean, first_line, listing
from hfgen.files import decode_text

Values = dict[str, Any]
Overrides = Mapping[str, Any] | Iterable[str]

_NULLS = ("", "~", "null", "none")
_MAX_BYTES = 2**20


def shipped_configs(method: str) -> dict[str, Path]:
    package = Path(__file__).parents[1]
    root = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted((root / method).glob("*.yaml"))}


def find_config(config: str | Path, method: str) -> Path:
    """The file `config`, or else the config of that name which ships for `method`."""
    path = Path(config).expanduser()
    if path.is_file():
        return path
    shipped = shipped_configs(method)
    if path.stem in shipped and path.parent in (Path(), Path("configs", method)):
        return shipped[path.stem]
    remedy = f"Give a YAML file or one of {listing(shipped, 20)}." if shipped else "Give a YAML file."
    raise UserError(f"There is no config {config}.{did_you_mean(path.stem, shipped)} {remedy}")


def read_config(path: Path) -> Values:
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is larger than 1 MiB, so it is not a config file.")
    text = decode_text(path.read_bytes(), path)
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise UserError(f"{path} uses a YAML alias. Write the value out, or quote a value that starts with *.")
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {first_line(error)}.") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} should hold sections of `key: value` lines, such as `train:` and `  steps: 100`.")
    values: Values = {}
    if root is not None:
        _collect(root, "", values, path)
    return values


def _collect(node: yaml.MappingNode, prefix: str, values: Values, path: Path) -> None:
    for name, child in node.value:
        key = prefix + _normal_key(str(name.value))
        if isinstance(child, yaml.MappingNode):
            _collect(child, f"{key}.", values, path)
        elif key in values:
            raise UserError(f"{path}, line {name.start_mark.line + 1}: {key} is set twice. Remove one of them.")
        elif isinstance(child, yaml.SequenceNode):
            values[key] = [item.value for item in child.value]
        else:
            values[key] = child.value if child.style else _scalar(child.value)


def parse_overrides(arguments: Overrides) -> Values:
    """From a mapping, nested or with dotted keys, or from `key=value` texts."""
    if isinstance(arguments, Mapping):
        return flatten(arguments)
    values: Values = {}
    for argument in [arguments] if isinstance(arguments, str) else arguments:
        key, equals, value = argument.partition("=")
        if not equals:
            raise UserError(f"Cannot read {argument!r}. Settings are written key=value, as in train.steps=100.")
        values[_normal_key(key)] = _scalar(value)
    return values


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Values:
    values: Values = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            values |= flatten(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = str(value) if isinstance(value, Path) else value
    return values


def nest(values: Values) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


class _Dumper(yaml.SafeDumper):
    """Writes lists on one line, and quotes strings that `read_config` would take for null."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "'" if tag.endswith(":str") and _scalar(value) is None else style)

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, flow_style=True)


def to_yaml(values: Values) -> str:
    return yaml.dump(nest(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _normal_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _scalar(text: str) -> str | None:
    return None if text.lower() in _NULLS else text
