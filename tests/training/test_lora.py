"""LoRA: what trains, what is saved, and that every way of loading it gives the same samples."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import hfgen
from hfgen.cli import main
from support import forks, runs, stand_ins, stock

pytest.importorskip("peft")
load = hfgen.AutoPipeline.from_pretrained
FILE = "run/pipeline/pytorch_lora_weights.safetensors"


def own_model(method, **changes):
    """With every weight at random, since a short run leaves the layers that start at zero close to it."""
    overrides = stock.RUN | {"run.dir": "first", "train.steps": 1}
    pipe = load(hfgen.train(method, runs.tiny_config(method), overrides | changes))
    torch.manual_seed(0)
    for parameter in pipe.unet.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    pipe.save_pretrained("base")


def raw(pipe):
    labels = [pipe.class_names[-1]] if pipe.num_classes else None
    noise = torch.randn(1, *pipe.latent_shape, generator=torch.Generator().manual_seed(0))
    return pipe.denoise(noise, 0.7, labels).detach()


BASES = {
    "ddpm": ("edm", stock.ddpm),
    "dit": ("edm", stock.dit),
    "adm": ("edm", lambda: own_model("edm", **{"model.arch": "adm", "data.conditional": False})),
    "jit": ("flow", lambda: own_model("flow")),
}


@pytest.mark.parametrize("name", BASES)
def test_a_lora_trains_alone_and_loads_fuses_and_unloads(name):
    method, make = BASES[name]
    make()
    base = load("base")
    before, weights = raw(base), {key: value.clone() for key, value in base.unet.state_dict().items()}
    stock.tune(method=method, lora__rank=2, lora__alpha=4, optim__lr=0.02, train__batch_size=16)
    saved = runs.state()
    trained = {key.partition("/")[2] for key in saved if key.startswith(("model/", "average/"))}
    others = {key for key in trained if ".lora_" not in key and not key.endswith("frequencies")}
    assert trained - others and all("class_embed" in key or ".label." in key for key in others)
    assert all(key.partition("/")[2].rpartition(".")[0] in trained for key in saved if key.startswith("optimizer"))

    tuned = load("run")
    expected = raw(tuned)
    assert (expected - before).abs().max() > 1e-3 and len(tuned.class_names) == 10
    assert_close(raw(load("run/checkpoints/step-00000002")), expected, atol=0, rtol=0)
    base.load_lora_weights("run")
    assert_close(raw(base), expected, atol=0, rtol=0)
    assert base.run_id is None  # so `hfgen push` does not take it for the base
    base.save_pretrained("fused")
    assert_close(raw(load("fused")), expected, atol=1e-5, rtol=0)
    base.unload_lora_weights()
    assert_close(base.unet.state_dict(), weights, atol=0, rtol=0)
    assert_close(raw(base), before, atol=0, rtol=0)
    tuned.fuse_lora()
    tuned.unload_lora_weights()
    assert_close(raw(tuned), expected, atol=1e-5, rtol=0)
    assert not any("lora" in key for key in tuned.unet.state_dict()) and "lora" not in tuned.card.metadata["tags"]


def test_the_effect_is_alpha_over_rank_times_b_times_a():
    weight = stock.ddpm().unet.mid_block.attentions[0].to_q.weight
    stock.tune(lora__rank=2, lora__alpha=6, lora__targets="to_q", optim__lr=0.02, data__conditional=False)
    tensors = load_file(FILE)
    assert all(key.startswith("unet.") and ".to_q.lora_" in key for key in tensors)
    a, b = (tensors[f"unet.mid_block.attentions.0.to_q.lora_{half}.weight"] for half in "AB")
    as_trainers_write = {key.replace("_A.", ".down.").replace("_B.", ".up."): value for key, value in tensors.items()}
    save_file(as_trainers_write, "bare.safetensors")
    for source, scale, factor in (("run", 1, 3), (FILE, 0.5, 1.5), ("bare.safetensors", 1, 1)):
        pipe = load("base")
        pipe.load_lora_weights(source, scale=scale)
        pipe.fuse_lora()
        assert_close(pipe.unet.mid_block.attentions[0].to_q.weight, weight + factor * b @ a)
    pipe.save_pretrained("fused")
    assert_close(DiffusionPipeline.from_pretrained("fused").unet.state_dict(), pipe.unet.state_dict())


def test_stable_diffusions_own_pipeline_loads_the_adapter_as_the_card_says(hub):
    theirs = stock.stable_diffusion()
    before = stock.images(theirs, prompt="a red box")
    hub.add("models", "them/sd", stock.files(Path("base")))
    options = {"lora__rank": 2, "lora__alpha": 6, "optim__lr": 0.02, "hub__repo_id": "me/lora"}
    stock.tune("them/sd", data__source=stock.captioned(), **options)
    code, names = hub.repos["models", "me/lora"].files()["README.md"].decode().partition("```python")[2], {}
    exec(code.partition('pipe("')[0], names)
    theirs = names["pipe"]
    assert "hfgen" not in code.partition("```")[0]
    expected = stock.images(load("run"), prompt="a red box")
    assert_close(stock.images(theirs, prompt="a red box"), expected, atol=1e-4, rtol=0)
    assert (expected - before).abs().max() > 0.01


def test_a_run_resumes_exactly_even_if_its_base_has_changed():
    stock.ddpm()
    options = {"lora__rank": 2, "ema__snapshot_stds": [0.1]}
    stock.tune(train__steps=3, **options)
    stock.tune(run__dir="resumed", train__steps=1, **options)
    shutil.rmtree("base")
    stock.dit()
    stock.tune(run__dir="resumed", train__steps=3, **options)
    runs.assert_identical("run", "resumed")
    settings = json.loads(Path("resumed/run.json").read_text())["settings"]
    assert settings["sampler.solver"] == "euler" and settings["optim.lr"] == pytest.approx(1e-3)
    main(["ema", "run", "--std", "0.1", "--out", "averaged"])
    snapshot = load("run/ema/step-00000003-std-0.1.safetensors")
    shutil.rmtree("run")
    assert_close(raw(load("averaged")), raw(snapshot))


def test_a_lora_brings_the_captions_that_it_gained_and_no_path(hub):
    own_model("edm", **{"data.channels": 3})
    options = {"model__text_encoder": stand_ins.text_encoder("words"), "optim__lr": 0.02, "hub__repo_id": "me/lora"}
    stock.tune(data__source=stock.captioned(), lora__rank=2, **options)
    assert not any(bytes(Path.cwd()) in content for content in hub.repos["models", "me/lora"].files().values())
    expected, base = stock.images(load("me/lora"), prompt="a red box"), load("base")
    base.load_lora_weights("me/lora")
    assert_close(stock.images(base, prompt="a red box"), expected)
    assert not torch.equal(stock.images(base, prompt="a blue ring"), expected)
    base.unload_lora_weights()
    assert base.text_encoder is None and base.num_classes == 10 and not base.conditions


def test_two_processes_train_the_same_lora():
    stock.dit()
    options = {"lora.rank": 2, "optim.eps": 1e-3, "run.init_from": "base"}
    hfgen.train("edm", overrides=stock.RUN | options)
    forks.run(2, "hfgen", "train", "edm", *runs.typed(stock.RUN | options | {"run.dir": "two"}))
    runs.assert_same_up_to_rounding("run", "two")


def test_a_lora_of_a_model_on_the_hub_is_pushed_alone_and_pins_its_base(hub):
    stock.ddpm()
    repo = hub.add("models", "them/ddpm", stock.files(Path("base")))
    stock.tune("them/ddpm", lora__rank=2, optim__lr=0.02, hub__repo_id="me/lora", sampler__steps=3)
    assert set(hub.repos["models", "me/lora"].files()) == {Path(FILE).name, "README.md", "model_index.json"}
    expected, base = raw(load("run")), load("them/ddpm")
    repo.commit({"README.md": b"Gone"})
    pushed = load("me/lora")
    assert_close(raw(pushed), expected, atol=0, rtol=0)
    assert pushed.card.metadata["base_model"] == "them/ddpm" and "lora" in pushed.card.metadata["tags"]
    base.load_lora_weights("me/lora")
    assert_close(raw(base), expected, atol=0, rtol=0)
    assert (pushed.config.num_inference_steps, base.config.num_inference_steps) == (3, 25)
    stock.tune("me/lora", run__dir="further", optim__lr=1e-12)
    assert_close(raw(load("further")), expected, atol=1e-5, rtol=0)


def test_an_adapter_that_does_not_fit_is_an_error_and_changes_nothing():
    stock.ddpm()
    pipe, layer = load("base"), "unet.mid_block.attentions.0.to_q"
    before, fitting = (
        raw(pipe),
        {f"{layer}.lora_A.weight": torch.ones(2, 16), f"{layer}.lora_B.weight": torch.ones(16, 2)},
    )
    for tensors, message in (
        ({f"model.{key}": value for key, value in fitting.items()}, "matches no layer"),
        (fitting | {"text_encoder.q.lora_A.weight": torch.ones(2, 2)}, "does not match .* text_encoder"),
        (fitting | {f"{layer}.lora_B.weight": torch.ones(8, 2)}, "for another model"),
    ):
        save_file(tensors, "adapter.safetensors")
        with pytest.raises(hfgen.UserError, match=message):
            pipe.load_lora_weights("adapter.safetensors")
        assert torch.equal(raw(pipe), before)


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("edm", {"lora__targets": "to_qq"}, "to_qq matches no layer. Did you mean to_q"),
        ("edm", {"run__init_from": None}, "Set run.init_from"),
        ("edm", {"lora__rank": 0, "lora__alpha": 1}, "lora.alpha would have no effect"),
        ("edm2", {}, "edm2 cannot train a LoRA"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(method, changes, message):
    stock.ddpm()
    with pytest.raises(hfgen.UserError, match=message):
        stock.tune(method=method, **{"lora__rank": 2} | changes)
    assert not Path("run").exists()
