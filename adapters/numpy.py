"""The reference as a fourth framework. It trains in float64."""

from typing import Any

import numpy as np

from dropbench.adapter import Adapter, Batch, Trace
from dropbench.network import Array, Model, Weights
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
        reference, model = self.reference, self.reference.model
        values, backwards = reference.run(batch.x.astype(np.float64), self.current, self.random)
        loss, delta = reference.loss(model, reference.joined(values), batch)
        gradients: Any = dict(reference.backward(backwards, reference.at_heads(delta), shown=model.after_trained))
        trained = {name: gradients[name] for name in model.trained}
        updated, self.states = reference.update(self.updates, self.current, trained, self.states, batch.x.shape[-2])
        self.current = self.current | updated | reference.statistics(values, self.current)
        self.updates += 1
        return Trace([values[index] for index in range(len(model.layers))], loss, gradients)

    def forward(self, x: Array) -> list[Array]:
        return self.reference.forward(x.astype(np.float64), self.current)

    def predict(self, x: Array) -> Array:
        return self.reference.scores(x.astype(np.float64), self.current)
