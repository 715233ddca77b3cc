import math

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from hfgen import EDMUNet, HfgenError
from hfgen.diffusion.networks.layers import DoublingConv
from support import reference


@pytest.mark.parametrize("name", reference.NETWORKS)
def test_network_and_denoiser_match_the_reference(name):
    pipe, v = reference.pipeline(name), reference.vectors(name)
    labels = v.get("class_labels"), v.get("augment_labels")
    c = pipe.preconditioning.coefficients(v["sigma"])
    raw = pipe.unet(c.c_in[:, None, None, None] * v["x"], c.c_noise, *labels[: 1 if name == "edm2" else 2]).sample
    assert reference.error(raw, v["model_output"]) < (5e-4 if name == "adm_vp" else 1e-4)
    assert reference.error(pipe.denoise(v["x"], v["sigma"], *labels), v["denoised"]) < 1e-4


@pytest.mark.parametrize("name", ["ddpmpp_edm", "ncsnpp_ve", "adm_edm_2heads", "edm2"])
def test_rows_and_columns_are_treated_alike(name):
    """Transposing the input and every kernel transposes the output, also where the size needs padding."""
    unet, twin = reference.pipeline(name).unet, reference.pipeline(name).unet
    twin.load_state_dict({key: w.mT if w.ndim == 4 else w for key, w in unet.state_dict().items()})
    x = torch.randn(2, unet.config.in_channels, 9, 14, generator=torch.Generator().manual_seed(0))
    output = unet(x, 0.3).sample
    assert output.shape == x.shape
    assert reference.error(twin(x.mT, 0.3).sample.mT, output) < 1e-4


def test_class_ids_are_one_hot_rows():
    unet, x = reference.pipeline("adm_vp").unet, reference.vectors("adm_vp")["x"]
    ids = torch.tensor([3, 0, 1, 1])
    assert torch.equal(unet(x, 0.1, ids).sample, unet(x, 0.1, torch.eye(4)[ids]).sample)


def test_initialisation():
    torch.manual_seed(0)
    options = {"channels": 64, "channel_mult": [1], "num_blocks": 1, "num_classes": 20, "augment_dim": 9}
    song, adm = EDMUNet("ddpmpp", **options), EDMUNet("adm", **options)
    for layer, bound in [
        (song.middle[0].conv0, math.sqrt(6 / (2 * 64 * 9))),
        (song.middle[0].conv1, 1e-5 * math.sqrt(6 / (2 * 64 * 9))),
        (song.middle[0].attention.qkv, math.sqrt(0.2 * 6 / (4 * 64))),
        (adm.middle[0].conv0, 1 / math.sqrt(64 * 9)),
    ]:
        assert layer.weight.abs().max().item() == pytest.approx(bound, rel=0.01)
    assert not song.stem.bias.any()
    assert adm.embedding.label.weight.std().item() == pytest.approx(1, rel=0.05)
    assert not adm.embedding.augment.weight.any()
    assert not adm(torch.randn(1, 3, 8, 8), 0.0).sample.any()


def test_half_precision_keeps_the_embedding_in_float32():
    unet, x = reference.pipeline("ncsnpp_ve").unet, reference.vectors("ncsnpp_ve")["x"][:1]
    unet.save_pretrained("unet")
    half = EDMUNet.from_pretrained("unet", torch_dtype=torch.bfloat16)
    assert half.stem.weight.dtype == torch.bfloat16
    assert torch.equal(half.embedding(torch.tensor([3.7]), None, None), unet.embedding(torch.tensor([3.7]), None, None))
    assert reference.error(half(x, 3.7).sample.float(), unet(x, 3.7).sample) < 0.1


def test_a_missing_tensor_is_an_error():
    reference.pipeline("ddpmpp_edm").unet.save_pretrained("unet")
    weights = load_file(path := "unet/diffusion_pytorch_model.safetensors")
    save_file({key: value.clone() for key, value in weights.items() if key != "head.bias"}, path)
    with pytest.raises(HfgenError, match=r"lack head\.bias"):
        EDMUNet.from_pretrained("unet")


@pytest.mark.parametrize("size", [(1, 1), (4, 4), (5, 3)])
def test_a_doubling_convolution_equals_repeating_and_then_convolving(size):
    torch.manual_seed(0)
    conv, x = DoublingConv(3, 5, 3, padding=1).double(), torch.randn(2, 3, *size, dtype=torch.float64).requires_grad_()
    outputs = conv(x), F.conv2d(F.interpolate(x, scale_factor=2), conv.weight, conv.bias, padding=1)
    ours, plain = ((y, *torch.autograd.grad(y.square().sum(), [x, *conv.parameters()])) for y in outputs)
    torch.testing.assert_close(ours, plain)
