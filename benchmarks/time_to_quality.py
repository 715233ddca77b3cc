"""How soon EDM reaches the quality of hfgen 0.1.0's: python benchmarks/time_to_quality.py [--data SOURCE] [--minutes M]

It trains that release (from git), a stock Diffusers loop and this checkout, one after another on the same cores. Each
point is a run of its own, with a schedule that ends there. On the built-in data, hfgen runs its quickstart, and quality
is the Fréchet distance in a classifier of the data. On any other, it sizes itself, and quality is KID in --features.
Every run keeps its samples in a .npz file, and the same command resumes.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from compare import Classifier
from diffusers import DDIMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

import hfgen
from hfgen.config.settings import DataSettings
from hfgen.data.dataset import Dataset
from hfgen.data.loader import Loader
from hfgen.data.opening import data_settings, open_dataset
from hfgen.evaluation.evaluator import Evaluator
from hfgen.evaluation.features import load_features
from hfgen.pipelines import sampling
from hfgen.pipelines.drawing import from_bytes, to_bytes
from hfgen.runtime.hardware import device_name, inference_world

ROOT, RELEASE, BUILT_IN = Path(__file__).resolve().parents[1], "f866630", "builtin:fashion"
Samples = dict[str, Any]
Curve = list[tuple[float, float]]


def run_hfgen(code: Path, folder: Path, seconds: float, options: argparse.Namespace, device: torch.device) -> Samples:
    settings = [f"run.dir={folder}", f"train.minutes={seconds / 60}", f"run.seed={options.seed}"]
    settings += [] if options.data == BUILT_IN else [f"data.source={options.data}"]
    environment = os.environ | {"PYTHONPATH": str(code)}
    subprocess.run([sys.executable, "-P", "-m", "hfgen", "train", "edm", *settings], env=environment, check=True)
    pipe = hfgen.AutoPipeline.from_pretrained(folder).to(device)
    batches = list(sampling.generate(pipe, options.num, 0, range(pipe.num_classes), sampling.default_batch_size(pipe)))
    labels = [label for batch in batches for label in batch.labels or ()]
    return {"images": np.concatenate([batch.images for batch in batches]), "labels": np.array(labels)}


def run_diffusers(dataset: Dataset, seconds: float, options: argparse.Namespace, device: torch.device) -> Samples:
    """As Diffusers' example trains a DDPM, with a network and a rate for the device, and with 50 DDIM steps."""
    torch.manual_seed(options.seed)
    shape, classes = dataset.info.shape, dataset.info.num_classes
    width, batch_size, rate = (16, 32, 3e-3) if device.type == "cpu" else (64, 256, 5e-4)
    blocks = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3, "layers_per_block": 1}
    sizes = {"block_out_channels": [width, 2 * width, 2 * width], "norm_num_groups": width // 4}
    unet = UNet2DModel(shape[1:], shape[0], shape[0], num_class_embeds=classes or None, **blocks, **sizes).to(device)
    scheduler, optimizer = DDIMScheduler(), torch.optim.AdamW(unet.parameters(), rate)
    average = EMAModel(unet.parameters(), use_ema_warmup=True, power=0.75)
    with Loader(dataset, options.seed, batch_size) as loader:
        start = time.monotonic()
        for local in loader:
            if (done := (time.monotonic() - start) / seconds) >= 1:
                break
            optimizer.param_groups[0]["lr"] = rate * min(done / 0.03, (1 + math.cos(math.pi * done)) / 2)
            clean = from_bytes(torch.from_numpy(local.samples)).to(device)
            labels = torch.from_numpy(local.labels).to(device) if classes else None
            noise, timesteps = torch.randn_like(clean), torch.randint(1000, (len(clean),), device=device)
            F.mse_loss(unet(scheduler.add_noise(clean, noise, timesteps), timesteps, labels).sample, noise).backward()
            torch.nn.utils.clip_grad_norm_(unet.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            average.step(unet.parameters())
    average.copy_to(unet.parameters())
    unet.eval().requires_grad_(False)
    scheduler.set_timesteps(50)
    ids, images = torch.arange(options.num) % max(1, classes), []
    for labels in ids.to(device).split(batch_size):
        x = torch.randn(len(labels), *shape, device=device)
        for timestep in scheduler.timesteps:
            x = scheduler.step(unet(x, timestep, labels if classes else None).sample, timestep, x).prev_sample
        images.append(to_bytes(x))
    return {"images": np.concatenate(images), "labels": ids.numpy()}


def release_code(out: Path) -> Path:
    code = out / RELEASE
    if not code.exists():
        subprocess.run(["git", "-C", ROOT, "archive", "--output", out / "release.zip", RELEASE], check=True)
        shutil.unpack_archive(out / "release.zip", code)
    return code


def seconds_to(goal: float, curve: Curve) -> str:
    """Between two runs, the logarithm of the time is interpolated."""
    if curve[0][1] <= goal:
        return f"at most {curve[0][0]:.0f}"
    for (before, high), (after, low) in pairwise(curve):
        if low <= goal:
            return f"{before * (after / before) ** ((high - goal) / (high - low)):.0f}"
    return f"over {curve[-1][0]:.0f}"


def plot(curves: dict[str, Curve], metric: str, title: str, path: Path) -> None:
    figure = Figure((6, 4), dpi=100, layout="constrained")
    panel = figure.subplots()
    for (name, curve), marker in zip(curves.items(), "osD", strict=True):
        panel.plot(*zip(*curve, strict=True), marker=marker, label=name)
    panel.axhline(curves["hfgen 0.1.0"][-1][1], color="grey", linestyle=":")
    panel.set(xlabel="Seconds of training", ylabel=f"{metric} (lower is better)", yscale="log", xlim=0, title=title)
    panel.yaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter(minor_thresholds=(2, 1)))
    panel.grid(alpha=0.3, which="both")
    panel.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default=BUILT_IN, metavar="SOURCE")
    parser.add_argument("--minutes", type=float, default=3, help="of the longest runs (default: 3)")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[1 / 5, 1 / 3, 2 / 3], help="of those, for this code"
    )
    parser.add_argument("--peer-shares", type=float, nargs="*", default=[1 / 3], help="for the others, besides 1")
    parser.add_argument("--features", default="dinov2-small")
    parser.add_argument("--side", type=int, default=112, help="to which images are resized for those (default: 112)")
    parser.add_argument("--num", type=int, default=500, help="samples for each score (default: 500)")
    parser.add_argument("--seed", type=int, default=100, help="the recipes were tuned on 0 and 1 (default: 100)")
    parser.add_argument("--out", type=Path, default=Path("runs/time-to-quality"))
    options, world = parser.parse_args(), inference_world()
    out = options.out.resolve() / f"{Path(options.data.removeprefix('builtin:')).stem}-{options.seed}"
    out.mkdir(parents=True, exist_ok=True)
    dataset = open_dataset(data_settings(DataSettings, {"data.source": options.data}))
    network: Any
    if options.data == BUILT_IN:
        metric, network = "fd", Classifier(dataset)
    else:
        metric, network = "kid", load_features(options.features)
        network.side, network.version = options.side, f"{network.version} at {options.side} px"
    subset = min(dataset.info.count, 2 * options.num) if metric == "kid" else None  # KID has no bias at any size
    reference = open_dataset(data_settings(DataSettings, {"data.source": options.data, "data.subset": subset}))
    evaluator = Evaluator([metric], network, reference, world)

    peers = [*options.peer_shares, 1]
    curves: dict[str, Curve] = {}
    for name, shares in (("hfgen 0.1.0", peers), ("this code", options.shares), ("Diffusers", peers)):
        for seconds in sorted(60 * options.minutes * share for share in shares):
            folder = out / f"{name.split()[0].lower()}-{seconds:.0f}"
            if not (file := folder.with_suffix(".npz")).exists():
                if name == "Diffusers":
                    samples = run_diffusers(dataset, seconds, options, world.device)
                else:
                    code = ROOT if name == "this code" else release_code(out)
                    samples = run_hfgen(code, folder, seconds, options, world.device)
                np.savez(file, **samples)
            score = evaluator.score_batches([(0, np.load(file)["images"])]).scores[metric]
            curves.setdefault(name, []).append((seconds, score))

    whole, goal = curves["hfgen 0.1.0"][-1]
    for name, curve in curves.items():
        words, _, needed = seconds_to(goal, curve).rpartition(" ")
        scores = ", ".join(f"{score:.3g} at {seconds:.0f} s" for seconds, score in curve)
        print(f"{name:<12} {metric} {scores}. Time to {goal:.3g}: {words} {float(needed) / whole:.2f} of the release's")
    (out / "results.json").write_text(json.dumps(curves, indent=1))
    plot(curves, metric, f"{Path(options.data).name}, {device_name(world.device)}", out / "time_to_quality.png")
    print(out / "time_to_quality.png")


if __name__ == "__main__":
    main()
