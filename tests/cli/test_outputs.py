"""hfgen replaces its own earlier output, and nothing else unless it is told to."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import hfgen
from hfgen import AutoPipeline, UserError
from hfgen.cli import main
from hfgen.config.settings import DataSettings
from hfgen.data.opening import open_dataset
from hfgen.pipelines.image import ImagePipeline
from support import runs
from support.data import put, write_folder

SHORT = {"train.steps": 1, "train.batch_size": 2, "train.threads": 1, "log.preview_every": 0, "log.trackers": []}
COMMANDS = {
    "samples in a file": ("edm", "sample {} --num 2 --out data.npz", ["data.npz"]),
    "samples in a folder": ("edm", "sample {} --num 2 --out out", ["out/1-Trouser/000001.png", "out/grid.png"]),
    "fields": ("diffusionpde", "sample {} --num 2 --out out", ["out/fields.npz", "out/fields.png"]),
    "solve": ("diffusionpde", "solve {} --num 2 --out data.npz", ["data.npz", "data.png"]),
    "predict": ("belfusion", "predict {} builtin:walkers --num 1 --out data.npz", ["data.npz", "data.gif"]),
    "render": ("stylenerf", "render {} --frames 2 --mesh-resolution 0 --out out", ["out/strip.png", "out/depth/0.png"]),
    "neighbours": (
        "edm",
        "eval {} data.subset=16 --data builtin:fashion --features pixels --num 8 --metrics memorization",
        ["neighbours.png"],
    ),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    return lambda method: hfgen.train(method, runs.tiny_config(method), SHORT | {"run.dir": home / method})


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(words, capsys):
    before = everything()
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 2 and "--overwrite" in capsys.readouterr().err and everything() == before


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_replaces_its_own_results_but_not_a_users_file(models, capsys, command):
    method, line, files = COMMANDS[command]
    words = line.format(models(method)).split()
    for file in files:  # the first is there before hfgen, and the second is hfgen's but edited
        put(file, "mine")
        assert_refused(words, capsys)
        main([*words, "--overwrite"])
        assert Path(file).read_bytes() != b"mine"
    main(words)


def test_one_commands_result_is_not_anothers_to_replace(models, capsys):
    main(["data", "pack", "builtin:fashion", "data.npz", "data.subset=8"])
    assert_refused(["sample", str(models("edm")), "--out", "data.npz"], capsys)
    assert_refused(["data", "pack", "builtin:fashion", "data.npz", "data.subset=9"], capsys)
    main(["data", "pack", "builtin:fashion", "data.npz", "data.subset=9", "--overwrite"])
    assert len(np.load("data.npz")["images"]) == 9


def test_fewer_samples_leave_none_of_the_earlier_ones_but_all_other_files(models):
    main(["sample", str(models("edm")), "--out", "out", "--num", "5"])
    put("out/notes.txt", "mine")
    put("out/4-Coat/000004.png", "retouched")
    main(["sample", str(models("edm")), "--out", "out", "--num", "1"])
    left = sorted(path.name for path in Path("out").rglob("[!.]*.*"))
    assert left == ["000000.png", "000004.png", "grid.png", "notes.txt"] and not Path("out/1-Trouser").exists()


def test_only_the_samples_that_are_asked_for_are_made(models, monkeypatch):
    pixels, sizes = ImagePipeline.pixels, []

    def counting(pipeline, labels, generators):
        sizes.append(len(generators))
        return pixels(pipeline, labels, generators)

    monkeypatch.setattr(ImagePipeline, "pixels", counting)
    main(["sample", str(models("edm")), "--out", "out.npz", "--num", "6"])
    assert sizes == [6]


@pytest.mark.parametrize("source", ["photos", "photos/**/*.png"])
@pytest.mark.parametrize("place", ["photos", "photos/results"])
def test_previews_and_samples_inside_the_data_are_not_data(models, place, source):
    write_folder("photos", 12)
    runs.train(data__source="photos", run__dir=place, log__preview_every=4)
    main(["sample", place, "--out", place, "--num", "4"])
    main(["sample", place, "--out", "photos/ant/more", "--num", "4"])
    AutoPipeline.from_pretrained(place).save_pretrained("photos/model")
    info = open_dataset(DataSettings(source=source)).info
    assert (info.count, info.class_names) == (12, ("ant", "bee", "cat"))
    assert open_dataset(DataSettings(source="photos/ant/more"), leave_out=["grid.png"]).info.count == 4


def test_running_a_run_again_keeps_an_edited_card_and_added_files():
    runs.train(train__steps=2)
    runs.train(train__steps=3)
    card = Path("run/pipeline/README.md")
    assert "3 steps" in card.read_text()
    mine = {card: card.read_text().replace("## Use", "## How to use it"), Path("run/pipeline/LICENSE"): "MIT"}
    mine |= {Path("run/pipeline/unet/notes.txt"): "wide", Path("run/pipeline/preview.png"): "my own"}
    for path, text in mine.items():
        put(path, text)
    runs.train()
    assert {path: path.read_text() for path in mine} == mine
    assert AutoPipeline.from_pretrained("run").unet.head.weight.equal(runs.state()["average/unet.head.weight"])


@pytest.mark.parametrize("name", ["README.md", "pipeline.py", "model_index.json", "unet/config.json"])
def test_save_pretrained_leaves_a_projects_files_alone(models, name):
    pipe = AutoPipeline.from_pretrained(models("edm"))
    put(f"project/{name}", "mine")
    with pytest.raises(UserError, match="overwrite=True"):
        pipe.save_pretrained("project")
    assert list(everything().values()) == [b"mine"]
    pipe.save_pretrained("project", overwrite=True)
    assert AutoPipeline.from_pretrained("project").card == pipe.card


def test_save_pretrained_replaces_an_earlier_pipeline_but_not_its_edited_card(models):
    shutil.copytree(models("stylenerf") / "pipeline", "model")
    put("model/README.md", "# Mine")
    pipe = AutoPipeline.from_pretrained(models("edm"))
    pipe.save_pretrained("model", max_shard_size="20KB")
    pipe.save_pretrained("model")
    assert type(AutoPipeline.from_pretrained("model")) is type(pipe) and Path("model/README.md").read_text() == "# Mine"
    assert [path.name for path in Path("model/unet").glob("diffusion*")] == ["diffusion_pytorch_model.safetensors"]
