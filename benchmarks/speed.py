"""Time hfgen beside a stock Diffusers loop: python benchmarks/speed.py [SHAPE ...] [--batch N] [key=value ...]

hfgen runs through `hfgen.train`, with its data loader, augmentation, logging and EMA; settings given here are passed on
to it. Diffusers trains a `UNet2DModel` of the same shape as its example does (AdamW, clipping, `EMAModel`), on a
batch that is already on the device. Every contender has a process of its own and an empty compiler cache; with --warm,
it runs twice, and the second run counts. So short a run never compiles by itself: pass train.compile=true for that.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import EDMEulerScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from torch._subclasses import FakeTensorMode
from torch.autograd import DeviceType
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import hfgen
from hfgen.diffusion.edm import EDM
from hfgen.method import Progress
from hfgen.runtime.hardware import device_name, peak_memory

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
WARM_UP, PROFILED, CALLS = 5, 2, 35
KERNELS = {
    "convolutions and products": ("conv", "gemm", "mm", "cutlass", "xmma", "nvjet", "grad_engine"),
    "attention": ("attention", "flash", "fmha"),
    "norms": ("norm", "triton_red", "triton_per"),
    "optimiser and EMA": ("adam", "foreach", "multi_tensor"),
}


class Shape(NamedTuple):
    arch: str
    side: int
    channels: int
    channel_mult: list[int]
    num_blocks: int
    attn_resolutions: list[int]
    batch: int
    colours: int = 3
    dropout: float = 0.05

    def architecture(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if key not in ("side", "batch", "colours")}


SHAPES = {
    "small": Shape("ddpmpp", 32, 32, [1, 2, 2], 1, [], 32),
    "cifar10": Shape("ddpmpp", 32, 128, [2, 2, 2], 4, [16], 256),
    "adm64": Shape("adm", 64, 192, [1, 2, 3, 4], 3, [32, 16, 8], 64),
    "unet256": Shape("ddpmpp", 256, 128, [1, 1, 2, 2, 4, 4], 2, [16], 16),
}


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.time()


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU)


def seconds(work: Callable[[], object]) -> float:
    """Of the second call."""
    work()
    start = now()
    work()
    return now() - start


class Timer:
    """Called before each step: it waits out a warm-up, times `steps` steps, and then profiles a few more."""

    def __init__(self, steps: int) -> None:
        self.steps, self.total = steps, WARM_UP + steps + PROFILED + 1
        self.profile = torch.profiler.profile()
        self.results: dict[str, Any] = {}

    def __call__(self, step: int) -> None:
        if step == WARM_UP:
            self.results["ready"] = now()
        elif step == WARM_UP + self.steps:
            self.results["step"] = (now() - self.results["ready"]) / self.steps
            self.results["peak"] = peak_memory(DEVICE)
            self.profile.start()
        elif step == self.total - 1:
            now()
            self.profile.stop()
            self.results["shares"] = self._shares()

    def _shares(self) -> dict[str, float]:
        spent: Counter[str] = Counter()
        for event in self.profile.key_averages():
            if (event.device_type == DeviceType.CUDA) == ON_GPU:
                kind = next(
                    (kind for kind, marks in KERNELS.items() if any(m in event.key.lower() for m in marks)), "rest"
                )
                spent[kind] += event.self_device_time_total if ON_GPU else event.self_cpu_time_total
        return {kind: amount / spent.total() for kind, amount in spent.most_common()}


def run_hfgen(shape: Shape, timer: Timer, settings: list[str]) -> float:
    """Train under `timer`, and return the seconds that sampling one batch takes."""

    class Timed(EDM):
        def before_step(self, progress: Progress) -> None:
            timer(progress.step)

    size = 512, shape.side, shape.side, shape.colours
    np.save("data.npy", np.random.default_rng(0).integers(0, 256, size, np.uint8))
    overrides = [f"model.{key}={value}" for key, value in shape.architecture().items()]
    overrides += ["data.source=data.npy", f"data.channels={shape.colours}"]
    overrides += [f"train.batch_size={shape.batch}", f"train.steps={timer.total}"]
    folder = hfgen.train(
        Timed,
        "ffhq64",
        [*overrides, "data.resolution=null", "train.micro_batch=null", "log.preview_every=0", *settings],
    )
    pipe = hfgen.AutoPipeline.from_pretrained(folder).to(DEVICE)
    timer.results["parameters"] = pipe.unet.num_parameters()
    pipe.set_progress_bar_config(disable=True)
    with pipe.accelerated():
        return seconds(lambda: pipe(shape.batch, num_inference_steps=(CALLS + 1) // 2, output_type="raw"))


def run_diffusers(shape: Shape, timer: Timer, compiles: bool) -> float:
    attends = [shape.side >> level in shape.attn_resolutions for level in range(len(shape.channel_mult))]
    unet = UNet2DModel(
        in_channels=shape.colours,
        out_channels=shape.colours,
        block_out_channels=[shape.channels * mult for mult in shape.channel_mult],
        layers_per_block=shape.num_blocks,
        down_block_types=["AttnDownBlock2D" if attention else "ResnetDownsampleBlock2D" for attention in attends],
        up_block_types=["AttnUpBlock2D" if attention else "ResnetUpsampleBlock2D" for attention in reversed(attends)],
        downsample_type="resnet",
        upsample_type="resnet",
        attention_head_dim=64 if shape.arch == "adm" else None,
        resnet_time_scale_shift="scale_shift" if shape.arch == "adm" else "default",
        dropout=shape.dropout,
    ).to(DEVICE)
    timer.results["parameters"] = unet.num_parameters()
    optimizer, average = torch.optim.AdamW(unet.parameters(), 1e-4), EMAModel(unet.parameters())
    clean = torch.rand(shape.batch, shape.colours, shape.side, shape.side, device=DEVICE) * 2 - 1
    torch.backends.cudnn.benchmark = True
    network = torch.compile(unet.to(memory_format=torch.channels_last)) if compiles else unet
    for step in range(timer.total):
        timer(step)
        noise, times = torch.randn_like(clean), torch.rand(shape.batch, device=DEVICE)
        with autocast():
            predicted = network(clean + times[:, None, None, None] * noise, times).sample
        (predicted.float() - noise).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.step(unet.parameters())

    def sample() -> None:
        x, scheduler = torch.randn_like(clean), EDMEulerScheduler()
        scheduler.set_timesteps(CALLS, DEVICE)
        for t in scheduler.timesteps:
            x = scheduler.step(network(scheduler.scale_model_input(x, t), t).sample, t, x).prev_sample

    unet.eval()
    with torch.no_grad(), autocast():
        return seconds(sample)


def training_flops(shape: Shape) -> float:
    """Of the convolutions and matrix products in one image's forward and backward pass."""
    with FakeTensorMode(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        unet = hfgen.EDMUNet(sample_size=shape.side, in_channels=shape.colours, **shape.architecture())
        unet(torch.zeros(1, shape.colours, shape.side, shape.side), torch.zeros(1)).sample.sum().backward()
    return counter.get_total_flops()


def matrix_rate() -> float:
    side = 8192 if ON_GPU else 2048
    a = torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16 if ON_GPU else torch.float32)
    return 10 * 2 * side**3 / seconds(lambda: [(a @ a).shape for _ in range(10)])


