"""Handing each step its data, once all processes have theirs and none has a reason to stop."""

import logging
import signal
from collections.abc import Iterable

from hfgen.data.loader import Loader, LocalBatch
from hfgen.data.records import Broken
from hfgen.errors import Interrupted
from hfgen.runtime.world import World
from hfgen.training.signals import StopSignals

log = logging.getLogger(__name__)

_PRINTED_NAMES = 100


class Feed:
    def __init__(self, loader: Loader, signals: StopSignals, world: World) -> None:
        self.loader, self.signals, self.world = loader, signals, world
        self.broken: dict[str, Broken] = {}
        """What any process has skipped."""
        self._count(loader.dataset.source.broken)

    def next(self) -> LocalBatch:
        """The next share. An error is raised on all processes alike."""
        share, failure = None, None
        while True:
            try:
                share = share or self.loader.poll(0.2)
            except Exception as error:
                failure = error
            has_news = failure is not None or not self.loader.broken.empty()
            number, news, waiting = self.world.maxima(self.signals.received, has_news, share is None)
            if number:
                raise Interrupted(f"Stopped by {signal.Signals(int(number)).name}.", int(number))
            if news:
                found = [self.loader.broken.get() for _ in range(self.loader.broken.qsize())]
                reports = self.world.gather((failure, found))
                self._count(entry for _, entries in reports for entry in entries)
                for reported, _ in reports:
                    if reported is not None:
                        raise reported
            if share is not None and not waiting:
                return share

    def _count(self, entries: Iterable[Broken]) -> None:
        for entry in entries:
            if entry.name not in self.broken:
                self.broken[entry.name] = entry
                if len(self.broken) <= _PRINTED_NAMES:
                    log.warning(f"Skipping {entry.name}: {entry.reason}.")
                if len(self.broken) == _PRINTED_NAMES:
                    log.warning("Further broken files are only counted. `hfgen data inspect` names them all.")
        self.loader.dataset.check_broken(self.broken.values())
