"""Tiny pretrained networks and data, in place of those that recipes and the manual would download."""

import json
from pathlib import Path

import torch
from diffusers import AutoencoderKL

OF_THE_FILES = ("skeleton", "subjects", "validation_subjects", "unit", "up_axis", "source_fps")


def vae(folder, levels=4):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * levels, "up_block_types": ["UpDecoderBlock2D"] * levels}
    AutoencoderKL(block_out_channels=[4] * levels, norm_num_groups=2, **blocks).save_pretrained(folder)
    return str(folder)


def feature_network(folder):
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 6], depths=[1, 1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    preprocessing = {"size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return str(folder)


WORDS = "a red green blue box ring dot dark light left right top bottom".split()


def text_encoder(folder, kind="bert"):
    """A random one of width 8, which knows `WORDS`."""
    import tokenizers
    import transformers

    torch.manual_seed(0)
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", *WORDS, "[SEP]"])}
    end, size = vocabulary["[SEP]"], {"vocab_size": len(vocabulary)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    ends = [("[CLS]", 2), ("[SEP]", end)]
    core.post_processor = tokenizers.processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=ends)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]").save_pretrained(folder)
    small = size | {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "t5":
        config = transformers.T5Config(**size, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
        model = transformers.T5ForConditionalGeneration(config)
    elif kind == "clip":
        model = transformers.CLIPTextModel(transformers.CLIPTextConfig(**small, bos_token_id=2, eos_token_id=end))
    else:
        model = transformers.BertModel(transformers.BertConfig(**small, max_position_embeddings=64))
    model.save_pretrained(folder)
    return str(folder)


def for_recipe(settings, tiny):
    """The overrides under which a shipped config runs offline, on the built-in data of its method's tiny config."""
    data, overrides = settings.data, {}
    if not (data.source or "").startswith("builtin:"):
        overrides = {f"data.{key}": None for key in OF_THE_FILES if hasattr(data, key)}
        overrides["data.source"] = tiny["data.source"].replace("objects", "fashion")  # which is quick at any size
        overrides |= {"data.resolution": data.resolution or 32} if "data.resolution" in tiny else {}
    if data.vae:
        overrides |= {"data.vae": vae("vae"), "data.latent_mean": [0] * 4, "data.latent_std": [1] * 4}
    if spaces := getattr(settings.method, "spaces", None):
        overrides["method.spaces"] = [name if name in ("pixels", "random-convnet") else "net" for name in spaces]
        feature_network("net")
    if getattr(settings.method, "repa_weight", 0):
        overrides |= {"method.repa_encoder": feature_network("net"), "method.repa_width": 8}
    return overrides
