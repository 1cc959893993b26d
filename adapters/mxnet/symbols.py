"""A symbol's graph, and how it runs one operator at a time."""

import ctypes
import json
import re
from ast import literal_eval
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from mxnet import nd, sym
from mxnet.base import _LIB, c_str, check_call
from mxnet.ndarray import register

# These ignore the gradient that they are given and make one from a label, which is a loss's work in other frameworks.
LOSSES = {
    "SoftmaxOutput": "cross-entropy",
    "LogisticRegressionOutput": "binary cross-entropy",
    "LinearRegressionOutput": "half the squared error",
    "MAERegressionOutput": "the absolute error",
    "SVMOutput": "a hinge loss",
}
# Operators whose inputs after the first are weights.
WEIGHTED = {"FullyConnected", "Convolution", "Deconvolution", "BatchNorm", "LayerNorm", "LeakyReLU", "Embedding"}
WHOLE_ROW = "None"  # as softmax's axis

Entry = tuple[int, int]  # a node, and one of its outputs


class Node(NamedTuple):
    operator: str  # "null" for a variable
    name: str
    attributes: dict[str, str]
    inputs: list[Entry]

    @property
    def settings(self) -> dict[str, str]:
        return {key: text for key, text in self.attributes.items() if not key.startswith("__")}

    @property
    def short_name(self) -> str:
        """Without what Gluon adds to a layer's name."""
        return self.name.removesuffix("_fwd")

    def without_loss(self) -> "Node":
        """An output layer as the plain operator that gives the same, and lets gradients pass."""
        if self.operator in ("SoftmaxOutput", "SoftmaxActivation"):
            own = {key: parsed(text) for key, text in self.settings.items()}
            along_channels = own.get("multi_output") or own.get("mode") == "channel"
            axis = "1" if along_channels else "-1" if own.get("preserve_shape") else WHOLE_ROW
            return self._replace(operator="softmax", attributes={"axis": axis})
        if self.operator in LOSSES:
            plain = "sigmoid" if self.operator == "LogisticRegressionOutput" else "_copy"
            return self._replace(operator=plain, attributes={})
        return self


Apply = Callable[[int, Node, list[nd.NDArray]], list[nd.NDArray]]


def parsed(text: str) -> Any:
    """A setting, which MXNet keeps as text. Python 2 wrote long integers as 3L."""
    try:
        value = literal_eval(re.sub(r"(?<=\d)L\b", "", text))
    except (ValueError, SyntaxError):
        return {"true": True, "false": False, "inf": float("inf"), "-inf": -float("inf")}.get(text.lower(), text)
    return tuple(value) if isinstance(value, list) else value


@cache
def _handle(operator: str) -> int | None:
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(c_str(operator), ctypes.byref(handle)))
    return handle.value


@cache
def operator_name(handle: int) -> str:
    """The name that symbol files use, whichever of its aliases was called."""
    name, unused = ctypes.c_char_p(), [ctypes.c_void_p() for _ in range(7)]
    check_call(_LIB.MXSymbolGetAtomicSymbolInfo(ctypes.c_void_p(handle), *map(ctypes.byref, (name, *unused))))
    return (name.value or b"").decode()


def applied(node: Node, inputs: list[nd.NDArray]) -> list[nd.NDArray]:
    """One node's outputs."""
    node = node.without_loss()
    if node.settings.get("axis") == WHOLE_ROW:
        x = inputs[0]
        return [nd.softmax(nd.flatten(x)).reshape(x.shape) if x.ndim > 2 else x.softmax()]
    keys, values = list(node.settings), list(node.settings.values())
    return register._imperative_invoke(_handle(node.operator), inputs, keys, values, None, False, True)


class SymbolGraph:
    """The nodes that a symbol's outputs need, without labels."""

    def __init__(self, symbol: sym.Symbol) -> None:
        graph = json.loads(symbol.tojson())  # in today's format, whichever version wrote the file
        every = [
            Node(node["op"], node["name"], node.get("attrs", {}), [(index, part) for index, part, *_ in node["inputs"]])
            for node in graph["nodes"]
        ]
        self.heads: list[Entry] = []
        for index, part, *_ in graph["heads"]:
            # BlockGrad is how a symbol gives an output that no loss depends on.
            self.heads.append(every[index].inputs[0] if every[index].operator == "BlockGrad" else (index, part))
        needed = {index for index, _ in self.heads}
        for index, node in reversed(list(enumerate(every))):
            if index in needed:
                every[index] = node._replace(inputs=node.inputs[:1]) if node.operator in LOSSES else node
                needed.update(source for source, _ in every[index].inputs)
        self.nodes = {index: every[index] for index in sorted(needed)}
        self.variables = {node.name: node for node in self.nodes.values() if node.operator == "null"}

    @staticmethod
    def entries(symbol: sym.Symbol) -> list[Entry]:
        """Of a symbol's outputs."""
        return [(index, part) for index, part, *_ in json.loads(symbol.tojson())["heads"]]

    def operators(self) -> Iterator[Node]:
        return (node for node in self.nodes.values() if node.operator != "null")

    def weights(self, after: str | None = None) -> Iterator[str]:
        """The variables that can only be a layer's weights, in all layers or in those that an input reaches."""
        reached: set[int] = set()
        for index, node in self.nodes.items():
            if after in (None, node.name) or any(source in reached for source, _ in node.inputs):
                reached.add(index)
                taken = (self.nodes[source] for source, _ in node.inputs[1:] if node.operator in WEIGHTED)
                yield from (each.name for each in taken if each.operator == "null")

    def run(self, arrays: Mapping[str, nd.NDArray], apply: Apply) -> list[nd.NDArray]:
        """The outputs, from the variables' arrays."""
        values: dict[int, list[nd.NDArray]] = {}
        for index, node in self.nodes.items():
            inputs = [values[source][part] for source, part in node.inputs]
            values[index] = [arrays[node.name]] if node.operator == "null" else apply(index, node, inputs)
        return [values[index][part] for index, part in self.heads]
