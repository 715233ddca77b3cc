"""`hfgen convert`"""

import argparse
from pathlib import Path
from typing import Any

from hfgen.cli.options import add_overwrite


def add_parser(commands: Any) -> None:
    description = "Turn a snapshot of EDM, EDM2 or StyleGAN2-ADA into a pipeline, without running the code inside it."
    parser = commands.add_parser("convert", help="turn an NVIDIA snapshot into a pipeline", description=description)
    parser.add_argument(
        "snapshot", metavar="SNAPSHOT", help="the path or the URL of a .pkl file, or a name such as ffhq256"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="a new folder")
    add_overwrite(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from hfgen.pipelines.convert import convert_to

    convert_to(options.snapshot, options.out.expanduser(), options.overwrite)
    print(options.out)
