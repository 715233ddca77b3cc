import shutil
from pathlib import Path

import pytest
import torch

import hfgen
from hfgen.config.schema import dump
from hfgen.diffusion.edm import EDM
from support.runs import assert_identical, checkpoint_steps, state, train


class Staged(EDM):
    @classmethod
    def stages(cls, settings):
        same = {
            key: value for key, value in dump(settings).items() if key.startswith(("model.", "method.", "sampler."))
        }
        rate = {"optim.lr": 0.01, "optim.warmup": 0}
        return [
            hfgen.Stage("first", EDM, same | rate | {"train.steps": 3}),
            hfgen.Stage("second", EDM, same | rate, needs=("first",)),
        ]


def test_each_stage_starts_from_the_average_of_the_one_before():
    train(Staged, optim__lr=1e-12)
    assert [checkpoint_steps(f"run/{name}") for name in ("stages/first", "stages/second", "")] == [[3], [4], [4]]
    key = "unet.stem.weight"
    first, second, last = state("run/stages/first"), state("run/stages/second"), state("run")
    torch.testing.assert_close(last[f"model/{key}"], second[f"average/{key}"])
    assert not torch.allclose(first[f"average/{key}"], second[f"average/{key}"])


def test_a_run_resumes_inside_a_stage_and_stages_run_alone():
    train(Staged, run__dir="whole")
    with pytest.raises(hfgen.HfgenError, match="first has to be trained first"):
        train(Staged, run__stage="second")
    train(Staged, run__stage="first")
    assert not Path("run/stages/second").exists()
    train(Staged, run__stage="second", checkpoint__every=2)
    shutil.rmtree("run/stages/second/checkpoints/step-00000004")
    with pytest.raises(hfgen.HfgenError, match="later stage has started"):
        train(Staged, run__stage="first")
    with pytest.raises(hfgen.HfgenError, match=r"optim\.lr is 0\.5"):
        train(Staged, optim__lr=0.5)
    train(Staged)
    assert_identical("whole", "run")


def test_an_unknown_stage_is_refused():
    with pytest.raises(hfgen.HfgenError, match="Did you mean second"):
        train(Staged, run__stage="secnod")
    assert not Path("run").exists()
