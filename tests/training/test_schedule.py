import pytest
import torch
from torch import nn

from hfgen.config.settings import EMASettings, OptimSettings, TrainSettings
from hfgen.methods.base import Progress
from hfgen.training.averaging import Averages, ema_decay
from hfgen.training.schedule import Clock, learning_rate


@pytest.mark.parametrize(
    ("duration", "steps"), [({"steps": 7}, 7), ({"kimg": 1}, 16), ({"kimg": 0.064}, 1), ({"epochs": 2.5}, 20)]
)
def test_a_run_ends_with_the_first_step_that_reaches_its_duration(duration, steps):
    assert Clock.start(TrainSettings(batch_size=64, **duration), 500).total == steps


def test_an_epoch_can_be_given_a_length():
    clock = Clock.start(TrainSettings(batch_size=10, epochs=3, epoch_samples=40), 500)
    clock.step = 6
    assert (clock.total, clock.progress.epoch, clock.steps_in(0.5)) == (12, 1.5, 2)


def test_a_longer_duration_never_rewinds_the_schedule():
    saved = Clock(timed=False, total=100, batch_size=1, epoch_samples=9, step=50, seconds=30)
    longer = Clock(False, 250, 1, 9).continuing(saved)
    assert longer.fraction == 0.5
    longer.step = 150
    assert longer.fraction == Clock(False, 250, 1, 9).continuing(longer).fraction == 0.75
    timed = Clock(True, 90, 1, 9).continuing(longer)
    timed.seconds = 60
    assert (timed.step, timed.fraction, timed.done) == (150, 0.875, False)
    assert Clock(False, 20, 1, 9).continuing(saved).done


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [2, 2, 2, 2]),
        ({"warmup_kimg": 0.5}, [0, 1, 2, 2]),
        ({"warmup": 0.5}, [0, 1, 2, 2]),
        ({"schedule": "linear", "final_ratio": 0.5}, [2, 1.75, 1.5, 1]),
        ({"schedule": "cosine", "final_ratio": 0}, [2, 1 + 0.5**0.5, 1, 0]),
        ({"schedule": "step", "decay_epochs": 2, "decay_factor": 0.5}, [2, 2, 1, 0.5]),
    ],
)
def test_learning_rates(options, rates):
    optim = OptimSettings(lr=2, **options)
    assert [learning_rate(optim, Progress(n, 10 * n, n / 100, n / 25)) for n in (0, 25, 50, 100)] == pytest.approx(
        rates
    )


@pytest.mark.parametrize("every", [1, 5])
def test_a_change_in_the_weights_is_half_absorbed_after_one_halflife(every):
    network = nn.BatchNorm1d(1)
    averages = Averages({"network": network})
    network.bias.data.fill_(1)
    network.running_mean.fill_(7)
    ema = EMASettings(halflife_kimg=1, rampup=None, every=every)
    for step in range(20):
        averages.update(ema_decay(ema, Progress(step, 50 * step, 0), 50))
    torch.testing.assert_close(averages.networks["network"].bias, torch.tensor([0.5]))
    assert averages.networks["network"].running_mean == 7


def test_the_halflife_ramps_up_from_a_copy():
    decays = [ema_decay(EMASettings(halflife_kimg=1), Progress(n, 100 * n, 0), 100) for n in (0, 20, 200, 2000)]
    assert decays == pytest.approx([0, 0.5, 0.5**0.1, 0.5**0.1])


def test_a_decay_with_a_start_and_an_interval():
    ema = EMASettings(decay=0.9, start=3, every=2)
    assert [ema_decay(ema, Progress(step, step, 0), 1) for step in range(6)] == [1, 0, 1, 0.9, 1, 0.9]
