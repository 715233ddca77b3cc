"""Turning the signals that ask a run to stop into a flag that the loop reads between steps."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
_ECHO_SECONDS = 3


class _Abandoned(BaseException):
    pass


class StopSignals:
    def __init__(self) -> None:
        self.received = 0
        self._first_at, self._abandons = 0.0, False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # Under `nohup`, a closed terminal is meant to change nothing.
            wanted = [n for n in _SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
            self._previous = {number: signal.signal(number, self._handle) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For slow work that nothing depends on: a signal ends it at once."""
        self._abandons = True
        try:
            yield
        except _Abandoned:
            pass
        finally:
            self._abandons = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """One Ctrl-C can arrive twice, from the terminal and from the launcher. A later one means "now"."""
        if not self.received:
            self.received, self._first_at = number, time.monotonic()
            if self._abandons:
                raise _Abandoned
        elif number == signal.SIGINT and time.monotonic() - self._first_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
