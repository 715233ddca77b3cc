"""Real weights, fetched outside the tests' loopback Hub."""

import json
import os
import subprocess
import sys

import pytest


def download(repo_id, locate=None):
    """The model's folder, as the function with the dotted name `locate` gives it. Without it, the test is skipped."""
    outer = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    outer |= json.loads(os.environ["HFGEN_TESTS_OUTER_HUB"])
    call = f"snapshot_download({repo_id!r}, allow_patterns=['*config.json', 'model*.safetensors*', 'tokenizer.json'])"
    fetch = f"import huggingface_hub; print(huggingface_hub.{call})"
    if locate:
        fetch = f"import {locate.rpartition('.')[0]}; print({locate}({repo_id!r}))"
    result = subprocess.run([sys.executable, "-c", fetch], env=outer, capture_output=True, text=True, timeout=600)
    if result.returncode:
        pytest.skip(f"{repo_id} cannot be downloaded")
    return result.stdout.splitlines()[-1]
