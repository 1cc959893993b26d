"""From a recorded run to the graph, through a framework's table of readers."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dropbench.errors import UsageError
from dropbench.network import Array, BatchNorm, Operation, Shape, named
from dropbench.network.operations.arrangement import Arrangement, Flatten
from dropbench.network.operations.dense import Embedding
from dropbench.network.operations.unknown import Unknown
from dropbench.porting.graph import Graph
from dropbench.porting.portable import check_size

from ..readers import Unsupported, require, with_frozen
from .forms import ACROSS_ROWS
from .program import Call, Program, Read, Value, Weight, read

Composed = Callable[[Value], Read | None]


class Readers:
    """How one framework's operators are read.

    A reader takes the value to explain, the operator's inputs, and its settings as keywords. A setting that the reader
    does not name makes the layer unknown, unless it is `harmless`.
    """

    def __init__(self, harmless: Collection[str] = ()) -> None:
        self.harmless = harmless
        self.single: dict[str, Callable[..., Read]] = {}
        self.composed: dict[str, list[Composed]] = defaultdict(list)

    def reads(self, *operators: str) -> Callable[[Callable[..., Read]], Callable[..., Read]]:
        def register(reader: Callable[..., Read]) -> Callable[..., Read]:
            self.single |= dict.fromkeys(operators, reader)
            return reader

        return register

    def composes(self, *last_operators: str) -> Callable[[Composed], Composed]:
        """For one layer that is made of several calls. The reader gives None if the value was not made so."""

        def register(reader: Composed) -> Composed:
            for operator in last_operators:
                self.composed[operator].append(reader)
            return reader

        return register

    def of_call(self, value: Value) -> Read:
        """The reading of the one call that made `value`. Raises Unsupported."""
        call = value.made_by
        require(call.operator in self.single, "")
        reader = self.single[call.operator]
        settings = {key: each for key, each in call.settings.items() if key not in self.harmless}
        known = inspect.signature(reader).parameters
        others = [f"{key}={each}" for key, each in settings.items() if key not in known]
        require(not others, f"with {', '.join(others)}")
        return reader(value, *call.inputs, **settings)


class Step(NamedTuple):
    """One layer. A value is known by its place, as in `Model`."""

    layer: Operation
    sources: tuple[int, ...]
    weights: dict[str, Weight]
    call: Call
    value: Value | None  # None for one inside an operator


def _is_same(layer: Operation, other: Operation) -> bool:
    """Only a run in training shows that a batch norm is held, and an unknown layer may look like any other."""
    return isinstance(layer, Unknown) or layer.model_dump(exclude={"held"}) == other.model_dump(exclude={"held"})


class Reading:
    """The layers that lead to a run's outputs."""

    def __init__(self, program: Program, readers: Readers, flattened: Collection[str] = ()) -> None:
        """The inputs that are `flattened` were given flat to a model that takes them in any shape."""
        self.program, self.readers = program, readers
        self.steps: list[Step] = []
        self.places = {value: ~number for number, value in enumerate(program.inputs.values())}
        if not all(value.varies for value in program.outputs):
            raise UsageError("one of its outputs is not computed from its inputs by the framework's operators")
        for value in (program.inputs[name] for name in flattened):
            self.steps.append(Step(Flatten(), (self.places[value],), {}, Call("Flatten", "flatten", {}, []), value))
            self.places[value] = len(self.steps) - 1
        self.users = self._users()
        for value, found in reversed(self._reads().items()):
            self._add(value, found)
        check_size(layers=len(self.steps))
        self.heads = [self.places[value] for value in program.outputs]

    def output(self, step: Step) -> Array | None:
        if step.value is None or not self._has_rows(step.value):
            return None
        return step.value.array.reshape(-1, *step.value.shape)

    def aligned(self, layers: Sequence[Operation]) -> list[Step | None]:
        """This run's step for each layer of another run, or None for a layer that did not run here."""
        found: list[Step | None] = []
        position = 0
        for layer in layers:
            if position < len(self.steps) and _is_same(layer, self.steps[position].layer):
                found.append(self.steps[position])
                position += 1
            else:
                found.append(None)
        return found

    def weights(self) -> dict[str, Weight]:
        """By the graph's names. A layer that shares has none."""
        owners = self._owners()
        own = (named(index, step.weights) for index, step in enumerate(self.steps) if index not in owners)
        return {name: weight for each in own for name, weight in each.items()}

    def graph(self, trains: bool = True) -> Graph:
        """Without `trains`, nothing is known of which weights are trained, and all of them will be."""
        graph, owners = Graph(), self._owners()
        first_users: dict[Value, int] = {}
        for name, given in self.program.inputs.items():
            graph.input(name, given.array.shape[1:], given.array.dtype.name)
        for index, (layer, sources, weights, call, value) in enumerate(self.steps):
            if isinstance(layer, Unknown):
                graph.unknown(call.name or call.operator, layer.what, layer.shape, *sources)
                continue
            name = call.name if weights or value else f"{call.name}_{layer.kind}".lstrip("_")
            layer = with_frozen(layer, {role: each.value.trained or not trains for role, each in weights.items()})
            if index in owners:
                graph.add(name, layer.replace(shares=graph.names[owners[index]]), *sources)
                continue
            graph.add(name, layer, *sources, **{role: each.to_spec(each.value.array) for role, each in weights.items()})
            for role, (weight, _) in weights.items() if trains else ():
                is_running = isinstance(layer, BatchNorm) and role not in layer.trained_roles and not layer.held
                if (weight.trained or is_running) and (first := first_users.setdefault(weight, index)) != index:
                    what = f"its {role} is also a weight of layer {graph.names[first]!r}"
                    graph.obstacle(graph.names[index], what, in_training=True)
                elif weight.trained and weight.call:
                    what = f"its {role} is computed from other weights, by {weight.call.operator}"
                    graph.obstacle(graph.names[index], what, in_training=True)
        return graph

    def _owners(self) -> dict[int, int]:
        """For each layer that has just the weights of an earlier one, that one."""
        first: dict[Any, int] = {}
        owners = {}
        for index, (layer, _, weights, _, _) in enumerate(self.steps):
            if weights and not isinstance(layer, BatchNorm):
                uses = ((role, each.value, each.to_spec(each.value.array).strides) for role, each in weights.items())
                key = (layer.kind, *uses)
                if first.setdefault(key, index) != index:
                    owners[index] = first[key]
        return owners

    def _users(self) -> dict[Value, set[Call | None]]:
        """The calls that take each value on the way to an output. None is the model's caller."""
        users: dict[Value, set[Call | None]] = {value: {None} for value in self.program.outputs}
        for call in reversed(self.program.calls):
            if any(value in users and value.varies for value in call.outputs):
                for given in call.given:
                    users.setdefault(given, set()).add(call)
        return users

    def _reads(self) -> dict[Value, Read]:
        """From the outputs back, so that a composed layer takes in its parts before they are read by themselves."""
        wanted, reads = set(self.program.outputs), {}
        for value in (value for call in reversed(self.program.calls) for value in reversed(call.outputs)):
            if value in wanted:
                reads[value] = self._read(value)
                wanted.update(reads[value].sources)
        return reads

    def _read(self, value: Value) -> Read:
        call = value.made_by
        for reader in self.readers.composed[call.operator]:
            try:
                if (found := reader(value)) and self._is_closed(value, found):
                    return self._checked(value, found)
            except ValueError:
                continue
        try:
            return self._checked(value, self.readers.of_call(value))
        except ValueError as error:
            how = str(error) if isinstance(error, Unsupported) else "with settings or shapes that no layer here has"
        shape = value.shape if self._has_rows(value) else (max(1, math.ceil(value.array.size / self.program.rows)),)
        sources = [each for each in dict.fromkeys(call.given) if each.varies]
        return read(sources, Unknown(what=f"{call.operator} {how}".strip(), shape=shape))

    def _is_closed(self, value: Value, found: Read) -> bool:
        """Whether nothing else uses the values inside a composed layer."""
        inside = [value]
        for each in inside:
            given = each.call.given if each.call else []
            inside += [one for one in given if one.varies and one not in found.sources and one not in inside]
        calls = {each.call for each in inside}
        return None not in calls and all(self.users[each] <= calls for each in inside[1:])

    def _has_rows(self, value: Value) -> bool:
        return value.array.shape[:1] == (self.program.rows,) and value.array.size > 0

    def _checked(self, value: Value, found: Read) -> Read:
        require(all(source.varies for source in found.sources), "that takes a constant in place of a computed value")
        require(not any(weight.value.varies for weight in found.weights.values()), "whose weights are computed values")
        require(all(map(self._has_rows, (value, *found.sources))), ACROSS_ROWS)
        if not all(isinstance(layer, Arrangement | Embedding) for layer in found.layers):
            require(value.array.dtype.kind == "f", f"of {value.array.dtype} values")
        shapes: list[Shape] = [source.shape for source in found.sources]
        for layer in found.layers:
            shapes = [tuple(layer.output_shape(*shapes))]
        require(shapes == [value.shape], f"that gives rows of shape {value.shape}, unlike any layer here")
        return found

    def _add(self, value: Value, found: Read) -> None:
        sources, shapes = tuple(self.places[each] for each in found.sources), [each.shape for each in found.sources]
        call = replace(value.made_by, name=found.name) if found.name else value.made_by
        for number, layer in enumerate(found.layers, start=1):
            weights = found.weights if layer.weight_shapes(shapes[0]) else {}
            self.steps.append(Step(layer, sources, weights, call, value if number == len(found.layers) else None))
            sources, shapes = (len(self.steps) - 1,), [layer.output_shape(*shapes)]
        self.places[value] = sources[0]
