import pytest
import torch
from torch import nn

from hfgen.config.settings import OptimSettings
from hfgen.training.optimizers import PreparedOptimizer


@pytest.mark.parametrize("device", ["cpu", "mps"], ids=["fused", "plain"])
@pytest.mark.parametrize("clip_norm", [None, 0.5])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "betas": (0.0, 0.5)}], ids=["adam", "amsgrad"])
def test_updates_equal_plain_adam_without_the_skipped_steps(device, clip_norm, options):
    torch.manual_seed(0)
    ours = nn.Parameter(torch.randn(4, 3, 3, 3).contiguous(memory_format=torch.channels_last))
    theirs = nn.Parameter(ours.detach().clone())
    settings = OptimSettings(eps=0.1, weight_decay=0.1, clip_norm=clip_norm, **options)
    optimizer = PreparedOptimizer({"weight": ours}, settings, torch.device(device))  # the device only picks the kernel
    adam = torch.optim.AdamW([theirs], lr=0.1, eps=0.1, weight_decay=0.1, **options)
    for skip in (True, False, False, True, False):
        gradient = torch.randn_like(ours) * (torch.nan if skip else 1)
        ours.grad, theirs.grad = gradient.clone(), gradient
        norm = optimizer.gradient_norm()
        optimizer.step(0.1, norm, torch.tensor(float(skip)))
        if not skip:
            nn.utils.clip_grad_norm_([theirs], clip_norm or torch.inf)
            adam.step()
        state = {key: value.contiguous() for key, value in optimizer.state().items()}
        (optimizer := PreparedOptimizer({"weight": ours}, settings, torch.device(device))).restore(state)
    torch.testing.assert_close(ours, theirs)
