"""The kernels run in Triton's interpreter here. That they also compile for a GPU is checked without one."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hfgen import EDMUNet
from hfgen.diffusion.networks.group_norm import plan
from hfgen.diffusion.networks.normalization import GroupNorm
from hfgen.runtime import kernels
from support import reference, runs

triton = pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(kernels, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(kernels, "_checked", set())
    monkeypatch.setattr(kernels, "failures", {})


def inputs_of(shape, conditions, dtype, mean=0):
    x = (torch.randn(shape) + mean).to(dtype)
    return [x, *(torch.randn(shape[:2]).to(dtype) if present else None for present in conditions)]


@pytest.mark.parametrize(
    ("shape", "conditions", "options", "dtype", "mean", "bound"),
    [
        ((2, 16, 8, 8), (False, False, False), {}, torch.float32, 0, 1e-5),
        ((1, 6, 1, 3), (True, False, False), {"silu": True}, torch.float32, 0, 1e-5),
        ((2, 20, 15, 9), (True, True, True), {"silu": True, "dropout": 0.3}, torch.float32, 300, 5e-4),
        ((2, 20, 37, 31), (True, True, True), {"silu": True, "dropout": 0.3}, torch.float32, 300, 5e-4),
        ((1, 72, 1, 1025), (True, False, False), {}, torch.float32, 0, 1e-5),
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
    assert kernels._checked and not kernels.failures
    with kernels.allowed(False):
        assert 0 < reference.error(fused, gradients(unet)) < 1e-4


def test_a_kernel_with_wrong_results_is_set_aside_with_one_line(monkeypatch, caplog):
    fused = GroupNorm.fused
    monkeypatch.setattr(GroupNorm, "fused", lambda *arguments: 1.01 * fused(*arguments))
    norm, x = GroupNorm(8, 1e-5), torch.randn(1, 8, 2, 2)
    assert all(torch.allclose(norm(x), F.group_norm(x, 2), atol=1e-5) for _ in range(2))
    assert caplog.text.count("The fused group norm is unavailable") == 1


def test_a_check_inside_gradient_checkpointing_leaves_its_count_of_tensors_alone():
    norm, x = GroupNorm(8, 1e-5), torch.randn(1, 8, 2, 2, requires_grad=True)
    checkpointed = torch.utils.checkpoint.checkpoint(norm, x, use_reentrant=False)
    found, expected = (torch.autograd.grad(y[0, 0].sum(), x) for y in (checkpointed, F.group_norm(x, 2)))
    torch.testing.assert_close(found, expected)
    assert not kernels.failures


@pytest.mark.parametrize("shape", [(2, 128, 256, 256), (16, 128, 256, 256), (2, 256, 128, 128), (64, 256, 32, 32)])
def test_real_shapes_have_programs_for_every_multiprocessor(shape):
    assert math.prod(plan(shape, 32).grid) >= 512


@given(st.integers(1, 300), st.integers(1, 32), st.integers(1, 48), st.integers(2, 600), st.integers(1, 600))
def test_the_programs_cover_every_value_once(count, groups, group, height, width):
    (samples, spans, stretches), options = plan((count, groups * group, height, width), groups)
    assert (samples, spans * options["SPAN"]) == (count, groups * group)
    assert options["SPAN"] % group == 0 and options["SPAN"] <= options["LANES"]
    assert (stretches - 1) * options["stretch"] < height * width <= stretches * options["stretch"]
    assert stretches == 1 or options["stretch"] % options["ROWS"] == 0


@pytest.mark.parametrize("capability", [75, 90], ids=["t4", "h100"])
def test_the_kernels_compile_for_a_gpu_without_spilling(capability, tmp_path):
    if not triton.__version__.startswith("3.9."):
        pytest.skip("compiling without a GPU rests on private interfaces of Triton 3.9")
    command = [
        sys.executable,
        runs.ROOT / "tests/support/compile_kernels.py",
        "--capabilities",
        capability,
        "--most",
        2,
    ]
    printed = runs.run(command, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)).stdout
    assert printed.count(" 0 B spilled") == 2 * (2 + 2 + 4)
