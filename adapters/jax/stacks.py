"""The network that stacks train. Its products have the one form for which XLA writes fast code of its own."""

from collections.abc import Callable
from typing import Any

import jax
from jax.lax import optimization_barrier

from dropbench.network import Activation, Dense, Dropout, Operation

from .network import Network
from .operations import Call, Tensor


@jax.custom_vjp
def product(weight: Tensor, columns: Tensor) -> Tensor:
    return weight @ columns


def _product_backward(operands: tuple[Tensor, Tensor], delta: Tensor) -> tuple[Tensor, Tensor]:
    """The barriers keep XLA from folding the transposes into the products, which would send them to a library."""
    weight, columns = operands
    return delta @ optimization_barrier(columns.T), optimization_barrier(optimization_barrier(delta.T) @ weight).T


product.defvjp(lambda weight, columns: (weight @ columns, (weight, columns)), _product_backward)


def dense(layer: Dense, call: Call, columns: Tensor) -> Tensor:
    weight = call.own["weight"]
    columns = product(weight, columns) if min(weight.shape) > 1 else weight @ columns
    return columns + call.own["bias"][:, None] if layer.bias else columns


class StackedNetwork(Network):
    """Values have a column for each row of the batch, so that the usual batch sizes fill whole vectors."""

    block = 10  # so many models stay in the cache, and one program serves stacks of any size
    tile = 32
    is_transposed = True

    def inputs(self, x: Tensor) -> dict[int, Tensor]:
        return {-1: x.T}

    def scores(self, outputs: list[Tensor]) -> Tensor:
        return outputs[-1].T

    def apply(self, layer: Operation, call: Call, *x: Tensor) -> Tensor:
        (columns,) = x
        if isinstance(layer, Dense):
            return dense(layer, call, columns)
        if isinstance(layer, Activation) or (isinstance(layer, Dropout) and layer.shared_along is None):
            return super().apply(layer, call, columns)
        return super().apply(layer, call, columns.T).T

    def for_a_block(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function)
