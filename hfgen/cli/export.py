"""`hfgen export`"""

import argparse
import sys
from pathlib import Path
from typing import Any

from hfgen.cli.options import MODEL_HELP, add_overwrite


def add_parser(commands: Any) -> None:
    description = "Write a model that runs without hfgen. Its README.md has the Python that samples from it."
    parser = commands.add_parser("export", help="write a model for Diffusers or ONNX", description=description)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new folder")
    formats = "Diffusers' own classes, where they compute the same, or ONNX (default: diffusers)"
    parser.add_argument("--format", choices=["diffusers", "onnx"], type=str.lower, default="diffusers", help=formats)
    add_overwrite(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from hfgen.export.command import export

    error = export(options.model, options.out.expanduser(), options.format, options.overwrite)
    print(f"Its outputs differ from the original's by at most {error:.1e}.", file=sys.stderr)
    print(options.out)
