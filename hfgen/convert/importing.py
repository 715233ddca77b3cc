"""`hfgen convert`: from a snapshot's path or URL to a saved pipeline."""

import shutil
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tqdm import tqdm

from hfgen.convert.edm import convert_edm, convert_edm2
from hfgen.convert.snapshot import Stored, read_snapshot
from hfgen.errors import UserError, first_line
from hfgen.files import refuse_to_overwrite, replacing
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.card import model_card

LICENSE = "cc-by-nc-sa-4.0"

_CONVERTERS: dict[str, tuple[str, Callable[[dict[str, Any]], Pipeline]]] = {
    **dict.fromkeys(("VPPrecond", "VEPrecond", "EDMPrecond", "iDDPMPrecond"), ("edm", convert_edm)),
    "Precond": ("edm2", convert_edm2),
}


def convert(source: str | Path) -> Pipeline:
    """The averaged network of an EDM or EDM2 snapshot. Nothing in the file runs."""
    with _local_copy(str(source)) as path:
        snapshot = read_snapshot(path)
    network = snapshot.get("ema")
    if not isinstance(network, Stored) or str(network.class_name) not in _CONVERTERS:
        raise UserError(f"{source} is not a snapshot of EDM or EDM2: it has no network of theirs under `ema`.")
    method, converter = _CONVERTERS[network.class_name]
    try:
        pipeline = converter(snapshot)
    except UserError:
        raise
    except (LookupError, AttributeError, TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        raise UserError(f"The network in {source} is not laid out as {method}'s are: {first_line(error)}.") from None
    facts = {"Converted from": f"{path.name}, a snapshot in the format of NVlabs/{method}"}
    pipeline.card = model_card(path.stem, pipeline.usage(), method=method, facts=facts, license=LICENSE)
    return pipeline


def convert_to(source: str, out: Path) -> None:
    refuse_to_overwrite(out)
    pipeline = convert(source)
    with replacing(out.resolve()) as draft:
        pipeline.save_pretrained(draft)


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
