"""Text to image on emoji and their names: does a model use its captions, and can it pair what it never saw together?

    apt install fonts-noto-color-emoji unicode-data
    python benchmarks/captions.py draw emoji
    hfgen train flow data.source=emoji data.validation=validation train.steps=4000 run.dir=runs/emoji
    python benchmarks/captions.py score emoji runs/emoji

`validation` holds a tenth of the emoji, each with all its skin tones. `test` holds one skin tone of some others.
"""

import argparse
import json
import re
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

import hfgen
from hfgen.pipelines.drawing import from_bytes, grid, to_bytes
from hfgen.pipelines.previews import with_captions
from hfgen.runtime.randomness import numbered_generators

TONES = ("light", "medium-light", "medium", "medium-dark", "dark")
SIDE, DRAWS, GUIDANCE = 32, 4, 3.0
_TONE = re.compile(rf"[:,] ({'|'.join(TONES)}) skin tone")


def split_of(name: str) -> str:
    base, tones = _TONE.sub("", name), _TONE.findall(name)
    key = zlib.crc32(base.encode())
    if key % 10 == 0:
        return "validation"
    return "test" if key % 10 < 3 and name == f"{base}: {TONES[key // 10 % 5]} skin tone" and tones else "train"


def draw(out: Path, share: Path) -> None:
    font = ImageFont.truetype(share / "fonts/truetype/noto/NotoColorEmoji.ttf", 109)
    listing = (share / "unicode/emoji/emoji-test.txt").read_text(encoding="utf-8")
    out.mkdir(parents=True)
    rows: list[dict[str, str]] = []
    for text, name in re.findall(r"; fully-qualified +# (\S+) E[\d.]+ (.*)", listing):
        if font.getlength(text) > 140:
            raise SystemExit("Joined emoji need a Pillow with Raqm: apt install libfribidi0")
        image = Image.new("RGB", (136, 136), "white")
        ImageDraw.Draw(image).text((0, 4), text, font=font, embedded_color=True)
        rows.append({"file_name": f"{len(rows):04d}.png", "text": name, "split": split_of(name)})
        image.resize((SIDE, SIDE), Image.Resampling.LANCZOS).save(out / rows[-1]["file_name"])
    (out / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))


@torch.no_grad()
def score(data: Path, model: Path, sheet: Path) -> None:
    rows = [json.loads(line) for line in (data / "metadata.jsonl").read_text().splitlines()]
    stored = np.stack([np.asarray(Image.open(data / row["file_name"])) for row in rows])
    images = dict(zip((row["text"] for row in rows), from_bytes(torch.from_numpy(stored)), strict=True))
    pipe = hfgen.AutoPipeline.from_pretrained(model)
    pipe.set_progress_bar_config(disable=True)

    names = [row["text"] for row in rows if row["split"] == "validation"]
    clean, random = torch.stack([images[name] for name in names]), torch.Generator().manual_seed(0)
    t = (0.3 + torch.randn(len(clean), 1, 1, 1, generator=random)).sigmoid()  # as an automatically sized flow draws it
    noisy = clean.lerp(torch.randn(clean.shape, generator=random), t)
    right = pipe.encode_prompt(names).states
    losses = [
        ((pipe.denoise(noisy, t, prompt_embeds=text) - clean) / t.clamp(min=0.2)).square().mean((1, 2, 3))
        for text in (right, right[torch.randperm(len(names), generator=random)])
    ]
    error = (losses[1] - losses[0]).std() / len(names) ** 0.5
    print(f"Loss on {len(names)} held-out emoji: {losses[0].mean():.4f} with their captions, ", end="")
    print(f"{losses[1].mean():.4f} with shuffled ones (standard error of the difference {error:.4f})")

    names = [row["text"] for row in rows if row["split"] == "test"]
    generators = numbered_generators(range(DRAWS * len(names)), 0)
    call = {"num_images_per_prompt": DRAWS, "guidance_scale": GUIDANCE, "generator": generators, "output_type": "raw"}
    samples = pipe(names, **call).images.clamp(-1, 1).unflatten(0, (-1, DRAWS))
    bases = [_TONE.sub("", name) for name in names]
    tone_errors, ranks = [], []
    for name, base, own in zip(names, bases, samples, strict=True):
        tone = _TONE.findall(name)[0]
        in_each_tone = torch.stack([images[f"{base}: {other} skin tone"] for other in TONES])
        tone_errors.append((_distances(own, in_each_tone).argmin(1) - TONES.index(tone)).abs())
        in_this_tone = torch.stack([images[f"{other}: {tone} skin tone"] for other in bases])
        ranks.append((_distances(own, in_this_tone) < _distances(own, images[name][None])).sum(1))
    wrong, rank = torch.cat(tone_errors), torch.cat(ranks)
    print(f"Of {len(wrong)} samples of {len(names)} held-out pairings, by the nearest emoji in pixels:")
    print(f"  the right tone of five {(wrong == 0).float().mean():.0%}, or the next {(wrong <= 1).float().mean():.0%}")
    print(f"  the right emoji of {len(names)} {(rank == 0).float().mean():.0%}, ", end="")
    print(f"or among the five nearest {(rank < 5).float().mean():.0%}")

    shown = range(0, len(names), len(names) // 9)[:9]
    tiles = torch.cat([samples[row] for row in shown])
    with_captions(grid(to_bytes(tiles), DRAWS, 2 * SIDE), [names[row] for row in shown]).save(sheet)


def _distances(samples: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    return (samples[:, None] - others).square().mean((2, 3, 4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["draw", "score"])
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--share", type=Path, default="/usr/share", help="where the font and the names are")
    parser.add_argument("--sheet", type=Path, default="emoji.png", help="for some of the samples")
    options = parser.parse_args()
    if options.action == "draw":
        draw(options.data, options.share)
    else:
        score(options.data, options.model, options.sheet)


if __name__ == "__main__":
    main()
