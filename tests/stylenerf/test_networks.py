import pytest
import torch
import torch.nn.functional as F

from hfgen import StyleGAN2Discriminator, StyleNeRFGenerator, StyleNeRFPipeline
from hfgen.stylegan2.layers import NetworkSpec, activate
from hfgen.stylenerf import networks
from hfgen.stylenerf.layers import Upsampler
from hfgen.stylenerf.networks import Growth, upsample
from hfgen.stylenerf.rendering import pixel_grid

SMALL = {"z_dim": 4, "w_dim": 4, "mapping_layers": 1, "render_size": 8, "frequencies": 4, "field_width": 8}
SMALL |= {"field_layers": 2, "field_features": 6, "density_scale": 30, "channel_max": 8, "background_width": 8}


def model(**options):
    torch.manual_seed(1)
    network = StyleNeRFGenerator(32, **SMALL | options).eval()
    for name, weight in network.named_parameters():
        if name.endswith(("features.bias", "colour.bias")):
            weight.data.normal_()
    network.foreground.density.bias.data.fill_(0.2)
    pipe = StyleNeRFPipeline(network)
    return network, pipe.scene(pipe.styles(2), yaw=[0.1, -0.3])


@pytest.mark.parametrize("background", ["latent", "styled", "none"])
def test_without_blocks_early_aggregation_is_exact(background):
    network, scene = model(background=background)
    torch.testing.assert_close(network(scene, Growth(0)), network.traced_image(scene, Growth(0)), rtol=1e-4, atol=1e-5)


def test_chunks_change_nothing(monkeypatch):
    network, scene = model()
    whole = network(scene, Growth(2)), network.geometry(scene, 9)
    monkeypatch.setitem(networks.CHUNK_RAYS, "cpu", 14)
    torch.testing.assert_close((network(scene, Growth(2)), network.geometry(scene, 9)), whole, rtol=1e-4, atol=1e-4)


def test_growth_is_continuous_in_both_networks():
    network, scene = model()
    assert [network.growth(alpha) for alpha in (0, 0.25, 0.5, 1)] == [(0, 1), (1, 0.5), (2, 0), (2, 1)]
    small = network(scene, Growth(1))
    torch.testing.assert_close(network(scene, Growth(2, 0.0)), upsample(small, 2))
    screen = pixel_grid(3)
    torch.testing.assert_close(network.trace(scene, Growth(2, 0.0), screen), network.trace(scene, Growth(1), screen))
    discriminator, large = StyleGAN2Discriminator(32, arch="skip", channel_max=4), network(scene, Growth(2))
    for images in (small, large):
        torch.testing.assert_close(
            discriminator(images, fade=torch.tensor(0.0)), discriminator(F.avg_pool2d(images, 2))
        )
    torch.testing.assert_close(discriminator(large, fade=torch.tensor(1.0)), discriminator(large))


@pytest.mark.parametrize("kind", ["nn_cat", "pixelshuffle"])
def test_upsamplers_follow_their_definition(kind):
    torch.manual_seed(0)
    layer, x = Upsampler(8, kind, NetworkSpec(8, "skip", 64, 8, 0, None, (1, 3, 3, 1))), torch.randn(1, 8, 3, 3)

    def adapter(x):
        first, second = (weight.T[:, :, None, None] / len(weight) ** 0.5 for weight in (layer.weight0, layer.weight1))
        return F.conv2d(activate(F.conv2d(x, first), torch.zeros(())), second)

    nearest, padded, around = F.interpolate(x, scale_factor=2), F.pad(x, (1, 1, 1, 1)), torch.empty(1, 8, 6, 6)
    for row, column in torch.cartesian_prod(torch.arange(6), torch.arange(6)).tolist():
        i, j, down, right = row // 2 + 1, column // 2 + 1, 2 * (row % 2) - 1, 2 * (column % 2) - 1
        around[..., row, column] = (padded[..., i + down, j] + padded[..., i, j + right]) / 2
    correction = adapter(torch.cat([nearest, around], 1)) if kind == "nn_cat" else F.pixel_shuffle(adapter(x), 2)
    torch.testing.assert_close(
        layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), layer.filter(nearest + correction, 2, 1)
    )


def test_depth_and_normals_of_a_ball(monkeypatch):
    network, scene = model(coarse_samples=32, fine_samples=32)
    monkeypatch.setattr(
        network.foreground, "forward", lambda points, ws, dtype=None: (1e5 * (0.08 - points.norm(dim=3)), points)
    )
    depth, opacity, normals = network.geometry(scene, 9)
    assert depth[:, 0, 4, 4].tolist() == pytest.approx([0.92, 0.92], abs=0.004)
    assert (opacity[:, 0, 4, 4].tolist(), opacity[:, 0, 0, 0].tolist()) == (pytest.approx([1, 1]), [0, 0])
    torch.testing.assert_close(normals[:, :, 4, 4], scene.cameras.frame()[0], atol=1e-3, rtol=0)
