"""Talking to the Hugging Face Hub: passing failures are retried, and final ones give the Hub's reason."""

import glob
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from huggingface_hub import (
    CommitOperationAdd,
    HfApi,
    constants,
    get_session,
    get_token,
    hf_hub_download,
    snapshot_download,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, filter_repo_objects, hf_raise_for_status, parse_ratelimit_headers
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

from hfgen.errors import HfgenError, UserError, first_line

log = logging.getLogger(__name__)
T = TypeVar("T")

ANSWER_SECONDS = 8
"""How long the first request to the Hub may take. Later ones have the client's own, longer limits."""
RETRY_SECONDS = 120
"""How long a request about a model is tried again. Those about data have `data.retry_minutes`."""
BRIEF_SECONDS = 2
"""The same, where there is a cached answer to fall back on, or no sign that the network works."""

_LONGEST_WAIT, _LONGEST_ASKED_WAIT = 30, 900
_QUIET_SECONDS = 2
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_warned_at = -float("inf")


def looks_like_repo_id(text: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text, re.ASCII) is not None


def is_own_address(url: object) -> bool:
    """Whether it is the Hub's own, as opposed to a signed URL of its storage."""
    return urlsplit(str(url))[:2] == urlsplit(constants.ENDPOINT)[:2]


def underlying(error: BaseException) -> BaseException:
    """The failed request behind an error, or else the error itself. The clients report many as a missing file."""
    cause: BaseException | None = error
    while cause is not None and isinstance(error, FileNotFoundError | ConnectionError | ValueError):
        if isinstance(cause, HfHubHTTPError | OfflineModeIsEnabled) or _is_of_class(cause, "RequestError"):
            return error if _status(cause) == 404 else cause  # the clients look for files that need not exist
        cause = cause.__cause__ or cause.__context__
    return error


def is_transient(error: BaseException) -> bool:
    """Whether the same request could succeed later: a rate limit, a server error or a broken connection."""
    if isinstance(error, HfgenError):
        return False
    error = underlying(error)
    if status := _status(error):
        response = getattr(error, "response", None)
        is_of_storage = response is not None and not (
            is_own_address(response.url) or "X-Error-Code" in response.headers
        )
        return status in (408, 429) or status >= 500 or (status == 403 and is_of_storage)
    if isinstance(error, OfflineModeIsEnabled):
        return False
    # The client takes an error page for JSON, and closes the session of all threads when one cannot connect.
    is_page = isinstance(error, JSONDecodeError) and not error.doc.lstrip().startswith(("{", "["))
    is_misread = is_page or "client has been closed" in str(error)
    return is_misread or _is_of_class(error, "RequestError") or isinstance(error, ConnectionError | TimeoutError)


def is_out_of_reach(error: BaseException) -> bool:
    """Whether the Hub gave no verdict, so that a cached answer may stand in."""
    return is_transient(error) or isinstance(underlying(error), OfflineModeIsEnabled)


def reason(error: BaseException) -> str:
    """In the Hub's own words, if it gave any. The client's message would show a signed URL."""
    error = underlying(error)
    if not isinstance(error, HfHubHTTPError):
        return "its answer was an error page" if isinstance(error, JSONDecodeError) else first_line(error)
    words = " ".join((error.server_message or "").split())[:400].rstrip(".")
    return f"status {error.response.status_code}{f': {words}' if words else ''}"


def _is_of_class(error: BaseException, *names: str) -> bool:
    """Releases of the client differ in their HTTP library, so its exceptions are recognised by name."""
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _status(error: BaseException) -> int | None:
    """Xet reports a refused token as a `ConnectionError`, with the status in its text."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code
    stated = re.search(r"client error \((4\d\d).*xet-\w+-token", str(error))
    return int(stated[1]) if stated else None


def _asked_wait(error: BaseException) -> float:
    """The seconds that the answer's headers say to wait; 0 if they do not."""
    error = underlying(error)
    if not isinstance(error, HfHubHTTPError):
        return 0
    window, after = parse_ratelimit_headers(error.response.headers), error.response.headers.get("Retry-After", "")
    is_spent = window is not None and window.remaining == 0 and error.response.status_code == 429
    return max(window.reset_in_seconds if window and is_spent else 0, int(after) if after.isdecimal() else 0)


def persist(request: Callable[[], T], what: str, seconds: float | None = None, is_first: bool = False) -> T:
    """Repeat `request` while it fails in a way that can pass, for `seconds` from its first failure.

    A wait that the Hub asks for is kept whole, even if it ends after that time, unless that is brief. `is_first`
    says that nothing has shown the network to work yet, and a failure to connect is then soon final.
    """
    limit, failed_at = RETRY_SECONDS if seconds is None else seconds, 0.0
    back_off = wait_exponential(multiplier=0.25, max=_LONGEST_WAIT)

    def error_of(state: RetryCallState) -> BaseException:
        return underlying((state.outcome and state.outcome.exception()) or Exception())

    def stop(state: RetryCallState) -> bool:
        nonlocal failed_at
        error, failed_at = error_of(state), failed_at or time.monotonic()
        is_silent = is_first and _is_of_class(error, "ConnectError", "TimeoutException", "ProxyError")
        left = failed_at + (min(limit, BRIEF_SECONDS) if is_silent else limit) - time.monotonic()
        is_asked = 0 < _asked_wait(error) <= _LONGEST_ASKED_WAIT and limit > BRIEF_SECONDS
        return left < (0 if is_asked else state.upcoming_sleep)

    def warn(state: RetryCallState) -> None:
        global _warned_at  # many threads fail at once
        if state.upcoming_sleep >= _QUIET_SECONDS and time.monotonic() - _warned_at > 60:
            _warned_at, error = time.monotonic(), error_of(state)
            plan = f"Waiting {asked:.0f} s, as it asks" if (asked := _asked_wait(error)) else "Trying again"
            log.warning(f"The Hub is failing on {what} ({reason(error)}). {plan}.")

    return Retrying(
        retry=retry_if_exception(is_transient),
        wait=lambda state: _asked_wait(error_of(state)) + back_off(state),
        stop=stop,
        before_sleep=warn,
        reraise=True,
    )(request)


@contextmanager
def explained(subject: str) -> Iterator[None]:
    """Turn the client's errors about `subject`, such as "the dataset me/cats", into short messages."""
    try:
        yield
    except HfgenError:
        raise
    except Exception as error:
        if message := _explanation(underlying(error), subject):
            raise UserError(message) from None
        raise


def _explanation(error: BaseException, subject: str) -> str | None:
    said, status = reason(error), _status(error)
    if isinstance(error, HFValidationError):
        return f"The id of {subject} is not valid; ids look like owner/name. {said}."
    if isinstance(error, GatedRepoError):
        return f"Access to {subject} is gated. Accept its terms on the Hub, then {_LOG_IN} ({said})."
    if isinstance(error, RepositoryNotFoundError):
        return f"Cannot find {subject}, on disk or on the Hub. Check the spelling; if it is private, {_LOG_IN}."
    if isinstance(error, RevisionNotFoundError):
        return f"That revision of {subject} does not exist. Give a branch, a tag or a commit."
    if isinstance(error, OfflineModeIsEnabled):
        return f"Cannot reach the Hub for {subject}. Unset HF_HUB_OFFLINE, or use a local copy."
    if is_transient(error) or isinstance(error, LocalEntryNotFoundError):
        remedy = "Try again later" if status else "Check the network and HF_ENDPOINT and try again"
        return f"Cannot reach the Hub at {constants.ENDPOINT} for {subject} ({said}). {remedy}, or use a local copy."
    if status is None:
        return None
    if status not in (401, 403, 404) or re.search("(?i)storage|quota|limit", said):
        return f"The Hub refused a request for {subject} ({said})."
    return (
        f"The Hub refused access to {subject} ({said}). "
        f"Check the name, and that your token is valid and has the rights; to change it, {_LOG_IN}."
    )


def download(
    repo_id: str, subject: str, patterns: list[str] | Callable[[list[str]], list[str]], **options: Any
) -> Path:
    """The cached folder with those files of a model repository that match `patterns`, or that it picks from all.

    They are fetched one by one, since some mirrors cannot list a repository's tree as `snapshot_download` asks them to.
    """
    if not looks_like_repo_id(repo_id):
        raise UserError(f"Cannot find {subject}: it is neither a folder nor a Hub id.")
    with explained(subject):
        where: dict[str, Any] = {key: options.get(key) for key in ("revision", "cache_dir")}
        cached = None
        with suppress(*[] if options.get("local_files_only") else [LocalEntryNotFoundError]):
            cached = Path(snapshot_download(repo_id, allow_patterns=[], local_files_only=True, **where))
        if cached and options.get("local_files_only"):
            return cached
        api = HfApi(token=options.get("token"))
        try:
            ask = partial(api.model_info, repo_id, revision=where["revision"], timeout=ANSWER_SECONDS)
            has_weights = cached and any(path.suffix in (".safetensors", ".bin") for path in cached.rglob("*"))
            info = persist(ask, subject, BRIEF_SECONDS if has_weights else None, is_first=True)
        except Exception as error:
            if cached and is_out_of_reach(error):
                return cached
            raise
        names = [file.rfilename for file in info.siblings or ()]
        allowed = list(map(glob.escape, patterns(names))) if callable(patterns) else patterns
        folder = None
        for name in filter_repo_objects(names, allow_patterns=allowed):
            path = persist(partial(hf_hub_download, repo_id, name, **options), subject)
            folder = Path(path).parents[name.count("/")]
            options["revision"] = folder.name  # so that all are of one commit
    if folder is None:
        raise UserError(f"The repository of {subject} holds none of the files that are needed.")
    return folder


def prepare_repository(repo_id: str, private: bool | None, token: str | None = None) -> tuple[str, bool]:
    """Create the model repository if need be, and make sure that it takes our uploads. Its full id, and if it is new.

    A new one is private, unless `private` is False.
    """
    if not (token or get_token()):
        raise UserError(f"Pushing to {repo_id} needs a token with write access: {_LOG_IN}.")
    api, is_new, subject = HfApi(token=token), True, f"the repository {repo_id}"
    create = partial(api.create_repo, repo_id, private=private is not False)
    with explained(subject):
        with suppress(RepositoryNotFoundError):  # the only one of these calls with a time limit
            persist(lambda: api.model_info(repo_id, timeout=ANSWER_SECONDS), subject, is_first=True)
        try:
            repo_id = persist(create, subject).repo_id
        except HfHubHTTPError as error:  # it exists, or the second call says what is wrong
            if is_transient(error):
                raise
            repo_id, is_new = persist(partial(create, exist_ok=True), subject).repo_id, False
        if private and persist(lambda: api.model_info(repo_id), subject).private is False:
            raise UserError(
                f"{repo_id} exists and is public, but a private upload was asked for. "
                "Make it private in its settings on the Hub, or choose another name."
            )
        # Asking how a file would be uploaded needs write access, and stores nothing.
        persist(lambda: api.preupload_lfs_files(repo_id, [CommitOperationAdd("model_index.json", b"{}")]), subject)
    return repo_id, is_new


def upload(folder: Path, repo_id: str, message: str, token: str | None = None, **options: Any) -> str:
    """Upload `folder` as one commit and return that commit's URL."""

    def commit() -> Any:
        try:
            api = HfApi(token=token)
            return api.upload_folder(repo_id=repo_id, folder_path=folder, commit_message=message, **options)
        except ConnectionError as error:
            if "xet-write-token" in str(error):  # Xet drops the Hub's reason and headers, so ask again for them
                revision = quote(options.get("revision") or "main", safe="")
                query = "?create_pr=1" if options.get("create_pr") else ""
                url = f"{constants.ENDPOINT}/api/models/{repo_id}/xet-write-token/{revision}{query}"
                hf_raise_for_status(
                    get_session().get(url, headers=build_hf_headers(token=token), timeout=ANSWER_SECONDS)
                )
            raise

    with explained(f"the repository {repo_id}"):
        return persist(commit, "an upload").commit_url
