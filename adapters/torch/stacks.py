"""The tuned parts: a stack of dense networks as one, a faster path for large products, and a leaner update."""

from typing import Any

import torch
from torch import Tensor, nn

from dropbench.machine import processor
from dropbench.network import BatchNorm, Dense, Operation

# MKL leaves AVX-512 unused on AMD's processors. On those without it, oneDNN is a quarter slower than MKL.
ONEDNN_IS_FASTER = "AMD" in processor() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _linear_in_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The operator that `torch.compile` uses. Unlike `to_mkldnn`, it copies no operand."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class LinearInOneDNN(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return _linear_in_onednn(x, weight, bias)

    @staticmethod
    def backward(context: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = context.saved_tensors, context.needs_input_grad
        return (
            _linear_in_onednn(delta, weight.T) if of_x else None,
            _linear_in_onednn(delta.T, x.T) if of_weight else None,
            delta.sum(0) if of_bias else None,
        )


class Linear(nn.Linear):
    """Where MKL takes a slow path, oneDNN makes large products twice as fast."""

    def forward(self, x: Tensor) -> Tensor:
        is_large = len(x) >= 16 and x.numel() * self.out_features > 2_000_000
        if ONEDNN_IS_FASTER and x.is_cpu and is_large:
            return LinearInOneDNN.apply(x.contiguous(), self.weight, self.bias)
        return super().forward(x)


class SGD(torch.optim.SGD):
    """Goes straight to the fused kernel, as the hooks and lists of `step` take longer than a small update does."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings, fused=True)
        self.step = self._step  # PyTorch wraps the class's own `step` in its hooks

    def _step(self) -> None:
        if not self.state:  # the first step makes the velocities, and without momentum there are none
            super().step()
            return
        for group in self.param_groups:
            weights = group["params"]
            torch._fused_sgd_(
                [weight.data for weight in weights],
                [weight.grad for weight in weights],
                [self.state[weight]["momentum_buffer"] for weight in weights],
                **{name: group[name] for name in ("weight_decay", "momentum", "lr", "dampening", "nesterov")},
                maximize=False,
                is_first_step=False,
            )


class StackedLinear(nn.Module):
    def __init__(self, models: int, inputs: int, units: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(models, inputs, units))
        self.bias = nn.Parameter(torch.empty(models, 1, units)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(x, self.weight) if self.bias is None else torch.baddbmm(self.bias, x, self.weight)


class StackedBatchNorm(nn.BatchNorm1d):
    """Each unit of each model is a channel of its own."""

    def forward(self, x: Tensor) -> Tensor:
        rows_first = x.transpose(0, 1)
        return super().forward(rows_first.flatten(1)).view(rows_first.shape).transpose(0, 1).contiguous()


def tuned_layer(layer: Operation, shape: tuple[int, ...], stack: tuple[int, ...]) -> nn.Module | None:
    """None where the ordinary layer serves."""
    if isinstance(layer, Dense) and len(shape) == 1:
        sizes = shape[0], layer.units, layer.bias
        return StackedLinear(stack[0], *sizes) if stack else Linear(*sizes)
    if isinstance(layer, BatchNorm) and stack:
        return StackedBatchNorm(stack[0] * shape[0], eps=layer.epsilon, momentum=1 - layer.momentum)
    return None
