"""The tuned parts: a stack of dense networks as one, and a faster update."""

import mxnet as mx
from mxnet import nd, sym

from dropbench.network import BatchNorm, Dense, Dropout, Operation


class SGD(mx.optimizer.SGD):
    """Calls the operator for one array, which is several times faster than the one for many."""

    def update(self, index: int, weight: nd.NDArray, grad: nd.NDArray, state: nd.NDArray | None) -> None:
        self._update_count(index)
        if state is None:
            nd.sgd_update(weight, grad, lr=self._get_lr(index), out=weight)
        else:
            nd.sgd_mom_update(weight, grad, state, lr=self._get_lr(index), momentum=self.momentum, out=weight)


def stacked_layer(
    layer: Operation, index: int, x: sym.Symbol, shape: tuple[int, ...], models: int
) -> sym.Symbol | None:
    """None where the ordinary layer serves. Each weight is a variable with the spec's name."""

    def own(role: str) -> sym.Symbol:
        return sym.var(f"{index}.{role}")

    if isinstance(layer, Dense):
        product = sym.batch_dot(x, own("weight"))
        return sym.broadcast_add(product, own("bias")) if layer.bias else product
    if isinstance(layer, BatchNorm):  # each unit of each model is a channel of its own
        scale = own("scale") if layer.scale else sym.ones(models * shape[0])
        shift = own("shift") if layer.shift else sym.zeros(models * shape[0])
        channels, settings = x.swapaxes(0, 1).reshape((0, -1)), {"eps": layer.epsilon, "momentum": layer.momentum}
        normal = sym.BatchNorm(channels, scale, shift, own("mean"), own("variance"), fix_gamma=False, **settings)
        return normal.reshape((0, models, -1)).swapaxes(0, 1)
    if isinstance(layer, Dropout) and layer.is_random:
        return sym.Dropout(x, p=layer.rate, axes=tuple(axis + 1 for axis in layer.shared_axes(shape)))
    return None
