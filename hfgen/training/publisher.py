"""Pushing a run to the Hub while it trains, and fetching its state back onto an empty disk."""

import logging
import os
import shutil
import tempfile
from concurrent.futures import Future, wait
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from hfgen import hub
from hfgen.config.text import Values
from hfgen.data.threads import in_background
from hfgen.errors import first_line
from hfgen.files import remove
from hfgen.pipelines.base import upload_pipeline
from hfgen.training.folder import RunFolder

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
        try:
            if self.with_state:
                HfApi().create_branch(self.repo_id, branch=STATE_BRANCH, exist_ok=True)
                message = f"Training state at step {step}"
                hub.upload(self._outbox / "state", self.repo_id, message, revision=STATE_BRANCH, delete_patterns="*")
            upload_pipeline(self._outbox / "pipeline", self.repo_id, f"Step {step}")
            log.info(f"Pushed step {step:,} to {self.repo_id}.")
        except Exception as error:
            self._warn(error)
        finally:
            shutil.rmtree(self._outbox, ignore_errors=True)

    def _warn(self, error: Exception) -> None:
        log.warning(
            f"The push to {self.repo_id} failed: {first_line(error)}. The run is not affected; "
            f"to push it yourself, run `hfgen push {self.folder.path} {self.repo_id}`."
        )


def _download_state(repo_id: str, into: Path) -> bool:
    """Download the pushed run into the new folder `into`, if there is one."""
    with hub.explained(f"the repository {repo_id}"):
        try:
            commit = HfApi().model_info(repo_id, revision=STATE_BRANCH, timeout=hub.ANSWER_SECONDS).sha
        except (RepositoryNotFoundError, RevisionNotFoundError):
            return False
        wanted = ["run.json", "config.yaml", "metrics.jsonl", "checkpoints/step-*"]
        snapshot_download(repo_id, revision=commit, local_dir=into, allow_patterns=wanted)
    return RunFolder(into).manifest.exists()


def restore_from_hub(folder: RunFolder, repo_id: str, method: str, requested: Values) -> None:
    """Fill an empty run folder from the Hub. Another run's state is refused, since pushing would overwrite it."""
    with tempfile.TemporaryDirectory(dir=folder.path, prefix=".incoming-") as scratch:
        pushed = RunFolder(Path(scratch))
        if not _download_state(repo_id, pushed.path):
            return
        pushed.recall(method, requested, elsewhere=f"The branch {STATE_BRANCH} of {repo_id}")
        remove(folder.checkpoints.folder)
        for path in filter(Path.exists, (pushed.manifest, pushed.config, pushed.metrics, pushed.checkpoints.folder)):
            path.replace(folder.path / path.name)
    log.info(f"Fetched the run from the branch {STATE_BRANCH} of {repo_id}.")


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
