"""Pushing a run to the Hub while it trains, and fetching its state back."""

import logging
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import GitCommitInfo, HfApi, hf_hub_download
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import filter_repo_objects

from hfgen import hub
from hfgen.config.text import Values
from hfgen.errors import HfgenError, UserError, first_line
from hfgen.files import link_or_copy, remove
from hfgen.pipelines.card import Card
from hfgen.pipelines.repository import Contents, upload_pipeline
from hfgen.run_folder.folder import RunFolder
from hfgen.run_folder.record import defines_run
from hfgen.runtime.threads import in_background

log = logging.getLogger(__name__)

STATE_BRANCH = "training-state"
PROGRESS_BRANCH = "in-progress"
"""Takes the intermediate pushes when `main` has commits that must stay."""

_FIRST = "initial commit"
"""The title of the commit with which the Hub starts a repository."""


class Destination(NamedTuple):
    repo_id: str
    is_new: bool
    overwrite: bool = False


class History:
    """Keeps a run's intermediate pushes from piling up on the Hub, where every commit's files count towards a quota.

    A branch can only be squashed whole, so it is squashed only while all its commits are the run's own.
    """

    def __init__(self, repo_id: str, run_id: str | None, made_repository: bool) -> None:
        self.repo_id, self.made_repository = repo_id, made_repository
        self._run = f" of run {run_id}" if run_id else ""

    def title(self, step: int, is_final: bool) -> str:
        return f"Step {step}{self._run}{'' if is_final else ', in progress'}"

    def is_disposable(self, branch: str) -> bool:
        """Whether squashing or deleting the branch would lose nothing but this run's intermediate pushes."""
        return self._are_disposable(branch, self._commits(branch))

    def squash(self, branch: str, title: str) -> None:
        """After a push of that title, drop the commits before it if all are disposable."""
        newest, *earlier = self._commits(branch)
        if newest.title == title and earlier and self._are_disposable(branch, earlier):
            squash = partial(HfApi().super_squash_history, self.repo_id, branch=branch, commit_message=title)
            hub.persist(squash, self.repo_id)

    def _are_disposable(self, branch: str, commits: list[GitCommitInfo]) -> bool:
        own = re.compile(rf"Step \d+{self._run}, in progress|Training state at step \d+")
        if commits and commits[-1].title == _FIRST and (self.made_repository or branch != "main"):
            commits = commits[:-1]
        lasting = {commit.commit_id for commit in commits if not own.fullmatch(commit.title)}
        if lasting and branch != "main":  # what a branch shares with `main` stays there
            lasting -= {commit.commit_id for commit in self._commits("main")}
        return not lasting

    def _commits(self, branch: str) -> list[GitCommitInfo]:
        return hub.persist(lambda: HfApi().list_repo_commits(self.repo_id, revision=branch), self.repo_id)


