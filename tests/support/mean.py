"""A user's script with its own network and pipeline. The pipeline has, by chance, the name of one of hfgen's."""

import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import ConfigMixin, register_to_config

import hfgen


class Offset(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, size=1):
        super().__init__()
        self.value = torch.nn.Parameter(torch.zeros(size))


class FlowPipeline(hfgen.ImagePipeline):
    num_classes, latent_shape = 0, (1, 4, 4)

    def __init__(self, offset):
        super().__init__()
        self.register_modules(offset=offset)

    def pixels(self, labels, generators):
        return (127.5 * (self.offset.value + 1)).round().byte().expand(len(generators), 4, 4, 1).numpy()


class Mean(hfgen.Method):
    def __init__(self, settings, data):
        super().__init__(settings, data)
        self.offset = Offset()

    def phases(self):
        return [hfgen.Phase("fit", self.loss, [hfgen.Optimizer("offset", [self.offset], self.settings.optim)])]

    def loss(self, batch):
        return (self.offset.value - batch.samples).square().mean()

    def pipeline(self, networks):
        return FlowPipeline(networks["offset"])


if __name__ == "__main__":
    hfgen.train_script(Mean)
