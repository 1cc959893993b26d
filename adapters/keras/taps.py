"""Tells the watcher what a Keras script does, in the steps that run eagerly."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.tensorflow import nn as backend
from keras.src.losses.losses import LossFunctionWrapper
from tensorflow.python.eager import record
from tensorflow.python.framework import op_callbacks

from dropbench.execution.patches import Patches
from dropbench.network import Array
from dropbench.scripts.events import DropoutCall, LossCall, NormCall, Weight
from dropbench.scripts.records import Pass
from dropbench.scripts.seeds import Seeds
from dropbench.scripts.shadowing import inner_values, recorded
from dropbench.scripts.watcher import Watcher

from . import recorder
from .taps_compiled import CompiledTaps
from .taps_optimizers import OptimizerTaps
from .taps_tensors import KERAS, array, stored, tensors_in

layers = keras.layers
SQUASHES = {"Softmax": "softmax", "Sigmoid": "sigmoid", "LogSoftmax": "log_softmax"}
NOISES = {
    layers.Dropout: "dropout",
    layers.AlphaDropout: "alpha_dropout",
    layers.GaussianDropout: "gaussian_dropout",
    layers.GaussianNoise: "gaussian_noise",
}
ROLES = {"kernel": "weight", "depthwise_kernel": "weight", "pointwise_kernel": "weight", "recurrent_kernel": "weight"}
ROLES |= {"bias": "bias", "gamma": "scale", "beta": "shift"}
CROSS_ENTROPIES = dict.fromkeys(("categorical_crossentropy", "sparse_categorical_crossentropy"), "cross_entropy")
CROSS_ENTROPIES |= {"binary_crossentropy": "binary"}
HARMLESS_LOGITS = "from_logits=True follows a softmax or a sigmoid. Keras takes the raw scores, so this does no harm."
REGRESSIONS = {"mean_squared_error": "squared", "mean_absolute_error": "absolute", "huber": "huber"}


def _mask_shape(layer: Any, given: Array) -> Any:
    """Spatial dropout works its own out at each call."""
    return layer._get_noise_shape(given) if hasattr(layer, "_get_noise_shape") else getattr(layer, "noise_shape", None)


def _noise_of(layer: keras.Layer) -> tuple[str, float] | None:
    kind = next((kind for base, kind in NOISES.items() if isinstance(layer, base)), None)
    return None if kind is None else (kind, float(layer.stddev if kind == "gaussian_noise" else layer.rate))


def _rescored(model: keras.Layer, shape: Any, training: bool, x: Array) -> Array:
    return array(tensors_in(model(x.reshape(len(x), *shape), training=training))[0])


def _is_symbolic(inputs: Any) -> bool:
    return not tf.executing_eagerly() or any(isinstance(each, keras.KerasTensor) for each in keras.tree.flatten(inputs))


class Taps:
    def __init__(self, watcher: Watcher, patches: Patches, seeds: Seeds) -> None:
        self.watcher = watcher
        self.layers: list[keras.Layer] = []  # whose calls are under way in a close pass
        self.listening = False
        self.row_weights: Array | None = None
        patches.at_end(lambda: self._listen(False))
        self.compiled = CompiledTaps(watcher, patches, lambda: self._listen(False))
        OptimizerTaps(watcher, patches, self.compiled)
        patches.around(keras.Layer, "__call__", self._call)
        patches.before(keras.Layer, "__init__", lambda layer, *_, **__: watcher.layer_made(layer))
        for kind in NOISES:
            patches.around(kind, "__init__", self._dropout_made)
        patches.before(layers.Dense, "__init__", lambda *_, **__: watcher.weights_made())
        patches.before(keras.Model, "load_weights", self._loaded)
        patches.before(keras.Layer, "set_weights", self._loaded)
        for owner in (tf.nn, keras.random):
            patches.around(owner, "dropout", self._dropout_function)
        for name, kind in CROSS_ENTROPIES.items():
            patches.before(backend, name, partial(self._cross_entropy, kind))
        patches.around(LossFunctionWrapper, "__call__", self._loss)
        patches.around(tf.GradientTape, "gradient", self._gradient)
        seeds.tap("tf.random.set_seed", tf.random, "set_seed", "tensorflow")
        too_late = "keras.utils.set_random_seed, called after the model is built,"
        seeds.tap(too_late, keras.utils, "set_random_seed", "keras")

    def _dropout_made(self, original: Callable, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        if noise := _noise_of(layer):
            seeded = layer.seed is not None or "keras" in self.watcher.modes.seeded
            self.watcher.dropout_made("keras", layer, noise[1], seeded)

    def _loaded(self, layer: keras.Layer, /, *_: Any, **__: Any) -> None:
        for variable in layer.weights:
            self.watcher.known.loaded.set(stored(variable), True)

    def _listen(self, on: bool) -> None:
        if on != self.listening:
            (op_callbacks.add_op_callback if on else op_callbacks.remove_op_callback)(self._operation)
            self.listening = on

    def _operation(
        self, kind: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is not None or not outputs or not self.watcher.is_close:
            return
        given = [each for each in tensors_in(inputs) if each.dtype != tf.resource]
        if kind in ("Softmax", "Sigmoid") and self.compiled.plan is not None:
            outputs[0]._keras_logits = given[0]  # in the graph that this run stands for, Keras' losses find it
        with self.watcher.guarded():
            self.watcher.operation(KERAS, SQUASHES.get(kind, ""), given, outputs[0])

    def _call(self, original: Callable, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        watcher = self.watcher
        if watcher.looks_away or _is_symbolic([args, kwargs]):
            return original(layer, *args, **kwargs)
        call = partial(self._inner, original, layer, args, kwargs)
        if watcher.current is not None:
            return call()
        if not isinstance(layer, keras.Model) and layer.built and not layer.trainable_weights:
            watcher.modes.layer_called(layer)
            return original(layer, *args, **kwargs)
        training = bool(kwargs.get("training", len(args) > 1 and args[1] is True))
        site = watcher.known.site(KERAS, layer, training, record.could_possibly_record())
        x = next(iter(tensors_in([args, kwargs])), None)
        self.compiled.passed(site, x)
        if watcher.keep_rows and not site.differentiable and args and args[0] is x:
            site.rescore = partial(_rescored, layer, x.shape[1:], training)
        made = watcher.begin(site, x)
        self._listen(bool(made and made.close))
        with watcher.within():
            if made and made.close:
                result = self._closely(made, call, layer, args[0] if args else next(iter(kwargs.values())))
            else:
                result = original(layer, *args, **kwargs)
        if made:
            outputs = tensors_in(result)
            heads = watcher.end(made, outputs)
            made.handles = [(head, scores) for head, _, scores in heads] or [(None, each) for each in outputs]
            made.handles += [(value, live) for value, live in inner_values(made) if live.dtype.is_floating]
            self._listen(made.close and site.differentiable)
        return result

    def _closely(self, made: Pass, call: Callable, model: keras.Layer, inputs: Any) -> Any:
        for layer in [] if self.watcher.known.from_the_start else model._flatten_layers():
            if isinstance(layer, layers.Dropout) and layer.rate:
                self.watcher.modes.dropout_found(layer, layer.name, made.site)
        self.layers = []
        result = recorded(made, call, lambda once: recorder.record(model, once, inputs), self.watcher.findings)
        if made.recording:
            own = {name: each._replace(live=stored(each.live)) for name, each in made.recording.parameters.items()}
            made.recording = made.recording._replace(parameters=own)
        return result

    def _inner(self, original: Callable, layer: keras.Layer, args: tuple, kwargs: dict) -> Any:
        watcher, made = self.watcher, self.watcher.current
        assert made is not None
        is_norm = isinstance(layer, layers.BatchNormalization)
        mean = array(layer.moving_mean) if is_norm and layer.built else 0
        self.layers.append(layer)
        try:
            result = original(layer, *args, **kwargs)
        finally:
            self.layers.pop()
        with watcher.guarded():
            made.weights |= dict(self._own_weights(layer))
            if noise := _noise_of(layer):
                given = array(tensors_in([args, kwargs])[0])
                self._dropout(layer, *noise, _mask_shape(layer, given), given, result)
            elif is_norm and layer.trainable:
                has_moved = bool(np.any(array(layer.moving_mean) != mean))
                made.norms.append(NormCall(watcher.known.place_of(layer), has_moved, layer.momentum))
            elif isinstance(layer, layers.RNN) and (rate := getattr(layer.cell, "dropout", 0)):
                is_on = bool(kwargs.get("training", made.site.training))
                call = DropoutCall(watcher.known.place_of(layer), rate, on=is_on)
                watcher.modes.dropout_called("keras", made, call, layer)
        return result

    def _own_weights(self, layer: keras.Layer) -> list[tuple[Weight, Any]]:
        found = []
        is_whole = isinstance(layer, layers.RNN | layers.MultiHeadAttention)  # their parts may not be called as layers
        parts = layer._flatten_layers() if is_whole else [layer]
        for variable in [each for part in parts for each in part._trainable_variables]:
            role = ROLES.get(variable.name, "other")
            describe = partial(Weight, f"{layer.name}.{variable.name}", role, tuple(variable.shape), units_axis=-1)
            weight = self.watcher.known.weight(stored(variable), layer, describe)
            weight.trainable = variable.trainable
            constraint = variable.constraint
            if isinstance(constraint, keras.constraints.MaxNorm) and role == "weight":
                axes = {axis % len(weight.shape) for axis in np.ravel(constraint.axis)}
                weight.max_norm_reversed = len(weight.shape) == 2 and axes == {1}
                if weight.max_norm_reversed or axes == set(range(len(weight.shape) - 1)):
                    weight.max_norm, constraint = float(constraint.max_value), None
            weight.constraint = type(constraint).__name__ if constraint else ""
            found.append((weight, stored(variable)))
        return found

    def _dropout_function(self, original: Callable, x: Any, /, rate: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(x, rate, *args, **kwargs)
        if self.watcher.current is not None and not _is_symbolic(x):
            shape = args[0] if args else kwargs.get("noise_shape")
            self._dropout(None, "dropout", float(rate), shape, array(x), result)
        return result

    def _dropout(self, layer: Any, kind: str, rate: float, shape: Any, given: Array, result: Any) -> None:
        place = self.watcher.known.place_of(layer)
        sizes = [None] * (given.ndim - len(shape)) + list(shape) if shape is not None else []
        shared = tuple(axis for axis, size in enumerate(sizes) if size == 1 and given.shape[axis] > 1)
        block = next((each for each in reversed(self.layers[1:]) if each.weights), None)
        neighbours = [w for part in (block._flatten_layers() if block else ()) for w, _ in self._own_weights(part)]
        call = DropoutCall(place, rate, given, array(result), kind, shared, neighbours=neighbours, unused=result)
        self.watcher.modes.dropout_called("keras" if layer else "tensorflow", self.watcher.current, call, layer)

    def _loss(self, original: Callable, loss: Any, /, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if self.watcher.is_close and tf.executing_eagerly():
            self.row_weights = None if sample_weight is None else array(sample_weight)
            if (kind := REGRESSIONS.get(getattr(loss.fn, "__name__", ""))) and tf.is_tensor(y_pred):
                call = LossCall(self.compiled.loss_place(), kind, "values", array(y_pred), array(y_true))
                knee = loss._fn_kwargs.get("delta", 1.0)
                self.watcher.loss_called(call._replace(knee=knee, row_weights=self.row_weights))
        return original(loss, y_true, y_pred, sample_weight)

    def _cross_entropy(
        self, kind: str, /, target: Any, output: Any, from_logits: bool = False, *_: Any, **__: Any
    ) -> None:
        if self.watcher.is_close and tf.executing_eagerly():
            wants: Any = "scores" if from_logits else "probabilities"
            call = LossCall(self.compiled.loss_place(), kind, wants, array(output), array(target))
            self.watcher.loss_called(call._replace(row_weights=self.row_weights))
            if from_logits and hasattr(output, "_keras_logits"):
                self.watcher.findings.note(f"{call.place}: {HARMLESS_LOGITS}")

    def _gradient(self, original: Callable, tape: Any, /, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        """The models' outputs join the sources, which changes no other gradient."""
        watcher = self.watcher
        if watcher.is_busy or not tf.executing_eagerly():
            return original(tape, target, sources, *args, **kwargs)
        self._listen(False)
        self.compiled.differentiated()
        weights = [watcher.known.weights.get(stored(each)) for each in tf.nest.flatten(sources)]
        watcher.backward_begins()
        passes = [made for made in watcher.pending if made.site.differentiable and made.handles]
        passes = [made for made in passes if not any(weights) or not made.learner.weights.keys().isdisjoint(weights)]
        outputs = [[live for _, live in made.handles] for made in passes]
        with watcher.within():
            found, deltas = original(tape, target, [sources, outputs], *args, **kwargs)
        for made, own in zip(passes, deltas, strict=True):
            for (head, _), delta in zip(made.handles, own, strict=True):
                if delta is not None:
                    watcher.reach(made)
                    if head is not None:
                        head.delta = array(delta).reshape(head.scores.shape)
        pairs = zip(weights, tf.nest.flatten(found), strict=True) if any(made.close for made in passes) else ()
        fresh = {weight: array(gradient) for weight, gradient in pairs if weight and gradient is not None}
        watcher.backward_ended(fresh, {}, unreduced=tf.is_tensor(target) and target.shape.num_elements() > 1)
        return found
