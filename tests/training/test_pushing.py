import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from hfgen import AutoPipeline, HfgenError
from hfgen.cli import main
from support import runs
from support.data import put, write_folder, write_parquet
from support.hub_server import READ_TOKEN
from support.runs import checkpoint_steps, train

LOAD_BY_ID = """
import sys, torch
if sys.argv[1] == "stock":
    from diffusers import DiffusionPipeline
    pipe = DiffusionPipeline.from_pretrained("me/model", trust_remote_code=True)
else:
    from hfgen import AutoPipeline
    pipe = AutoPipeline.from_pretrained("me/model")
print(pipe(class_labels=["cat"], generator=torch.manual_seed(0), output_type="raw").images.tolist())
"""


def test_stream_train_push_and_load_by_id_in_fresh_processes(hub, tmp_path):
    hub.add_dataset("me/insects", write_parquet("repo", [20, 20]))
    train(data__source="me/insects", hub__repo_id="me/model", hub__private=True, log__preview_every=9)
    repo = hub.repos["models", "me/model"]
    assert repo.private and list(repo.branches) == ["main"]
    assert sorted(repo.files()) == [
        *("README.md", "model_index.json", "pipeline.py", "preview.png"),
        *("scheduler/hfgen.py", "scheduler/scheduler_config.json"),
        *("unet/config.json", "unet/diffusion_pytorch_model.safetensors", "unet/hfgen.py"),
    ]
    card = repo.files()["README.md"].decode()
    assert all(part in card for part in ("- me/insects", 'from_pretrained("me/model")', "(preview.png)", "lr: 0.001"))

    local = AutoPipeline.from_pretrained("run")
    expected = local(class_labels=[2], generator=torch.manual_seed(0), output_type="raw").images
    for loader in ("hfgen", "stock"):
        printed = runs.run([sys.executable, "-c", LOAD_BY_ID, loader], HF_HOME=str(tmp_path / f"home-{loader}")).stdout
        torch.testing.assert_close(torch.tensor(json.loads(printed)), expected)
    assert not list((tmp_path / "home-hfgen").rglob("*.py"))


def test_a_pipeline_pushes_itself_with_its_card_and_without_local_paths(hub, tmp_path):
    train(data__source=str(write_folder(tmp_path / "secret" / "insects", 6)), run__name="My <b>model</b>")
    AutoPipeline.from_pretrained(tmp_path / "run").push_to_hub("me/copy")
    repo = hub.repos["models", "me/copy"]
    card = repo.files()["README.md"].decode()
    assert repo.private and "# My &lt;b&gt;model&lt;/b&gt;" in card
    assert not any(part in content for content in repo.files().values() for part in (b"secret", bytes(tmp_path)))
    exec(card.split("```python")[1].split("```")[0], {})
    assert Path("sample.png").exists()


@pytest.mark.parametrize(
    ("token", "exists", "private", "message"),
    [
        ("", False, False, "needs a token.*hf auth login"),
        ("hf_expired", False, False, "hf auth login"),
        (READ_TOKEN, False, False, "refused access"),
        (READ_TOKEN, True, False, "refused access"),
        (None, True, True, "exists and is public"),
    ],
)
def test_a_push_that_cannot_work_is_found_before_training(hub, monkeypatch, token, exists, private, message):
    if token is not None:
        monkeypatch.setenv("HF_TOKEN", token)
    if exists:
        hub.add("models", "me/model", {})
    with pytest.raises(HfgenError, match=message):
        train(hub__repo_id="me/model", hub__private=private)
    assert not Path("run").exists()


def test_a_failed_push_does_not_stop_training_but_the_last_one_fails_the_command(hub, capsys):
    hub.fault = lambda method, path: 403 if "/commit/" in path else None
    with pytest.raises(SystemExit) as stop:
        main(["train", "edm", *runs.arguments(hub__repo_id="me/model", checkpoint__every=2)])
    assert stop.value.code == 1 and checkpoint_steps() == [2, 4]
    retry = capsys.readouterr().err.rpartition(": hfgen ")[2].split()
    hub.fault = lambda method, path: None
    main(retry)
    assert retry == ["push", "run", "me/model"] and "model_index.json" in hub.repos["models", "me/model"].files()


def test_the_training_state_resumes_on_an_empty_disk(hub):
    pushing = {"hub__repo_id": "me/state", "hub__training_state": True, "model__dropout": 0.1}
    train(train__steps=2, **pushing)
    shutil.rmtree("run")
    with pytest.raises(HfgenError, match=r"training-state of me/state holds another run: optim\.lr"):
        train(optim__lr=0.5, **pushing)
    train(**pushing)
    assert "Resuming at step 2" in Path("run/log.txt").read_text()
    train(run__dir="unbroken", model__dropout=0.1)
    runs.assert_identical("run", "unbroken")
    assert [row["step"] for row in runs.metrics()] == [1, 2, 3, 4]

    repo = hub.repos["models", "me/state"]
    assert {name.split("/")[1] for name in repo.files("training-state") if "/" in name} == {"step-00000004"}
    assert not any("checkpoints" in name for name in repo.files())


def test_a_card_edited_by_its_owner_travels_with_the_pipeline(hub):
    train()
    put("run/pipeline/README.md", "# Mine\n")
    AutoPipeline.from_pretrained("run").save_pretrained("copy", push_to_hub=True, repo_id="me/edited")
    assert hub.repos["models", "me/edited"].files()["README.md"] == b"# Mine\n"


def test_a_stale_folder_catches_up_and_another_run_never_overwrites_the_state(hub):
    pushing = {"hub__repo_id": "me/shared", "hub__training_state": True}
    train(run__dir="stale", train__steps=2, **pushing)
    train(train__steps=6, **pushing)
    train(run__dir="stale", train__steps=2, **pushing)
    assert checkpoint_steps("stale") == [2, 6]
    train(run__dir="other", run__seed=5)
    with pytest.raises(HfgenError, match=r"holds another run: run\.seed"):
        train(run__dir="other", **pushing)
    assert "checkpoints/step-00000006/state.json" in hub.repos["models", "me/shared"].files("training-state")


def test_a_push_is_retried(hub, waits):
    faults = [503, 429]
    hub.fault = lambda method, path: faults.pop() if faults and "/commit/" in path else None
    train(hub__repo_id="me/retried")
    assert "model_index.json" in hub.repos["models", "me/retried"].files()
