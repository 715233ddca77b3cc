"""Run every GPU benchmark, and print a table of the results: python benchmarks/gpu_table.py [--minutes M] [--out FILE]

The last line that a command prints is its result. Results are saved as they arrive, so a second run goes on where the
first stopped, and tries again what failed. The targets are for one H100.
"""

import argparse
import json
import math
import shlex
import subprocess
import sys
import time
from pathlib import Path

import torch

from hfgen.files import write_text

ROOT, FAILED = Path(__file__).resolve().parents[1], "Failed"
TARGETS = {
    "-m hfgen check": "All pass in 5 minutes",
    "benchmarks/speed.py cifar10 train.compile=true --against": "Trains 3,000 images/s, samples 270",
    "benchmarks/speed.py cifar10 train.compile=true --batch 64 --against": "Trains 2,400 images/s",
    "benchmarks/gans.py stylegan2-32 train.compile=true": "0.9 s per kimg",
    "benchmarks/gans.py stylegan2-256 train.compile=true": "3.5 s per kimg",
    "benchmarks/speed.py cifar10 train.precision=fp16 --against": "",
    "benchmarks/speed.py cifar10": "",
    "benchmarks/speed.py cifar10 train.compile=true --warm --against": "",
    "benchmarks/speed.py adm64 --against eager": "",
    "benchmarks/speed.py unet256 --against eager": "",
    "benchmarks/gans.py stylenerf-256": "",
    "benchmarks/gans.py frames": "",
    "benchmarks/one_step.py flow": "",
    "benchmarks/one_step.py tbsm": "",
    "benchmarks/motion.py step": "",
    "benchmarks/one_step.py convert": "",
    "benchmarks/compare.py --minutes 2 --out runs/compare-gpu": "",
    "benchmarks/posterior.py compare": "",
}
"""By Python's arguments, in the order in which they run."""


def measure(arguments: str, seconds: float) -> str:
    command = [sys.executable, *shlex.split(arguments)]
    timeout = seconds if math.isfinite(seconds) else None
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", errors="replace", timeout=timeout)
    print(done.stdout, done.stderr[-2000:] if done.returncode else "", flush=True)
    last = ((done.returncode and done.stderr.strip()) or done.stdout.strip()).rpartition("\n")[2]
    return f"{FAILED}: {last or done.returncode}" if done.returncode else last


def fill(commands: list[str], path: Path, minutes: float = math.inf) -> dict[str, str]:
    results = json.loads(path.read_text("utf-8")) if path.exists() else {}
    deadline = time.monotonic() + 60 * minutes
    for arguments in commands:
        if results.get(arguments, FAILED).startswith(FAILED):
            print(f"python {arguments}", flush=True)
            try:
                results[arguments] = measure(arguments, deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                print("Out of time. The same command goes on from here.")
                break
            write_text(path, json.dumps(results, indent=1))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after so many (default: no limit)")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-table.json"), help="where the results are kept")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this machine has no CUDA GPU")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    results = fill(list(TARGETS), options.out, options.minutes)
    print(f"\n| Command | Target | {torch.cuda.get_device_name()}, torch {torch.__version__} |\n|---|---|---|")
    for arguments, result in results.items():
        print(f"| `python {arguments}` | {TARGETS.get(arguments, '')} | {result.replace('|', '/')} |")


if __name__ == "__main__":
    main()
