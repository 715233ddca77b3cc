import sys
import time

import pytest
import torch

import hfgen
from hfgen.training import setup
from hfgen.training.fast.trial import Trial
from support import runs


@pytest.mark.parametrize(("seconds", "is_used"), [(0.5, True), (0.95, False)])
def test_native_bf16_is_used_only_if_it_is_clearly_faster(seconds, is_used, monkeypatch):
    runs.train(run__dir="stated", train__precision="bf16" if is_used else "fp32")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(setup, "_LEAST_FOR_BF16", 1000)
    monkeypatch.setattr(Trial, "seconds", lambda self, pieces, dropout: seconds if pieces else 1.0)
    runs.train(train__steps=2)
    monkeypatch.setattr(Trial, "seconds", lambda self, pieces, dropout: 1 / seconds if pieces else 1.0)
    runs.train()  # the first launch has decided
    runs.assert_identical("run", "stated")


def test_previews_do_not_count_as_training(monkeypatch):
    skipped, clock = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(skipped))
    monkeypatch.setattr(hfgen.EDM, "preview", lambda *_: skipped.append(10_000))
    runs.train(log__preview_every=1)
    assert len(skipped) == 5 and runs.metrics()[-1]["seconds"] < 10_000


@pytest.mark.skipif(sys.platform != "linux", reason="GNU's OpenMP prints its settings")
def test_idle_threads_soon_stop_spinning(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    shown = runs.run([sys.executable, "-c", "import hfgen, torch"], OMP_DISPLAY_ENV="verbose").stderr
    assert "GOMP_SPINCOUNT = '3000'" in shown
