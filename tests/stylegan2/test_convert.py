import functools
import http.server
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hfgen
from hfgen.pipelines import convert as importing
from hfgen.pipelines.snapshot import read_snapshot
from hfgen.stylegan2.convert import convert_stylegan2
from hfgen.stylegan2.convolution import input_gradient
from support import reference, runs

FOLDER = reference.FOLDER.with_name("stylegan2")


@pytest.fixture(scope="module", params=["uncond", "cond"])
def case(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("converted") / "model"
    importing.convert_to(str(FOLDER / f"network-snapshot-{request.param}.pkl"), out)
    vectors = load_file(FOLDER / f"{request.param}.safetensors")
    return hfgen.AutoPipeline.from_pretrained(out), vectors, vectors["c"] if request.param == "cond" else None


def test_styles_and_images(case):
    pipe, v, c = case
    inputs = {"latents": v["z"], "class_labels": c}
    found = {
        "w": pipe.styles(**inputs),
        "w_psi07_cutoff3": pipe.styles(**inputs, truncation_psi=0.7, truncation_cutoff=3),
        "image": pipe(**inputs, output_type="raw").images,
        "image_psi07": pipe(**inputs, truncation_psi=0.7, output_type="raw").images,
        "image_mixed": pipe(ws=v["w_mixed"], output_type="raw").images,
        "image_no_noise": pipe(**inputs, noise_mode="none", output_type="raw").images,
        "image_G": hfgen.StyleGAN2Pipeline(pipe.live_generator)(**inputs, output_type="raw").images,
    }
    assert {name: error for name in found if (error := reference.error(found[name], v[name])) > 2e-5} == {}
    assert "non-commercial" in pipe.card.text


def test_logits_and_r1(case):
    pipe, v, c = case
    discriminator = pipe.discriminator
    assert reference.error(discriminator(v["image"], c), v["logits"]) < 2e-5
    gradient = input_gradient(lambda x: discriminator(x, c), v["image"])
    penalty = gradient.square().sum((1, 2, 3))
    assert reference.error(gradient, v["r1_grad"]) < 1e-4
    assert reference.error(penalty, v["r1_penalty"]) < 1e-4
    (on_weight,) = torch.autograd.grad(penalty.mean(), discriminator.blocks[-1].conv1.weight)
    assert reference.error(on_weight, v["r1_weight_grad"]) < 1e-3


def test_path_lengths(case):
    pipe, v, _ = case
    network, direction = pipe.generator, v["pl_noise"] / v["pl_noise"].shape[2]
    jacobian = input_gradient(lambda ws: network(ws, network.const_noise()) * direction, v["w"])
    assert reference.error(jacobian.square().sum(2).mean(1).sqrt(), v["pl_lengths"]) < 1e-4


def test_positional_arguments_and_a_lone_generator():
    snapshot, v = read_snapshot(FOLDER / "network-snapshot-cond.pkl"), load_file(FOLDER / "cond.safetensors")
    state = snapshot["G_ema"].state
    state["_init_args"] = [state["_init_kwargs"].pop(name) for name in ("z_dim", "c_dim", "w_dim")]
    pipe = convert_stylegan2({"G_ema": snapshot["G_ema"]})
    assert reference.error(pipe(latents=v["z"], class_labels=v["c"], output_type="raw").images, v["image"]) < 2e-5


def test_a_tensorflow_snapshot_is_refused():
    Path("old.pkl").write_bytes(b"\x80\x03cdnnlib.tflib.network\nNetwork\n.")
    with pytest.raises(hfgen.HfgenError, match="TensorFlow"):
        importing.convert("old.pkl")


def test_a_run_starts_from_an_alias_that_is_downloaded_once(monkeypatch):
    Path("served").mkdir()
    shutil.copy(FOLDER / "network-snapshot-uncond.pkl", Path("served", importing.ALIASES["ffhq256"]))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="served")
    settings = {"run.init_from": "ffhq256", "data.conditional": False, "discriminator.freeze": 4, "train.steps": 1}
    settings |= {"train.batch_size": 4, "log.preview_every": 0, "log.trackers": [], "train.threads": 1}
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(importing, "TRANSFER_NETS", f"http://127.0.0.1:{server.server_port}/")
        hfgen.train("stylegan2", None, settings | {"run.dir": "first"})
        server.shutdown()
    hfgen.train("stylegan2", None, settings | {"run.dir": "run"})

    source, state = importing.convert(FOLDER / "network-snapshot-uncond.pkl"), runs.state()
    moved = {
        name.removesuffix(".weight")
        for name, weight in source.discriminator.named_parameters()
        if name.endswith("weight") and not torch.equal(state[f"model/discriminator.{name}"], weight)
    }
    assert {name for name in moved if "blocks" in name} == {"blocks.1.conv0", "blocks.1.conv1", "blocks.1.skip"} | {
        f"blocks.2.{name}" for name in ("conv0", "conv1", "skip")
    }
    torch.testing.assert_close(
        state["average/generator.blocks.0.const"], source.generator.blocks[0].const, atol=1e-3, rtol=0
    )
    config = Path("run/config.yaml").read_text()
    assert "ada_kimg: 100" in config
    assert "rampup: null" in config
    assert "license: other" in Path("run/pipeline/README.md").read_text()
