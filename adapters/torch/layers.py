"""Layers that PyTorch lacks. A port copies the source of those that it uses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GaussianDropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        stddev = (self.rate / (1 - self.rate)) ** 0.5
        return x * (1 + stddev * torch.randn_like(x)) if self.training else x


class GaussianNoise(nn.Module):
    def __init__(self, stddev: float) -> None:
        super().__init__()
        self.stddev = stddev

    def forward(self, x: Tensor) -> Tensor:
        return x + self.stddev * torch.randn_like(x) if self.training else x


class HeldBatchNorm(nn.BatchNorm1d):
    """Uses its running statistics in training too."""

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, False, self.momentum, self.eps
        )


class ShapedPReLU(nn.Module):
    """Its slopes may vary along any axes."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full(shape, 0.25))

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, x, self.weight * x)


class Permute(nn.Module):
    def __init__(self, *order: int) -> None:
        super().__init__()
        self.order = order

    def forward(self, x: Tensor) -> Tensor:
        # A copy, as oneDNN gets some gradients wrong on a tensor whose channels are last in memory.
        return x.permute(self.order).clone(memory_format=torch.contiguous_format)


class UnitDropout(nn.Dropout1d):
    """Drops each unit for the whole batch."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mT).mT
