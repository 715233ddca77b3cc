"""Decoding in worker processes. They hold no state, so their number never affects a run."""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType
from typing import Self

import numpy as np

from hfgen.data.extras import DataConditions, ExtrasDecoder, fetch_all, files_of
from hfgen.data.records import Broken, Decodes, Extras, Record, fetch
from hfgen.data.storage.files import File, LocalFile
from hfgen.errors import HfgenError
from hfgen.runtime.threads import thread_map

Decoded = list[np.ndarray | tuple[np.ndarray, Extras] | Broken]


class _SpawnedWorker(SpawnProcess):
    def start(self) -> None:
        """With the program's script out of sight. A worker needs nothing from it, and would run it again."""
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = script


class _Spawning(SpawnContext):
    Process = _SpawnedWorker


class Workers:
    """With a count of 0, records are decoded by the thread that submits them."""

    def __init__(self, decoder: Decodes, count: int, conditions: DataConditions | None = None) -> None:
        self.decoder: Decodes | ExtrasDecoder = conditions.decoder if conditions else decoder
        self.count, self.conditions = count, conditions
        self._pool = None
        if count:
            context = multiprocessing.get_context("fork") if sys.platform == "linux" else _Spawning()
            self._pool = ProcessPoolExecutor(count, context, _serve)
            self._pool.submit(int).result()  # fork now, before the caller starts its threads

    def submit(self, records: list[Record]) -> Future[Decoded]:
        if self.conditions:
            records = self._with_conditions(self.conditions, records)
        if any(isinstance(record.content, File) and record.content.remote for record in records):
            records = thread_map(fetch, records)
        if self._pool and records:
            # A worker opens local files itself, but must not share an open archive with this process.
            records = [record if isinstance(record.content, LocalFile) else fetch(record) for record in records]
            return self._pool.submit(_decode, self.decoder, records)
        done: Future[Decoded] = Future()
        done.set_result(_decode(self.decoder, records))
        return done

    def _with_conditions(self, conditions: DataConditions, records: list[Record]) -> list[Record]:
        """Their other files are fetched here too, unless all are local."""
        records = list(map(conditions.select, records))
        files = [file for record in records for file in files_of(record)]
        if any(file.remote for file in files):
            return thread_map(fetch_all, records)
        is_local = all(isinstance(file, LocalFile) for file in files)
        return list(map(fetch_all, records)) if self._pool and not is_local else records

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if isinstance(error, BrokenProcessPool):
            raise HfgenError("A decoding process died, most likely for lack of memory. Lower data.workers.") from None


def _decode(decoder: Decodes | ExtrasDecoder, records: list[Record]) -> Decoded:
    return [decoder(fetch(record)) for record in records]


def _serve() -> None:
    """Ignore the signals that make the run save and stop, and exit when the main process is gone."""
    for name in ("SIGINT", "SIGUSR1", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: threading.Timer(10, os._exit, (0,)).start())

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