class Uploader:
    """Uploads in the background, from hard links, so that the run may replace and prune its files meanwhile."""

    def __init__(self, folder: RunFolder, destination: Destination, run_id: str | None, with_state: bool) -> None:
        self.folder, self.repo_id, self.overwrite = folder, destination.repo_id, destination.overwrite
        self.run_id, self.with_state = run_id, with_state
        self.history = History(self.repo_id, run_id, destination.is_new)
        self._outbox = folder.path / ".outbox"
        self._upload: Future[None] | None = None

    def push(self, step: int, last: bool) -> None:
        """A push that is due while another runs is left out, unless it is the last. That one must succeed."""
        if self._upload is not None and last:
            wait([self._upload])
        if self._upload is not None and not self._upload.done():
            return
        with self._reporting(last):
            self._stage()
            if not last:
                self._upload = in_background(self._send_intermediate, step)
                return
            self._send(step, last)

    def _stage(self) -> None:
        folder, state = self.folder, RunFolder(self._outbox / "state")
        remove(self._outbox)
        shutil.copytree(folder.pipeline, self._outbox / "pipeline", copy_function=link_or_copy)
        if self.with_state:
            newest = folder.checkpoints.paths()[-1]
            shutil.copytree(newest, state.checkpoints.folder / newest.name, copy_function=link_or_copy)
            state.write(folder.read().without_paths())
            if folder.metrics.exists():
                shutil.copy(folder.metrics, state.path)

    def _send_intermediate(self, step: int) -> None:
        with self._reporting(last=False):
            self._send(step, last=False)

    def _send(self, step: int, last: bool) -> None:
        try:
            there = Contents.fetch(self.repo_id)
            if not self.overwrite:  # another run may have taken it since this one began
                there.require_room_for(self.run_id, Card.read(self._outbox / "pipeline"))
            try:
                if self.with_state:
                    self._send_state(step)
            finally:
                self._send_model(step, last, there)
        finally:
            shutil.rmtree(self._outbox, ignore_errors=True)

    def _send_state(self, step: int) -> None:
        self._make_branch(STATE_BRANCH)
        title = f"Training state at step {step}"
        hub.upload(self._outbox / "state", self.repo_id, title, revision=STATE_BRANCH, delete_patterns="*")
        with self._tidying():
            self.history.squash(STATE_BRANCH, title)

    def _send_model(self, step: int, last: bool, there: Contents) -> None:
        branch, title = "main", self.history.title(step, last)
        with self._tidying():
            if not last and not self.history.is_disposable("main"):
                branch = self._make_branch(PROGRESS_BRANCH)
        upload_pipeline(self._outbox / "pipeline", there, title, self.overwrite, revision=branch)
        where = "" if branch == "main" else f", on the branch {branch}"
        log.info(f"Pushed step {step:,} to {self.repo_id}, which is {there.visibility}{where}.")
        with self._tidying():
            self.history.squash(branch, title)
            if last and _has_branch(self.repo_id, PROGRESS_BRANCH) and self.history.is_disposable(PROGRESS_BRANCH):
                hub.persist(partial(HfApi().delete_branch, self.repo_id, branch=PROGRESS_BRANCH), self.repo_id)

    def _make_branch(self, name: str) -> str:
        with hub.explained(f"the repository {self.repo_id}"):
            hub.persist(partial(HfApi().create_branch, self.repo_id, branch=name, exist_ok=True), self.repo_id)
        return name

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        """A failure to clear earlier pushes does not fail the push."""
        try:
            yield
        except Exception as error:
            log.info(f"Could not clear earlier pushes from {self.repo_id}: {hub.reason(error)}.")

    @contextmanager
    def _reporting(self, last: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, HfgenError) else f"{first_line(error)}."
            if not last:
                log.warning(
                    f"A push to {self.repo_id} failed. {reason} Training goes on, and the next checkpoint pushes."
                )
                return
            retry = shlex.join(["hfgen", "push", str(self.folder.path), self.repo_id])
            retry += " --overwrite" if self.overwrite else ""
            raise HfgenError(
                f"The model is in {self.folder.pipeline}, but pushing it failed. {reason} To try again, run the same "
                f"command, or for the model alone: {retry}"
            ) from None


def catch_up(folder: RunFolder, repo_id: str, method: str, requested: Values) -> None:
    """Fetch the pushed state if it is ahead of the folder's. Another run's is refused: pushing would overwrite it."""
    where = f"branch {STATE_BRANCH} of {repo_id}"
    with (
        hub.explained(f"the repository {repo_id}"),
        tempfile.TemporaryDirectory(dir=folder.path, prefix=".") as scratch,
    ):
        try:
            ask = partial(HfApi().model_info, repo_id, revision=STATE_BRANCH, timeout=hub.ANSWER_SECONDS)
            info = hub.persist(ask, repo_id, is_first=True)
        except (RepositoryNotFoundError, RevisionNotFoundError):
            return
        matches = (
            re.fullmatch(r"checkpoints/(step-(\d+))/state\.json", file.rfilename) for file in info.siblings or ()
        )
        if not (newest := max(filter(None, matches), key=lambda match: int(match[2]), default=None)):
            return
        pushed = RunFolder(Path(scratch))

        def fetch(*patterns: str) -> None:
            """One by one: `snapshot_download` returns a folder that is not empty as it is when a request fails."""
            for name in filter_repo_objects(
                [file.rfilename for file in info.siblings or ()], allow_patterns=[*patterns]
            ):
                hub.persist(partial(hf_hub_download, repo_id, name, revision=info.sha, local_dir=scratch), where)

        fetch(pushed.manifest.name, pushed.metrics.name)
        local = folder.checkpoints.paths()
        recorded = {key: value for key, value in folder.read().settings.items() if defines_run(key)} if local else {}
        record = pushed.read().with_paths_from(recorded | requested)
        if changes := record.changes(method, recorded | requested):
            raise UserError(f"The {where} holds another run: {changes}. Choose a new hub.repo_id.")
        if local and int(local[-1].name[5:]) >= int(newest[2]):
            return
        if any(folder.superseded.glob(f"*/checkpoints/{newest[1]}")) and not local:  # this run is starting over
            return
        fetch(f"checkpoints/{newest[1]}/*")
        folder.checkpoints.folder.mkdir(exist_ok=True)
        folder.write(record)
        for path in filter(Path.exists, (pushed.metrics, *pushed.checkpoints.paths())):
            path.replace(folder.path / path.relative_to(scratch))
    log.info(f"Fetched step {int(newest[2]):,} from the {where}.")


def _has_branch(repo_id: str, branch: str) -> bool:
    try:
        return bool(hub.persist(partial(HfApi().model_info, repo_id, revision=branch), repo_id))
    except RevisionNotFoundError:
        return False
