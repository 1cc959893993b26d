"""One network's training step, as pure functions. Where optax departs from the spec:

- `sgd` keeps the rate outside the velocity, so the rate is applied first here.
- Adam adds ε after the bias correction, so ε is divided by that correction at each step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from dropbench.adapter import Batch, Trace
from dropbench.network import Layer, Model, Optimizer, is_matrix, is_trained, named, of_layer

from .operations import OPERATIONS, Call, Tensor

Tensors = dict[str, Tensor]


class State(NamedTuple):
    weights: Tensors
    optimizer: Any


@jax.custom_jvp
def settled(x: Tensor) -> Tensor:
    """Computed once. XLA would compute it again inside the next layer, and round it otherwise than the trace shows."""
    return jax.lax.optimization_barrier(x)


settled.defjvps(lambda tangent, *_: tangent)


@dataclass(frozen=True)
class Network:
    model: Model

    block: ClassVar[int] = 1  # models that one call of a program takes
    tile: ClassVar[int] = 128  # rows that it predicts at a time
    inputs_axis: ClassVar[int] = 0  # of a dense layer's matrix

    def outputs(self, weights: Tensors, x: Tensor, keys: Tensor | None = None) -> tuple[list[Tensor], Tensors]:
        """Each layer's output, and the weights with their new statistics. It trains if it has a key for each layer."""
        outputs: list[Tensor] = []
        after: Tensors = {}
        for index, layer in enumerate(self.model.layers):
            call = Call(of_layer(weights, index), None if keys is None else jax.random.wrap_key_data(keys[index]))
            outputs.append(x := settled(self.apply(layer, call, x)))
            after |= named(index, call.own)
        return outputs, after

    def as_rows(self, output: Tensor) -> Tensor:
        """One of `outputs` in the spec's layout."""
        return output

    def apply(self, layer: Layer, call: Call, x: Tensor) -> Tensor:
        return OPERATIONS[layer.kind](layer, call, x)

    def for_a_block(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, for arrays with a leading axis of models. Here there is one model, which `vmap` would slow."""

        def for_the_one(*arguments: Any) -> Any:
            found = function(*jax.tree.map(lambda array: array[0], arguments))
            return jax.tree.map(lambda array: array[None], found)

        return for_the_one

    def losses(self, scores: Tensor, y: Tensor) -> Tensor:
        match self.model.task:
            case "binary":
                return optax.sigmoid_binary_cross_entropy(scores, y)[:, 0]
            case "multiclass":
                return optax.softmax_cross_entropy(scores, jax.nn.one_hot(y, scores.shape[-1]))
            case "regression":
                return optax.squared_error(scores, y)[:, 0]

    def step(self, state: State, batch: Batch, keys: Tensor, earlier: Tensor) -> tuple[State, Trace]:
        """The update that follows `earlier` others."""

        def loss_of(trained: Tensors) -> tuple[Tensor, Any]:
            outputs, weights = self.outputs(state.weights | trained, batch.x, keys)
            return (self.losses(self.as_rows(outputs[-1]), batch.y) * batch.share).sum(), (outputs, weights)

        trained = trained_of(state.weights)
        (loss, (outputs, weights)), gradients = jax.value_and_grad(loss_of, has_aux=True)(trained)
        changes, optimizer = self.optimizer(earlier).update(gradients, state.optimizer, trained)
        updated = {name: self.constrained(name, weight - changes[name]) for name, weight in trained.items()}
        return State(weights | updated, optimizer), Trace(outputs, loss, gradients)

    def optimizer(self, earlier: Tensor) -> optax.GradientTransformation:
        """From gradients to the changes that are subtracted."""
        spec, rate = self.model.optimizer, self.rate(self.model.optimizer, earlier)
        match spec.kind:
            case "sgd":
                parts = [optax.scale(rate), *([optax.trace(spec.momentum, spec.nesterov)] if spec.momentum else [])]
            case "adam":
                epsilon = spec.epsilon / jnp.sqrt(1 - spec.beta2 ** (earlier + 1.0))
                parts = [optax.scale_by_adam(spec.beta1, spec.beta2, epsilon), optax.scale(rate)]
            case "rmsprop":
                parts = [optax.scale_by_rms(spec.rho, spec.epsilon), optax.scale(rate)]
        if spec.l2:
            parts.insert(0, optax.add_decayed_weights(spec.l2, self.decays))
        if spec.weight_decay:
            parts.append(optax.add_decayed_weights(rate * spec.weight_decay, self.decays))
        return optax.chain(*parts)

    def first_optimizer_state(self, weights: Tensors) -> Any:
        return self.optimizer(0).init(trained_of(weights))

    def rate(self, spec: Optimizer, earlier: Tensor) -> Tensor:
        steps = self.model.schedule_steps
        if spec.schedule is None:
            return spec.learning_rate
        if spec.schedule.kind == "cosine":
            return optax.cosine_decay_schedule(spec.learning_rate, steps, spec.schedule.factor)(earlier)
        staircase = spec.schedule.kind == "step"
        return optax.exponential_decay(spec.learning_rate, steps, spec.schedule.factor, staircase=staircase)(earlier)

    def decays(self, trained: Tensors) -> dict[str, bool]:
        return {name: is_matrix(name) for name in trained}

    def constrained(self, name: str, weight: Tensor) -> Tensor:
        limit = self.model.optimizer.max_norm
        if limit is None or not is_matrix(name):
            return weight
        return weight * (limit / jnp.maximum(jnp.linalg.norm(weight, axis=self.inputs_axis, keepdims=True), limit))


def trained_of(weights: Tensors) -> Tensors:
    return {name: weight for name, weight in weights.items() if is_trained(name)}
