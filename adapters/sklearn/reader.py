"""A fitted `MLPClassifier` or `MLPRegressor`, alone or after scalers in a pipeline.

A classifier's output is that of `predict_proba`, and a regressor's that of `predict`.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

from dropbench.errors import UsageError
from dropbench.network import Activation, Array, Dense, Operation, Shape
from dropbench.network.operations.activations import Softmax
from dropbench.network.operations.arithmetic import Affine, Concatenate
from dropbench.porting.graph import Graph
from dropbench.porting.portable import Original, Portable, Slot, Traced

MODELS = (MLPClassifier, MLPRegressor, Pipeline)
ACTIVATIONS: dict[str, Operation] = {
    "relu": Activation(kind="relu"),
    "tanh": Activation(kind="tanh"),
    "logistic": Activation(kind="sigmoid"),
    "softmax": Softmax(),
}


def _scaling(scaler: Any) -> list[Affine]:
    """What it subtracts stays apart from its factor, as one line would lose digits in float32."""
    if type(scaler) is MinMaxScaler and not scaler.clip:
        return [Affine(plus=tuple(-scaler.data_min_)), Affine(times=tuple(scaler.scale_), plus=scaler.feature_range[0])]
    if type(scaler) is StandardScaler:
        centre = scaler.mean_ if scaler.with_mean else None
    elif type(scaler) is RobustScaler:
        centre = scaler.center_
    elif type(scaler) is MaxAbsScaler and not getattr(scaler, "clip", False):
        centre = None
    else:
        raise UsageError(f"the pipeline has a {type(scaler).__name__}; give its last step alone, and keep the others")
    centred = [] if centre is None else [Affine(plus=tuple(-centre))]
    return centred + ([] if scaler.scale_ is None else [Affine(times=tuple(1 / scaler.scale_))])


@contextmanager
def _without_column_names() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        yield


class Perceptron(Original):
    trains = False

    def __init__(self, model: Any) -> None:
        steps = model.steps if isinstance(model, Pipeline) else [("", model)]
        *self.scalers, (_, self.last) = [(name, step) for name, step in steps if step not in (None, "passthrough")]
        if not isinstance(self.last, MLPClassifier | MLPRegressor):
            raise UsageError(
                f"a {type(self.last).__name__} is not a neural network; give an MLPClassifier or MLPRegressor"
            )
        if not hasattr(self.last, "coefs_"):
            raise UsageError("it has no weights yet; call fit() first")
        self.model, self.classifies = model, isinstance(self.last, MLPClassifier)
        self.seen: dict[int, int] = {}  # for a layer's index, the number of its value among those of `_values`
        self.layers = 0

    def describe(self, shapes: Sequence[Shape] | None) -> Portable:
        last, graph, width = self.last, Graph(), len(self.last.coefs_[0])
        if shapes and [math.prod(shape) for shape in shapes] != [width]:
            raise UsageError(f"it takes rows of {width} numbers")
        place, ends = graph.input("input", (width,)), []
        for name, scaler in self.scalers:
            for layer in _scaling(scaler):
                place = graph.add(name, layer, place)
            ends.append(place)
        for number, (matrix, bias) in enumerate(zip(last.coefs_, last.intercepts_, strict=True), start=1):
            is_last = number == len(last.coefs_)
            name, activation = ("output", last.out_activation_) if is_last else (f"hidden{number}", last.activation)
            weights = {"weight": matrix.astype(np.float32), "bias": bias.astype(np.float32)}
            place = graph.add(name, Dense(units=len(bias)), place, **weights)
            if activation in ACTIVATIONS:
                place = graph.add(f"{name}_{activation}", ACTIVATIONS[activation], place)
            elif activation != "identity":
                place = graph.unknown(f"{name}_{activation}", f"the activation {activation}", (len(bias),), place)
            ends.append(place)
        if self.classifies and last.n_outputs_ == 1:
            other = graph.add("other_class", Affine(times=-1.0, plus=1.0), place)
            place = graph.add("both_classes", Concatenate(), other, place)
        self.seen, self.layers = {index: number for number, index in enumerate(ends)}, place + 1
        self._annotate(graph)
        one_number = not self.classifies and last.n_outputs_ == 1
        return graph.portable([place], [Slot(name="output", shape=() if one_number else graph.shapes[place])])

    def outputs(self, inputs: list[Array]) -> list[Array]:
        with _without_column_names():
            predict = self.model.predict_proba if self.classifies else self.model.predict
            return [predict(inputs[0].copy()).astype(np.float32)]

    def trace(self, inputs: list[Array], deltas: list[Array] | None) -> Traced:
        values, result = self._values(inputs[0]), self.outputs(inputs)[0].reshape(len(inputs[0]), -1)
        seen = {index: values[number].astype(np.float32) for index, number in self.seen.items()}
        return Traced([result], [*map(seen.get, range(self.layers - 1)), result], {}, {})

    def _values(self, x: Array) -> list[Array]:
        """After each scaler, and after each layer's activation."""
        values = [x]
        with _without_column_names():
            for _, scaler in self.scalers:
                values.append(np.asarray(scaler.transform(values[-1].copy())))
        return [*values[1:], *self.last._forward_pass([values[-1], *[None] * len(self.last.coefs_)])[1:]]

    def _annotate(self, graph: Graph) -> None:
        if self.last.alpha:
            graph.extra("", f"its matrices have an L2 penalty of {self.last.alpha:g}, divided by the batch's size")
        if self.last.coefs_[0].dtype != np.float32:
            graph.notes.append("its weights are rounded from float64 to float32")
        if self.classifies:
            graph.notes.append("the outputs are those of predict_proba, in the order of classes_")


def wrap(model: Any, weights: Path | None) -> Original:
    if weights:
        raise UsageError("a scikit-learn model holds its own weights; leave out the weights file")
    return Perceptron(model)
