"""Train five methods on the same data for the same time, and compare their quality and their cost of sampling.

python benchmarks/compare.py [--data SOURCE] [--minutes M] [--out DIR] [data.key=value ...]

Each gets the network and schedule that it chooses for the data and the device. TBSM's time includes its flow's.
Quality is the Fréchet distance in a small classifier that is first trained on the data's labels, or in --features.
The same command resumes.
"""

import argparse
import json
import time
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter
from torch import Tensor, nn

import hfgen
from hfgen.config.settings import DataSettings
from hfgen.config.text import Values, parse_overrides
from hfgen.data.dataset import Dataset
from hfgen.data.loader import Loader
from hfgen.data.opening import data_settings, open_dataset
from hfgen.evaluation.evaluator import Evaluator
from hfgen.evaluation.features import load_features
from hfgen.pipelines import sampling
from hfgen.runtime.hardware import device_name, inference_world

STEPS = {"edm": [3, 5, 10, 20], "edm2": [3, 5, 10, 20], "flow": [1, 3, 5, 10, 20], "tbsm": [1], "stylegan2": [1]}
"""Of sampling. Each is one network call."""
CURVE_STEPS, CHECKPOINTS, FLOW_SHARE = 10, 3, 0.8


class Classifier(hfgen.FeatureNetwork):
    name = "a classifier of the data"

    def __init__(self, dataset: Dataset, steps: int = 800) -> None:
        super().__init__()
        if not dataset.info.num_classes:
            raise SystemExit("This data has no classes to train a classifier on. Give --features dinov2-small.")
        torch.manual_seed(0)
        widths, layers = [dataset.info.shape[0], 16, 32, 64], []
        for inputs, outputs in pairwise(widths):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
        self.body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(1024, 64), nn.ReLU())
        self.head = nn.Linear(64, dataset.info.num_classes)
        adam = torch.optim.Adam(self.parameters(), 2e-3)
        with Loader(dataset, 0, 64) as loader:
            for share in islice(loader, steps):
                logits = self(torch.from_numpy(share.samples).permute(0, 3, 1, 2)).logits
                F.cross_entropy(logits, torch.from_numpy(share.labels)).backward()
                adam.step()
                adam.zero_grad()

    def forward(self, images: Tensor) -> Any:
        vectors = self.body(images / 127.5 - 1)
        return hfgen.Features(vectors, self.head(vectors))


def train(method: str, data: Values, minutes: float, folder: Path) -> None:
    own = minutes * (1 - FLOW_SHARE if method == "tbsm" else 1)
    settings = {"run.dir": folder, "train.minutes": own, "checkpoint.minutes": own / CHECKPOINTS, "checkpoint.keep": 0}
    settings |= {"flow.duration": round(FLOW_SHARE / (1 - FLOW_SHARE), 6)} if method == "tbsm" else {}
    hfgen.train(method, overrides=data | settings | {"log.preview_every": 0, "log.every": 500})


def seconds_at(checkpoint: Path) -> float:
    return json.loads((checkpoint / "state.json").read_text())["clock"]["seconds"]


def score(model: Path, steps: int | None, evaluator: Evaluator, count: int) -> dict[str, float]:
    pipe = hfgen.AutoPipeline.from_pretrained(model).to(evaluator.world.device)
    options = pipe.scoring_options | ({"num_inference_steps": steps} if steps else {})
    size = sampling.default_batch_size(pipe)
    with pipe.accelerated():
        list(sampling.generate(pipe, 3 * size, 0, range(pipe.num_classes), size, **options))  # the warm-up
        start = time.perf_counter()
        batches = list(sampling.generate(pipe, count, 0, range(pipe.num_classes), size, **options))
        milliseconds = 1000 * (time.perf_counter() - start) / (size * len(batches))
    return evaluator.score_batches((batch.start, batch.images) for batch in batches).scores | {"ms": milliseconds}


