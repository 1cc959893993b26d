"""A trained network in the spec's terms, and what each framework's reader and writer provide."""

from abc import ABC, abstractmethod
from typing import Literal, NoReturn

import numpy as np

from dropbench.errors import UsageError
from dropbench.frozen import Frozen
from dropbench.network import Array, Dense, Layer, Model, Weights, index_and_role

Final = Literal["softmax", "log_softmax"]
SUPPORTED = (
    "dense, ReLU, leaky ReLU, tanh, sigmoid, exact GELU, batch norm and dropout layers in one chain, "
    "with flatten and a final softmax"
)


class Portable(Frozen):
    model: Model
    weights: Weights
    names: tuple[str, ...]  # what its owner calls each layer
    input_shape: tuple[int, ...]  # of one row
    flatten: bool
    final: Final | None
    stuck_on: tuple[str, ...]  # dropout layers seen to act at inference
    stuck_off: tuple[str, ...]  # and seen not to act in training
    notes: tuple[str, ...]  # what the model has that bears only on training or on shapes, and is not carried over


class Original(ABC):
    """A user's model in its own framework."""

    @abstractmethod
    def describe(self) -> Portable: ...

    @abstractmethod
    def outputs(self, x: Array, training: bool = False) -> Array:
        """What it gives when called in the usual way. This must leave the model as it was."""

    @abstractmethod
    def input_gradient(self, x: Array, weights: Array) -> Array:
        """The gradient of sum(outputs * weights) at inference."""


def refuse(name: str, what: str) -> NoReturn:
    raise UsageError(f"layer {name!r} is not supported: {what}. Supported are {SUPPORTED}")


def refuse_shape(name: str, shape: tuple[int, ...]) -> NoReturn:
    raise UsageError(f"layer {name!r} cannot have weights of shape {shape}; are they this model's?")


def setting(number: float | str) -> float:
    """A layer's setting without the noise of having been stored in float32."""
    return float(f"{float(number):.7g}")


class Chain:
    """Collects layers as a reader meets them."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.names: list[str] = []
        self.weights: Weights = {}
        self.flatten = False
        self.final: Final | None = None
        self.stuck_on: list[str] = []
        self.stuck_off: list[str] = []
        self.notes: list[str] = []

    @property
    def has_dense(self) -> bool:
        return any(isinstance(layer, Dense) for layer in self.layers)

    def add(self, name: str, layer: Layer, **weights: Array | None) -> None:
        if self.final:
            refuse(name, "it follows a softmax")
        for role, array in weights.items():
            if array is not None:
                if array.dtype != np.float32:
                    refuse(name, f"its weights are {array.dtype}, not float32")
                if not np.isfinite(array).all():
                    raise UsageError(f"layer {name!r} has NaN or infinite weights; use an earlier checkpoint")
                self.weights[f"{len(self.layers)}.{role}"] = np.array(array, order="C")
        self.layers.append(layer)
        self.names.append(name)

    def end_with(self, name: str, final: Final) -> None:
        if self.final:
            refuse(name, "it follows a softmax")
        self.final = final

    def portable(self, input_shape: tuple[int, ...] | None = None) -> Portable:
        first = next((index for index, layer in enumerate(self.layers) if isinstance(layer, Dense)), None)
        if first is None:
            raise UsageError("the model has no dense layer")
        model = Model(inputs=len(self.weights[f"{first}.weight"]), layers=tuple(self.layers), task="regression")
        for name, shape in model.shapes.items():
            if self.weights[name].shape != shape:
                refuse_shape(self.names[index_and_role(name)[0]], self.weights[name].shape)
        lists = {name: tuple(getattr(self, name)) for name in ("names", "stuck_on", "stuck_off", "notes")}
        shape = input_shape or (model.inputs,)
        return Portable(
            model=model, weights=self.weights, input_shape=shape, flatten=self.flatten, final=self.final, **lists
        )
