import copy

import pytest
import torch

from hfgen.models.normalization import GroupNorm
from support import reference


def results(form, shape, conditions, mean, dtype):
    """The output, and the gradients of every input and parameter."""
    torch.manual_seed(0)
    norm = GroupNorm(shape[1], 1e-5)
    norm.weight.data.normal_()
    norm.bias.data.normal_()
    x = (torch.randn(shape) + mean).contiguous(memory_format=torch.channels_last)
    inputs = [x, *(torch.randn(shape[:2]) if present else None for present in conditions)]
    upstream = torch.randn(shape).to(dtype)
    inputs = [None if value is None else value.to(dtype).requires_grad_() for value in inputs]
    output = form(norm := copy.deepcopy(norm).to(dtype), *inputs)
    leaves = [*(value for value in inputs if value is not None), *norm.parameters()]
    return output, *torch.autograd.grad(output, leaves, upstream)


@pytest.mark.parametrize("mean", [0, 300])
@pytest.mark.parametrize("conditions", [(False, False, False), (True, False, False), (False, True, True)])
@pytest.mark.parametrize("shape", [(2, 16, 8, 8), (3, 20, 5, 7), (1, 6, 1, 1), (2, 192, 3, 2)])
def test_the_form_by_channel_matches_the_plain_one_in_float64(shape, conditions, mean):
    ours = results(GroupNorm.by_channel, shape, conditions, mean, torch.float32)
    exact = results(GroupNorm.plain, shape, conditions, mean, torch.float64)
    for actual, expected in zip(ours, exact, strict=True):
        assert reference.error(actual, expected) < (2e-4 if mean else 5e-6)
