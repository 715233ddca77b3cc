"""The kernels run in Triton's interpreter here. That they also compile for a GPU is checked without one."""

import sys

import pytest
import torch
import torch.nn.functional as F

from hfgen import EDMUNet
from hfgen.models import kernels
from hfgen.models.normalization import GroupNorm
from support import reference, runs

pytest.importorskip("triton")

BUILD = """
import triton
from triton.backends.compiler import GPUTarget
from hfgen.models.kernels import group_norm_triton as module

TYPES = dict.fromkeys(["weight", "bias", "statistics", "small"], "*fp32") | {"seeds": "*i64"}
TYPES |= {"positions": "i32", "channels": "i32", "eps": "fp32", "dropout": "fp32"}
for kernel in (module.norm_forward, module.norm_backward):
    for absent in ((), ("offset", "scale", "shift", "seeds")):
        fixed = {"SILU": not absent, "GROUP": 12, "SPAN": 48, "LANES": 64, "ROWS": 32}
        fixed |= {name: None for name in absent if name in kernel.arg_names}
        signature = {name: "constexpr" if name in fixed else TYPES.get(name, "*bf16") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, fixed)
        assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8}).asm["cubin"]
"""


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(kernels, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(kernels, "_verdicts", {})


def inputs_of(shape, conditions, dtype, mean=0):
    x = (torch.randn(shape) + mean).to(dtype)
    return [x, *(torch.randn(shape[:2]).to(dtype) if present else None for present in conditions)]


@pytest.mark.parametrize(
    ("shape", "conditions", "options", "dtype", "mean", "bound"),
    [
        ((2, 16, 8, 8), (False, False, False), {}, torch.float32, 0, 1e-5),
        ((1, 6, 1, 3), (True, False, False), {"silu": True}, torch.float32, 0, 1e-5),
        ((2, 20, 15, 9), (True, True, True), {"silu": True, "dropout": 0.3}, torch.float32, 300, 5e-4),
        ((1, 32, 3, 2), (False, True, True), {"silu": True}, torch.float16, 0, 2e-3),
    ],
)
def test_values_and_gradients_match_the_plain_form_in_float64(shape, conditions, options, dtype, mean, bound):
    torch.manual_seed(0)
    norm, upstream = GroupNorm(shape[1], 1e-5, **options), torch.randn(shape).to(dtype)
    norm.weight.data.normal_()
    norm.bias.data.normal_()
    inputs = inputs_of(shape, conditions, dtype, mean)

    def results(form, dtype):
        own = [None if tensor is None else tensor.to(dtype).requires_grad_() for tensor in inputs]
        output = form(*own)
        leaves = [*(tensor for tensor in own if tensor is not None), *norm.parameters()]
        return output, *torch.autograd.grad(output, leaves, upstream.to(dtype))

    fused = results(norm.fused, dtype)
    mask = (fused[0] != 0) / (1 - norm.dropout) if norm.dropout else 1
    norm.double()
    exact = results(lambda *own: (F.silu if norm.silu else torch.clone)(norm.plain(*own)) * mask, torch.float64)
    assert max(reference.error(*pair) for pair in zip(fused, exact, strict=True)) < bound


def test_dropout_is_seeded_and_independent():
    norm, x = GroupNorm(16, 1e-5, dropout=0.3), torch.randn(2, 16, 32, 32)
    masks = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        masks.append((norm(x) == 0).float())
    assert torch.equal(masks[0], masks[1])
    assert masks[0].mean() == pytest.approx(0.3, abs=0.01)
    first = masks[0][0]
    for other in (masks[0][1], masks[2][0], first.roll(1, 0), first.roll(1, 2)):
        assert (first * other).mean() == pytest.approx(0.09, abs=0.01)
    assert norm.eval()(x).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_network_has_the_same_gradients_with_the_kernel(compiled):
    torch.manual_seed(0)
    unet = EDMUNet("ddpmpp" if compiled else "adm", 4, 1, channels=8, channel_mult=[1], num_blocks=0)
    for weight in unet.parameters():
        weight.data.normal_(0, 0.3)
    x = torch.randn(1, 1, 4, 4)

    def gradients(network):
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(network(x, 0.3).sample.square().sum(), unet.parameters())]
        )

    fused = gradients(torch.compile(unet, backend="aot_eager", fullgraph=True) if compiled else unet)
    assert list(kernels._verdicts.values()) == [True]
    with kernels.allowed(False):
        assert 0 < reference.error(fused, gradients(unet)) < 1e-4


def test_a_kernel_with_wrong_results_is_set_aside_with_one_line(monkeypatch, caplog):
    fused = GroupNorm.fused
    monkeypatch.setattr(GroupNorm, "fused", lambda *arguments: 1.01 * fused(*arguments))
    norm, x = GroupNorm(8, 1e-5), torch.randn(1, 8, 2, 2)
    assert all(torch.allclose(norm(x), F.group_norm(x, 2), atol=1e-5) for _ in range(2))
    assert caplog.text.count("The fused group norm is unavailable") == 1


def test_the_kernels_compile_for_an_h100(tmp_path):
    runs.run([sys.executable, "-c", BUILD], TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
