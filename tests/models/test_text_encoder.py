import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

from hfgen import TextEncoder, UserError
from support import downloads, stand_ins

TEXTS = ["a red box", "", "a dark green ring left"]


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_it_gives_the_models_own_tokens_whatever_the_batch_and_their_mean_if_pooled(kind):
    folder = stand_ins.text_encoder("encoder", kind)
    encoder = TextEncoder(folder, length=9)
    states, mask = encoder(TEXTS)
    assert mask.sum(1).tolist() == [5, 2, 7] and not states[~mask].any()
    model = transformers.AutoModelForTextEncoding.from_pretrained(folder)
    expected = model(**transformers.AutoTokenizer.from_pretrained(folder)(TEXTS[:1], return_tensors="pt"))[0]
    torch.testing.assert_close(states[:1, :5], expected)
    torch.testing.assert_close(encoder.encode(*encoder.tokenize(TEXTS)).states, states)
    torch.testing.assert_close(TextEncoder(folder, pooled=True)(TEXTS).states[0], expected.mean(1))


def test_clip_is_read_from_a_pipeline_and_run_as_stable_diffusion_runs_it():
    for part in ("text_encoder", "tokenizer"):
        stand_ins.text_encoder(f"sd/{part}", "clip")
    states, mask = TextEncoder("sd")(TEXTS)
    ids = transformers.AutoTokenizer.from_pretrained("sd/tokenizer")(TEXTS, padding="max_length", max_length=77)
    assert mask is None
    model = transformers.CLIPTextModel.from_pretrained("sd/text_encoder")
    torch.testing.assert_close(states, model(torch.tensor(ids.input_ids))[0])


def test_one_from_the_hub_is_saved_by_its_commit_and_one_from_a_folder_as_a_copy(hub):
    folder = Path(stand_ins.text_encoder("encoder"))
    hub.add("models", "me/encoder", {path.name: path.read_bytes() for path in folder.iterdir()})
    for name, saved in (("me/encoder", Path("by-id")), (str(folder.resolve()), Path("copy"))):
        encoder = TextEncoder(name, length=6)
        encoder.save_pretrained(saved)
        assert any(saved.rglob("*.safetensors")) == (saved.name == "copy")
        assert not any(str(Path.cwd()) in path.read_text() for path in saved.rglob("*.json"))
        assert torch.equal(TextEncoder.from_pretrained(saved)(TEXTS).states, encoder(TEXTS).states)
    assert len(json.loads(Path("by-id/config.json").read_text())["revision"]) == 40


def test_what_is_no_text_encoder_is_refused(monkeypatch):
    with pytest.raises(UserError, match="resnet model, and not a T5"):
        TextEncoder(stand_ins.feature_network("vision"))
    with pytest.raises(UserError, match="at most 64 tokens"):
        TextEncoder(stand_ins.text_encoder("encoder"), length=65)
    for path in Path("encoder").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        TextEncoder("encoder")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"pip install transformers.*data\.conditional=false"):
        TextEncoder("encoder")


@pytest.mark.downloads
@pytest.mark.parametrize("name", ["google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"])
def test_a_real_encoder_puts_like_captions_together(name):
    encoder = TextEncoder(downloads.download(name), pooled=True)
    boot, shoe, river = encoder(["a red boot", "a red shoe", "sunset over the river"]).states[:, 0]
    assert torch.cosine_similarity(boot, shoe, 0) > torch.cosine_similarity(boot, river, 0) + 0.1
