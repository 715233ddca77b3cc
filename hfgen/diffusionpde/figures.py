"""Colour-mapped images of fields, in physical units. With coordinates, north or y is up."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from hfgen.diffusionpde.geometry import EAST, NORTH
from hfgen.diffusionpde.posterior.observations import Boxes, Observation

_MAX_FIELDS, _PANELS = 8, 6


def draw_samples(pipeline: Any, samples: np.ndarray) -> Image.Image:
    """[N, C, H, W], with a column for each sample."""
    sheet = _Sheet(pipeline, len(samples))
    for channel, panels in sheet.rows():
        style = _style(samples[:, channel], pipeline.is_logged(pipeline.fields[channel]))
        for panel, sample in zip(panels, samples, strict=True):
            sheet.show(panel, sample[channel], style, channel if panel is panels[-1] else None)
        panels[0].set_title(pipeline.fields[channel][:24], fontsize=9, parse_math=False)
    return sheet.rendered()


def draw_posterior(pipeline: Any, posterior: Any, observations: Sequence[Observation]) -> Image.Image:
    """The sensors, the mean and the first samples share a colour scale. Fixed patterns add the anomaly."""
    sheet, usual = _Sheet(pipeline, min(_PANELS, 3 + len(posterior.samples))), pipeline.fixed_patterns()
    for channel, (sensors, *panels) in sheet.rows():
        name, samples = posterior.fields[channel], posterior.samples[:, channel]
        style = _style(samples, pipeline.is_logged(name))
        _draw_sensors(
            sheet, sensors, [seen for seen in observations if seen.field == name], posterior.mean[channel], style
        )
        sensors.set_title(f"{name[:24]}: sensors", fontsize=9, parse_math=False)
        spread = Normalize(0, np.nanmax(posterior.std[channel]) or 1)
        shown = [
            ("mean", posterior.mean[channel], style),
            ("standard deviation", posterior.std[channel], {"cmap": "magma", "norm": spread}),
        ]
        if len(usual) == len(posterior.fields):  # so that a column is the same sample of all fields
            anomaly = posterior.mean[channel] - usual[name]
            reach = np.nanmax(abs(anomaly)) or 1
            shown.append(("mean − training mean", anomaly, {"cmap": "RdBu_r", "norm": Normalize(-reach, reach)}))
        shown += [(f"sample {index}", sample, style) for index, sample in enumerate(samples[:_PANELS])]
        for panel, (title, values, own) in zip(panels, shown, strict=False):
            sheet.show(panel, values, own, None if title.startswith("sample") else channel)
            panel.set_title(title, fontsize=9)
    return sheet.rendered()


class _Sheet:
    """Some panels for each field. Of many fields, some from first to last are shown."""

    def __init__(self, pipeline: Any, panels: int) -> None:
        self.geometry, count = pipeline.geometry, len(pipeline.fields)
        self.channels = np.unique(np.linspace(0, count - 1, min(count, _MAX_FIELDS)).round().astype(int)).tolist()
        self.is_turned = self.geometry.rows.units == EAST or self.geometry.rows.name.lower() == "x"
        self.up, self.right = self.geometry.axes[:: -1 if self.is_turned else 1]
        aspect = len(self.up.values) / len(self.right.values)
        if self.geometry.has_coordinates and (self.up.units == self.right.units or self.up.units == NORTH):
            aspect *= abs(self.up.step / self.right.step)
            aspect /= max(0.5, np.cos(np.radians(np.mean(self.up.values)))) if self.up.units == NORTH else 1
        aspect, columns = (
            float(np.clip(aspect, 0.3, 2)),
            3 if panels == _PANELS and count * aspect <= max(1, aspect) else panels,
        )
        rows, width = len(self.channels) * panels // columns, 2.8 if columns == 3 else 1.8
        self.figure = Figure((width * columns + 2.6, (width * aspect + 0.3) * rows + 0.5), dpi=100, layout="compressed")
        grid = self.figure.subplots(rows, columns, squeeze=False, subplot_kw={"box_aspect": aspect, "facecolor": "0.8"})
        for panel in grid.flat:
            panel.set_xlabel(_label(self.right.name, self.right.units), fontsize=8, parse_math=False)
            panel.set_ylabel(_label(self.up.name, self.up.units), fontsize=8, parse_math=False)
            panel.tick_params(labelsize=7)
            for axis in (panel.xaxis, panel.yaxis):
                axis.set_major_locator(
                    MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=not self.geometry.has_coordinates)
                )
            panel.label_outer()
        self.panels = grid.reshape(len(self.channels), panels)

    def rows(self) -> list[tuple[int, list[Any]]]:
        return list(zip(self.channels, map(list, self.panels), strict=True))

    def show(self, panel: Any, values: np.ndarray, style: dict[str, Any], channel: int | None = None) -> None:
        """Given its `channel`, with a colour bar."""
        mesh = panel.pcolormesh(self.right.values, self.up.values, values.T if self.is_turned else values, **style)
        panel.set_xlim(sorted(panel.get_xlim()))
        panel.set_ylim(sorted(panel.get_ylim(), reverse=not self.geometry.has_coordinates))
        if channel is not None:
            bar = self.figure.colorbar(mesh, ax=panel)
            bar.set_label(self.geometry.unit(channel)[:24], fontsize=8, parse_math=False)
            bar.ax.tick_params(labelsize=7)
            bar.ax.yaxis.get_offset_text().set_fontsize(7)

    def rendered(self) -> Image.Image:
        canvas = FigureCanvasAgg(self.figure)
        canvas.draw()
        return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _label(name: str, units: str) -> str:
    return f"{name[:24]} ({ {NORTH: '°N', EAST: '°E'}.get(units, units[:24]) })" if units else name[:24]


def _draw_sensors(
    sheet: _Sheet, panel: Any, observations: Sequence[Observation], field: np.ndarray, style: dict[str, Any]
) -> None:
    """Blocks as patches, and points as dots, which show on a grid of any size."""
    blocks, dots = np.full(field.shape, np.nan), []
    for observation in observations:
        assert isinstance(observation.operator, Boxes)
        for (row, col, height, width), value in zip(observation.operator.boxes, observation.values, strict=True):
            if height == width == 1:
                dots.append((sheet.geometry.rows.at(row), sheet.geometry.cols.at(col), value))
            else:
                blocks[int(row) : int(row + height), int(col) : int(col + width)] = value
    sheet.show(panel, 0 * field, {"cmap": "Greys", "norm": Normalize(-0.1, 1)})
    sheet.show(panel, blocks, style)
    if dots:
        rows, cols, values = np.array(dots).T
        size, place = np.clip(1500 / len(dots), 2, 30), (rows, cols) if sheet.is_turned else (cols, rows)
        values = values.clip(style["norm"].vmin)
        panel.scatter(*place, size, values, edgecolors="black", linewidths=size / 60, clip_on=False, **style)
    if not observations:
        panel.text(0.5, 0.5, "none", color="0.4", ha="center", va="center", transform=panel.transAxes)


def _style(values: np.ndarray, is_logged: bool) -> dict[str, Any]:
    """A field that swings about 0 gets a scale that is centred there."""
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    low, high = np.percentile(values, [0.1, 99.9])
    reach = max(-low, high)
    if min(-low, high) > reach / 3 and abs(values.mean()) < values.std() / 2:
        return {"cmap": "RdBu_r", "norm": Normalize(-reach, reach)}
    return {"cmap": "viridis", "norm": (LogNorm if is_logged and low > 0 else Normalize)(low, high)}
