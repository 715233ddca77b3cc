"""Skeletons as an animated image."""

import io
import math

import numpy as np
import torch
from PIL import Image, ImageDraw

from hfgen.belfusion.data.skeleton import MotionFormat
from hfgen.belfusion.data.space import heading, rotate_y

_PANEL, _ZOOM = 168, 2
_MAX_FRAMES, _FPS = 240, 15
_YAW, _TILT = math.radians(-50), math.radians(12)
_WHITE, _FLOOR, _TEXT = (255, 255, 255), (232, 232, 232), (110, 110, 110)
_OBSERVED = [(120, 120, 120), (150, 150, 150), (150, 150, 150)]
_PREDICTED = [(40, 40, 40), (0, 114, 178), (213, 94, 0)]
"""For the middle of the body, its left and its right."""


def animate(observed: np.ndarray, futures: np.ndarray, form: MotionFormat, titles: list[str], columns: int) -> bytes:
    """A GIF with a panel for each of [panels, frames, joints, 3], y up: the observation in grey, then the future.

    Poses are relative to the root, so each figure is put on the floor by its lowest joint. The loop starts on the last
    frame, which is then what a still viewer shows.
    """
    num_observed = observed.shape[1]
    points = _projected(np.concatenate([observed, futures], axis=1), num_observed, form)
    step = max(1, round(form.fps / _FPS), math.ceil(points.shape[1] / _MAX_FRAMES))
    background = _background(titles, columns)
    corners = np.array([divmod(panel, columns)[::-1] for panel in range(len(points))]) * _PANEL * _ZOOM
    sides = {joint: side for pair in form.skeleton.sides for side, joint in enumerate(pair, 1)}
    frames = []
    for frame in (points.shape[1] - 1, *range(0, points.shape[1] - 1, step)):
        image = background.copy()
        draw = ImageDraw.Draw(image)
        colours = _OBSERVED if frame < num_observed else _PREDICTED
        for figure, corner in zip(points[:, frame], corners, strict=True):
            places = [tuple(place) for place in (figure[:, :2] + corner).tolist()]
            for joint in 1 + np.argsort(figure[1:, 2]):
                draw.line([places[form.parents[joint]], places[joint]], colours[sides.get(joint, 0)], 3 * _ZOOM)
        frames.append(image.reduce(_ZOOM).quantize(64, Image.Quantize.FASTOCTREE))
    durations = [600] + [round(1000 * step / form.fps, -1)] * (len(frames) - 1)
    gif = io.BytesIO()
    frames[0].save(gif, "gif", save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return gif.getvalue()


def _projected(poses: np.ndarray, num_observed: int, form: MotionFormat) -> np.ndarray:
    """Column, row and nearness of each joint in its panel, the root included, seen from the front and one side."""
    tensor = torch.from_numpy(np.nan_to_num(poses, posinf=0, neginf=0))
    turn = heading(tensor[:, num_observed - 1], form) if form.skeleton.sides else torch.zeros(len(poses))
    x, y, z = np.moveaxis(np.pad(rotate_y(tensor, turn + _YAW).numpy(), [(0, 0), (0, 0), (1, 0), (0, 0)]), 3, 0)
    height = (y - y.min(axis=2, keepdims=True)) * math.cos(_TILT) - z * math.sin(_TILT)
    x, height = (np.clip(values / (1.1 * form.reach), -2, 2) for values in (x, height))
    return np.stack([0.5 + x, 0.91 - height, z], axis=3) * _PANEL * _ZOOM


def _background(titles: list[str], columns: int) -> Image.Image:
    side = _PANEL * _ZOOM
    background = Image.new("RGB", (columns * side, math.ceil(len(titles) / columns) * side), _WHITE)
    draw = ImageDraw.Draw(background)
    for panel, title in enumerate(titles):
        top, left = (side * index for index in divmod(panel, columns))
        draw.ellipse([left + 0.2 * side, top + 0.85 * side, left + 0.8 * side, top + 0.97 * side], _FLOOR)
        draw.text((left + 0.04 * side, top + 0.03 * side), title, _TEXT, font_size=11 * _ZOOM)
    return background
