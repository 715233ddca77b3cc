"""A method of your own: an unconditional DDPM (Ho et al. 2020) on Diffusers' UNet2DModel and DDIMPipeline.

accelerate launch examples/ddpm.py data.source=builtin:fashion hub.repo_id=me/ddpm
"""

from typing import Any

from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from torch import Tensor

import hfgen


class UNetSettings(hfgen.Section):
    channels: int = 32
    """The U-Net's base width, a multiple of 8."""


class DDPMSettings(hfgen.Settings):
    model: UNetSettings = UNetSettings()
    train: hfgen.TrainSettings = hfgen.TrainSettings(batch_size=32, steps=2000)


class DDPM(hfgen.Method):
    name = "ddpm"
    schema = DDPMSettings
    averaged = ("unet",)

    def __init__(self, settings: DDPMSettings, data: hfgen.DataInfo) -> None:
        super().__init__(settings, data)
        channels, height, width = data.shape
        self.scheduler = DDIMScheduler(prediction_type="v_prediction")
        self.unet = UNet2DModel(
            sample_size=(height, width),
            in_channels=channels,
            out_channels=channels,
            block_out_channels=(settings.model.channels, 2 * settings.model.channels),
            down_block_types=("DownBlock2D",) * 2,
            up_block_types=("UpBlock2D",) * 2,
            layers_per_block=1,
            norm_num_groups=4,
        )

    def phases(self) -> list[hfgen.Phase]:
        return [hfgen.Phase("denoise", self.loss, [hfgen.Optimizer("unet", [self.unet], self.settings.optim)])]

    def loss(self, batch: hfgen.Batch) -> Tensor:
        clean, _, random = batch
        noise, t = random.normal(*clean.shape[1:]), (len(self.scheduler) * random.uniform()).long()
        predicted = self.unet(self.scheduler.add_noise(clean, noise, t), t).sample
        return (predicted - self.scheduler.get_velocity(clean, noise, t)).square().mean()

    def pipeline(self, networks: dict[str, Any]) -> DDIMPipeline:
        return DDIMPipeline(networks["unet"], self.scheduler)


if __name__ == "__main__":
    hfgen.train_script(DDPM)
