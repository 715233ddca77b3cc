"""No slip publishes a model, replaces another, rewrites a history or shows what is the user's own."""

import shutil
from concurrent.futures import Future
from pathlib import Path

import pytest

import hfgen
from hfgen import AutoPipeline, UserError
from hfgen.cli import main
from hfgen.diffusion.edm import EDM
from hfgen.run_folder.record import without_paths
from hfgen.training import uploader
from support import runs, stand_ins
from support.data import write_folder
from support.runs import train

WEIGHTS = ".safetensors"
ANOTHER = {"model_index.json": b"{}", "unet/diffusion_pytorch_model.safetensors": b"weights", "README.md": b"# Mine"}


@pytest.fixture
def pushing_at_once(monkeypatch):
    """So that no push is left out because the one before is still running."""

    def at_once(work, *arguments):
        (done := Future()).set_result(work(*arguments))
        return done

    monkeypatch.setattr(uploader, "in_background", at_once)


def repo(hub, name="me/model"):
    return hub.repos["models", name]


@pytest.mark.parametrize("is_public", [False, True])
@pytest.mark.parametrize("way", ["run", "command", "python"])
def test_a_new_repository_is_private_unless_the_user_says_otherwise(hub, capsys, way, is_public):
    train(**({"hub__repo_id": "me/model", "hub__private": False if is_public else None} if way == "run" else {}))
    if way == "command":
        main(["push", "run", "me/model", *["--public"] * is_public])
    if way == "python":
        AutoPipeline.from_pretrained("run").push_to_hub("me/model", **({"private": False} if is_public else {}))
    assert repo(hub).private != is_public
    assert f"me/model, which is {'public' if is_public else 'private'}" in "".join(capsys.readouterr())


@pytest.mark.parametrize("theirs", ["another tool's", "another run's"])
def test_another_model_is_replaced_only_on_request(hub, capsys, theirs):
    if theirs == "another run's":
        train(run__dir="other", hub__repo_id="me/model")
    else:
        hub.add("models", "me/model", ANOTHER)
    before = repo(hub).log()
    with pytest.raises(UserError, match=r"holds another model.*--overwrite"):
        train(hub__repo_id="me/model")
    assert not Path("run").exists()
    train()
    with pytest.raises(SystemExit):
        main(["push", "run", "me/model"])
    assert "holds another model" in capsys.readouterr().err and repo(hub).log() == before
    main(["train", "edm", *runs.arguments(hub__repo_id="me/model"), "--overwrite"])
    main(["push", "run", "me/model"])
    assert b"made with hfgen" in repo(hub).files()["README.md"] and repo(hub).log()[-len(before) :] == before


@pytest.mark.parametrize("way", ["run", "python"])
def test_a_card_edited_on_the_hub_stays_and_an_unedited_one_is_updated(hub, way):
    def push(steps):
        train(train__steps=steps, hub__repo_id="me/model" if way == "run" else None)
        if way == "python":
            AutoPipeline.from_pretrained("run").push_to_hub("me/model")
        return repo(hub).files()

    push(1)
    files = push(2)
    assert b"2 steps" in files["README.md"]
    card = files["README.md"].replace(b"A generative model", b"My model")
    repo(hub).commit(files | {"README.md": card, "LICENSE": b"MIT", "preview.png": b"my own"})
    later = push(3)
    assert [later[name] for name in ("README.md", "LICENSE", "preview.png")] == [card, b"MIT", b"my own"]
    assert len(repo(hub).stored(WEIGHTS)) == 3


def test_intermediate_pushes_do_not_pile_up(hub, pushing_at_once):
    seen = []

    class Watching(EDM):
        def before_step(self, progress):
            seen.append(len(repo(hub).stored("pytorch_model.safetensors")))

    train(Watching, hub__repo_id="me/model", hub__training_state=True, checkpoint__every=1, train__steps=5)
    assert seen == [0, 1, 1, 1, 1] and len(repo(hub).stored("pytorch_model.safetensors")) == 1
    assert len(repo(hub).stored("average.safetensors")) == 1 and b"5 steps" in repo(hub).files()["README.md"]


def test_commits_that_the_run_did_not_make_are_never_rewritten(hub, pushing_at_once):
    theirs, stored = [], []

    class Interfering(EDM):
        def before_step(self, progress):
            stored.append(len(repo(hub).stored(WEIGHTS)))
            if progress.step == 2:
                theirs.append(repo(hub).commit(repo(hub).files() | {"LICENSE": b"MIT"}))

    train(Interfering, hub__repo_id="me/model", checkpoint__every=1, train__steps=6)
    assert stored == [0, 1, 1, 2, 2, 2] and list(repo(hub).branches) == ["main"]
    theirs.append(repo(hub).commit(repo(hub).files() | {"NOTICE": b""}))
    train(hub__repo_id="me/model", train__steps=6)
    assert set(theirs) <= set(repo(hub).log()) and b"6 steps" in repo(hub).files()["README.md"]


def test_a_finished_model_stays_in_the_history_when_its_run_is_extended(hub, pushing_at_once):
    train(hub__repo_id="me/model", train__steps=2)
    finished = repo(hub).log()
    train(hub__repo_id="me/model", train__steps=6, checkpoint__every=1)
    assert repo(hub).log()[1:] == finished


def test_an_id_without_an_owner_resumes_from_its_pushed_state(hub, tmp_path):
    pushing = {"hub__repo_id": "solo", "hub__training_state": True}
    pushing["data__source"] = str(write_folder(tmp_path / "secret" / "insects", 12))
    train(train__steps=3, **pushing)
    assert not any(
        b"secret" in content for files in repo(hub, "me/solo").commits.values() for content in files.values()
    )
    shutil.rmtree("run")
    train(**pushing)
    assert "Resuming at step 3" in Path("run/log.txt").read_text()


def test_a_card_shows_no_path_in_any_setting(tmp_path):
    network = stand_ins.feature_network(tmp_path / "secret" / "network")
    settings = {"method.spaces": ["pixels", network], "train.steps": 1, "train.batch_size": 2, "log.preview_every": 0}
    folder = hfgen.train("tbsm", runs.tiny_config("tbsm"), settings)
    assert "network" in (folder / "pipeline/README.md").read_text()
    assert not any(b"secret" in path.read_bytes() for path in (folder / "pipeline").rglob("*.*"))


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("https://user:word@host/a/net.pkl?X-Signature=abc#b", "net.pkl"),
        (["pixels", "/home/me/net", "~/net", "../net", r"C:\Users\me\net"], ["pixels", *["net"] * 4]),
        ("/data/me/*.png", "*.png"),
        ("facebook/dinov2-small", "facebook/dinov2-small"),
        ("hf://datasets/me/cats/train", "hf://datasets/me/cats/train"),
        (["T-shirt/top", "a / b"], ["T-shirt/top", "a / b"]),
        pytest.param(*["x" * 300 + "/y"] * 2, id="too long for a name"),
    ],
)
def test_what_others_see_of_a_setting(value, shown):
    assert without_paths(value) == shown


def test_a_motion_card_has_no_preview_since_that_shows_real_poses():
    settings = {"run.dir": "run", "train.steps": 1, "train.batch_size": 2, "log.preview_futures": 1}
    hfgen.train("belfusion", runs.tiny_config("belfusion"), settings)
    assert any(Path("run/previews").iterdir()) and not list(Path("run").rglob("preview.png"))
