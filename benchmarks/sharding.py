"""Measure what sharding saves: python benchmarks/sharding.py [--processes N] [KEY=VALUE ...], or with --imagenet.

It trains a DiT-B for two steps under DDP and sharded, on images so small that activations hardly count. A process's
state is all its tensors as the optimiser steps: weights, gradients, moments, the EMA, and what DDP or FSDP keeps.
With --imagenet it trains nothing, and works out the memory of shipped recipes from the tensors that a pass saves.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

import hfgen
from hfgen.diffusion.networks import build_backbone
from hfgen.runtime.compilation import units
from hfgen.runtime.hardware import peak_memory
from hfgen.training.setup import Request

RUN = ["data.source=builtin:fashion", "data.resolution=8", "model.arch=dit", "model.size=b", "model.patch_size=4"]
RUN += ["optim.name=adam", "train.steps=2", "log.preview_every=0", "log.trackers=[]"]
RECIPES = {
    "JiT-B/16": (hfgen.Flow, "jit-b16", [], (3, 256, 256)),
    "ADM at 64 px": (hfgen.EDM, "imagenet64", [], (3, 64, 64)),
    "DiT-XL/2": (hfgen.Flow, "dit-xl2", [], (4, 32, 32)),
    "JiT-H/16": (hfgen.Flow, "jit-b16", ["model.size=h"], (3, 256, 256)),
}
STATE_BYTES = 20


def live_bytes() -> int:
    gc.collect()
    tensors = [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    shards = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    storages = [shard.untyped_storage() for shard in shards if type(shard) in (torch.Tensor, torch.nn.Parameter)]
    return sum({own.data_ptr(): own.nbytes() for own in storages if own.device.type != "meta"}.values())


class Measured(hfgen.Flow):
    def before_step(self, progress: hfgen.Progress) -> None:
        if progress.step == 0:
            self.parameter_count = sum(parameter.numel() for parameter in self.parameters())
            register_optimizer_step_post_hook(self.measure)

    def measure(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        peak = peak_memory(optimizer.param_groups[0]["params"][0].device)
        figures = {"parameters": self.parameter_count, "state": live_bytes(), "peak": peak}
        Path(self.settings.run.dir, f"rank-{os.environ['RANK']}.json").write_text(json.dumps(figures))


def measure(processes: int, overrides: list[str]) -> dict[str, int]:
    """The largest figures of any process."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}"]
        own = [f"run.dir={folder}", f"train.batch_size={processes}"]
        subprocess.run([*launcher, __file__, *RUN, *own, *overrides], check=True, stdout=subprocess.DEVNULL)
        ranks = [json.loads(path.read_text()) for path in Path(folder).glob("rank-*.json")]
    return {key: max(rank[key] for rank in ranks) for key in ranks[0]}


def saved_bytes(network: torch.nn.Module, shape: tuple[int, ...], samples: int) -> int:
    """What a forward pass in bf16 keeps for the backward pass, besides the weights themselves."""
    saved: list[torch.Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, torch.as_tensor), torch.autocast("cpu", torch.bfloat16):
        network(torch.zeros(samples, *shape), torch.zeros(samples))
    storages = {tensor.untyped_storage() for tensor in saved} - {own.untyped_storage() for own in network.parameters()}
    return sum(storage.nbytes() for storage in storages)


def imagenet() -> None:
    print("| Recipe | Parameters | A sample | GPUs | Samples at once | Pass | State, DDP | State, sharded |")
    for name, (method, config, overrides, shape) in RECIPES.items():
        settings: Any = Request.parse(method, config, overrides).settings
        with FakeTensorMode():
            network = build_backbone(settings.model, shape, 1000)
            two, three = (saved_bytes(network, shape, samples) for samples in (2, 3))
        count, *blocks = (sum(p.numel() for p in module.parameters()) for module in (network, *units(network)))
        # Outside the blocks: weights and gradients. A block: those, a buffer for each exchange, and the next's weights.
        gathered = 8 * (count - sum(blocks[1:])) + 20 * max(blocks)
        for gpus in (8, 256):
            samples = min(settings.train.micro_batch, settings.train.batch_size // gpus)
            sizes = two + (samples - 2) * (three - two), STATE_BYTES * count, STATE_BYTES * count / gpus + gathered
            row = name, f"{count / 1e6:.0f} M", f"{(three - two) / 2**20:.0f} MiB", gpus, samples
            print("", *row, *(f"{size / 2**30:.1f}" for size in sizes), "", sep=" | ")


def main() -> None:
    if "RANK" in os.environ:
        hfgen.train(Measured, overrides=sys.argv[1:])
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--imagenet", action="store_true")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    if options.imagenet:
        imagenet()
        return
    ddp, sharded = (measure(options.processes, [*options.overrides, f"train.shard={on}"]) for on in ("false", "true"))
    print(f"{ddp['parameters']:,} parameters on {options.processes} processes")
    for name, found in (("DDP", ddp), ("sharded", sharded)):
        state = f"{found['state'] / 2**30:.2f} GiB, {found['state'] / found['parameters']:.2f} bytes a parameter"
        print(f"{name}: a state of {state}; a peak of {found['peak'] / 2**30:.2f} GiB in training")
    print(f"sharded over DDP: state {sharded['state'] / ddp['state']:.3f}, peak {sharded['peak'] / ddp['peak']:.3f}")


if __name__ == "__main__":
    main()
