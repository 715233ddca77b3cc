import time

import pytest
import torch

import hfgen
from hfgen.runtime import cores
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


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"train__steps": None, "train__minutes": 1}, [4, 3, 1, 4]),
        ({"train__steps": None, "train__minutes": 1, "train__threads": 4}, [4, 4, 4, 4]),
        ({}, [4, 4, 4, 4]),
    ],
)
def test_only_a_run_by_the_clock_leaves_cores_to_other_programs(changes, expected, monkeypatch):
    others, used, clocks = [1, 9, 0, 0], [], [0, 0, 0]

    def read_clocks(sharing):
        """A second has passed on four cores, which all busy threads have shared evenly."""
        sharing.cores, ours, theirs = range(4), torch.get_num_threads(), others[len(used) - 1]
        busy = min(4, ours + theirs)
        clocks[:] = clocks[0] + 1, clocks[1] + busy * ours / (ours + theirs), clocks[2] + busy
        return tuple(clocks)

    def before_step(method, progress):
        used.append(torch.get_num_threads())
        if len(used) == 4:
            raise StopAsyncIteration

    monkeypatch.setattr(setup.hardware, "choose_threads", lambda *_: 4)
    monkeypatch.setattr(cores, "_INTERVAL_SECONDS", -1e9)
    monkeypatch.setattr(cores.CoreSharing, "_clocks", read_clocks)
    monkeypatch.setattr(hfgen.EDM, "before_step", before_step)
    with pytest.raises(StopAsyncIteration):
        runs.train(**{"train__threads": None} | changes)
    assert used == expected
