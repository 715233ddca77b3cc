"""Pushing a run to the Hub while it trains, and fetching its state back."""

import logging
import os
import re
import shutil
import tempfile
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from hfgen import hub
from hfgen.config.text import Values
from hfgen.errors import UserError, first_line
from hfgen.files import remove
from hfgen.pipelines.base import upload_pipeline
from hfgen.threads import in_background
from hfgen.training.folder import RunFolder, defines_run

log = logging.getLogger(__name__)

STATE_BRANCH = "training-state"


class Publisher:
    """Uploads in the background, from hard links, so that the run may replace and prune its files meanwhile."""

    def __init__(self, folder: RunFolder, repo_id: str, with_state: bool) -> None:
        self.folder, self.repo_id, self.with_state = folder, repo_id, with_state
        self._outbox = folder.path / ".outbox"
        self._upload: Future[None] | None = None

    def push(self, step: int, last: bool) -> None:
        """A push that is due while another runs is left out, unless it is the last. That one is waited for."""
        if self._upload is not None and last:
            wait([self._upload])
        if self._upload is not None and not self._upload.done():
            return
        try:
            self._stage()
        except OSError as error:
            self._warn(error)
            return
        self._upload = in_background(self._send, step)
        if last:
            wait([self._upload])

    def _stage(self) -> None:
        folder, state = self.folder, self._outbox / "state"
        remove(self._outbox)
        shutil.copytree(folder.pipeline, self._outbox / "pipeline", copy_function=_link)
        if self.with_state:
            newest = folder.checkpoints.paths()[-1]
            shutil.copytree(newest, state / newest.relative_to(folder.path), copy_function=_link)
            for file in filter(Path.exists, (folder.manifest, folder.config, folder.metrics)):
                shutil.copy(file, state)

    def _send(self, step: int) -> None:
        def state() -> None:
            branch = partial(HfApi().create_branch, self.repo_id, branch=STATE_BRANCH, exist_ok=True)
            hub.persist(branch, hub.UPLOAD_RETRY_SECONDS)
            message = f"Training state at step {step}"
            hub.upload(self._outbox / "state", self.repo_id, message, revision=STATE_BRANCH, delete_patterns="*")

        def model() -> None:
            upload_pipeline(self._outbox / "pipeline", self.repo_id, f"Step {step}")
            log.info(f"Pushed step {step:,} to {self.repo_id}.")

        for upload in (state, model) if self.with_state else (model,):
            try:
                upload()
            except Exception as error:
                self._warn(error)
        shutil.rmtree(self._outbox, ignore_errors=True)

    def _warn(self, error: Exception) -> None:
        log.warning(
            f"A push to {self.repo_id} failed: {first_line(error)}. The run is not affected. The next checkpoint "
            "pushes again, and so does the same command once the run is over; "
            f"`hfgen push {self.folder.path} {self.repo_id}` pushes the model alone."
        )


def catch_up(folder: RunFolder, repo_id: str, method: str, requested: Values) -> None:
    """Fetch the pushed state if it is ahead of the folder's. Another run's is refused: pushing would overwrite it."""
    where = f"branch {STATE_BRANCH} of {repo_id}"
    with (
        hub.explained(f"the repository {repo_id}"),
        tempfile.TemporaryDirectory(dir=folder.path, prefix=".") as scratch,
    ):
        try:
            info = HfApi().model_info(repo_id, revision=STATE_BRANCH, timeout=hub.ANSWER_SECONDS)
        except (RepositoryNotFoundError, RevisionNotFoundError):
            return
        matches = (
            re.fullmatch(r"checkpoints/(step-(\d+))/state\.json", file.rfilename) for file in info.siblings or ()
        )
        if not (newest := max(filter(None, matches), key=lambda match: int(match[2]), default=None)):
            return
        pushed = RunFolder(Path(scratch))
        fetch = partial(snapshot_download, repo_id, revision=info.sha, local_dir=scratch)
        fetch(allow_patterns=[file.name for file in (pushed.manifest, pushed.config, pushed.metrics)])
        local = folder.checkpoints.paths()
        recorded = {key: value for key, value in folder.read().settings.items() if defines_run(key)} if local else {}
        if changes := pushed.read().changes(method, recorded | requested):
            raise UserError(f"The {where} holds another run: {changes}. Choose a new hub.repo_id.")
        if local and int(local[-1].name[5:]) >= int(newest[2]):
            return
        fetch(allow_patterns=[f"checkpoints/{newest[1]}/*"])
        folder.checkpoints.folder.mkdir(exist_ok=True)
        for path in filter(Path.exists, (pushed.manifest, pushed.config, pushed.metrics, *pushed.checkpoints.paths())):
            path.replace(folder.path / path.relative_to(scratch))
    log.info(f"Fetched step {int(newest[2]):,} from the {where}.")


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
