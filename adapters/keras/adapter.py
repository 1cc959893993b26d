"""Keras on TensorFlow. Where it departs from the spec:

- `L2(l)` adds 2 l w to the gradient, and `weight_decay` reaches biases unless they are excluded.
- `MaxNorm` divides by the norm plus 1e-7, so the constraint here is TensorFlow's `clip_by_norm`.
- `fit` costs tens of milliseconds an epoch, so the steps run in a loop inside one `tf.function`.
"""

from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dropbench.adapter import Adapter, Batch, Trace
from dropbench.errors import UsageError
from dropbench.network import (
    Array,
    BatchNorm,
    Dense,
    Dropout,
    Layer,
    Model,
    Weights,
    index_and_role,
    is_matrix,
    is_trained,
    stack_of,
)

ATTRIBUTES = {
    "weight": "kernel",
    "bias": "bias",
    "scale": "gamma",
    "shift": "beta",
    "mean": "moving_mean",
    "variance": "moving_variance",
}
LOSSES = {
    "binary": partial(keras.losses.binary_crossentropy, from_logits=True),
    "multiclass": partial(keras.losses.sparse_categorical_crossentropy, from_logits=True),
    "regression": keras.losses.mean_squared_error,
}


class StackedDense(keras.layers.Layer):
    def __init__(self, units: int, use_bias: bool, kernel_initializer: str, **kernel: Any) -> None:
        super().__init__()
        self.units, self.use_bias = units, use_bias
        self.kernel_options = {name.removeprefix("kernel_"): option for name, option in kernel.items()}

    def build(self, shape: tuple[int, ...]) -> None:
        self.kernel = self.add_weight((shape[0], shape[-1], self.units), "zeros", **self.kernel_options)
        self.bias = self.add_weight((shape[0], 1, self.units), "zeros") if self.use_bias else None

    def call(self, x: Any) -> Any:
        product = tf.matmul(x, self.kernel)
        return product + self.bias if self.use_bias else product


class StackedBatchNorm(keras.layers.BatchNormalization):
    """Each unit of each model is a channel of its own."""

    def build(self, shape: tuple[int, ...]) -> None:
        super().build((None, shape[0] * shape[-1]))
        self.input_spec = None

    def call(self, x: Any, training: bool | None = None) -> Any:
        models, _, units = x.shape
        channels = tf.reshape(tf.transpose(x, (1, 0, 2)), (-1, models * units))
        return tf.transpose(tf.reshape(super().call(channels, training), (-1, models, units)), (1, 0, 2))


def build_layer(layer: Layer, model: Model, stack: tuple[int, ...], seed: int) -> keras.Layer:
    match layer:
        case Dense():
            l2, limit = model.optimizer.l2, model.optimizer.max_norm
            return (StackedDense if stack else keras.layers.Dense)(
                layer.units,
                use_bias=layer.bias,
                kernel_initializer="zeros",
                kernel_regularizer=keras.regularizers.L2(l2 / 2) if l2 else None,
                kernel_constraint=(lambda kernel: tf.clip_by_norm(kernel.value, limit, axes=[-2])) if limit else None,
            )
        case BatchNorm():
            kind = StackedBatchNorm if stack else keras.layers.BatchNormalization
            return kind(momentum=layer.momentum, epsilon=layer.epsilon, center=layer.shift, scale=layer.scale)
        case Dropout():
            shape = {None: None, "batch": (*stack, 1, None), "features": (*stack, None, 1)}[layer.shared_along]
            return keras.layers.Dropout(layer.rate, noise_shape=shape, seed=seed)
        case _ if layer.kind == "leaky_relu":
            return keras.layers.LeakyReLU(layer.slope)
        case _:
            return keras.layers.Activation(layer.kind)


def build_optimizer(model: Model, trained: dict[str, keras.Variable]) -> keras.Optimizer:
    spec, rate = model.optimizer, build_schedule(model)
    decay = {"weight_decay": spec.weight_decay or None}
    match spec.kind:
        case "sgd":
            optimizer = keras.optimizers.SGD(rate, spec.momentum, spec.nesterov, **decay)
        case "adam":
            optimizer = keras.optimizers.Adam(rate, spec.beta1, spec.beta2, spec.epsilon, **decay)
        case "rmsprop":
            optimizer = keras.optimizers.RMSprop(rate, spec.rho, epsilon=spec.epsilon, **decay)
    optimizer.exclude_from_weight_decay([variable for name, variable in trained.items() if not is_matrix(name)])
    optimizer.build(list(trained.values()))
    return optimizer


def build_schedule(model: Model) -> Any:
    rate, schedule, steps = model.optimizer.learning_rate, model.optimizer.schedule, model.schedule_steps
    if schedule is None:
        return rate
    if schedule.kind == "cosine":
        return keras.optimizers.schedules.CosineDecay(rate, steps, alpha=schedule.factor)
    return keras.optimizers.schedules.ExponentialDecay(rate, steps, schedule.factor, staircase=schedule.kind == "step")


