"""`hfgen ema`"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

from hfgen.cli.options import (
    add_overwrite,
    add_scoring,
    counting_arguments,
    numbers,
    positive,
    sampling_arguments,
    scoring_arguments,
)
from hfgen.errors import UserError


def add_parser(commands: Any) -> None:
    description = "Rebuild a run's weight average at any length. With --data, score each length and keep the best."
    parser = commands.add_parser("ema", help="rebuild a weight average after training", description=description)
    parser.add_argument("folder", metavar="RUN", type=Path, help="a run folder with snapshots in ema/")
    widths = "the relative width, such as 0.07; several, to sweep them"
    parser.add_argument("--std", type=numbers, nargs="+", required=True, help=widths)
    parser.add_argument("--out", type=Path, help="a new folder for the pipeline")
    parser.add_argument(
        "--step", type=positive, help="the snapshot's step at which the average ends (default: the last)"
    )
    add_overwrite(parser)
    add_scoring(parser, "fd", required=False)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    stds = [std for group in options.std for std in group]
    if not options.data and (len(stds) > 1 or not options.out):
        raise UserError("Give one --std and --out to rebuild an average, or --data to score several.")

    from hfgen.evaluation.evaluating import scoring_request
    from hfgen.evaluation.images import make_evaluator, score
    from hfgen.outputs import require_new
    from hfgen.runtime.hardware import inference_world
    from hfgen.training.posthoc import Reconstruction

    world, best = inference_world(options.device), stds[0]
    if options.out:
        require_new(options.out.expanduser(), options.overwrite)
    reconstruction = Reconstruction(options.folder.expanduser(), stds, options.step)
    if options.data:
        if not (shape := getattr(reconstruction.pipeline.to(world.device), "image_shape", None)):
            raise UserError("Only a model of images can be swept. Build each average with --out, and score that.")
        request = scoring_request(**scoring_arguments(options))
        evaluator = make_evaluator(shape, *request, options.features, world, reconstruction.pipeline)
        arguments = counting_arguments(options) | sampling_arguments(options)
        results, best = reconstruction.sweep(stds, partial(score, evaluator, **arguments))
        if world.is_main:
            _print(results, best, options.json)
    if options.out and world.is_main:
        reconstruction.at(best).save_pretrained(options.out.expanduser(), overwrite=options.overwrite)
        print(options.out, file=sys.stderr if options.data else sys.stdout)


def _print(results: dict[float, Any], best: float, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"best": best, "results": [{"std": std, **r.report()} for std, r in results.items()]}))
    for std, result in () if as_json else results.items():
        scores = "  ".join(f"{name} {value:.5g}" for name, value in result.scores.items())
        print(f"std {std:<7g}{scores}{'  best' if std == best else ''}")
    print(f"Scored on {results[best].scored}.", file=sys.stderr)
    if results[best].caveat:
        print(results[best].caveat, file=sys.stderr)
