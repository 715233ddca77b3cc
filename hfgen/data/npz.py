"""Writing images to an `.npz` file batch by batch, in bounded memory."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hfgen.data.latents import MARK, PackedLatents
from hfgen.files import replacing


def write_npz(
    batches: Iterable[tuple[np.ndarray, Sequence[int] | None]],
    path: Path,
    class_names: Sequence[str],
    latents: PackedLatents | None = None,
) -> None:
    """Write `images` ([N, H, W, C]) or `latents` and, where there are some, `labels` and `class_names`."""
    count, shape = 0, (0, 0, 0)
    labels: list[Any] = []
    with replacing(path) as draft, tempfile.TemporaryFile(dir=path.parent) as pixels:
        for images, batch_labels in batches:  # the header needs the count, which is known only afterwards
            pixels.write(images.tobytes())
            count, shape = count + len(images), images.shape[1:]
            labels += batch_labels or []
        pixels.seek(0)
        extras = {"labels": np.array(labels, np.int64), "class_names": np.array(class_names)} if class_names else {}
        if labels and isinstance(labels[0], tuple):
            extras = {"labels": np.array(labels, np.float32)}
        with zipfile.ZipFile(draft, "w") as archive:
            with archive.open("latents.npy" if latents else "images.npy", "w", force_zip64=True) as member:
                header = {"descr": "<f4" if latents else "|u1", "fortran_order": False, "shape": (count, *shape)}
                np.lib.format.write_array_header_1_0(member, header)
                shutil.copyfileobj(pixels, member)
            for name, array in (extras | ({MARK: np.array([latents.to_json()])} if latents else {})).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
