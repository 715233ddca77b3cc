import pytest
import torch
import torch.nn.functional as F

from hfgen import StyleGAN2Discriminator, StyleGAN2Generator
from hfgen.stylegan2.convolution import Filter, input_gradient
from support import reference

SMALL = {"sample_size": 16, "label_dim": 3, "channel_max": 8, "mapping_layers": 1}


def fir(x, taps, up, down, before, after, gain):
    """Insert zeros, pad, convolve, and drop samples."""
    line = torch.tensor(taps) / sum(taps)
    spread = F.pad(torch.kron(x, torch.eye(up**2)[0].reshape(up, up)), (before, after) * 2)
    return F.conv2d(spread, gain * torch.outer(line, line).flip(0, 1)[None, None])[:, :, ::down, ::down]


@pytest.mark.parametrize("taps", [[1, 3, 3, 1], [1, 2, 4], [1, 2]])
def test_resampling_follows_its_definition(taps):
    x, k = torch.randn(2, 1, 6, 6, generator=torch.manual_seed(0)), len(taps)
    torch.testing.assert_close(Filter(taps).up(x), fir(x, taps, 2, 1, (k + 1) // 2, (k - 2) // 2, 4))
    torch.testing.assert_close(Filter(taps).down(x), fir(x, taps, 1, 2, (k - 1) // 2, (k - 2) // 2, 1))


@pytest.mark.parametrize("arch", ["orig", "skip", "resnet"])
def test_penalties_have_the_gradients_that_pytorch_gives(arch):
    torch.manual_seed(0)
    generator = StyleGAN2Generator(z_dim=4, w_dim=4, arch=arch, **SMALL)
    discriminator = StyleGAN2Discriminator(arch=arch, **SMALL)
    ws, labels = torch.randn(4, 6, 4, requires_grad=True), torch.eye(4, 3)
    weights = [*generator.blocks.parameters(), *discriminator.parameters()]

    def both(ws):
        return discriminator(generator(ws, generator.const_noise()), labels)

    (plain,) = torch.autograd.grad(both(ws).sum(), ws, create_graph=True)
    ours, theirs = (
        torch.autograd.grad(g.square().sum(), weights, materialize_grads=True)
        for g in (input_gradient(both, ws), plain)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_a_residual_generator_adds_an_enlarged_shortcut():
    torch.manual_seed(0)
    block = StyleGAN2Generator(z_dim=4, w_dim=4, arch="resnet", **SMALL).blocks[1]
    x, ws = torch.randn(2, 8, 4, 4), torch.randn(2, 3, 4)
    shortcut = Filter([1, 3, 3, 1]).up(F.conv2d(x, block.skip.weight / 8**0.5))
    main = block.conv1(block.conv0(x, ws[:, 0], None), ws[:, 1], None)
    found, image = block(x, None, ws, [None, None])
    torch.testing.assert_close(found, (main + shortcut) * 0.5**0.5)
    assert image is None


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_only_the_top_blocks_run_in_half_and_large_styles_do_not_overflow(half):
    torch.manual_seed(0)
    generator, seen = StyleGAN2Generator(z_dim=4, w_dim=4, half_levels=1, **SMALL), []
    generator.blocks[2].conv0.affine.bias.data *= 1e5
    for block in generator.blocks:
        block.register_forward_hook(lambda _, inputs, outputs: seen.append(outputs[0].dtype))
    ws = torch.randn(2, 6, 4)
    with torch.autocast("cpu", half):
        image = generator(ws)
    assert (seen, image.dtype) == ([torch.float32, torch.float32, half], torch.float32)
    assert reference.error(image, generator(ws)) < 0.03
