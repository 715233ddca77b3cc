"""Writing a dataset decoded: to one `.npz` file, or to parquet shards that `datasets` reads too."""

import io
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from hfgen.data.dataset import DataInfo
from hfgen.data.latents import MARK, PackedLatents
from hfgen.data.scan import Scan
from hfgen.data.writing import write_images, write_shards
from hfgen.errors import UserError

_GROUP_BYTES = 2**23


def pack(
    scan: Scan, out: Path, latents: PackedLatents | None, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> None:
    """With `latents`, what `transform` makes of each batch is written as such."""
    batches = ((transform(images), labels) for images, labels in scan.checked())
    if out.suffix.lower() == ".npz":
        write_images(batches, out, scan.dataset.info.class_names, latents)
    else:
        _write_parquet(batches, out.resolve(), scan.dataset.info, latents)


def _write_parquet(
    batches: Iterable[tuple[np.ndarray, Sequence[int]]], folder: Path, info: DataInfo, latents: PackedLatents | None
) -> None:
    """PNGs in a column `image` or `.npy` files in `latent`, and ids in `label`. Small row groups shuffle well."""
    import datasets

    if info.shape[0] > 4 and not latents:
        raise UserError(f"Parquet shards hold images of up to 4 channels, not {info.shape[0]}. Pack to a .npz file.")
    column, feature, cell = ("latent", datasets.Value("binary"), _npy) if latents else ("image", datasets.Image(), _png)
    labelled = {"label": datasets.ClassLabel(names=list(info.class_names))} if info.class_names else {}
    if info.label_dim:
        labelled = {"label": datasets.List(datasets.Value("float32"), info.label_dim)}
    schema = datasets.Features({column: feature, **labelled}).arrow_schema
    schema = schema.with_metadata(schema.metadata | ({MARK: latents.to_json()} if latents else {}))
    group_rows = min(100, max(1, _GROUP_BYTES // (4 * prod(latents.shape) if latents else prod(info.shape))))
    rows = ({column: cell(x), "label": label} for batch in batches for x, label in zip(*batch, strict=True))
    groups = (pa.Table.from_pylist(group, schema) for group in iter(lambda: list(islice(rows, group_rows)), []))
    write_shards(groups, folder, statistics=list(labelled))


def _png(pixels: np.ndarray) -> Any:
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(buffer := io.BytesIO(), "png")
    return {"bytes": buffer.getvalue(), "path": None}


def _npy(moments: np.ndarray) -> Any:
    np.save(buffer := io.BytesIO(), moments)
    return buffer.getvalue()
