"""`hfgen eval`"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from hfgen.cli.options import (
    MODEL_HELP,
    add_overwrite,
    add_scoring,
    counting_arguments,
    sampling_arguments,
    scoring_arguments,
)


def add_parser(commands: Any) -> None:
    description = "Score a model or its samples against data. Under accelerate launch, the processes share the work."
    parser = commands.add_parser("eval", help="score a model or its samples", description=description)
    parser.add_argument("model", metavar="MODEL_OR_SAMPLES", help=f"{MODEL_HELP}; or a folder or .npz of images")
    add_scoring(parser, None, required=True)
    image = "where memorization draws the most suspect samples, each beside its nearest training image"
    parser.add_argument("--neighbours", type=Path, default="neighbours.png", metavar="FILE", help=image)
    add_overwrite(parser, "the file that --neighbours names")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from hfgen.evaluation.evaluating import evaluate
    from hfgen.outputs import Outputs
    from hfgen.runtime.hardware import inference_world

    world, neighbours = inference_world(options.device), options.neighbours.expanduser()
    drawn = [neighbours.name] if "memorization" in " ".join(options.metrics).lower() else []
    outputs = world.on_main(lambda: Outputs(neighbours.parent, drawn, "neighbours", options.overwrite))
    arguments = counting_arguments(options) | sampling_arguments(options)
    result = evaluate(
        options.model, features=options.features, device=options.device, **scoring_arguments(options), **arguments
    )
    if not world.is_main:
        return
    if options.json:
        print(json.dumps(result.report()))
    else:
        rows = {name: f"{score:.5g}" for name, score in result.scores.items()}
        rows |= {"samples": f"{result.count:,}, against {result.reference_count:,}", "features": result.features}
        rows["scored on"] = result.scored
        width = max(14, *(len(name) + 2 for name in rows))
        print("\n".join(f"{name:<{width}}{text}" for name, text in rows.items() if text))
    if result.caveat:
        print(result.caveat, file=sys.stderr)
    if result.neighbours:
        with outputs.writing(neighbours.name) as draft:
            result.neighbours.save(draft, "png")
        print(f"Nearest training images: {options.neighbours}", file=sys.stderr)
