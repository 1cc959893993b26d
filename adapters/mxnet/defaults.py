from collections.abc import Callable

import mxnet as mx
from mxnet import autograd, gluon, nd

from dropbench.network import Array


def dense(inputs: int, units: int) -> tuple[Array, Array]:
    layer = gluon.nn.Dense(units, in_units=inputs)
    layer.initialize()
    return layer.weight.data().asnumpy(), layer.bias.data().asnumpy()


def dropout(x: Array, rate: float, force_training: bool) -> Array:
    layer = gluon.nn.Dropout(rate)
    if not force_training:
        return layer(nd.array(x)).asnumpy()
    with autograd.record():
        return layer(nd.array(x)).asnumpy()


def optimizer(kind: str, start: float, **settings: float) -> Callable[[float, float], float]:
    weight = nd.array([start])
    own = mx.optimizer.create(kind, **{"wd" if name == "weight_decay" else name: settings[name] for name in settings})
    state = own.create_state(0, weight)

    def step(gradient: float, rate: float) -> float:
        own.set_learning_rate(rate)
        own.update(0, weight, nd.array([gradient]), state)
        return weight.asnumpy().item()

    return step


def first_rate(schedule: Callable[[int], float]) -> float:
    class Schedule(mx.lr_scheduler.LRScheduler):
        def __call__(self, num_update: int) -> float:
            return schedule(num_update)

    weight = nd.zeros(1)
    mx.optimizer.SGD(lr_scheduler=Schedule()).update(0, weight, nd.array([-1.0]), None)
    return weight.asnumpy().item()


def loss(kind: str, scores: Array, y: Array) -> tuple[Array, Array]:
    own = {
        "squared": gluon.loss.L2Loss(),
        "binary": gluon.loss.SigmoidBinaryCrossEntropyLoss(),
        "from_logits": gluon.loss.SoftmaxCrossEntropyLoss(from_logits=True),
    }[kind]
    given = nd.array(scores)
    given.attach_grad()
    with autograd.record():
        value = own(given, nd.array(y))
    value.backward()
    return value.asnumpy(), given.grad.asnumpy()


def batch_norm(x: Array) -> tuple[Array, Array, Array]:
    layer = gluon.nn.BatchNorm(in_channels=1)
    layer.initialize()
    with autograd.record():
        output = layer(nd.array(x))
    output.backward()  # the running statistics move only now
    return output.asnumpy(), layer.running_mean.data().asnumpy(), layer.running_var.data().asnumpy()


def leaky_relu(x: Array) -> dict[str, Array]:
    return {"operator": nd.LeakyReLU(nd.array(x)).asnumpy()}


def batches(x: Array, size: int) -> list[Array]:
    return [batch.data[0].asnumpy() for batch in mx.io.NDArrayIter(x, batch_size=size)]
