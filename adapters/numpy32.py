"""Chains of dense, ReLU and dropout layers under Adam, in float32 NumPy and in place: what a sweep trains by default.

It has nothing to import or compile, which for networks of this size outweighs a framework's faster kernels.
"""

import math
from itertools import accumulate

import numpy as np

from dropbench.adapter import Adapter, Batch, Trace, each_step
from dropbench.network import Array, Dense, Dropout, Model, Optimizer, Weights, is_matrix
from dropbench.network.losses import loss, score_gradients

DRAW_RANGE = 2**16  # a mask takes 16 random bits for each value
FLUSH_STEPS = 64
NEGLIGIBLE = 1e-33  # states of dead units decay into denormal numbers, which are slow


def unsupported(model: Model) -> str:
    """What this adapter lacks for `model`, or nothing."""
    if not model.stacks:
        return "numpy32 has only chains of dense layers"
    for layer in model.layers:
        plain_dropout = isinstance(layer, Dropout) and layer.shared_along is None and layer.rate < 1
        if not (plain_dropout or layer.kind == "relu" or (isinstance(layer, Dense) and layer.bias)):
            return f"numpy32 has no such {layer.kind} layer"
    settings = model.optimizer.model_dump(include={"learning_rate", "beta1", "beta2", "epsilon", "l2"})
    return (
        ""
        if model.optimizer.model_dump() == Optimizer(**settings).model_dump()
        else "numpy32 has only Adam, with or without L2"
    )


class Numpy32Adapter(Adapter):
    stacks = True

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        if lacking := unsupported(model):
            raise NotImplementedError(lacking)
        self.model, self.random, self.updates = model, np.random.default_rng(seed), 0
        # All weights are views of one array, so that Adam takes one pass for each of its operations.
        self.values = np.concatenate([array.ravel() for array in weights.values()], dtype=np.float32)
        self.gradient, self.first, self.second, self.scratch = (np.zeros_like(self.values) for _ in range(4))
        self.current, self.gradients = _views(self.values, weights), _views(self.gradient, weights)
        self.penalty = np.zeros_like(self.values)
        for name, view in _views(self.penalty, weights).items():
            view[:] = model.optimizer.l2 if is_matrix(name) else 0
        self.first_dense = next(index for index, layer in enumerate(model.layers) if isinstance(layer, Dense))

    def weights(self) -> Weights:
        return self.current

    def step(self, batch: Batch) -> Trace:
        outputs = self._step(batch, traced=True)
        return Trace(outputs, loss(self.model, outputs[-1], batch)[0], self.gradients)

    def train(self, batches: Batch) -> None:
        for batch in each_step(batches):
            self._step(batch, traced=False)

    def forward(self, x: Array) -> list[Array]:
        return self._forward(x, training=False, traced=True)[0][1:]

    def predict(self, x: Array) -> Array:
        return self._forward(x, training=False, traced=False)[0][-1]

    def _forward(self, x: Array, training: bool, traced: bool) -> tuple[list[Array], dict[int, Array]]:
        """The input and each layer's output, and the slopes of ReLU and dropout. Untraced, these work in place."""
        values, slopes = [x], {}
        for index, layer in enumerate(self.model.layers):
            spare = None if traced or index <= self.first_dense else x
            if isinstance(layer, Dense):
                x = x @ self.current[f"{index}.weight"]
                x += self.current[f"{index}.bias"][..., None, :]
            elif training or not isinstance(layer, Dropout):
                slopes[index] = self._mask(x, layer.rate) if isinstance(layer, Dropout) else (x > 0).astype(np.float32)
                x = np.multiply(x, slopes[index], out=spare)
            values.append(x)
        return values, slopes

    def _step(self, batch: Batch, traced: bool) -> list[Array]:
        values, slopes = self._forward(batch.x, training=True, traced=traced)
        delta = score_gradients(self.model, values[-1], batch)
        for index in reversed(range(self.first_dense, len(self.model.layers))):
            if index in slopes:
                delta *= slopes[index]
                continue
            np.matmul(values[index].swapaxes(-1, -2), delta, out=self.gradients[f"{index}.weight"])
            np.einsum("...ru->...u", delta, out=self.gradients[f"{index}.bias"])
            if index > self.first_dense:
                delta = _times_transpose(delta, self.current[f"{index}.weight"])
        self._update()
        return values[1:]

    def _mask(self, x: Array, rate: float) -> Array:
        draws = self.random.bit_generator.random_raw(math.ceil(x.size / 4)).view(np.uint16)[: x.size]
        factor = (draws >= min(round(rate * DRAW_RANGE), DRAW_RANGE - 1)).astype(np.float32)
        factor *= 1 / (1 - rate)
        return factor.reshape(x.shape)

    def _update(self) -> None:
        """The states lack their factors 1 - β, which go into the rate and ε. That saves two passes."""
        adam, first, second, change = self.model.optimizer, self.first, self.second, self.scratch
        gradient = self.gradient + self.penalty * self.values if adam.l2 else self.gradient
        self.updates += 1
        first *= adam.beta1
        first += gradient
        second *= adam.beta2
        second += np.square(gradient, out=change)
        root = math.sqrt(1 - adam.beta2)
        correction = math.sqrt(1 - adam.beta2**self.updates) / (1 - adam.beta1**self.updates)
        np.sqrt(second, out=change)
        change += adam.epsilon / root
        np.divide(first, change, out=change)
        change *= adam.learning_rate * correction * (1 - adam.beta1) / root
        self.values -= change
        if self.updates % FLUSH_STEPS == 0:
            first *= np.abs(first, out=change) > NEGLIGIBLE


def _views(flat: Array, like: Weights) -> Weights:
    pieces = np.split(flat, list(accumulate(array.size for array in like.values()))[:-1])
    return {name: piece.reshape(array.shape) for (name, array), piece in zip(like.items(), pieces, strict=True)}


def _times_transpose(delta: Array, weight: Array) -> Array:
    if weight.shape[-1] == 1:  # NumPy does not hand a product over one unit to BLAS
        return np.einsum("...ro,...uo->...ru", delta, weight)
    return delta @ weight.swapaxes(-1, -2)
