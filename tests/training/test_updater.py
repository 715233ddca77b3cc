import pytest
import torch
from torch import nn

from hfgen.config.settings import OptimSettings
from hfgen.training.updater import Guard, Updater


@pytest.mark.parametrize("device", ["cpu", "mps"], ids=["fused", "plain"])
@pytest.mark.parametrize(("clip_norm", "scale"), [(None, None), (0.5, None), (0.5, 1024.0)])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "betas": (0.0, 0.5)}], ids=["adam", "amsgrad"])
def test_updates_equal_plain_adam_without_the_skipped_steps(device, clip_norm, scale, options):
    torch.manual_seed(0)
    ours = nn.Parameter(torch.randn(4, 3, 3, 3).contiguous(memory_format=torch.channels_last))
    theirs = nn.Parameter(ours.detach().clone())
    settings = OptimSettings(eps=0.1, weight_decay=0.1, clip_norm=clip_norm, **options)
    updater = Updater({"weight": ours}, settings, torch.device(device))  # the device only picks the kernel
    adam = torch.optim.AdamW([theirs], lr=0.1, eps=0.1, weight_decay=0.1, **options)
    for skip in (True, False, False, True, False):
        gradient = torch.randn_like(ours) * (torch.nan if skip else 1)
        ours.grad, theirs.grad = gradient * (scale or 1), gradient
        norm = updater.gradient_norm() / (scale or 1)
        updater.step(0.1, norm, torch.tensor(float(skip)), scale and torch.tensor(scale))
        if not skip:
            nn.utils.clip_grad_norm_([theirs], clip_norm or torch.inf)
            adam.step()
        state = {key: value.contiguous() for key, value in updater.state().items()}
        (updater := Updater({"weight": ours}, settings, torch.device(device))).restore(state)
    torch.testing.assert_close(ours, theirs)


def test_the_loss_scale_halves_at_a_skip_and_doubles_after_a_clean_stretch():
    guard = Guard()
    start = guard.scale.item()
    for _ in range(2):
        guard.record(torch.tensor(True), scales=True)
    assert (guard.scale, guard.streak, guard.skipped) == (start / 4, 2, 2)
    for _ in range(Guard.GROWTH_INTERVAL):
        guard.record(torch.tensor(False), scales=True)
    assert (guard.scale, guard.streak, guard.skipped) == (start / 2, 0, 2)
    guard.record(torch.tensor(True), scales=False)
    assert (guard.scale, guard.skipped) == (start / 2, 3)
