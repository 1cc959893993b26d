from collections.abc import Callable

import torch
from torch import nn

from dropbench.network import Array


def dense(inputs: int, units: int) -> tuple[Array, Array]:
    layer = nn.Linear(inputs, units)
    return layer.weight.numpy(force=True), layer.bias.numpy(force=True)


def dropout(x: Array, rate: float, force_training: bool) -> Array:
    layer = nn.Dropout(rate)
    return (layer.train() if force_training else layer)(torch.tensor(x)).numpy()


def optimizer(kind: str, start: float, **settings: float) -> Callable[[float, float], float]:
    weight = nn.Parameter(torch.tensor([start]))
    own = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop}[kind]([weight], **settings)

    def step(gradient: float, rate: float) -> float:
        weight.grad, own.param_groups[0]["lr"] = torch.tensor([gradient]), rate
        own.step()
        return weight.item()

    return step


def first_rate(schedule: Callable[[int], float]) -> float:
    own = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1.0)
    return torch.optim.lr_scheduler.LambdaLR(own, schedule).get_last_lr()[0]


def loss(kind: str, scores: Array, y: Array) -> tuple[Array, Array]:
    given = torch.tensor(scores, requires_grad=True)
    kinds = {"squared": nn.MSELoss, "binary": nn.BCEWithLogitsLoss, "from_logits": nn.CrossEntropyLoss}
    value = kinds[kind]()(given, torch.tensor(y))
    value.backward()
    return value.numpy(force=True), given.grad.numpy()


def batch_norm(x: Array) -> tuple[Array, Array, Array]:
    layer = nn.BatchNorm1d(1)
    return layer(torch.tensor(x)).numpy(force=True), layer.running_mean.numpy(), layer.running_var.numpy()


def leaky_relu(x: Array) -> dict[str, Array]:
    return {
        "layer": nn.LeakyReLU()(torch.tensor(x)).numpy(),
        "function": nn.functional.leaky_relu(torch.tensor(x)).numpy(),
    }


def batches(x: Array, size: int) -> list[Array]:
    return [batch.numpy() for batch in torch.utils.data.DataLoader(x, batch_size=size)]
