"""Talking to the Hugging Face Hub, with its failures turned into messages that name the remedy."""

import glob
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, HfApi, constants, get_token, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import filter_repo_objects
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_before_delay, wait_exponential

from hfgen.errors import HfgenError, UserError, first_line

log = logging.getLogger(__name__)
T = TypeVar("T")

ANSWER_SECONDS = 8
"""How long the first request to the Hub may take. Later ones have the client's own, longer limits."""

UPLOAD_RETRY_SECONDS = 120

_LONGEST_WAIT = 30
_WARN_AT_ATTEMPT = 4
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def looks_like_repo_id(text: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text, re.ASCII) is not None


def is_transient(error: BaseException) -> bool:
    """Whether the same request could succeed later: a rate limit, a server error or a broken connection."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    # Releases of the client differ in their HTTP library, so its exception is recognised by name.
    by_name = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return by_name or isinstance(error, ConnectionError | TimeoutError)


def persist(request: Callable[[], T], seconds: float, what: str | None = None) -> T:
    """Repeat `request` with exponential back-off while it fails in a way that can pass, for up to `seconds`."""

    def warn(state: RetryCallState) -> None:
        if what and state.attempt_number == _WARN_AT_ATTEMPT and state.outcome:
            reason = first_line(state.outcome.exception() or Exception())
            log.warning(f"The Hub is failing on {what} ({reason}). Trying for up to {seconds:.0f} s in all.")

    return Retrying(
        retry=retry_if_exception(is_transient),
        wait=wait_exponential(multiplier=0.25, max=_LONGEST_WAIT),
        stop=stop_before_delay(seconds),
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
    except HFValidationError as error:
        raise UserError(f"The id of {subject} is not valid; ids look like owner/name. {first_line(error)}.") from None
    except GatedRepoError:
        raise UserError(f"Access to {subject} is gated. Accept its terms on the Hub, then {_LOG_IN}.") from None
    except RepositoryNotFoundError:
        raise UserError(
            f"Cannot find {subject}, on disk or on the Hub. Check the spelling; if it is private, {_LOG_IN}."
        ) from None
    except RevisionNotFoundError:
        raise UserError(f"That revision of {subject} does not exist. Give a branch, a tag or a commit.") from None
    except OfflineModeIsEnabled:
        raise UserError(f"Cannot reach the Hub for {subject}. Unset HF_HUB_OFFLINE, or use a local copy.") from None
    except Exception as error:
        if is_transient(error) or isinstance(error, LocalEntryNotFoundError):
            raise UserError(
                f"Cannot reach the Hub at {constants.ENDPOINT} for {subject} ({first_line(error)}). "
                "Check the network and HF_ENDPOINT and try again, or use a local copy."
            ) from None
        if not isinstance(error, HfHubHTTPError):
            raise
        raise UserError(
            f"The Hub refused access to {subject} (status {error.response.status_code}). "
            f"Check the name, and that your token is valid and has the rights; to change it, {_LOG_IN}."
        ) from None


def download(
    repo_id: str, subject: str, patterns: list[str] | Callable[[list[str]], list[str]], **options: Any
) -> Path:
    """The cached folder with those files of a model repository that match `patterns`, or that it picks from all.

    They are fetched one by one, since some mirrors cannot list a repository's tree as `snapshot_download` asks them to.
    """
    if not looks_like_repo_id(repo_id):
        raise UserError(f"Cannot find {subject}: it is neither a folder nor a Hub id.")
    with explained(subject):
        names = None if options.get("local_files_only") else _file_names(repo_id, options)
        if names is None:
            cached: dict[str, Any] = {key: options.get(key) for key in ("revision", "cache_dir")}
            return Path(snapshot_download(repo_id, allow_patterns=[], local_files_only=True, **cached))
        allowed = list(map(glob.escape, patterns(names))) if callable(patterns) else patterns
        folder = None
        for name in filter_repo_objects(names, allow_patterns=allowed):
            folder = Path(hf_hub_download(repo_id, name, **options)).parents[name.count("/")]
            options["revision"] = folder.name  # so that all are of one commit
    if folder is None:
        raise UserError(f"The repository of {subject} holds none of the files that are needed.")
    return folder


def _file_names(repo_id: str, options: dict[str, Any]) -> list[str] | None:
    """None if the Hub cannot be reached, which leaves the cache."""
    try:
        info = HfApi(token=options.get("token")).model_info(repo_id, revision=options.get("revision"))
    except Exception as error:
        if is_transient(error):
            return None
        raise
    return [file.rfilename for file in info.siblings or ()]


def prepare_repository(repo_id: str, private: bool | None, token: str | None = None) -> tuple[str, bool]:
    """Create the model repository if need be, and make sure that it takes our uploads. Its full id, and if it is new.

    A new one is private, unless `private` is False.
    """
    if not (token or get_token()):
        raise UserError(f"Pushing to {repo_id} needs a token with write access: {_LOG_IN}.")
    api, is_new = HfApi(token=token), True
    with explained(f"the repository {repo_id}"):
        with suppress(RepositoryNotFoundError):
            api.model_info(repo_id, timeout=ANSWER_SECONDS)  # the only one of these calls with a time limit
        try:
            repo_id = api.create_repo(repo_id, private=private is not False).repo_id
        except HfHubHTTPError:  # it exists, or the second call says what is wrong
            repo_id, is_new = api.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id, False
        if private and api.model_info(repo_id).private is False:
            raise UserError(
                f"{repo_id} exists and is public, but a private upload was asked for. "
                "Make it private in its settings on the Hub, or choose another name."
            )
        # Asking how a file would be uploaded needs write access, and stores nothing.
        api.preupload_lfs_files(repo_id, [CommitOperationAdd("model_index.json", b"{}")])
    return repo_id, is_new


def upload(folder: Path, repo_id: str, message: str, token: str | None = None, **options: Any) -> str:
    """Upload `folder` as one commit and return that commit's URL."""

    def commit() -> Any:
        return HfApi(token=token).upload_folder(repo_id=repo_id, folder_path=folder, commit_message=message, **options)

    with explained(f"the repository {repo_id}"):
        return persist(commit, UPLOAD_RETRY_SECONDS, "an upload").commit_url
