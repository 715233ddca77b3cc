"""`hfgen demo`"""

import argparse
import signal
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hfgen.cli.options import MODEL_HELP, add_device, positive
from hfgen.errors import UserError, with_article


def add_parser(commands: Any) -> None:
    description = "Try a model of images on a web page, which only this machine can reach."
    parser = commands.add_parser("demo", help="try a model in the browser", description=description)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--port", type=_port, metavar="N", help="(default: the first free one from 7860)")
    add_device(parser)
    parser.set_defaults(run=run)


def _port(text: str) -> int:
    if positive(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"{text} is above the highest port, 65535")
    return int(text)


def run(options: argparse.Namespace) -> None:
    if find_spec("gradio") is None:
        raise UserError("The page needs `pip install gradio`.")
    from hfgen.demo.server import serving
    from hfgen.pipelines.auto import AutoPipeline
    from hfgen.pipelines.image import ImagePipeline
    from hfgen.runtime.hardware import inference_world

    pipeline = AutoPipeline.from_pretrained(options.model).to(inference_world(options.device).device)
    if not isinstance(pipeline, ImagePipeline):
        kind = with_article(type(pipeline).__name__)
        raise UserError(
            f"The page shows images, and this is {kind}. Use hfgen solve for fields, or predict for motion."
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the uploads are deleted
    with serving(pipeline, Path(options.model).resolve().name, options.port) as url:
        print("Open this address in a browser. Ctrl-C ends it.", file=sys.stderr)
        print(url, flush=True)
        while True:
            time.sleep(3600)
