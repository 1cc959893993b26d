"""One real call of an MXNet model, as the graph with each layer's values."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from mxnet import autograd, gluon, nd, sym

from dropbench.network import BatchNorm, Noise, Weights, is_trained
from dropbench.porting.graph import Graph
from dropbench.porting.portable import Form, Parameter, Portable, Recording, Slot

from ..dataflow.reading import Reading
from ..readers import learned
from .operations import READERS
from .symbols import Node, SymbolGraph, parsed
from .tape import Tape, has_wrong_gradient, listed


class Stored(NamedTuple):
    """A parameter of a block, or a variable of a symbol."""

    name: str
    array: nd.NDArray
    owner: Any  # the Gluon parameter, or else the name again
    fixed: bool
    lr_mult: float
    wd_mult: float

    @property
    def trained(self) -> bool:
        return not self.fixed and self.lr_mult != 0


def of_block(block: gluon.Block, device: Any) -> list[Stored]:
    made = (each for each in block.collect_params().values() if each._data is not None)
    return [
        Stored(each.name, each.data(device), each, each.grad_req == "null", each.lr_mult, each.wd_mult) for each in made
    ]


def of_symbol(graph: SymbolGraph, arrays: Mapping[str, nd.NDArray], fixed: Collection[str]) -> list[Stored]:
    stored = []
    for name in (name for name in graph.variables if name in arrays):
        own = graph.variables[name].attributes
        constant = own.get("__init__", "").startswith(f"Constant_{name}")  # how Gluon exports one
        multipliers = (float(own.get(key, 1)) for key in ("__lr_mult__", "__wd_mult__"))
        stored.append(Stored(name, arrays[name], name, constant or name in fixed, *multipliers))
    return stored


class Run:
    """A finished call, and the layers that it went through."""

    def __init__(self, tape: Tape, result: Any, stored: Sequence[Stored], flattened: Collection[str] = ()) -> None:
        self.tape, self.result = tape, result
        self.stored = {tape.value(each.array): each for each in stored}
        program = tape.program(result, [each.array for each in stored if each.trained])
        self.reading = Reading(program, READERS, flattened)

    def graph(self) -> Graph:
        graph = self.reading.graph()
        for name in self.tape.escapes[:1]:
            graph.obstacle(name, "it takes computed values out of MXNet, with asnumpy() or asscalar()")
        for name in self.tape.paused_in[:1]:
            graph.obstacle(name, "it runs under autograd.pause(); freeze its parameters instead", in_training=True)
        for index, step in enumerate(self.reading.steps):
            if isinstance(step.layer, Noise) and step.call.in_training != self.tape.training:
                (graph.stuck_off if self.tape.training else graph.stuck_on).append(graph.names[index])
        self._note_multipliers(graph)
        self._note_faults_of_mxnet(graph)
        return graph

    def _note_multipliers(self, graph: Graph) -> None:
        multiplied = defaultdict(list)
        for name, weight in self.reading.weights().items():
            if (own := self.stored.get(weight.value)) and own.trained and is_trained(name):
                multiplied["lr_mult", own.lr_mult].append(own.name)
                multiplied["wd_mult", own.wd_mult].append(own.name)
        for (key, factor), names in multiplied.items():
            if factor != 1:
                others = f" and {len(names) - 1} more" if names[1:] else ""
                graph.extra("", f"{key} is {factor:g} for the weight {names[0]!r}{others}")

    def _note_faults_of_mxnet(self, graph: Graph) -> None:
        """The proof's calls go round these, and so does a port."""
        differentiated: set[int] = set()
        for index, step in enumerate(self.reading.steps):
            weights = (self.stored.get(step.weights[role].value) for role in learned(step.weights))
            if any(each and not each.fixed for each in weights) or not differentiated.isdisjoint(step.sources):
                differentiated.add(index)
            elif isinstance(step.layer, BatchNorm) and not step.layer.held:
                what = "MXNet leaves its running statistics as they are unless a weight up to it has a gradient"
                graph.extra(graph.names[index], what)
            if has_wrong_gradient(step.call.operator, step.call.settings):
                graph.extra(graph.names[index], "MXNet's own SELU has a wrong gradient below zero, unlike any port's")

    def portable(self, graph: Graph, states_shapes: bool = True) -> Portable:
        heads, values = self.reading.heads, self.reading.program.outputs
        keyed = isinstance(self.result, dict)
        names = list(self.result) if keyed else [graph.names[head] for head in heads]
        shapes = (graph.shapes[head] if value.rank > 1 else () for head, value in zip(heads, values, strict=True))
        slots = [Slot(name=name, shape=shape) for name, shape in zip(names, shapes, strict=True)]
        gives: Form = "one" if isinstance(self.result, nd.NDArray) else "list"
        return graph.portable(heads, slots, gives="dict" if keyed else gives, states_shapes=states_shapes)

    def close(self) -> None:
        """Calls and values refer to one another, so their arrays would stay until a full collection."""
        for call in self.tape.calls:
            call.outputs = []

    def statistics(self) -> Weights:
        """As they are now. On a CPU, MXNet updates them in the backward pass."""
        weights = self.reading.weights().items()
        return {name: self.tape.live[each.value].asnumpy() for name, each in weights if not is_trained(name)}

    def recording(self) -> Recording:
        reading, inputs = self.reading, self.tape.inputs.values()
        x = np.concatenate([value.array.reshape(len(value.array), -1) for value in inputs], 1, dtype=np.float32)
        parameters = {
            name: Parameter(self.stored[weight.value].owner, weight.to_spec)
            for name, weight in reading.weights().items()
            if weight.value in self.stored
        }
        tensors = {~number: self.tape.live[value] for number, value in enumerate(inputs)}
        tensors |= {index: self.tape.live[step.value] for index, step in enumerate(reading.steps) if step.value}
        outputs = [reading.output(step) for step in reading.steps]
        return Recording(self.result, self.portable(self.graph()), x, outputs, self.statistics(), parameters, tensors)


