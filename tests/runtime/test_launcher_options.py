"""Each option of `accelerate launch` is honoured, or refused by name."""

import os
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
import torch
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env

from hfgen import UserError
from hfgen.runtime.launcher import Launcher
from support import runs

OF_THE_LAUNCHER = """help config_file quiet cpu multi_gpu num_machines enable_cpu_affinity gpu_ids same_network
    machine_rank main_process_ip main_process_port tee log_dir role rdzv_backend rdzv_conf max_restarts monitor_interval
    module no_python debug mpirun_hostfile training_script training_script_args aws_access_key_id aws_secret_access_key
    vm env main_training_function mpirun_ccl use_xpu""".split()
"""Where and how processes start. Accelerate does all of it."""
HONOURED = """mixed_precision num_processes num_cpu_threads_per_process gradient_accumulation_steps dynamo_backend
    dynamo_mode dynamo_use_fullgraph dynamo_use_dynamic dynamo_use_regional_compilation use_fsdp fsdp_version""".split()


@pytest.fixture
def launched_with(monkeypatch):
    """Give this process the environment and the parent that the launcher would."""

    def launch(*options, environment=True):
        words = ["--config_file", str(runs.ROOT / "accelerate_config.yaml"), *options, "train.py", "--config", "x"]
        monkeypatch.setattr(os, "environ", dict(os.environ) | {"ACCELERATE_MIXED_PRECISION": "no"})
        if environment:
            arguments = _validate_launch_command(launch_command_parser().parse_args(words))[0]
            os.environ.update(prepare_multi_gpu_env(arguments))
        monkeypatch.setattr(psutil.Process, "cmdline", lambda _: ["python", "/bin/accelerate", "launch", *words])

    return launch


def other_options():
    for action in launch_command_parser()._actions:
        if action.dest not in (*OF_THE_LAUNCHER, *HONOURED) and action.const is not False:
            samples = ["true,true,true"] if action.dest == "fp8_override_linear_precision" else ["0", "1"]
            values = [value for value in action.choices or samples if (action.type or str)(value) != action.default]
            if action.nargs == 0 or values:  # some have no choice but their default
                yield action.dest, [action.option_strings[0]] + ([] if action.nargs == 0 else [str(values[0])])


def test_every_other_option_is_refused_by_name(launched_with):
    options = dict(other_options())
    assert {"fsdp_offload_params", "use_deepspeed", "gradient_clipping"} < options.keys() and len(options) > 50
    for name, option in options.items():
        launched_with(*option, environment=False)
        with pytest.raises(UserError, match=f"--{name} is not supported"):
            Launcher.read()


@pytest.mark.parametrize("switch", ["deepspeed", "megatron_lm"])
def test_a_config_file_for_another_engine_is_refused_before_anything_is_written(monkeypatch, switch):
    monkeypatch.setenv(f"ACCELERATE_USE_{switch.upper()}", "true")
    with pytest.raises(UserError, match=f"--use_{switch} is not supported"):
        runs.train()
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], Launcher()),
        (["--mixed_precision", "no"], Launcher(precision="fp32")),
        (["--mixed-precision=bf16"], Launcher(precision="bf16")),
        (["--num_cpu_threads_per_process", "1"], Launcher(threads=1)),
        (["--gradient_accumulation_steps", "4"], Launcher(accumulation_steps=4)),
        (["--use_fsdp", "--fsdp_version", "2"], Launcher(shard=True)),
    ],
)
def test_what_the_launcher_does_not_pass_on_is_read_from_its_command(launched_with, options, expected):
    launched_with(*options)
    assert Launcher.read() == expected


@pytest.mark.parametrize(
    ("line", "refused"),
    [
        ("fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP", None),
        ("fsdp_sharding_strategy: FULL_SHARD", None),
        ("fsdp_sharding_strategy: HYBRID_SHARD", "fsdp_sharding_strategy"),
        ("fsdp_offload_params: true", "fsdp_offload_params"),
        ("fsdp_activation_checkpointing: true", "model.gradient_checkpointing"),
    ],
)
def test_a_config_file_for_fsdp_shards_unless_it_asks_for_more(launched_with, line, refused):
    Path("fsdp.yaml").write_text(f"distributed_type: FSDP\nnum_processes: 1\nfsdp_config:\n  {line}\n")
    launched_with("--config_file", "fsdp.yaml")
    with pytest.raises(UserError, match=refused) if refused else nullcontext():
        assert Launcher.read().shard


def test_processes_that_the_launcher_did_not_start_are_missed(launched_with):
    launched_with("--num_processes", "2", environment=False)
    with pytest.raises(UserError, match="ignored --num_processes 2"):
        Launcher.read()


def test_a_dynamo_backend_compiles_the_blocks_with_that_backend(launched_with, monkeypatch):
    launched_with("--dynamo_backend", "aot_eager", "--dynamo_mode", "max-autotune", "--dynamo_use_fullgraph")
    seen = []
    monkeypatch.setattr(torch, "compile", lambda function, **options: seen.append(options) or function)
    runs.train(train__steps=1)
    assert seen[0] == {
        "backend": "aot_eager",
        "mode": "max-autotune-no-cudagraphs",
        "fullgraph": True,
        "dynamic": False,
    }
    seen.clear()
    runs.train(train__steps=2, train__compile=False)
    assert not seen


@pytest.mark.parametrize(
    ("steps", "changes", "words"),
    [("3", {}, "3 does not divide the 8 samples"), ("2", {"train__micro_batch": 2}, "only one"), ("0", {}, "least 1")],
)
def test_accumulation_steps_that_cannot_be_honoured_are_refused(launched_with, steps, changes, words):
    launched_with("--gradient_accumulation_steps", steps)
    with pytest.raises(UserError, match=f"--gradient_accumulation_steps.*{words}"):
        runs.train(**changes)


def test_the_real_launcher_accumulates_and_compiles_as_asked():
    options = "--main_process_port", "0", "--gradient_accumulation_steps", "4", "--dynamo_backend", "eager"
    small = {"model__channel_mult": [1], "model__num_blocks": 0, "optim__eps": 1e-2}
    printed = runs.run([*runs.launcher(1, *options), runs.SCRIPT, *runs.arguments(**small)]).stdout
    assert "8 = 1 × 4 × 2" in printed and "Checked against the plain path: compile" in printed
    runs.assert_same_up_to_rounding("run", runs.train(run__dir="plain", **small))
