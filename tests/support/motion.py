"""Small motion files, and tiny models of them."""

from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

import hfgen
from hfgen.belfusion.data import walkers
from hfgen.belfusion.data.dataset import open_motion
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.belfusion.data.skeleton import SKELETONS
from hfgen.belfusion.pipeline import sqrt_scheduler
from support.runs import ROOT

CMU = SKELETONS["cmu"]
FILES = ROOT / "tests/reference/motion"
TINY = ROOT / "tests/support/tiny/belfusion.yaml"
QUIET = {"train.steps": 3, "train.batch_size": 8, "train.threads": 1, "log.preview_every": 0, "log.trackers": []}

FIGURE = {
    "Hips": (None, (0, 0, 0)),
    "LeftLeg": ("Hips", (0.1, -0.5, 0)),
    "LeftFoot": ("LeftLeg", (0, -0.45, 0)),
    "RightLeg": ("Hips", (-0.1, -0.5, 0)),
    "RightFoot": ("RightLeg", (0, -0.45, 0)),
    "Chest": ("Hips", (0, 0.5, 0)),
    "LeftHand": ("Chest", (0.6, 0, 0)),
    "RightHand": ("Chest", (-0.6, 0, 0)),
}


def reference():
    return dict(np.load(ROOT / "tests/reference/motion/metrics_reference.npz"))


@cache
def _walkers():
    return walkers.clips()


def walk(index=0, frames=90):
    """[frames, 20, 3] on the CMU skeleton, in metres with y up, at 30 frames a second."""
    return _walkers()[index].positions[:frames].copy()


def save(path, positions, **fields):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    described = {"joint_names": CMU.names, "parents": CMU.parents, "fps": 30} | fields
    np.savez(path, positions=positions, **{key: value for key, value in described.items() if value is not None})
    return Path(path)


def motion(source, **settings):
    return open_motion(MotionDataSettings(source=str(source), **settings))


def reasons(dataset):
    return {entry.name: entry.reason for entry in dataset.source.broken}


def train(folder="run", **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return hfgen.train("belfusion", TINY, QUIET | {"run.dir": str(folder)} | changes)


def bvh(orders=("ZYX",), frames=12, fps=30, scale=1.0, moving_joints=False, seed=0):
    """A BVH text of FIGURE, whose joints take `orders` in turn, and its positions by SciPy's rotations."""
    random, time = np.random.default_rng(seed), np.arange(frames)[:, None] / fps
    lines, columns, positions, rotations = ["HIERARCHY"], [], {}, {}

    def add(name):
        parent, offset = FIGURE[name]
        order, offset = orders[len(positions) % len(orders)], scale * np.array(offset)
        angles = random.uniform(-20, 20, 3) + 15 * np.sin(3 * time + random.uniform(0, 6, 3))
        channels, place = [f"{axis}rotation" for axis in order], np.tile(offset, (frames, 1))
        columns.append(angles)
        if parent is None or moving_joints:
            place = place + scale * (time * (1, 0, 2) if parent is None else 0.02 * np.sin(time + np.arange(3)))
            channels += ["Xposition", "Yposition", "Zposition"]
            columns.append(place)
        local = Rotation.from_euler(order, angles, degrees=True)
        positions[name] = positions[parent] + rotations[parent].apply(place) if parent else place
        rotations[name] = rotations[parent] * local if parent else local
        lines.extend([f"{'JOINT' if parent else 'ROOT'} {name}", "{", "OFFSET " + " ".join(map(str, offset))])
        lines.append(f"CHANNELS {len(channels)} {' '.join(channels)}")
        for child in (child for child, (above, _) in FIGURE.items() if above == name):
            add(child)
        lines.append("}")

    add("Hips")
    lines += ["MOTION", f"Frames: {frames}", f"Frame Time: {1 / fps:.6f}"]
    lines += [" ".join(f"{value:.7f}" for value in row) for row in np.concatenate(columns, axis=1)]
    return "\n".join(lines) + "\n", np.stack(list(positions.values()), axis=1)


def random_pipeline(observed=4, future=6, align_heading=True, normalize="standard"):
    """An untrained model of the CMU skeleton."""
    source = save("format.npz", walk())
    form = motion(source, observed_frames=observed, future_frames=future, normalize=normalize).format
    torch.manual_seed(0)
    networks = hfgen.BehaviourModel(57, future, 3, 8, 8), hfgen.ObservationEncoder(57, 4)
    denoiser = hfgen.BehaviourDenoiser(8, 4, "mlp", 16)
    torch.nn.init.normal_(denoiser.network.blocks[0].second.weight, std=0.3)
    return hfgen.BeLFusionPipeline(*networks, denoiser, sqrt_scheduler(10), asdict(form), align_heading)
