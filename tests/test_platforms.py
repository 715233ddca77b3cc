"""What differs on macOS and Windows, as far as Linux can imitate it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hfgen.cli import build_parser
from hfgen.registry import METHODS
from hfgen.runtime import world
from support import runs
from support.data import encode, image, put, write_folder

UNGUARDED = """
import types
import hfgen, hfgen.data.workers
print("the script runs", flush=True)
hfgen.data.workers.sys = types.SimpleNamespace(platform="darwin", modules=__import__("sys").modules)
hfgen.train("edm", "quickstart", {settings})
"""
HELP = """
import contextlib, hfgen.cli
for words in {commands}:
    with contextlib.suppress(SystemExit):
        hfgen.cli.main([*words, "--help"])
"""
SESSION = """
from hfgen.cli import main
main(["data", "inspect", "照片"])
for steps in (1, 2):
    main(["train", "edm", *{arguments}, f"train.steps={{steps}}"])
main(["sample", "模型", "--out", "样本", "--classes", "猫", "--num", "1"])
"""


def test_spawned_workers_need_no_guard_in_the_script_and_change_nothing():
    source = {"data__source": str(write_folder("data", 24)), "data__cache": False}
    Path("script.py").write_text(UNGUARDED.format(settings=runs.tiny(data__workers=2, **source)))
    assert runs.run([sys.executable, "script.py"]).stdout.count("the script runs") == 1
    runs.train(run__dir="alone", data__workers=0, **source)
    runs.assert_identical("run", "alone")


def test_every_help_prints_to_a_pipe_that_is_not_utf8():
    names = next(action.choices for action in build_parser()._actions if action.choices)
    commands = [*([name] for name in names), *(["train", method] for method in METHODS)]
    script = HELP.format(commands=commands)
    assert runs.run([sys.executable, "-c", script], PYTHONIOENCODING="ascii").stdout.count("usage:") == len(commands)


def test_names_in_any_script_survive_such_a_pipe_and_the_systems_own_encoding():
    for number in range(8):
        put(f"照片/{'猫犬'[number % 2]}/{number}.png", encode(image(number)))
    arguments = [word for word in runs.arguments(data__source="照片", run__dir="模型") if "train.steps" not in word]
    Path("script.py").write_text(SESSION.format(arguments=arguments), encoding="utf-8")
    command = [sys.executable, "-X", "warn_default_encoding", "script.py"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run(command, capture_output=True, encoding="cp1252", env=environment)
    assert result.returncode == 0, result.stderr
    assert not [line for line in result.stderr.splitlines() if "EncodingWarning" in line and "/hfgen/" in line]
    assert [path.parent.name for path in Path("样本").glob("*/*.png")] == ["1-猫"]


@pytest.mark.parametrize(("has_nccl", "is_launched", "backend"), [(0, 1, "gloo"), (1, 1, None), (0, 0, None)])
def test_gpus_talk_through_gloo_where_there_is_no_nccl(has_nccl, is_launched, backend, monkeypatch):
    def connect(cpu, backend=None):
        raise ConnectionError(backend)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(world, "PartialState", connect)
    if is_launched:
        monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(ConnectionError, match=str(backend)):
        world.World()
