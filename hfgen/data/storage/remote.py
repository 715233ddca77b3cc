"""Files of a Hub dataset, read by byte range at a pinned commit, with retries at the same position."""

import logging
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from fsspec.spec import AbstractBufferedFile
from huggingface_hub import HfApi, RepoFile, constants, get_session, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from hfgen import hub
from hfgen.data.storage.files import File, is_litter
from hfgen.errors import HfgenError, UserError, first_line

log = logging.getLogger(__name__)
T = TypeVar("T")

_SILENCE_SECONDS = 30


@dataclass(frozen=True)
class Repository:
    id: str
    commit: str
    retry_minutes: float

    @classmethod
    def pin(cls, repo_id: str, revision: str | None, retry_minutes: float) -> "Repository":
        def ask() -> Any:
            return HfApi().dataset_info(repo_id, revision=revision, timeout=hub.ANSWER_SECONDS)

        if revision and re.fullmatch("[0-9a-f]{40}", revision):  # a run that resumes can wait as a running one does
            info = cls(repo_id, revision, retry_minutes).patiently(ask, "the commit")
            return cls(info.id, revision, retry_minutes)
        with hub.explained(f"the dataset {repo_id}"):
            info = hub.persist(ask, seconds=2)
        return cls(info.id, info.sha, retry_minutes)

    def patiently(self, request: Callable[[], T], what: str) -> T:
        with hub.explained(f"{what} of the dataset {self.id}"):
            try:
                return hub.persist(request, 60 * self.retry_minutes, what)
            except Exception as error:
                if not hub.is_transient(error):
                    raise
                raise HfgenError(
                    f"The Hub kept failing on {what} of {self.id} for data.retry_minutes={self.retry_minutes:g}: "
                    f"{first_line(error)}. Run the same command again when it is back."
                ) from None

    def files(self) -> list[File]:
        def ask() -> list[Any]:
            return list(HfApi().list_repo_tree(self.id, recursive=True, revision=self.commit, repo_type="dataset"))

        sizes = {entry.path: entry.size for entry in self.patiently(ask, "the files") if isinstance(entry, RepoFile)}
        return [HubFile(name, self, sizes[name]) for name in sorted(sizes) if not is_litter(name)]


@dataclass(frozen=True, slots=True)
class HubFile(File):
    repository: Repository
    length: int

    @property
    def remote(self) -> bool:
        return True

    @property
    def size(self) -> int:
        return self.length

    def open(self) -> IO[bytes]:
        return self.buffered(0)

    def buffered(self, size: int) -> IO[bytes]:
        return cast(IO[bytes], _RangeStream(self, size))

    def read_range(self, start: int, length: int) -> bytes:
        stop = min(start + length, self.length)
        return self.repository.patiently(lambda: self._get(start, stop), self.name) if start < stop else b""

    def _get(self, start: int, stop: int) -> bytes:
        url = hf_hub_url(self.repository.id, self.name, repo_type="dataset", revision=self.repository.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        response = get_session().get(url, headers=headers, timeout=_SILENCE_SECONDS, follow_redirects=True)
        hf_raise_for_status(response)
        content = response.content if response.status_code == 206 else response.content[start:stop]
        if len(content) != stop - start:
            raise ConnectionError(f"{len(content)} of {stop - start} bytes arrived")
        return content


@dataclass(frozen=True, slots=True)
class DownloadedFile(File):
    """A Hub file that each machine downloads to the Hub client's cache when it is first opened."""

    original: HubFile

    @property
    def size(self) -> int:
        return self.original.size

    def open(self) -> IO[bytes]:
        return _download(self.original).open("rb")


@cache
def _download(file: HubFile) -> Path:
    where: dict[str, Any] = {"repo_type": "dataset", "revision": file.repository.commit}
    if not isinstance(try_to_load_from_cache(file.repository.id, file.name, **where), str):
        Path(constants.HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(constants.HF_HUB_CACHE).free < file.size:
            raise UserError(
                f"{file.name} is an archive of a folder, so it must be downloaded, but its "
                f"{file.size / 2**30:,.1f} GiB do not fit in {constants.HF_HUB_CACHE}. Set HF_HOME to a larger disk."
            )
        log.info(f"Downloading {file.name} to {constants.HF_HUB_CACHE}, since a tar file has no index.")
    return Path(file.repository.patiently(lambda: hf_hub_download(file.repository.id, file.name, **where), file.name))


class _RangeStream(AbstractBufferedFile):
    def __init__(self, file: HubFile, read_ahead: int) -> None:
        cache = "readahead" if read_ahead else "none"
        super().__init__(None, file.name, block_size=read_ahead, cache_type=cache, size=file.size)
        self.file = file

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self.file.read_range(start, end - start)
