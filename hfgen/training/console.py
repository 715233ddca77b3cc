"""What a run prints: lines, which also go to `log.txt`, and a progress bar where there is a terminal."""

import contextlib
import logging
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from tqdm import tqdm

from hfgen.training.schedule import Clock

log = logging.getLogger(__name__)


class Console(logging.Handler):
    """Lines are held back from the log file until the run has a folder."""

    def __init__(self) -> None:
        super().__init__()
        self.file: Path | None = None
        self._unwritten: list[str] = []
        self._bar: tqdm | None = None
        self._latest = ""

    @contextlib.contextmanager
    def attached(self, verbose: bool) -> Iterator[None]:
        root = logging.getLogger("hfgen")
        before = root.level, root.propagate
        root.setLevel(logging.INFO if verbose else logging.ERROR)
        root.propagate = False
        root.addHandler(self)
        try:
            yield
        finally:
            self.close_bar()
            root.removeHandler(self)
            root.setLevel(before[0])
            root.propagate = before[1]

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        line = ("warning: " if is_warning else "") + record.getMessage()
        stream = sys.stderr if is_warning else sys.stdout
        with contextlib.suppress(OSError, UnicodeError):  # a closed pipe must not end a run
            tqdm.write(line.encode(stream.encoding or "utf-8", "replace").decode(stream.encoding or "utf-8"), stream)
            stream.flush()
        self.record(line)

    def record(self, line: str) -> None:
        """Write to the log file only."""
        self._unwritten.append(line + "\n")
        if self.file is not None:
            with contextlib.suppress(OSError), self.file.open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(self._unwritten)
                self._unwritten.clear()

    def open_bar(self) -> None:
        # The launcher pipes standard error, so only standard output can tell a terminal. A notebook redraws lines too.
        if sys.stdout.isatty() or type(sys.stdout).__module__.startswith("ipykernel"):
            columns, rows = shutil.get_terminal_size()  # tqdm would hide the bar where a terminal reports no size
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(total=1, file=sys.stdout, bar_format=layout, ncols=columns - 1, nrows=rows, miniters=0)

    def advance(self, clock: Clock, sec_per_step: float) -> None:
        if self._bar is not None:
            self._bar.set_description_str(_pace(clock, sec_per_step) + self._latest, refresh=False)
            self._bar.update(min(1, clock.position / clock.total) - self._bar.n)

    def report(self, clock: Clock, metrics: Mapping[str, float]) -> None:
        self._latest = f"  loss {metrics.get('loss', float('nan')):.4g}  {metrics['peak_memory_gib']:.2f} GiB"
        line = f"{min(1, clock.position / clock.total):4.0%}  {_pace(clock, metrics['sec_per_step'])}{self._latest}"
        if self._bar is None:
            log.info(line)
        else:
            self.record(line)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _pace(clock: Clock, sec_per_step: float) -> str:
    rate, left = clock.batch_size / max(sec_per_step, 1e-9), tqdm.format_interval(clock.seconds_left(sec_per_step))
    return f"step {clock.step:,}  {sec_per_step:.3g} s/step  {rate:,.0f} samples/s  {left} left"
