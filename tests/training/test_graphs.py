import shutil
from pathlib import Path

import pytest
import torch

from hfgen.graphs import Replayed
from hfgen.methods.edm import EDM
from support import forks, reference, runs, tape
from support.tape import TapeRecorder

BUSY = {"train__micro_batch": 4, "train__steps": 6, "method__augment": 0.5, "optim__schedule": "cosine"}
BUSY |= {"log__preview_every": 4, "optim__eps": 1e-2, "checkpoint__every": 4, "optim__clip_norm": 1}


def test_a_replayed_run_equals_a_plain_one_through_accumulation_previews_and_a_resume(monkeypatch):
    runs.train(run__dir="plain", **BUSY)
    tape.install(monkeypatch.setattr)
    runs.train(**BUSY)
    assert TapeRecorder.replays == 10
    runs.assert_same_up_to_rounding("run", "plain")
    assert [row["loss"] for row in runs.metrics()] == pytest.approx([row["loss"] for row in runs.metrics("plain")])
    shutil.rmtree("run/checkpoints/step-00000006")
    runs.train(**BUSY)
    runs.assert_same_up_to_rounding("run", "plain")


def test_two_processes_replay_and_then_exchange_gradients():
    runs.train(run__dir="plain", **BUSY)
    forks.run(2, tape.__file__, "train", "edm", *runs.arguments(**BUSY))
    runs.assert_same_up_to_rounding("run", "plain")


def test_skipped_updates_and_the_loss_scale_reach_the_graph(monkeypatch):
    class Spiky(EDM):
        def __init__(self, settings, data):
            super().__init__(settings, data)
            self.register_buffer("factor", torch.tensor(1.0), persistent=False)

        def before_step(self, progress):
            self.factor.fill_(torch.inf if progress.step == 3 else 1)

        def loss(self, batch):
            return super().loss(batch)[0] * self.factor

    settings = {"train__precision": "fp16", "train__steps": 6, "data__resolution": 4, "model__num_blocks": 0}
    runs.train(Spiky, run__dir="plain", **settings)
    tape.install(monkeypatch.setattr)
    runs.train(Spiky, **settings)
    assert runs.metrics()[-1]["skipped_updates"] >= 1
    runs.assert_same_up_to_rounding("run", "plain")


def test_a_loss_that_waits_for_the_device_is_not_recorded(monkeypatch):
    class Curious(EDM):
        def loss(self, batch):
            return super().loss(batch)[0] * batch.samples.std().item()

    runs.train(Curious, run__dir="plain")
    tape.install(monkeypatch.setattr)
    runs.train(Curious)
    assert Path("run/log.txt").read_text().count("No CUDA graph for the phase denoise: it waits") == 1
    runs.assert_identical("run", "plain")


def test_a_failed_recording_falls_back(caplog):
    class Failing(TapeRecorder):
        def record(self, work):
            raise RuntimeError("operation not permitted when stream is capturing")

    double = Replayed(lambda x: 2 * x, Failing(), "doubling")
    assert [int(double(torch.tensor(n))) for n in range(5)] == [0, 2, 4, 6, 8]
    assert caplog.text.count("not permitted") == 1


@pytest.mark.parametrize("name", ["ddpmpp_edm", "edm2"])
def test_a_replayed_sampler_gives_the_same_pictures(name, monkeypatch):
    pipe = reference.pipeline(name)
    pipe.register_to_config(guidable=True)

    def sample(size):
        options = {"num_inference_steps": 3, "guidance_scale": 1.5, "output_type": "raw"}
        return pipe(size, generator=torch.manual_seed(size), **options).images

    plain = [sample(size) for size in (2, 1, 2)]
    tape.install(monkeypatch.setattr)
    with pipe.accelerated():
        torch.testing.assert_close([sample(size) for size in (2, 1, 2)], plain, rtol=1e-4, atol=1e-4)
    assert TapeRecorder.replays == 30 - 4 * 2
    assert "forward" not in vars(pipe.unet)
