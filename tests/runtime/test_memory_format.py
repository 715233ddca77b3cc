"""Convolutions are much slower when their input is not channels-last, and nothing says so."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hfgen
from hfgen.training.trainer import Trainer
from support import runs

UNET = {"model.channels": 8, "model.channel_mult": [1, 2], "model.num_blocks": 1, "model.attn_resolutions": [4]}
NETWORKS = {
    **{arch: ("edm", UNET | {"model.arch": arch}) for arch in ("ddpmpp", "ncsnpp", "adm")},
    **{method: (method, {}) for method in ("edm2", "stylegan2", "stylenerf")},
    "flow": ("flow", UNET | {"model.arch": "edm2"}),
}


class Layouts(TorchDispatchMode):
    """The convolutions of feature maps, by whether they ran channels-last. Images have at most 5 channels."""

    def __init__(self):
        super().__init__()
        self.shapes = {True: [], False: []}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if operator is torch.ops.aten.convolution.default and result.shape[1] > 5:
            x = arguments[0]
            inputs = [x] if x.shape[1] > 5 else []
            is_last = all(tensor.stride(1) == 1 for tensor in (result, *inputs))
            self.shapes[is_last].append((list(x.shape), list(result.shape)))
        return result

    def assert_all_channels_last(self):
        assert self.shapes[True] and not self.shapes[False]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("network", NETWORKS)
def test_every_network_trains_and_samples_channels_last(network, channels, monkeypatch):
    (method, changes), step, training = NETWORKS[network], Trainer.step, Layouts()

    def watched(*arguments):
        with training:
            return step(*arguments)

    monkeypatch.setattr(Trainer, "step", watched)
    settings = {"data.source": "builtin:fashion", "data.channels": channels, "data.subset": 16, "run.dir": "run"}
    settings |= {"train.steps": 1, "train.batch_size": 4, "log.preview_every": 0, "log.trackers": []}
    settings |= {"method.growth": [0, 0], "discriminator.channel_max": 8} if method == "stylenerf" else {}
    pipe = hfgen.AutoPipeline.from_pretrained(hfgen.train(method, runs.tiny_config(method), settings | changes))
    training.assert_all_channels_last()
    with pipe.accelerated(), Layouts() as sampling:
        runs.draw(pipe)
    sampling.assert_all_channels_last()
