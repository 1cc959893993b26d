"""The formulas put together into a network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dropbench.network import layers, losses, optimizers
from dropbench.network.layers import Backward, Roles
from dropbench.network.model import (
    Activation,
    BatchNorm,
    Dense,
    Dropout,
    Model,
    index_and_role,
    is_matrix,
    named,
    of_layer,
)
from dropbench.network.optimizers import Number, State, Step
from dropbench.network.rounding import Values

Formula = Callable[..., Any]


@dataclass(frozen=True)
class Reference:
    """One model under one set of formulas. A convention replaces some of them."""

    model: Model
    number: Number = float
    dense: Formula = layers.dense
    activation: Formula = layers.activation
    dropout: Formula = layers.dropout
    batch_norm: Formula = layers.batch_norm
    running_statistics: Formula = layers.running_statistics
    loss: Formula = losses.loss
    learning_rate: Formula = optimizers.learning_rate
    rescale: Formula = lambda gradient, rows: gradient
    decays: Formula = is_matrix
    sgd: Formula = optimizers.sgd
    adam: Formula = optimizers.adam
    rmsprop: Formula = optimizers.rmsprop
    max_norm: Formula = optimizers.max_norm

    def layer(self, index: int, x: Values, weights: Roles, training: bool, kept: Values = None) -> tuple[Values, Any]:
        """One layer's output and backward function. `kept` is a dropout layer's mask."""
        match layer := self.model.layers[index]:
            case Dense():
                return self.dense(x, of_layer(weights, index))
            case Activation():
                return self.activation(layer, x)
            case BatchNorm():
                return self.batch_norm(layer, x, of_layer(weights, index), training)
            case Dropout() if training:
                return self.dropout(self.number(layer.rate), x, kept)
            case _:
                return layers.elementwise(x, lambda: 1.0)

    def forward(self, x: Values, weights: Roles) -> list[Values]:
        """Each layer's output in inference mode."""
        outputs = [x]
        for index in range(len(self.model.layers)):
            outputs.append(self.layer(index, outputs[-1], weights, training=False)[0])
        return outputs[1:]

    def gradients(self, backwards: list[Backward], delta: Values) -> Roles:
        """The weights' gradients, from the last layer to the first."""
        gradients: Roles = {}
        first = index_and_role(next(iter(self.model.shapes)))[0]
        for index in reversed(range(first, len(backwards))):
            of_input, of_weights = backwards[index](delta)
            gradients |= named(index, of_weights)
            if index > first:
                delta = of_input()
        return gradients

    def statistics(self, inputs: list[Values], weights: Roles) -> Roles:
        """Batch norm's running statistics after a step in which the layers had these inputs."""
        statistics: Roles = {}
        for index, layer in enumerate(self.model.layers):
            if isinstance(layer, BatchNorm):
                own = self.running_statistics(self.number(layer.momentum), inputs[index], of_layer(weights, index))
                statistics |= named(index, own)
        return statistics

    def update(
        self, index: int, weights: Roles, gradients: Roles, states: dict[str, State], rows: int
    ) -> tuple[Roles, dict]:
        """The trained weights and the optimizer's states after update number `index`."""
        optimizer = self.model.optimizer
        step = Step(self.model, index, self.learning_rate(self.model, index, self.number), self.number)
        updated, new_states = {}, {}
        for name, gradient in gradients.items():
            weight, gradient = weights[name], self.rescale(gradient, rows)
            if optimizer.l2 and self.decays(name):
                gradient = gradient + optimizer.l2 * weight
            if optimizer.weight_decay and self.decays(name):
                weight = weight - step.rate * optimizer.weight_decay * weight
            change, new_states[name] = getattr(self, optimizer.kind)(step, gradient, states.get(name, {}))
            weight = weight - change
            constrained = optimizer.max_norm and is_matrix(name)
            updated[name] = self.max_norm(weight, optimizer.max_norm) if constrained else weight
        return updated, new_states
