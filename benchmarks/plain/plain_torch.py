"""The experiments as a PyTorch user would write them. The fast path is a `torch.func.vmap` ensemble."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from common import Setting, accuracy, main
from torch import nn
from torch.func import functional_call, stack_module_state


def build(setting: Setting) -> nn.Sequential:
    layers = []
    for inputs, units, rate in zip(setting.widths, setting.widths[1:], setting.rates, strict=False):
        layers += [*[nn.Dropout(rate)] * bool(rate), nn.Linear(inputs, units), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def optimizer_for(setting: Setting, parameters: object, fused: bool | None = None) -> torch.optim.Optimizer:
    if setting.optimizer == "adam":
        return torch.optim.Adam(parameters, setting.learning_rate, eps=1e-7, fused=fused)
    return torch.optim.SGD(parameters, setting.learning_rate, setting.momentum, fused=fused)


def train(setting: Setting, split: tuple, fast: bool, epoch_ended: Callable[[], None]) -> float:
    x, y, x_test, _ = map(torch.from_numpy, split)
    model = build(setting)
    optimizer = optimizer_for(setting, model.parameters())
    loss = nn.CrossEntropyLoss() if setting.widths[-1] > 1 else nn.BCEWithLogitsLoss()
    for _ in range(setting.epochs):
        order = torch.randperm(len(x)) if setting.shuffle else None
        for start in range(0, len(x), setting.batch_size):
            rows = slice(start, start + setting.batch_size)
            rows = rows if order is None else order[rows]
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        epoch_ended()
    with torch.no_grad():
        return accuracy(model.eval()(x_test).numpy(), split[3])


def together(setting: Setting, splits: list[tuple]) -> float:
    # vmap needs one shape, so each fold is cut to the shortest.
    x, y, x_test, y_test = (
        torch.from_numpy(np.stack([each[: min(map(len, part))] for each in part])) for part in zip(*splits, strict=True)
    )
    models = [build(setting) for _ in splits]
    parameters, _ = stack_module_state(models)
    template = copy.deepcopy(models[0]).to("meta")
    ensemble = torch.vmap(lambda own, batch: functional_call(template, own, (batch,)), randomness="different")
    optimizer, loss = optimizer_for(setting, parameters.values(), fused=True), nn.BCEWithLogitsLoss()
    for _ in range(setting.epochs):
        for batch, targets in zip(x.split(setting.batch_size, 1), y.split(setting.batch_size, 1), strict=True):
            optimizer.zero_grad()
            (len(splits) * loss(ensemble(parameters, batch), targets)).backward()
            optimizer.step()
    template.eval()
    with torch.no_grad():
        return accuracy(ensemble(parameters, x_test).numpy(), y_test.numpy())


if __name__ == "__main__":
    main(train, together)
