"""What the pipelines of diffusion and flow models share."""

from hfgen.pipelines.image import ImagePipeline


class BackbonePipeline(ImagePipeline):
    """One network, which is called `unet` whatever its architecture, in pixels or in the latents of `vae`."""

    model_cpu_offload_seq = "unet->vae"
    _optional_components = ["vae"]

    @property
    def num_classes(self) -> int:
        return self.unet.config.num_classes

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self.unet.sample_shape
