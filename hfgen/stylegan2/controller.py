"""The augmentation of the discriminator's input, and the controller that adapts its strength."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hfgen.runtime.randomness import SampleRandom
from hfgen.stylegan2.ada import PIPELINES, Augmentation
from hfgen.stylegan2.networks.tally import Tally
from hfgen.stylegan2.settings import AdversarialSettings

INTERVAL = 4
"""Steps between two adjustments."""


class AdaptiveAugmentation(nn.Module):
    p: Tensor
    overfitting: Tensor
    """The sum, over the steps since the last adjustment, of the real images' mean sign of the logit."""

    def __init__(self, settings: AdversarialSettings, batch_size: int) -> None:
        super().__init__()
        adapts = settings.augment == "ada"
        self.transforms = PIPELINES[settings.transforms] if settings.augment else ()
        self.target, self.signs = settings.ada_target, Tally()
        self.stride = INTERVAL * batch_size / (1000 * settings.ada_kimg) if adapts else 0
        self.register_buffer("p", torch.tensor(0.0 if adapts else float(settings.augment)))
        self.register_buffer("overfitting", torch.zeros(()))

    def forward(self, images: Tensor, random: SampleRandom) -> Tensor:
        return (
            Augmentation.draw(random, self.p, self.transforms, images.shape[1:])(images) if self.transforms else images
        )

    def adapt(self, step: int, mean_across_processes: Callable[[Tensor], Tensor]) -> None:
        """p rises while the discriminator is surer of the real images than the target, and falls otherwise."""
        self.overfitting += self.signs.take(mean_across_processes, torch.full_like(self.p, self.target))
        if (step + 1) % INTERVAL == 0:
            self.p.add_((self.overfitting / INTERVAL - self.target).sign(), alpha=self.stride).clamp_(0, 1)
            self.overfitting.zero_()
