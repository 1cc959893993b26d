"""A stored architecture, copied from a list of what is understood before Keras sees it. So no stored code can run."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from dropbench.errors import UsageError
from dropbench.porting.portable import Remark, check_size

from .calls import SEE_THROUGH
from .operations.table import READERS
from .recorder import with_article

SEQUENTIAL, FUNCTIONAL = "Sequential", "Functional"
CONTAINERS = {"Sequential": SEQUENTIAL, "Functional": FUNCTIONAL, "Model": FUNCTIONAL}
# The families of Keras's layers that only compute. Others run stored code, or open files that the model names.
FAMILIES = (
    *("activations", "attention", "convolutional", "merging", "normalization", "pooling", "regularization"),
    *("reshaping", "rnn", "core.dense", "core.einsum_dense", "core.embedding", "core.identity", "core.input_layer"),
    *("core.masking", "preprocessing.image_preprocessing", "preprocessing.normalization", "preprocessing.rescaling"),
)
OWN_PACKAGES = ("keras", "tf_keras", "tensorflow")
ACTIVATIONS = vars(keras.activations).keys() - {"get", "serialize", "deserialize"}
# With those of tf.nn. In an old file, any other name is that of its author's own function.
ACTIVATIONS_OF_KERAS_2 = (
    *("linear", "relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "swish", "silu", "mish", "tanh", "sigmoid"),
    *("softplus", "softsign", "exponential", "softmax", "log_softmax"),
)
ACTIVATION_NAMES = {"softmax_v2": "softmax", "log_softmax_v2": "log_softmax"}  # as those of tf.nn are stored
# What Keras 2 stored for arithmetic between layers, as TFOpLambda and as TensorFlowOpLayer.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("__operators__.add", "math.add", "AddV2", "Add"), tf.add),
    **dict.fromkeys(("math.subtract", "Sub"), tf.subtract),
    **dict.fromkeys(("math.multiply", "Mul"), tf.multiply),
    **dict.fromkeys(("math.truediv", "math.divide", "RealDiv"), tf.divide),
    **dict.fromkeys(("nn.relu", "Relu"), tf.nn.relu),
    **dict.fromkeys(("nn.relu6", "Relu6"), tf.nn.relu6),
    "nn.bias_add": tf.nn.bias_add,
    **dict.fromkeys(("math.sigmoid", "Sigmoid"), tf.sigmoid),
    **dict.fromkeys(("math.tanh", "Tanh"), tf.tanh),
    **dict.fromkeys(("nn.softmax", "Softmax"), tf.nn.softmax),
    **{"concat": tf.concat, "reshape": tf.reshape, "cast": tf.cast, "expand_dims": tf.expand_dims},
    **{"math.reduce_mean": tf.reduce_mean, "math.reduce_max": tf.reduce_max, "nn.leaky_relu": tf.nn.leaky_relu},
}
WRAPPED_FUNCTIONS = ("TFOpLambda", "TensorFlowOpLayer")
# Settings of Keras 2 that chose an implementation, repeated what the input says, or were taken and then ignored.
DROPPED = (
    *("implementation", "fused", "rng_type", "input_length", "input_dtype", "input_shape", "input_dim"),
    *("kernel_initializer", "kernel_regularizer", "kernel_constraint"),
)
AT_REST = (("groups", 1), ("time_major", False))  # settings that Keras 3 lacks, where they do nothing
OF_ANY_LAYER = ("name", "inbound_nodes", "build_config", "shared_object_id")  # besides its settings
GIVE_THE_CODE = "give the model as file.py:name, and this file with --weights"


def hard_sigmoid_of_keras_2(x: Any) -> Any:
    """Keras 3 changed the slope to 1/6."""
    return keras.ops.clip(x * 0.2 + 0.5, 0, 1)


def _is_plain(value: Any) -> bool:
    """Whether it holds only data, and nothing that Keras would look up by name."""
    if isinstance(value, dict):
        data = (None, "__tuple__", "__keras_tensor__", "__tensor__", "__numpy__", "__slice__", "__ellipsis__")
        return value.get("class_name") in data and all(map(_is_plain, value.values()))
    return all(map(_is_plain, value)) if isinstance(value, list) else True


class Vetting:
    """Copies the configs of one file. What cannot be copied is collected, to be refused all at once."""

    def __init__(self, version: str, backend: str) -> None:
        self.keras_2, self.theano = version.startswith("2."), backend == "theano"
        self.standalone = bool(re.fullmatch(r"2\.[0-3]\.\d+", version))  # not yet TensorFlow's own
        self.obstacles: dict[str, str] = {}  # by layer
        self.unknown: dict[str, str] = {}  # layers that can run, but have no formula here
        self.extras: list[Remark] = []
        self.count = 0

    def vetted(self, config: dict) -> dict:
        copied = self.copy(config)
        check_size(layers=self.count)
        if self.obstacles:
            listed = (Remark(layer=name, what=what) for name, what in (self.obstacles | self.unknown).items())
            raise UsageError("it cannot be run from its file:" + "".join(f"\n  {each}" for each in listed))
        return copied

    def copy(self, config: dict) -> dict:
        kind, settings = config["class_name"], config["config"]
        if isinstance(settings, list):  # a Sequential, up to Keras 2.2.2
            settings = {"layers": settings}
        name, module = settings.get("name", kind), config.get("module", "keras") or ""
        kept = {key: config[key] for key in OF_ANY_LAYER if key in config}
        own_class = getattr(keras.layers, kind, None)
        family = getattr(own_class, "__module__", "").removeprefix("keras.src.layers.")
        copied, self.count = None, self.count + 1
        if not _is_plain(kept):
            self.obstacles[name] = "it is called with stored code"
        elif module.partition(".")[0] not in OWN_PACKAGES:
            self.obstacles[name] = f"its class {kind} is not in the file; {GIVE_THE_CODE}"
        elif kind in CONTAINERS:
            copied = self._container(name, CONTAINERS[kind], settings)
        elif kind in WRAPPED_FUNCTIONS:
            copied = self._function(name, kind, settings)
        elif operation := self._operation(config):
            copied = operation.__module__, kind, self._settings(name, settings)
        elif self.theano and family.startswith("convolutional"):
            self.obstacles[name] = "it is a convolution of Theano, which flips its kernel and pads in its own way"
        elif family.startswith(FAMILIES):
            if own_class not in (*READERS, *SEE_THROUGH, keras.layers.InputLayer):
                self.unknown[name] = f"it is {with_article(kind)}"
            if self.standalone and kind == "BatchNormalization" and not settings.get("trainable", True):
                what = "it is frozen, and so keeps to its running statistics, where Keras up to 2.3 took the batch's"
                self.extras.append(Remark(layer=name, what=what, in_training=True))
            upgraded = self._upgraded(own_class, settings) if self.keras_2 else settings
            copied = "keras.layers", kind, self._settings(name, upgraded)
        elif kind == "Lambda":
            self.obstacles[name] = f"it is a Lambda, and code in a file is never run; {GIVE_THE_CODE}"
        elif own_class:
            self.obstacles[name] = f"it is {with_article(kind)}"
        else:
            self.obstacles[name] = f"its class {kind} is not in the file; {GIVE_THE_CODE}"
        return kept | dict(zip(("module", "class_name", "config"), copied, strict=True)) if copied else {}

    def _container(self, name: str, kind: str, settings: dict) -> tuple[str, str, dict]:
        own = self._settings(name, {key: value for key, value in settings.items() if key != "layers"})
        module = "keras" if kind == SEQUENTIAL else "keras.src.models.functional"
        return module, kind, own | {"layers": list(map(self.copy, settings["layers"]))}

    def _function(self, name: str, kind: str, settings: dict) -> tuple[str, str, dict]:
        function = settings.get("function") or settings["node_def"]["op"]
        if function not in FUNCTIONS or not self.keras_2:
            self.obstacles[name] = f"it is TensorFlow's {function}"
        return "", kind, {"name": name, "function": function, "constants": settings.get("constants", {})}

    def _operation(self, config: dict) -> type | None:
        """The class of one of `keras.ops`. An HDF5 file does not say where it is from, but only layers can train."""
        if self.keras_2 or not ("ops" in config.get("module", "ops") and "trainable" not in config["config"]):
            return None
        found = (getattr(module, config["class_name"], None) for module in (keras.src.ops.numpy, keras.src.ops.nn))
        known = (*found, keras.src.ops.core.Cast if config["class_name"] == "Cast" else None)
        return next((kind for kind in known if isinstance(kind, type) and issubclass(kind, keras.Operation)), None)

    def _settings(self, name: str, settings: dict) -> dict:
        copied = {}
        for key, value in settings.items():
            if key.endswith(("_regularizer", "_constraint")):
                copied[key] = value and self._rule(name, key, value)
            elif key.endswith("_initializer"):
                copied[key] = "zeros"
            elif key.endswith("activation") and value:
                copied[key] = self._activation(name, value)
            elif key == "dtype" and isinstance(value, dict):
                copied[key] = str(value["config"]["name"])
            elif key in ("layer", "backward_layer", "cell") and value:
                copied[key] = self.copy(value)
            elif _is_plain(value):
                copied[key] = value
            else:
                self.obstacles[name] = f"its {key} is code, which is never run from a file; {GIVE_THE_CODE}"
        return copied

    def _rule(self, name: str, key: str, stored: str | dict) -> dict | None:
        """A regularizer or a constraint. It acts only in training, so the model runs without one of its own."""
        module = keras.regularizers if key.endswith("_regularizer") else keras.constraints
        kind, settings = (stored["class_name"], stored["config"]) if isinstance(stored, dict) else (stored, {})
        if isinstance(getattr(module, kind, None), type) and _is_plain(settings):
            return {"module": module.__name__, "class_name": kind, "config": settings}
        self.extras.append(Remark(layer=name, what=f"its {key} is the model's own code", in_training=True))
        return None

    def _activation(self, name: str, stored: str | dict) -> Any:
        if isinstance(stored, dict) and stored["class_name"] not in ("function", "__lambda__"):
            return self.copy(stored)
        function = stored if isinstance(stored, str) else stored["config"]
        if isinstance(function, str):
            function = ACTIVATION_NAMES.get(function, function)
            if self.keras_2 and function == "hard_sigmoid":
                return hard_sigmoid_of_keras_2
            if function in (ACTIVATIONS_OF_KERAS_2 if self.keras_2 else ACTIVATIONS):
                return function
        what = function if isinstance(function, str) else "a lambda"
        self.obstacles[name] = f"its activation, {what}, is the model's own code; {GIVE_THE_CODE}"
        return "linear"

    def _upgraded(self, kind: Any, stored: dict) -> dict:
        """A layer's settings from Keras 2 in Keras 3's terms. Any that is left over makes Keras refuse the layer."""
        settings, known = dict(stored), inspect.signature(kind.__init__).parameters
        if kind is keras.layers.InputLayer:
            settings["batch_shape"] = settings.pop("batch_input_shape")
        elif kind is keras.layers.LeakyReLU:
            settings["negative_slope"] = settings.pop("alpha")
        elif kind is keras.layers.BatchNormalization and isinstance(settings["axis"], list):
            settings["axis"] = settings["axis"][0] if len(settings["axis"]) == 1 else settings["axis"]
        for key, value in stored.items():
            if isinstance(value, dict) and value.get("type") == "ndarray":
                settings[key] = value["value"]
            if key not in known and (value is None or key in DROPPED or (key, value) in AT_REST):
                settings.pop(key, None)
        return settings
