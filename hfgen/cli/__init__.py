"""The `hfgen` command: arguments in, messages out. Each command imports what it needs only when it runs."""

import argparse
import contextlib
import io
import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hfgen import __version__, registry
from hfgen.cli import check, convert, data, demo, ema, evaluate, export, push, sample, train
from hfgen.errors import HfgenError, UserError, is_out_of_memory

if TYPE_CHECKING:
    from hfgen.method import Method


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    _run(build_parser(with_families=list(arguments[:1]) != ["train"]), arguments)


def build_parser(with_families: bool = True) -> argparse.ArgumentParser:
    """Training leaves the families' own commands out, so that it imports only the family that it trains."""
    parser = argparse.ArgumentParser(prog="hfgen", description="Train generative models on the Hugging Face stack.")
    parser.add_argument("--version", action="version", version=f"hfgen {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (train, sample, demo, evaluate, push, export, data, ema, convert, check):
        command.add_parser(commands)
    if with_families:
        for add_parser in registry.COMMANDS.values():
            registry.load(add_parser)(commands)
    return parser


def train_script(method: "str | type[Method]", arguments: Sequence[str] | None = None) -> None:
    """The whole of a training script: `[--config FILE] [key=value ...] [--dry-run] [--help]` for one method."""
    parser = argparse.ArgumentParser(**train.PARSER)
    train.add_arguments(parser)
    parser.set_defaults(method=method)
    _run(parser, arguments)


def _run(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows is not UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")
    options, rest = parser.parse_known_args(arguments)
    try:
        for argument in rest:  # argparse stops collecting settings at the first flag among them
            if argument.startswith("-") or not hasattr(options, "settings"):
                hint = " Settings are written key=value, without dashes." if hasattr(options, "settings") else ""
                raise UserError(f"Unknown argument {argument}.{hint} See --help.")
            options.settings.append(argument)
        options.run(options)
    except HfgenError as error:
        _leave(str(error) if error.exit_status > 128 else f"error: {error}", error.exit_status)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        _leave("error: The GPU ran out of memory. Try a smaller --batch-size.", 2)
    except BrokenPipeError:
        sys.exit(1)
    except OSError as error:
        _leave(f"error: {error}", 2)
    except KeyboardInterrupt:
        _leave("Interrupted.", 130)


def _leave(message: str, status: int) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # The launcher ends all processes when the first one exits. If this one outlives the wait, its error is its own.
        time.sleep(0 if status > 128 else 4)
        message = "" if status > 128 else message
    if message:
        with contextlib.suppress(OSError):  # the terminal may have been closed
            print(message, file=sys.stderr)
    sys.exit(status)
