"""What `accelerate launch` was asked for. Each of its options is honoured, or refused by name."""

import argparse
import os
import re
from typing import Any, NamedTuple, Self

import psutil
from accelerate.state import AcceleratorState
from accelerate.utils import DynamoBackend, TorchDynamoPlugin, parse_flag_from_env

from hfgen.errors import UserError

_USE_DDP = "hfgen trains with DDP or FSDP2. Launch with --multi_gpu or --use_fsdp."
_WHOLE_SHARDS = "hfgen shards every block among all processes, on their devices. Leave it out."
_CHECKPOINTING = "Set model.gradient_checkpointing=true."
_REFUSED_SWITCHES = ("use_deepspeed", "use_megatron_lm", "use_parallelism_config")
_REFUSED_OPTIONS = {
    "|".join(_REFUSED_SWITCHES): _USE_DDP,
    r"gradient_clipping": "Set optim.clip_norm.",
    r"fsdp_activation_checkpointing": _CHECKPOINTING,
    r"fsdp_(?!version).*": _WHOLE_SHARDS,
    r"(deepspeed|zero3?|offload|megatron_lm|parallelism_config)_.*": _USE_DDP,
    r"fp8_.*": "hfgen does not train in fp8.",
    r"tpu.*|downcast_bf16": "hfgen does not train on TPUs.",
}
_FSDP_VALUES = {
    "fsdp_sharding_strategy": ("full_shard", "1"),
    "fsdp_reshard_after_forward": ("true", "full_shard"),
    "fsdp_offload_params": ("false",),
    "fsdp_activation_checkpointing": ("false",),
    "fsdp_ignored_modules": (),
}
"""The keys of a config file's `fsdp_config` that say what is kept where, with the values that hfgen follows."""
_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
"""These modes would capture each block by itself, and `train.graphs` already captures the whole pass."""


class Launcher(NamedTuple):
    """The options that bear on training. The launcher itself sees to processes, devices and the network."""

    precision: str | None = None
    accumulation_steps: int | None = None
    compile_options: dict[str, Any] | None = None
    """For `torch.compile`, if a dynamo backend was chosen."""
    threads: int | None = None
    shard: bool = False

    @classmethod
    def read(cls) -> Self:
        typed = _typed_options()
        _refuse_unsupported(typed)
        steps = typed.get("gradient_accumulation_steps", os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS"))
        if steps is not None and not (str(steps).isdecimal() and int(steps) > 0):
            raise UserError(f"--gradient_accumulation_steps should be a whole number of at least 1, not {steps}.")
        return cls(
            precision="fp32" if typed.get("mixed_precision") == "no" else launched_precision(),
            accumulation_steps=None if steps is None else int(steps),
            compile_options=_compile_options(),
            threads=typed.get("num_cpu_threads_per_process"),
            shard=parse_flag_from_env("ACCELERATE_USE_FSDP"),
        )


def launched_precision() -> str | None:
    """That of the program's own `Accelerator`, or else of the launcher, which also writes `no` for "not set"."""
    own = AcceleratorState().mixed_precision if AcceleratorState._shared_state else None
    precision = own or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision == "fp8":
        raise UserError("Accelerate's mixed_precision fp8 is not supported. Use bf16.")
    return None if precision == "no" else precision


def _typed_options() -> dict[str, Any]:
    """The options on the launcher's command line. It passes only some of them on, so they are read from there."""
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return {}
    command = psutil.Process(os.getppid()).cmdline()
    names = [os.path.basename(word).removesuffix(".exe") for word in command]  # noqa: PTH119
    for index, name in enumerate(names):
        is_subcommand = name == "launch" and names[index - 1].startswith("accelerate")
        if is_subcommand or name in ("accelerate-launch", "accelerate.commands.launch"):
            from accelerate.commands.launch import launch_command_parser

            parser: argparse.ArgumentParser = launch_command_parser()
            given, defaults = (vars(parser.parse_args(words)) for words in (command[index + 1 :], ["script"]))
            return {option: value for option, value in given.items() if value != defaults.get(option)}
    return {}


def _refuse_unsupported(typed: dict[str, Any]) -> None:
    for switch in _REFUSED_SWITCHES:  # a config file's distributed_type sets these too
        if parse_flag_from_env(f"ACCELERATE_{switch.upper()}"):
            raise UserError(f"Accelerate's --{switch} is not supported. {_USE_DDP}")
    options = list(typed)
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):
        stated = {key: os.environ[key.upper()].lower() for key in _FSDP_VALUES if key.upper() in os.environ}
        options += [key for key, value in stated.items() if value not in _FSDP_VALUES[key]]
    for option in options:
        for pattern, remedy in _REFUSED_OPTIONS.items():
            if re.fullmatch(pattern, option):
                raise UserError(f"Accelerate's --{option} is not supported. {remedy}")
    wanted, started = typed.get("num_processes"), int(os.environ.get("WORLD_SIZE", "1"))
    if wanted and wanted > started:
        raise UserError(
            f"Accelerate has ignored --num_processes {wanted}, and started one process. Add --multi_gpu, which also "
            "starts several processes on a CPU."
        )


def _compile_options() -> dict[str, Any] | None:
    plugin = TorchDynamoPlugin()
    if plugin.backend == DynamoBackend.NO:
        return None
    mode = _WITHOUT_CUDA_GRAPHS.get(plugin.mode, plugin.mode)
    backend, dynamic = plugin.backend.value.lower(), bool(plugin.dynamic)
    return {"backend": backend, "mode": mode, "fullgraph": plugin.fullgraph, "dynamic": dynamic}
