from pathlib import Path

import pytest
import torch
from torch import nn

from hfgen.runtime import compilation
from hfgen.runtime.compilation import Compiler, auto_budget
from hfgen.training.setup import Choices
from support import runs


@pytest.fixture
def compiled(monkeypatch):
    """The modules that have run compiled. Each first call takes ten seconds of an imaginary clock."""
    seen = []

    def compile(function, dynamic):
        def run(*args):
            if function.__self__ not in seen:
                seen.append(function.__self__)
            return function(*args)

        return run

    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(compilation, "time", type("Clock", (), {"monotonic": lambda: 10 * len(seen)}))
    return seen


def test_compiling_stops_when_its_budget_is_spent(compiled):
    network = nn.Sequential(*(nn.Linear(2, 2) for _ in range(5)), nn.ReLU())
    network._repeated_blocks = ["Linear"]
    compiler = Compiler([network], budget=25)
    network(torch.zeros(2))
    assert not compiled
    for _ in range(2):
        with compiler.in_use():
            network(torch.zeros(2))
    assert compiled == list(network[:3])


def test_a_short_run_has_no_budget():
    assert (auto_budget(600), auto_budget(3600)) == (0, 180)


@pytest.mark.parametrize("long_enough", [False, True])
def test_auto_decides_from_the_first_steps(compiled, monkeypatch, long_enough):
    make = Choices.make
    monkeypatch.setattr(Choices, "make", lambda *arguments: make(*arguments)._replace(pieces={"compile": "auto"}))
    if long_enough:
        monkeypatch.setattr(compilation, "BUDGET_SHARE", 1e9)
    runs.train(train__steps=22, model__channel_mult=[1], model__num_blocks=0)
    assert len(compiled) == 3 * long_enough
    assert ("Compiling" in Path("run/log.txt").read_text()) == long_enough
