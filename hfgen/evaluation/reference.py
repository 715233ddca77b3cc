"""A dataset's features, computed once by all processes together and then read from a cache."""

import hashlib
import logging
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from pathlib import Path

import torch
from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from hfgen.data.dataset import Dataset
from hfgen.data.records import Broken, fetch, read_block
from hfgen.data.scan import Scan
from hfgen.errors import UserError, first_line
from hfgen.evaluation.features import FeatureNetwork
from hfgen.evaluation.metrics import Moments
from hfgen.files import replacing
from hfgen.runtime.world import World

log = logging.getLogger(__name__)

KEPT_BYTES = 2**29
"""The moments cover every image. Of the features themselves, an even selection of at most this size is kept."""


@dataclass
class Reference:
    vectors: Tensor
    moments: Moments | None
    """None for features that are bytes, which serve only to find neighbours."""
    class_counts: Tensor
    failed: Tensor
    """[N, 2]: the block and row of each sample that could not be used."""

    @property
    def count(self) -> int:
        return int(self.class_counts.sum())


def load_reference(dataset: Dataset, network: FeatureNetwork, world: World) -> Reference | None:
    """Every process calls this, and the main one gets the result."""
    path = world.on_main(lambda: _cache_path(dataset, network))
    reference = _read(path) if world.is_main and path else None
    if world.on_main(lambda: reference is not None and _still_broken(dataset, reference.failed)):
        return reference
    reference = _compute(dataset, network, world)
    if reference and path:
        _write(reference, path)
    return reference


def _compute(dataset: Dataset, network: FeatureNetwork, world: World) -> Reference | None:
    scan = Scan(dataset, world.rank, world.size)
    kept: list[tuple[tuple[int, int], Tensor]] = []
    moments, counts = None, torch.zeros(max(1, dataset.info.num_classes), dtype=torch.long)
    for place, images, labels in scan.chunks():
        vectors = network.extract(images, world.device).vectors
        if vectors.is_floating_point():
            moments = moments or Moments.of(vectors[:0])
            moments.add(vectors)
        counts += torch.tensor([0] * len(labels) if dataset.info.label_dim else labels).bincount(minlength=len(counts))
        stride = -(-dataset.info.count * vectors[0].nbytes // KEPT_BYTES)
        kept.append((place, vectors[-place[1] % stride :: stride].clone()))
    shares = world.collect((kept, moments, counts, scan.failed, scan.broken))

    def check() -> None:
        broken = {name: entry for *_, found in shares for name, entry in found.items()}
        dataset.check_broken(broken.values())
        if (count := sum(int(share[2].sum()) for share in shares)) < 8:
            remedy = " Hold out more, or use all with data.validation=null." if dataset.settings.validation else ""
            raise UserError(
                f"Scores need at least 8 images to compare with, and {dataset.settings.source} gives {count}.{remedy}"
            )
        _warn_of(list(broken))

    world.on_main(check)
    if not world.is_main:
        return None
    chunks = sorted((chunk for share in shares for chunk in share[0]), key=lambda chunk: chunk[0])
    sums = [share[1] for share in shares if share[1]]
    return Reference(
        torch.cat([vectors for _, vectors in chunks]),
        reduce(Moments.__add__, sums) if sums else None,
        torch.stack([share[2] for share in shares]).sum(0),
        torch.tensor(sorted({place for share in shares for place in share[3]}), dtype=torch.long).reshape(-1, 2),
    )


def _still_broken(dataset: Dataset, failed: Tensor) -> bool:
    """A file can become readable without changing: when a decoder is installed, say, or a disk is mounted."""
    names = []
    for index, places in groupby(failed.tolist(), key=lambda place: place[0]):
        block = read_block(dataset.source.blocks[index])
        if isinstance(block, Broken):
            names.append(block.name)
            continue
        for _, row in places:
            if not 0 <= row < len(block):
                return False
            record = block[row]
            if not isinstance(dataset.sample(record, dataset.decoder(fetch(record))), Broken):
                return False
            names.append(record.name)
    _warn_of(names)
    return True


def _warn_of(broken: list[str]) -> None:
    if broken:
        log.warning(f"Left out {len(broken):,} broken files, such as {broken[0]}.")


def _cache_path(dataset: Dataset, network: FeatureNetwork) -> Path | None:
    if network.version is None:
        return None
    key = repr((network.name, network.version, dataset.fingerprint(), KEPT_BYTES))
    return Path(constants.HF_ASSETS_CACHE, "hfgen", f"reference-{hashlib.sha256(key.encode()).hexdigest()}.safetensors")


def _read(path: Path) -> Reference | None:
    try:
        saved = load_file(path)
        count = int(saved["class_counts"].sum())
        moments = Moments(count, saved["total"], saved["products"]) if "total" in saved else None
        return Reference(saved["vectors"], moments, saved["class_counts"], saved["failed"])
    except (OSError, SafetensorError, KeyError):
        return None


def _write(reference: Reference, path: Path) -> None:
    tensors = {"vectors": reference.vectors, "class_counts": reference.class_counts, "failed": reference.failed}
    if reference.moments:
        tensors |= {"total": reference.moments.total, "products": reference.moments.products}
    try:
        with replacing(path) as draft:
            save_file(tensors, draft)
    except (OSError, SafetensorError) as error:
        log.warning(f"Cannot cache the data's features in {path.parent}: {first_line(error)}.")
