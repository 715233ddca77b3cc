"""A model repository on the Hub: whose model it holds, and uploading a pipeline without harm to what is there."""

import json
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download

from hfgen import hub
from hfgen.errors import UserError, listing
from hfgen.pipelines.card import Card
from hfgen.pipelines.layout import CARD, INDEX, PREVIEW, RUN_KEY, own_files

log = logging.getLogger(__name__)

_OF_A_MODEL = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".onnx", ".gguf", ".h5", ".msgpack", ".npz")


@dataclass(frozen=True)
class Contents:
    """Of a repository's main branch, at one commit."""

    repo_id: str
    is_private: bool
    files: list[str]
    index: dict[str, Any]
    card: Card | None

    @classmethod
    def fetch(cls, repo_id: str, token: str | None = None) -> "Contents":
        with hub.explained(f"the repository {repo_id}"), tempfile.TemporaryDirectory() as scratch:

            def read() -> Any:
                info = HfApi(token=token).model_info(repo_id)
                for name in {file.rfilename for file in info.siblings or ()} & {INDEX, CARD, PREVIEW}:
                    hf_hub_download(repo_id, name, revision=info.sha, token=token, local_dir=scratch)
                return info

            info, index = hub.persist(read, repo_id), Path(scratch, INDEX)
            try:
                parsed = dict(json.loads(index.read_bytes()))
            except (OSError, ValueError, TypeError):
                parsed = {}
            files = [file.rfilename for file in info.siblings or ()]
            return cls(repo_id, bool(info.private), files, parsed, Card.read(Path(scratch)))

    @property
    def visibility(self) -> str:
        return "private" if self.is_private else "public"

    def require_room_for(self, run_id: str | None, card: Card | None) -> None:
        """Refuse if it holds another model. Those of hfgen 0.1.0 have no run id, and are known by their settings."""
        model = [name for name in self.files if name.endswith((INDEX, "config.json", "pipeline.py", *_OF_A_MODEL))]
        if run_id or self.index.get(RUN_KEY):
            is_same = self.index.get(RUN_KEY) == run_id
        else:
            # Later versions have more keys, and leave out the paths that it showed.
            theirs = {line for line in self.card.settings if "/" not in line} if self.card else set()
            is_same = bool(card and theirs and theirs <= card.settings)
        if model and not is_same:
            raise UserError(
                f"{self.repo_id} holds another model ({listing(model, 2)}). Choose another repository, or add "
                "--overwrite (in Python, overwrite=True) to replace that model and its card."
            )


def upload_pipeline(folder: Path, there: Contents, message: str, overwrite: bool = False, **options: Any) -> str:
    """Upload a scratch copy of a saved pipeline as one commit. Without `overwrite`, an edited card on the Hub stays."""
    names = set(own_files(folder))
    if card := Card.read(folder):
        card = card.located_at(there.repo_id)
        card.write(folder)
    if there.card and not overwrite and (kept := there.card.users_files()):
        names -= kept
        if CARD in kept and card and card.text != there.card.text:
            log.info(f"The card of {there.repo_id} has been edited, so it stays.")
    # Weights that were once sharded differently would otherwise stay, and be loaded in place of these.
    stale = [f"{part.name}/diffusion_pytorch_model{end}" for part in folder.iterdir() for end in ("-*", ".*.json")]
    if there.card and there.card.preview and (overwrite or PREVIEW not in there.card.users_files()):
        stale += [PREVIEW] if CARD in names else []
    return hub.upload(folder, there.repo_id, message, allow_patterns=sorted(names), delete_patterns=stale, **options)
