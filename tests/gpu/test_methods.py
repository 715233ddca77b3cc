"""Every method on every GPU: training, resuming, sampling, scoring and its own commands."""

import io
import json
import pickle
import shutil
from functools import partialmethod
from pathlib import Path

import pytest
import torch

import hfgen
from hfgen.cli import main
from hfgen.config.text import read_config
from hfgen.registry import METHODS
from hfgen.runtime import kernels
from hfgen.runtime.world import World
from support import gpu_runs, runs, shapes, stand_ins, stock
from support.gpu_runs import train, watching, watching_steps

OF_IMAGES = ("edm", "edm2", "flow", "tbsm", "stylegan2", "stylenerf")
SCORED = {"eval.every": 5, "eval.samples": 8, "eval.features": "pixels", "eval.metrics": ["fd"]}
HELD_OUT = {"eval.every": 5, "eval.samples": 8, "eval.metrics": ["loss"], "data.validation": 0.1}
FEW = {"data.subset": 16}
ONE_LEVEL = {"model.channel_mult": [1], "model.num_blocks": 1}
VARIANTS = {
    "ncsnpp": ("edm", {"model.arch": "ncsnpp", "model.dropout": 0.1, "optim.clip_norm": 1, **HELD_OUT}),
    "adm": ("edm", {"model.arch": "adm", "method.precond": "vp", "method.label_dropout": 0.1}),
    "dit": ("flow", {"model.arch": "dit", "model.dropout": 0.1}),
    "motion unet": ("belfusion", {"model.arch": "unet", "model.channels": 32, "model.latent_size": 16, **ONE_LEVEL}),
    "gaussian skip": ("diffusionpde", {"data.log_fields": "a", "data.node_fields": "a,u", "method.covariance_rank": 4}),
    "fine samples": ("stylenerf", {"model.fine_samples": 3, "method.growth": [0, 0]}),
}
_trained = {}


def refuse_device_tensors_between_processes():
    """They would arrive on the sender's GPU."""

    class Inspector(pickle.Pickler):
        def persistent_id(self, value):
            assert not isinstance(value, torch.Tensor) or value.is_cpu, "a device tensor is sent to other processes"

    def inspected(world, send, message):
        Inspector(io.BytesIO()).dump(sent := send(world, message))
        return sent

    for name in ("gather", "collect", "on_main"):
        setattr(World, name, partialmethod(inspected, getattr(World, name)))


def train_and_watch(method, folder):
    """With previews, scores, checkpoints and the export."""
    refuse_device_tensors_between_processes()
    with watching_steps() as steps:
        train(method, folder, {"log.preview_every": 5}, SCORED if method in OF_IMAGES else {})
    counts = [{kind: found and found.total() for kind, found in vars(seen).items()} for seen in steps]
    Path(folder, "steps.json").write_text(json.dumps({"counts": counts, "waits": [str(seen.waits) for seen in steps]}))


@pytest.fixture
def conditions(task, encoder):
    settings = {"model.text_encoder": stand_ins.text_encoder(encoder, encoder), "method.condition_noise": 0.3}
    return shapes.settings(".") | settings | {"data.task": task}


@pytest.mark.devices("h100", "real")
@pytest.mark.parametrize(
    ("method", "task", "encoder"), [("edm", None, "bert"), ("flow", "inpaint", "t5"), ("tbsm", "upscale", "clip")]
)
def test_conditions_and_captions_that_are_encoded_at_each_step_cause_no_wait(device, method, conditions):
    with watching_steps() as steps:
        train(method, "run", conditions, {"train.steps": 3, "log.preview_every": 3, "data.cache": False})
    assert not any(seen.waits for seen in steps), [seen.waits for seen in steps]
    assert not gpu_runs.fallbacks(), gpu_runs.fallbacks()
    assert not gpu_runs.is_simulated() or all(seen.replayed for seen in steps)


@pytest.fixture
def base():
    stock.ddpm()
    return str(Path("base").resolve())


