"""Mistakes that only show on a GPU, made on purpose. The other tests here mean nothing unless these are caught."""

import pytest
import torch
import torch.nn.functional as F

from hfgen.diffusion.edm import EDM
from support import gpu_runs, simulated_device

MISTAKES = {
    "a CPU tensor": (lambda x: x + torch.ones(x.shape), "same device"),
    "a CPU generator": (lambda x: torch.randn(2, device=x.device, generator=torch.Generator()), "generator"),
    "device indices": (lambda x: torch.ones(2)[x.new_zeros(1, dtype=torch.long)], "same device"),
    "numpy": (lambda x: x.numpy(), "numpy"),
}
ON_APPLE = {
    "float64": (lambda x: x.double(), "float64"),
    "a missing operator": (lambda x: torch.linalg.eig(x)[0], "MPS"),
    "an operator that 2.11 lacks": (lambda x: torch.linalg.qr(x)[0], "MPS"),
}


def assert_refused(mistake, words):
    class Mistaken(EDM):
        def loss(self, batch):
            return super().loss(batch)[0] + mistake(batch.samples).mean()

    with pytest.raises((RuntimeError, TypeError), match=words):
        gpu_runs.train(Mistaken)
    assert not gpu_runs.fallbacks(), "the fast path was blamed for the method's own mistake"


@pytest.mark.devices("h100", "t4", "apple")
@pytest.mark.parametrize("name", MISTAKES)
def test_mixing_devices_is_refused(device, name):
    assert_refused(*MISTAKES[name])


@pytest.mark.devices("apple")
@pytest.mark.parametrize("name", ON_APPLE)
def test_what_an_apple_gpu_lacks_is_refused(device, name):
    assert_refused(*ON_APPLE[name])


@pytest.mark.devices("apple")
def test_freeing_the_source_of_a_copy_in_flight_is_caught(device):
    torch.ones(3).to("sim", non_blocking=True)
    with pytest.raises(AssertionError, match="was freed"):
        torch.sim.synchronize()


@pytest.mark.devices("h100")
def test_operators_behave_as_on_cuda(device):
    x = torch.randn(2, 4, 4, 4, device="sim", requires_grad=True)
    with torch.autocast("sim", torch.bfloat16):
        assert (low := F.conv2d(x, x)).dtype == torch.bfloat16
        assert {y.dtype for y in (F.group_norm(low, 1), F.interpolate(low, 2), low.sum(), low**2)} == {torch.float32}
    with pytest.raises(RuntimeError, match="not implemented"):
        x.long() @ x.long()
    with pytest.raises(RuntimeError, match="not implemented"):
        torch.autograd.grad(F.scaled_dot_product_attention(x, x, x).sum(), x, create_graph=True)[0].sum().backward()
    with pytest.raises(RuntimeError, match="training mode"):
        torch.nn.GRU(4, 4).to("sim").eval()(x[0])[0].sum().backward()
    x.grad = torch.ones_like(x, memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="layout"):
        torch.optim.AdamW([x], fused=True).step()
    torch.use_deterministic_algorithms(True)
    with pytest.raises(RuntimeError, match="deterministic"):
        F.grid_sample(x, x[..., :2], align_corners=False).sum().backward()


@pytest.mark.devices("h100")
def test_a_capture_does_no_work_keeps_no_python_and_refuses_waits(device):
    count, graph, factor = torch.zeros((), device="sim"), torch.sim.CUDAGraph(), [2]
    with torch.sim.graph(graph):
        doubled = factor[0] * count.add_(1)
    assert count == 0 and doubled.isnan()
    factor[0] = 3
    graph.replay()
    assert count == 1 and doubled == 2
    with pytest.raises(RuntimeError, match="capturing"), torch.sim.graph(torch.sim.CUDAGraph()):
        count.item()


@pytest.mark.devices("h100")
def test_waits_are_counted_and_a_failed_device_stays_failed(device):
    with simulated_device.watching() as seen:
        x = torch.tensor([1.0, -1.0], device="sim")
        x[x > 0].sum().item()
    assert gpu_runs.names(seen.waits) == {"copy to the device", "a mask as an index", "_local_scalar_dense"}
    for work in (simulated_device.fail, x.sum, torch.sim.synchronize):
        with pytest.raises(RuntimeError, match="illegal memory access"):
            work()
