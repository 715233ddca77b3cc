"""`hfgen convert`: from a snapshot's path or URL to a saved pipeline."""

import hashlib
import shutil
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants
from tqdm import tqdm

from hfgen import registry
from hfgen.errors import UserError, first_line
from hfgen.files import checksum, replacing
from hfgen.outputs import require_new
from hfgen.pipelines.auto import AutoPipeline
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.card import NVIDIA_LICENSE, model_card
from hfgen.pipelines.snapshot import Stored, read_snapshot

TRANSFER_NETS = "https://nvlabs-fi-cdn.nvidia.com/stylegan2-ada-pytorch/pretrained/transfer-learning-source-nets/"
ALIASES = {
    "ffhq256": "ffhq-res256-mirror-paper256-noaug.pkl",
    "ffhq512": "ffhq-res512-mirror-stylegan2-noaug.pkl",
    "ffhq1024": "ffhq-res1024-mirror-stylegan2-noaug.pkl",
    "celebahq256": "celebahq-res256-mirror-paper256-kimg100000-ada-target0.5.pkl",
    "lsundog256": "lsundog-res256-paper256-kimg100000-noaug.pkl",
}


def convert(source: str | Path) -> Pipeline:
    """An EDM, EDM2 or StyleGAN2-ADA snapshot, by path, URL or alias. Nothing in the file runs."""
    with _local_copy(_address(str(source))) as path:
        snapshot, fingerprint = read_snapshot(path), f"{checksum(path):08x}"
    network = next((snapshot[key] for key in ("ema", "G_ema", "G") if snapshot.get(key)), None)
    if not isinstance(network, Stored) or str(network.class_name) not in registry.CONVERTERS:
        raise UserError(f"{source} is not a snapshot of EDM, EDM2 or StyleGAN2-ADA: it holds none of their networks.")
    method, converter = registry.CONVERTERS[network.class_name]
    try:
        pipeline = registry.load(converter)(snapshot)
    except UserError:
        raise
    except (LookupError, AttributeError, TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        raise UserError(f"The network in {source} is not laid out as {method}'s are: {first_line(error)}.") from None
    project, license = (
        ("stylegan2-ada-pytorch", NVIDIA_LICENSE) if method == "stylegan2" else (method, "cc-by-nc-sa-4.0")
    )
    facts = {"Converted from": f"{path.name}, a snapshot in the format of NVlabs/{project}"}
    pipeline.card = model_card(path.stem, pipeline.use(), method=method, facts=facts, license=license)
    pipeline.run_id = f"snapshot-{fingerprint}"
    return pipeline


def convert_to(source: str, out: Path, overwrite: bool = False) -> None:
    require_new(out, overwrite)
    convert(source).save_pretrained(out, overwrite=overwrite)


def load_any(model: str) -> Pipeline:
    """What `AutoPipeline` loads, or a snapshot. One that has to be downloaded is converted once, and then cached."""
    address = _address(model)
    if urlsplit(address).scheme in ("http", "https"):
        name = f"snapshot-{hashlib.sha256(address.encode()).hexdigest()[:32]}"
        if not (cached := Path(constants.HF_ASSETS_CACHE, "hfgen", name)).exists():
            with replacing(cached) as draft:
                convert_to(address, draft)
        return AutoPipeline.from_pretrained(cached)
    return convert(model) if model.lower().endswith(".pkl") else AutoPipeline.from_pretrained(model)


def _address(source: str) -> str:
    return TRANSFER_NETS + ALIASES[source] if source in ALIASES and not Path(source).exists() else source


@contextmanager
def _local_copy(source: str) -> Iterator[Path]:
    url = urlsplit(source)
    if url.scheme not in ("http", "https"):
        if not Path(source).expanduser().is_file():
            raise UserError(f"{source} is not a file. Give a snapshot's path, or an http or https URL.")
        yield Path(source).expanduser()
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, Path(unquote(url.path)).name.strip(".") or "snapshot.pkl")
        try:
            with urllib.request.urlopen(source, timeout=30) as response, path.open("wb") as file:
                with tqdm.wrapattr(response, "read", total=response.length, disable=None, leave=False) as stream:
                    shutil.copyfileobj(stream, file)
                if response.length:
                    raise ConnectionError(f"the last {response.length:,} bytes did not arrive")
        except (OSError, HTTPException, ValueError) as error:
            raise UserError(f"Cannot download {source}: {first_line(error)}. Check the URL and try again.") from None
        yield path
