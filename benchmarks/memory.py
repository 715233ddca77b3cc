"""Measure the peak memory of scoring, sampling and post-hoc EMA: python benchmarks/memory.py [eval] [sample] [ema]

Each figure is the peak resident size of a process of its own. Scoring takes several minutes on two cores.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import hfgen
from hfgen.diffusion.preconditioning import EDMPrecond
from hfgen.training.posthoc import Profile, Snapshots

METRICS = "fd,kid,precision,recall,density,coverage,is,memorization"


class Projection(hfgen.FeatureNetwork):
    """Features and logits as wide as Inception's, at a fraction of its cost."""

    has_logits = True

    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(3 * 32 * 32, 2048)

    def forward(self, images: torch.Tensor) -> hfgen.Features:
        vectors = self.layer(images.flatten(1) / 255)
        return hfgen.Features(vectors, vectors[:, :1008])


def peak_gib(*arguments: object, home: Path) -> float:
    # A child's peak starts from its parent's size, so a small process in between starts it.
    report = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    report += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)"
    command = [sys.executable, "-c", report, sys.executable, *map(str, arguments)]
    return float(subprocess.check_output(command, env=os.environ | {"HF_HOME": str(home)}))


def scoring(root: Path) -> None:
    for seed, name in enumerate(("real.npz", "fake.npz")):
        np.savez(root / name, images=np.random.default_rng(seed).integers(0, 256, (50_000, 32, 32, 3), np.uint8))
    print(f"scoring 50,000 against 50,000, every metric: {peak_gib(__file__, '--score', root, home=root):.2f} GiB")


def sampling(root: Path) -> None:
    unet = hfgen.EDMUNet("adm", 64, channels=4, channel_mult=[1], num_blocks=0)
    hfgen.EDMPipeline.assemble(unet, EDMPrecond()).save_pretrained(root / "small")
    for count in (500, 50_000):
        options = ["--out", root / "samples.npz", "--num", count, "--steps", 1, "--batch-size", 20]
        peak = peak_gib("-m", "hfgen", "sample", root / "small", *options, home=root)
        print(f"sampling {count:,} images of 64×64×3: {peak:.2f} GiB")


def posthoc(root: Path) -> None:
    pipeline = hfgen.EDMPipeline.assemble(hfgen.EDMUNet(), EDMPrecond())
    pipeline.save_pretrained(root / "run" / "pipeline")
    size = sum(parameter.nbytes for parameter in pipeline.unet.parameters()) / 2**30
    imports = peak_gib("-c", "import hfgen; hfgen.EDMPipeline, hfgen.train", home=root)
    for count in (2, 20):
        for step in range(1, count + 1):
            Snapshots(root / "run" / "ema").save(Profile(step, 0.1), pipeline.networks().state_dict())
        peak = peak_gib("-m", "hfgen", "ema", root / "run", "--std", 0.07, "--out", root / f"{count}", home=root)
        print(
            f"post-hoc EMA from {count} snapshots: {peak:.2f} GiB, the imports and {(peak - imports) / size:.1f} models"
        )


def main() -> None:
    if sys.argv[1:2] == ["--score"]:
        hfgen.evaluate(Path(sys.argv[2], "fake.npz"), Path(sys.argv[2], "real.npz"), METRICS, Projection())
        return
    parts = {"eval": scoring, "sample": sampling, "ema": posthoc}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as root:
            parts[part](Path(root))


if __name__ == "__main__":
    main()
