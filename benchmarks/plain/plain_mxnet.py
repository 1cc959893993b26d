"""The experiments as a Gluon user would write them. The fast path is `hybridize`."""

from collections.abc import Callable

import numpy as np
from common import Setting, accuracy, main

vars(np).setdefault("bool", bool)  # MXNet reads this alias, which NumPy 1.24 removed

from mxnet import autograd, gluon, nd  # noqa: E402


def train(setting: Setting, split: tuple, fast: bool, epoch_ended: Callable[[], None]) -> float:
    x, y, x_test, _ = map(nd.array, split)
    model = gluon.nn.HybridSequential()
    for place, (units, rate) in enumerate(zip(setting.widths[1:], setting.rates, strict=True), start=1):
        if rate:
            model.add(gluon.nn.Dropout(rate))
        model.add(gluon.nn.Dense(units, "relu" if place < len(setting.rates) else None))
    model.initialize()
    loss = (
        gluon.loss.SoftmaxCrossEntropyLoss() if setting.widths[-1] > 1 else gluon.loss.SigmoidBinaryCrossEntropyLoss()
    )
    if fast:
        for block in (model, loss):
            block.hybridize(static_alloc=True, static_shape=True)
    momentum = {"momentum": setting.momentum} if setting.optimizer == "sgd" else {}
    trainer = gluon.Trainer(
        model.collect_params(), setting.optimizer, {"learning_rate": setting.learning_rate} | momentum
    )
    for _ in range(setting.epochs):
        if setting.shuffle:
            order = nd.array(np.random.permutation(len(x)))
            x, y = x.take(order), y.take(order)
        for start in range(0, len(x), setting.batch_size):
            batch, targets = x[start : start + setting.batch_size], y[start : start + setting.batch_size]
            with autograd.record():
                losses = loss(model(batch), targets)
            losses.backward()
            trainer.step(len(batch))
        nd.waitall()
        epoch_ended()
    return accuracy(model(x_test).asnumpy(), split[3])


if __name__ == "__main__":
    main(train)
