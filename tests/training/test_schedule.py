from dataclasses import asdict

import pytest
import torch
from torch import nn

from hfgen.config.settings import EMASettings, OptimSettings, TrainSettings
from hfgen.method import Progress
from hfgen.training.ema import EMA, ema_decay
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


def test_a_changed_duration_has_the_schedule_of_a_fresh_run():
    saved = Clock(timed=False, total=100, batch_size=1, epoch_samples=9, step=50, seconds=30)
    assert Clock(False, 250, 1, 9).continuing(saved).fraction == 0.2
    assert Clock(True, 90, 1, 9).continuing(saved).fraction == pytest.approx(1 / 3)
    assert Clock(False, 20, 1, 9).continuing(saved).done


def test_after_an_extension_the_rate_rises_to_the_new_schedule_and_a_resume_keeps_that():
    optim = OptimSettings(lr=1, schedule="linear", final_ratio=0)
    clock, rates = Clock(False, 1100, 1, 9).continuing(Clock(False, 100, 1, 9, step=100)), []
    for step in (100, 115, 130, 550):
        clock.step = step
        clock = Clock(False, 1100, 1, 9).continuing(Clock.restored(asdict(clock)))
        rates.append(clock.learning_rate(optim, clock.progress))
    assert rates == pytest.approx([0, (1 - 115 / 1100) / 2, 1 - 130 / 1100, 0.5])


def test_a_run_that_the_last_release_extended_rises_from_the_rate_that_it_had():
    facts = {"timed": False, "total": 400, "batch_size": 1, "epoch_samples": 9, "step": 100, "seconds": 1}
    clock = Clock.restored(facts | {"origin": 3, "origin_fraction": 1.0})
    optim = OptimSettings(lr=1, schedule="linear")
    assert clock.learning_rate(optim, clock.progress) == pytest.approx(optim.final_ratio)
    clock.step = 200
    assert clock.learning_rate(optim, clock.progress) == pytest.approx(0.51)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [2, 2, 2, 2]),
        ({"warmup_kimg": 0.5}, [0, 1, 2, 2]),
        ({"warmup_kimg": 10_000}, [0, 2, 2, 2]),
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
    averages = EMA({"network": network})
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
