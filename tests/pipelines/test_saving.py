import json
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from diffusers import DiffusionPipeline, EDMEulerScheduler
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

from hfgen import AutoPipeline, EDMPipeline, EDMUNet, HfgenError
from hfgen.pipelines.card import Use, model_card
from support import reference
from support.data import put

WEIGHTS = Path("saved/unet/diffusion_pytorch_model.safetensors")


def draw(pipe):
    return pipe(class_labels=["b"], generator=torch.Generator().manual_seed(0), output_type="raw").images


@pytest.fixture
def saved():
    source = reference.pipeline("adm_vp")
    pipe = EDMPipeline.assemble(source.unet, source.preconditioning, "abcd", num_inference_steps=2)
    pipe.save_pretrained("saved")
    return pipe


def edit_index(**changes):
    path = Path("saved/model_index.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(change):
    weights = {key: value.clone() for key, value in load_file(WEIGHTS).items()}
    change(weights)
    save_file(weights, WEIGHTS)


def test_every_loader_gives_the_same_model_and_saves_it_again(saved):
    with pytest.raises(ValueError, match="trust_remote_code"):  # which is why hfgen has a loader of its own
        DiffusionPipeline.from_pretrained("saved")
    stock = DiffusionPipeline.from_pretrained("saved", trust_remote_code=True)
    stock.save_pretrained("again")
    for loaded in (stock, EDMPipeline.from_pretrained("saved"), AutoPipeline.from_pretrained(Path("again"))):
        assert type(loaded) is EDMPipeline
        assert torch.equal(draw(loaded), draw(saved))
    assert not any("saved" in path.read_text() for path in Path("again").rglob("*.json"))


def test_a_swapped_scheduler_is_saved(saved):
    saved.scheduler = EDMEulerScheduler.from_config(saved.scheduler.config)
    saved.save_pretrained("euler")
    loaded = AutoPipeline.from_pretrained("euler")
    assert isinstance(loaded.scheduler, EDMEulerScheduler)
    assert torch.equal(draw(loaded), draw(saved))


def test_no_code_from_the_folder_runs(saved):
    for stub in list(Path("saved").rglob("*.py")):
        put(stub, "raise SystemExit('ran')")
    assert torch.equal(draw(AutoPipeline.from_pretrained("saved", trust_remote_code=True)), draw(saved))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: edit_weights(lambda w: w.pop("stem.weight")), r"lack stem\.weight"),
        (lambda: edit_weights(lambda w: w.update({"stem.bias": torch.zeros(3)})), r"stem\.bias"),
        (lambda: edit_weights(lambda w: w.update(extra=torch.zeros(3))), "unknown extra"),
        (lambda: put(WEIGHTS, WEIGHTS.read_bytes()[:5000]), "Cannot load"),
        (lambda: WEIGHTS.rename(WEIGHTS.with_suffix(".bin")), "Cannot load"),
        (lambda: shutil.rmtree("saved/scheduler"), "missing"),
        (lambda: edit_index(_hfgen_format=99), "format version 99.*Upgrade"),
        (lambda: edit_index(_hfgen_format=None), "which hfgen cannot use"),
        (lambda: edit_index(unet=["os", "system"]), r"os\.system, which is not a class"),
        (lambda: edit_index(_hfgen_module="diffusers", _class_name="DanceDiffusionPipeline"), "Import it first"),
        (lambda: edit_index(_hfgen_module="diffusers", _class_name="DDIMPipeline", scheduler=[None] * 2), "not fit"),
        (lambda: put("saved/model_index.json", "{"), "damaged"),
        (lambda: Path("saved/model_index.json").unlink(), "holds no pipeline"),
    ],
)
def test_a_damaged_pipeline_is_an_error(saved, damage, message):
    damage()
    with pytest.raises(HfgenError, match=message):
        AutoPipeline.from_pretrained("saved")


def test_the_stock_loader_is_strict_too(saved):
    edit_weights(lambda weights: weights.pop("stem.weight"))
    with pytest.raises(HfgenError, match=r"lack stem\.weight"):
        DiffusionPipeline.from_pretrained("saved", trust_remote_code=True)


def test_a_misspelt_argument_is_refused(saved):
    with pytest.raises(HfgenError, match="Did you mean scheduler"):
        AutoPipeline.from_pretrained("saved", schedular=None)


def test_users_text_stays_text_in_the_card():
    nasty = "<script>x</script> | [a](b)\n---\nlicense: mit ```"
    text = model_card(nasty, Use("pass"), facts={"Classes": nasty}, settings=f"name: {nasty}").text
    prose, _, settings = text.partition("## Settings")
    assert "<script>" not in prose
    assert prose.count(r"&lt;script&gt;x&lt;/script&gt; \| \[a\](b) --- license: mit \`\`\`") == 2
    assert settings.split()[0] == "````yaml"
    assert ModelCard(text).data.license is None


def test_a_loaded_model_lets_go_of_its_file():
    EDMUNet(sample_size=8, channels=8, channel_mult=[1], num_blocks=0).save_pretrained("unet")
    unet = EDMUNet.from_pretrained("unet")
    assert unet.embedding.frequencies[0] == 1
    assert [mapped.path for mapped in psutil.Process().memory_maps() if str(Path.cwd()) in mapped.path] == []
