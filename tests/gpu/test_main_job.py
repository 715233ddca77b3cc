"""`train_edm.py data.source=PHOTOGRAPHS`, sized by hfgen but for a narrower network and a smaller batch."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hfgen.cli import main
from hfgen.runtime import kernels
from support import gpu_runs, runs
from support.data import shared_data

SMALL = {"run.dir": "run", "model.channels": 8, "train.batch_size": 2, "sampler.steps": 2, "log.every": 1}


@pytest.fixture
def photographs():
    return shared_data("cifar10/cifar10_sample.zip")


def assert_samples():
    main(["sample", "run", "--out", "samples.npz", "--num", "2", "--batch-size", "2", "--steps", "5"])
    images = np.load("samples.npz")["images"]
    assert images.shape == (2, 32, 32, 3) and images.std() > 1


def test_it_trains_previews_resumes_and_samples_on_the_cpu(photographs):
    command = [*runs.launcher(), runs.SCRIPT, f"data.source={photographs}", *runs.typed(SMALL)]
    runs.run([*command, "train.steps=2"])
    assert "Resuming at step 2" in runs.run([*command, "train.steps=3"]).stdout
    previews = sorted(Path("run/previews").glob("step-*"))
    assert [int(path.stem[5:]) for path in previews] == [0, 2, 3] and Image.open(previews[-1]).mode == "RGB"
    assert_samples()


@pytest.mark.devices("h100", "real")
def test_it_runs_on_a_gpu_with_the_kernel_and_graphs(device, photographs):
    brief = {"model.num_blocks": 0, "model.channel_mult": [1], "train.batch_size": 1, "log.preview_every": 0}
    with gpu_runs.watching_steps() as steps:
        for duration in (2, 3):
            settings = SMALL | (brief if device.is_simulated else {}) | {"train.steps": duration}
            sys.argv = [str(runs.SCRIPT), f"data.source={photographs}", *runs.typed(settings)]
            runpy.run_path(sys.argv[0], run_name="__main__")
    assert "Resuming at step 2" in gpu_runs.log() and not gpu_runs.fallbacks()
    assert len(steps) == 3 and not any(seen.waits for seen in steps)
    if device.is_simulated:
        assert all({"group_norm", "group_norm_backward"} <= gpu_runs.names(seen.replayed) for seen in steps)
    with kernels.allowed(not device.is_simulated):
        assert_samples()
