"""Measure motion prediction: python benchmarks/motion.py [latency] [multimodal] [step] [walks] [--model MODEL] ...

latency     50 futures of one clip, from the networks of each shipped config or from MODEL, once they are loaded
multimodal  the time and the peak memory of the multimodal ground truth, in a process of its own
step        one training step of the paper's diffusion stage; it is meant for a GPU, and --small shrinks it for a CPU
walks       10-second futures by MODEL, from the middle of each test clip of --data where it moves at over 0.5 m/s
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

import hfgen
from hfgen.belfusion.data import walkers
from hfgen.belfusion.data.dataset import open_motion
from hfgen.belfusion.data.rigs import feet
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.belfusion.method import BeLFusion
from hfgen.belfusion.metrics import foot_slide, speeds
from hfgen.config.schema import validate
from hfgen.config.text import Values, find_config, read_config
from hfgen.runtime.hardware import inference_world

PARTS = ("latency", "multimodal", "step", "walks")


def untrained(config: str) -> BeLFusion:
    """A config's networks, on the walkers' skeleton."""
    values = read_config(find_config(config, "belfusion")) | {"data.source": walkers.SOURCE}
    settings = validate(BeLFusion.schema, values)
    return BeLFusion(settings, open_motion(settings.data).info)


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def latency(model: str | None, device: torch.device) -> None:
    pipelines = {model: hfgen.AutoPipeline.from_pretrained(model)} if model else {}
    for config in () if model else ("cmu_small", "h36m"):
        method = untrained(config)
        pipelines[config] = method.pipeline(dict(method.named_children()))
    for name, pipeline in pipelines.items():
        observed = np.random.default_rng(0).normal(0, 0.1, (pipeline.format.observed_frames, pipeline.format.joints, 3))
        for steps in (None, 1):
            call = partial(pipeline.to(device), observed, 50, num_inference_steps=steps)
            print(f"latency     {name}, {steps or 'all'} steps: {median_seconds(call, 3):.3f} s")


def build_sets(source: Path, threshold: float) -> str:
    start = time.perf_counter()
    dataset = open_motion(MotionDataSettings(source=str(source), multimodal_futures=50, multimodal_threshold=threshold))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{dataset.info.count:,} windows: {time.perf_counter() - start:.0f} s, peak {peak / 1e9:.2f} GB"


def multimodal(windows: int) -> None:
    """At the larger threshold every window is in every set, which is the worst case."""
    clips = walkers.clips()
    positions = np.resize(np.concatenate([clip.positions for clip in clips]), (windows + 74, 20, 3))
    with tempfile.TemporaryDirectory() as scratch:
        assert clips[0].skeleton is not None
        np.savez(source := Path(scratch, "clip.npz"), positions=positions, parents=clips[0].skeleton.parents, fps=30)
        for threshold in (0.5, 100):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(f"multimodal  threshold {threshold}, {pool.submit(build_sets, source, threshold).result()}")


def step(small: bool) -> None:
    """Through `hfgen.train`, after one step of each earlier stage."""
    (size, timed), figures = (2, 2) if small else (64, 20), []
    settings: Values = {"data.source": walkers.SOURCE, "method.guesses": 4 if small else 50, "train.batch_size": size}
    settings |= {f"{stage}.steps": 1 for stage in ("behaviour", "refinement", "observation", "root_motion")}
    settings |= {
        "train.steps": 2 * timed,
        "log.every": timed,
        "log.preview_every": 0,
        "eval.every": 0,
        "eval.patience": 0,
    }
    for choose_by in ("each", "code"):
        with tempfile.TemporaryDirectory() as scratch:
            folder = hfgen.train("belfusion", "h36m", settings | {"method.choose_by": choose_by, "run.dir": scratch})
            seconds = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["sec_per_step"]
        figures.append(f"{seconds:.3f} s with choose_by={choose_by}")
    print(f"A step at batch {size}: {', '.join(figures)}")


def walks(model: str, source: str, device: torch.device) -> None:
    pipeline = hfgen.AutoPipeline.from_pretrained(model).to(device)
    form, clips = pipeline.format, open_motion(MotionDataSettings(source=source), pipeline.format).clips

    def speed(points: torch.Tensor) -> torch.Tensor:
        """Over the floor, between the frames of [..., frames, joints, 3]."""
        return form.fps * points[..., ::2].diff(dim=-3).norm(dim=-1)

    def describe(name: str, motions: list[torch.Tensor]) -> None:
        rows = [
            [
                speed(own)[..., 0].mean(),
                form.fps * speeds(own[..., 1:, :] - own[..., :1, :]).mean(),
                foot_slide(own[None, ..., feet(form.skeleton), :], form.fps).mean(),
                speed(own)[..., feet(form.skeleton)].amin(-1).mean(),
            ]
            for own in motions
        ]
        columns = zip(("root", "joints", "lowest foot", "slowest foot"), torch.tensor(rows).mean(0), strict=True)
        print(f"walks       {name}: " + ", ".join(f"{column} {value:.2f}" for column, value in columns) + " m/s")

    whole = [torch.from_numpy(clip.positions) for clip in clips]
    starts = [own[len(own) // 2 :][: form.observed_frames] for own in whole]
    chosen = [index for index, own in enumerate(starts) if speed(own)[:, 0].mean() > 0.5]
    observed = torch.stack([starts[index] for index in chosen])
    describe(f"{len(chosen)} real clips", [whole[index][None] for index in chosen])
    describe("observed", [observed])
    for rigid in (True, False):
        options = {"generator": torch.Generator().manual_seed(0), "up_axis": "y", "output_type": "pt", "rigid": rigid}
        ends = pipeline(observed, 10, round(10 * form.fps), **options).positions[:, :, -round(2 * form.fps) :].cpu()
        kept = speed(ends)[..., 0].mean(2) > speed(observed)[..., 0].mean(1, keepdim=True) / 2
        describe(f"the last 2 s with rigid={rigid}, where {kept.float().mean():.0%} keep half their speed", list(ends))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS[:3])
    parser.add_argument("--model")
    parser.add_argument("--data", default=walkers.SOURCE)
    parser.add_argument("--small", action="store_true")
    options, device = parser.parse_args(), inference_world().device
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    print(f"{device}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    if "latency" in options.parts:
        latency(options.model, device)
    if "multimodal" in options.parts:
        multimodal(5000 if options.small else 100_000)
    if "step" in options.parts:
        step(options.small)
    if "walks" in options.parts:
        walks(options.model or parser.error("walks needs --model"), options.data, device)


if __name__ == "__main__":
    main()
