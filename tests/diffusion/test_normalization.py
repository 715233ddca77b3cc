import copy

import pytest
import torch

from hfgen.diffusion.networks import group_norm
from hfgen.diffusion.networks.layers import ADM, Block, Resample
from hfgen.diffusion.networks.normalization import GroupNorm
from hfgen.runtime import kernels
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


@pytest.mark.parametrize(("mode", "tolerance"), [("eager", 1e-5), ("bf16", 0.1), ("compiled", 1e-5)])
def test_a_block_that_trains_by_channel_agrees_with_a_plain_one(mode, tolerance, monkeypatch):
    monkeypatch.setattr(group_norm, "SUITS_THIS_CPU", True)
    monkeypatch.setattr(group_norm, "_LARGE", 0)
    torch.manual_seed(0)
    block = Block(8, 16, embed_dim=4, style=ADM, dropout=0, resample=Resample("up", [1, 1]))
    inputs = torch.randn(2, 8, 3, 5), torch.randn(2, 4)

    def run(forward, half=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            output = forward(*inputs)
        assert output.dtype == (torch.bfloat16 if half else torch.float32)
        gradients = torch.autograd.grad(output.float().square().sum(), block.parameters())
        return output.float(), torch.cat([gradient.flatten() for gradient in gradients])

    with kernels.allowed(False):
        plain = run(block)
    monkeypatch.setattr(kernels, "_checked", set())
    forward = torch.compile(block, backend="aot_eager", fullgraph=True) if mode == "compiled" else block
    for actual, expected in zip(run(forward, mode == "bf16"), plain, strict=True):
        assert reference.error(actual, expected) < tolerance
    assert len(kernels._checked) == 2 and not kernels.failures


@pytest.mark.parametrize(
    ("suits", "side", "training", "by_channel"),
    [(True, 64, True, True), (False, 64, True, False), (True, 8, True, False), (True, 64, False, False)],
)
def test_only_large_training_batches_on_a_suitable_cpu_go_by_channel(suits, side, training, by_channel, monkeypatch):
    monkeypatch.setattr(group_norm, "SUITS_THIS_CPU", suits)
    output = GroupNorm(16, 1e-5).train(training)(torch.ones(2, 16, side, side))
    assert output.grad_fn.name().startswith("GroupNormByChannel" if by_channel else "NativeGroupNorm")
