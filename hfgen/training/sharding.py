"""FSDP2, applied from outside: each process keeps some rows of every weight, gradient, moment and average.

Whatever makes a tensor whole is a collective, so all processes must call it alike. Plain tensors pass unchanged.
"""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils import _pytree as pytree

from hfgen.config.settings import Settings
from hfgen.errors import UserError
from hfgen.method import Method, Phase
from hfgen.run_folder.checkpoints import Checkpoint, State, Tensors
from hfgen.runtime.world import World

_STOCK_BLOCKS = ("BasicTransformerBlock", "ResnetBlock2D")
"""Those of Diffusers' networks, most of which name no `_repeated_blocks`."""


def check_sharding(method: type[Method], settings: Settings, device: torch.device) -> None:
    obstacles = (
        method.unshardable(settings),
        settings.lora.rank and "lora.rank",
        settings.train.graphs is True and "train.graphs=true",
        device.type not in ("cuda", "cpu") and f"the device {device.type}",
    )
    if obstacle := next(filter(None, obstacles), None):
        raise _refusal(str(obstacle))


def _refusal(obstacle: str) -> UserError:
    return UserError(f"Sharding (train.shard, or --use_fsdp) does not work with {obstacle}. Set train.shard=false.")


class Shards:
    """Shards the networks that the phases train, in place. Their parameters are new ones afterwards."""

    def __init__(self, method: Method, phases: Sequence[Phase], world: World) -> None:
        for phase in phases:
            if not phase.dense:
                raise _refusal(f"the phase {phase.name}, which is not dense")
        self.world, self.mesh = world, init_device_mesh(world.device.type, (world.size,))
        networks = dict.fromkeys(network for phase in phases for own in phase.optimizers for network in own.networks)
        owners = {name: child for name, child in method.named_children() if networks.keys() & child.modules()}
        self.plain = _copy_with(nn.ModuleDict(owners), lambda parameter: parameter)
        """The same shards in modules without FSDP's hooks, which can be copied but not called."""
        for network in networks:
            _shard(network, self.mesh)
        self._sharded = {name: p for name, p in method.named_parameters() if isinstance(p, DTensor)}
        for name, parameter in self._sharded.items():
            path, _, attribute = name.rpartition(".")
            setattr(self.plain.get_submodule(path), attribute, parameter)

    def load(self, read: Callable[[], Checkpoint | None]) -> Checkpoint | None:
        """The main process reads a checkpoint, and the others are sent only their rows, tensor by tensor."""
        held: State = {}

        def outline() -> Checkpoint | None:
            if checkpoint := read():
                held.update(checkpoint.tensors)
                return checkpoint._replace(tensors={part: self._outline(tensors) for part, tensors in held.items()})
            return None

        if not (checkpoint := self.world.on_main(outline)):
            return None
        parts: Any = {part: _Scattered(own, held.get(part), self.mesh) for part, own in checkpoint.tensors.items()}
        return checkpoint._replace(tensors=parts)

    def _outline(self, tensors: Tensors) -> Tensors:
        """Without the values of those that are sharded: parameters, and what an optimiser keeps for each element."""
        sharded = {key for key in tensors if {key, key.rpartition(".")[0]} & self._sharded.keys()}
        return {key: value.to("meta") if key in sharded and value.ndim else value for key, value in tensors.items()}


class _Scattered(UserDict[str, Tensor]):
    """Each tensor is dealt out when it is read, so that no device holds a second copy of its state."""

    def __init__(self, outline: Tensors, values: Tensors | None, mesh: DeviceMesh) -> None:
        super().__init__(outline)
        self._values, self._mesh = values, mesh

    def __getitem__(self, key: str) -> Tensor:
        if not (tensor := self.data[key]).is_meta:
            return tensor
        source = self._values[key] if self._values else torch.empty_like(tensor, device=self._mesh.device_type)
        return distribute_tensor(source, self._mesh, [Shard(0)])


def _shard(network: nn.Module, mesh: DeviceMesh) -> None:
    """Weights are gathered in float32 and left to autocast, so the arithmetic is that of a run without shards."""
    # FSDP starts the backward pass from a hook on the output, which an in-place operation on a view would lose.
    network.register_forward_hook(lambda _, __, output: pytree.tree_map_only(Tensor, Tensor.clone, output))
    # The first block stays with the network, since Diffusers' DiT calls a layer of it from outside.
    _, *blocks = [*_blocks(network, (*getattr(network, "_repeated_blocks", ()), *_STOCK_BLOCKS))] or [None]
    for unit in (*blocks, network):
        name = type(unit).__name__
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        type(unit).__name__ = name  # FSDP makes a subclass, and networks and blocks are recognised by name


def _blocks(module: nn.Module, names: Sequence[str]) -> Iterator[Any]:
    for child in module.children():
        yield from [child] if type(child).__name__ in names else _blocks(child, names)


def _copy_with(module: nn.ModuleDict, parameter_for: Callable[[nn.Parameter], nn.Parameter]) -> nn.ModuleDict:
    """It shares the buffers."""
    buffers = {id(buffer): buffer for buffer in module.buffers()}
    return copy.deepcopy(module, buffers | {id(own): parameter_for(own) for own in module.parameters()})


@torch.no_grad()
def local_shard(tensor: Tensor) -> Tensor:
    """This process's rows, as a view that autograd does not see."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).data


def count_shards(tensor: Tensor) -> int:
    return tensor.device_mesh.size() if isinstance(tensor, DTensor) else 1


def sharded_like(weight: Tensor, shard: Tensor) -> Tensor:
    """The tensor of the weight's shape of which this process holds `shard`, whose memory it shares."""
    if not isinstance(weight, DTensor):
        return shard
    return DTensor.from_local(shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())


def on_whole_matrices(function: Callable[[Tensor], Tensor], stack: Tensor, weight: Tensor) -> Tensor:
    """`function` of [matrices, rows, columns], of which `stack` has the rows that this process keeps of `weight`.

    The matrices are dealt out, so that each is whole in just one process, and the results' rows are sent back.
    """
    if not isinstance(weight, DTensor):
        return function(stack)
    processes, group = count_shards(weight), weight.device_mesh.get_group()
    count, own_rows, _ = stack.shape
    rows, most_rows = len(weight), -(-len(weight) // processes)  # the last shards are shorter, or empty

    def exchange(parts: Tensor) -> Tensor:
        """Part i goes to process i, and is replaced by one from there."""
        sent = parts.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    padded = F.pad(stack, (0, 0, 0, most_rows - own_rows, 0, -count % processes))
    matrices = exchange(padded.unflatten(0, (processes, -1))).transpose(0, 1).flatten(1, 2)[:, :rows]
    results = F.pad(function(matrices), (0, 0, 0, processes * most_rows - rows))
    return exchange(results.unflatten(1, (processes, -1)).transpose(0, 1)).flatten(0, 1)[:count, :own_rows]


def unsharded(tensor: Tensor) -> Tensor:
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def unsharded_networks(networks: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Copies to sample from or to export, which one process can call alone."""
    copies = _copy_with(nn.ModuleDict(networks), lambda own: nn.Parameter(unsharded(own), requires_grad=False))
    return dict(copies.eval().items())


def collect(tensors: Tensors, world: World) -> Tensors:
    """For the main process, with what was sharded whole and on the host. The others get nothing."""
    collected = {}
    for key, tensor in tensors.items():
        gathered = unsharded(tensor)
        if world.is_main:
            collected[key] = tensor if gathered is tensor else gathered.cpu()
    return collected
