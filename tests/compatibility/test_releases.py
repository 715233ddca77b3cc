import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hfgen
from hfgen.files import FORMAT_VERSION
from hfgen.registry import METHODS
from hfgen.training.schedule import Clock
from support import interface, runs

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(HERE.glob("format-*/*.zip")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def method(request):
    shutil.unpack_archive(request.param, ".")
    return request.param.stem.partition("-")[0]


def moved():
    """The data and the text encoder that came with a run, which now lie elsewhere."""
    if not (data := Path("data").resolve()).exists():
        return {}
    return {"data.source": str(data / "shapes"), "model.text_encoder": str(data / "encoder"), "model.text_length": 6}


def test_the_current_format_and_version_are_recorded():
    assert {path.stem for path in HERE.glob(f"format-{FORMAT_VERSION}/*.zip")} >= set(METHODS)
    assert (HERE / f"interface-{hfgen.__version__}.json").exists()


@pytest.mark.parametrize("model", ["run/pipeline", "run/checkpoints/step-00000002"])
def test_a_saved_model_gives_the_sample_that_it_gave(method, model):
    expected = load_file("sample.safetensors")["sample"]
    found = runs.draw(hfgen.AutoPipeline.from_pretrained(model))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3 * expected.std().item())


@pytest.mark.filterwarnings("ignore:This model always needs a class")
@pytest.mark.parametrize("method", [HERE / f"format-1/{name}.zip" for name in ("edm", "edm2", "flow")], indirect=True)
def test_a_saved_diffusion_model_inpaints(method):
    image, mask = torch.rand(8, 8), torch.ones(8, 8).triu().bool()
    result = hfgen.AutoPipeline.from_pretrained("run")(image=image, mask_image=mask, output_type="pt").images[0, 0]
    assert torch.equal((result - image).abs() > 1e-6, mask)


def test_a_saved_run_goes_on_as_it_would_have(method, monkeypatch):
    if json.loads(Path("run/run.json").read_text())["format_version"] == 1:
        # When these losses were recorded, a finished run stayed at the end of its schedules when it was extended.
        monkeypatch.setattr(Clock, "fraction", 1.0)
    hfgen.train(method, "run/config.yaml", {"run.dir": "run", "train.steps": 4} | moved())
    assert "Resuming at step 2" in Path("run/log.txt").read_text()
    losses = [row["loss"] for row in runs.metrics()]
    assert losses[2:] == pytest.approx(json.loads(Path("losses.json").read_text()), rel=1e-3)


def test_a_saved_card_counts_as_unedited_and_is_brought_up_to_date(method):
    hfgen.train(method, "run/config.yaml" if moved() else None, {"run.dir": "run", "train.steps": 3} | moved())
    assert "| Trained for | 3 steps" in Path("run/pipeline/README.md").read_text()


@pytest.mark.parametrize("method", [HERE / "format-1/edm.zip"], indirect=True, ids=["edm"])
def test_a_saved_run_knows_the_repository_that_it_pushed_to_and_no_other(method, hub):
    files = {path.relative_to("run/pipeline").as_posix(): path for path in Path("run/pipeline").rglob("*.*")}
    files = {name: path.read_bytes() for name, path in files.items()}
    hub.add("models", "me/own", files)
    hub.add("models", "me/other", files | {"README.md": files["README.md"].replace(b"seed: 0", b"seed: 1")})
    with pytest.raises(hfgen.UserError, match="holds another model"):
        hfgen.train(method, "run/config.yaml", {"run.dir": "run", "train.steps": 3, "hub.repo_id": "me/other"})
    for name in ("me/own", "me/new"):
        hfgen.train(method, "run/config.yaml", {"run.dir": "run", "train.steps": 3, "hub.repo_id": name})
        assert b"3 steps" in hub.repos["models", name].files()["README.md"]
    assert hub.repos["models", "me/new"].private


@pytest.mark.parametrize("path", sorted(HERE.glob("interface-*.json")), ids=lambda path: path.stem)
def test_every_released_name_argument_key_and_flag_still_exists(path):
    current = interface.current()
    for subject, released in json.loads(path.read_text()).items():
        now = current.get(subject, [])
        assert set(released) <= set(now), subject
        if subject.endswith("()"):  # arguments may be given by position
            ordered = [name for name in released if name not in ("kwargs", "options", "sampling", "saving")]
            assert now[: len(ordered)] == ordered, subject
