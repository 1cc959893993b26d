"""The networks that stacks train, a block of models at a time."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
from jax.lax import optimization_barrier

from dropbench.network import Activation, Dense, Dropout, Model, Operation

from .network import Network
from .operations import Call, Tensor

BLOCK_WEIGHTS = 60_000
SMALL_BATCH = 32  # the most rows for which XLA writes its own code for a product


@jax.custom_vjp
def product(weight: Tensor, columns: Tensor) -> Tensor:
    """It and its gradients have the one form for which XLA writes fast code of its own."""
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
    tile = 32

    @cached_property
    def block(self) -> int:
        """As many as stay in the cache. One program serves stacks of any size, and the usual ones divide evenly."""
        return next((size for size in (10, 5, 2) if size * self.model.parameters <= BLOCK_WEIGHTS), 1)

    def for_a_block(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function) if self.block > 1 else super().for_a_block(function)


class StackedInColumns(StackedNetwork):
    """Values have a column for each row of the batch, so that a small batch fills whole vectors."""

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


def stacked_network(model: Model) -> Network:
    return StackedInColumns(model) if model.batch_size <= SMALL_BATCH else StackedNetwork(model)
