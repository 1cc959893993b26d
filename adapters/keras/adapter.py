"""Keras on TensorFlow. Where it departs from the spec:

- `L2(l)` adds 2 l w to the gradient, and `weight_decay` reaches biases unless they are excluded.
- `MaxNorm` divides by the norm plus 1e-7, so the constraint here is TensorFlow's `clip_by_norm`.
- `fit` costs tens of milliseconds an epoch, so the steps run in a loop inside one `tf.function`.
"""

import math
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dropbench.adapter import Adapter, Batch, Trace, each_step
from dropbench.errors import UsageError
from dropbench.network import Array, Model, Optimizer, Weights, is_decayed, output_of, stack_of
from dropbench.network.operations.convolution import Convolving

from ..code import Site
from .kernels import safe_gradients
from .operations import ATTRIBUTES, NAMES, TABLE
from .stacks import stacked_layer


class Network:
    """The model's layers, from the table, on a copy of these weights. It takes tensors, symbolic ones too."""

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        self.model, self.stack = model, stack_of(weights)
        self.layers: list[Any] = []
        self.calls: list[Any] = []
        self.variables: dict[str, keras.Variable] = {}
        seeds = np.random.default_rng(seed).integers(2**31, size=len(model.layers)).tolist()
        for index, layer in enumerate(model.layers):
            code = TABLE.code(layer, site := Site.of(model, index, seeds[index]))
            own, call = code.built(site, NAMES)
            if layer.shares:
                own = self.layers[model.owner(index)]
            elif self.stack:
                own = stacked_layer(layer, site.shape, self.stack[0], seeds[index]) or own
            self.layers.append(own)
            self.calls.append(call)
            if not layer.shares and (roles := model.weight_shapes(index)):
                *space, last = TABLE.in_own_layout(layer, site)[1].shape
                padded_first = isinstance(layer, Convolving)
                self._build(own, (*self.stack, None, *([None] * len(space) if padded_first else space), last))
                for role in roles:
                    self.variables[f"{index}.{role}"] = getattr(own, code.attributes.get(role) or ATTRIBUTES[role])
        for name, variable in self.variables.items():
            variable.assign(weights[name].reshape(variable.shape))

    def outputs(self, x: Any, training: bool | None) -> list[Any]:
        """Each layer's output."""
        values, is_chain = {-1: x}, self.model.is_chain
        for place, span in self.model.columns.items() if self.model.parts else ():
            values[place] = keras.ops.reshape(x[:, span], (-1, *self.model.row_shapes[place]))
        for index, (call, layer, sources) in enumerate(zip(self.calls, self.layers, self.model.sources, strict=True)):
            output = call(layer and partial(layer, training=training), *(values[source] for source in sources))
            # A layer may return its very input, whose gradient is another.
            values[index] = tf.identity(output) if tf.is_tensor(output) and not is_chain else output
        return [values[index] for index in range(len(self.layers))]

    def scores(self, outputs: list[Any]) -> Any:
        heads = self.model.heads
        if len(heads) == len(self.model.row_shapes[heads[0]]) == 1:
            return outputs[heads[0]]
        flat = [keras.ops.reshape(outputs[head], (-1, math.prod(self.model.row_shapes[head]))) for head in heads]
        return keras.ops.concatenate(flat, 1)

    def in_spec_layout(self, name: str, tensor: Any) -> Array:
        return tensor.numpy().reshape(*self.stack, *self.model.shapes[name])

    @staticmethod
    def _build(layer: keras.Layer, shape: tuple[int | None, ...]) -> None:
        if hasattr(layer, "kernel_initializer"):  # drawing weights that are then replaced takes time
            layer.kernel_initializer = keras.initializers.Zeros()
        layer.build(shape)


def row_losses(model: Model, scores: Any, y: Any) -> Any:
    spec, losses = model.loss, keras.losses
    scores = tf.identity(scores)  # or Keras would look behind a last sigmoid or softmax for the raw scores
    if model.task == "binary":
        rows = losses.binary_crossentropy(y, scores, from_logits=True, label_smoothing=spec.label_smoothing)
    elif model.task == "multiclass" and spec.label_smoothing:
        targets = tf.one_hot(y, scores.shape[-1])
        rows = losses.categorical_crossentropy(targets, scores, from_logits=True, label_smoothing=spec.label_smoothing)
    elif model.task == "multiclass":
        rows = losses.sparse_categorical_crossentropy(y, scores, from_logits=True)
    elif spec.kind == "huber":
        rows = losses.huber(y, scores, spec.delta)
    else:
        rows = (losses.mean_absolute_error if spec.kind == "absolute" else losses.mean_squared_error)(y, scores)
    if spec.class_weights:
        return rows * tf.gather(spec.class_weights, tf.reshape(tf.cast(y, tf.int32), tf.shape(rows)))
    return rows


def build_optimizer(spec: Optimizer, schedule_steps: int, trained: dict[str, keras.Variable]) -> keras.Optimizer:
    """For one group. It also gives the variables their L2 penalty."""
    for variable in (variable for name, variable in trained.items() if is_decayed(name)):
        variable.regularizer = keras.regularizers.L2(spec.l2 / 2) if spec.l2 else None
    rate, decay = build_schedule(spec, schedule_steps), {"weight_decay": spec.weight_decay or None}
    match spec.kind:
        case "sgd":
            optimizer = keras.optimizers.SGD(rate, spec.momentum, spec.nesterov, **decay)
        case "adam":
            optimizer = keras.optimizers.Adam(rate, spec.beta1, spec.beta2, spec.epsilon, **decay)
        case "rmsprop":
            optimizer = keras.optimizers.RMSprop(rate, spec.rho, epsilon=spec.epsilon, **decay)
    optimizer.exclude_from_weight_decay([variable for name, variable in trained.items() if not is_decayed(name)])
    optimizer.build(list(trained.values()))
    return optimizer


