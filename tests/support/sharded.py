"""Many runs in one launch, as a script. Its argument is a JSON list of [method, config, overrides]."""

import json
import math
import os
import signal
import sys
from pathlib import Path

import torch
from accelerate.utils import patch_environment
from torch.optim.optimizer import register_optimizer_step_post_hook

import hfgen
from hfgen.training.trainer import Trainer


class Overflowing(hfgen.Flow):
    """In the second step, the gradient of one weight is infinite, in a row that the last process keeps."""

    def before_step(self, progress):
        self.overflows = progress.step == 1

    def loss(self, batch):
        hook = self.unet.head.register_forward_hook(self.spoil)
        loss = super().loss(batch)
        hook.remove()
        return loss

    def spoil(self, layer, inputs, output):
        if self.overflows:
            layer.bias.register_hook(spoil_once(layer.bias))


def spoil_once(bias):
    def hook(gradient):
        bias._backward_hooks.clear()
        return gradient.index_fill(0, torch.tensor(len(bias) - 1), math.inf)

    return hook


class WrongInHalf(hfgen.Flow):
    """In one process only."""

    def loss(self, batch):
        return super().loss(batch) * (9 if torch.is_autocast_enabled("cpu") and os.environ["RANK"] == "1" else 1)


class FailingInHalf(hfgen.Flow):
    def loss(self, batch):
        if torch.is_autocast_enabled("cpu"):
            raise RuntimeError("no kernel for this type")
        return super().loss(batch)


class Terminated(hfgen.Flow):
    """The signal reaches only the second process."""

    def after_step(self, progress):
        if progress.step == 1 and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGTERM)


def noting_what_is_kept(step):
    """Each process writes down what share of the training state it keeps, and how many modules FSDP gathers."""

    def noting(trainer, *arguments):
        state, gradients = trainer.state, []

        def note_gradients(optimizer, *_):
            gradients.extend(parameter.grad for parameter in optimizer.param_groups[0]["params"])

        with register_optimizer_step_post_hook(note_gradients):
            metrics = step(trainer, *arguments)
        parts = state.tensors() | {"gradients": dict(enumerate(gradients))}
        shares = {
            part: sum(getattr(own, "_local_tensor", own).numel() for own in tensors.values())
            / sum(own.numel() for own in tensors.values())
            for part, tensors in parts.items()
            if part != "guards"
        }
        units = sum(isinstance(module, torch.distributed.fsdp.FSDPModule) for module in trainer.method.modules())
        Path(f"{trainer.settings.run.dir}-{trainer.world.rank}.json").write_text(json.dumps([shares, units]))
        return metrics

    return noting


if __name__ == "__main__":
    Trainer.step = noting_what_is_kept(Trainer.step)
    for method, config, overrides in json.loads(sys.argv[1]):
        with patch_environment(**{key: overrides.pop(key) for key in list(overrides) if key.isupper()}):
            try:
                hfgen.train(globals().get(method, method), config, overrides)
            except hfgen.HfgenError as error:
                print(f"{overrides['run.dir']} failed: {error}")
