import json
import socket
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from hfgen.cli import main
from support import runs
from support.data import NAMES, dataset, encode, image, labelled, numbers, put, write_folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(runs.train(run__dir=str(tmp_path_factory.mktemp("model"))))


@pytest.mark.filterwarnings("ignore:This model always needs a class")
def test_sample_edits_a_folder_of_images_by_their_own_masks_and_spares_its_inputs(model, capsys):
    main(["sample", model, "--out", "first", "--num", "2", "--classes", "9"])
    for name, mask in (("000000", np.tri(8, dtype=bool)), ("000001", ~np.tri(8, dtype=bool))):
        put(f"masks/{name}.png", encode(mask))
    main(["sample", model, "--out", "out", "--image", "first", "--mask", "masks"])
    for before, after in zip(sorted(Path("first").glob("*/*.png")), sorted(Path("out").glob("0*.png")), strict=True):
        changed = np.asarray(Image.open(before)) != np.asarray(Image.open(after))
        mask = np.asarray(Image.open(Path("masks", before.name)))
        assert after.name == f"{before.stem}-{before.name}" and changed[mask].any() and not changed[~mask].any()
    for arguments, message in (
        (["--out", "out", "--image", "out/000000-000000.png"], "would be replaced"),
        (["--out", "other", "--prompt", "a cat"], "without captions"),
        (["--out", "other", "--mask", "masks"], "needs an image"),
    ):
        with pytest.raises(SystemExit):
            main(["sample", model, *arguments])
        assert message in capsys.readouterr().err


def test_sample_writes_class_folders_and_a_grid(model, capsys):
    main(["sample", model, "--out", "out", "--num", "5", "--classes", "t-shirt/top,9"])
    assert capsys.readouterr().out == "out\n"
    assert sorted(path.relative_to("out").as_posix() for path in Path("out").rglob("*.png")) == [
        *(f"0-T-shirt-top/00000{index}.png" for index in (0, 2, 4)),
        *(f"9-Ankle-boot/00000{index}.png" for index in (1, 3)),
        "grid.png",
    ]
    main(["sample", model, "--out", "out.npz", "--num", "5", "--classes", "0,9"])
    archive = np.load("out.npz")
    assert archive["labels"].tolist() == [0, 9, 0, 9, 0]
    assert np.array_equal(archive["images"][3, ..., 0], Image.open("out/9-Ankle-boot/000003.png"))
    assert np.array_equal(archive["images"][3, ..., 0], np.asarray(Image.open("out/grid.png"))[56::7, 56::7])


def test_a_sample_depends_on_the_seed_and_its_number_alone(model):
    def sample(*options):
        main(["sample", model, "--out", "out.npz", *options])
        return np.load("out.npz")["images"].astype(int)

    twelve = sample("--num", "12")
    assert np.array_equal(sample("--num", "3"), twelve[:3])
    assert np.abs(sample("--num", "12", "--batch-size", "5") - twelve).max() <= 1
    for change in (["--seed", "1"], ["--steps", "3"], ["--guidance", "50"]):
        assert not np.array_equal(sample("--num", "12", *change), twelve)


def test_push_and_sample_by_id(model, hub):
    main(["push", model, "me/pushed", "--private"])
    assert hub.repos["models", "me/pushed"].private
    for name, source in (("hub.npz", "me/pushed"), ("local.npz", model)):
        main(["sample", source, "--out", name])
    assert np.array_equal(np.load("hub.npz")["images"], np.load("local.npz")["images"])


def test_inspect(capsys):
    put(write_folder("data", 7) / "bee" / "bad.jpg", b"")
    main(["data", "inspect", "data", "--json", "data.resolution=4x6", "data.channels=3"])
    report = json.loads(capsys.readouterr().out)
    assert (report["count"], report["shape"], report["classes"]) == (7, [3, 4, 6], NAMES)
    assert report["skipped"] == [{"file": "bee/bad.jpg", "reason": "the file is empty"}]
    main(["data", "inspect", "data"])
    assert "ant (3), bee (2), cat (2)" in capsys.readouterr().out


def test_pack_keeps_source_order_pixels_and_classes(monkeypatch):
    put(write_folder("data", 250) / "bee" / "bad.jpg", b"")
    order = sorted(range(250), key=lambda number: number % 3)
    main(["data", "pack", "data", "out.npz", "data.workers=2"])
    archive = np.load("out.npz")
    assert (numbers(archive["images"]), archive["class_names"].tolist()) == (order, NAMES)
    assert archive["labels"].tolist() == [number % 3 for number in order]

    monkeypatch.setattr("hfgen.data.writing._SHARD_BYTES", 20_000)
    main(["data", "pack", "out.npz", "shards"])
    assert len(list(Path("shards").iterdir())) == 2
    assert labelled(dataset("shards")) == labelled(dataset("data"))
    rows = datasets.load_dataset("shards", split="train")
    assert rows.features["label"].names == NAMES
    assert np.array_equal(rows[249]["image"], image(order[249]))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train edm train.stpes=3", "Did you mean train.steps?"),
        ("train edm train.steps=ten", "train.steps=ten: should be a valid integer"),
        ("train edm --train.steps 3", "key=value, without dashes"),
        ("train edm data.source=/no/such/folder", "does not exist"),
        ("train edm data.source=nobody/nothing", "Cannot find the dataset nobody/nothing"),
        ("train edm --config ffhq64", "Set data.source"),
        ("train edm --config missing.yaml", "There is no config missing.yaml"),
        ("train edm log.trackers=wanbd", "Did you mean wandb?"),
        ("train edn", "Did you mean edm?"),
        ("sample nobody/nothing --out out", "Cannot find the model nobody/nothing"),
        ("sample ./nothing --out out", "does not exist"),
        ("sample MODEL --out out --classes sock", "Unknown class 'sock'"),
        ("sample MODEL --out out --device gpu", "Try --device cpu"),
        ("push MODEL a/b/c", "owner/name"),
        ("data inspect builtin:fashion resolution=3", "Did you mean data.resolution?"),
        ("data pack builtin:fashion MODEL", "already exists"),
    ],
)
def test_a_mistake_gives_a_short_message_and_leaves_nothing(model, hub, capsys, command, message):
    with pytest.raises(SystemExit) as stop:
        main([model if word == "MODEL" else word for word in command.split()])
    printed = capsys.readouterr()
    assert (stop.value.code, printed.out) == (2, "")
    assert message in printed.err and len(printed.err.splitlines()) <= 3
    assert not any(Path().iterdir())


def test_an_unreachable_hub_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unused.getsockname()[1]}"
        result = runs.run([sys.executable, runs.SCRIPT, "data.source=me/data"], check=False, HF_ENDPOINT=endpoint)
    assert result.returncode == 2
    assert result.stderr.startswith(f"error: Cannot reach the Hub at {endpoint}") and "Traceback" not in result.stderr


def test_help_lists_the_settings_and_the_bare_command_imports_no_torch(capsys):
    main(["train", "edm", "--help"])
    assert "method.precond=edm" in capsys.readouterr().out
    runs.run([sys.executable, "-c", "import sys, hfgen.cli; sys.exit('torch' in sys.modules)"])
