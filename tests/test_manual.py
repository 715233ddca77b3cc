"""The manual's commands and snippets run as written, in a page's order. Only their sizes are cut down."""

import argparse
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from accelerate.commands.launch import launch_command_parser
from PIL import Image

import hfgen
from hfgen.cli import build_parser, main
from hfgen.config.conditions import DEFAULT_TEXT_ENCODER
from hfgen.config.text import read_config
from hfgen.diffusionpde.cases import CaseSettings
from hfgen.pipelines import convert as importing
from hfgen.registry import METHODS, find_method
from hfgen.training.setup import Request
from support import fields, forks, motion, rigs, runs, shapes, stand_ins, stock
from support.data import image, write_folder, write_parquet

PAGES = [runs.ROOT / "README.md", *sorted((runs.ROOT / "docs").glob("*.md"))]
SNAPSHOT = runs.ROOT / "tests/reference/stylegan2/network-snapshot-uncond.pkl"
SHORT = {"train.steps": 2, "train.batch_size": 8, "train.micro_batch": 4, "train.threads": 1, "log.preview_every": 0}
SHORT |= {"eval.samples": 8, "log.trackers": []}


def blocks(page):
    """The README's table of jobs comes first."""
    text = page.read_text()
    jobs = re.findall(r"\| `(hfgen [^`]+)` \| \[", text) if page.stem == "README" else []
    return [("bash", job) for job in jobs] + re.findall(r"^```(bash|python)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def smaller(method, config, overrides):
    """Overrides that leave a valid run a moment's work."""
    stated = Request.parse(method, config, overrides).settings
    if method.name not in METHODS:
        return SHORT | {"data.resolution": 8, "model.channels": 8}
    tiny, keys = read_config(runs.tiny_config(method.name)), dict(method.schema.entries())
    left_out = ("data.", "method.symmetries", *["model.", "discriminator."] * bool(stated.run.init_from))
    values = {key: value for key, value in tiny.items() if not key.startswith(left_out)} | SHORT
    values |= {key: 2 for key in keys if key.endswith(".steps")} | {"train.kimg": None, "train.minutes": None}
    values |= {"sampler.steps": 8} if method.name == "diffusionpde" else {}  # guidance needs some
    if max(stated.data.resolution or [0]) > 32:
        values["data.resolution"] = 32
    if stated.data.source.startswith(("ILSVRC", "hf://")):
        values = stand_ins.for_recipe(stated, tiny) | values | {"data.resolution": 32}
    return values | ({"data.subset": 64} if stated.data.source == "builtin:darcy" else {})


def execute(words):
    processes = 1
    if words[:2] == ["accelerate", "launch"]:
        launch = launch_command_parser().parse_args(words[2:])
        assert launch.config_file is None or Path(launch.config_file).is_file()
        words, processes = [launch.training_script, *launch.training_script_args], min(2, launch.num_processes or 1)
    if words[0].endswith(".py") or words[:2] == ["hfgen", "train"]:
        parser = argparse.ArgumentParser()
        parser.add_argument("--config")
        options, rest = parser.parse_known_args(words[3 if words[0] == "hfgen" else 1 :])
        name = words[2] if words[0] == "hfgen" else Path(words[0]).stem.removeprefix("train_")
        method = find_method(name) if name in METHODS else runpy.run_path(words[0])[name.upper()]
        words += runs.typed(smaller(method, options.config, [word for word in rest if "=" in word]))
    elif words[1] in ("eval", "ema") and "--data" in words:
        words += ["--num", "8"]
    elif words[1] == "demo":  # which serves until it is stopped, as in tests/demo
        assert Path(build_parser().parse_args(words[1:]).model).is_dir()
        return
    elif words[1] == "render":
        words += ["--mesh-resolution", "16", "--frames", "4"]
    if processes > 1 or words[:2] == ["hfgen", "check"]:  # which forks, so it needs a process that has computed nothing
        forks.run(processes, *words)
    elif words[0] == "hfgen":
        main(words[1:])
    else:
        sys.argv[:] = words
        runpy.run_path(words[0], run_name="__main__")


def run_shell(block):
    if block.startswith("#!"):  # a batch script, which needs a cluster
        runs.run(["bash", "-n", "-c", block])
        return
    for line in block.replace("\\\n", " ").splitlines():
        if not (words := shlex.split(line, comments=True)):
            continue
        if words[0] in ("accelerate", "hfgen"):
            execute([str(Path(word).expanduser()) if word.startswith("~") else word for word in words])
        elif words[0] == "make":  # one would train for minutes, and the other is running this
            runs.run(["make", "--dry-run", "--directory", runs.ROOT, *words[1:]])
        else:
            runs.run(["bash", "-c", line])


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """What the manual's reader has on disk."""
    home = tmp_path_factory.mktemp("home")
    for name in ("train_scripts", "examples", "configs", "accelerate_config.yaml"):
        (home / name).symlink_to(runs.ROOT / name)
    for name in ("photos", "drawings"):
        write_folder(home / name, 24)
    Image.fromarray(image(1)).save(home / "photo.jpg")
    Image.fromarray(np.tri(8, dtype=bool)).save(home / "mask.png")
    shapes.write(home / "captioned", labels=False)
    stand_ins.text_encoder(home / DEFAULT_TEXT_ENCODER)
    shutil.copy(SNAPSHOT, home / "network-snapshot.pkl")
    stock.ddpm(home / "google/ddpm-cifar10-32")
    stand_ins.vae(home / "stabilityai/sd-vae-ft-mse")
    for name in ("dinov2-small", "facebook/dinov2-small"):
        stand_ins.feature_network(home / name)
    random = np.random.default_rng(0)
    scipy.io.savemat(home / "darcy.mat", {name: random.random((12, 64, 64)) for name in "kp"})
    np.savez(home / "film.npz", v=random.random((12, 24, 24, 10)))
    air = fields.weather(283 + fields.smooth(40), lat=np.linspace(15, 60, 8), lon=np.linspace(225, 315, 12))
    air.rename(t="air_temperature", lat="latitude", lon="longitude").to_netcdf(home / "temperature.nc")
    (home / "stations.csv").write_text("lat,lon,air_temperature\n40,-105,283\n")
    (home / "clip.bvh").write_text(rigs.write_bvh(rigs.person("cmu")))
    (home / "mocap").mkdir()
    for index in range(3):
        motion.save(home / f"mocap/{index}.npz", motion.walk(index))
    hfgen.train("edm", runs.tiny_config("edm"), SHORT | {"run.dir": home / "runs/edm", "method.label_dropout": 0.1})
    return home


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_the_commands_of_a_page_run(page, belongings, hub, monkeypatch):
    shutil.copytree(belongings, ".", symlinks=True, dirs_exist_ok=True)
    if "run.dir=runs/edm " in page.read_text():
        shutil.rmtree("runs")
    write_parquet("cifar", [16], names=["cat", "ship", "frog"], split="test")
    hub.add_dataset("uoft-cs/cifar10", write_parquet("cifar", [32], names=["cat", "ship", "frog"]))
    hub.add_dataset("me/dances", Path("mocap"))
    hub.add("models", "nvidia/nets", {importing.ALIASES["ffhq256"]: SNAPSHOT.read_bytes()})
    monkeypatch.setattr(importing, "TRANSFER_NETS", f"{hub.url}/nvidia/nets/resolve/main/")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setattr(sys, "argv", ["hfgen"])
    for language, block in blocks(page):
        if language == "bash":
            run_shell(block)
        elif "hfgen.train" in block:
            Path("cell.py").write_text(SHORTENED + block)
            forks.run(1, "cell.py")
        else:
            exec(block, {})


SHORTENED = f"""
import hfgen
def short(method, config, overrides, train=hfgen.train):
    return train(method, config, overrides | {SHORT} | {{"model.channels": 8, "model.num_blocks": 1}})
hfgen.train = short
"""


def test_the_page_of_keys_is_current():
    written = (runs.ROOT / "docs/configuration.md").read_text()
    assert runpy.run_path(str(runs.ROOT / "docs/configuration.py"))["page"]() == written, "Run make docs."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_keys_and_benchmarks_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in headings]
    keys = {key for name in METHODS for key, _ in find_method(name).schema.entries()}
    sections = "|".join({key.partition(".")[0] for key in keys})
    named = set(re.findall(rf"`((?:{sections})\.(?!md|json|py|txt|gif|npz)[a-z_0-9]+)[`=]", text))
    assert named <= keys | {f"eval.{key}" for key in CaseSettings.model_fields}
    assert all((runs.ROOT / script).exists() for script in re.findall(r"benchmarks/\w+\.py", text))


@pytest.mark.parametrize("script", sorted((runs.ROOT / "benchmarks").glob("*.py")), ids=lambda path: path.stem)
def test_a_benchmark_still_imports(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    assert callable(runpy.run_path(str(script))["main"])
