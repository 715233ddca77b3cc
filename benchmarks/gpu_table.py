"""Fill the GPU table of docs/performance.md: python benchmarks/gpu_table.py [--minutes M] [--again] [--page FILE]

Each row's command runs from the repository's root, from the top row down, and the last line that it prints becomes the
row's result. The page is written after every row. Rows that have a result are left alone, so a second run goes on
where the first stopped.
"""

import argparse
import math
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import torch

from hfgen.files import write_text

ROOT = Path(__file__).resolve().parents[1]
HEADING, OPEN = "## On a GPU", ("Not measured", "Failed")
ROW = re.compile(r"\|[^|]*\| `python (?P<arguments>[^`]+)` \|[^|]*\| (?P<result>[^|]*) \|")


def measure(arguments: str, seconds: float) -> str:
    command = [sys.executable, *shlex.split(arguments)]
    timeout = seconds if math.isfinite(seconds) else None
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", errors="replace", timeout=timeout)
    print(done.stdout, done.stderr[-2000:] if done.returncode else "", flush=True)
    last = ((done.returncode and done.stderr.strip()) or done.stdout.strip()).rpartition("\n")[2]
    return f"Failed: {last or done.returncode}" if done.returncode else last


def fill(page: Path, machine: str, minutes: float = math.inf, again: bool = False) -> None:
    lines, deadline = page.read_text("utf-8").split("\n"), time.monotonic() + 60 * minutes
    for number in range(lines.index(HEADING) + 1, len(lines)):
        if lines[number].startswith("## "):
            return
        row = ROW.fullmatch(lines[number])
        if row and (again or row["result"].startswith(OPEN)):
            print(f"python {row['arguments']}", flush=True)
            try:
                result = measure(row["arguments"], deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                print("Out of time. The same command goes on from this row.")
                return
            lines[number] = f"{lines[number][: row.start('result')]}{result.replace('|', '/')} ({machine}) |"
            write_text(page, "\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after so many (default: no limit)")
    parser.add_argument("--again", action="store_true", help="also measure the rows that have a result")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this machine has no CUDA GPU")
    fill(options.page, f"{torch.cuda.get_device_name()}, torch {torch.__version__}", options.minutes, options.again)


if __name__ == "__main__":
    main()
