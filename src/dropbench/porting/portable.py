"""A trained network in the spec's terms, and what each framework's package provides to read and write one.

reader.MODELS                      the classes of live models
reader.read(path, weights)         a model file as an `Original`
reader.wrap(model, weights)        a live model as an `Original`
writer.CHANNELS_LAST               the layout into which a network is brought before it is written
writer.source(network)             the text of model.py, which has `build()` and `load()`
writer.save(written, network)      stores the weights beside `written`, that text run as a module
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from dropbench.errors import UsageError
from dropbench.frozen import Frozen
from dropbench.network import Array, Model, Shape, Weights

# One value, several in order (in PyTorch and MXNet, several arguments), or a dict by the slots' names.
Form = Literal["one", "list", "dict"]

# ResNet-152 has 60 million weights, 515 layers and 113 million values; VGG-19 has 144 million weights.
MOST_WEIGHTS = 250_000_000
MOST_LAYERS = 3_000
MOST_INPUTS = 10_000_000  # values in one row
MOST_VALUES = 300_000_000  # in all layers' outputs for one row


class Slot(Frozen):
    """An input or an output, as the model's caller sees it."""

    name: str
    shape: Shape  # of one row. It is () for one number a row, which the graph holds as (1,)
    dtype: str = "float32"


class Remark(Frozen):
    layer: str  # its name, or "" for the whole model
    what: str  # a clause that can stand alone, such as "it is an LSTM"
    in_training: bool = False  # whether inference is unaffected

    def __str__(self) -> str:
        return f"layer {self.layer!r}: {self.what}" if self.layer else self.what


class Portable(Frozen):
    model: Model
    weights: Weights
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    takes: Form = "one"
    gives: Form = "one"
    states_shapes: bool = True  # False if the inputs' shapes were given or worked out, so that others might do too
    obstacles: tuple[Remark, ...] = ()  # what the graph does not hold: `port` refuses, and `compare` cannot prove it
    extras: tuple[Remark, ...] = ()  # regularizers and such, which other frameworks leave to the training script
    stuck_on: tuple[str, ...] = ()  # layers of dropout's family that act at inference
    stuck_off: tuple[str, ...] = ()  # and those that do not act in training
    notes: tuple[str, ...] = ()  # clauses for the user that bear on no verdict
    usage: str = ""  # what the written file must tell its reader, in our own words

    @property
    def as_it_trains(self) -> Model:
        """The graph with the noise that never comes on at a rate of 0."""
        off = {index: layer for index, layer in self.model.noise.items() if layer.name in self.stuck_off}
        amounts = {index: {"rate" if hasattr(layer, "rate") else "stddev": 0.0} for index, layer in off.items()}
        return self.model.swapped({index: off[index].replace(**amounts[index]) for index in off}) if off else self.model

    def as_given(self, x: Array) -> list[Array]:
        """A flat batch as the inputs that the model takes."""
        parts = zip(self.model.split(x).values(), self.inputs, strict=True)
        return [np.array(part.reshape(len(x), *slot.shape), slot.dtype) for part, slot in parts]


class Parameter(NamedTuple):
    live: Any  # the framework's own object
    to_spec: Callable[[Array], Array]  # for the weight or its gradient


class Recording(NamedTuple):
    """One real call, as `recorder.record(model, call, inputs)` saw it. Recording changes and draws nothing."""

    result: Any  # what the call returned, untouched
    network: Portable  # with the weights as they were before the call
    x: Array  # (rows, inputs)
    outputs: list[Array | None]  # each layer's, or None for one that cannot be seen
    statistics: Weights  # the running statistics after the call
    parameters: dict[str, Parameter]  # by the weight's name
    tensors: dict[int, Any]  # the live value at each place that has one, whose gradient may be taken


class Traced(NamedTuple):
    """One call for the proof. Arrays have the shapes that the graph gives them."""

    results: list[Array]  # what the model returned
    outputs: list[Any]  # each layer's, or None for one that cannot be seen
    gradients: Weights  # of the trained weights, and under `output_of(place)` of as many values as can be had
    statistics: Weights  # the running statistics that the call would have left


class ShapeNeeded(UsageError):
    """The model does not state the shape of its input, and its weights do not settle it."""

    def __init__(self, why: str = "") -> None:
        cause = f"its input's shape is not stated{f' ({why})' if why else ''}"
        super().__init__(f"{cause}; give that of one row, as in --input-shape 3,224,224, or rows with --data")


class Original(ABC):
    """A user's model in its own framework. No method leaves it changed, and inputs come as `as_given` makes them."""

    conventions: ClassVar[tuple[str, ...]] = ()  # as an adapter declares them
    trains = True  # whether it has a training mode and gradients
    ours = False  # whether dropbench made the object from a user's code, so that nobody else holds it

    @abstractmethod
    def describe(self, shapes: Sequence[Shape] | None) -> Portable:
        """Read it for rows of these shapes, one for each input. The other methods are about the latest reading.

        Without shapes, take those that it states or that its weights settle, or raise ShapeNeeded. Raise UsageError
        for shapes that it cannot take. An unknown layer raises nothing.
        """

    @abstractmethod
    def outputs(self, inputs: list[Array]) -> list[Array]:
        """What it gives at inference when it is called in the usual way, with no recorder."""

    @abstractmethod
    def trace(self, inputs: list[Array], deltas: list[Array] | None) -> Traced:
        """A recorded call: at inference, or with `deltas` in training, with fresh masks each time.

        The gradients are those of sum(result * delta) over the outputs; each delta has its output's shape in the graph.
        If the call runs other layers than those that were read, every layer's output is None.
        """


def check_size(weights: int = 0, layers: int = 0, values: int = 0, inputs: int = 0) -> None:
    """Readers call this as soon as they know a count, before they load or run anything."""
    limits = [(weights, MOST_WEIGHTS, "weights"), (layers, MOST_LAYERS, "layers")]
    limits += [(values, MOST_VALUES, "values in its layers for one row"), (inputs, MOST_INPUTS, "values in an input")]
    for count, most, what in limits:
        if count > most:
            raise UsageError(
                f"the model has {count:,} {what}, and the limit is {most:,}; take a part of it, or a smaller input"
            )


def last_uses(model: Model) -> dict[int, int]:
    """For each place that is used, the last layer that reads it. The outputs are read after the last layer."""
    return {source: index for index, sources in enumerate([*model.sources, model.heads]) for source in sources}


def setting(number: float | str) -> float:
    """A layer's setting without the noise of having been stored in float32."""
    return float(f"{float(number):.7g}")
