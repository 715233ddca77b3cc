"""Compile the group-norm kernels for GPUs that are not here, at real shapes, and print their registers and spills.

    python tests/support/compile_kernels.py [--capabilities 75 80 90] [--networks cifar10 ...] [--most N]

The arguments pass through Triton's own specialisation, as in a launch. The exit status is 1 if a kernel spills.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from torch._subclasses import FakeTensorMode
from triton.backends.compiler import GPUTarget

from hfgen.diffusion.networks import group_norm, group_norm_triton
from hfgen.diffusion.networks.normalization import GroupNorm
from hfgen.diffusion.networks.unet import EDMUNet

NETWORKS = {  # the arguments, and the micro-batch on a T4 and on an 80 GB GPU
    "adm": ({"sample_size": 28, "channel_mult": [1, 2, 2], "channels": 16, "arch": "adm"}, 16, 16),
    "cifar10": ({"sample_size": 32, "channel_mult": [2, 2, 2], "num_blocks": 4}, 128, 128),
    "256px": ({"sample_size": 256, "channel_mult": [1, 1, 1, 2, 2, 2], "num_blocks": 2}, 2, 16),
}


def norms(options, count):
    """The different calls of a norm in a forward pass."""
    calls = {}

    def note(norm, x, offset=None, scale=None, shift=None):
        calls[x.shape, norm.num_groups, norm.silu, offset is not None, scale is not None, norm.dropout > 0] = None
        return x

    GroupNorm.forward = note
    with FakeTensorMode():
        side = options["sample_size"]
        EDMUNet(dropout=0.1, **options).eval()(torch.empty(count, 3, side, side), torch.zeros(count))
    return list(calls)


def build(shape, groups, silu, has_offset, has_scale, drops, half):
    full, (grid, options) = torch.float32, group_norm.plan(shape, groups)
    offset, scale, seeds = half if has_offset else None, half if has_scale else None, torch.int64 if drops else None
    calls = [
        (group_norm_triton.norm_forward, (half, full, full, offset, scale, scale, seeds, half, full), {"eps": 1e-6}),
        (group_norm_triton.norm_backward, (half, half, full, full, scale, scale, seeds, full, half, full), {}),
    ]
    launches = [(None, True, True)] if grid[2] == 1 else [(full, True, False), (full, False, True)]
    options |= {"grid": grid, "SILU": silu, "dropout": 0.1}
    return grid, [
        kernel.warmup(*tensors, sums, SUMS=takes_sums, WRITES=writes, **options, **own)
        for kernel, tensors, own in calls
        for sums, takes_sums, writes in launches
    ]


def resources(kernel):
    """Its registers, and the bytes that it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--capabilities", nargs="+", type=int, default=[75, 80, 90])
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--most", type=int, help="of each network's calls, take only the first so many")
    options, spills = parser.parse_args(), 0
    for capability in options.capabilities:
        driver = SimpleNamespace(
            get_current_device=lambda capability=capability: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda capability=capability: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(driver)
        for name in options.networks:
            network, *counts = NETWORKS[name]
            for call in norms(network, counts[capability >= 80])[: options.most]:
                grid, kernels = build(*call, torch.bfloat16 if capability >= 80 else torch.float16)
                used = [resources(kernel) for kernel in kernels]
                spills += sum(spilled for _, spilled in used)
                cells = (f"{registers:>3} registers, {spilled} B spilled" for registers, spilled in used)
                print(f"sm_{capability} {list(call[0])!s:22} grid {grid!s:14}", *cells, sep=" | ", flush=True)
    sys.exit(spills > 0)


if __name__ == "__main__":
    main()