def input_names(count: int) -> list[str]:
    """As Gluon exports them."""
    return ["data"] if count == 1 else [f"data{number}" for number in range(count)]


def record(model: gluon.Block, call: Callable[[], Any], inputs: Any) -> Recording:
    """Hybridized blocks run one operator at a time for this call."""
    arrays = listed(inputs)
    tape = Tape(dict(zip(input_names(len(arrays)), arrays, strict=True)), autograd.is_training())
    with tape.listening(model):
        result = call()
    with closing(Run(tape, result, of_block(model, arrays[0].context))) as run:
        return run.recording()


def record_symbol(
    symbol: sym.Symbol,
    inputs: Mapping[str, nd.NDArray],
    arrays: Mapping[str, nd.NDArray],
    internals: Sequence[nd.NDArray],
    training: bool,
    fixed: Collection[str] = (),
) -> Recording:
    """A call that an executor has made. `internals` are the outputs of `symbol.get_internals()`, in their order."""
    graph, tape = SymbolGraph(symbol), Tape(inputs, training)
    given = defaultdict(list)
    for (index, _), array in zip(SymbolGraph.entries(symbol.get_internals()), internals, strict=True):
        given[index].append(array)

    def replayed(index: int, node: Node, taken: list[nd.NDArray]) -> list[nd.NDArray]:
        plain = node.without_loss()
        settings = {key: parsed(text) for key, text in plain.settings.items()}
        with tape.named(node.short_name), autograd.pause(training):
            return tape.note(plain.operator, settings, taken, partial(given.get, index))

    results = graph.run({**arrays, **inputs}, replayed)
    weights = {name: array for name, array in arrays.items() if name not in inputs}
    with closing(Run(tape, results[0] if len(results) == 1 else results, of_symbol(graph, weights, fixed))) as run:
        return run.recording()
