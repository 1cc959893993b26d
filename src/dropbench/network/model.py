"""What a model is: layers, task and optimizer, with no framework in it. `reference` gives each field its meaning."""

import math
from collections.abc import Collection, Iterable
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from dropbench.frozen import Frozen

Array = np.ndarray
Weights = dict[str, Array]
Task = Literal["binary", "multiclass", "regression"]
ActivationKind = Literal["relu", "leaky_relu", "tanh", "sigmoid", "gelu"]
Rate = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class Batch(NamedTuple):
    """The rows of one step. In a stack, each array has a leading axis of models."""

    x: Array  # (rows, inputs) float32
    y: Array  # (rows,) int64 class numbers for multiclass, else (rows, 1) float32
    share: Array  # (rows,) each row's share of its model's loss: 1 / rows, or 0 for a row that only fills out a stack


class Dense(Frozen):
    kind: Literal["dense"] = "dense"
    units: PositiveInt
    bias: bool = True


class Activation(Frozen):
    kind: ActivationKind
    slope: float = Field(default=0.01, ge=0)  # of leaky_relu, below zero


class BatchNorm(Frozen):
    kind: Literal["batch_norm"] = "batch_norm"
    epsilon: PositiveFloat = 1e-5
    momentum: Rate = 0.9  # the weight of the old running statistic
    scale: bool = True
    shift: bool = True


class Dropout(Frozen):
    kind: Literal["dropout"] = "dropout"
    rate: Rate
    shared_along: Literal["batch", "features"] | None = None  # Keras' noise_shape (1, None) and (None, 1)

    def mask_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *models, rows, units = shape
        return (*models, 1 if self.shared_along == "batch" else rows, 1 if self.shared_along == "features" else units)


Layer = Annotated[Dense | Activation | BatchNorm | Dropout, Field(discriminator="kind")]


class Schedule(Frozen):
    """The learning rate falls to `factor` times its start in `epochs`: at once, smoothly or along half a cosine."""

    kind: Literal["step", "exponential", "cosine"]
    factor: float = Field(default=0.1, gt=0, le=1)
    epochs: PositiveFloat


class Optimizer(Frozen):
    kind: Literal["sgd", "adam", "rmsprop"] = "adam"
    learning_rate: PositiveFloat = 0.001
    momentum: Decay = 0.0
    nesterov: bool = False
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    rho: Decay = 0.9
    epsilon: PositiveFloat = 1e-7
    # The next three act on the dense layers' matrices alone.
    l2: float = Field(default=0.0, ge=0)
    weight_decay: float = Field(default=0.0, ge=0)
    max_norm: PositiveFloat | None = None
    schedule: Schedule | None = None

    @property
    def own_settings(self) -> tuple[str, ...]:
        return _OWN_SETTINGS[self.kind]

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        for name in sorted({name for names in _OWN_SETTINGS.values() for name in names} - set(self.own_settings)):
            if getattr(self, name) != Optimizer.model_fields[name].default:
                raise ValueError(f"{self.kind} has no {name}; its own settings are {', '.join(self.own_settings)}")
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        if self.l2 and self.weight_decay:
            raise ValueError("set l2 (added to the gradient) or weight_decay (decoupled), not both")
        return self


_OWN_SETTINGS = {"sgd": ("momentum", "nesterov"), "adam": ("beta1", "beta2", "epsilon"), "rmsprop": ("rho", "epsilon")}


class Model(Frozen):
    """All that an adapter needs to build a network and train it. The last layer's outputs are raw scores."""

    inputs: PositiveInt
    layers: tuple[Layer, ...]
    task: Task
    optimizer: Optimizer = Field(default_factory=Optimizer)
    batch_size: PositiveInt = 32
    steps_per_epoch: PositiveInt = 1

    @property
    def widths(self) -> list[int]:
        """The width of each layer's input, then that of the output."""
        widths = [self.inputs]
        for layer in self.layers:
            widths.append(layer.units if isinstance(layer, Dense) else widths[-1])
        return widths

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each weight's shape, under the name '<layer index>.<role>'."""
        shapes: dict[str, tuple[int, ...]] = {}
        for index, (layer, width) in enumerate(zip(self.layers, self.widths, strict=False)):
            if isinstance(layer, Dense):
                shapes[f"{index}.weight"] = (width, layer.units)
                if layer.bias:
                    shapes[f"{index}.bias"] = (layer.units,)
            elif isinstance(layer, BatchNorm):
                roles = ["scale"] * layer.scale + ["shift"] * layer.shift + ["mean", "variance"]
                shapes |= {f"{index}.{role}": (width,) for role in roles}
        return shapes

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def schedule_steps(self) -> int:
        """The schedule's `epochs`, counted in updates."""
        schedule = self.optimizer.schedule
        return max(1, round(schedule.epochs * self.steps_per_epoch)) if schedule else 1

    def has(self, kind: str) -> bool:
        return any(layer.kind == kind for layer in self.layers)

    def with_layers(self, indexes: Collection[int], **changes: Any) -> Self:
        layers = (layer.replace(**changes) if index in indexes else layer for index, layer in enumerate(self.layers))
        return self.replace(layers=tuple(layers))

    def with_optimizer(self, **changes: Any) -> Self:
        return self.replace(optimizer=self.optimizer.replace(**changes))

    def without_dropout(self, weights: Weights) -> tuple["Model", Weights]:
        """The same network with no dropout layers, and `weights` under the names that they have there."""
        kept = [index for index, layer in enumerate(self.layers) if not isinstance(layer, Dropout)]
        model = self.replace(layers=tuple(self.layers[index] for index in kept))
        return model, renumbered(weights, zip(kept, count()))


def index_and_role(name: str) -> tuple[int, str]:
    index, role = name.split(".")
    return int(index), role


def stack_of(weights: Weights) -> tuple[int, ...]:
    """The leading axis of a stack's arrays, or () for one model."""
    return next(array.shape[:-2] for name, array in weights.items() if is_matrix(name))


def copied(weights: Weights) -> Weights:
    """Frameworks hand out views of memory that they go on to change."""
    return {name: np.array(array) for name, array in weights.items()}


def of_layer(weights: dict[str, Any], index: int) -> dict[str, Any]:
    """One layer's weights, by role."""
    return {index_and_role(name)[1]: array for name, array in weights.items() if name.startswith(f"{index}.")}


def named(index: int, roles: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `of_layer`."""
    return {f"{index}.{role}": array for role, array in roles.items()}


def renumbered(weights: Weights, places: Iterable[tuple[int, int]]) -> Weights:
    """`weights`, once each layer has moved from the first index of its pair to the second."""
    return {name: array for old, new in places for name, array in named(new, of_layer(weights, old)).items()}


def is_matrix(name: str) -> bool:
    return name.endswith(".weight")


def is_trained(name: str) -> bool:
    return not name.endswith((".mean", ".variance"))
