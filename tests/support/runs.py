"""Tiny runs, in this process and through the real launcher."""

import inspect
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import hfgen
from hfgen.config.schema import show

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "train_scripts" / "train_edm.py"

TINY = {
    "run.dir": "run",
    "data.resolution": 8,
    "model.arch": "ddpmpp",
    "model.channels": 8,
    "model.embed_mult": 4,
    "model.channel_mult": [1, 2],
    "model.num_blocks": 1,
    "model.norm_groups": None,
    "method.precond": "edm",
    "method.sigma_data": 0.5,
    "sampler.solver": "heun",
    "optim.name": "adam",
    "sampler.steps": 2,
    "optim.warmup": 0,
    "optim.lr": 1e-3,
    "optim.schedule": "constant",
    "train.batch_size": 8,
    "train.steps": 4,
    "train.threads": 1,
    "log.every": 1,
    "log.preview_every": 0,
    "log.trackers": [],
}
OF_EDM = ("model.arch", "model.norm_groups", "method.precond")


def tiny(**changes):
    """TINY with changes, whose keys are written with `__` for the dot."""
    return TINY | {key.replace("__", "."): value for key, value in changes.items()}


def train(method="edm", **changes):
    return hfgen.train(
        method, "quickstart" if method == "edm" else ROOT / "configs/edm/quickstart.yaml", tiny(**changes)
    )


def train_edm2(**changes):
    return hfgen.train("edm2", "quickstart", {k: v for k, v in tiny(**changes).items() if k not in OF_EDM})


def arguments(**changes):
    return ["--config", "quickstart", *typed(tiny(**changes))]


def launcher(processes=1, *options):
    config = ["--config_file", str(ROOT / "accelerate_config.yaml"), "--num_processes", str(processes)]
    options = options or ("--main_process_port", "0")
    return [sys.executable, "-m", "accelerate.commands.launch", *config, *options]


def run(command, check=True, **environment):
    command = [str(part) for part in command]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | environment)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def launch(processes=1, check=True, **changes):
    return run([*launcher(processes), SCRIPT, *arguments(**changes)], check)


def start(command, folder="."):
    command = [str(part) for part in command]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for_step(process, folder, step):
    deadline = time.monotonic() + 300
    while not any(row["step"] >= step for row in metrics(folder)):
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def metrics(folder="run"):
    path = Path(folder, "metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def checkpoint_steps(folder="run"):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step-*"))


def state(folder="run", step=None):
    """Every tensor of a checkpoint, by default the newest."""
    path = Path(folder, "checkpoints", f"step-{step or checkpoint_steps(folder)[-1]:08d}")
    return {
        f"{file.stem}/{key}": value for file in path.glob("*.safetensors") for key, value in load_file(file).items()
    }


def assert_identical(first, second):
    torch.testing.assert_close(state(first), state(second), rtol=0, atol=0)


def assert_same_up_to_rounding(first, second):
    """Adam turns a gradient that is zero but for rounding into a full step, so these runs need a large `optim.eps`."""
    ours, theirs = ({k: v for k, v in state(run).items() if not k.startswith("optimizer")} for run in (first, second))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)


def tiny_config(method):
    """It trains in a moment at a batch of 8, has no dropout, and has a large `optim.eps`."""
    path = ROOT / "tests/support/tiny" / f"{method}.yaml"
    return path if path.exists() else "quickstart"


def script(method):
    return SCRIPT.with_name(f"train_{method}.py")


def typed(settings):
    return [f"{key}={show(value)}" for key, value in settings.items()]


def draw(pipe, seed=0):
    """One call of any pipeline, as a tensor."""
    parameters, options = inspect.signature(pipe.__call__).parameters, {}
    if "observed" in parameters:
        shape = pipe.format.observed_frames, pipe.format.joints, 3
        options = {"observed": torch.linspace(-0.5, 0.5, math.prod(shape)).reshape(shape), "num_futures": 2}
    elif "output_type" in parameters:
        options = {"batch_size": 2, "output_type": "raw"}
    if getattr(pipe, "conditions", None):
        options |= {"prompt": "a red box", "image": torch.eye(8), "numbers": [3]}
    pipe.set_progress_bar_config(disable=True)
    return torch.as_tensor(pipe(generator=torch.Generator().manual_seed(seed), **options)[0])
