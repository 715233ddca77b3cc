"""Pipelines whose `unet` takes a LoRA, and the saved form of one: the adapter, and where its base model is."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from hfgen import hub
from hfgen.errors import UserError, first_line, listing
from hfgen.files import link_or_copy
from hfgen.models import lora
from hfgen.models.base import rebuilt
from hfgen.models.text_encoder import TextEncoder
from hfgen.pipelines import layout
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.card import Card, Use

_SAMPLING = ("num_inference_steps", "guidance_scale", "guidance_interval")
"""The options that a saved LoRA has as a model of its own, but does not bring to a model that loads it."""


class Base(NamedTuple):
    model: str
    """A Hub id or, without a `revision`, a pipeline's folder."""
    revision: str | None


class Adapter(NamedTuple):
    """What a network with a LoRA keeps of the model without it."""

    config: dict[str, Any]
    options: dict[str, Any]
    has_text_encoder: bool
    base: Base | None = None
    whole: tuple[str, ...] = ()
    """The tensors that were trained whole, such as the embeddings of new classes."""
    replaced: dict[str, Tensor] | None = None
    """The tensors that those replaced, or that the network has lost."""


class LoraPipeline(Pipeline):
    scheduler: Any
    _identity: tuple[Card | None, str | None] = None, None
    """The card and the run of the model without its LoRA."""

    @property
    def adapter(self) -> Adapter | None:
        return vars(self.unet).get("adapter")

    def describe_as_base(self) -> Adapter:
        return Adapter(_as_json(self.unet.config), _as_json(self.options), self.text_encoder is not None)

    def load_lora_weights(
        self,
        pretrained_model_name_or_path: str | Path,
        weight_name: str | None = None,
        scale: float = 1.0,
        **download: Any,
    ) -> None:
        """Add the LoRA of a run, a folder, a file or a Hub id, with any classes and conditions that it gained.

        `scale` multiplies its effect. Other keywords are the Hub client's, such as `revision`.
        """
        if self.adapter:
            raise UserError("This model has a LoRA already. Call fuse_lora() to keep it, or unload_lora_weights().")
        path = _locate(pretrained_model_name_or_path, weight_name, download)
        file = lora.AdapterFile(path)
        try:
            network = rebuilt(self.unet, file.own.get("config", {}), file.whole)
        except (RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"{file.name} is for another model: {first_line(error)}.") from None
        kept = network.state_dict().keys() - file.whole.keys()
        file.add_to(network, scale)
        replaced = {name: tensor for name, tensor in self.unet.state_dict().items() if name not in kept}
        network.adapter = self.describe_as_base()._replace(whole=tuple(file.whole), replaced=replaced)
        if file.own.get("has_text_encoder") and self.text_encoder is None:
            if not (path.parent / layout.TEXT_ENCODER).is_dir():
                raise UserError(f"{path} adds captions, and needs the folder {layout.TEXT_ENCODER} that was beside it.")
            encoder: Any = TextEncoder.from_pretrained(path.parent / layout.TEXT_ENCODER)
            self.register_modules(text_encoder=encoder.to(self.device))
        self.register_modules(unet=network)
        self._set_options(file.own.get("options", {}))
        self._identity = self.card, self.run_id  # it is another model now, which must not be pushed over this one
        self.card, self.run_id = self.card and self.card.noting("A LoRA has been added to the weights."), None

    def fuse_lora(self, lora_scale: float = 1.0) -> None:
        """Add the LoRA's effect into the weights for good. The model is then an ordinary one, and saves whole."""
        if self.adapter is None:
            raise UserError("This model has no LoRA to fuse. Call load_lora_weights first.")
        self.register_modules(unet=lora.fused(self.unet, lora_scale))
        self.card, self.revision = self.card and self.card.for_use(self.use()), None

    def unload_lora_weights(self) -> None:
        """Go back to the model without the LoRA, unless that has been fused."""
        if adapter := self.adapter:
            self.register_modules(unet=rebuilt(self.unet, adapter.config, adapter.replaced))
            self._set_options({key: value for key, value in adapter.options.items() if key not in _SAMPLING})
            if not adapter.has_text_encoder:
                self.register_modules(text_encoder=None)
            self.card, self.run_id = self._identity

    @contextlib.contextmanager
    def with_lora_fused(self) -> Iterator[None]:
        """Inside, it is the ordinary model that `fuse_lora` would make."""
        network = self.unet
        if self.adapter:
            self.register_modules(unet=lora.fused(network))
        try:
            yield
        finally:
            self.register_modules(unet=network)

    def use(self) -> Use:
        if not (self.adapter and self.adapter.base):
            return super().use()
        note = f"It is a LoRA. `pipe.load_lora_weights` adds it to its base model, from `{layout.LORA}`."
        return super().use()._replace(note=note, tags=("lora",))

    def write(self, folder: Path, **options: Any) -> None:
        """A model that was trained as a LoRA is saved as one. With one that was added to it, it is saved fused."""
        if not (self.adapter and self.adapter.base):
            with self.with_lora_fused():
                self.write_whole(folder, **options)
            return
        adapter, base = self.adapter, self.adapter.base
        own = _as_json(self.options)
        sampling = {key: own.pop(key) for key in _SAMPLING if key in own}
        changes: dict[str, Any] = {
            "config": _changed(adapter.config, _as_json(self.unet.config)),
            "options": _changed(adapter.options, own),
        }
        if self.text_encoder is not None and not adapter.has_text_encoder:
            changes["has_text_encoder"] = True
            self.text_encoder.save_pretrained(folder / layout.TEXT_ENCODER)
        prefix = "transformer" if type(self.unet).__name__ == "DiTTransformer2DModel" else "unet"
        lora.save_adapter(self.unet, folder / layout.LORA, prefix, adapter.whole, changes)
        if base.revision is None:
            shutil.copytree(base.model, folder / layout.BASE, copy_function=link_or_copy)
        entry = {"base_model": base.revision and base.model, "revision": base.revision}
        layout.write_lora_index(folder, entry | {"options": sampling, "sampler": self.sampler_options()}, self.run_id)

    def write_whole(self, folder: Path, **options: Any) -> None:
        super().write(folder, **options)

    def sampler_options(self) -> dict[str, Any]:
        """As JSON, for `restore_sampler`."""
        return _as_json(self.scheduler.config)

    def restore_sampler(self, options: dict[str, Any]) -> None:
        self.scheduler = type(self.scheduler).from_config(options)

    def become(self, folder: Path, entry: dict[str, Any], model: str, revision: str | None) -> None:
        """From the base model to the LoRA that is saved in `folder`. `entry` is from that folder's index."""
        if self.adapter:
            self.fuse_lora()
        self.load_lora_weights(folder)
        self.unet.adapter = self.unet.adapter._replace(base=Base(model, revision))
        self._set_options(entry["options"])
        self.restore_sampler(entry["sampler"])

    def _set_options(self, options: dict[str, Any]) -> None:
        self.register_to_config(**{key: value for key, value in options.items() if key in self.options})


def _locate(source: str | Path, name: str | None, download: dict[str, Any]) -> Path:
    def pick(names: list[str]) -> list[str]:
        found = [other for other in names if other.endswith(".safetensors") and "/" not in other]
        if name or layout.LORA in found or len(found) == 1:
            return [name or (layout.LORA if layout.LORA in found else found[0])]
        raise UserError(f"{source} has no {layout.LORA}. Name its LoRA as weight_name=: {listing(found) or 'none'}.")

    def with_text_encoder(names: list[str]) -> list[str]:
        is_ours = layout.INDEX in names and layout.LORA in names
        return pick(names) + [other for other in names if is_ours and other.startswith(f"{layout.TEXT_ENCODER}/")]

    path = Path(source).expanduser()
    if not path.exists():
        path = hub.download(str(source), f"the LoRA {source}", with_text_encoder, **download)
    elif path.is_file():
        return path
    elif (path / "run.json").is_file():
        path /= "pipeline"
    return path / pick([file.name for file in path.glob("*")])[0]


def _as_json(config: Any) -> dict[str, Any]:
    return json.loads(json.dumps({key: value for key, value in config.items() if not key.startswith("_")}))


def _changed(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in after.items() if before.get(key) != value}
