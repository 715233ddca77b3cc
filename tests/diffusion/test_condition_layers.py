"""How an image, text and numbers enter each network."""

import pytest
import torch
import torch.nn.functional as F

from hfgen import DiffusionTransformer, EDM2UNet, EDMUNet
from hfgen.training.fast.trial import faint_parameters, fill_with_noise

SHAPE = {"sample_size": [6, 10], "in_channels": 2, "num_classes": 3}
UNET = SHAPE | {"channels": 8, "channel_mult": [1, 2, 2], "num_blocks": 1}
TRANSFORMER = SHAPE | {"width": 16, "depth": 2, "heads": 2, "patch_size": 4}
JIT = TRANSFORMER | {"arch": "jit", "bottleneck": 4, "class_tokens": 2, "class_tokens_after": 1}
NETWORKS = {
    "ncsnpp": (EDMUNet, UNET | {"arch": "ncsnpp"}),
    "adm pooled": (EDMUNet, UNET | {"arch": "adm", "text_input": "pooled"}),
    "edm2": (EDM2UNet, UNET | {"head_channels": 8}),
    "dit": (DiffusionTransformer, TRANSFORMER),
    "jit": (DiffusionTransformer, JIT),
    "jit joined": (DiffusionTransformer, JIT | {"text_input": "joined"}),
}
TAKES = {"condition_channels": 3, "text_dim": 5, "number_dim": 2}


def trained(name, **options):
    torch.manual_seed(0)
    kind, config = NETWORKS[name]
    network = kind(**config, **options)
    fill_with_noise(faint_parameters(network))
    return network


def inputs():
    torch.manual_seed(1)
    plain = {"sample": torch.randn(2, 2, 6, 10), "timestep": torch.rand(2), "class_labels": torch.tensor([0, 2])}
    text = {
        "encoder_hidden_states": torch.randn(2, 4, 5),
        "encoder_attention_mask": torch.arange(4) < torch.tensor([[1], [3]]),
    }
    return plain, text | {"condition_image": torch.randn(2, 3, 6, 10), "numbers": torch.randn(2, 2)}


@pytest.mark.parametrize("name", [name for name in NETWORKS if "joined" not in name])
def test_a_trained_network_that_gains_conditions_is_unchanged(name):
    before, (kind, config), (plain, conditions) = trained(name), NETWORKS[name], inputs()
    after = kind(**config, **TAKES)
    assert not after.load_state_dict(before.state_dict(), strict=False).unexpected_keys
    assert torch.equal(after(**plain, **conditions).sample, before(**plain).sample)


@pytest.mark.parametrize("name", NETWORKS)
def test_each_condition_counts_and_every_weight_gets_a_gradient(name):
    network, (plain, conditions) = trained(name, **TAKES), inputs()
    output = network(**plain, **conditions).sample
    for key, value in conditions.items():
        assert (network(**plain, **conditions | {key: value.flip(0)}).sample - output).abs().max() > 1e-4, key
    output.square().sum().backward()
    assert [key for key, weight in network.named_parameters() if weight.grad is None and "logvar" not in key] == []


@pytest.mark.parametrize("name", NETWORKS)
def test_masked_places_a_longer_text_and_the_encoders_scale_change_nothing(name):
    network, (plain, conditions) = trained(name, **TAKES), inputs()
    mask = F.pad(conditions["encoder_attention_mask"], (0, 3))
    text = torch.where(mask[:, :, None], 100 * F.pad(conditions["encoder_hidden_states"], (0, 0, 0, 3)), torch.nan)
    longer = conditions | {"encoder_hidden_states": text, "encoder_attention_mask": mask}
    torch.testing.assert_close(network(**plain, **longer), network(**plain, **conditions), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["adm pooled", "edm2", "jit"])
def test_an_image_or_numbers_that_are_left_out_are_zeros(name):
    network, (plain, conditions) = trained(name, **TAKES), inputs()
    zeros = {key: torch.zeros_like(conditions.pop(key)) for key in ("condition_image", "numbers")}
    assert torch.equal(network(**plain, **conditions, **zeros).sample, network(**plain, **conditions).sample)
