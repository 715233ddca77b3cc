import pytest
import torch
from diffusers import DiTTransformer2DModel, UNet2DModel
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hfgen import DiffusionTransformer, EDM2UNet, EDMUNet
from hfgen.config.settings import OptimSettings
from hfgen.training.muon import hidden_weights, orthogonalise
from hfgen.training.optimizers import PreparedOptimizer

CPU = torch.device("cpu")


def prepared(weights, others=None, device=CPU, **settings):
    return PreparedOptimizer(weights | (others or {}), OptimSettings(name="muon", **settings), device, weights.values())


def step(optimizer, rate=0.1, skip=False):
    optimizer.step(rate, optimizer.gradient_norm(), torch.tensor(float(skip)))


def test_known_matrices_are_orthogonalised():
    stack = torch.tensor([[[3.0, 0], [0, 4]], [[1, 2], [2, 4]], [[0, 0], [0, 0]]])
    diagonal, rank_one, zero = orthogonalise(stack)
    torch.testing.assert_close(diagonal, torch.diag(torch.tensor([0.7229, 1.1192])), atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.linalg.svdvals(rank_one), torch.tensor([0.6964, 0]), atol=1e-4, rtol=0)
    assert not zero.any()


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=6), st.booleans())
def test_every_singular_value_ends_near_one(values, is_tall):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(rows, len(values))).Q for rows in (len(values), 9))
    matrix = left * torch.tensor(values) @ right.T
    found = torch.linalg.svdvals(orthogonalise((matrix.T if is_tall else matrix)[None]))
    assert 0.68 < found.min() <= found.max() < 1.21


def test_convolutions_move_as_pytorchs_muon_moves_their_matrices():
    torch.manual_seed(0)
    shapes = {"a": (32, 16, 3, 3), "b": (32, 16, 3, 3), "tall": (96, 8, 1, 1)}
    start = {name: torch.randn(shape).contiguous(memory_format=torch.channels_last) for name, shape in shapes.items()}
    ours = {name: nn.Parameter(value.clone()) for name, value in start.items()}
    theirs = {name: nn.Parameter(value.flatten(1).clone()) for name, value in start.items()}
    optimizer = prepared(ours, weight_decay=0.05)
    stock = torch.optim.Muon(theirs.values(), 0.1, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")
    for index in range(3):
        for name in list(shapes)[index == 1 :]:  # once, a weight has no gradient
            ours[name].grad = torch.randn_like(ours[name])
            theirs[name].grad = ours[name].grad.flatten(1).clone()
        step(optimizer)
        stock.step()
        stock.zero_grad()
    for name, value in start.items():
        moved, expected = (ours[name] - value).flatten(1), theirs[name] - value.flatten(1)
        assert (moved - expected).norm() < 0.03 * expected.norm()  # PyTorch's iterates in bfloat16


@pytest.mark.parametrize("device", ["cpu", "mps"], ids=["fused", "plain"])
def test_skipped_steps_clipping_and_restoring_leave_no_trace(device):
    def train(is_disturbed):
        torch.manual_seed(0)
        weight, bias = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(4))
        settings = {"device": torch.device(device), "weight_decay": 0.1, "clip_norm": 1 if is_disturbed else None}
        optimizer = prepared({"weight": weight}, {"bias": bias}, **settings)
        for size in (5.0, 1.0, 40.0):
            gradient = nn.functional.normalize(torch.randn(28), dim=0) * (size if is_disturbed else 1)
            if is_disturbed:
                weight.grad, bias.grad = torch.full_like(weight, torch.nan), torch.ones_like(bias)
                step(optimizer, skip=True)
                state = {key: value.clone() for key, value in optimizer.state().items()}
                (optimizer := prepared({"weight": weight}, {"bias": bias}, **settings)).restore(state)
            weight.grad, bias.grad = gradient[:24].reshape(4, 6), gradient[24:]
            step(optimizer)
        return weight, bias

    torch.testing.assert_close(train(True), train(False))


def test_a_scaled_gradient_is_unscaled_for_both_optimisers():
    weight, bias = nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2))
    scaler, optimizer = torch.amp.GradScaler("cpu", 256), prepared({"weight": weight}, {"bias": bias})
    scaler.scale(2 * weight.sum() + 3 * bias[0]).backward()
    optimizer.unscale(scaler)
    assert optimizer.gradient_norm() == 5


SMALL = {"sample_size": 8, "in_channels": 3, "num_classes": 2, "text_dim": 4, "condition_channels": 2}
LEVELS = {"channels": 8, "channel_mult": [1, 8], "num_blocks": 1, "attn_resolutions": [4]}
CROSS = {"query", "key_value", "out"}


@pytest.mark.parametrize(
    ("build", "layers"),
    [
        (lambda: EDMUNet(arch="adm", **SMALL, **LEVELS), {"conv0", "conv1", "skip", "qkv", "proj", *CROSS}),
        (lambda: EDM2UNet(**SMALL, **LEVELS), {"conv_res0", "conv_res1", "conv_skip", "qkv", "proj", *CROSS}),
        (lambda: DiffusionTransformer("jit", "xs", **SMALL), {"qkv", "proj", "up", "down", *CROSS}),
        (
            lambda: UNet2DModel(8, num_class_embeds=2),
            {"conv", "conv1", "conv2", "conv_shortcut", "to_q", "to_k", "to_v", "0"},
        ),
        (lambda: DiTTransformer2DModel(2, 8, num_layers=1), {"to_q", "to_k", "to_v", "0", "proj", "2"}),
    ],
)
def test_muon_takes_only_the_layers_inside_blocks(build, layers):
    with torch.device("meta"):
        network = build()
    chosen = set(hidden_weights(network))
    names = [name for name, parameter in network.named_parameters() if parameter in chosen]
    assert {name.split(".")[-2] for name in names} == layers
    assert not any("emb" in name for name in names)
