"""`builtin:walkers`: made-up people on the CMU skeleton, who change what they do every second or two."""

from collections.abc import Callable

import numpy as np

from hfgen.belfusion.data.skeleton import SKELETONS, Clip, forward_kinematics, rotations_about

SOURCE = "builtin:walkers"

_SUBJECTS, _TEST_SUBJECTS, _TAKES, _FRAMES, _FPS = 12, 2, 4, 450, 30.0
_SKELETON = SKELETONS["cmu"]
_LEG = [(0.09, -0.08, 0), (0, -0.42, 0), (0, -0.41, 0), (0, -0.05, 0.13)]
_SPINE = [(0, 0.12, 0), (0, 0.22, 0), (0, 0.16, 0), (0, 0.09, 0), (0, 0.13, 0)]
_ARM = [(0.19, 0.1, 0), (0, -0.29, 0), (0, -0.24, 0)]
_OFFSETS = np.array([(0, 0, 0), *_LEG, *np.multiply(_LEG, (-1, 1, 1)), *_SPINE, *_ARM, *np.multiply(_ARM, (-1, 1, 1))])
_X, _Y, _Z = range(3)

Angles = dict[tuple[str, int], np.ndarray | float]
"""Degrees, by joint and axis. The figure faces z, and its left is x."""


def _walk(phase: np.ndarray) -> Angles:
    angles: Angles = {("Spine1", _Y): -6 * np.sin(phase)}
    for side, own in (("Left", phase), ("Right", phase + np.pi)):
        angles[f"{side}UpLeg", _X] = -8 - 26 * np.sin(own)
        angles[f"{side}Leg", _X] = 8 + 14 * (1 + np.cos(own + 0.4)) ** 2
        angles[f"{side}Arm", _X] = 24 * np.sin(own)
        angles[f"{side}ForeArm", _X] = -25 + 10 * np.sin(own)
    return angles


def _squat(phase: np.ndarray) -> Angles:
    bends = {"UpLeg": -80, "Leg": 110, "Foot": -30, "Arm": -100}
    return {(side + joint, _X): angle for side in ("Left", "Right") for joint, angle in bends.items()} | {
        ("Spine", _X): 25
    }


def _wave(phase: np.ndarray) -> Angles:
    return {("RightArm", _Z): -115, ("RightForeArm", _Z): -45 + 25 * np.sin(phase)}


def _bow(phase: np.ndarray) -> Angles:
    return {("Spine", _X): 45, ("Spine1", _X): 25, ("LeftArm", _X): -60, ("RightArm", _X): -60}


def _stretch(phase: np.ndarray) -> Angles:
    return {("LeftArm", _Z): 150, ("RightArm", _Z): -150, ("LeftUpLeg", _Z): 15, ("RightUpLeg", _Z): -15}


_ACTIONS: list[Callable[[np.ndarray], Angles]] = [_walk, _squat, _wave, _bow, _stretch, lambda phase: {}]
_ODDS = [0.45, 0.11, 0.11, 0.11, 0.11, 0.11]


def clips() -> list[Clip]:
    made = []
    for subject in range(1, _SUBJECTS + 1):
        random = np.random.RandomState(subject)
        size, split = random.uniform(0.92, 1.08), "test" if subject > _SUBJECTS - _TEST_SUBJECTS else "train"
        for take in range(1, _TAKES + 1):
            name, positions = f"{subject:02d}_{take:02d}", size * _perform(random)
            made.append(Clip(name, positions, _SKELETON, _FPS, 1.0, "y", str(subject), None, split))
    return made


def _perform(random: np.random.RandomState) -> np.ndarray:
    scene = np.cumsum(random.uniform(1, 2.5, _FRAMES) * _FPS).searchsorted(np.arange(_FRAMES))
    actions = random.choice(len(_ACTIONS), _FRAMES, p=_ODDS)[scene]
    shares = [_eased(actions == index) for index in range(len(_ACTIONS))]
    phase = random.uniform(0, 2 * np.pi) + 2 * np.pi * random.uniform(0.8, 1) * np.arange(_FRAMES) / _FPS
    turning = shares[0] * _eased(random.choice([-60, 0, 0, 60], _FRAMES)[scene])
    heading = random.uniform(0, 360) + np.cumsum(turning) / _FPS

    degrees = np.zeros((_FRAMES, len(_SKELETON), 3))
    degrees[:, 0, _Y] = heading
    for action, share in zip(_ACTIONS, shares, strict=True):
        for (joint, axis), angle in action(phase).items():
            degrees[:, _SKELETON.names.index(joint), axis] += share * angle
    x, y, z = (rotations_about(axis, degrees[..., axis].ravel()).reshape(_FRAMES, -1, 3, 3) for axis in range(3))
    positions = forward_kinematics(_SKELETON, np.tile(_OFFSETS, (_FRAMES, 1, 1)), y @ z @ x)
    positions[..., _Y] -= positions[..., _Y].min(axis=1, keepdims=True)
    path = np.cumsum(1.2 / _FPS * shares[0][:, None] * y[:, 0, :, _Z], axis=0)
    return positions + path[:, None].astype(np.float32)


def _eased(steps: np.ndarray) -> np.ndarray:
    """Each change takes about two thirds of a second."""
    window = np.hanning(25)
    return np.convolve(np.pad(steps.astype(float), len(window) // 2, mode="edge"), window / window.sum(), "valid")
