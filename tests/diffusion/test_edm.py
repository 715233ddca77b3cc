import pytest
import torch

from hfgen import Batch
from hfgen.config.schema import validate
from hfgen.config.text import find_config, read_config
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.edm import EDM
from hfgen.diffusion.settings import EDMSettings
from hfgen.runtime.randomness import SampleRandom
from support import reference

SMALL = {"model.channels": 8, "model.channel_mult": [1], "model.num_blocks": 0, "model.dropout": 0}


def build(shape, classes, *layers):
    return EDM(validate(EDMSettings, *layers), DataInfo(1000, shape, tuple(map(str, range(classes)))))


@pytest.mark.parametrize(
    ("config", "classes", "arch", "fact"),
    [
        *[("cifar10", 10, arch, "cifar10-32-cond") for arch in ("ddpmpp", "ncsnpp")],
        *[("cifar10", 0, arch, "cifar10-32-uncond") for arch in ("ddpmpp", "ncsnpp")],
        *[
            (name, 0, arch, "ffhq-afhqv2-64-uncond")
            for name in ("ffhq64", "afhqv2_64")
            for arch in ("ddpmpp", "ncsnpp")
        ],
        ("imagenet64", 1000, "adm", "imagenet-64-cond"),
    ],
)
def test_recipes_have_the_published_parameter_counts(config, classes, arch, fact):
    values = read_config(find_config(config, "edm"))
    data = validate(EDMSettings, values).data
    with torch.device("meta"):
        method = build((data.channels, *data.resolution), classes, values, {"model.arch": arch})
    assert sum(p.numel() for p in method.parameters()) == reference.FACTS["parameter_counts"][f"{fact}-{arch}"]


@pytest.mark.parametrize("precond", ["vp", "ve", "edm"])
def test_an_untrained_network_has_unit_loss(precond):
    """Each loss is the squared error of F against a target of unit variance, and F starts at zero."""
    method = build((2, 4, 6), 0, SMALL, {"method.precond": precond, "method.augment": 0})
    clean = 0.5 * torch.randn(2000, 2, 4, 6, generator=torch.Generator().manual_seed(0))
    objective, logged = method.loss(Batch(clean, None, SampleRandom.at(0, torch.arange(2000))))
    assert logged["loss"].item() == pytest.approx(1, abs=0.02)
    assert objective.item() == pytest.approx(48 * logged["loss"].item())


def test_the_network_is_told_of_the_augmentation_and_sometimes_not_of_the_class():
    method = build((1, 4, 4), 3, SMALL, {"method.label_dropout": 0.25, "method.augment": 0.1})
    seen = []
    method.unet.register_forward_pre_hook(lambda _, __, keywords: seen.append(keywords), with_kwargs=True)
    method.loss(Batch(torch.zeros(4000, 1, 4, 4), torch.eye(3)[[1] * 4000], SampleRandom.at(0, torch.arange(4000))))
    labels, augment_labels = seen[0]["class_labels"], seen[0]["augment_labels"]
    assert labels.mean(0).tolist() == pytest.approx([0, 0.75, 0], abs=0.02)
    assert set(labels.unique().tolist()) == {0, 1}
    assert (augment_labels != 0).float().mean(0)[[0, 2]].tolist() == pytest.approx([0.5, 0.1], abs=0.02)


@pytest.mark.parametrize("gpu_memory", [None, 16 * 2**30])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 96, 160), (3, 27, 33), (5, 4, 4), (3, 1024, 1024)])
def test_suggested_networks_fit_their_data(shape, gpu_memory):
    with torch.device("meta"):
        method = build(shape, 2, EDM.suggest(DataInfo(1000, shape, ("a", "b")), gpu_memory))
    deepest = min(shape[1:]) / 2 ** (len(method.settings.model.channel_mult) - 1)
    assert 4 <= deepest <= 8
    assert 1 <= method.settings.train.micro_batch <= method.settings.train.batch_size
