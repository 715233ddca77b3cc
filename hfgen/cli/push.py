"""`hfgen push`"""

import argparse
from typing import Any

from hfgen.cli.options import MODEL_HELP


def add_parser(commands: Any) -> None:
    description = "Upload a model and its card to the Hub, without training state."
    parser = commands.add_parser("push", help="upload a model to the Hub", description=description)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("repo_id", metavar="REPO_ID", help="owner/name; created if need be")
    parser.add_argument("--private", action="store_true", help="create it as private, and refuse one that is public")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from hfgen.pipelines.auto import AutoPipeline

    print(AutoPipeline.from_pretrained(options.model).push_to_hub(options.repo_id, private=options.private))
