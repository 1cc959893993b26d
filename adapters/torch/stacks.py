"""The tuned layers: a stack of dense networks as one, and a faster path for large products."""

import torch
from torch import Tensor, nn

from dropbench.machine import processor
from dropbench.network import BatchNorm, Dense, Operation

# MKL leaves AVX-512 unused on AMD's processors. On those without it, oneDNN is a quarter slower than MKL.
ONEDNN_IS_FASTER = "AMD" in processor() and torch.backends.cpu.get_cpu_capability() == "AVX512"


class Linear(nn.Linear):
    """Where MKL takes a slow path, PyTorch's oneDNN tensors make large products twice as fast."""

    def forward(self, x: Tensor) -> Tensor:
        if ONEDNN_IS_FASTER and x.is_cpu and x.numel() * self.out_features > 5_000_000:
            return super().forward(x.to_mkldnn()).to_dense()
        return super().forward(x)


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
