"""The formulas put together into a network."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dropbench.network import losses, optimizers
from dropbench.network.arrays import Array, is_decayed, named, output_of, spans
from dropbench.network.model import Model
from dropbench.network.operations.base import Backward, Context, Number, Roles
from dropbench.network.optimizers import ModelUpdate, State
from dropbench.network.rounding import Values, doubted, moved, summing, value_of

Formula = Callable[..., Any]
Places = dict[int, Values]


def total(parts: list[Values]) -> Values:
    """A sum in any order."""
    if len(parts) == 1:
        return parts[0]
    summed = sum(parts[1:], parts[0])
    return doubted(summed, summed, lambda: summing(len(parts)) * sum(np.abs(value_of(part)) for part in parts))


@dataclass(frozen=True)
class Reference:
    """One model under one set of formulas. A convention replaces some of them, or some of the model's layers."""

    model: Model
    number: Number = float
    loss: Formula = losses.loss
    accumulate: Formula = lambda gradient, earlier: gradient
    clipped: Formula = optimizers.clipped
    learning_rate: Formula = optimizers.learning_rate
    rescale: Formula = lambda gradient, rows: gradient
    decays: Formula = is_decayed
    sgd: Formula = optimizers.sgd
    adam: Formula = optimizers.adam
    rmsprop: Formula = optimizers.rmsprop
    max_norm: Formula = optimizers.max_norm

    def context(self, index: int, weights: Roles, training: bool, draws: Values = None) -> Context:
        owner = self.model.owner(index)
        own = {role: weights[f"{owner}.{role}"] for role in self.model.weight_shapes(index)}
        return Context(self.model.input_shape(index), own, training, self.number, draws)

    def layer(
        self, index: int, values: Places, weights: Roles, training: bool, draws: Values = None
    ) -> tuple[Values, Backward]:
        """One layer's output and backward function, from the values at its sources."""
        inputs = (values[source] for source in self.model.sources[index])
        return self.model.layers[index].forward(self.context(index, weights, training, draws), *inputs)

    def run(
        self, x: Values, weights: Roles, random: np.random.Generator | None = None
    ) -> tuple[Places, list[Backward]]:
        """The value at each place, and each layer's backward function. With `random`, in training mode."""
        values, backwards, noise = self.model.split(x), [], self.model.noise
        for index, (source, *_) in enumerate(self.model.sources):
            draws = None
            if random is not None and index in noise:
                draws = noise[index].draw(self.model.input_shape(index), values[source], random)
            values[index], backward = self.layer(index, values, weights, random is not None, draws)
            backwards.append(backward)
        return values, backwards

    def forward(self, x: Values, weights: Roles) -> list[Values]:
        """Each layer's output in inference mode."""
        values = self.run(x, weights)[0]
        return [values[index] for index in range(len(self.model.layers))]

    def scores(self, x: Values, weights: Roles) -> Values:
        """The outputs in inference mode, as (rows, outputs)."""
        return self.joined(self.run(x, weights)[0])

    def joined(self, values: Places) -> Values:
        heads = self.model.heads
        return moved(lambda *own: self.model.joined(dict(zip(heads, own, strict=True))), *(values[h] for h in heads))

    def at_heads(self, delta: Values) -> dict[int, list[Values]]:
        """The scores' gradient, as the parts that arrive at each place."""
        arriving: dict[int, list[Values]] = {}
        shapes = [self.model.row_shapes[head] for head in self.model.heads]
        for head, shape, span in zip(self.model.heads, shapes, spans(shapes), strict=True):
            arriving.setdefault(head, []).append(delta[..., span].reshape((*delta.shape[:-1], *shape)))
        return arriving

    def backward(
        self,
        backwards: Sequence[Backward | None],
        arriving: dict[int, list[Values]],
        shown: Collection[int] = (),
        restarts: Places | None = None,
    ) -> Iterator[tuple[str, Values | None]]:
        """The gradient at each place that is `shown`, and that of each trained weight.

        From a place in `restarts`, the pass goes on with the gradient given there. A layer without a backward
        function leaves the gradients before it unknown, which is None, up to the next restart.
        """
        model, restarts = self.model, restarts or {}
        wanted = {*shown, *model.after_trained}
        for index, sources in enumerate(model.sources):
            if not wanted.isdisjoint(sources):
                wanted.add(index)
        parts: dict[str, list[Values]] = {name: [] for name in model.trained}
        for place in (*reversed(range(len(model.layers))), *model.named_inputs):
            arrived = arriving.pop(place, [])
            delta = total(arrived) if arrived and all(each is not None for each in arrived) else None
            if arrived and place in shown:
                yield output_of(place), delta
            delta = restarts.get(place, delta)
            if place < 0 or place not in wanted or (delta is None and not arrived):
                continue
            backward = backwards[place]
            found = None if delta is None or backward is None else backward(delta)
            for role in model.weight_shapes(place):
                if (name := f"{model.owner(place)}.{role}") in parts:
                    parts[name].append(found and found.weights[role])
            if not wanted.isdisjoint(sources := model.sources[place]):
                for source, gradient in zip(sources, found.inputs() if found else [None] * len(sources), strict=True):
                    arriving.setdefault(source, []).append(gradient)
        for name, own in reversed(parts.items()):
            yield name, total(own) if own and all(each is not None for each in own) else None

    def statistics(self, values: Places, weights: Roles) -> Roles:
        """The running statistics after a training step that had these values."""
        statistics: Roles = {}
        for index, (layer, sources) in enumerate(zip(self.model.layers, self.model.sources, strict=True)):
            if values[sources[0]] is not None:
                statistics |= named(index, layer.statistics(self.context(index, weights, True), values[sources[0]]))
        return statistics

    def update(
        self, index: int, weights: Roles, gradients: Roles, states: dict[str, State], rows: int
    ) -> tuple[Roles, dict]:
        """The trained weights and the optimizer's states after update number `index`."""
        gradients = self.clipped(self.model.optimizer, gradients, self.number)
        updated, new_states = {}, {}
        for optimizer, names in self.model.groups:
            # Unvalidated, as this is done at every step and the layers are the same.
            model = self.model.model_copy(update={"optimizer": optimizer})
            step = ModelUpdate(model, index, self.learning_rate(model, index, self.number), self.number)
            for name in (name for name in names if name in gradients):
                weight, gradient = weights[name], self.rescale(gradients[name], rows)
                if optimizer.l2 and self.decays(name):
                    gradient = gradient + optimizer.l2 * weight
                if optimizer.weight_decay and self.decays(name):
                    weight = weight - step.rate * optimizer.weight_decay * weight
                change, new_states[name] = getattr(self, optimizer.kind)(step, gradient, states.get(name, {}))
                updated[name] = weight - change
                if optimizer.max_norm and is_decayed(name):
                    updated[name] = self._limited(name, updated[name], optimizer.max_norm)
        return updated, new_states

    def _limited(self, name: str, weight: Array, limit: float) -> Values:
        """A kernel counts as a matrix with a column for each filter."""
        stack = weight.shape[: -len(self.model.shapes[name])]
        return self.max_norm(weight.reshape((*stack, -1, weight.shape[-1])), limit).reshape(weight.shape)
