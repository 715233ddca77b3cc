"""Errors that the user can act on. The command line prints them without a traceback."""

import difflib
import traceback
from collections.abc import Iterable


class HfgenError(Exception):
    """A failure whose message names the cause and the remedy."""

    exit_status = 1


class UserError(HfgenError, ValueError):
    """Bad input: a setting, a path, a file or a repository that cannot be used."""

    exit_status = 2


class Interrupted(HfgenError):
    """A signal stopped the run, after it had saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the choice nearest to `word`; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def with_article(name: str) -> str:
    """A class's name with its article."""
    return f"{'an' if name[:1] in 'AEIO' else 'a'} {name}"


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it, but an Apple GPU only has the words."""
    return "out of memory" in str(error)


def without_frames(error: Exception) -> Exception:
    """The error with its traceback, but without the variables there, which may hold a GPU's memory."""
    cause: BaseException | None = error
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    return error


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for quoting inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(items: Iterable[object], limit: int = 8) -> str:
    """The items joined by commas, cut short after `limit` of them."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