def limit_norms(network: Network) -> None:
    """Each unit's or filter's incoming weights, to the model's max-norm."""
    model = network.model

    def limited(kernel: keras.Variable, units: int) -> Any:
        matrix = tf.reshape(kernel.value, (*network.stack, -1, units))
        return tf.reshape(tf.clip_by_norm(matrix, model.optimizer.max_norm, axes=[-2]), kernel.shape)

    for name in filter(is_decayed, model.trained if model.optimizer.max_norm else ()):
        network.variables[name].constraint = partial(limited, units=model.shapes[name][-1])


def build_schedule(spec: Optimizer, steps: int) -> Any:
    rate, schedule = spec.learning_rate, spec.schedule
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
        self.model, self.network = model, Network(model, weights, seed)
        self.layers, self.stack = self.network.layers, self.network.stack
        self.trained = {name: self.network.variables[name] for name in model.trained}
        self.optimizers = [
            (build_optimizer(spec, model.schedule_steps, {name: self.trained[name] for name in names}), names)
            for spec, names in model.groups
        ]
        limit_norms(self.network)
        self.graphs: dict[str, Any] = {}
        self.compiled_step = tf.function(self._step, input_signature=self._signature(()), autograph=False)

    def weights(self) -> Weights:
        return {name: self.network.in_spec_layout(name, each) for name, each in self.network.variables.items()}

    def step(self, batch: Batch) -> Trace:
        outputs, loss, gradients, deltas = self.compiled_step(*batch)
        named = {name: self.network.in_spec_layout(name, value) for name, value in gradients.items()}
        named |= {
            output_of(index): delta.numpy() for index, delta in zip(self.model.after_trained, deltas, strict=True)
        }
        return Trace([output.numpy() for output in outputs], loss.numpy(), named)

    def train(self, batches: Batch) -> None:
        if self.model.is_chain:
            self._run(self._loop, (None,), *batches).numpy()
        else:  # where branches join, a loop adds gradients in another order than the traced step, and rounds otherwise
            for batch in each_step(batches):
                self.compiled_step(*batch)
        if self.device == "cuda":
            tf.test.experimental.sync_devices()

    def forward(self, x: Array) -> list[Array]:
        return [output.numpy() for output in self._run(self._inference, (), x)[:-1]]

    def predict(self, x: Array) -> Array:
        return self._run(self._inference, (), x)[-1].numpy()

    def _inference(self, x: Any) -> list[Any]:
        outputs = self._outputs(x, training=False)
        return [*outputs, self.network.scores(outputs)]

    def _outputs(self, x: Any, training: bool) -> list[Any]:
        return self.network.outputs(x, training)

    def _losses(self, scores: Any, y: Any) -> Any:
        return row_losses(self.model, scores, y)

    def _step(self, x: Any, y: Any, share: Any) -> tuple[list[Any], Any, dict[str, Any], list[Any]]:
        with tf.GradientTape() as tape:
            outputs = self._outputs(x, training=True)
            losses = self._losses(self.network.scores(outputs), y)
        sources = [variable.value for variable in self.trained.values()]
        sources += [outputs[index] for index in self.model.after_trained]
        # At rate 1, no path leads back. An embedding's gradient comes as slices.
        with safe_gradients():
            found = list(map(tf.convert_to_tensor, tape.gradient(losses, sources, share, unconnected_gradients="zero")))
        gradients = dict(zip(self.trained, found, strict=False))
        self._update(gradients)
        return outputs, tf.reduce_sum(losses * share, -1), gradients, found[len(gradients) :]

    def _update(self, of_loss: dict[str, Any]) -> None:
        spec, values = self.model.optimizer, list(of_loss.values())
        if spec.clip_value:  # the optimizer's own clipping would include the L2 penalty, and only its own group
            values = [tf.clip_by_value(each, -spec.clip_value, spec.clip_value) for each in values]
        if spec.clip_norm:
            values = tf.clip_by_global_norm(values, spec.clip_norm)[0]
        gradients = dict(zip(of_loss, values, strict=True))
        for name, variable in self.trained.items():
            if variable.regularizer:
                with tf.GradientTape() as tape:
                    penalty = variable.regularizer(variable)
                gradients[name] += tape.gradient(penalty, variable.value)
        for optimizer, names in self.optimizers:
            optimizer.apply([gradients[name] for name in names], [self.trained[name] for name in names])

    def _loop(self, x: Any, y: Any, share: Any) -> Any:
        def take_step(index: Any) -> Any:
            self.compiled_step(x[index], y[index], share[index])
            return [index + 1]

        steps = tf.shape(x)[0]
        return tf.while_loop(lambda index: index < steps, take_step, [0], parallel_iterations=1)[0]

    def _signature(self, steps: tuple[None, ...]) -> list[tf.TensorSpec]:
        rows = (*steps, *self.stack, None)
        y = (
            tf.TensorSpec(rows, tf.int64)
            if self.model.task == "multiclass"
            else tf.TensorSpec((*rows, self.model.widths[-1]))
        )
        return [tf.TensorSpec((*rows, self.model.inputs)), y, tf.TensorSpec(rows)]

    def _run(self, method: Any, steps: tuple[None, ...], *arrays: Array) -> Any:
        """Run a method as a graph, which is built on first use."""
        if method.__name__ not in self.graphs:
            signature = self._signature(steps)[: len(arrays)]
            self.graphs[method.__name__] = tf.function(method, autograph=False).get_concrete_function(*signature)
        return self.graphs[method.__name__](*map(tf.constant, arrays))
