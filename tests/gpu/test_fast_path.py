"""Failures planted in each piece of the fast path. The run must end as one without that piece does."""

import gc
import os
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hfgen.diffusion.edm import EDM
from hfgen.diffusion.networks import group_norm
from hfgen.diffusion.networks.normalization import GroupNorm
from hfgen.errors import HfgenError
from hfgen.runtime import compilation
from hfgen.training import trainer
from hfgen.training.fast import checks, trial
from support import devices, gpu_runs, runs
from support import simulated_device as sim
from support.gpu_runs import PLAIN, SMALLEST, fallbacks, names, train, watching_steps

pytestmark = pytest.mark.devices("h100")
on_both = pytest.mark.devices("h100", "t4")  # in bf16, and in fp16 with its loss scale

ONLY = {
    "precision": PLAIN | {"train.precision": "auto"},
    "kernels": PLAIN | {"train.kernels": "auto"},
    "compile": PLAIN | {"train.compile": True},
    "graphs": PLAIN | {"train.graphs": "auto"},
}
NAMES = {"precision": "The precision", "kernels": "The fused group norm", "compile": "torch.compile"}
NAMES["graphs"] = "The CUDA graph"
now = SimpleNamespace(step=0)


class Stepped(EDM):
    def before_step(self, progress):
        now.step = progress.step


def plant(piece, fault):
    """Pass something that the piece computes through `fault`."""
    if piece == "precision":
        loss = EDM.loss

        def faulty(method, batch):
            objective, logged = loss(method, batch)
            return fault(objective) if torch.is_autocast_enabled("sim") else objective, logged

        EDM.loss = faulty
    elif piece == "kernels":
        fused = GroupNorm.fused
        GroupNorm.fused = lambda *arguments: fault(fused(*arguments))
    elif piece == "compile":
        torch.compile = lambda function, dynamic: lambda *arguments: fault(function(*arguments))
    else:
        replay = sim.Graph.replay

        def faulty(graph):
            fault(torch.zeros(()))
            replay(graph)

        sim.Graph.replay = faulty


def raising(x):
    raise RuntimeError("too many resources requested for launch")


def from_step(step, fault):
    return lambda x: fault(x) if now.step >= step else x


def in_the_backward_pass(fault):
    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: fault(gradient))

    return Faulty.apply


def raising_after_the_backward_pass_has_begun(step):
    """An error inside a backward function would abort the simulator, so this one strikes once gradients exist."""
    backward = torch.Tensor.backward

    def fault(x):
        now.is_armed = now.step >= step
        return x

    def faulty(loss):
        backward(loss)
        if vars(now).pop("is_armed", False):
            raising(loss)

    torch.Tensor.backward = faulty
    return fault


def assert_dropped(piece, words):
    (line,) = fallbacks()
    assert line.startswith(f"warning: {NAMES[piece]}") and words in line, line


@pytest.mark.parametrize("piece", ONLY)
def test_a_sound_piece_is_checked_and_kept(device, piece):
    plant(piece, lambda x: x)
    train("edm", "run", SMALLEST, ONLY[piece], {"model.dropout": 0.3})
    assert not fallbacks() and gpu_runs.findings()["differences"].keys() == {piece}
    assert gpu_runs.log().count("Checked against the plain path") == 1


@on_both
def test_all_pieces_together_run_in_the_graph_and_the_checks_leave_no_trace(device):
    plant("compile", lambda x: x)
    everything = {"train.kernels": True, "train.compile": True, "model.dropout": 0.1, "model.arch": "adm"}
    with watching_steps() as steps:
        train("edm", "run", SMALLEST, everything)
    assert not fallbacks() and all({"group_norm", "group_norm_backward"} <= names(seen.replayed) for seen in steps)
    checks.Checks.run = lambda own, *_: (own.path.use({"precision", "kernels"}), own.path.unchecked.clear())
    runs.assert_identical("run", train("edm", "unchecked", SMALLEST, everything))


@pytest.mark.parametrize(
    ("piece", "fault"),
    [(piece, fault) for piece in ("precision", "kernels", "compile") for fault in ("values", "gradients", "nan")],
)
@on_both
def test_a_piece_with_wrong_results_is_dropped_with_one_line(device, piece, fault):
    """ADM starts with zeros at the end of each block, which would hide the fault."""
    factor = 1.5 if piece == "precision" else 1.05
    faults = {"values": lambda x: factor * x, "gradients": in_the_backward_pass(lambda x: factor * x)}
    plant(piece, faults.get(fault, lambda x: x * torch.nan))
    train("edm", "run", SMALLEST, ONLY[piece], {"model.arch": "adm"})
    assert_dropped(piece, "differ")
    runs.assert_identical("run", train("edm", "plain", SMALLEST, PLAIN, {"model.arch": "adm"}))


