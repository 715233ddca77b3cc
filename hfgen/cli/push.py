"""`hfgen push`"""

import argparse
from pathlib import Path
from typing import Any

from hfgen.cli.options import MODEL_HELP, add_overwrite


def add_parser(commands: Any) -> None:
    description = "Upload a model and its card to the Hub, without training state."
    parser = commands.add_parser("push", help="upload a model to the Hub", description=description)
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}; or an export")
    parser.add_argument("repo_id", metavar="REPO_ID", help="owner/name; created if need be")
    visibility = parser.add_mutually_exclusive_group()
    visibility.add_argument("--public", action="store_true", help="create it as public (default: private)")
    visibility.add_argument("--private", action="store_true", help="refuse one that exists and is public")
    add_overwrite(parser, "another model in the repository, and an edited card")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from hfgen import hub
    from hfgen.export.command import is_export, push_export
    from hfgen.pipelines.auto import AutoPipeline
    from hfgen.pipelines.repository import Contents

    folder = Path(options.model).expanduser()
    pipeline = None if is_export(folder) else AutoPipeline.from_pretrained(options.model)
    repo_id, _ = hub.prepare_repository(options.repo_id, False if options.public else options.private or None)
    if pipeline is None:
        print(push_export(folder, repo_id, options.overwrite))
        return
    if not options.overwrite:
        Contents.fetch(repo_id).require_room_for(pipeline.run_id, pipeline.card)
    print(pipeline.push_to_hub(repo_id, overwrite=options.overwrite))
