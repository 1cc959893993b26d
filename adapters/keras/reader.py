"""Keras models, read layer by layer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from dropbench.errors import UsageError, brief
from dropbench.network import Activation, Array, BatchNorm, Dense, Dropout
from dropbench.porting.portable import Chain, Original, Portable, refuse, setting

from .files import FUNCTIONS, LAYERS, load_file
from .operations import ATTRIBUTES

MODELS = (keras.Model,)


def _chain_of(model: Any) -> Iterator[Any]:
    """The layers in order, through nested models."""
    if type(model) is keras.Sequential:
        steps = model.layers
    elif type(model).__name__ == "Functional":
        steps = [step for step in model.operations if not isinstance(step, layers.InputLayer)]
        nodes = [node for nodes in model._nodes_by_depth.values() for node in nodes]
        if len(model.inputs) != 1 or len(model.outputs) != 1:
            raise UsageError(f"the model {model.name!r} has several inputs or outputs, which is not supported")
        for step in steps:
            own = [node for node in nodes if node.operation is step]
            if len(own) > 1 or len(own[0].input_tensors) > 1:
                refuse(step.name, f"this {type(step).__name__} is used twice, or joins two values")
    else:
        kind = type(model).__name__
        refuse(model.name, f"it is a {kind}, whose call() cannot be read; use Sequential or the functional API")
    for step in steps:
        yield from _chain_of(step) if isinstance(step, keras.Model) else [step]


def _add_function(chain: Chain, name: str, function: Any) -> None:
    kind: Any = next((kind for kind in FUNCTIONS if function is getattr(keras.activations, kind)), None)
    if isinstance(function, keras.Layer):
        _add_layer(chain, function)
    elif kind is None:
        refuse(name, f"its activation is {getattr(function, '__name__', function)}")
    elif kind.endswith("softmax"):
        chain.end_with(name, kind)
    elif kind != "linear":
        chain.add(name, Activation(kind=kind, slope=0.2) if kind == "leaky_relu" else Activation(kind=kind))


def _dropout(layer: layers.Dropout) -> Dropout:
    shape = (None, None) if layer.noise_shape is None else layer.noise_shape
    if len(shape) == 1:
        refuse(layer.name, "its noise_shape has one axis; give it two")
    shared: list[Any] = [axis for axis, size in zip(("batch", "features"), shape[-2:], strict=True) if size == 1]
    if len(shared) > 1:
        refuse(layer.name, "its noise_shape gives the whole batch one draw")
    return Dropout(rate=setting(layer.rate), shared_along=shared[0] if shared else None)


def _add_layer(chain: Chain, layer: Any) -> None:
    name, kind = layer.name, type(layer).__name__
    if kind not in LAYERS or type(layer) is not getattr(layers, kind):
        refuse(name, f"it is a {kind}")
    if layer.dtype_policy.name != "float32" or getattr(layer, "lora_enabled", False):
        refuse(name, "it is not a plain float32 layer")
    own = {
        role: np.array(variable)
        for role, attribute in ATTRIBUTES.items()
        if (variable := getattr(layer, attribute, None)) is not None
    }
    for key, value in layer.get_config().items():
        if key.endswith(("_regularizer", "_constraint")) and value:
            chain.notes.append(f"the {key} of {name!r} acts only in training, and is not carried over")
    if own and not layer.trainable:
        chain.notes.append(f"{name!r} is frozen, which is not carried over")
    if kind == "Dense":
        chain.add(name, Dense(units=layer.units, bias=layer.use_bias), **own)
    if kind in ("Dense", "Activation"):
        _add_function(chain, name, layer.activation)
    elif kind == "BatchNormalization" and layer.axis in (-1, 1) and not getattr(layer, "renorm", False):
        settings: dict = {"epsilon": setting(layer.epsilon), "momentum": setting(layer.momentum)}
        chain.add(name, BatchNorm(**settings, scale=layer.scale, shift=layer.center), **own)
    elif kind == "Dropout":
        chain.add(name, _dropout(layer))
    elif kind == "LeakyReLU" or (kind == "ReLU" and layer.max_value is None and not layer.threshold):
        slope = setting(layer.negative_slope)
        chain.add(name, Activation(kind="leaky_relu", slope=slope) if slope else Activation(kind="relu"))
    elif kind == "Softmax" and np.ravel(layer.axis).tolist() in ([-1], [1]):
        chain.end_with(name, "softmax")
    elif kind == "Flatten" and layer.data_format != "channels_first":
        chain.flatten = True
    elif kind != "Identity":
        refuse(name, f"it is a {kind} with settings that the others lack")


class KerasModel(Original):
    def __init__(self, model: keras.Model, stuck_off: list[str]) -> None:
        self.model, self.stuck_off = model, stuck_off

    def describe(self) -> Portable:
        steps, chain = list(_chain_of(self.model)), Chain()
        if not self.model.built:
            raise UsageError("the model is not built, so it has no weights; call it once")
        shape = tuple(self.model.inputs[0].shape[1:])
        for layer in steps:
            elementwise = type(layer) is layers.Flatten or (type(layer) is layers.Dropout and not layer.noise_shape)
            _add_layer(chain, layer)
            if len(shape) > 1 and not chain.flatten and not elementwise:
                refuse(layer.name, f"its input has the shape {shape}; flatten it first")
        chain.stuck_off = self.stuck_off
        return chain.portable(shape)

    def outputs(self, x: Array, training: bool = False) -> Array:
        before = [np.array(variable) for variable in self.model.weights]
        # A layer that was called with training=True shows it only when no mode is forced on the model.
        outputs = self.model(x, training=True) if training else self.model(x)
        for variable, array in zip(self.model.weights, before, strict=True):
            variable.assign(array)
        return np.array(outputs)

    def input_gradient(self, x: Array, weights: Array) -> Array:
        given = tf.constant(x)
        with tf.GradientTape() as tape:
            tape.watch(given)
            outputs = self.model(given)
        return tape.gradient(outputs, given, tf.constant(weights)).numpy()


def read(path: Path, weights: Path | None) -> Original:
    model, stuck_off = load_file(path)
    return KerasModel(_with_weights(model, weights), stuck_off)


def wrap(model: keras.Model, weights: Path | None) -> Original:
    if keras.backend.backend() != "tensorflow":
        raise UsageError("a live Keras model must be on TensorFlow; save it as .keras, and give the file")
    return KerasModel(_with_weights(model, weights), [])


def _with_weights(model: keras.Model, weights: Path | None) -> keras.Model:
    if weights:
        model = keras.models.clone_model(model)
        try:
            model.load_weights(weights)
        except Exception as error:
            raise UsageError(f"{weights.name} does not fit the model: {brief(error)}") from None
    return model
