"""The table that the families fill, and what its entries are given."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import keras
import numpy as np

from dropbench.network import Array, Operation, Shape

from ...code import Table
from ...readers import Unsupported, require
from .. import layers

TABLE = Table(channels_last=True, transposed=lambda text, order: f"ops.transpose({text}, {order})")
NAMES = vars(layers) | {"keras": keras, "layers": keras.layers, "ops": keras.ops}
# Each holds the spec's values in the spec's order, so a reshape turns one into the other.
ATTRIBUTES = {
    "weight": "kernel",
    "kernel": "kernel",
    "pointwise": "pointwise_kernel",
    "bias": "bias",
    "table": "embeddings",
    "slope": "alpha",
    "scale": "gamma",
    "shift": "beta",
    "mean": "moving_mean",
    "variance": "moving_variance",
}
NOT_IN_THE_FORMULA = ("_initializer", "_regularizer", "_constraint", "name", "dtype", "kwargs")


def variable_of(layer: keras.Layer, role: str) -> Any:
    if role == "kernel" and hasattr(layer, "depthwise_kernel"):
        return layer.depthwise_kernel
    return getattr(layer, ATTRIBUTES[role])


@dataclass(eq=False)
class Call:
    """One step of a real call: a layer's, a function's or that of one of TensorFlow's operations."""

    kind: type | str  # the class of Keras's own layer, or the name of the function or operation
    name: str  # for the graph, in which {} stands for the operation's kind
    arguments: list[Any]
    options: dict[str, Any]
    layer: Any = None
    outputs: list[Any] = field(default_factory=list)
    before: dict[int, Array] = field(default_factory=dict)  # the layer's running statistics, by the variable's id


class Values:
    """Which call made each tensor, and which tensors are not constants."""

    def __init__(self) -> None:
        self.makers: dict[int, Call] = {}
        self.flowing: set[int] = set()  # computed from the inputs' values
        self.varying: set[int] = set()  # computed from weights or from random draws

    def constant(self, value: Any) -> Array:
        if id(value) in self.flowing or id(value) in self.varying or hasattr(value, "assign"):
            raise Unsupported("with a weight, a random draw or a computed value where a constant is expected")
        return np.asarray(value)

    def maker(self, tensor: Any, *kinds: type | str) -> Call | None:
        """The call that made this tensor, if it is of one of these kinds."""
        call = self.makers.get(id(tensor))
        return call if call and call.kind in kinds else None


class Seen(NamedTuple):
    """A call, as an entry of the table is given it."""

    call: Call
    part: int  # which of its outputs is wanted
    values: Values

    @property
    def layer(self) -> Any:
        return self.call.layer

    @property
    def inputs(self) -> list[Any]:
        return [each for each in self.call.arguments if id(each) in self.values.flowing]

    @property
    def shape(self) -> Shape:
        """Of a row of the first input."""
        return row_shape(self.inputs[0])

    @property
    def output_shape(self) -> Shape:
        return row_shape(self.call.outputs[self.part])

    def constant(self, place: int) -> Array:
        return self.values.constant(self.call.arguments[place])

    def axis(self, axis: Any) -> int:
        """One axis of the first input, which is not the batch's."""
        axes = np.ravel(axis) % len(self.inputs[0].shape)
        require(len(axes) == 1 and axes[0], "along the batch's axis, or along several")
        return int(axes[0])


class Read(NamedTuple):
    """What a call does. With no operations it passes its input on."""

    operations: Sequence[Operation]
    inputs: Sequence[Any] = ()  # if the operations also cover the calls that made this one's inputs
    call: Call | None = None  # if the name and the weights are those of such a call


class Entry(NamedTuple):
    read: Callable[[Seen], Operation | Read]
    settings: Collection[str]  # those of a layer that the entry accounts for


READERS: dict[type | str, Entry] = {}


def reads(*kinds: type | str, settings: str = "") -> Callable[[Callable[[Seen], Any]], Any]:
    """Any setting that is not listed must be at its default."""

    def register(read: Callable[[Seen], Any]) -> Any:
        READERS.update(dict.fromkeys(kinds, Entry(read, settings.split())))
        return read

    return register


def read_call(seen: Seen) -> Read:
    """Raises Unsupported, or ValueError for settings that the spec lacks."""
    if (entry := READERS.get(seen.call.kind)) is None:
        raise Unsupported
    if isinstance(kind := seen.call.kind, type):
        for name, default in _defaults(kind).items():
            if name not in entry.settings and (value := getattr(seen.layer, name, default)) != default:
                raise Unsupported(f"with {name}={value!r}")
    read = entry.read(seen)
    return read if isinstance(read, Read) else Read([read])


@cache
def _defaults(kind: type) -> dict[str, Any]:
    """Of the settings that bear on what a layer of this class computes."""
    parameters = inspect.signature(kind).parameters.items()
    return {name: each.default for name, each in parameters if not name.endswith(NOT_IN_THE_FORMULA)}


def in_each_rank(*names: str) -> list[type]:
    return [getattr(keras.layers, f"{name}{rank}D") for name in names for rank in (1, 2)]


def row_shape(tensor: Any) -> Shape:
    return tuple(tensor.shape[1:]) or (1,)


def is_last(layer: keras.Layer) -> bool:
    return getattr(layer, "data_format", None) != "channels_first"
