from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

import hfgen
from hfgen import AutoPipeline, EDM2UNet, EDMUNet, HfgenError
from hfgen.cli import main
from hfgen.diffusion.convert import convert_edm, convert_edm2
from hfgen.diffusion.preconditioning import iddpm_levels
from hfgen.pipelines.snapshot import Stored, read_snapshot
from support import reference
from support.data import put, write_folder


def snapshot(name):
    return read_snapshot(reference.FOLDER / f"{name}.pkl")


def modules(stored):
    yield stored
    for child in stored.state["_modules"].values():
        yield from modules(child) if isinstance(child, Stored) else ()


def denoised(pipe, name):
    v = reference.vectors(name)
    return pipe.denoise(v["x"], v["sigma"], v.get("class_labels"), v.get("augment_labels"))


@pytest.mark.parametrize("name", reference.NETWORKS)
def test_every_snapshot_converts_and_reproduces_its_vectors(name):
    main(["convert", str(reference.FOLDER / f"{name}.pkl"), "out"])
    pipe, v = AutoPipeline.from_pretrained("out"), reference.vectors(name)
    assert reference.error(denoised(pipe, name), v["denoised"]) < 1e-4
    inputs = {"latents": v["heun_noise"], "class_labels": v.get("heun_class_labels")}
    assert reference.error(pipe(**inputs, num_inference_steps=6, output_type="raw").images, v["heun_output"]) < 1e-4
    card = ModelCard.load("out/README.md")
    assert card.data.license == "cc-by-nc-sa-4.0" and "non-commercial" in card.text


@pytest.mark.parametrize("name", reference.NETWORKS)
def test_the_architecture_is_inferred_without_constructor_arguments(name):
    bare = snapshot(name)
    for module in modules(bare["ema"]):
        module.state.pop("_init_kwargs", None)
    pipe = (convert_edm2 if name == "edm2" else convert_edm)(bare)
    assert reference.error(denoised(pipe, name), reference.vectors(name)["denoised"]) < 1e-4
    assert pipe.unet.config.dropout in (0.1, 0.13)


def test_rectangular_names_convert():
    wide = snapshot("ncsnpp_ve")
    for part in ("enc", "dec"):
        state = wide["ema"].state["_modules"]["model"].state["_modules"][part].state
        sides = {name: int(name.partition("x")[0]) for name in state["_modules"]}
        state["_modules"] = {
            f"{side}x{3 * side}_{name.partition('_')[2]}": state["_modules"][name] for name, side in sides.items()
        }
    pipe = convert_edm(wide)
    assert pipe.latent_shape == (1, 16, 48)
    assert reference.error(denoised(pipe, "ncsnpp_ve"), reference.vectors("ncsnpp_ve")["denoised"]) < 1e-4


def test_edm2_options_that_no_tensor_shows_are_carried_over():
    changed = snapshot("edm2")
    options = {"res_balance": 0.4, "attn_balance": 0.2, "label_balance": 0.6, "concat_balance": 0.7}
    unusual = options | {"clip_act": None, "resample_filter": [1, 3, 3, 1]}
    changed["ema"].state["_modules"]["unet"].state["_init_kwargs"].update(unusual)
    config = convert_edm2(changed).unet.config
    assert {key: config[key] for key in options} == options
    assert (config.clamp, config.resample_taps) == (None, [1, 3, 3, 1])


def test_an_iddpm_snapshot_uses_half_its_outputs_and_only_its_own_levels():
    iddpm = snapshot("adm_vp")
    iddpm["ema"].class_name = "iDDPMPrecond"
    head = iddpm["ema"].state["_modules"]["model"].state["_modules"]["out_conv"].state["_parameters"]
    head.update({name: torch.cat([tensor, tensor + 1]) for name, tensor in head.items()})
    convert_edm(iddpm).save_pretrained("out")
    pipe, x, sigma = AutoPipeline.from_pretrained("out"), reference.vectors("adm_vp")["x"], iddpm_levels()[700]
    raw = reference.pipeline("adm_vp").unet(x / (sigma**2 + 1).sqrt(), 999.0 - 700).sample
    assert reference.error(pipe.denoise(x, sigma), x - sigma * raw) < 1e-4
    assert set(pipe.scheduler.sigmas.tolist()) <= set(iddpm_levels().tolist())


def test_a_snapshot_by_url(hub, capsys):
    hub.add("models", "me/nets", {"net.pkl": (reference.FOLDER / "ddpmpp_edm.pkl").read_bytes()})
    main(["convert", f"{hub.url}/me/nets/resolve/main/net.pkl", "out"])
    assert isinstance(AutoPipeline.from_pretrained("out").unet, EDMUNet)
    for fault, message in (("cut", "did not arrive"), (404, "404")):
        hub.fault = lambda method, path, fault=fault: fault
        with pytest.raises(SystemExit, match="2"):
            main(["convert", f"{hub.url}/me/nets/resolve/main/net.pkl", "other"])
        assert message in capsys.readouterr().err and not Path("other").exists()


def test_convert_does_not_overwrite(capsys):
    put("out/mine.txt", "keep")
    with pytest.raises(SystemExit, match="2"):
        main(["convert", str(reference.FOLDER / "edm2.pkl"), "out"])
    assert Path("out/mine.txt").exists()


@pytest.mark.parametrize(
    ("name", "method", "label"), [("adm_vp", "edm", "embedding.label"), ("edm2", "edm2", "emb_label")]
)
def test_fine_tuning_with_another_class_count_keeps_the_rest_and_the_licence(name, method, label, capsys):
    main(["convert", str(reference.FOLDER / f"{name}.pkl"), "base"])
    overrides = {"run.init_from": "base", "data.source": write_folder("data", 6), "data.vae": None, "train.steps": 1}
    folder = hfgen.train(method, overrides=overrides | {"log.preview_every": 0})
    assert f"none that fit: unet.{label}.weight." in capsys.readouterr().err
    base, tuned = AutoPipeline.from_pretrained("base"), AutoPipeline.from_pretrained(folder)
    x = reference.vectors(name)["x"]
    assert reference.error(tuned.denoise(x, 0.7), base.denoise(x, 0.7)) < 1e-3  # its one step has a rate of 0
    assert (tuned.num_classes, tuned.card.license) == (3, "cc-by-nc-sa-4.0")
    assert isinstance(tuned.unet, EDM2UNet) == (method == "edm2")


def test_fine_tuning_across_methods_is_refused():
    main(["convert", str(reference.FOLDER / "edm2.pkl"), "base"])
    with pytest.raises(HfgenError, match="starts from an EDMPipeline"):
        hfgen.train("edm", overrides={"run.init_from": "base"})
