"""Time the GANs: python benchmarks/gans.py [CASE ...] [key=value ...]

Training runs through `hfgen.train` with augmentation, both regularisers and EMA, on noise for data. A figure
covers two cycles of 16 steps, after three. On a CPU, `small` is the default, and the others are slow.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import hfgen
from hfgen.method import Progress
from hfgen.registry import find_method
from hfgen.runtime.hardware import device_name, peak_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CYCLE, WARM_UP, TIMED = 16, 3, 2
WHOLE = ["train.batch_size=64", "train.micro_batch=64"]
TRAINING = {
    "small": ("stylegan2", "quickstart", 32, ["method.augment=ada", "method.pl_weight=2"]),
    "stylegan2-32": ("stylegan2", "paper512", 32, [*WHOLE, "model.mapping_layers=2"]),
    "stylegan2-256": ("stylegan2", "paper256", 256, WHOLE),
    "stylenerf-256": ("stylenerf", "ffhq256", 256, ["method.growth=0,0"]),
}


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def training(case: str, settings: list[str]) -> None:
    name, config, side, own = TRAINING[case]
    marks: list[tuple[float, int]] = []

    class Timed(find_method(name)):  # type: ignore[misc]
        def before_step(self, progress: Progress) -> None:
            super().before_step(progress)
            if progress.step in (CYCLE * WARM_UP, CYCLE * (WARM_UP + TIMED)):
                marks.append((now(), progress.samples))

    with tempfile.TemporaryDirectory() as scratch:
        np.save(
            data := Path(scratch, "data.npy"), np.random.default_rng(0).integers(0, 256, (256, side, side, 3), np.uint8)
        )
        run = [f"run.dir={scratch}/run", f"data.source={data}", f"train.steps={CYCLE * (WARM_UP + TIMED) + 1}"]
        hfgen.train(Timed, config, [*run, "log.preview_every=0", *own, *settings])
    (began, first), (ended, last) = marks
    print(
        f"{case}: {1000 * (ended - began) / (last - first):.2f} s per kimg, peak {peak_memory(DEVICE) / 2**30:.2f} GiB"
    )


def frames(count: int) -> None:
    figures = []
    for side in (256, 512, 1024):
        pipe = hfgen.StyleNeRFPipeline(hfgen.StyleNeRFGenerator(side).eval()).to(DEVICE)
        ws, times = pipe.styles(), []
        with pipe.accelerated():
            for yaw in torch.linspace(-0.3, 0.3, 3 + count):
                pipe(ws=ws, yaw=yaw, output_type="raw")
                times.append(now())
        figures.append(f"{1000 * (times[-1] - times[2]) / count:.1f} ms at {side} px")
    print(f"A frame of stylenerf: {', '.join(figures)}")


def main() -> None:
    settings = [word for word in sys.argv[1:] if "=" in word]
    default = ["small"] if DEVICE.type == "cpu" else [*list(TRAINING)[1:], "frames"]
    print(f"{device_name(DEVICE)}, torch {torch.__version__}")
    for case in [word for word in sys.argv[1:] if word not in settings] or default:
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        if case == "frames":
            frames(2 if DEVICE.type == "cpu" else 50)
        else:
            training(case, settings)


if __name__ == "__main__":
    main()
