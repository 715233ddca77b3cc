"""Colour-mapped images of fields: a row for each field, in physical units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from PIL import Image

from hfgen.diffusionpde.posterior.observations import Boxes, Observation

_MAX_FIELDS, _SHOWN_SAMPLES = 8, 3


def draw_samples(samples: np.ndarray, fields: Sequence[str]) -> Image.Image:
    """[N, C, H, W], with a column for each sample."""
    figure, panels = _panel_grid(fields, len(samples), samples.shape[2:])
    for channel, row in enumerate(panels):
        style = _style(samples[:, channel])
        images = [panel.imshow(sample[channel], **style) for panel, sample in zip(row, samples, strict=True)]
        figure.colorbar(images[0], ax=row[-1])
    return _rendered(figure)


def draw_posterior(posterior: Any, observations: Sequence[Observation]) -> Image.Image:
    """The sensors, the mean and the first samples on one colour scale, and the standard deviation on its own."""
    shown = posterior.samples[:_SHOWN_SAMPLES]
    titles = ["sensors", "mean", "standard deviation", *(f"sample {index}" for index in range(len(shown)))]
    figure, panels = _panel_grid(posterior.fields, len(titles), shown.shape[2:])
    for panel, title in zip(panels[0], titles, strict=True):
        panel.set_title(title, fontsize=10)
    for channel, (sensors, mean, spread, *rest) in enumerate(panels):
        style = _style(posterior.samples[:, channel])
        own = [observation for observation in observations if observation.field == posterior.fields[channel]]
        _draw_sensors(sensors, own, shown.shape[2:], style)
        figure.colorbar(mean.imshow(posterior.mean[channel], **style), ax=mean)
        figure.colorbar(spread.imshow(posterior.std[channel], cmap="magma", vmin=0), ax=spread)
        for panel, sample in zip(rest, shown, strict=True):
            panel.imshow(sample[channel], **style)
    return _rendered(figure)


def _draw_sensors(panel: Any, observations: Sequence[Observation], grid: Sequence[int], style: dict[str, Any]) -> None:
    """Blocks as patches, and points as dots, which show on a grid of any size."""
    blocks, dots = np.full(grid, np.nan), []
    for observation in observations:
        assert isinstance(observation.operator, Boxes)
        for (row, col, height, width), value in zip(observation.operator.boxes, observation.values, strict=True):
            if height == width == 1:
                dots.append((col, row, value))
            else:
                blocks[row : row + height, col : col + width] = value
    panel.set_facecolor("0.9")
    panel.imshow(blocks, **style)
    if dots:
        cols, rows, values = np.array(dots).T
        size = np.clip(1500 / len(dots), 2, 30)
        panel.scatter(cols, rows, size, values, edgecolors="black", linewidths=size / 60, clip_on=False, **style)
    if not observations:
        panel.text(0.5, 0.5, "none", color="0.4", ha="center", va="center", transform=panel.transAxes)


def _style(values: np.ndarray) -> dict[str, Any]:
    """A field that swings about 0 gets a scale that is centred there."""
    values = np.nan_to_num(values)
    low, high = np.percentile(values, [0.1, 99.9])
    reach = max(-low, high)
    if min(-low, high) > reach / 3 and abs(values.mean()) < values.std() / 2:
        return {"cmap": "RdBu_r", "norm": Normalize(-reach, reach)}
    return {"cmap": "viridis", "norm": Normalize(low, high)}


def _panel_grid(fields: Sequence[str], columns: int, grid: Sequence[int]) -> tuple[Figure, np.ndarray]:
    fields, aspect = fields[:_MAX_FIELDS], float(np.clip(grid[0] / grid[1], 0.4, 2))
    figure = Figure((1.8 * columns + 1.6, (1.8 * aspect + 0.1) * len(fields) + 0.3), dpi=100, layout="compressed")
    panels = figure.subplots(len(fields), columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, field in zip(panels, fields, strict=True):
        row[0].set_ylabel(field[:24], parse_math=False)
    return figure, panels


def _rendered(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
