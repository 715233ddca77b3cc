import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from hfgen import HfgenError
from hfgen.models.encoders import Resize, load_encoder
from support.data import dataset, put, read_all
from support.downloads import download

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.fixture(scope="module")
def images():
    return torch.tensor(read_all(dataset("builtin:fashion", subset=2))[0]).permute(0, 3, 1, 2) / 255


def usual_input(images, side, mode, statistics):
    mean, std = torch.tensor(statistics)[:, :, None, None]
    return (F.interpolate(images, side, mode=mode) - mean) / std


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("side", [5, 24])
def test_resizing_equals_interpolation(mode, side):
    x = torch.rand(2, 3, 9, 14, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(Resize(9, 14, side, mode)(x), F.interpolate(x, (side, side), mode=mode))


def test_the_random_network_is_always_the_same(images):
    first, second = (torch.manual_seed(seed) and load_encoder("random-convnet", (1, 28, 28)) for seed in (1, 2))
    assert first[1] == (64, 4, 4)
    assert torch.equal(first[0](images), second[0](images)) and first[0](images).std(0).mean() > 0.01


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "side", "mode", "shape"),
    [
        ("microsoft/resnet-50", 224, "bilinear", (2048, 7, 7)),
        ("facebook/vit-mae-base", 224, "bicubic", (768, 14, 14)),
        ("facebook/dinov2-small", 224, "bicubic", (384, 16, 16)),
        ("google/siglip2-base-patch16-256", 256, "bicubic", (768, 16, 16)),
    ],
)
def test_real_spaces_are_the_last_feature_map_of_the_usual_input(images, name, side, mode, shape):
    folder, image = download(name), images[:1].clone()
    encoder, found = load_encoder(folder, (1, 28, 28))
    features = encoder(image.requires_grad_())
    assert found == shape and not any(parameter.requires_grad for parameter in encoder.parameters())
    assert torch.autograd.grad(features.square().sum(), image)[0].ne(0).all()
    with torch.no_grad():
        if "siglip" in name:
            model, statistics = transformers.SiglipVisionModel.from_pretrained(folder), ([0.5] * 3,) * 2
        else:
            options = {"mask_ratio": 0.0} if "mae" in name else {}
            model, statistics = transformers.AutoModel.from_pretrained(folder, **options), IMAGENET
        output = model(usual_input(image, side, mode, statistics))
    expected = output.last_hidden_state
    if expected.ndim == 3:
        patches = expected[0, 0 if "siglip" in name else 1 :]
        expected = (patches[output.ids_restore[0]] if "mae" in name else patches).T.reshape(1, *shape)
    torch.testing.assert_close(features, expected, atol=5e-3, rtol=1e-3)


def save(model, side):
    model.save_pretrained("net")
    put("net/preprocessor_config.json", json.dumps({"size": side, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    return "net"


VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.ViTMAEModel(transformers.ViTMAEConfig(**VIT)),
        lambda: transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**VIT)),
        lambda: transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VIT)),
    ],
)
def test_a_transformer_takes_another_resolution_and_a_dry_run_needs_no_weights(make, hub):
    save(make(), 16)
    hub.add("models", "me/net", {file.name: file.read_bytes() for file in Path("net").iterdir()})
    assert [load_encoder("me/net", (3, 10, 6), side)[1] for side in (None, 24)] == [(8, 4, 4), (8, 6, 6)]
    Path("net/model.safetensors").unlink()
    with torch.device("meta"):
        assert load_encoder("net", (3, 10, 6))[1] == (8, 4, 4)


def test_what_is_no_vision_model_is_refused(hub):
    with pytest.raises(HfgenError, match="Cannot find the feature network nobody/nothing"):
        load_encoder("nobody/nothing", (3, 8, 8))
    save(transformers.ViTMAEModel(transformers.ViTMAEConfig(**VIT)), 16)
    transformers.ViTMAEConfig(**VIT | {"num_hidden_layers": 2}).save_pretrained("net")
    with pytest.raises(HfgenError, match="its weights lack"):
        load_encoder("net", (3, 8, 8))
    save(transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=9)), 16)
    with pytest.raises(HfgenError, match="Cannot use net as a feature network"):
        load_encoder("net", (3, 8, 8))