class KerasAdapter(Adapter):
    stacks = True
    packages = ("keras", "tensorflow")
    device = "cpu"

    @classmethod
    def use_device(cls, device: str) -> None:
        if device == "cpu":
            tf.config.set_visible_devices([], "GPU")
        elif not tf.config.list_physical_devices("GPU"):
            raise UsageError("this build of TensorFlow sees no GPU; leave out --device, or install a CUDA build")
        cls.device = device
        for gpu in tf.config.get_visible_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)  # or the first worker takes all its memory
        tf.config.experimental.enable_tensor_float_32_execution(False)
        tf.config.threading.set_intra_op_parallelism_threads(1)
        # -1 runs operations in the caller's thread, which saves a hand-over at each call. TensorFlow 2.22 refuses it.
        older = tuple(map(int, tf.__version__.split(".")[:2])) < (2, 22)
        tf.config.threading.set_inter_op_parallelism_threads(-1 if older else 1)
        # These passes rewrite the loop and the traced step differently, so that their roundings would part.
        tf.config.optimizer.set_experimental_options({"remapping": False, "arithmetic_optimization": False})

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        self.model, self.shapes = model, {name: array.shape for name, array in weights.items()}
        self.stack = stack_of(weights)
        seeds = np.random.default_rng(seed).integers(2**31, size=len(model.layers)).tolist()
        self.layers = [
            build_layer(layer, model, self.stack, own) for layer, own in zip(model.layers, seeds, strict=True)
        ]
        for layer, width in zip(self.layers, model.widths, strict=False):
            if not layer.built:
                layer.build((*self.stack, None, width))
        self.variables = {}
        for name, array in weights.items():
            index, role = index_and_role(name)
            variable = self.variables[name] = getattr(self.layers[index], ATTRIBUTES[role])
            variable.assign(array.reshape(variable.shape))
        self.trained = {name: variable for name, variable in self.variables.items() if is_trained(name)}
        self.optimizer = build_optimizer(model, self.trained)
        self.graphs: dict[str, Any] = {}
        self.compiled_step = tf.function(self._step, input_signature=self._signature(()), autograph=False)

    def weights(self) -> Weights:
        return {name: self._in_spec_layout(name, variable) for name, variable in self.variables.items()}

    def step(self, batch: Batch) -> Trace:
        outputs, loss, gradients = self.compiled_step(*batch)
        named = {name: self._in_spec_layout(name, value) for name, value in zip(self.trained, gradients, strict=True)}
        return Trace([output.numpy() for output in outputs], loss.numpy(), named)

    def train(self, batches: Batch) -> None:
        self._run(self._loop, (None,), *batches).numpy()
        if self.device == "cuda":
            tf.test.experimental.sync_devices()

    def forward(self, x: Array) -> list[Array]:
        return [output.numpy() for output in self._run(self._inference, (), x)]

    def predict(self, x: Array) -> Array:
        return self._run(self._inference, (), x)[-1].numpy()

    def _inference(self, x: Any) -> list[Any]:
        return self._outputs(x, training=False)

    def _outputs(self, x: Any, training: bool) -> list[Any]:
        return [x := layer(x, training=training) for layer in self.layers]

    def _losses(self, scores: Any, y: Any) -> Any:
        return LOSSES[self.model.task](y, scores)

    def _step(self, x: Any, y: Any, share: Any) -> tuple[list[Any], Any, list[Any]]:
        variables = list(self.trained.values())
        with tf.GradientTape() as tape:
            outputs = self._outputs(x, training=True)
            losses = self._losses(outputs[-1], y)
        gradients = _gradients(tape, losses, variables, share)
        self._update(gradients, variables)
        return outputs, tf.reduce_sum(losses * share, -1), gradients

    def _update(self, gradients: list[Any], variables: list[keras.Variable]) -> None:
        if self.model.optimizer.l2:
            with tf.GradientTape() as tape:
                penalties = [penalty for layer in self.layers for penalty in layer.losses]
            gradients = list(map(tf.add, gradients, _gradients(tape, penalties, variables)))
        self.optimizer.apply(gradients, variables)

    def _loop(self, x: Any, y: Any, share: Any) -> Any:
        def take_step(index: Any) -> Any:
            self.compiled_step(x[index], y[index], share[index])
            return [index + 1]

        steps = tf.shape(x)[0]
        return tf.while_loop(lambda index: index < steps, take_step, [0], parallel_iterations=1)[0]

    def _signature(self, steps: tuple[None, ...]) -> list[tf.TensorSpec]:
        rows = (*steps, *self.stack, None)
        y = tf.TensorSpec(rows, tf.int64) if self.model.task == "multiclass" else tf.TensorSpec((*rows, 1))
        return [tf.TensorSpec((*rows, self.model.inputs)), y, tf.TensorSpec(rows)]

    def _run(self, method: Any, steps: tuple[None, ...], *arrays: Array) -> Any:
        """Run a method as a graph, which is built on first use."""
        if method.__name__ not in self.graphs:
            signature = self._signature(steps)[: len(arrays)]
            self.graphs[method.__name__] = tf.function(method, autograph=False).get_concrete_function(*signature)
        return self.graphs[method.__name__](*map(tf.constant, arrays))

    def _in_spec_layout(self, name: str, tensor: Any) -> Array:
        return tensor.numpy().reshape(self.shapes[name])


def _gradients(tape: tf.GradientTape, target: Any, variables: list[keras.Variable], weights: Any = None) -> list[Any]:
    # At rate 1, and for a bias under L2, no path leads back to the variable.
    return tape.gradient(target, [variable.value for variable in variables], weights, unconnected_gradients="zero")
