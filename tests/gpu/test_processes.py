"""Two processes, each with a simulated GPU. Their gradients travel through Gloo, and DDP has a stand-in."""

import multiprocessing
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator

from hfgen.runtime.world import World
from hfgen.training.fast import checks, trial
from hfgen.training.trainer import Trainer
from support import forks, gpu_runs, runs
from support import simulated_device as sim
from support.gpu_runs import SMALLEST, fallbacks, train

pytestmark = pytest.mark.devices("h100")

EXACT = {"train.precision": "fp32", "train.batch_size": 8, "train.micro_batch": 2, "train.steps": 3}


@pytest.fixture
def port():
    return forks.free_port()


def with_ddp_stand_in():
    """The real one cannot hold `sim` tensors. It is tested with processes on the CPU."""
    accumulate = Trainer.accumulate

    def exchanging(trainer, phase, parts, alone=False):
        logged = accumulate(trainer, phase, parts, alone)
        for parameter in phase.parameters if phase.ddp and not alone else ():
            trainer.world.average_in_place(parameter.grad)
        return logged

    Accelerator.prepare_model = lambda accelerator, model, **options: Path("ddp").touch() or model
    Trainer.accumulate = exchanging


def in_two_processes(port, work):
    def process(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        all_reduce, start = dist.all_reduce, World.__init__
        dist.all_reduce = lambda tensor, *rest, **options: all_reduce(sim.on_host(tensor), *rest, **options)
        torch.sim.is_available = lambda: False  # so that Accelerate chooses Gloo

        def on_the_gpu(world):
            start(world, "sim:0")

        World.__init__ = on_the_gpu
        with_ddp_stand_in()
        work(rank)

    ranks = [multiprocessing.get_context("fork").Process(target=process, args=(rank,)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]


def taking(graphed, exchange):
    """An eager pass takes one second."""
    trial.Trial.seconds = lambda own, pieces, dropout: graphed if "graphs" in pieces else 1.0
    checks.seconds_of = lambda work, device: exchange


@pytest.mark.parametrize(
    ("graphed", "exchange", "changes", "has_graphs"),
    [
        pytest.param(0.95, 0, {}, False, id="bound by the GPU"),
        pytest.param(0.5, 0.1, {}, True, id="bound by launches"),
        pytest.param(0.5, 1.0, {}, False, id="bound by the network"),
        pytest.param(0.95, 0, {"train.graphs": True}, True, id="asked for"),
        pytest.param(0.5, 0, {"run.deterministic": True}, False, id="deterministic"),
    ],
)
def test_ddp_is_the_default_and_graphs_take_over_only_where_they_gain(
    device, port, graphed, exchange, changes, has_graphs
):
    def work(rank):
        taking(graphed, exchange)
        with gpu_runs.watching_steps() as steps:
            train("edm", "run", SMALLEST, EXACT, changes)
        assert all(bool(seen.replayed) == has_graphs and not seen.waits for seen in steps)

    in_two_processes(port, work)
    assert Path("ddp").exists() != has_graphs and not fallbacks()
    runs.assert_same_up_to_rounding("run", train("edm", "alone", SMALLEST, EXACT, {"train.graphs": False}))


def test_a_gan_is_graphed_and_reduced_in_one_copy_of_each_gradient(device, port):
    def work(rank):
        reduced, average = [], World.average_in_place
        World.average_in_place = lambda world, block: (reduced.append(block), average(world, block))
        accumulate = Trainer.accumulate

        def checking(trainer, phase, parts, alone=False):
            logged = accumulate(trainer, phase, parts, alone)
            if not alone:
                homes.update(p.grad.untyped_storage().data_ptr() for p in phase.parameters if p.grad is not None)
            return logged

        homes, Trainer.accumulate = set(), checking
        with gpu_runs.watching_steps() as steps:
            train("stylegan2", "run", EXACT)
        assert all(seen.replayed for seen in steps)
        assert len(homes) == 2 and homes == {block.untyped_storage().data_ptr() for block in reduced}

    in_two_processes(port, work)
    runs.assert_same_up_to_rounding("run", train("stylegan2", "alone", EXACT, {"train.graphs": False}))


@pytest.mark.parametrize("from_replay", [0, 4])
def test_a_piece_that_fails_in_one_process_is_dropped_in_both(device, port, from_replay):
    def work(rank):
        replay, calls = sim.Graph.replay, []

        def faulty(graph):
            calls.append(replay(graph))
            if rank == 1 and len(calls) > from_replay:
                raise RuntimeError("launch failed")

        sim.Graph.replay = faulty
        taking(0.5, 0)
        with gpu_runs.watching_steps() as steps:
            train("edm", "run", SMALLEST, EXACT)
        assert not steps[-1].replayed

    in_two_processes(port, work)
    assert len(fallbacks()) == 1 and gpu_runs.findings()["failed"] == {"graphs": "launch failed"}
    runs.assert_same_up_to_rounding("run", train("edm", "alone", SMALLEST, EXACT, {"train.graphs": False}))
