"""What the data layer gives, as a run sees it."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import hfgen
from support import runs
from support.data import dataset, encode, image, put, write_folder

IMAGES, LABELS = np.stack([image(number) for number in range(24)]), np.arange(24) % 3


def train(data=None, method="edm", **changes):
    return hfgen.train(method, "quickstart", runs.tiny(**changes), data=data)


def twelve_bits():
    for number in range(16):
        put(f"data/{number}.png", encode(np.linspace(0, 4095, 64).astype(np.uint16).reshape(8, 8)))


def test_a_run_on_data_from_python_resumes_and_equals_one_on_the_same_file():
    np.savez("data.npz", images=IMAGES, labels=LABELS)
    train(data__source="data.npz", run__dir="file")
    pairs = torch.utils.data.TensorDataset(torch.tensor(IMAGES), torch.tensor(LABELS))
    train(pairs, train__steps=2)
    train(pairs)
    assert "Resuming at step 2" in Path("run/log.txt").read_text()
    runs.assert_identical("run", "file")
    with pytest.raises(hfgen.UserError, match="Pass it again"):
        hfgen.train("edm", overrides={"run.dir": "run", "train.steps": 5})
    with pytest.raises(hfgen.UserError, match="not both"):
        train(pairs, data__source="data.npz")


def test_two_processes_train_on_data_from_python_as_one_does():
    np.save("images.npy", IMAGES)
    call = f"hfgen.train('edm', 'quickstart', {runs.tiny()}, data=numpy.load('images.npy'))"
    runs.run([*runs.launcher(2), put("script.py", f"import hfgen, numpy\n{call}\n")])
    train(IMAGES, run__dir="one")
    runs.assert_same_up_to_rounding("run", "one")


def test_twelve_bits_reach_the_loss_and_the_range_is_recorded_and_shown():
    seen = []

    class Watching(hfgen.EDM):
        def loss(self, batch, *arguments):
            seen.append(next(iter(batch)))
            return super().loss(batch, *arguments)

    twelve_bits()
    hfgen.train(Watching, runs.ROOT / "configs/edm/quickstart.yaml", runs.tiny(data__source="data", train__steps=1))
    expected = torch.linspace(0, 4095, 64).floor().reshape(8, 8) / 4095 * 2 - 1
    torch.testing.assert_close(seen[0][0, 0], expected, atol=1e-6, rtol=0)
    assert json.loads(Path("run/run.json").read_text())["settings"]["data.value_range"] == [0, 4095]
    assert "values: 0 (black) to 4095 (white)" in Path("run/log.txt").read_text()


def test_a_class_is_found_however_its_accent_is_written():
    write_folder("data", 12, lambda number: ["cafe\u0301", "tea"][number % 2])
    pipeline = hfgen.AutoPipeline.from_pretrained(train(data__source="data", train__steps=1) / "pipeline")
    assert dataset("data").info.class_names == tuple(pipeline.class_names) == ("caf\u00e9", "tea")
    assert pipeline.class_id("cafe\u0301") == pipeline.class_id("CAF\u00c9") == 0


def as_if_begun_by_0_1_0(**data):
    """The run without what that release did not record, and with what it would have read."""
    manifest = json.loads(Path("run/run.json").read_text())
    for key in ("data.select_by", "data.validation_keys", "data.value_range", "data.labels"):
        del manifest["settings"][key]
    manifest["settings"]["data.conditional"] |= bool(data.get("classes"))
    put("run/run.json", json.dumps(manifest))
    for path in Path("run/checkpoints").glob("*/state.json"):
        facts = json.loads(path.read_text())
        header = {key: facts.pop(key) for key in ("format_version", "own_crc32")}
        facts["data"] = {key: value for key, value in facts["data"].items() if key != "digest"} | data
        put(path, json.dumps(header | {"own_crc32": zlib.crc32(json.dumps(facts).encode())} | facts))


@pytest.mark.parametrize(
    ("write", "then", "is_changed"),
    [
        (lambda: write_folder("data", 16), {}, False),
        (lambda: write_folder("data", 16), {"count": 20}, True),
        (twelve_bits, {}, True),
    ],
    ids=["the same", "other files", "other values"],
)
def test_a_released_run_whose_data_is_read_differently_has_changed_data(write, then, is_changed):
    write()
    train(data__source="data", train__steps=1)
    as_if_begun_by_0_1_0(**then)
    train(data__source="data", train__steps=2)
    log = Path("run/log.txt").read_text()
    assert ("The data has changed" in log, "run.init_from" in log) == (is_changed, is_changed)


@pytest.mark.parametrize("label", [lambda number: "", lambda number: str(1 + number % 2)], ids=["none", "fewer"])
def test_a_released_run_whose_classes_are_now_others_is_sent_to_init_from(label):
    write_folder("data", 16, label)
    train(data__source="data", train__steps=1)
    as_if_begun_by_0_1_0(classes=["0", "1", "2"])
    with pytest.raises(hfgen.UserError, match=r"0\.1\.0, which read some data differently.*run\.init_from"):
        train(data__source="data", train__steps=2)
