"""Files of a Hub dataset, read by byte range at a pinned commit, with retries at the same position."""

import logging
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from fsspec.spec import AbstractBufferedFile
from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from hfgen import hub
from hfgen.config.section import Auto
from hfgen.data.storage.cache import DiskCache
from hfgen.data.storage.files import File, is_litter
from hfgen.data.storage.scratch import Scratch
from hfgen.errors import HfgenError, UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

_SILENCE_SECONDS = 30


@dataclass(frozen=True)
class Repository:
    id: str
    commit: str
    retry_minutes: float
    download: Auto

    @classmethod
    def pin(cls, repo_id: str, revision: str | None, retry_minutes: float, download: Auto) -> "Repository":
        """If the Hub is out of reach, a branch stands for the commit that it had when it was last read."""

        def ask() -> list[Any]:
            info = HfApi().dataset_info(repo_id, revision=revision, timeout=hub.ANSWER_SECONDS)
            return [info.id, info.sha]

        if revision and re.fullmatch("[0-9a-f]{40}", revision):  # a run that resumes can wait as a running one does
            full_id, _ = cls(repo_id, revision, retry_minutes, download).remembered(ask, "the commit")
            return cls(full_id, revision, retry_minutes, download)
        disk, subject = DiskCache.of(repo_id, download), f"the dataset {repo_id}"
        found = disk.recall(revision or "main")
        with hub.explained(subject):
            try:
                found = hub.persist(ask, subject, hub.BRIEF_SECONDS if found else 60 * retry_minutes, is_first=True)
            except Exception as error:
                if not (found and hub.is_out_of_reach(error)):
                    raise
                log.warning(f"The Hub is out of reach, so {subject} is read from disk, at commit {found[1][:8]}.")
        for key in (revision or "main", (found[1], "the commit")):
            disk.note(key, found)
        return cls(found[0], found[1], retry_minutes, download)

    @property
    def disk(self) -> DiskCache:
        return DiskCache.of(self.id, self.download)

    def patiently(self, request: Callable[[], T], what: str) -> T:
        with hub.explained(f"{what} of the dataset {self.id}"):
            try:
                return hub.persist(request, what, 60 * self.retry_minutes)
            except Exception as error:
                if not hub.is_transient(error):
                    raise
                raise HfgenError(
                    f"The Hub kept failing on {what} of {self.id} for data.retry_minutes={self.retry_minutes:g}: "
                    f"{hub.reason(error)}. Run the same command again when it is back."
                ) from None

    def remembered(self, request: Callable[[], Any], what: str, *choices: str | None) -> Any:
        """An answer about this commit, in JSON's types. It cannot change, so it is asked for once."""
        key = (self.commit, what, *choices)
        if (answer := self.disk.recall(key)) is None:
            self.disk.note(key, answer := self.patiently(request, what))
        return answer

    def files(self) -> list[File]:
        def ask() -> list[Any]:
            tree = HfApi().list_repo_tree(self.id, recursive=True, revision=self.commit, repo_type="dataset")
            return sorted((entry.path, entry.size, entry.blob_id) for entry in tree if isinstance(entry, RepoFile))

        entries = self.remembered(ask, "the files")
        return [HubFile(name, self, size, blob) for name, size, blob in entries if not is_litter(name)]


@dataclass
class _Link:
    """Where a file's bytes are served. Asking the Hub for that counts towards its rate limit, and using it does not."""

    url: str | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


_LINKS: dict[str, _Link] = {}


@dataclass(frozen=True, slots=True)
class HubFile(File):
    repository: Repository
    length: int
    blob: str
    """Git's hash of its content, which outlasts commits to other files."""

    @property
    def remote(self) -> bool:
        return True

    @property
    def size(self) -> int:
        return self.length

    def open(self) -> IO[bytes]:
        return self.buffered(0)

    def buffered(self, size: int) -> IO[bytes]:
        return cast(IO[bytes], _RangeStream(self, size, self._read))

    def prefetched(self, start: int, stop: int) -> IO[bytes]:
        scratch = Scratch(stop - start)
        for chunk in self._chunks(start, stop):
            scratch.append(chunk)

        def read(first: int, end: int) -> bytes:
            return scratch.read(first - start, end - start) if start <= first <= end <= stop else self._read(first, end)

        return cast(IO[bytes], _RangeStream(self, 0, read))

    def read_range(self, start: int, length: int) -> bytes:
        return self._read(start, start + length)

    def _read(self, start: int, stop: int) -> bytes:
        return b"".join(self._chunks(start, stop))

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        if start < 0:
            raise ValueError("it points to a place before its own start")
        key, stop = (self.name, self.blob, self.length), min(stop, self.length)
        return self.repository.disk.read(key, self.length, start, stop, self._download) if start < stop else iter(())

    def _download(self, start: int, stop: int) -> Iterator[bytes]:
        """One request. If it is cut, another goes on from there."""

        def begin() -> tuple[bytes, Iterator[bytes]]:
            chunks = self._request(start, stop)
            if not (first := next(chunks, b"")):
                raise ConnectionError(f"its last {stop - start:,} bytes did not arrive")
            return first, chunks

        while start < stop:
            chunk, chunks = self.repository.patiently(begin, self.name)
            while chunk:
                yield chunk
                start, chunk = start + len(chunk), b""
                with suppress(Exception):  # if the failure lasts, the next request reports it
                    chunk = next(chunks, b"")

    def _request(self, start: int, stop: int) -> Iterator[bytes]:
        address = hf_hub_url(self.repository.id, self.name, repo_type="dataset", revision=self.repository.commit)
        if stop - start == self.length:  # there will be no second request to keep a link for
            yield from self._get(address, start, stop)
            return
        link = _LINKS.setdefault(address, _Link())
        while True:
            with link.lock:
                is_fresh = link.url is None
                url = link.url = link.url or get_hf_file_metadata(address, timeout=_SILENCE_SECONDS).location
            try:
                yield from self._get(url, start, stop)
                return
            except HfHubHTTPError as error:
                if error.response.status_code not in (400, 401, 403, 404, 410):
                    raise
                with link.lock:  # it has expired, or the storage refuses it in passing
                    link.url = None if link.url == url else link.url
                if is_fresh:
                    raise

    def _get(self, url: str, start: int, stop: int) -> Iterator[bytes]:
        headers = {"Accept-Encoding": "identity"} | (build_hf_headers() if hub.is_own_address(url) else {})
        if stop - start < self.length:
            headers["Range"] = f"bytes={start}-{stop - 1}"
        session = get_session()
        with session.stream("GET", url, headers=headers, timeout=_SILENCE_SECONDS, follow_redirects=True) as response:
            hf_raise_for_status(response)
            position, end = (start, stop) if response.status_code == 206 else (0, self.length)  # a mirror may send all
            stated = None if "Content-Encoding" in response.headers else response.headers.get("Content-Length")
            if stated not in (None, str(end - position)):  # such as a proxy's page, which must not be kept
                raise ConnectionError(f"the answer has {stated} bytes, and not {end - position}")
            for chunk in response.iter_bytes():
                if wanted := chunk[max(0, start - position) : max(0, stop - position)]:
                    yield wanted
                position += len(chunk)
                if position > stop:
                    return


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
    def __init__(self, file: HubFile, read_ahead: int, read: Callable[[int, int], bytes]) -> None:
        cache = "readahead" if read_ahead else "none"
        self._read_between = read
        super().__init__(None, file.name, block_size=read_ahead, cache_type=cache, size=file.size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._read_between(start, end)

    def close(self) -> None:
        super().close()
        self.__dict__.pop("_read_between", None)  # and with it, whatever was prefetched
