"""`Pipeline.accelerated`, and the precision of scores."""

import gc
from pathlib import Path

import pytest
import torch

import hfgen
from hfgen.runtime import kernels
from hfgen.runtime.precision import to_memory_format
from support import gpu_runs, reference
from support import simulated_device as sim

pytestmark = pytest.mark.devices("h100")


def sampler(name):
    pipe = reference.pipeline(name).to("sim")
    pipe.register_to_config(guidable=True)
    to_memory_format(pipe.unet)  # as `accelerated` does, which changes the rounding

    def sample(size):
        options = {"num_inference_steps": 2, "guidance_scale": 1.5, "output_type": "raw"}
        with kernels.allowed(False):
            return pipe(size, generator=torch.Generator().manual_seed(size), **options).images.cpu()

    return pipe, sample


def warnings():
    return [line for line in Path("output.txt").read_text().splitlines() if "unavailable" in line]


@pytest.mark.parametrize("name", ["ddpmpp_edm", "edm2"])
def test_a_replayed_sampler_gives_the_same_images_and_leaves_nothing_behind(device, name):
    gc.disable()
    pipe, sample = sampler(name)
    plain = [sample(size) for size in (2, 1, 2)]
    with pipe.accelerated("fp32"):
        torch.testing.assert_close([sample(size) for size in (2, 1, 2)], plain, rtol=1e-4, atol=1e-4)
        with gpu_runs.watching() as seen:
            sample(1)
        assert "convolution" in gpu_runs.names(seen.replayed) - gpu_runs.names(seen.launches)
    assert "forward" not in vars(pipe.unet) and sim.live_graphs() == 0 and not warnings()


@pytest.mark.parametrize("fault", ["wrong precision", "wrong graph", "failed capture"])
def test_a_faulty_piece_is_dropped_before_it_spoils_an_image(device, fault):
    pipe, sample = sampler("ddpmpp_edm")
    plain = sample(2)

    def spoil(module, inputs, output):
        if fault == "failed capture" and sim.is_capturing():
            raise RuntimeError("operation failed due to a previous error during capture")
        return 2 * output if sim.is_capturing() or torch.is_autocast_enabled("sim") else output

    pipe.unet.head.register_forward_hook(spoil)
    if fault == "wrong precision":
        sim.is_capturing = lambda: False
    with pipe.accelerated("auto" if fault == "wrong precision" else "fp32"):
        torch.testing.assert_close([sample(2), sample(2)], [plain, plain], rtol=1e-4, atol=1e-4)
    assert len(warnings()) == 1, warnings()


@pytest.mark.devices("h100", "t4")
def test_scores_run_in_float32_whatever_surrounds_them(device):
    seen = set()

    class Watching(hfgen.FeatureNetwork):
        def forward(self, images):
            seen.add((torch.is_autocast_enabled("sim"), torch.backends.cudnn.conv.fp32_precision))
            return hfgen.Features(images.flatten(1)[:, :8].float())

    folder = gpu_runs.train("stylegan2", "run", gpu_runs.PLAIN, {"train.steps": 1})
    options = {"num": 8, "batch_size": 4, "overrides": {"data.subset": 16}}
    pipe = hfgen.AutoPipeline.from_pretrained(folder)
    exact = hfgen.evaluate(pipe, "builtin:fashion", "ppl", "pixels", device="cpu", **options).scores["ppl"]
    torch.backends.fp32_precision = "tf32"
    with pipe.to("sim").accelerated(), torch.autocast("sim", torch.float16):
        found = hfgen.evaluate(pipe, "builtin:fashion", "ppl", "pixels", **options).scores["ppl"]
        hfgen.evaluate(pipe, "builtin:fashion", "fd", Watching(), **options)
    assert found == pytest.approx(exact, rel=0.02) and seen == {(False, "ieee")}
