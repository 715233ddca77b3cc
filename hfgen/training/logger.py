"""What a run records as it goes: `metrics.jsonl`, previews and trackers. No failure of these ends a run."""

import contextlib
import io
import json
import logging
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from PIL import Image, ImageSequence

from hfgen.config.schema import dump, show
from hfgen.config.settings import Settings
from hfgen.errors import UserError, did_you_mean, first_line, listing
from hfgen.files import replacing, write_text
from hfgen.run_folder.folder import RunFolder

log = logging.getLogger(__name__)


def check_trackers(names: list[str]) -> None:
    installed = {str(tracker) for tracker in get_available_trackers()}
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            known = list(LOGGER_TYPE_TO_CLASS)
            raise UserError(
                f"log.trackers: unknown tracker {name}.{did_you_mean(name, known)} Known: {listing(known)}."
            )
        if name not in installed:
            raise UserError(f"log.trackers: {name} is not installed. Run `pip install {name}`.")


def _log_animation(writer: Any, tag: str, image: Image.Image, step: int) -> None:
    """TensorBoard plays a GIF in its Images tab. PyTorch's own `add_video` would need MoviePy to make one."""
    from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]

    gif = io.BytesIO()
    image.save(gif, "gif", save_all=True, loop=0)
    image.seek(0)
    encoded = Summary.Image(height=image.height, width=image.width, colorspace=3, encoded_image_string=gif.getvalue())
    writer.file_writer.add_summary(Summary(value=[Summary.Value(tag=tag, image=encoded)]), step)


class Logger:
    def __init__(self, folder: RunFolder, settings: Settings, step: int) -> None:
        """Whatever an interrupted run recorded after its checkpoint at `step` is dropped, since it will be repeated."""
        self.folder = folder
        self._failed: set[str] = set()
        self.trackers: dict[str, Any] = {}
        with self._tolerating(folder.metrics.name):
            self._forget_after(step)
        for name in settings.log.trackers:
            with self._tolerating(name):
                self.trackers[name] = self._start(name, settings, step)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        row = {"step": step, **{key: value if math.isfinite(value) else None for key, value in values.items()}}
        with self._tolerating(self.folder.metrics.name), self.folder.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        for name, tracker in self.trackers.items():
            with self._tolerating(name):
                tracker.log(dict(values), step=step)

    def preview(self, step: int, image: Image.Image, kind: str = "preview") -> None:
        folder = self.folder.previews if kind == "preview" else self.folder.previews / kind
        is_animated = getattr(image, "is_animated", False)
        with self._tolerating("previews"), replacing(folder / f"step-{step:08d}.png") as draft:
            if is_animated:  # a viewer that knows no animated PNG shows the first frame
                first, *rest = (frame.convert("RGB") for frame in ImageSequence.Iterator(image))
                durations = [frame.info.get("duration", 100) for frame in (first, *rest)]
                first.save(draft, "png", save_all=True, append_images=rest, duration=durations, compress_level=3)
                image.seek(0)
            else:
                image.save(draft, "png")
        for name, tracker in self.trackers.items():
            with self._tolerating(name):
                if name == "tensorboard" and is_animated:
                    _log_animation(tracker.writer, kind, image, step)
                elif name == "tensorboard":
                    tracker.log_images({kind: np.array(image.convert("RGB"))[None]}, step, dataformats="NHWC")
                elif hasattr(tracker, "log_images"):
                    tracker.log_images({kind: [image]}, step=step)

    def close(self) -> None:
        for name, tracker in self.trackers.items():
            with self._tolerating(name):
                tracker.finish()

    def _start(self, name: str, settings: Settings, step: int) -> Any:
        kind, title = LOGGER_TYPE_TO_CLASS[name], settings.run.name or self.folder.path.resolve().name
        first_new_step = step + 1 if step else 0
        if name == "tensorboard":
            tracker = kind(name, self.folder.path, purge_step=first_new_step)
            tracker.start()
            config = "".join(f"    {line}\n" for line in self.folder.config.read_text("utf-8").splitlines())
            tracker.log({"config": config}, step=first_new_step)
            return tracker
        values = dump(settings)
        if name in ("wandb", "trackio"):  # their first argument is the project
            project = os.environ.get(f"{name.upper()}_PROJECT") or "hfgen"
            tracker = kind(project, resume="allow", config=values, **self._identity(name, title))
            tracker.start()
            return tracker
        tracker = kind(title, self.folder.path) if kind.requires_logging_directory else kind(title)
        tracker.start()
        plain = {key: value if isinstance(value, int | float) else show(value) for key, value in values.items()}
        tracker.store_init_configuration(plain)
        return tracker

    def _identity(self, tracker: str, title: str) -> dict[str, Any]:
        """The arguments by which a tracker knows this run again when it resumes. Runs of hfgen 0.1.0 have no id."""
        run_id = self.folder.read().id or f"{zlib.crc32(bytes(self.folder.path.resolve())):08x}"
        if tracker == "trackio":
            return {"name": f"{title}-{run_id}"}
        name, run_id = os.environ.get("WANDB_NAME") or title, os.environ.get("WANDB_RUN_ID") or run_id
        return {"name": name, "id": run_id, "dir": self.folder.path, "allow_val_change": True}

    def _forget_after(self, step: int) -> None:
        kept = []
        for line in self.folder.metrics.read_bytes().splitlines() if self.folder.metrics.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a kill may have cut the last line short
                kept += [line.decode() + "\n"] if json.loads(line)["step"] <= step else []
        write_text(self.folder.metrics, "".join(kept))
        for path in self.folder.previews.rglob("step-*.png"):
            if path.stem[5:].isdecimal() and int(path.stem[5:]) > step:
                path.unlink()

    @contextlib.contextmanager
    def _tolerating(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                log.warning(f"Cannot write to {name}: {first_line(error)}. Training goes on.")
            self._failed.add(name)