def measure(contender: str, name: str, options: argparse.Namespace, settings: list[str]) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).resolve()), name, *settings, "--one", contender]
    command += ["--steps", str(options.steps), "--batch", str(options.batch)]
    command += ["--channels", str(options.channels), "--dropout", str(options.dropout)]
    with tempfile.TemporaryDirectory() as scratch:
        caches = {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor", "TRITON_CACHE_DIR": f"{scratch}/triton"}
        for _ in range(1 + options.warm):
            start, folder = time.time(), tempfile.mkdtemp(dir=scratch)
            done = subprocess.run(command, cwd=folder, env=os.environ | caches, capture_output=True, text=True)
    if done.returncode:
        return {"failure": done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"}
    results = json.loads(done.stdout.splitlines()[-1])
    return results | {"start": results["ready"] - start}


def median_row(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    if failed := [row for row in rows if "failure" in row]:
        return failed[0]
    return rows[0] | {key: median(row[key] for row in rows) for key in ("step", "sampling", "peak", "start")}


def report(name: str, shape: Shape, rows: dict[str, dict[str, Any]], rate: float) -> None:
    flops, own = training_flops(shape), rows["hfgen"].get("step", float("nan"))
    print(f"\n{name}, batch {shape.batch}, {flops / 1e9:.1f} GFLOP an image")
    print(f"  {'':<20}{'train/s':>9}{'hfgen ×':>9}{'of rate':>9}{'sample/s':>10}{'peak GiB':>10}{'start s':>9}")
    for contender, row in rows.items():
        if "failure" in row:
            print(f"  {contender:<20}failed: {row['failure']}")
            continue
        speed, sampling = shape.batch / row["step"], shape.batch / row["sampling"]
        figures = f"{speed:>9,.1f}{row['step'] / own:>9.2f}{speed * flops / rate:>9.0%}{sampling:>10,.1f}"
        print(f"  {contender:<20}{figures}{row['peak'] / 2**30:>10.2f}{row['start']:>9.1f}")
        shares = ", ".join(f"{kind} {share:.0%}" for kind, share in row["shares"].items())
        print(f"  {'':<4}{row['parameters']:,} parameters; {shares}")
    if "failure" in (ours := rows["hfgen"]):
        sys.exit(ours["failure"])
    peers = [f"; {row['step'] / own:.2f} times {peer}" for peer, row in list(rows.items())[1:] if "step" in row]
    speeds = (
        f"Trains {shape.batch / own:,.1f} images/s{''.join(peers)}. Samples {shape.batch / ours['sampling']:,.1f}/s"
    )
    print(f"{speeds}. Peak {ours['peak'] / 2**30:.1f} GiB. {ours['start']:.0f} s from launch to full speed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="SHAPE|key=value", help=f"shapes: {', '.join(SHAPES)}")
    parser.add_argument("--batch", type=int, default=0, help="default: the shape's")
    parser.add_argument("--channels", type=int, default=3, help="of the images")
    parser.add_argument("--dropout", type=float, default=0.05)
    parser.add_argument("--steps", type=int, default=30, help="timed steps")
    parser.add_argument("--against", nargs="*", default=["eager", "compiled"], choices=["eager", "compiled"])
    parser.add_argument("--rounds", type=int, default=1, help="take turns this often, and report the medians")
    parser.add_argument("--warm", action="store_true", help="measure with the caches of an earlier launch")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    settings = [word for word in options.words if "=" in word]
    names = [word for word in options.words if "=" not in word] or ["cifar10" if ON_GPU else "small"]
    stated = {"colours": options.channels, "dropout": options.dropout}
    shapes = {name: SHAPES[name]._replace(batch=options.batch or SHAPES[name].batch, **stated) for name in names}
    if options.one:
        timer, (shape,) = Timer(options.steps), shapes.values()
        is_ours, compiles = options.one == "hfgen", options.one.endswith("compiled")
        sampling = run_hfgen(shape, timer, settings) if is_ours else run_diffusers(shape, timer, compiles)
        print(json.dumps(timer.results | {"sampling": sampling}))
        return
    rate = matrix_rate()
    print(f"{device_name(DEVICE)}, torch {torch.__version__}: {rate / 1e12:.2f} TFLOP/s in a large matrix product")
    for name, shape in shapes.items():
        contenders = ["hfgen", *(f"Diffusers, {mode}" for mode in options.against)]
        rounds = [
            [measure(contender, name, options, settings) for contender in contenders] for _ in range(options.rounds)
        ]
        report(name, shape, dict(zip(contenders, map(median_row, zip(*rounds, strict=True)), strict=True)), rate)


if __name__ == "__main__":
    main()