def measure(method: str, folder: Path, evaluator: Evaluator, count: int) -> dict[str, Any]:
    *earlier, last = sorted(folder.glob("checkpoints/step-*"))
    before = sum(seconds_at(max(stage.glob("checkpoints/step-*"))) for stage in folder.glob("stages/*"))
    iterates = len(STEPS[method]) > 1
    by_steps = {steps: score(folder, steps if iterates else None, evaluator, count) for steps in STEPS[method]}
    curve = [score(checkpoint, CURVE_STEPS if iterates else None, evaluator, count) for checkpoint in earlier]
    curve.append(by_steps[CURVE_STEPS if iterates else 1])
    times = [before + seconds_at(checkpoint) for checkpoint in (*earlier, last)]
    return {
        "steps": int(last.name.removeprefix("step-")),
        "training": [row | {"seconds": seconds} for row, seconds in zip(curve, times, strict=True)],
        "sampling": [row | {"calls": steps} for steps, row in by_steps.items()],
    }


def plot(results: dict[str, dict[str, Any]], title: str, path: Path) -> None:
    figure = Figure((10, 4), dpi=100, layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for (method, result), marker in zip(results.items(), "osD^v", strict=False):
        for panel, kind, x in ((left, "training", "seconds"), (right, "sampling", "ms")):
            panel.plot(*zip(*((row[x], row["fd"]) for row in result[kind]), strict=True), marker=marker, label=method)
    left.set(xlabel="Seconds of training", ylabel="Fréchet distance (lower is better)", yscale="log", xlim=0)
    right.set(xlabel="Milliseconds to sample an image", xscale="log")
    for axis in (left.yaxis, right.xaxis):
        axis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=FormatStrFormatter("%g"))
        axis.set_minor_formatter(NullFormatter())
    for panel in (left, right):
        panel.grid(alpha=0.3)
    right.legend()
    figure.suptitle(title)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="data.key=value", help="default: data.resolution=32")
    parser.add_argument("--data", default="builtin:fashion", metavar="SOURCE")
    parser.add_argument("--minutes", type=float, default=3, help="of training for each method (default: 3)")
    parser.add_argument("--num", type=int, help="samples for each score (default: 10,000 on a GPU, 500 on a CPU)")
    parser.add_argument("--features", help="as for hfgen eval")
    parser.add_argument("--out", type=Path, default=Path("runs/compare"), help="for the runs, the figures and the plot")
    options, world = parser.parse_args(), inference_world()
    data = {"data.source": options.data, "data.resolution": 32} | parse_overrides(options.settings)
    dataset = open_dataset(data_settings(DataSettings, data))
    network = load_features(options.features) if options.features else Classifier(dataset)
    evaluator = Evaluator(["fd", "precision", "recall"], network, dataset, world)
    count = options.num or (10_000 if world.device.type == "cuda" else 500)
    for method in STEPS:
        train(method, data, options.minutes, options.out / method)
    results = {method: measure(method, options.out / method, evaluator, count) for method in STEPS}

    print(f"\n{'':<11}{'steps':>7}{'calls':>7}{'ms':>8}{'fd':>8}{'precision':>11}{'recall':>8}   fd while training")
    for method, result in results.items():
        for row in result["sampling"]:
            curve = ", ".join(f"{at['fd']:.1f} at {at['seconds']:.0f} s" for at in result["training"])
            scores = (
                f"{row['calls']:>7}{row['ms']:>8.2f}{row['fd']:>8.1f}{row['precision']:>11.2f}{row['recall']:>8.2f}"
            )
            print(f"{method:<11}{result['steps']:>7,}{scores}   {curve * (row['fd'] == result['training'][-1]['fd'])}")
    (options.out / "results.json").write_text(json.dumps(results, indent=1))
    plot(results, f"{options.data}, {count:,} samples, {device_name(world.device)}", options.out / "compare.png")
    print(options.out / "compare.png")
    print("fd: " + ", ".join(f"{method} {result['training'][-1]['fd']:.2f}" for method, result in results.items()))


if __name__ == "__main__":
    main()