@pytest.mark.parametrize("fault", ["ignores its inputs", "loses a kernel"])
@on_both
def test_a_wrong_graph_is_dropped(device, fault):
    add = sim.Graph.add

    def faulty(graph, name, work, written):
        result = add(graph, name, work, written)
        if name == {"ignores its inputs": "erfinv", "loses a kernel": "silu_backward"}[fault]:
            graph.entries[-1] = name, partial(lambda stale: stale, result.clone()), *graph.entries[-1][2:]
        return result

    sim.Graph.add = faulty
    train("edm", "run", SMALLEST, ONLY["graphs"])
    assert_dropped("graphs", "differ")
    runs.assert_identical("run", train("edm", "plain", SMALLEST, PLAIN))


@pytest.mark.parametrize("variant", ["with dropout", "in eval mode", "in one shape"])
def test_every_variant_of_the_kernel_is_checked(device, variant):
    launch = group_norm._launch

    def faulty(name, x, groups, tensors, **constants):
        launch(name, x, groups, tensors, **constants)
        is_hit = {"with dropout": constants["dropout"] > 0, "in eval mode": len(x) > 1, "in one shape": x.shape[1] > 8}
        if name == "norm_forward" and is_hit[variant]:
            tensors[-2].mul_(1.05)

    group_norm._launch = faulty
    train("edm", "run", SMALLEST, ONLY["kernels"], {"model.dropout": 0.1, "log.preview_every": 3 * ("eval" in variant)})
    assert_dropped("kernels", "differs from the plain form")


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize(
    ("piece", "backward"), [*((piece, False) for piece in ONLY), ("kernels", True), ("compile", True)]
)
@on_both
def test_a_launch_error_costs_only_the_piece(device, piece, backward, step):
    plant(piece, raising_after_the_backward_pass_has_begun(step) if backward else from_step(step, raising))
    train(Stepped, "run", SMALLEST, ONLY[piece], {"train.steps": 4})
    assert_dropped(piece, "too many resources")
    assert gpu_runs.findings()["failed"].keys() == {piece}
    train("edm", "plain", SMALLEST, PLAIN, {"train.steps": 4})
    if piece == "precision" and step:
        assert runs.metrics()[-1]["loss"] == pytest.approx(runs.metrics("plain")[-1]["loss"], rel=0.02)
    else:
        runs.assert_same_up_to_rounding("run", "plain")


@on_both
def test_the_other_pieces_stay_when_one_fails_late(device):
    plant("compile", from_step(20, raising))
    compilation.BUDGET_SHARE = 1e9
    with watching_steps() as steps:
        train(Stepped, "run", SMALLEST, {"train.steps": 22, "checkpoint.every": 0})
    assert_dropped("compile", "too many resources")
    assert steps[-1].replayed and runs.checkpoint_steps() == [20, 22]


def test_an_error_of_the_method_itself_is_raised_and_blames_nothing(device):
    class Broken(Stepped):
        def loss(self, batch):
            return from_step(1, raising)(super().loss(batch)[0])

    with pytest.raises(RuntimeError, match="too many resources"):
        train(Broken, "run", SMALLEST, {"train.graphs": False, "train.kernels": True})
    assert not fallbacks() and not gpu_runs.findings()["failed"]


DEATHS = {
    "segmentation fault": lambda x: os.kill(os.getpid(), signal.SIGSEGV),
    "killed": lambda x: os.kill(os.getpid(), signal.SIGKILL),
    "failed device": lambda x: sim.fail(),
}


def dying(*changes):
    try:
        train(Stepped, "run", *changes)
    except HfgenError as error:
        os._exit(3 if "The same command resumes the run without" in str(error) else 4)


@pytest.mark.parametrize("death", DEATHS)
@pytest.mark.parametrize("piece", ONLY)
def test_after_a_piece_has_ended_the_process_the_same_command_goes_on_without_it(device, piece, death):
    torch.compile = lambda function, dynamic: function
    plant(piece, DEATHS[death])
    changes = SMALLEST, {"train.steps": 1, "train.kernels": piece == "kernels", "train.compile": True}
    assert devices.exit_status(dying, *changes) == {"killed": -9, "segmentation fault": -11, "failed device": 3}[death]
    train(Stepped, "run", *changes)
    assert_dropped(piece, "an earlier launch died")
    assert gpu_runs.findings()["differences"].keys() >= {"precision", "compile", "graphs"} - {piece}
    assert not list(Path("run").glob(".crash*"))


