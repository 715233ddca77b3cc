"""Write configuration.md from the methods' schemas: python docs/configuration.py"""

from collections import Counter, defaultdict
from pathlib import Path

from hfgen.config.schema import dump, show
from hfgen.registry import METHODS, find_method

INTRODUCTION = """# Configuration

Every key of every method. [Training](training.md#settings) says how to set them, and a script's `--help` lists those of
its method. A quickstart, a shipped config or a run that sizes itself sets some of them to other values.

`make docs` writes this page from the schemas.
"""


def methods_cell(methods: list[str]) -> str:
    others = [name for name in METHODS if name not in methods]
    return "all" if not others else f"all but {', '.join(others)}" if len(others) < 3 else ", ".join(methods)


def defaults_cell(defaults: dict[str, str]) -> str:
    """The commonest, and then those of the methods that differ."""
    usual, *others = Counter(defaults.values()).most_common()
    exceptions = (
        f"`{value}` for {', '.join(name for name in defaults if defaults[name] == value)}" for value, _ in others
    )
    return "; ".join([f"`{usual[0]}`", *exceptions])


def page() -> str:
    sections: dict[str, dict[tuple[str, str], dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for name in METHODS:
        schema = find_method(name).schema
        defaults = dump(schema())
        for key, field in schema.entries():
            meaning = " ".join((field.description or "").split()).replace("<", "&lt;").replace("*", "\\*")
            sections[key.partition(".")[0]][key, meaning][name] = show(defaults[key])
    parts = [INTRODUCTION]
    for section, entries in sections.items():
        rows = (
            f"| `{key}` | {methods_cell(list(defaults))} | {defaults_cell(defaults)} | {meaning} |\n"
            for (key, meaning), defaults in entries.items()
        )
        parts.append(f"## {section}\n\n| Key | Methods | Default | Meaning |\n|---|---|---|---|\n{''.join(rows)}")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
