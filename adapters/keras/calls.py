"""What a real call of a model does, step by step. Nothing here computes, draws or changes a value.

A layer in the table is one step. Any other code shows as the functions and TensorFlow operations that it runs.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from .operations.table import READERS, Call

# Functions that TensorFlow composes of several operations, with the names that the table knows them by.
FUNCTIONS = {
    **{(tf.nn, name): name for name in ("gelu", "silu", "softmax", "log_softmax", "dropout")},
    **{(keras.src.backend.nn, name): name for name in ("elu", "hard_sigmoid", "hard_silu")},
    (keras.src.backend.numpy, "add"): "add",  # which takes one row for a bias
    (tf.nn, "swish"): "silu",
    (keras.src.backend.random, "dropout"): "dropout",
}
# Keras's own layers that only call something else.
SEE_THROUGH = (
    keras.layers.Activation,
    keras.layers.ELU,
    keras.layers.LeakyReLU,
    keras.layers.Identity,
    keras.layers.Lambda,
)
# What a subclass of one of Keras's layers may define, and still leave that layer's formula as it is.
HARMLESS = re.compile(r"__.*|_abc_impl|call|build|(get|from)_config|compute_(output_shape|output_spec|mask)")


def _stock_class(layer: Any) -> type | None:
    """The class in the table whose formula `super().call` runs."""
    for base in type(layer).__mro__:
        if base.__module__.startswith("keras."):
            return base if base in READERS else None
        if any(hasattr(base.__mro__[1], name) and not HARMLESS.fullmatch(name) for name in vars(base)):
            return None
    return None


def _is_opaque(operation: Any) -> bool:
    """Whether it is a layer that is better named than looked into."""
    if not isinstance(operation, keras.Layer) or isinstance(operation, keras.Model) or type(operation) in SEE_THROUGH:
        return False
    if _stock_class(operation):
        return False
    own_weights = operation._trainable_variables or operation._non_trainable_variables
    return bool(own_weights) or _is_stock(operation)


def _is_stock(operation: Any) -> bool:
    return type(operation).__module__.startswith("keras.")


def _tensors(values: Any) -> list[Any]:
    return [each for each in keras.tree.flatten(values) if isinstance(each, tf.Tensor)]


class Taps:
    def __init__(self, model: keras.Layer, without: Collection[keras.Layer]) -> None:
        self.model, self.without = model, without
        self.calls: list[Call] = []
        self.given: Any = None  # the model's inputs, once Keras has converted them
        self.training = False
        self.layers: dict[int, tuple[str, Any]] = {}  # each that was called, with its name, by its id
        self._scopes: list[tuple[Any, str]] = []  # the operations under way, with what their steps are called
        self._open: Call | None = None  # a step under way, whose inner workings do not count
        self._functions: dict[Any, Any] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        stock = (kind for kind in READERS if isinstance(kind, type))
        owners = {next(base for base in kind.__mro__ if "call" in vars(base)) for kind in stock}
        with ExitStack() as stack:
            tapped = _method(self._operation, keras.Operation.__call__)
            stack.enter_context(patch.object(keras.Operation, "__call__", tapped))
            for owner in owners:
                stack.enter_context(patch.object(owner, "call", _method(self._formula, vars(owner)["call"])))
            for (module, name), kind in FUNCTIONS.items():
                function = getattr(module, name)
                self._functions[function] = wraps(function)(partial(self._function, kind, function))
                stack.enter_context(patch.object(module, name, self._functions[function]))
            op_callbacks.add_op_callback(self._primitive)
            stack.callback(op_callbacks.remove_op_callback, self._primitive)
            yield

    @property
    def _name(self) -> str:
        return self._scopes[-1][1] if self._scopes else "{}"

    def _operation(self, real: Callable[..., Any], operation: Any, *arguments: Any, **options: Any) -> Any:
        """Any layer, model or function of `keras.ops` that is called."""
        if self._open or not tf.executing_eagerly() or keras.src.backend.any_symbolic_tensors(arguments, options):
            return real(operation, *arguments, **options)
        if operation is self.model and self.given is None:
            self.given = arguments[0] if len(arguments) == 1 else list(arguments)
            self.training = bool(operation._get_call_context().get_value("training"))
        if operation in self.without:
            return arguments[0]
        name = self._name_of(operation)
        if isinstance(operation, keras.Layer):
            self.layers[id(operation)] = name, operation
        if _is_opaque(operation):
            call = Call(type(operation), name, _tensors([arguments, options]), {}, operation)
            return self._step(call, partial(real, operation, *arguments, **options))
        self._scopes.append((operation, self._names_within(operation, name)))
        try:
            with self._activation_tapped(operation):
                return real(operation, *arguments, **options)
        finally:
            self._scopes.pop()

    def _names_within(self, operation: Any, name: str) -> str:
        if operation is self.model or (isinstance(operation, keras.Model) and _is_stock(operation)):
            return "{}"
        holds_layers = isinstance(operation, keras.Layer) and any(operation._flatten_layers(False, False))
        return f"{name}_{{}}" if holds_layers and not _stock_class(operation) else name

    def _name_of(self, operation: Any) -> str:
        """A name that Keras made up gives way to that of the attribute under which a user's class keeps the layer."""
        holder = self._scopes[-1][0] if self._scopes else None
        if holder is None or type(holder).__module__.startswith(("keras.", "dropbench.")):
            return operation.name
        made_up = re.sub(r"_\d+$", "", operation.name).replace("_", "") == type(operation).__name__.lower()
        attributes = (key for key, value in vars(holder).items() if value is operation)
        attribute = next(attributes, None) if made_up else None
        return self._name.replace("{}", attribute) if attribute else operation.name

    @contextmanager
    def _activation_tapped(self, layer: Any) -> Iterator[None]:
        """A layer's step ends where its activation begins, so that the value between them is seen."""
        real = vars(layer).get("activation")
        # A user's class may keep a layer under this name, and do more with it than call it.
        if not callable(real) or (isinstance(real, keras.Layer) and not _stock_class(layer)):
            yield
            return

        def activation(x: Any, *arguments: Any, **options: Any) -> Any:
            if self._open and self._open.layer is layer:
                self._close(x)
                self._scopes[-1] = layer, f"{self._name}_{{}}"
            function = self._functions.get(real, real) if inspect.isfunction(real) else real
            return function(x, *arguments, **options)

        vars(layer)["activation"] = activation
        try:
            yield
        finally:
            vars(layer)["activation"] = real

    def _formula(self, real: Callable[..., Any], layer: Any, *arguments: Any, **options: Any) -> Any:
        """The `call` of a layer in the table, which a subclass may reach through super()."""
        run, kind = partial(real, layer, *arguments, **options), _stock_class(layer)
        if self._open or not kind or not tf.executing_eagerly():
            return run()
        given = _signature(real).bind(layer, *arguments, **options).arguments
        inputs = keras.tree.flatten(list(given.values())[1])
        statistics = {id(variable): np.array(variable) for variable in _statistics(layer)}
        own_scope = bool(self._scopes) and self._scopes[-1][0] is layer
        name = self._name if own_scope else layer.name
        return self._step(Call(kind, name, inputs, given, layer, before=statistics), run)

    def _function(self, kind: str, real: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        run = partial(real, *arguments, **options)
        if self._open:
            return run()
        given = _signature(real).bind(*arguments, **options)
        given.apply_defaults()
        x, *settings = given.arguments.values()
        call = Call(kind, self._name, [x, *settings] if kind == "add" else [x], given.arguments | {"training": True})
        if kind == "silu" and float(next(iter(settings), 1)) != 1:  # its beta
            return run()
        return self._step(call, run)

    def _primitive(
        self, kind: Any, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if not self._open and graph is None:
            options = dict(zip(attributes[::2], attributes[1::2], strict=True)) if attributes else {}
            name = kind.decode() if isinstance(kind, bytes) else kind
            self.calls.append(Call(name, self._name, list(inputs), options, outputs=list(outputs or ())))

    def _step(self, call: Call, run: Callable[[], Any]) -> Any:
        self._open = call
        try:
            result = run()
            if self._open is call:
                if any(result is each for each in call.arguments):
                    result = _twin(result)
                self._close(result)
            return result
        finally:
            self._open = None

    def _close(self, result: Any) -> None:
        assert self._open
        self._open.outputs = _tensors(result)
        self.calls.append(self._open)
        self._open = None


_signature = cache(inspect.signature)


def _statistics(layer: Any) -> list[Any]:
    return [layer.moving_mean, layer.moving_variance] if isinstance(layer, keras.layers.BatchNormalization) else []


def _twin(tensor: Any) -> Any:
    """Dropout that is off returns its very input, and the two must be told apart."""
    twin = tf.identity(tensor)
    if hasattr(tensor, "_keras_logits"):
        twin._keras_logits = tensor._keras_logits
    return twin


def _method(tap: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real)
    def tapped(self: Any, *arguments: Any, **options: Any) -> Any:
        return tap(real, self, *arguments, **options)

    return tapped
