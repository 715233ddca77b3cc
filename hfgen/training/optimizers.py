"""AdamW and Muon, which clip, and skip an update whose gradient is not finite, without waiting for the device."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hfgen.config.settings import OptimSettings
from hfgen.run_folder.checkpoints import Tensors
from hfgen.training.muon import Muon
from hfgen.training.sharding import unsharded

_ADAM_KEYS = {"lr", "betas", "eps", "weight_decay", "amsgrad"}


class PreparedOptimizer:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        settings: OptimSettings,
        device: torch.device,
        matrices: Iterable[nn.Parameter] = (),
    ) -> None:
        """Muon updates those of `parameters` that are among `matrices`, and AdamW the others."""
        self.parameters, self.settings = parameters, settings
        self.fused = device.type in ("cuda", "cpu")
        matrices = set(matrices)
        of_muon = {name: parameter for name, parameter in parameters.items() if parameter in matrices}
        self.muon = Muon(of_muon, settings.momentum, settings.weight_decay) if of_muon else None
        others = {"params": [parameter for name, parameter in parameters.items() if name not in of_muon]}
        self.adam = torch.optim.AdamW([others], **settings.model_dump(include=_ADAM_KEYS), fused=self.fused)

    def unscale(self, scaler: torch.amp.GradScaler) -> None:
        for optimizer in (self.adam, self.muon) if self.muon else (self.adam,):
            scaler.unscale_(optimizer)

    def gradient_norm(self) -> Tensor:
        return unsharded(nn.utils.get_total_norm(_gradients(self.parameters.values())))

    def step(self, rate: float, norm: Tensor, skip: Tensor) -> None:
        """`norm` is the gradient's. `skip` is 1.0 or 0.0."""
        divisor = (norm / self.settings.clip_norm).clamp(min=1) if self.settings.clip_norm else None
        self.adam.param_groups[0]["lr"] = rate
        if self.fused:  # the fused kernel takes both as tensors, the way torch.amp.GradScaler hands them over
            vars(self.adam).update(grad_scale=divisor, found_inf=skip)
            self.adam.step()
        else:
            self._step_unfused(rate, skip, divisor)
        self.adam.zero_grad()
        if self.muon:
            self.muon.update(rate, skip, divisor)
            self.muon.zero_grad()

    def state(self) -> Tensors:
        return (self.muon.momenta if self.muon else {}) | {
            f"{name}.{slot}": value
            for name, parameter in self.parameters.items()
            for slot, value in self.adam.state.get(parameter, {}).items()
        }

    def restore(self, state: Tensors) -> None:
        for key, value in state.items():
            name, _, slot = key.rpartition(".")
            parameter = self.parameters[name]
            if self.muon and slot == "momentum":
                self.muon.momenta[key].copy_(value)
            elif slot == "step":
                self.adam.state[parameter][slot] = value.to(parameter.device, copy=True)
            else:  # the fused kernel needs moments laid out like their parameter
                self.adam.state[parameter][slot] = torch.empty_like(parameter).copy_(value)

    @torch.no_grad()
    def _step_unfused(self, rate: float, skip: Tensor, divisor: Tensor | None) -> None:
        """AdamW with `skip` as a factor. PyTorch's would have to read it, and its fused one for Apple ignores it."""
        settings, (beta1, beta2) = self.settings, self.settings.betas
        parameters = [parameter for parameter in self.adam.param_groups[0]["params"] if parameter.grad is not None]
        if not parameters:
            return
        slots = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if settings.amsgrad else ("exp_avg", "exp_avg_sq")
        states = [self.adam.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update({slot: torch.zeros_like(parameter) for slot in slots}, step=torch.zeros_like(skip))
        takes, is_skipped = 1 - skip, skip.bool()
        steps = torch.stack([state["step"].add_(takes) for state in states]).clamp(min=1)
        corrections = (1 - beta2**steps).sqrt()
        rates, epsilons = takes * rate * corrections / (1 - beta1**steps), settings.eps * corrections
        share1, share2, decay = takes * (1 - beta1), takes * (1 - beta2), 1 - takes * rate * settings.weight_decay
        for parameter, gradient, state, own_rate, eps in zip(
            parameters, _gradients(parameters), states, rates, epsilons, strict=True
        ):
            gradient = (gradient if divisor is None else gradient / divisor).masked_fill(is_skipped, 0)
            first, second = state["exp_avg"].lerp_(gradient, share1), state["exp_avg_sq"].lerp_(gradient**2, share2)
            if settings.amsgrad:
                second = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(second))
            if settings.weight_decay:
                parameter.mul_(decay)
            parameter.addcdiv_(first * own_rate, second.sqrt() + eps, value=-1)


def _gradients(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
