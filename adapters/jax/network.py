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
from dropbench.network import Model, Operation, Optimizer, is_decayed, named, of_layer, output_of

from .operations import OPERATIONS, Call, Tensor
from .threefry import UNROLLED

Tensors = dict[str, Tensor]


class State(NamedTuple):
    weights: Tensors
    optimizer: Any


@dataclass(frozen=True)
class Network:
    model: Model
    generator: Any = UNROLLED  # of the masks. With None it is JAX's default.

    tile: ClassVar[int] = 128  # rows that a program predicts at a time
    is_transposed: ClassVar[bool] = False  # whether its matrices and values have the spec's axes the other way round

    @property
    def block(self) -> int:
        """The models that one call of a program takes."""
        return 1

    def outputs(
        self, weights: Tensors, x: Tensor, keys: Tensor | None = None, taps: Tensors | None = None
    ) -> tuple[list[Tensor], Tensors]:
        """Each layer's output, and the weights with their new statistics. It trains if it has a key for each layer.

        `taps` are zeros that are added to outputs, so that their gradients are those of the outputs.
        """
        model, values, after = self.model, self.inputs(x), dict(weights)
        for index, (layer, sources) in enumerate(zip(model.layers, model.sources, strict=True)):
            key = None if keys is None else jax.random.wrap_key_data(keys[index], impl=self.generator)
            call = Call(model.input_shape(index), of_layer(weights, model.owner(index)), key)
            output = self.apply(layer, call, *(values[source] for source in sources))
            if taps and output_of(index) in taps:
                output = output + taps[output_of(index)]
            # Without the barrier, XLA computes an output again inside the next layer, and rounds it otherwise there.
            # A layer that does nothing gets none, so that variants share their programs for inference.
            values[index] = output if output is values[sources[0]] else jax.lax.optimization_barrier(output)
            after |= named(model.owner(index), call.own)
        return [values[index] for index in range(len(model.layers))], after

    def inputs(self, x: Tensor) -> dict[int, Tensor]:
        return self.model.split(x)

    def apply(self, layer: Operation, call: Call, *x: Tensor) -> Tensor:
        return OPERATIONS[layer.kind](layer, call, *x)

    def scores(self, outputs: list[Tensor]) -> Tensor:
        return jnp.concatenate([outputs[head].reshape(len(outputs[head]), -1) for head in self.model.heads], 1)

    def infer(self, weights: Tensors, x: Tensor) -> Tensor:
        return self.scores(self.outputs(weights, x)[0])

    def for_a_block(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, for arrays with a leading axis of models. Here there is one model, which `vmap` would slow."""

        def for_the_one(*arguments: Any) -> Any:
            found = function(*jax.tree.map(lambda array: array[0], arguments))
            return jax.tree.map(lambda array: array[None], found)

        return for_the_one

    def losses(self, scores: Tensor, y: Tensor) -> Tensor:
        spec, task = self.model.loss, self.model.task
        if task == "multiclass":
            targets = optax.smooth_labels(jax.nn.one_hot(y, scores.shape[-1]), spec.label_smoothing)
            each, labels = optax.softmax_cross_entropy(scores, targets)[:, None], y[:, None]
        elif task == "binary":
            targets = y * (1 - spec.label_smoothing) + spec.label_smoothing / 2
            each, labels = optax.sigmoid_binary_cross_entropy(scores, targets), y.astype(jnp.int32)
        elif spec.kind == "huber":
            each = optax.huber_loss(scores, y, delta=spec.delta)
        else:
            each = jnp.abs(scores - y) if spec.kind == "absolute" else optax.squared_error(scores, y)
        return (each * jnp.array(spec.class_weights)[labels] if spec.class_weights else each).mean(-1)

    def step(self, state: State, batch: Batch, keys: Tensor, earlier: Tensor) -> tuple[State, Trace]:
        """The update that follows `earlier` others."""

        def loss_of(trained: Tensors, taps: Tensors) -> tuple[Tensor, Any]:
            outputs, weights = self.outputs(state.weights | trained, batch.x, keys, taps)
            return (self.losses(self.scores(outputs), batch.y) * batch.share).sum(), (outputs, weights)

        trained, taps = self._trained(state.weights), self._taps(len(batch.x))
        (loss, (outputs, weights)), (gradients, deltas) = jax.value_and_grad(loss_of, (0, 1), has_aux=True)(
            trained, taps
        )
        gradients = jax.lax.optimization_barrier(gradients)
        changes, optimizer = self.optimizer(earlier).update(gradients, state.optimizer, trained)
        updated = {name: self.constrained(name, weight - changes[name]) for name, weight in trained.items()}
        return State(weights | updated, optimizer), Trace(outputs, loss, gradients | deltas)

    def optimizer(self, earlier: Tensor) -> optax.GradientTransformation:
        """From gradients to the changes that are subtracted."""
        spec, groups = self.model.optimizer, dict(enumerate(self.model.groups))
        clipping = optax.identity()
        if spec.clip_value:
            clipping = optax.clip(spec.clip_value)
        elif spec.clip_norm:
            clipping = optax.clip_by_global_norm(spec.clip_norm)
        by_group = {place: self._of_a_group(own, earlier) for place, (own, _) in groups.items()}
        places = {name: place for place, (_, names) in groups.items() for name in names}
        return optax.chain(clipping, optax.partition(by_group, places))

    def first_optimizer_state(self, weights: Tensors) -> Any:
        return self.optimizer(0).init(self._trained(weights))

    def rate(self, spec: Optimizer, earlier: Tensor) -> Tensor:
        steps = self.model.schedule_steps
        if spec.schedule is None:
            return spec.learning_rate
        if spec.schedule.kind == "cosine":
            return optax.cosine_decay_schedule(spec.learning_rate, steps, spec.schedule.factor)(earlier)
        staircase = spec.schedule.kind == "step"
        return optax.exponential_decay(spec.learning_rate, steps, spec.schedule.factor, staircase=staircase)(earlier)

    def constrained(self, name: str, weight: Tensor) -> Tensor:
        limit = self.model.optimizer.max_norm
        if limit is None or not is_decayed(name):
            return weight
        incoming = (1,) if self.is_transposed else tuple(range(weight.ndim - 1))
        return weight * (limit / jnp.maximum(jnp.sqrt(jnp.square(weight).sum(incoming, keepdims=True)), limit))

    def _of_a_group(self, spec: Optimizer, earlier: Tensor) -> optax.GradientTransformation:
        rate = self.rate(spec, earlier)
        match spec.kind:
            case "sgd":
                parts = [optax.scale(rate), *([optax.trace(spec.momentum, spec.nesterov)] if spec.momentum else [])]
            case "adam":
                epsilon = spec.epsilon / jnp.sqrt(1 - spec.beta2 ** (earlier + 1.0))
                parts = [optax.scale_by_adam(spec.beta1, spec.beta2, epsilon), optax.scale(rate)]
            case "rmsprop":
                parts = [optax.scale_by_rms(spec.rho, spec.epsilon), optax.scale(rate)]
        decayed = {name: is_decayed(name) for name in self.model.trained}
        if spec.l2:
            parts.insert(0, optax.add_decayed_weights(spec.l2, decayed))
        if spec.weight_decay:
            parts.append(optax.add_decayed_weights(rate * spec.weight_decay, decayed))
        return optax.chain(*parts)

    def _trained(self, weights: Tensors) -> Tensors:
        return {name: weights[name] for name in self.model.trained}

    def _taps(self, rows: int) -> Tensors:
        shapes = {output_of(index): (rows, *self.model.row_shapes[index]) for index in self.model.after_trained}
        return {name: jnp.zeros(shape[::-1] if self.is_transposed else shape) for name, shape in shapes.items()}
