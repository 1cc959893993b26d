"""Collects a graph as a reader meets its layers."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from dropbench.errors import UsageError
from dropbench.network import Array, Input, Model, Operation, Shape, Weights, is_trained, named
from dropbench.network.operations.unknown import Unknown
from dropbench.porting.portable import Form, Portable, Remark, Slot, check_size


class Graph:
    """Values are known by their places, as in `Model`. Names are made unique here."""

    def __init__(self) -> None:
        self.inputs: list[Slot] = []
        self.layers: list[Operation] = []
        self.sources: list[tuple[int, ...]] = []
        self.weights: Weights = {}
        self.names: dict[int, str] = {}
        self.shapes: dict[int, Shape] = {}
        self.obstacles: list[Remark] = []
        self.extras: list[Remark] = []
        self.stuck_on: list[str] = []
        self.stuck_off: list[str] = []
        self.notes: list[str] = []

    def input(self, name: str, shape: Shape, dtype: str = "float32") -> int:
        self.inputs.append(Slot(name=name, shape=shape, dtype=dtype))
        place = -len(self.inputs)
        self.names[place], self.shapes[place] = self._unique(name), tuple(shape) or (1,)
        return place

    def add(self, name: str, layer: Operation, *sources: int, **weights: Array | None) -> int:
        """The place of a new layer. Its weights come by role, in the spec's layout, and None is left out.

        For a layer that uses an earlier one's weights, set `shares=graph.names[place]` and give none.
        """
        own = {role: array for role, array in weights.items() if array is not None}
        try:
            shape = layer.output_shape(*(self.shapes[source] for source in sources))
            needed = {} if layer.shares else layer.weight_shapes(self.shapes[sources[0]])
        except ValueError as error:
            raise UsageError(f"layer {name!r}: {error}") from None
        if needed != (given := {role: array.shape for role, array in own.items()}):
            raise UsageError(
                f"layer {name!r} needs weights of the shapes {needed}, not {given}; are they this model's?"
            )
        if not all(np.isfinite(array).all() for array in own.values()):
            raise UsageError(f"layer {name!r} has NaN or infinite weights; use an earlier checkpoint")
        place = len(self.layers)
        self.names[place], self.shapes[place] = self._unique(name or layer.kind), tuple(shape)
        for dtype in {array.dtype.name for array in own.values()} - {"float32"}:
            self.obstacle(self.names[place], f"its weights are {dtype}, not float32")
        self.layers.append(layer)
        self.sources.append(sources)
        self.weights |= named(place, {role: np.array(array, np.float32, order="C") for role, array in own.items()})
        return place

    def unknown(self, name: str, what: str, shape: Shape, *sources: int) -> int:
        """A layer that has no formula here. `what` completes "it is ...", and `shape` is that of an output row."""
        place = self.add(name, Unknown(what=what, shape=tuple(shape) or (1,)), *sources)
        self.obstacle(self.names[place], f"it is {what}")
        return place

    def obstacle(self, layer: str, what: str, in_training: bool = False) -> None:
        self.obstacles.append(Remark(layer=layer, what=what, in_training=in_training))

    def extra(self, layer: str, what: str) -> None:
        """Give the figures too, as in "its kernel has an L2 penalty of 0.01"."""
        self.extras.append(Remark(layer=layer, what=what, in_training=True))

    def trains_before(self, place: int) -> bool:
        """Whether the value at `place` depends on a weight that trains."""
        before = {place}
        for index in range(place, -1, -1):
            if index in before:
                layer, shape = self.layers[index], self.shapes[self.sources[index][0]]
                if any(is_trained(f".{role}") and not layer.is_frozen(role) for role in layer.weight_shapes(shape)):
                    return True
                before.update(self.sources[index])
        return False

    def portable(
        self,
        heads: Sequence[int],
        outputs: Sequence[Slot] = (),
        takes: Form | None = None,
        gives: Form | None = None,
        states_shapes: bool = True,
    ) -> Portable:
        """`heads` are the outputs' places. Give `outputs` if they have keys, or shapes other than the graph's."""
        if not self.layers:
            raise UsageError("the model has no layers")
        values = sum(map(math.prod, self.shapes.values()))
        check_size(sum(array.size for array in self.weights.values()), len(self.layers), values)
        layers = []
        for place, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            inputs = () if sources == (place - 1,) else tuple(self.names[source] for source in sources)
            layers.append(layer.replace(name=self.names[place], inputs=inputs))
        parts = [Input(name=self.names[place], shape=self.shapes[place]) for place in range(-1, ~len(self.inputs), -1)]
        fields: dict[str, Any] = {
            "inputs": sum(math.prod(part.shape) for part in parts),
            "parts": parts,
            "layers": layers,
            "outputs": [self.names[head] for head in heads],
            "task": "regression",
        }
        model = Model.parse(fields)
        try:
            if model.has("embedding"):
                _ = model.code_limits
        except ValueError as error:
            self.obstacle("", str(error))
        return Portable(
            model=model,
            weights=self.weights,
            inputs=tuple(self.inputs),
            outputs=tuple(outputs or (Slot(name=self.names[head], shape=self.shapes[head]) for head in heads)),
            takes=takes or ("list" if len(parts) > 1 else "one"),
            gives=gives or ("list" if len(heads) > 1 else "one"),
            states_shapes=states_shapes,
            obstacles=tuple(dict.fromkeys(self.obstacles)),
            extras=tuple(dict.fromkeys(self.extras)),
            stuck_on=tuple(self.stuck_on),
            stuck_off=tuple(self.stuck_off),
            notes=tuple(dict.fromkeys(self.notes)),
        )

    def _unique(self, name: str) -> str:
        taken = set(self.names.values())
        return name if name not in taken else next(each for n in count(2) if (each := f"{name}_{n}") not in taken)
