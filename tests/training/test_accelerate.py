"""Where the trainer uses Accelerate, and where it stands in for it because Accelerate or PyTorch goes wrong."""

from collections import Counter
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn

import hfgen
from hfgen.training import phases
from support import forks, runs, toy_gan


@pytest.fixture(autouse=True)
def own_accelerate_state(monkeypatch):
    monkeypatch.setattr(AcceleratorState, "_shared_state", {})
    monkeypatch.setattr(GradientState, "_shared_state", {})


def test_accelerate_runs_the_autocast_and_the_backward_pass_of_every_phase(monkeypatch):
    calls, backward = Counter(), Accelerator.backward

    class Watched(toy_gan.ToyGAN):
        def score(self, x):
            calls[super().score(x).dtype] += 1
            return super().score(x)

    def counted(accelerator, loss):
        calls[accelerator.mixed_precision, accelerator.gradient_accumulation_steps] += 1
        backward(accelerator, loss)

    monkeypatch.setattr(Accelerator, "backward", counted)
    settings = {"train.precision": "bf16", "train.micro_batch": 4, "run.deterministic": True, "train.steps": 2}
    hfgen.train(Watched, overrides=toy_gan.SETTINGS | settings)
    passes, checked = 2 * (3 + 2), 2 * 3  # the checks run each phase with and without half precision
    assert calls["bf16", 2] == passes + checked
    assert calls[torch.float32] == 4 and calls[torch.bfloat16] == 4 + 2 * (4 + 3)


def test_a_programs_own_accelerator_sets_the_precision_and_is_left_as_it_was():
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=3)
    runs.train()
    runs.train(run__dir="full", train__precision="fp32")
    assert "precision   bf16" in Path("run/log.txt").read_text()
    assert "precision   fp32" in Path("full/log.txt").read_text()
    weight = torch.ones(2, 2, requires_grad=True)
    with accelerator.autocast():
        assert (weight @ weight).dtype == torch.bfloat16
    accelerator.backward(weight.sum())
    torch.testing.assert_close(weight.grad, torch.full((2, 2), 1 / 3))


def test_a_program_can_make_any_accelerator_after_a_run():
    hfgen.evaluate(runs.train(), "builtin:fashion", "fd", "pixels", num=8, overrides={"data.subset": 16})
    assert Accelerator(mixed_precision="bf16").mixed_precision == "bf16"


def test_the_loss_scale_halves_at_a_skip_doubles_after_a_clean_stretch_and_resumes(monkeypatch):
    class Spiky(toy_gan.ToyGAN):
        def before_step(self, progress):
            self.register_buffer("factor", torch.tensor(torch.inf if progress.step == 1 else 1.0), persistent=False)

        def generator_loss(self, batch):
            return super().generator_loss(batch) * self.factor

    monkeypatch.setattr(phases, "GROWTH_INTERVAL", 3)
    scales = []
    for steps in range(1, 6):
        settings = {"train.precision": "fp16", "train.steps": steps, "run.dir": "run"}
        hfgen.train(Spiky, overrides=toy_gan.SETTINGS | settings)
        scales.append([int(runs.state()[f"guards/{name}.scale"]) for name in ("generator", "critic")])
    assert scales == [[256, 256], [128, 256], [128, 512], [128, 512], [256, 512]]
    assert runs.metrics()[-1]["skipped_updates"] == 1


# Each test below shows why some code of the trainer is its own. If one fails, that code can probably go.


def test_accelerate_cannot_change_its_precision_within_a_process():
    """Hence `World.accelerator`."""
    Accelerator(mixed_precision="no")
    with pytest.raises(ValueError, match="cannot be changed"):
        Accelerator(mixed_precision="bf16")


def test_accelerate_ignores_fp16_on_a_cpu():
    """Hence `FastPath.use` switches autocast on."""
    with Accelerator(mixed_precision="fp16").autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


def two_optimizers(accelerator):
    networks = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    for network in networks:
        nn.init.zeros_(network.weight)
    return networks, [accelerator.prepare(torch.optim.SGD(network.parameters(), lr=1)) for network in networks]


def test_accumulate_never_updates_one_of_two_networks():
    """Hence the trainer counts micro-batches itself, and calls `no_sync`."""
    accelerator = Accelerator(gradient_accumulation_steps=2)
    networks, optimizers = two_optimizers(accelerator)
    for _ in range(4):
        for network, optimizer in zip(networks, optimizers, strict=True):
            with accelerator.accumulate(network):
                accelerator.backward(network.weight.sum())
                optimizer.step()
                optimizer.zero_grad()
    assert networks[0].weight.item() == 0 != networks[1].weight.item()


def test_prepared_optimizers_misjudge_the_scale_of_a_shared_backward_pass():
    """Hence optimisers are not prepared, and the trainer unscales all of a phase before it updates the scale."""
    accelerator = Accelerator()
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    networks, optimizers = two_optimizers(accelerator)
    accelerator.backward(sum(network.weight.sum() for network in networks))
    for optimizer in optimizers:
        optimizer.step()
    assert [network.weight.item() for network in networks] == [-1, -0.5]


def test_a_prepared_optimizer_writes_nan_into_the_weights_under_bf16():
    """Hence `PreparedOptimizer.step` takes `skip`."""
    accelerator = Accelerator(mixed_precision="bf16")
    (network, _), (optimizer, _) = two_optimizers(accelerator)
    accelerator.backward(network.weight.sum() * torch.nan)
    optimizer.step()
    assert network.weight.isnan().all()


def test_a_grad_scaler_reads_the_device_to_step_an_unfused_optimizer():
    """Hence `PreparedOptimizer` skips by itself on an Apple GPU."""
    scaler, weight = torch.amp.GradScaler("cpu"), torch.zeros(1, requires_grad=True)
    scaler.scale(weight.sum()).backward()
    with torch.profiler.profile() as profile:
        scaler.step(torch.optim.SGD([weight]))
    assert "aten::item" in {event.name for event in profile.events()}


def test_ddp_leaves_the_gradient_of_a_penalty_unaveraged():
    """Hence `GradientBuffer`, for the phases that are not `dense`."""
    Path("penalty.py").write_text(
        "import torch, accelerate\n"
        "accelerator = accelerate.Accelerator(cpu=True)\n"
        "critic = torch.nn.Linear(1, 1)\n"
        "torch.nn.init.ones_(critic.weight)\n"
        "x = torch.ones(1, 1, requires_grad=True)\n"
        "(gradient,) = torch.autograd.grad(accelerator.prepare(critic)(x).sum(), x, create_graph=True)\n"
        "accelerator.backward(gradient.square().sum() * (1 + accelerator.process_index))\n"
        "open(f'gradient-{accelerator.process_index}', 'w').write(str(critic.weight.grad.item()))\n"
        "accelerator.wait_for_everyone()\n"
    )
    forks.run(2, "penalty.py")
    assert [float(Path(f"gradient-{rank}").read_text()) for rank in range(2)] == [2, 4]
