"""The gradient of every update of a run. As a script: gradients.py METHOD CONFIG OUT [key=value ...]"""

import os
import sys

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import hfgen


def record(method, config, settings):
    found = []

    def keep(optimizer, *_):
        found.append(torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"] if p.grad is not None]))

    with register_optimizer_step_pre_hook(keep):
        hfgen.train(method, config, settings)
    return found


if __name__ == "__main__":
    gradients = record(sys.argv[1], sys.argv[2], sys.argv[4:])
    if os.environ["RANK"] == "1":
        torch.save(gradients, sys.argv[3])