@pytest.mark.parametrize("death", ["segmentation fault", "failed device"])
def test_a_crash_in_the_middle_of_a_run_costs_the_steps_since_its_checkpoint(device, death):
    plant("graphs", from_step(4, DEATHS[death]))
    changes = SMALLEST, {"train.steps": 6}
    assert devices.exit_status(dying, *changes) and runs.checkpoint_steps() == [3]
    train(Stepped, "run", *changes)
    assert "Resuming at step 3" in gpu_runs.log() and "graphs" in gpu_runs.findings()["failed"]
    runs.assert_identical("run", train("edm", "plain", *changes, {"train.graphs": False}))


def test_a_run_that_is_killed_between_checks_keeps_its_pieces(device):
    class Preempted(EDM):
        def before_step(self, progress):
            if progress.step == 4:
                DEATHS["killed"](None)

    assert devices.exit_status(train, Preempted, "run", SMALLEST, {"train.steps": 6}) == -9
    with watching_steps() as steps:
        train("edm", "run", SMALLEST, {"train.steps": 6})
    assert len(steps) == 3 and all(seen.replayed for seen in steps) and not fallbacks()


def test_compiling_late_is_preceded_by_a_checkpoint(device):
    plant("compile", DEATHS["killed"])
    compilation.BUDGET_SHARE, trainer._TIMED_STEPS = 1e9, range(1, 2)
    changes = SMALLEST, {"train.steps": 4, "checkpoint.every": 0}
    assert devices.exit_status(dying, *changes) == -9 and Path("run/pipeline").exists()
    train("edm", "run", *changes)
    assert_dropped("compile", "an earlier launch died")
    assert "Resuming at step 2" in gpu_runs.log()


def charging(costs):
    """Time passes by a price list, in which a piece's `(eager, graphed)` cost is added when it is in use."""
    prepare = trial.Trial.__enter__

    def enter(own):
        def seconds(work, device):
            pieces = own.path.pieces
            return 1 + sum(costs.get(piece, (0, 0))["graphs" in pieces] for piece in pieces)

        trial.seconds_of = seconds
        return prepare(own)

    trial.Trial.__enter__ = enter


@pytest.mark.parametrize("piece", ["precision", "kernels", "graphs"])
def test_a_slower_piece_is_left_out_for_the_whole_run_unless_it_is_asked_for(device, piece):
    charging({piece: (0.5, 0.5)})
    train("edm", "run", SMALLEST, ONLY[piece], {"train.steps": 2})
    charging({})
    train("edm", "run", SMALLEST, ONLY[piece], {"train.steps": 3})
    assert gpu_runs.log().count("is no faster here") == 1 and "Checked" not in gpu_runs.log()
    train("edm", "plain", SMALLEST, PLAIN, {"train.steps": 2})
    runs.assert_identical("run", train("edm", "plain", SMALLEST, PLAIN))
    charging({piece: (0.5, 0.5)})
    train("edm", "asked", SMALLEST, PLAIN, {f"train.{piece}": "fp16" if piece == "precision" else True})
    assert "0.7× the speed" in gpu_runs.log("asked") and "no faster" not in gpu_runs.log("asked")


@pytest.mark.parametrize(("graphed_cost", "is_kept"), [(-0.2, True), (0.2, False)])
def test_a_piece_is_timed_inside_the_graph_that_it_will_run_in(device, graphed_cost, is_kept):
    charging({"precision": (0.5, graphed_cost), "graphs": (0, -0.5)})
    with watching_steps() as steps:
        train("edm", "run", SMALLEST)
    assert ("no faster" not in gpu_runs.log()) == is_kept and all(seen.replayed and not seen.waits for seen in steps)


@pytest.mark.parametrize("kinks", ["one", "many"])
def test_a_gradient_that_jumps_under_rounding_does_not_cost_half_precision(device, kinks):
    class Kinked(EDM):
        def loss(self, batch):
            weights, is_half = self.unet.stem.weight, torch.is_autocast_enabled("sim")
            is_blurred = not torch.equal(weights, start.setdefault("weights", weights.detach().clone()))
            jumps = is_half and not is_blurred if kinks == "one" else is_half != is_blurred
            objective, logged = super().loss(batch)
            return objective * (1.5 if jumps else 1), logged

    start = {}
    train(Kinked, "run", SMALLEST, ONLY["precision"])
    assert not fallbacks()
    assert gpu_runs.findings()["differences"]["precision"] == pytest.approx((kinks == "many") / 3, abs=0.03)


