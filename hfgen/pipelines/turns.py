"""The prompts and image files that `hfgen sample` is given. Samples take them in turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hfgen.data.pixels import SUFFIXES
from hfgen.data.storage.files import list_folder, suffix_of
from hfgen.errors import UserError
from hfgen.files import safe_name
from hfgen.outputs import recorded
from hfgen.pipelines.reading import GivenImages

GRID = "grid.png"


@dataclass(frozen=True)
class Turns:
    prompts: Sequence[str] = ()
    images: Sequence[Path] = ()
    masks: Sequence[Path] = ()
    """One for each image, or none."""

    @classmethod
    def find(cls, prompts: Sequence[str], image: Path | None, mask: Path | None, out: Path) -> Self:
        """`image` and `mask` are files, or folders whose files have the same stems."""
        if mask and not image:
            raise UserError("--mask needs an image to edit. Give one with --image.")
        images = _image_files(image, out) if image else []
        masks = _image_files(mask, out) if mask else []
        if mask and mask.is_dir():
            by_stem = {path.stem: path for path in masks}
            if len(by_stem) < len(masks):
                raise UserError(f"Several masks in {mask} have the same name. Give one folder of them at a time.")
            if missing := [path for path in images if path.stem not in by_stem]:
                raise UserError(f"{mask} holds no mask with the name of {missing[0]}.")
            masks = [by_stem[path.stem] for path in images]
        else:
            masks *= len(images)
        return cls(prompts, images, masks)

    def __len__(self) -> int:
        return max(len(self.prompts), len(self.images))

    def sizes(self) -> set[tuple[int, int]]:
        """Those of the images. One that cannot be read is refused here, before any sample is made."""
        return {GivenImages(path, "--image").sizes[0] for path in self.images}

    def arguments(self, numbers: Sequence[int]) -> dict[str, Any]:
        """For the call that makes the samples with these numbers."""
        lists: dict[str, Sequence[Any]] = {"prompt": self.prompts, "image": self.images, "mask_image": self.masks}
        return {name: [items[number % len(items)] for number in numbers] for name, items in lists.items() if items}

    def file_name(self, number: int) -> str:
        given = self.arguments([number])
        words = [path.stem for path in given.get("image", ())] + given.get("prompt", [])
        return "-".join([f"{number:06d}", *(safe_name(text, 48 // len(words)) for text in words)]) + ".png"


def _image_files(path: Path, out: Path) -> list[Path]:
    """Earlier samples in `out` are replaced, so none of them can be an input."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give an image file, or a folder of them.")
    if path.resolve().is_relative_to(out.resolve()):
        raise UserError(f"{path} lies in {out}, whose samples would be replaced. Choose another --out.")
    if not path.is_dir():
        return [path]
    found = [path / file.name for file in list_folder(path.resolve()) if suffix_of(file.name) in SUFFIXES]
    overviews = {path / name for name in recorded(path) if name == GRID}  # of samples that are now inputs
    found = [file for file in found if file not in overviews and not file.resolve().is_relative_to(out.resolve())]
    if not found:
        raise UserError(f"{path} holds no images.")
    return found
