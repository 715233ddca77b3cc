"""What a check has found, as JSON and as a table to paste into a bug report."""

from dataclasses import asdict, dataclass, field
from typing import Any

_ROW = "{:<24}{:<11}{:<9}{:>11}{:>10}{:>10}{:>10}  {}"
HEADER = _ROW.format("method", "case", "result", "difference", "plain ms", "fast ms", "peak GiB", "").rstrip()


@dataclass
class Case:
    method: str
    case: str
    """A piece of the fast path; or `training` or `sampling`, with all of them."""
    ok: bool | None
    """None if there was no time to try it."""
    difference: float | None = None
    """Relative to the result of the plain path."""
    plain_ms: float | None = None
    fast_ms: float | None = None
    peak_memory_gib: float | None = None
    note: str = ""

    def row(self) -> str:
        figures = (
            (self.difference, ".1e"),
            (self.plain_ms, ",.1f"),
            (self.fast_ms, ",.1f"),
            (self.peak_memory_gib, ".2f"),
        )
        cells = ["" if value is None else format(value, form) for value, form in figures]
        result = {True: "ok", False: "FAILED", None: "not run"}[self.ok]
        return _ROW.format(self.method, self.case, result, *cells, self.note).rstrip()


@dataclass
class Machine:
    device: str = "unknown"
    precision: str = "unknown"
    software: dict[str, str] = field(default_factory=dict)
    is_gpu: bool = False
    compiles: bool = False

    def lines(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.software.items())
        return f"{self.device}, {self.precision}\n{versions}\n"


@dataclass
class Report:
    machine: Machine = field(default_factory=Machine)
    cases: list[Case] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return all(case.ok is not False for case in self.cases)

    def as_json(self) -> dict[str, Any]:
        machine = {
            "device": self.machine.device,
            "precision": self.machine.precision,
            "software": self.machine.software,
        }
        return machine | {"ok": self.ok, "seconds": self.seconds, "cases": [asdict(case) for case in self.cases]}

    def verdict(self) -> str:
        results = [case.ok for case in self.cases]
        counts = {"passed": results.count(True), "failed": results.count(False), "not run": results.count(None)}
        return f"{', '.join(f'{count} {word}' for word, count in counts.items() if count)}, in {self.seconds:.0f} s."
