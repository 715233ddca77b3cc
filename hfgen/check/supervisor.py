"""Running the cases in a process of their own, which may crash or hang. This one imports no PyTorch."""

import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from hfgen.check.report import Case, Machine, Report
from hfgen.errors import first_line

GPU_SECONDS = 285
"""On a GPU, what has not finished by then is reported as not run."""
HUNG_SECONDS = {True: 150, False: 900}
"""How long one method may take without compiling: on a GPU, and on a CPU."""


class Job(NamedTuple):
    method: str
    compiles: bool

    @property
    def case(self) -> str:
        return "compile" if self.compiles else "training"


def check(methods: Sequence[str], show: Callable[[Machine | Case], None]) -> Report:
    """Compiling is slow, so it comes after everything else."""
    began, report = time.monotonic(), Report()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        worker = _Worker(Path(scratch))
        try:
            if not isinstance(machine := worker.start(), Machine):
                report.cases.append(Case("all", "start", False, note=machine))
                show(report.cases[0])
                return report
            report.machine = machine
            show(machine)
            deadline = began + GPU_SECONDS if machine.is_gpu else None
            for compiles in (False, True) if machine.compiles else (False,):
                for job in (Job(method, compiles) for method in methods):
                    for case in worker.run(job, deadline):
                        report.cases.append(case)
                        show(case)
        finally:
            worker.stop()
            report.seconds = round(time.monotonic() - began, 1)
    return report


class _Worker:
    """One process serves all jobs, since starting takes seconds. After a failure, the next job gets a new one."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.process: multiprocessing.Process | None = None

    def start(self, seconds: float = HUNG_SECONDS[False]) -> Machine | str:
        """The machine, or why it cannot be used."""
        self.pipe, other_end = multiprocessing.Pipe()
        self.process = multiprocessing.Process(target=_serve, args=(other_end, self.scratch))
        self.process.start()
        other_end.close()
        try:
            return self.pipe.recv() if self.pipe.poll(seconds) else "it did not start in time"
        except EOFError:
            return self._cause_of_death()

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None

    def run(self, job: Job, deadline: float | None) -> Iterator[Case]:
        limit = HUNG_SECONDS[deadline is not None]
        hung_at = time.monotonic() + limit
        ends_at = hung_at if deadline is None else deadline if job.compiles else min(hung_at, deadline)
        if self.process is None and time.monotonic() < ends_at:
            self.start(ends_at - time.monotonic())
        try:
            if time.monotonic() < ends_at:
                self.pipe.send(job)
            has_failed = False
            while time.monotonic() < ends_at and self.pipe.poll(ends_at - time.monotonic()):
                if (case := self.pipe.recv()) is None:
                    if has_failed:  # which may have left the GPU unusable
                        self.stop()
                    return
                has_failed = has_failed or not case.ok
                yield case
            if ends_at == hung_at:
                last = Case(job.method, job.case, False, note=f"it hung: no result in {limit} s")
            else:
                last = Case(job.method, job.case, None, note=f"out of time; try hfgen check --methods {job.method}")
        except (EOFError, ConnectionError):
            last = Case(job.method, self._blamed(job), False, note=self._cause_of_death())
        self.stop()
        yield last

    def _blamed(self, job: Job) -> str:
        """A run leaves the name of the piece that it was trying as the first line of its crash note."""
        notes = _folder(self.scratch, job).rglob(".crash-*")
        words = (note.read_text("utf-8", "replace").partition("\n")[0] for note in notes)
        return next(filter(str.isalpha, words), job.case)

    def _cause_of_death(self) -> str:
        assert self.process is not None
        self.process.join()
        status = self.process.exitcode or 0
        return f"the process crashed: {signal.Signals(-status).name if status < 0 else f'exit status {status}'}"


def _folder(scratch: Path, job: Job) -> Path:
    return scratch / f"{job.method}-{job.case}"


def _serve(pipe: Connection, scratch: Path) -> None:
    """Send the machine, and then for each job its cases and None."""
    with (scratch / "output.txt").open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        from hfgen.check import cases

        pipe.send(cases.this_machine())
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {first_line(error)}")
        return
    while True:
        job = pipe.recv()
        try:
            for case in cases.run(job.method, job.compiles, _folder(scratch, job)):
                pipe.send(case)
        except Exception as error:
            pipe.send(Case(job.method, job.case, False, note=f"{type(error).__name__}: {first_line(error)}"))
        pipe.send(None)
