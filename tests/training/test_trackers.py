"""Weights & Biases and trackio, offline, with the real packages."""

import json
import select
import socket
import sqlite3
import sys
from pathlib import Path

import pytest

from support import runs

SCRIPT = """
import json, sys, hfgen, wandb
from hfgen.training.logger import Logger

def close(self, own=Logger.close):
    with open("wandb.jsonl", "a") as file:
        run = wandb.run
        print(json.dumps([run.project, run.id, run.settings.resume, dict(run.config)]), file=file)
    own(self)

Logger.close = close
for folder, steps in (("run", 1), ("run", 2), ("other/run", 1)):
    hfgen.train("edm", "quickstart", json.loads(sys.argv[1]) | {"run.dir": folder, "train.steps": steps})
"""


def test_runs_share_a_project_keep_their_types_and_continue_when_resumed():
    for name in ("wandb", "trackio"):
        pytest.importorskip(name)
    settings = json.dumps(runs.tiny(log__trackers=["wandb", "trackio"]))
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "HF_HUB_OFFLINE": "1",
        "HOME": str(Path.cwd()),
    }
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        offline |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), address)
        offline |= {"NO_PROXY": "", "no_proxy": ""}
        result = runs.run(
            [sys.executable, "-c", SCRIPT, settings], WANDB_PROJECT="mine", TRACKIO_DIR="trackio-data", **offline
        )
        assert not select.select([proxy], [], [], 0)[0], "A tracker tried to reach the network."
    assert "Cannot write" not in result.stderr

    first, resumed, other = map(json.loads, Path("wandb.jsonl").read_text().splitlines())
    assert first[:3] == resumed[:3] == ["mine", json.loads(Path("run/run.json").read_text())["id"], "allow"]
    assert other[0] == "mine" and other[1] != first[1]
    typed = {"optim.lr": 1e-3, "model.channel_mult": [1, 2], "data.mirror": False, "train.kimg": None}
    assert typed.items() <= first[3].items()

    with sqlite3.connect("trackio-data/hfgen.db") as database:
        steps = database.execute("SELECT run_name, step FROM metrics ORDER BY step").fetchall()
        config = json.loads(database.execute("SELECT config FROM configs").fetchone()[0])
        (count,) = database.execute("SELECT COUNT(DISTINCT run_id) FROM metrics").fetchone()
    assert [step for name, step in steps if name == f"run-{first[1]}"] == [1, 2] and count == 2
    assert typed.items() <= config.items()
