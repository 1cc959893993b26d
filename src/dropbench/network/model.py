"""What a model is: a graph of layers, with its task, loss and optimizer."""

import math
from collections.abc import Collection
from functools import cached_property
from itertools import count
from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from dropbench.frozen import Frozen
from dropbench.network.arrays import Array, Shape, Weights, index_and_role, is_trained, named, renumbered, spans
from dropbench.network.operations.arrangement import Arrangement
from dropbench.network.operations.base import Layer, Operation
from dropbench.network.operations.dense import Embedding
from dropbench.network.operations.noise import Noise
from dropbench.network.operations.normalization import BatchNorm
from dropbench.network.operations.unknown import Unknown
from dropbench.network.training import Loss, Optimizer, Task


class Input(Frozen):
    name: str = "input"
    shape: tuple[PositiveInt, ...] = Field(min_length=1)


class Model(Frozen):
    """All that an adapter needs to build a network and train it.

    A value has a *place*: a layer's output has the layer's index, and the inputs have -1, -2 and so on. A batch is
    always flat, (rows, inputs), and holds the `parts` one after another. The scores are the `outputs` in the same way.
    """

    inputs: PositiveInt
    layers: tuple[Layer, ...]
    task: Task
    optimizer: Optimizer = Field(default_factory=Optimizer)
    batch_size: PositiveInt = 32
    steps_per_epoch: PositiveInt = 1
    parts: tuple[Input, ...] = ()  # by default one flat input
    outputs: tuple[str, ...] = ()  # by default the last layer
    loss: Loss = Field(default_factory=Loss)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if (size := sum(math.prod(each.shape) for each in self.named_inputs.values())) != self.inputs:
            raise ValueError(f"the inputs' shapes hold {size} values, and a row of the data has {self.inputs}")
        for name in (name for group in self.optimizer.groups for name in group.layers):
            self._place_of(name, len(self.layers))
        for index, layer in enumerate(self.layers):
            if layer.shares and self.weight_shapes(index) != self.weight_shapes(self.owner(index)):
                raise ValueError(f"{self.describe(index)} needs other weights than {layer.shares!r} has")
            if isinstance(layer.frozen, tuple) and not set(layer.frozen) <= self.weight_shapes(index).keys():
                raise ValueError(
                    f"{self.describe(index)} can freeze {', '.join(self.weight_shapes(index)) or 'nothing'}"
                )
        if self.widths and self.shapes is not None:  # each raises for a layer that does not fit
            self._check_loss()
        return self

    def _check_loss(self) -> None:
        loss, classes = self.loss, max(2, self.widths[-1])
        if self.task == "regression" and (loss.label_smoothing or loss.class_weights):
            raise ValueError("label_smoothing and class_weights are for classes, and this is a regression")
        if self.task != "regression" and loss.kind != "squared":
            raise ValueError(f"the loss {loss.kind!r} is for a regression; classes take cross-entropy")
        if loss.class_weights and self.task == "binary" and self.widths[-1] > 1:
            raise ValueError("class_weights needs a single target")
        if loss.class_weights and len(loss.class_weights) != classes:
            raise ValueError(f"class_weights needs a weight for each of the {classes} classes")

    @cached_property
    def named_inputs(self) -> dict[int, Input]:
        """By place."""
        return dict(zip(count(-1, -1), self.parts or [Input(shape=(self.inputs,))]))

    @cached_property
    def columns(self) -> dict[int, slice]:
        """Where each input lies in a flat batch, by place."""
        return dict(zip(self.named_inputs, spans(each.shape for each in self.named_inputs.values()), strict=True))

    @cached_property
    def places(self) -> dict[str, int]:
        """Of the inputs, and of the layers that have a name."""
        pairs = [(each.name, place) for place, each in self.named_inputs.items()]
        pairs += [(layer.name, index) for index, layer in enumerate(self.layers)]
        places: dict[str, int] = {}
        for name, place in pairs:
            if name and places.setdefault(name, place) != place:
                raise ValueError(f"two layers or inputs are called {name!r}; rename one")
        return places

    @cached_property
    def sources(self) -> list[tuple[int, ...]]:
        """The places of each layer's inputs."""
        sources = []
        for index, layer in enumerate(self.layers):
            sources.append(tuple(self._place_of(name, index) for name in layer.inputs) or (index - 1,))
            if layer.joins != (len(sources[-1]) > 1) and not isinstance(layer, Unknown):
                wanted = "two or more layers under `inputs`" if layer.joins else "one input"
                raise ValueError(f"{self.describe(index)} takes {wanted}")
        return sources

    @cached_property
    def heads(self) -> tuple[int, ...]:
        """The places of the outputs."""
        return tuple(self._place_of(name, len(self.layers)) for name in self.outputs) or (len(self.layers) - 1,)

    @cached_property
    def row_shapes(self) -> dict[int, Shape]:
        """Of the value at each place."""
        shapes: dict[int, Shape] = {place: each.shape for place, each in self.named_inputs.items()}
        for index, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            try:
                shapes[index] = layer.output_shape(*(shapes[source] for source in sources))
                layer.weight_shapes(shapes[sources[0]])
            except ValueError as error:
                raise ValueError(f"{self.describe(index)}: {error}") from None
        return shapes

    @cached_property
    def widths(self) -> list[int]:
        """The values in a row of the input and after each layer. The last counts those of all outputs."""
        sizes = {place: math.prod(shape) for place, shape in self.row_shapes.items()}
        between = [sizes[index] for index in range(len(self.layers) - 1)]
        return [self.inputs, *between, sum(sizes[head] for head in self.heads)]

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Each weight's shape, under the name '<layer index>.<role>'."""
        owners = [index for index, layer in enumerate(self.layers) if not layer.shares]
        return {name: shape for index in owners for name, shape in named(index, self.weight_shapes(index)).items()}

    @cached_property
    def trained(self) -> list[str]:
        """The weights that the optimizer updates."""
        names = ((name, *index_and_role(name)) for name in self.shapes if is_trained(name))
        return [name for name, index, role in names if not self.layers[index].is_frozen(role)]

    @cached_property
    def after_trained(self) -> list[int]:
        """The layers whose outputs depend on a trained weight, and so get a gradient in training."""
        owners = {index_and_role(name)[0] for name in self.trained}
        found: dict[int, None] = {}
        for index, sources in enumerate(self.sources):
            if self.owner(index) in owners or any(source in found for source in sources):
                found[index] = None
        return list(found)

    @cached_property
    def groups(self) -> list[tuple[Optimizer, list[str]]]:
        """The trained weights, by the settings that they train with. No group is empty."""
        own = self.optimizer
        settings = {self.places[name]: own.of_group(group) for group in own.groups for name in group.layers}
        others = own.replace(groups=())
        groups: dict[Optimizer, list[str]] = {}
        for name in self.trained:
            groups.setdefault(settings.get(index_and_role(name)[0], others), []).append(name)
        return list(groups.items())

    @cached_property
    def code_limits(self) -> Array:
        """For each column of a batch, the entries of the embedding that reads it, or 0 if it is an ordinary number."""
        columns = self.split(np.arange(1, self.inputs + 1)[None])
        limits = np.zeros(self.inputs + 1, np.int64)
        for index, (layer, (source, *_)) in enumerate(zip(self.layers, self.sources, strict=True)):
            if isinstance(layer, Arrangement) and source in columns:
                columns[index] = layer.arranged(columns[source])
            elif isinstance(layer, Embedding) and source in columns:
                read = columns[source].ravel()
                limits[read] = np.where(limits[read], np.minimum(limits[read], layer.entries), layer.entries)
            elif isinstance(layer, Embedding):
                raise ValueError(f"{self.describe(index)} must read columns of the input, not computed values")
        return limits[1:]

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def schedule_steps(self) -> int:
        """The schedule's `epochs`, counted in updates."""
        schedule = self.optimizer.schedule
        return max(1, round(schedule.epochs * self.steps_per_epoch)) if schedule else 1

    @cached_property
    def is_chain(self) -> bool:
        """Whether each layer takes the one before, from one input to one output."""
        in_line = all(sources == (index - 1,) for index, sources in enumerate(self.sources))
        return in_line and len(self.named_inputs) == 1 and self.heads == (len(self.layers) - 1,)

    @property
    def stacks(self) -> bool:
        """Whether it can train in a stack: a plain chain of dense layers."""
        plain = (layer.stacks and not (layer.shares or layer.frozen) for layer in self.layers)
        held = (isinstance(layer, BatchNorm) and layer.held for layer in self.layers)
        flat = all(len(shape) == 1 for shape in self.row_shapes.values())
        return self.is_chain and flat and all(plain) and not any(held) and not self.optimizer.clip_norm

    @cached_property
    def noise(self) -> dict[int, Noise]:
        """Dropout and its family, by index."""
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, Noise)}

    def has(self, kind: str) -> bool:
        """Any of dropout's family counts as "dropout"."""
        return bool(self.noise) if kind == "dropout" else any(layer.kind == kind for layer in self.layers)

    def input_shape(self, index: int) -> Shape:
        """Of a row of the layer's first input."""
        return self.row_shapes[self.sources[index][0]]

    def weight_shapes(self, index: int) -> dict[str, Shape]:
        return self.layers[index].weight_shapes(self.input_shape(index))

    def owner(self, index: int) -> int:
        """The layer under whose index this one's weights stand."""
        if (shares := self.layers[index].shares) is None:
            return index
        if (place := self._place_of(shares, index)) < 0 or self.layers[place].kind != self.layers[index].kind:
            raise ValueError(f"{self.describe(index)} can share only with an earlier layer of its own kind")
        return self.owner(place)

    def describe(self, place: int) -> str:
        if place < 0:
            return f"input {self.named_inputs[place].name!r}"
        layer = self.layers[place]
        return f"layer {layer.name!r} ({layer.kind})" if layer.name else f"layer {place} ({layer.kind})"

    def split(self, x: Any) -> dict[int, Any]:
        """A flat batch as the inputs, by place."""
        rows = x.shape[:-1]
        return {place: x[..., span].reshape((*rows, *self.row_shapes[place])) for place, span in self.columns.items()}

    def values(self, x: Any, outputs: list[Any]) -> dict[int, Any]:
        """A batch and each layer's output, by place."""
        return self.split(x) | dict(enumerate(outputs))

    def joined(self, values: Any) -> Array:
        """The scores, (rows, outputs), from the values at each place."""
        flat = []
        for head in self.heads:
            flat.append(values[head].reshape((*values[head].shape[: -len(self.row_shapes[head])], -1)))
        return flat[0] if len(flat) == 1 else np.concatenate(flat, -1)

    def with_layers(self, indexes: Collection[int], **changes: Any) -> Self:
        return self.swapped({index: self.layers[index].replace(**changes) for index in indexes})

    def swapped(self, others: dict[int, Operation]) -> Self:
        return self.replace(layers=tuple(others.get(index, layer) for index, layer in enumerate(self.layers)))

    def with_optimizer(self, **changes: Any) -> Self:
        return self.replace(optimizer=self.optimizer.replace(**changes))

    def with_loss(self, **changes: Any) -> Self:
        return self.replace(loss=self.loss.replace(**changes))

    def without_dropout(self, weights: Weights) -> tuple["Model", Weights]:
        """The same network with none of dropout's family, and `weights` under the names that they have there."""
        noise = self.noise
        kept = [index for index in range(len(self.layers)) if index not in noise]
        names = {place: name for name, place in self.places.items()}

        def name_of(place: int) -> str:
            return name_of(self.sources[place][0]) if place in noise else names.get(place, f"#{place}")

        layers, outputs = [self.layers[index] for index in kept], tuple(map(name_of, self.heads))
        if any(layer.inputs for layer in self.layers) or self.outputs:
            layers = [
                layer.replace(name=name_of(index), inputs=tuple(map(name_of, self.sources[index])))
                for index, layer in zip(kept, layers, strict=True)
            ]
        else:
            outputs = ()
        model = self.replace(layers=layers, outputs=outputs, optimizer=self.optimizer.replace(groups=()))
        return model, renumbered(weights, zip(kept, count()))

    def _place_of(self, name: str, before: int) -> int:
        if self.places.get(name, before) >= before:
            earlier = ", ".join(each for each, place in self.places.items() if place < before)
            raise ValueError(f"no earlier layer or input is called {name!r}; choose from {earlier}")
        return self.places[name]