def test_a_run_that_fits_only_in_half_precision_is_checked_on_fewer_samples(device):
    sizes = []

    class Large(EDM):
        def loss(self, batch):
            if not torch.is_autocast_enabled("sim"):
                sizes.append(len(batch.samples))
                if len(batch.samples) > 4:
                    raise torch.OutOfMemoryError("CUDA out of memory")
            return super().loss(batch)

    train(Large, "run", SMALLEST, {"train.batch_size": 8, "train.micro_batch": 8})
    assert sizes == [8, 4] and not fallbacks() and 0 < gpu_runs.findings()["differences"]["precision"] < 0.1


def test_a_loss_that_waits_for_the_device_is_not_captured(device):
    class Waiting(EDM):
        def loss(self, batch):
            return super().loss(batch)[0] * torch.tensor(1.0, device=batch.samples.device)

    with watching_steps() as steps:
        train(Waiting, "run", SMALLEST)
    assert_dropped("graphs", "it waits for the device")
    assert steps[-1].waits.total() == 2


def test_a_graph_is_captured_anew_when_an_attribute_changes_and_given_up_if_it_keeps_changing(device):
    class Scheduled(EDM):
        def before_step(self, progress):
            self.factor = 1.0 + progress.step

        def loss(self, batch):
            return super().loss(batch)[0] * self.factor

    checks.MAX_CHANGES = 2
    with watching_steps() as steps:
        train(Scheduled, "run", SMALLEST, ONLY["graphs"], {"train.steps": 5})
    assert [bool(seen.replayed) for seen in steps] == [True, True, True, False, False]
    assert_dropped("graphs", "factor keeps changing")
    runs.assert_identical("run", train(Scheduled, "plain", SMALLEST, PLAIN, {"train.steps": 5}))


def test_skipped_updates_and_the_loss_scale_reach_the_graph(device):
    class Spiky(EDM):
        def __init__(self, settings, data):
            super().__init__(settings, data)
            self.register_buffer("factor", torch.tensor(1.0), persistent=False)

        def before_step(self, progress):
            self.factor.fill_(torch.inf if progress.step == 1 else 1)

        def loss(self, batch):
            objective, logged = super().loss(batch)
            return objective * self.factor, logged

    for graphs in (True, False):
        train(Spiky, f"graphs-{graphs}", SMALLEST, {"train.precision": "fp16", "train.graphs": graphs})
    assert runs.metrics("graphs-True")[-1]["skipped_updates"] == 1
    runs.assert_identical("graphs-True", "graphs-False")


@pytest.mark.parametrize("fails", [False, True])
def test_graphs_are_freed_together_and_without_the_garbage_collector(device, fails):
    gc.disable()
    capturing, alive = sim.Graph.capturing, []

    def watched(graph, *arguments):
        alive.append(sim.live_graphs())
        return raising(None) if fails and len(alive) == 3 else capturing(graph, *arguments)

    torch.sim.graph = watched
    with watching_steps() as steps:
        train("stylegan2", "run", {"train.steps": 1, "train.precision": "fp32", "method.augment": 0})
    assert alive == [1, 2, 3, 4][: 3 if fails else 4] and sim.live_graphs() == 0, alive
    assert bool(steps[0].replayed) != fails and len(fallbacks()) == fails


def test_accumulation_adds_no_launch_for_each_parameter(device):
    counts = []
    for micro_batch in (4, 1):
        with watching_steps() as steps:
            train("edm", f"run-{micro_batch}", {"train.steps": 2, "train.micro_batch": micro_batch})
        counts.append(steps[-1].launches.total())
    assert counts[1] - counts[0] <= 3 * 6 and counts[0] < 50, counts


@pytest.mark.devices("apple")
@pytest.mark.parametrize("fault", ["wrong", "crash"])
def test_an_apple_gpu_that_disagrees_with_the_cpu_or_crashes_gives_way_to_it(device, fault):
    silu, hit = torch.nn.functional.silu, DEATHS["killed"] if fault == "crash" else lambda x: 1.05 * x
    torch.nn.functional.silu = lambda x: silu(x) if x.is_cpu else hit(silu(x))
    assert fault == "wrong" or devices.exit_status(dying, SMALLEST) == -9
    with watching_steps() as steps:
        train("edm", "run", SMALLEST)
    (line,) = fallbacks()
    assert "The GPU is unavailable" in line and "Training on the CPU" in line
    assert len(steps) == 3 and not any(seen.launches for seen in steps)
