"""The conditions of an ONNX export: the denoiser's inputs, the graphs that make them, and the card's code for each."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfgen.export import onnx
from hfgen.export.checking import normal
from hfgen.pipelines import tasks
from hfgen.pipelines.image import ClassId

_PROMPTS = ["a red box", "", "light blue"]


class ConditionCode:
    """Its code fills the dicts `condition` and `null`, which guidance leads away from. Its examples are three each."""

    def __init__(self, pipeline: Any, folder: Path) -> None:
        self.pipeline, self.folder = pipeline, folder
        self.inputs: dict[str, Tensor] = {}
        """Of the denoiser."""
        self.arguments: dict[str, Any] = {}
        self.call: dict[str, Any] = {}
        """The same conditions: for the card's `sample`, and for the pipeline."""
        self.loading: list[str] = []
        self.parameters: list[str] = []
        self.code: list[str] = []
        self.example: list[str] = []
        self.errors: list[float] = []
        self.meaning, self.note, self.finishing = "", "", "{}"
        conditions = pipeline.conditions
        self.has_null = bool(pipeline.num_classes or conditions.text_dim or conditions.number_names)
        if conditions.task:
            self._add_image()
        if conditions.number_names:
            self._add_numbers()
        if conditions.text_dim:
            self._add_text()
        if pipeline.num_classes:
            self._add_classes()

    def finish(self, images: Tensor) -> Any:
        """What the code in `finishing` does."""
        if self.pipeline.conditions.is_back_projected:
            return self._project(images, torch.from_numpy(self.arguments["image"]))
        if "repaint" not in self.arguments:
            return images
        return np.where(self.arguments["repaint"] == 0, self.arguments["image"], images)

    def _project(self, images: Tensor, image: Tensor) -> Tensor:
        return tasks.match_small(images, image, self.pipeline.conditions.upscale)

    def _add_classes(self) -> None:
        classes = self.pipeline.num_classes
        self.arguments["class_ids"] = ids = [0, classes // 2, classes - 1]
        self.call["class_labels"] = list(map(ClassId, ids))
        self.inputs["labels"] = self.pipeline.label_rows(self.call["class_labels"])
        self.parameters.append("class_ids=0")
        self.code += [f'condition["labels"] = {onnx.label_rows(classes)}', 'null["labels"] = 0 * condition["labels"]']

    def _add_numbers(self) -> None:
        conditions = self.pipeline.conditions
        mean, std = list(conditions.number_mean), list(conditions.number_std)
        self.arguments["numbers"] = self.call["numbers"] = normal(3, len(mean)).numpy() * std + mean
        self.inputs["numbers"] = tasks.network_numbers(conditions, self.call["numbers"])
        self.parameters.append("numbers")
        self.example.append(f"numbers={mean}")
        self.code += [
            f"numbers = np.broadcast_to((np.asarray(numbers) - {mean}) / {std}, (len(noise), {len(mean)}))",
            'condition["numbers"] = np.float32(np.pad(numbers, ((0, 0), (0, 1)), constant_values=1))',
            'null["numbers"] = 0 * condition["numbers"]',
        ]

    def _add_text(self) -> None:
        encoder = self.pipeline.text_encoder
        self.inputs |= self.pipeline.encode_prompt(_PROMPTS).condition
        ids, mask = encoder.tokenize(_PROMPTS)
        tokens = {"ids": ids} if encoder.is_clip else {"ids": ids, "mask": mask}

        def encode(ids: Tensor, mask: Tensor | None = None) -> Tensor:
            return encoder.encode(ids, mask).states

        self.errors.append(onnx.write_graph(self.folder / "text_encoder.onnx", encode, encoder, tokens, "states"))
        tokenizer, words = copy.deepcopy(encoder.tokenizer.backend_tokenizer), encoder.tokenizer
        tokenizer.enable_truncation(encoder.config.length)
        tokenizer.enable_padding(pad_id=words.pad_token_id, pad_token=words.pad_token, length=encoder.config.length)
        tokenizer.save(str(self.folder / "tokenizer.json"))
        self.arguments["prompt"] = self.call["prompt"] = _PROMPTS
        self.loading += [
            'text_encoder = load("text_encoder.onnx")',
            'tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))',
        ]
        self.loading.insert(0, "from tokenizers import Tokenizer\n")
        self.parameters += ['prompt=""', 'negative_prompt=""']
        self.example.append('prompt="a photograph"')
        self.code += [
            "for inputs, text in ((condition, prompt), (null, negative_prompt)):",
            "    tokens = tokenizer.encode_batch([text] * len(noise) if isinstance(text, str) else text)",
            "    ids = np.array([own.ids for own in tokens], np.int64)",
        ]
        if not encoder.is_clip:
            self.code.append("    mask = np.array([own.attention_mask for own in tokens], bool)")
        self.code.append(f'    inputs["encoder_hidden_states"] = text_encoder({", ".join(f"{n}={n}" for n in tokens)})')
        if "encoder_attention_mask" in self.inputs:
            self.code.append('    inputs["encoder_attention_mask"] = mask')
        self.note += " Prompts need `tokenizers` too."

    def _add_image(self) -> None:
        pipeline, conditions = self.pipeline, self.pipeline.conditions
        height, width = (side // conditions.upscale for side in pipeline.image_shape[1:])
        channels = pipeline.image_shape[0] if conditions.task == "inpaint" else conditions.image_channels
        pixels = normal(3, channels, height, width).sigmoid().mul(255).round() / 255
        given = {"image": 2 * pixels - 1}
        self.call |= {"image": pixels, "noise_level": 0.0}
        self.example.append(f"image=np.zeros({(1, channels, height, width)}, np.float32)")
        self.meaning = f" `image` is float32 [N, {channels}, {height}, {width}] in [-1, 1]."
        if conditions.task == "inpaint":
            given["repaint"] = self.call["mask_image"] = (normal(3, 1, height, width) > 1).float()
            self.example.append(f"repaint=np.ones({(1, 1, height, width)}, np.float32)")
            self.meaning += " `repaint` is 1 or 0 for each pixel."
            self.finishing = "np.where(repaint == 0, image, {})"
        if conditions.is_back_projected:
            both = {"images": normal(3, *pipeline.image_shape).tanh(), **given}
            path = self.folder / "projection.onnx"
            self.errors.append(onnx.write_graph(path, self._project, torch.nn.Module(), both, "projected"))
            self.loading.append('project = load("projection.onnx")')
            self.finishing = "project(images={}, image=image)"

        owner = pipeline.autoencoder() if pipeline.latent_space else torch.nn.Module()

        def encode(image: Tensor, repaint: Tensor | None = None) -> Tensor:
            space = pipeline.latent_space
            to_latents = partial(space.encode, owner) if space else None
            return tasks.network_image(conditions, image, repaint, to_latents, 0 * image[:, 0, 0, 0], torch.zeros)

        self.errors.append(onnx.write_graph(self.folder / "condition.onnx", encode, owner, given, "condition_image"))
        self.inputs["condition_image"] = encode(**given)
        self.arguments |= {name: value.numpy() for name, value in given.items()}
        self.loading.append('image_encoder = load("condition.onnx")')
        self.parameters += given
        self.code.append(f'condition["condition_image"] = image_encoder({", ".join(f"{n}={n}" for n in given)})')
