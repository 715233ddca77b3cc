"""Putting a freshly saved pipeline into a folder that may hold an earlier one, and files of the user's."""

import re
import shutil
from pathlib import Path

from hfgen.outputs import refuse_to_replace
from hfgen.pipelines.card import Card
from hfgen.pipelines.layout import INDEX, PREVIEW, is_saved_by_hfgen, own_files

_STUB = re.compile(rb"from hfgen import \w+\r?\n")


def merge(draft: Path, folder: Path, overwrite: bool) -> None:
    """Move the files of `draft` into `folder`. An edited card there stays, and so does every other file."""
    names = sorted(files_in(draft), key=lambda name: name == INDEX)  # the index comes last
    kept = set() if overwrite else _users_card(folder)
    is_ours = is_saved_by_hfgen(folder)
    in_the_way = [folder / name for name in names if (folder / name).exists()]
    refuse_to_replace((path for path in in_the_way if not is_ours or _is_users_code(path)), overwrite)
    for part in {Path(name).parent for name in names if re.search(r"model(-\d+-of-\d+)?\.safetensors$", name)}:
        for shard in filter(_is_shard, (folder / part).glob("*")) if is_ours or overwrite else ():
            shard.unlink()  # of weights that were split differently, which would be loaded in place of these
    for name in (name for name in names if name not in kept):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)


def carry_over(folder: Path, draft: Path) -> None:
    """Before `draft` replaces `folder`: copy into it what the user has added or edited."""
    if not folder.is_dir():
        return
    parts = own_files(folder) if is_saved_by_hfgen(folder) else []
    own = {name for name in parts if "/" not in name or (draft / name).exists() or _is_shard(folder / name)}
    edited = {name for name in own if _is_users_code(folder / name)} | _users_card(folder)
    for name in (set(files_in(folder)) - own) | edited:
        if name in edited or not (draft / name).exists():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).unlink(missing_ok=True)
            shutil.copy2(folder / name, draft / name, follow_symlinks=False)


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or path.is_file()]


def _users_card(folder: Path) -> set[str]:
    card = Card.read(folder)
    if card is None:
        return {PREVIEW} if (folder / PREVIEW).exists() else set()
    return card.users_files()


def _is_users_code(path: Path) -> bool:
    return path.suffix == ".py" and not _STUB.fullmatch(path.read_bytes())


def _is_shard(path: Path) -> bool:
    return bool(
        re.fullmatch(r"diffusion_pytorch_model(-\d+-of-\d+\.safetensors|\.safetensors\.index\.json)", path.name)
    )