@pytest.mark.devices("h100", "real")
def test_a_lora_of_a_model_of_diffusers_causes_no_wait(device, base):
    with watching_steps() as steps:
        train("edm", "run", {"run.init_from": base, "lora.rank": 2, "lora.targets": "to_q,conv_out", "train.steps": 3})
    assert not any(seen.waits for seen in steps), [seen.waits for seen in steps]
    assert not gpu_runs.fallbacks(), gpu_runs.fallbacks()
    assert not gpu_runs.is_simulated() or all(seen.replayed for seen in steps)


@pytest.fixture
def model(device, method, tmp_path_factory):
    """A run on the device, which the cases of one method share."""
    if (device, method) not in _trained:
        device.run(train_and_watch, method=method, folder=(folder := tmp_path_factory.mktemp(method)))
        _trained[device, method] = folder
    return _trained[device, method]


@pytest.fixture
def on_the_cpu(method):
    return train(method, "cpu").resolve()


def command(*arguments):
    refuse_device_tensors_between_processes()
    with kernels.allowed(not gpu_runs.is_simulated()), watching() as seen:
        main(" ".join(arguments).split())
    assert seen.launches is None or seen.launches, "nothing ran on the device"
    assert "unavailable" not in Path("output.txt").read_text()


def assert_scores_as_on_the_cpu(device, model, method, metrics, **overrides):
    options = {"data": read_config(runs.tiny_config(method))["data.source"], "metrics": metrics, "num": 8}
    if method in OF_IMAGES:
        options |= {"features": "pixels", "batch_size": 4}
    with kernels.allowed(not device.is_simulated):
        ours, theirs = (hfgen.evaluate(model, **options, overrides=overrides, device=on) for on in (device.name, "cpu"))
    for name, score in theirs.scores.items():
        found = ours.scores[name]
        assert found == pytest.approx(score, rel=0.1, abs=0.01, nan_ok=True), f"{name} is {found:.4g}, not {score:.4g}"


@pytest.mark.parametrize("method", METHODS)
def test_it_trains_as_on_the_cpu_with_every_piece_and_without_a_wait(device, method, model, on_the_cpu):
    ours, theirs = (runs.metrics(folder)[0]["loss"] for folder in (model, on_the_cpu))
    assert ours == pytest.approx(theirs, rel=0.1, abs=0.02), f"the first loss is {ours}, and {theirs} on the CPU"
    assert not gpu_runs.fallbacks(model), gpu_runs.fallbacks(model)
    steps = json.loads((model / "steps.json").read_text())
    assert not any(count["waits"] for count in steps["counts"]), steps["waits"]
    checked = gpu_runs.findings(model)["differences"].keys()
    assert checked >= ({"device"} if device.backend == "mps" else {"precision", "graphs"}), checked
    if device.kind == "apple":
        runs.assert_same_up_to_rounding(model, on_the_cpu)
    elif device.is_simulated:  # in every stage and every step
        assert all(count["replayed"] for count in steps["counts"]), steps["counts"]
        assert steps["counts"][-1]["launches"] < 200, steps["counts"]


