import pytest
import torch

from hfgen.diffusion.networks.dropout import dropout


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("rate", [0.05, 0.5, 0.999999])
def test_the_stated_share_is_dropped_and_the_rest_makes_up_for_it(rate, layout):
    torch.manual_seed(0)
    x = torch.ones(7, 33, 31, 29).contiguous(memory_format=layout).requires_grad_()
    y = dropout(x, rate)
    assert (y == 0).float().mean().item() == pytest.approx(rate, abs=0.004)
    assert y.is_contiguous(memory_format=layout)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert y.max().item() == pytest.approx(min(1 / (1 - rate), 2**16), rel=1e-4)


def test_masks_follow_the_seed_and_differ_between_calls_and_neighbours():
    x = torch.ones(200, 500)[:, ::2]
    torch.manual_seed(1)
    first, second = dropout(x, 0.5), dropout(x, 0.5)
    torch.manual_seed(1)
    assert torch.equal(dropout(x, 0.5), first)
    for a, b in ((first, second), (first[:, 1:], first[:, :-1]), (first[1:], first[:-1])):
        assert (a == b).float().mean().item() == pytest.approx(0.5, abs=0.01)
    assert dropout(x, 0.5, training=False) is x
