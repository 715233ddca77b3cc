"""`hfgen train`"""

import argparse
from typing import Any

from hfgen.cli.options import add_overwrite
from hfgen.errors import UserError
from hfgen.registry import METHODS, find_schema

PARSER: dict[str, Any] = {
    "description": "With no config and no data.source, runs the method's quickstart. With data.source and no config, "
    "sizes the model for the data. Running the same command again resumes the run.",
    "add_help": False,
    "allow_abbrev": False,
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("train", help="train a model, or resume its run", **PARSER)
    parser.add_argument("method", nargs="?", help=f"one of: {', '.join(METHODS)}")
    add_arguments(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", default=[], metavar="key=value", help="settings that beat the config's")
    parser.add_argument("--config", metavar="FILE", help="a YAML file, or the name of a shipped config")
    parser.add_argument("--dry-run", action="store_true", help="print the resolved run and write nothing")
    add_overwrite(parser, "another model in hub.repo_id, and an edited card there")
    parser.add_argument("-h", "--help", action="store_true", help="show this help, with the method's settings")
    parser.set_defaults(run=run, parser=parser)


def run(options: argparse.Namespace) -> None:
    if options.help:
        options.parser.print_help()
        if options.method:
            from hfgen.config.schema import describe

            print(f"\nsettings, with their defaults:\n{describe(find_schema(options.method))}")
        return
    if options.method is None:
        raise UserError(f"Name a method: hfgen train {{{','.join(METHODS)}}} [--config FILE] [key=value ...]")

    from hfgen.training.launch import train

    train(options.method, options.config, options.settings, dry_run=options.dry_run, overwrite=options.overwrite)
