"""The Hub's limits and failures: what can pass is waited for, and what is final gives the Hub's reason at once."""

import itertools
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from hfgen import HfgenError
from hfgen import hub as client
from hfgen.pipelines.repository import Contents
from support import runs
from support.data import dataset, labelled, put, write_folder, write_parquet
from support.hub_server import EGRESS_REASON, GATED_REASON, NARROW_TOKEN, STORAGE_REASON

CARD = "---\nconfigs:\n- config_name: default\n  data_files: '*-00001-*'\n---\n"


def failing_once(hub, fault, number):
    """Fail the request of that number. The list that is returned gets its path."""
    numbers, failed = itertools.count(), []
    hub.fault = lambda method, path: failed.append(path) or fault if next(numbers) == number else None
    return failed


def failing_each_once(hub, fault, only=""):
    seen = set()
    hub.fault = lambda *request: None if request in seen or only not in request[1] else seen.add(request) or fault


@pytest.mark.parametrize("fault", [429, 503])
def test_opening_a_dataset_outlasts_a_failure_of_any_one_request(hub, waits, fault):
    put(write_parquet("repo", [3, 4]) / "README.md", CARD)
    for number in itertools.count():
        hub.add_dataset(name := f"me/opened-{fault}-{number}", Path("repo"))
        failed = failing_once(hub, fault, number)
        assert sorted(labelled(dataset(name))) == [3, 4, 5, 6], failed
        if not failed:
            break
    assert number > 8


def test_a_spent_window_is_waited_out_as_its_headers_say(hub, waits, caplog):
    hub.add_dataset("me/limited", write_folder("repo", 12))
    data = dataset("me/limited", download=False, retry_minutes=1)  # which is less than a window
    hub.limits["resolvers"] = hub.requests["resolvers"]
    files = data.source.blocks[0].files
    assert [file.read() for file in files[:3]] == [Path("repo", file.name).read_bytes() for file in files[:3]]
    assert waits == [300.25] and hub.refused == {429: 1}
    assert "resolvers rate limit). Waiting 300 s" in caplog.text


def test_a_hub_that_never_lets_up_ends_the_wait(hub, waits):
    hub.add_dataset("me/never", write_folder("repo", 12))
    hub.limits["api"] = 0
    with pytest.raises(HfgenError, match=r"status 429: You have reached your api rate limit\)\. Try again later"):
        dataset("me/never")
    assert 600 <= sum(waits) <= 902


def test_a_spent_download_allowance_is_final(hub, waits):
    hub.add_dataset("me/metered", write_parquet("repo", [30]))
    hub.egress_bytes = 0
    with pytest.raises(HfgenError, match=f"status 402: {EGRESS_REASON}") as caught:
        dataset("me/metered")
    assert not waits and "token" not in str(caught.value)


def test_a_token_without_gated_access_is_told_so(hub, waits, monkeypatch):
    hub.add_dataset("me/terms", write_parquet("repo", [30]), gated=True)
    hub.add("models", "me/terms", {"a.bin": b"1"}, gated=True)
    monkeypatch.setenv("HF_TOKEN", NARROW_TOKEN)
    for read in (lambda: dataset("me/terms"), lambda: client.download("me/terms", "the model", ["*"])):
        with pytest.raises(HfgenError, match=GATED_REASON):
            read()
    assert not waits


def test_a_lasting_refusal_of_the_storage_shows_no_signed_url(hub, waits, caplog):
    hub.add_dataset("me/refused", write_parquet("repo", [30]))
    hub.fault = lambda method, path: 403 if path.startswith("/signed/") else None
    with pytest.raises(HfgenError, match=r"kept failing .* status 403\. Run") as caught:
        dataset("me/refused")
    assert "Trying again" in caplog.text and "Expires" not in caplog.text + str(caught.value)


@pytest.mark.parametrize("xet", [False, True])
def test_a_full_quota_is_final_and_does_not_blame_the_token(hub, waits, monkeypatch, xet):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", not xet)
    monkeypatch.setenv("HF_HUB_DISABLE_XET", str(int(not xet)))
    hub.add("models", "me/full", {})
    hub.storage_bytes, hub.uses_xet = 0, xet
    with pytest.raises(HfgenError, match=STORAGE_REASON) as caught:
        client.upload(put("model/weights.safetensors", b"1" * 100).parent, "me/full", "A push")
    assert not waits and "token" not in str(caught.value)


def test_being_offline_is_not_retried(hub, waits, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for request in (lambda: Contents.fetch("me/model"), lambda: client.download("me/absent", "it", ["*"])):
        with pytest.raises(HfgenError, match="Unset HF_HUB_OFFLINE"):
            request()
    assert not waits


@pytest.mark.parametrize(("fault", "only"), [(429, ""), (503, ""), (403, "/signed/")])
def test_a_model_is_downloaded_through_passing_failures_and_then_without_the_hub(hub, waits, fault, only):
    hub.add("models", name := f"me/shaky-{fault}", {"config.json": b"{}", "a.bin": str(fault).encode()})
    failing_each_once(hub, fault, only)
    folder = client.download(name, "the model", ["*"])
    assert (folder / "a.bin").read_text() == str(fault) and hub.refused[fault]
    waits.clear()
    hub.fault = lambda method, path: 503
    assert client.download(name, "the model", ["*"]) == folder and sum(waits) <= 2


def test_cached_settings_without_their_weights_do_not_cut_the_retries_short(hub, waits):
    hub.add("models", "me/half", {"config.json": b"{}", "a.bin": b"1"})
    client.download("me/half", "the model", ["*.json"])
    faults = [503] * 6
    hub.fault = lambda method, path: faults.pop() if faults else None
    assert (client.download("me/half", "the model", ["*.bin"]) / "a.bin").exists()


def test_a_run_pushes_and_resumes_from_the_hub_though_every_request_fails_once(hub, waits):
    """Among them are creating the repository, and checking the card, whose error page the client takes for JSON."""
    pushing = {"hub__repo_id": "me/shaky", "hub__training_state": True, "hub__private": True}
    for steps in (2, 4):
        shutil.rmtree("run", ignore_errors=True)
        failing_each_once(hub, 503)
        runs.train(train__steps=steps, **pushing)
    assert "Resuming at step 2" in Path("run/log.txt").read_text()
    assert b"4 steps" in hub.repos["models", "me/shaky"].files()["README.md"]
