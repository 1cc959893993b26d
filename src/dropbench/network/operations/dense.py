"""Dense layers and embeddings."""

from collections.abc import Iterator
from typing import ClassVar, Literal

import numpy as np
from pydantic import PositiveInt

from dropbench.network.arrays import Array, Shape
from dropbench.network.operations.base import Backward, Context, Gradients, Initializer, Mistake, Operation
from dropbench.network.rounding import Values, added_up, doubted, sum_onto, value_of


class Dense(Operation):
    """x W + b along the last axis, with W of shape (inputs, units). PyTorch and MXNet store its transpose."""

    stacks: ClassVar[bool] = True
    kind: Literal["dense"] = "dense"
    units: PositiveInt
    bias: bool = True

    def output_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], self.units)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"weight": (shape[-1], self.units)} | ({"bias": (self.units,)} if self.bias else {})

    def first_weights(self, shape: Shape, initializer: Initializer) -> dict[str, Array]:
        weight = initializer.matrix((shape[-1], self.units), shape[-1], self.units)
        return {"weight": weight} | ({"bias": initializer.bias((self.units,), shape[-1])} if self.bias else {})

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        (given,), weight = x, at.own["weight"]

        def as_rows(values: Values) -> Values:
            return values if len(at.shape) == 1 else values.reshape((-1, values.shape[-1]))

        def backward(delta: Values) -> Gradients:
            own = {"weight": as_rows(given).swapaxes(-1, -2) @ as_rows(delta)}
            if self.bias:
                own["bias"] = as_rows(delta).sum(-2)
            return Gradients(lambda: [delta @ weight.swapaxes(-1, -2)], own)

        product = given @ weight
        return sum_onto(at.own["bias"][..., None, :], product, at.shape[-1]) if self.bias else product, backward

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        fix = "weights come as (inputs, units); PyTorch and MXNet store (units, inputs)"
        yield Mistake("transposed_matrix", "uses a square matrix transposed", fix, self.as_a(TransposedDense))


class TransposedDense(Dense):
    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        if at.shape[-1] != self.units:
            return super().forward(at, *x)
        output, backward = super().forward(at._replace(own=at.own | {"weight": at.own["weight"].swapaxes(-1, -2)}), *x)

        def transposed_backward(delta: Values) -> Gradients:
            inputs, own = backward(delta)
            return Gradients(inputs, own | {"weight": own["weight"].swapaxes(-1, -2)})

        return output, transposed_backward


class Embedding(Operation):
    """Each value is a whole number below `entries`, and becomes that row of a table."""

    kind: Literal["embedding"] = "embedding"
    entries: PositiveInt
    units: PositiveInt

    def output_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0], self.units)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"table": (self.entries, self.units)}

    def first_weights(self, shape: Shape, initializer: Initializer) -> dict[str, Array]:
        return {"table": initializer.matrix((self.entries, self.units), self.units, self.units)}

    def codes(self, x: Values) -> Array:
        return value_of(x).astype(np.int64)

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        codes = self.codes(x[0])

        def into_table(delta: Array) -> Array:
            table = np.zeros((self.entries, self.units))
            np.add.at(table, codes, delta)
            return table

        def backward(delta: Values) -> Gradients:
            most = int(np.bincount(codes.ravel()).max())
            return Gradients(lambda: [0.0 * x[0]], {"table": added_up(into_table, delta, most)})

        return doubted(at.own["table"][codes], x[0], lambda: 0.0), backward

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        does = "looks each code up one row further on"
        yield Mistake("codes_shifted", does, "count the table's rows from 0", self.as_a(ShiftedEmbedding))


class ShiftedEmbedding(Embedding):
    def codes(self, x: Values) -> Array:
        return (super().codes(x) + 1) % self.entries
