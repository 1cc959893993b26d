"""The reference as a fourth framework. It trains in float64."""

import numpy as np

from dropbench.adapter import Adapter, Batch, Trace
from dropbench.network import Array, Dropout, Model, Weights
from dropbench.network.layers import draw_mask
from dropbench.network.reference import Reference


class NumpyAdapter(Adapter):
    stacks = True

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        self.reference = Reference(model)
        self.current = {name: array.astype(np.float64) for name, array in weights.items()}
        self.random = np.random.default_rng(seed)
        self.states: dict = {}
        self.updates = 0

    def weights(self) -> Weights:
        return self.current

    def step(self, batch: Batch) -> Trace:
        reference = self.reference
        values, backwards = [batch.x.astype(np.float64)], []
        for index, layer in enumerate(reference.model.layers):
            kept = draw_mask(layer, values[-1].shape, self.random) if isinstance(layer, Dropout) else None
            output, backward = reference.layer(index, values[-1], self.current, training=True, kept=kept)
            values.append(output)
            backwards.append(backward)
        loss, delta = reference.loss(reference.model, values[-1], batch)
        gradients = reference.gradients(backwards, delta)
        updated, self.states = reference.update(self.updates, self.current, gradients, self.states, batch.x.shape[-2])
        self.current = updated | reference.statistics(values, self.current)
        self.updates += 1
        return Trace(values[1:], loss, gradients)

    def forward(self, x: Array) -> list[Array]:
        return self.reference.forward(x.astype(np.float64), self.current)
