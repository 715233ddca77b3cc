"""A method from outside the package with all that EDM lacks: two optimisers, lazy phases, a second derivative, a
frozen network and a statistic shared between processes. Run as a script, it trains."""

import sys

import torch
import torch.nn.functional as F
from diffusers import DiffusionPipeline
from torch import nn

import hfgen

SETTINGS = {
    "data.source": "builtin:fashion",
    "data.resolution": 4,
    "optim.eps": 1e-3,
    "optim.lr": 1e-2,
    "train.batch_size": 8,
    "train.steps": 6,
    "train.threads": 1,
    "log.every": 2,
    "log.trackers": [],
}


class EmptyPipeline(DiffusionPipeline):
    def __init__(self, note="nothing to sample"):
        super().__init__()
        self.register_to_config(note=note)


class ToyGAN(hfgen.Method):
    name = "toy"
    averaged = ("generator",)
    frozen = ("features",)

    def __init__(self, settings, data):
        super().__init__(settings, data)
        self.generator = nn.Linear(4, 16)
        self.features = nn.Linear(16, 16)
        self.critic = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 1))
        self.register_buffer("brightness", torch.tensor(0.0))
        self.seen = []

    def phases(self):
        generator = hfgen.Optimizer("generator", [self.generator], self.settings.optim)
        critic = hfgen.Optimizer("critic", [self.critic], self.settings.optim)
        return [
            hfgen.Phase("generator", self.generator_loss, [generator], dense=True),
            hfgen.Phase("critic", self.critic_loss, [critic], dense=True),
            hfgen.Phase("r1", self.penalty, [critic], every=4),
        ]

    def score(self, x):
        return self.critic(self.features(x.flatten(1)))

    def generator_loss(self, batch):
        return F.softplus(-self.score(self.generator(batch.random.normal(4)))).mean()

    def critic_loss(self, batch):
        self.seen.append(batch.samples.mean())
        fake = self.generator(batch.random.normal(4))
        return (F.softplus(self.score(fake)) + F.softplus(-self.score(batch.samples))).mean()

    def penalty(self, batch):
        x = batch.samples.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.score(x).sum(), x, create_graph=True)
        return slope.square().sum() / len(x)

    def after_step(self, progress):
        self.brightness += self.mean_across_processes(torch.stack(self.seen).mean())
        self.seen.clear()

    def pipeline(self, networks):
        return EmptyPipeline()


if __name__ == "__main__":
    hfgen.train(ToyGAN, overrides=SETTINGS | dict(argument.split("=") for argument in sys.argv[1:]))
