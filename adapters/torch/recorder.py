"""One real call of a PyTorch model, as a graph with each layer's values."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dropbench.errors import UsageError
from dropbench.network import Array, BatchNorm, Noise, Operation, is_trained
from dropbench.network.operations.arrangement import Arrangement, Reshape
from dropbench.network.operations.dense import Embedding
from dropbench.network.operations.unknown import Unknown
from dropbench.porting.graph import Graph
from dropbench.porting.portable import Form, Parameter, Recording, Slot

from ..readers import Unsupported, learned, require, with_frozen
from .calls import Call, Calls, Value
from .met import Met, row_shape
from .operations import READERS
from .patterns import as_one
from .scripted import interpreted


def record(model: nn.Module, call: Callable[[], Any], inputs: Any) -> Recording:
    """`inputs` are the tensors that `call` gives to the model: one, a list or a dict.

    The recording's `tensors` are edges of autograd's graph, which stay right when a tensor is changed in place.
    """
    given = inputs if isinstance(inputs, Mapping) else dict(enumerate(tree_leaves(inputs)))
    tensors = {key: each for key, each in given.items() if isinstance(each, Tensor)}
    calls = Calls(model, list(tensors.values()))
    with interpreted(model), calls.following():
        result = call()
    names = [str(key) for key in tensors] if isinstance(inputs, Mapping) else input_names(model, len(tensors))
    recording = Reading(calls, names).recording(result, "dict" if isinstance(inputs, Mapping) else None)
    calls.forget()
    return recording


def forward_arguments(model: nn.Module) -> list[tuple[str, bool]]:
    """The name of each positional argument, and whether it must be given."""
    if isinstance(model, torch.jit.ScriptModule):
        return [(each.name, not each.has_default_value()) for each in model.forward.schema.arguments[1:]]
    found = inspect.signature(model.forward).parameters.values()
    return [(each.name, each.default is each.empty) for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]


def input_names(model: nn.Module, count: int) -> list[str]:
    names = [name for name, _ in forward_arguments(model)]
    return names[:count] if len(names) >= count else [f"input_{number}" for number in range(1, count + 1)]


def named_results(result: Any) -> tuple[dict[str, Tensor], Form]:
    """The tensors that a model returned, and in which form. Those in a list have no names of their own."""
    if isinstance(result, Mapping) and all(isinstance(each, Tensor) for each in result.values()):
        return {str(key): each for key, each in result.items()}, "dict"
    tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
    if not tensors:
        raise UsageError(f"the model returns a {type(result).__name__}, and no tensor")
    return {f"output_{n}": each for n, each in enumerate(tensors, 1)}, "one" if isinstance(result, Tensor) else "list"


class Reading:
    """Turns the calls that lead to the outputs into layers."""

    def __init__(self, calls: Calls, names: list[str]) -> None:
        self.calls, self.graph, self.rows = calls, Graph(), len(calls.inputs[0].array)
        self.training, self.with_gradient = calls.model.training, torch.is_grad_enabled()
        self.modules = {module: name for name, module in calls.model.named_modules()}
        self.places: dict[Value, int] = {}
        self.values: dict[int, Value] = {}  # the first at each place
        self.parameters: dict[str, Parameter] = {}
        self.owners: dict[str, tuple[int, Any]] = {}  # for each stored tensor, the first layer to use it and how
        self.truncated: set[Value] = set()  # cast to whole numbers, which only an embedding may use
        self.is_cut = False  # whether some gradient is stopped on its way back
        for name, value in zip(names, calls.inputs, strict=True):
            place = self.graph.input(name, value.array.shape[1:], value.array.dtype.name)
            self.places[value], self.values[place] = place, value
            if value.array.dtype.kind == "f" and value.array.dtype != np.float32:
                self.graph.obstacle("", f"its input {name!r} is {value.array.dtype}, not float32")

    def recording(self, result: Any, takes: Form | None) -> Recording:
        graph, (tensors, gives) = self.graph, named_results(result)
        results = [self.calls.value_of(each) for each in tensors.values()]
        for call, value in self._needed(results):
            self._read(Met(call, value, self.rows))
        for call in self.calls.escapes:
            on_data = any(each.inputs for each in call.operands)
            what = f"it hands {'the data' if on_data else 'random numbers'} to Python with {call.name}, and may branch"
            graph.obstacle(self._name(call), what, in_training=self.training and not on_data)
        for value in results:
            value.copy = value.tensor.detach().clone()  # the caller may go on to change it
        slots = []
        for name, value in zip(tensors, results, strict=True):
            if not value.inputs or value in self.truncated or row_shape(value, self.rows) is None:
                what = "an output that is not computed row by row in PyTorch's own functions"
                self._unknown(name, what, value, [value] if value.inputs else self.calls.inputs)
            slots.append(Slot(name=name, shape=graph.shapes[self.places[value]] if value.tensor.ndim > 1 else ()))
        network = graph.portable([self.places[value] for value in results], slots, takes, gives, states_shapes=False)
        x = np.concatenate([value.array.reshape(self.rows, -1) for value in self.calls.inputs], 1, dtype=np.float32)
        kept = {name: each for name, each in self.parameters.items() if not is_trained(name)}
        statistics = {name: np.array(each.live.numpy(force=True)) for name, each in kept.items()}
        edges = {
            place: value.edge
            for place, value in self.values.items()
            # A view that is changed in place passes its gradient on by another way.
            if value.edge and not (value.is_changed and value.tensor._is_view())
            if not self.is_cut or place in network.model.after_trained
        }
        outputs = [self._output(place) for place in range(len(graph.layers))]
        return Recording(result, network, x, outputs, statistics, self.parameters, edges)

    def _needed(self, results: list[Value]) -> list[tuple[Call, Value]]:
        wanted, found = set(results), []
        for call in reversed(self.calls.calls):
            for value in reversed(call.results):
                if value in wanted and value.inputs:
                    found.append((whole := as_one(call), value))
                    wanted.update(whole.operands)
        return found[::-1]

    def _output(self, place: int) -> Array | None:
        shape, value = (self.rows, *self.graph.shapes[place]), self.values.get(place)
        if value is not None and value.array.size == np.prod(shape) and value.array.dtype.kind != "c":
            return value.array.reshape(shape).astype(np.float32, copy=False)
        # Only other unknown layers use a value that has no rows.
        return np.zeros(shape, np.float32) if isinstance(self.graph.layers[place], Unknown) else None

    def _name(self, call: Call, origins: frozenset[str] = frozenset()) -> str:
        module = self.modules.get(call.module, "") if call.module is not None else ""
        if module and call.module is not None and not any(call.module.children()):
            return module
        if origins:
            return min(origins).partition(".parametrizations")[0].rpartition(".")[0] or min(origins)
        return f"{module}.{call.name}" if module else call.name if call.name.isidentifier() else "in_place"

    def _read(self, met: Met) -> None:
        call, value = met.call, met.result
        name = self._name(call, frozenset().union(*(each.origins for each in call.operands)))
        try:
            require(call.name in READERS, "")
            shapes = [row_shape(each, self.rows) for each in (*met.sources, value)]
            require(None not in shapes, "on values whose first axis is not the batch's")
            reader = READERS[call.name]
            try:
                bound = inspect.signature(reader).bind(met, *call.arguments, **call.options)
            except TypeError:
                raise Unsupported(f"with {', '.join(call.options) or 'other arguments'}") from None
            layers = self._checked(met, reader(*bound.args, **bound.kwargs))
        except (Unsupported, ValueError) as error:  # the graph refuses settings that are out of its range
            own = call.module is not None and type(call.module).__module__.startswith("torch.nn.")
            is_layer = own and name == self.modules.get(call.module) and not isinstance(call.module, nn.Sequential)
            what = f"nn.{type(call.module).__name__}" if is_layer else f"a call of {call.name}"
            why = str(error) if isinstance(error, Unsupported) else "with settings that the other frameworks lack"
            self._unknown(name, f"{what} {why}".strip(), value, met.sources)
        else:
            self._add(name, met, layers)

    def _checked(self, met: Met, found: Operation | list[Operation]) -> list[Operation]:
        """The layers, with a last reshape if the call also added or removed axes."""
        layers, shapes = [found] if isinstance(found, Operation) else found, list(map(met.shape_of, met.sources))
        given, made = met.sources[0].tensor, met.result.tensor
        require(not made.is_floating_point() or made.dtype == torch.float32, "that is not in float32")
        is_truncated = any(each in self.truncated for each in met.sources)
        if is_truncated or (given.is_floating_point() and not made.is_floating_point()):
            require(all(isinstance(each, Arrangement | Embedding) for each in layers), "on values cut to whole numbers")
            if not any(isinstance(each, Embedding) for each in layers):
                self.truncated.add(met.result)
        for layer in layers:
            require(layer.joins == (len(shapes) > 1), "on several values")
            shapes = [layer.output_shape(*shapes)]
        due = met.shape_of(met.result)
        require(np.prod(shapes[0]) == np.prod(due), f"that gives rows of shape {due}")
        return layers if shapes[0] == due else [*layers, Reshape(shape=due)]

    def _unknown(self, name: str, what: str, value: Value, sources: list[Value]) -> None:
        shape = row_shape(value, self.rows)
        shape = shape if shape and all(shape) else (1,)
        self.places[value] = place = self.graph.unknown(name, what, shape, *(self.places[each] for each in sources))
        self.values[place] = value

    def _add(self, name: str, met: Met, layers: list[Operation]) -> None:
        graph, sources = self.graph, [self.places[each] for each in met.sources]
        is_cut = met.call.name in ("detach", "data") or (self.with_gradient and not met.call.with_gradient)
        if is_cut and any(self.graph.trains_before(source) for source in sources):
            met.in_training.append("it stops the gradient on its way to earlier layers that train")
        self.is_cut |= is_cut
        for number, layer in enumerate(layers):
            if number == 0 and met.weights:
                sources = [self._with_weights(name, met, layer, sources[0], is_cut)]
            else:
                sources = [graph.add(f"{name}.{layer.kind}" if number else name, layer, *sources)]
            if isinstance(layer, Noise) and met.acts != self.training and getattr(layer, "rate", True):
                (graph.stuck_on if met.acts else graph.stuck_off).append(graph.names[sources[0]])
        for what in met.in_training:
            graph.obstacle(name, what, in_training=True)
        self.places[met.result] = sources[0]
        self.values.setdefault(sources[0], met.result)

    def _with_weights(self, name: str, met: Met, layer: Operation, source: int, is_cut: bool) -> int:
        graph, values = self.graph, {role: value for role, (value, _) in met.weights.items()}
        arrays = {role: to_spec(value.array) for role, (value, to_spec) in met.weights.items()}
        trains = {role: not is_cut and self._trains(values[role]) for role in learned(values)}
        layer = with_frozen(layer, trains)
        if isinstance(layer, BatchNorm):
            layer = layer.replace(held=self.training and not met.acts)
            if met.acts and not self.training:
                graph.obstacle(name, "it uses the batch's statistics at inference")
        for role, value in values.items():
            if value.is_random:
                met.in_training.append(f"its {role} is random, as in DropConnect")
            elif value.call and value.origins and trains.get(role, True) and value.call.name not in ("view", "reshape"):
                origins = " and ".join(sorted(each.rpartition(".")[2] for each in value.origins))
                graph.extra(name, f"its {role} is computed from {origins}, as pruning and weight norm do")
        use = layer.kind, {role: (value.origins, arrays[role].strides) for role, value in values.items()}
        origins_used = [origin for value in values.values() for origin in value.origins]
        earlier = [self.owners[origin] for origin in origins_used if origin in self.owners]
        if earlier and all(how == use for _, how in earlier) and not isinstance(layer, BatchNorm):
            owner = earlier[0][0]
            if all(np.array_equal(array, graph.weights[f"{owner}.{role}"]) for role, array in arrays.items()):
                return graph.add(name, layer.replace(shares=graph.names[owner]), source)
        if earlier:
            other = graph.names[earlier[0][0]]
            met.in_training.append(f"it shares weights with {other!r} in a way that cannot be written")
        place = graph.add(name, layer, source, **arrays)
        self.owners = dict.fromkeys(origins_used, (place, use)) | self.owners
        for role, (value, to_spec) in met.weights.items():
            self.parameters[f"{place}.{role}"] = Parameter(value.tensor, to_spec)
        return place

    def _trains(self, value: Value) -> bool:
        if self.with_gradient or value.call is None:
            return value.tensor.requires_grad
        return any(tensor.requires_grad for name, tensor in self.calls.stored.values() if name in value.origins)
