"""Keeping a run's intermediate pushes from piling up on the Hub, where every commit's files count towards a quota."""

import re

from huggingface_hub import GitCommitInfo, HfApi

from hfgen import hub

PROGRESS_BRANCH = "in-progress"
"""Takes the intermediate pushes when `main` has commits that must stay."""

_FIRST = "initial commit"
"""The title of the commit with which the Hub starts a repository."""


class History:
    """A branch can only be squashed whole, so it is squashed only while all its commits are the run's own."""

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
            hub.persist(lambda: HfApi().super_squash_history(self.repo_id, branch=branch, commit_message=title), 30)

    def _are_disposable(self, branch: str, commits: list[GitCommitInfo]) -> bool:
        own = re.compile(rf"Step \d+{self._run}, in progress|Training state at step \d+")
        if commits and commits[-1].title == _FIRST and (self.made_repository or branch != "main"):
            commits = commits[:-1]
        lasting = {commit.commit_id for commit in commits if not own.fullmatch(commit.title)}
        if lasting and branch != "main":  # what a branch shares with `main` stays there
            lasting -= {commit.commit_id for commit in self._commits("main")}
        return not lasting

    def _commits(self, branch: str) -> list[GitCommitInfo]:
        return hub.persist(lambda: HfApi().list_repo_commits(self.repo_id, revision=branch), 30)
