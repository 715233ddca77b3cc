import pytest
import torch
from diffusers import DiTTransformer2DModel
from hypothesis import given
from hypothesis import strategies as st

from hfgen import DiffusionTransformer, HfgenError
from hfgen.diffusion.networks import transformer
from support.paths import shake

SMALL = {"sample_size": 8, "in_channels": 3, "num_classes": 4, "width": 32, "depth": 3, "heads": 2, "patch_size": 2}


def small(arch, **changes):
    torch.manual_seed(0)
    return shake(DiffusionTransformer(arch, **SMALL | changes)).eval()


def inputs(height=8, width=8):
    x = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(1))
    return x, torch.tensor([0.3, 70.0]), torch.tensor([1, 3])


@pytest.mark.parametrize(
    ("arch", "size", "shape", "millions"),
    [
        *[("dit", size, (4, 32), count) for size, count in {"s": 33, "b": 130, "l": 458, "xl": 675}.items()],
        ("ucgm", "xl", (4, 32), 675),
        ("ucgm", "xl", (4, 64), 675),
        *[("jit", size, (3, 256), count) for size, count in {"b": 131, "l": 459, "h": 953}.items()],
    ],
)
def test_published_sizes_have_the_published_parameter_counts(arch, size, shape, millions):
    with torch.device("meta"):
        network = DiffusionTransformer(arch, size, shape[1], shape[0], num_classes=1000)
    assert network.num_parameters() / 1e6 == pytest.approx(millions, abs=0.5, rel=0.002)
    assert len(network.positions) == 256


def test_dit_has_the_layers_of_diffusers_and_other_time_frequencies():
    ours = small("dit")
    # Only the first frequency, 1, is the same in both. Ours reads that alone here, so the two must agree.
    ours.embedding.layer0.weight.data[:, torch.arange(256) % 128 > 0] = 0
    theirs = DiTTransformer2DModel(2, 16, 3, 3, 3, sample_size=8, num_embeds_ada_norm=4, norm_eps=1e-6).eval()
    label, stem = ours.embedding.label, theirs.pos_embed.proj
    pairs = [(theirs.proj_out_1, ours.modulation), (theirs.proj_out_2, ours.head)]
    stem.weight.data, stem.bias = ours.stem.weight.reshape(32, 2, 2, 3).permute(0, 3, 1, 2), ours.stem.bias
    for block, own in zip(theirs.transformer_blocks, ours.blocks, strict=True):
        embedding, attention = block.norm1.emb, block.attn1
        embedding.class_embedder.embedding_table.weight.data[:4] = label.weight.T + label.bias
        pairs += zip(
            (embedding.timestep_embedder.linear_1, embedding.timestep_embedder.linear_2, block.norm1.linear),
            (ours.embedding.layer0, ours.embedding.layer1, own.modulation),
            strict=True,
        )
        pairs += [(attention.to_out[0], own.proj), (block.ff.net[0].proj, own.up), (block.ff.net[2], own.down)]
        for index, layer in enumerate((attention.to_q, attention.to_k, attention.to_v)):
            layer.weight.data, layer.bias.data = own.qkv.weight.chunk(3)[index], own.qkv.bias.chunk(3)[index]
    for layer, own in pairs:
        layer.load_state_dict(own.state_dict())
    torch.testing.assert_close(ours(*inputs()).sample, theirs(*inputs()).sample, atol=1e-4, rtol=0)
    time = torch.tensor([500.0])
    assert (transformer.sinusoids(time, 256, cos_first=True) - embedding.time_proj(time)).abs().max() > 1


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4))
def test_patches_go_back_together(height, width, patch):
    x = torch.arange(6.0 * height * width).reshape(2, 3, height, width)
    assert torch.equal(transformer.from_patches(transformer.to_patches(x, patch), patch, height, width), x)


def test_rotated_products_depend_on_the_offset_alone_and_class_tokens_stay():
    query, key = torch.randn(2, 1, 1, 1, 16, generator=torch.Generator().manual_seed(0)).expand(-1, 1, 14, 1, 16)
    table = transformer.rotation_table(3, 4, 16, unrotated=2)
    turned = [transformer.rotate(x, table)[0, :, 0] for x in (query, key)]
    assert torch.equal(turned[0][:2], query[0, :2, 0])
    products = (turned[0][2:] @ turned[1][2:].T).reshape(3, 4, 3, 4)
    torch.testing.assert_close(products[1:, 2:, 1:, 2:], products[:2, :2, :2, :2])
    assert len({round(product, 3) for product in products[1, 1].flatten().tolist()}) == 12


def test_with_qk_norm_the_size_of_queries_and_keys_does_not_matter():
    for arch, matters in (("ucgm", False), ("dit", True)):
        network = small(arch)
        before = network(*inputs()).sample
        for parameter in network.blocks[0].qkv.parameters():
            parameter.data[:64] *= 3
        assert torch.allclose(network(*inputs()).sample, before, atol=1e-4) != matters


def test_class_tokens_join_after_a_third_of_the_blocks():
    network, lengths = small("jit"), []
    for block in network.blocks:
        block.register_forward_pre_hook(lambda _, arguments: lengths.append(arguments[0].shape[1]))
    network(*inputs()).sample.sum().backward()
    assert lengths == [16, 48, 48]
    assert all(parameter.grad.any() for parameter in network.parameters())


def test_checkpointing_keeps_less_and_gives_the_same_gradients():
    results = []
    for recomputes in (False, True):
        network, kept = small("jit", dropout=0.2).train(), []
        if recomputes:
            network.enable_gradient_checkpointing()
        with torch.autograd.graph.saved_tensors_hooks(lambda x, kept=kept: kept.append(x.numel()) or x, lambda x: x):
            loss = network(*inputs()).sample.square().sum()
        loss.backward()
        results.append((sum(kept), [parameter.grad for parameter in network.parameters()]))
    assert results[1][0] < results[0][0] / 4
    torch.testing.assert_close(results[0][1], results[1][1])


def test_an_oblong_network_is_saved_whole_and_loads_in_half_precision():
    network = small("jit", sample_size=[5, 7])
    network.save_pretrained("net")
    expected = network(*inputs(5, 7)).sample
    torch.testing.assert_close(DiffusionTransformer.from_pretrained("net")(*inputs(5, 7)).sample, expected)
    half = DiffusionTransformer.from_pretrained("net", torch_dtype=torch.float16)
    torch.testing.assert_close(half(*inputs(5, 7)).sample.float(), expected, atol=0.03, rtol=0)
    with pytest.raises(HfgenError, match=r"takes samples of \[3, 5, 7\]"):
        network(*inputs())


def test_it_compiles_to_one_graph_under_autocast():
    network = small("jit")
    with torch.autocast("cpu", torch.bfloat16):
        output = torch.compile(network, backend="eager", fullgraph=True)(*inputs()).sample
    torch.testing.assert_close(output.float(), network(*inputs()).sample, atol=0.2, rtol=0)
