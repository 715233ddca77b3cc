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
