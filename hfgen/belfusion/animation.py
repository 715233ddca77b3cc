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
_WHITE, _FLOOR, _MARKS, _TEXT = (255, 255, 255), (232, 232, 232), (175, 175, 175), (110, 110, 110)
_OBSERVED = [(120, 120, 120), (150, 150, 150), (150, 150, 150)]
_PREDICTED = [(40, 40, 40), (0, 114, 178), (213, 94, 0)]
"""For the middle of the body, its left and its right."""


def animate(motion: np.ndarray, num_observed: int, form: MotionFormat, titles: list[str], columns: int) -> bytes:
    """A GIF with a panel for each of [panels, frames, joints, 3], y up: the observation in grey, then the future.

    The view follows the root, which comes first, over a dotted floor. Poses without it are put on the floor by their
    lowest joint. The loop starts on the last frame, which is then what a still viewer shows.
    """
    motion = _in_view(np.nan_to_num(motion, posinf=0, neginf=0), num_observed, form)
    ground = motion[:, :, :1] * (1, 0, 1)
    points = _projected(motion - ground, form)
    step = max(1, round(form.fps / _FPS), math.ceil(points.shape[1] / _MAX_FRAMES))
    background = _background(titles, columns)
    corners = np.array([divmod(panel, columns)[::-1] for panel in range(len(points))]) * _PANEL * _ZOOM
    sides = {joint: side for pair in form.skeleton.sides for side, joint in enumerate(pair, 1)}
    frames = []
    for frame in (points.shape[1] - 1, *range(0, points.shape[1] - 1, step)):
        image = background.copy()
        draw = ImageDraw.Draw(image)
        colours = _OBSERVED if frame < num_observed else _PREDICTED
        for figure, path, corner in zip(points[:, frame], ground[:, : frame + 1, 0], corners, strict=True):
            _draw_floor(draw, path, corner, form)
            places = [tuple(place) for place in (figure[:, :2] + corner).tolist()]
            for joint in 1 + np.argsort(figure[1:, 2]):
                draw.line([places[form.parents[joint]], places[joint]], colours[sides.get(joint, 0)], 3 * _ZOOM)
        frames.append(image.reduce(_ZOOM).quantize(64, Image.Quantize.FASTOCTREE))
    durations = [600] + [round(1000 * step / form.fps, -1)] * (len(frames) - 1)
    gif = io.BytesIO()
    frames[0].save(gif, "gif", save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return gif.getvalue()


def _in_view(motion: np.ndarray, num_observed: int, form: MotionFormat) -> np.ndarray:
    """With the root, on a floor at 0, and seen from the front and one side."""
    in_place = motion.shape[2] == form.joints
    motion = np.pad(motion, [(0, 0), (0, 0), (int(in_place), 0), (0, 0)])
    lowest = motion[..., 1].min(axis=2, keepdims=True)
    motion[..., 1] -= lowest if in_place else lowest[:, :num_observed].min(axis=1, keepdims=True)
    tensor = torch.from_numpy(motion)
    turn = heading(tensor[:, num_observed - 1, 1:], form) if form.skeleton.sides else torch.zeros(len(motion))
    return rotate_y(tensor, turn + _YAW).numpy()


def _projected(points: np.ndarray, form: MotionFormat) -> np.ndarray:
    """Column, row and nearness in a panel."""
    x, y, z = np.moveaxis(points, -1, 0)
    x, height = (
        np.clip(values / (1.1 * form.reach), -2, 2) for values in (x, y * math.cos(_TILT) - z * math.sin(_TILT))
    )
    return np.stack([0.5 + x, 0.89 - height, z], axis=-1) * _PANEL * _ZOOM


def _draw_floor(draw: ImageDraw.ImageDraw, path: np.ndarray, corner: np.ndarray, form: MotionFormat) -> None:
    """Dots that stay where they are in the room, and the path so far, near its end."""
    spacing = form.reach / 6
    grid = spacing * (np.mgrid[-3:4, :1, -3:4].reshape(3, -1).T + np.round(path[-1] / spacing))
    for marks, radius in ((grid - path[-1], _ZOOM), (path[-_MAX_FRAMES:] - path[-1], _ZOOM / 2)):
        near = marks[np.linalg.norm(marks, axis=1) < 0.48 * form.reach]
        for place in (_projected(near, form)[:, :2] + corner).tolist():
            draw.circle(place, radius, _MARKS)


def _background(titles: list[str], columns: int) -> Image.Image:
    side = _PANEL * _ZOOM
    background = Image.new("RGB", (columns * side, math.ceil(len(titles) / columns) * side), _WHITE)
    draw = ImageDraw.Draw(background)
    for panel, title in enumerate(titles):
        top, left = (side * index for index in divmod(panel, columns))
        draw.ellipse([left + 0.05 * side, top + 0.79 * side, left + 0.95 * side, top + 0.99 * side], _FLOOR)
        draw.text((left + 0.04 * side, top + 0.03 * side), title, _TEXT, font_size=11 * _ZOOM)
    return background