@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_without_graphs_equals_the_unbroken_one(device, method, model):
    shutil.copytree(model, "run")
    shutil.rmtree("run/checkpoints/step-00000005")
    train(method, "run", {"train.graphs": False})
    if device.is_simulated:
        runs.assert_identical(model, "run")
    else:  # a real GPU does not repeat its rounding
        assert runs.metrics()[3]["loss"] == pytest.approx(runs.metrics(model)[3]["loss"], rel=0.05, abs=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_a_moved_pipeline_gives_the_samples_of_the_cpu(device, method, model):
    pipe = hfgen.AutoPipeline.from_pretrained(model)
    expected, pipe = runs.draw(pipe), pipe.to(device.name)
    with kernels.allowed(not device.is_simulated):
        tolerance = 1e-3 if device.is_simulated else 2e-2  # cuDNN uses TF32
        torch.testing.assert_close(runs.draw(pipe).cpu(), expected, rtol=tolerance, atol=tolerance)
        with pipe.accelerated():
            first, *_, last = (runs.draw(pipe).cpu() for _ in range(4))
    torch.testing.assert_close(last, first, rtol=0, atol=0 if device.is_simulated else tolerance)
    torch.testing.assert_close(last.float(), expected, rtol=0.1, atol=0.1 * float(expected.abs().max()))
    assert "unavailable" not in Path("output.txt").read_text()


@pytest.mark.parametrize("method", [*OF_IMAGES, "diffusionpde"])
def test_sample(device, method, model):
    command(f"sample {model} --out samples.npz --num 8 --batch-size 2")


@pytest.mark.parametrize(
    ("method", "metrics", "overrides"),
    [
        *((method, "fd,kid,precision,memorization", FEW) for method in OF_IMAGES),
        ("stylegan2", "ppl", FEW),
        ("stylenerf", "reprojection,path_gap,flatness", FEW),
        ("belfusion", None, {"eval.stride": 200}),
    ],
)
def test_scores_are_those_of_the_cpu(device, method, model, metrics, overrides):
    assert_scores_as_on_the_cpu(device, model, method, metrics, **overrides)


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("edm2", "ema {} --std 0.07 0.1 --data builtin:fashion --features pixels --num 8 --batch-size 4"),
        ("stylenerf", "render {} --out views --frames 4 --mesh-resolution 0"),
        ("diffusionpde", "eval {} --data builtin:darcy --num 3 eval.cases=1 --steps 2"),
        ("belfusion", "predict {} builtin:walkers --out futures.npz --num 2"),
    ],
)
def test_its_own_command(device, method, model, words):
    command(words.format(model))


@pytest.mark.parametrize("sampler", ["covariance", "diffusionpde", "fundps", "daps", "gaussian"])
@pytest.mark.parametrize("method", ["diffusionpde"])
def test_solve(device, method, model, sampler):
    Path("sensors.csv").write_text("field,row,col,value\nu,2,3,0.01\nu,5,4,0.02\na,1,1,4\n")
    steps = "" if sampler == "gaussian" else "--steps 3"
    command(f"solve {model} --sensors sensors.csv --noise 0.01 --num 2 --out f.npz --sampler {sampler}", steps)


@pytest.mark.devices("h100", "real")
@pytest.mark.parametrize("method", METHODS)
def test_it_has_deterministic_kernels(device, method):
    growing = {"method.growth": [0, 0.9]} if method == "stylenerf" else {}  # its second step fades a block in
    train(method, "run", {"run.deterministic": True, "train.steps": 2, "train.graphs": False}, growing)
    assert not gpu_runs.fallbacks() and not gpu_runs.findings()["seconds"], "a deterministic run must not be timed"


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_networks(device, variant):
    method, changes = VARIANTS[variant]
    with watching_steps() as steps:
        train(method, "run", {"train.steps": 2}, changes)
    assert not gpu_runs.fallbacks() and not any(seen.waits for seen in steps), [seen.waits for seen in steps]


def test_latents(device):
    data = {"data.vae": stand_ins.vae("vae", levels=2), "data.channels": 3, "data.subset": 16}
    with watching_steps() as steps:
        for method in ("edm", "tbsm"):
            train(method, method, data, {"train.steps": 2})
    assert not gpu_runs.fallbacks(".") and not any(seen.waits for seen in steps), [seen.waits for seen in steps]
    command("data pack builtin:fashion packed data.resolution=8", *(f"{key}={value}" for key, value in data.items()))
    command("sample edm --out samples --num 4 --batch-size 2")


def test_a_pretrained_network_fetches_no_kernels(device):
    import transformers

    network, asked = Path(stand_ins.feature_network("network")).resolve(), []
    transformers.PreTrainedModel.set_use_kernels = lambda model, wanted, *_, **__: asked.append(wanted)
    train("tbsm", "run", {"method.spaces": [str(network)], "method.space_weights": [1], "train.steps": 2})
    command(f"eval run --data builtin:fashion --features {network} --metrics fd is --num 8 data.subset=16")
    assert asked and not any(asked) and not gpu_runs.fallbacks()


def test_a_run_without_a_config_is_sized_for_a_gpu(device):
    hfgen.train("edm", overrides={"data.source": "builtin:fashion"}, dry_run=True)
    printed = Path("output.txt").read_text()
    assert "model.channels=64" in printed and "train.batch_size=128" in printed
