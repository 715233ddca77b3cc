"""Every test, and every process that a test starts, sees a Hub on the loopback interface and an empty cache."""

import atexit
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from support.hub_server import WRITE_TOKEN, Hub

HUB = Hub()
HOME = tempfile.mkdtemp(prefix="hfgen-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
OUTER_HUB_SETTINGS = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "HUGGING"))}
os.environ.setdefault("HFGEN_TESTS_OUTER_HUB", json.dumps(OUTER_HUB_SETTINGS))  # for the tests that download
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "ACCELERATE_"))]:
    del os.environ[name]
OUTER_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
os.environ.setdefault("HFGEN_TESTS_OUTER_GPUS", OUTER_GPUS)  # for the tests that use a real one
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=HOME,
    HF_TOKEN=WRITE_TOKEN,
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
    TRITON_INTERPRET="1",
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SLOW = ("gpu", "export", "demo/test_browser.py", "diffusion/test_kernels.py", "training/test_launcher.py")
SLOW += ("training/test_sharding.py", "test_install.py", "test_manual.py", "test_platforms.py")
SLOW += ("test_conformance.py", "diffusionpde/test_posterior.py", "training/test_trackers.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = [Path(__file__).parent / name for name in SLOW]
    for item in items:
        if item.get_closest_marker("downloads") or any(map(item.path.is_relative_to, slow)):
            item.add_marker("slow")


@pytest.fixture
def hub():
    HUB.reset()
    shutil.rmtree(Path(HOME, "assets/hfgen/downloads"), ignore_errors=True)
    yield HUB
    HUB.reset()


@pytest.fixture
def waits(hub, monkeypatch):
    """The waits between retries. They take no time, but move the clocks of the Hub and of this process's retries."""
    waits = []
    clock = SimpleNamespace(sleep=waits.append, monotonic=lambda: 1 + sum(waits))
    for module in ("tenacity.nap", "hfgen.hub", "huggingface_hub.utils._http"):
        monkeypatch.setattr(f"{module}.time", clock)
    monkeypatch.setattr("hfgen.hub._warned_at", -1e9)
    hub.clock = clock.monotonic
    return waits


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def leaving_no_process():
    yield
    if forks := sys.modules.get("support.forks"):
        forks.end_all()
