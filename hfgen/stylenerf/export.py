"""A StyleNeRF generator as one ONNX graph, from z and a camera to the image."""

from pathlib import Path

from torch import Tensor

from hfgen.export.checking import Export
from hfgen.stylegan2.export import export_styled
from hfgen.stylenerf.networks import Scene, upsample
from hfgen.stylenerf.pipeline import StyleNeRFPipeline
from hfgen.stylenerf.rendering import Cameras


def to_onnx(pipeline: StyleNeRFPipeline, folder: Path) -> Export:
    network = pipeline.generator
    growth, noise, middle = network.growth(), network.const_noise(), pipeline.scene(pipeline.styles())
    defaults = {name: value[0] for name, value in middle.cameras._asdict().items()}
    if network.config.background == "latent":
        defaults["background"] = middle.background[0]

    def synthesise(ws: Tensor, background: Tensor = middle.background, **camera: Tensor) -> Tensor:
        images = network(Scene(ws, Cameras(**camera), background), growth, noise)
        return upsample(images, pipeline.image_shape[1] // images.shape[2])

    return export_styled(pipeline, folder, synthesise, defaults, " `yaw` and `pitch` are in radians, `fov` in degrees.")
