"""Keras models. A file's layers are checked against a list before Keras reads it, so no stored code can run."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf
from keras import layers

from dropbench.errors import UsageError
from dropbench.porting.portable import Chain, Original, Portable, refuse, setting
from dropbench.spec import Activation, Array, BatchNorm, Dense, Dropout

MODELS = (keras.Model,)
CONTAINERS = ("Sequential", "Functional", "Model")
LAYERS = (
    "InputLayer",
    "Dense",
    "Dropout",
    "BatchNormalization",
    "Activation",
    "ReLU",
    "LeakyReLU",
    "Softmax",
    "Flatten",
    "Identity",
)
FUNCTIONS = ("linear", "relu", "leaky_relu", "tanh", "sigmoid", "gelu", "softmax", "log_softmax")
ATTRIBUTES = {
    "weight": "kernel",
    "bias": "bias",
    "scale": "gamma",
    "shift": "beta",
    "mean": "moving_mean",
    "variance": "moving_variance",
}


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
        refuse(
            model.name,
            f"it is a {type(model).__name__}, whose call() cannot be read; use Sequential or the functional API",
        )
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
    extras = [
        key for key, value in layer.get_config().items() if key.endswith(("_regularizer", "_constraint")) and value
    ]
    chain.notes += [f"the {extra} of {name!r} acts only in training, and is not carried over" for extra in extras]
    chain.notes += [f"{name!r} is frozen, which is not carried over"] * (bool(own) and not layer.trainable)
    if kind == "Dense":
        chain.add(name, Dense(units=layer.units, bias=layer.use_bias), **own)
    if kind in ("Dense", "Activation"):
        _add_function(chain, name, layer.activation)
    elif kind == "BatchNormalization" and layer.axis in (-1, 1) and not getattr(layer, "renorm", False):
        settings: dict = {"epsilon": setting(layer.epsilon), "momentum": setting(layer.momentum)}
        chain.add(name, BatchNorm(**settings, scale=layer.scale, shift=layer.center), **own)
    elif kind == "Dropout" and (shared := [size == 1 for size in (None, *(layer.noise_shape or [None]))[-2:]]) != [
        True,
        True,
    ]:
        if layer.noise_shape is not None and len(layer.noise_shape) == 1:
            refuse(name, "its noise_shape has one axis; give it two")
        chain.add(
            name,
            Dropout(rate=setting(layer.rate), shared_along="batch" if shared[0] else "features" if shared[1] else None),
        )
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
    def __init__(self, model: keras.Model) -> None:
        self.model = model

    def describe(self) -> Portable:
        steps, chain = list(_chain_of(self.model)), Chain()
        if not self.model.built:
            raise UsageError("the model is not built, so it has no weights; call it once")
        shape = tuple(self.model.inputs[0].shape[1:])
        for layer in steps:
            elementwise = type(layer).__name__ == "Flatten" or (
                type(layer).__name__ == "Dropout" and not layer.noise_shape
            )
            _add_layer(chain, layer)
            if len(shape) > 1 and not chain.flatten and not elementwise:
                refuse(layer.name, f"its input has the shape {shape}; flatten it first")
        return chain.portable(shape)

    def outputs(self, x: Array, training: bool = False) -> Array:
        before = [np.array(variable) for variable in self.model.weights]
        # A layer called with training=True shows only when the mode is not forced on it, and some only in `predict`.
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


def _check_config(config: dict) -> None:
    kind, settings = config["class_name"], config["config"]
    if kind in CONTAINERS:
        for layer in settings if isinstance(settings, list) else settings["layers"]:
            _check_config(layer)
    elif kind not in LAYERS:
        refuse(settings.get("name", kind), f"it is a {kind}")
    elif (
        isinstance(activation := settings.get("activation", "linear"), dict) and activation.get("class_name") in LAYERS
    ):
        _check_config(activation)
    elif activation not in FUNCTIONS:
        refuse(settings["name"], f"its activation is {activation if isinstance(activation, str) else 'custom code'}")
    if '"__lambda__"' in json.dumps(settings):
        refuse(settings["name"], "it holds code")


def read(path: Path, weights: Path | None) -> Original:
    try:
        if h5py.is_hdf5(path):
            with h5py.File(path, "r") as file:
                if "model_config" not in file.attrs:
                    raise UsageError(
                        "it holds weights at most, and no architecture; give the file that model.save() writes"
                    )
                _check_config(json.loads(file.attrs["model_config"]))
        else:
            with zipfile.ZipFile(path) as archive:
                _check_config(json.loads(archive.read("config.json")))
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"it is truncated, or is not a Keras model: {' '.join(str(error).split())[:300]}") from None
    return wrap(model, weights)


def wrap(model: keras.Model, weights: Path | None) -> Original:
    if keras.backend.backend() != "tensorflow":
        raise UsageError("a live Keras model must be on TensorFlow; save it as .keras, and give the file")
    if weights:
        model = keras.models.clone_model(model)
        try:
            model.load_weights(weights)
        except Exception as error:
            raise UsageError(f"{weights.name} does not fit the model: {' '.join(str(error).split())[:300]}") from None
    return KerasModel(model)
