import numpy as np
import pytest
import torch
from torch import nn

import hfgen
from support.runs import metrics, state
from support.toy_gan import EmptyPipeline


class Level(hfgen.Method):
    """Learns the data's grey level."""

    name, averaged, metrics, calibration_samples = "level", ("guess",), ("loss", "brightness"), 1000

    def __init__(self, settings, data):
        super().__init__(settings, data)
        self.guess = nn.ParameterList([torch.zeros(())])
        self.register_buffer("brightest", torch.zeros(()))

    def phases(self):
        optimizer = hfgen.Optimizer("guess", [self.guess], self.settings.optim)
        return [hfgen.Phase("fit", lambda batch: (batch.samples - self.guess[0]).square().mean(), [optimizer])]

    def calibrate(self, batches):
        self.brightest += max(batch.samples.max() for batch in batches)

    def score(self, pipeline, batch):
        return {"brightness": batch.samples.mean()}

    def pipeline(self, networks):
        return EmptyPipeline()


def train(**changes):
    np.savez("grey.npz", x_train=np.full((40, 8, 8), 255, np.uint8), x_test=np.zeros((16, 8, 8), np.uint8))
    settings = {"run.dir": "run", "data.source": "grey.npz", "data.validation": "test", "optim.lr": 0.1}
    settings |= {"train.batch_size": 4, "train.epochs": 1, "eval.per_epoch": 2, "eval.metrics": "loss,brightness"}
    settings |= {"ema.decay": 0.5, "log.every": 0, "log.trackers": [], "optim.amsgrad": True}
    hfgen.train(Level, overrides=settings | {key.replace("__", "."): value for key, value in changes.items()})


def test_held_out_metrics_are_those_of_the_averaged_weights():
    train()
    rows, saved = metrics(), state()
    assert [(row["step"], row["eval/brightness"]) for row in rows] == [(5, -1), (10, -1)]
    assert rows[-1]["eval/loss"] == pytest.approx(float(saved["average/guess.0"] + 1) ** 2)
    assert saved["average/guess.0"] < saved["model/guess.0"]
    assert "optimizer-guess/guess.0.max_exp_avg_sq" in saved


def test_a_rising_validation_loss_stops_the_run():
    train(train__epochs=9, eval__patience=2)
    assert metrics()[-1]["step"] == 15


def test_calibration_happens_once():
    train()
    train(train__epochs=2)
    assert state()["model/brightest"] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"data__validation": None}, "needs held-out data"), ({"eval__metrics": "los"}, "Did you mean loss")],
)
def test_what_cannot_be_measured_is_refused(changes, message):
    with pytest.raises(hfgen.HfgenError, match=message):
        train(**changes)
