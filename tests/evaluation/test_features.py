import json
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from hfgen import HfgenError
from hfgen.evaluation.features import load_features
from support.data import dataset, put, read_all
from support.downloads import download
from support.fidelity import import_torch_fidelity

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def fashion():
    return read_all(dataset("builtin:fashion", subset=60))[:2]


@pytest.fixture(scope="module")
def dinov2():
    return download("facebook/dinov2-small")


@pytest.mark.downloads
def test_dinov2_features_are_the_class_token_of_the_usual_input_and_know_clothes(dinov2, fashion):
    images, labels = fashion
    features = load_features(dinov2).eval().extract(images, CPU).vectors
    resized = Image.fromarray(images[0, ..., 0]).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC)
    pixels = (np.asarray(resized) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    output = transformers.AutoModel.from_pretrained(dinov2)(torch.tensor(pixels).float().permute(2, 0, 1)[None])
    assert torch.cosine_similarity(features[:1], output.last_hidden_state[:, 0]) > 0.995
    nearest = torch.cdist(features, features).fill_diagonal_(torch.inf).argmin(1)
    assert np.mean(np.array(labels)[nearest] == labels) > 0.5


def test_a_classifier_gives_its_heads_input_and_output(fashion, hub):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 6], depths=[1, 1], num_labels=3)
    (model := transformers.ResNetForImageClassification(config)).save_pretrained("net")
    preprocessing = {"size": {"shortest_edge": 16}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    folder = put("net/preprocessor_config.json", json.dumps(preprocessing)).parent
    hub.add("models", "me/net", {file.name: file.read_bytes() for file in folder.iterdir()})
    vectors, logits = load_features("me/net").eval().extract(fashion[0], CPU)
    assert vectors.shape == (60, 6)
    torch.testing.assert_close(model.classifier(vectors), logits)


VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {"text_config": VISION | {"vocab_size": 9}, "vision_config": VISION | {"image_size": 16, "patch_size": 4}}


def saved(model):
    model.save_pretrained("net")
    put("net/preprocessor_config.json", json.dumps({"size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    return model.eval()


def vit():
    return transformers.ViTModel(transformers.ViTConfig(**TOWERS["vision_config"]), add_pooling_layer=False)


def mae_tokens(model, pixels):
    model.config.mask_ratio = 0.0
    return model(pixels).last_hidden_state.mean(1)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (vit, lambda model, pixels: model(pixels).last_hidden_state[:, 0]),
        (lambda: transformers.ViTMAEModel(transformers.ViTMAEConfig(**TOWERS["vision_config"])), mae_tokens),
        (
            lambda: transformers.CLIPModel(transformers.CLIPConfig(**TOWERS, projection_dim=6)),
            lambda model, pixels: model.visual_projection(model.vision_model(pixels).pooler_output),
        ),
        (
            lambda: transformers.SiglipModel(transformers.SiglipConfig(**TOWERS)),
            lambda model, pixels: model.vision_model(pixels).pooler_output,
        ),
    ],
    ids=["vit", "mae", "clip", "siglip"],
)
def test_features_come_from_the_saved_weights_alone(make, expected):
    torch.manual_seed(0)
    model, images = saved(make()), np.random.default_rng(0).integers(0, 256, (5, 16, 16, 3), dtype=np.uint8)
    first, second = (load_features("net").eval().extract(images, CPU).vectors for _ in range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, expected(model, torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1))


def test_a_networks_version_follows_its_preprocessing():
    saved(vit())
    version = load_features("net").version
    assert load_features("net").version == version
    put("net/preprocessor_config.json", json.dumps({"size": 16, "image_mean": [0] * 3, "image_std": [1] * 3}))
    assert load_features("net").version != version


def test_a_model_that_takes_no_images_or_lacks_weights_is_refused():
    saved(transformers.BertModel(transformers.BertConfig(**TOWERS["text_config"])))
    with pytest.raises(HfgenError, match="Cannot use net as a feature network"):
        load_features("net")
    config = saved(vit()).config
    config.architectures = ["ViTForImageClassification"]
    config.save_pretrained("net")
    with pytest.raises(HfgenError, match="its weights lack classifier"):
        load_features("net")


def test_inception_gives_pooled_features_and_logits_without_their_bias(fashion, monkeypatch):
    """With random weights in place of the download."""
    module = import_torch_fidelity().feature_extractor_inceptionv3
    monkeypatch.setattr(module, "load_state_dict_from_url", lambda *_, **__: {})
    monkeypatch.setattr(module.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
    network = load_features("inception").eval()
    vectors, logits = network.extract(fashion[0][:2], CPU)
    assert vectors.shape == (2, 2048) and vectors.any()
    torch.testing.assert_close(vectors @ network.network.fc.weight.T, logits, atol=0, rtol=0.05)


@pytest.mark.parametrize(("name", "package"), [("inception", "torch_fidelity"), ("dinov2-small", "transformers")])
def test_a_missing_package_is_named(name, package, monkeypatch):
    for module in (package, "torch_fidelity.feature_extractor_inceptionv3"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(HfgenError, match=f"pip install {package.replace('_', '-')}"):
        load_features(name)
