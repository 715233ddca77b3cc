"""Ideal networks and tiny runs for flow matching and TBSM."""

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config

import hfgen
from hfgen.config.schema import validate
from hfgen.config.text import read_config
from hfgen.data.dataset import DataInfo
from hfgen.runtime.randomness import SampleRandom
from support.runs import ROOT

QUIET = {"run.dir": "run", "train.steps": 2, "train.batch_size": 8, "train.threads": 1, "log.every": 1}
QUIET |= {"log.preview_every": 0, "log.trackers": []}


def dotted(changes):
    return {key.replace("__", "."): value for key, value in changes.items()}


def train(method, config=None, **changes):
    return hfgen.train(method, config or ROOT / f"tests/support/tiny/{method}.yaml", QUIET | dotted(changes))


def build(kind, shape=(1, 8, 8), classes=3, **changes):
    torch.manual_seed(0)
    settings = validate(kind.schema, read_config(ROOT / f"tests/support/tiny/{kind.name}.yaml"), dotted(changes))
    return kind(settings, DataInfo(1000, shape, tuple(map(str, range(classes)))))


def batch(samples, classes=3):
    index = torch.arange(len(samples))
    return hfgen.Batch(samples, torch.eye(classes)[index % classes] if classes else None, SampleRandom.at(0, index))


def shake(network, spread=0.1):
    """Move the weights away from a start at which the output is zero."""
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        weight.data += spread * torch.randn(weight.shape, generator=generator)
    return network


def energy_distance(a, b):
    """D² between two sets of vectors, without the diagonals."""
    return (2 * torch.cdist(a, b).mean() - torch.pdist(a).mean() - torch.pdist(b).mean()).item()


def best_clean(x, t, std, mean=0.0, noise=1.0):
    """E[data | x_t] for data N(mean, std²)."""
    return mean + (1 - t) * std**2 * (x - (1 - t) * mean) / ((1 - t) ** 2 * std**2 + (t * noise) ** 2)


class Ideal(ModelMixin, ConfigMixin):
    """The best network for data N(m, std²), where m is the class's id plus 1, or 0 without a class."""

    sample_shape = (1, 2, 2)

    @register_to_config
    def __init__(self, std, prediction_type="velocity", data_time=0, time_scale=1.0, noise_scale=1.0, num_classes=2):
        super().__init__()
        self.means = torch.nn.Parameter(1.0 + torch.arange(num_classes))
        self.times = []

    def forward(self, x, time, class_labels, return_dict):
        config, time = self.config, time.reshape(-1, 1, 1, 1) / self.config.time_scale
        t = 1 - time if config.data_time else time
        self.times.append(round(t.flatten()[0].item(), 4))
        mean = 0 if class_labels is None else (class_labels @ self.means)[:, None, None, None]
        clean = best_clean(x, t, config.std, mean, config.noise_scale)
        noise = (x - (1 - t) * clean) / t
        return (clean if config.prediction_type == "sample" else clean - noise if config.data_time else noise - clean,)
