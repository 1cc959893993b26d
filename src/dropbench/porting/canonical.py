"""A network as a list of nodes that does not depend on its layout or on the order in which it was written.

Layers that only rearrange values leave no node. Each value has a *view* instead: an array of the value's shape that
says where each of its numbers stands in the output of the node that computed it.
"""

import hashlib
import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dropbench.network import Activation, Array, BatchNorm, Dense, Noise, Shape, Weights
from dropbench.network.operations.activations import PReLU, Softmax
from dropbench.network.operations.arithmetic import Affine, Combination, Concatenate
from dropbench.network.operations.arrangement import Arrangement, Pad, Upsample
from dropbench.network.operations.base import Channelled, axis_of
from dropbench.network.operations.convolution import Convolving
from dropbench.network.operations.noise import Masking
from dropbench.network.operations.normalization import LayerNorm
from dropbench.network.operations.pooling import AveragePool
from dropbench.network.operations.unknown import Unknown
from dropbench.network.operations.windows import Windowed, margins
from dropbench.porting.passes import Link, Linked


class Draw(NamedTuple):
    """A layer of dropout's family, on the way from one node to another."""

    link: Link
    kind: str
    amount: float  # its rate or standard deviation
    shared: str  # which values share a draw


class Edge(NamedTuple):
    node: "Node"
    reads: str = ""  # which of that node's values, in which order; "" for all of them as they stand
    draws: tuple[Draw, ...] = ()


@dataclass(eq=False)
class Node:
    link: Link
    kind: str
    size: int
    edges: list[Edge] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    weights: Weights = field(default_factory=dict)
    groups: str = ""  # which values share a weight or a statistic
    unsure: bool = False  # its values' order comes from an unknown layer

    @property
    def name(self) -> str:
        return self.link.name


class Value(NamedTuple):
    node: Node
    view: Array
    draws: tuple[Draw, ...] = ()


class Canonical(NamedTuple):
    nodes: list[Node]  # each after its sources
    outputs: list[Value]


@lru_cache(maxsize=32)
def _counting(size: int) -> Array:
    return np.arange(size, dtype=np.int32)


def plain_view(shape: Shape) -> Array:
    return _counting(math.prod(shape)).reshape(shape)


def _digest(array: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(array, np.int32).data).hexdigest()


def edge_of(value: Value, view: Array) -> Edge:
    whole = view.size == value.node.size and np.array_equal(view.ravel(), _counting(view.size))
    return Edge(value.node, "" if whole else _digest(view), value.draws)


def _in_own_order(value: Value) -> tuple[Edge, Array]:
    """For a node that takes values in the order in which their source has them: its edge, and its own view."""
    if value.view.size == value.node.size:
        return Edge(value.node, "", value.draws), value.view
    taken = np.sort(value.view, axis=None)
    return edge_of(value, taken), np.searchsorted(taken, value.view).astype(np.int32)


def _scattered(array: Any, view: Array) -> Array:
    """An array that is broadcast against a value, in the order of that value's node."""
    flat = np.empty(view.size, np.asarray(array).dtype)
    flat[view] = array
    return flat


def _grouped(view: Array, sizes: Shape) -> tuple[str, Array]:
    """For groups of the shape `sizes`, broadcast against a value: a digest of their members, and their order."""
    labels = _scattered(plain_view(sizes), view)
    first = np.full(math.prod(sizes), view.size, np.int32)
    np.minimum.at(first, labels, _counting(view.size))
    return _digest(first[labels]), np.argsort(first)


def _without(axes: Any, shape: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape, start=1))


def canonical(linked: Linked, inputs: list[Array]) -> Canonical:
    """`inputs` has a view for each input, into one flat row."""
    row = Node(linked.links[0], "input", sum(view.size for view in inputs))
    values = {link: Value(row, view) for link, view in zip(linked.links, inputs, strict=False)}
    for link in linked.links[len(inputs) :]:
        values[link] = _value(link, [values[source] for source in link.sources])
    outputs = [values[head] for head in linked.heads]
    return Canonical(_ordered(outputs), outputs)


def _value(link: Link, given: list[Value]) -> Value:
    layer, x = link.layer, given[0]
    assert layer is not None
    if isinstance(layer, Arrangement) and not isinstance(layer, Pad | Upsample):
        return x._replace(view=layer.arranged(x.view[None])[0])
    if isinstance(layer, Noise):
        return x._replace(draws=(*x.draws, _draw(link, layer, x)))
    node = Node(link, layer.kind, math.prod(link.shape), weights=link.weights)
    node.unsure = any(each.node.unsure for each in given)
    match layer:
        case Activation() | PReLU() | Softmax() | BatchNorm() | LayerNorm():
            return _each_value(node, layer, x)
        case Affine():
            return _affine(node, layer, x)
        case Combination():
            view = _in_own_order(max(given, key=lambda each: each.view.size))[1]
            view = view if view.shape == link.shape else plain_view(link.shape)
            node.edges = [edge_of(each, _scattered(each.view, view)) for each in given]
            return Value(node, view)
        case Concatenate():
            edges, views = zip(*map(_in_own_order, given), strict=True)
            node.edges, starts = list(edges), np.cumsum([0, *(view.size for view in views)]).tolist()
            parts = [view + start for view, start in zip(views, starts, strict=False)]
            return Value(node, np.concatenate(parts, axis_of(layer.axis, link.shape) - 1))
        case Channelled():
            return _over_space(node, layer, x)
        case Dense() if x.view.size == x.view.shape[-1]:
            node.edges, order = [_in_own_order(x)[0]], np.argsort(x.view, axis=None)
            if (np.diff(order) < 0).any():
                node.weights = link.weights | {"weight": link.weights["weight"][order]}
        case _:
            node.edges = [edge_of(each, each.view) for each in given]
    node.unsure = isinstance(layer, Unknown)
    node.settings = layer.model_dump(include={"units", "entries"})
    return Value(node, plain_view(link.shape))


def _draw(link: Link, layer: Any, x: Value) -> Draw:
    axes = layer.shared_axes(x.view.shape)
    sizes = _without(axes, x.view.shape)
    shared = _grouped(_in_own_order(x)[1], sizes)[0] if sizes != x.view.shape else ""
    kind = "dropout" if layer.kind == "spatial_dropout" else layer.kind
    amount = layer.rate if isinstance(layer, Masking) or kind == "gaussian_dropout" else layer.stddev
    return Draw(link, kind, amount, f"{shared} by the batch" if 0 in axes else shared)


def _each_value(node: Node, layer: Any, x: Value) -> Value:
    edge, view = _in_own_order(x)
    node.edges, shape = [edge], view.shape
    match layer:
        case Activation(kind="leaky_relu", slope=0):
            node.kind = "relu"
        case Activation():
            node.settings = {name: layer.own_alpha if name == "alpha" else layer.slope for name in layer.numbers()}
        case Softmax():
            node.groups = _grouped(view, _without([axis_of(layer.axis, shape)], shape))[0]
        case PReLU():
            _share_weights(node, view, layer.slope_shape(shape))
        case BatchNorm():
            _share_weights(node, view, _without(layer.space_axes(shape), shape))
            node.settings = {"epsilon": layer.epsilon}
        case LayerNorm():
            _share_weights(node, view, shape[-layer.last_axes :])
            node.groups += _grouped(view, (*shape[: -layer.last_axes], *[1] * layer.last_axes))[0]
            node.settings = {"epsilon": layer.epsilon}
    if node.kind in ("relu", "leaky_relu") and all(draw.kind == "dropout" for draw in x.draws):
        node.edges = [edge._replace(draws=())]  # it makes no difference on which side of a ReLU dropout stands
        return Value(node, view, x.draws)
    return Value(node, view)


def _share_weights(node: Node, view: Array, sizes: Shape) -> None:
    node.groups, order = _grouped(view, sizes)
    node.weights = {role: array.ravel()[order] for role, array in node.weights.items()}


def _affine(node: Node, layer: Affine, x: Value) -> Value:
    """A run of them is one node, and none if together they do nothing."""
    if np.all(np.equal(layer.times, 1)) and not np.any(layer.plus):
        return x
    edge, view = _in_own_order(x)
    times, plus = (_scattered(constant, view) for constant in layer.constants(view.shape))
    if x.node.kind == "affine" and not edge.reads and not edge.draws:
        earlier, (edge,) = x.node.weights, x.node.edges
        times, plus = earlier["factor"] * times, earlier["offset"] * times + plus
    node.edges, node.weights = [edge], {"factor": times, "offset": plus}
    return Value(node, view)


def _over_space(node: Node, layer: Channelled, x: Value) -> Value:
    """Such a node has its channels first."""
    shape, space = x.view.shape, layer.space(x.view.shape)
    node.edges, node.unsure = [edge_of(x, np.moveaxis(x.view, -1, 0) if layer.channels_last else x.view)], False
    if isinstance(layer, Windowed):
        windows = layer.windows(shape)
        parts = zip(space, windows.reach, windows.stride, windows.counts, windows.padding, strict=True)
        used = [(before, max(0, (n - 1) * step + reach - before - size)) for size, reach, step, n, (before, _) in parts]
        node.settings = {
            "window": windows.kernel,
            "stride": tuple(step if n > 1 else 1 for step, n in zip(windows.stride, windows.counts, strict=True)),
            "dilation": tuple(gap if n > 1 else 1 for gap, n in zip(windows.dilation, windows.kernel, strict=True)),
            "padding": tuple(used),
        }
        if isinstance(layer, AveragePool):
            node.groups = _digest(layer.counted(windows))
    if isinstance(layer, Convolving):
        node.kind = "convolution"
        node.settings |= dict(zip(("filters", "groups"), layer.filters_and_groups(shape), strict=True))
    elif isinstance(layer, Pad):
        node.settings = {"padding": margins(layer.amounts, len(space))}
    elif isinstance(layer, Upsample):
        node.settings = {"factor": layer.factors(shape)}
    node.settings["input's size"] = space
    output = node.link.shape
    if layer.channels_last:
        return Value(node, np.moveaxis(plain_view((output[-1], *output[:-1])), 0, -1))
    return Value(node, plain_view(output))


def _ordered(outputs: list[Value]) -> list[Node]:
    """The nodes that the outputs need. The operands of sums and products are sorted first, the deepest ahead."""
    ranks: dict[Node, tuple] = {}
    for node in _after_sources(outputs):
        if node.kind in ("add", "multiply"):
            node.edges.sort(key=lambda edge: (ranks[edge.node], edge.reads))
        sources = [ranks[edge.node] for edge in node.edges]
        depth = min((rank[0] for rank in sources), default=0) - 1
        weight = sum(float(np.abs(node.weights[role]).sum(dtype=float)) for role in _telling(node))
        earlier = sum(rank[3] for rank in sources) / max(1, len(sources))
        made_of = repr([node.kind, node.settings, [edge.reads for edge in node.edges], [rank[4] for rank in sources]])
        ranks[node] = (depth, node.kind, node.size, weight + earlier / 2, hashlib.sha256(made_of.encode()).digest())
    return _after_sources(outputs)


def _telling(node: Node) -> list[str]:
    """The roles that a node has in every framework."""
    return [role for role in node.weights if role not in ("bias", "scale", "shift")]


def _after_sources(outputs: list[Value]) -> list[Node]:
    done: dict[Node, None] = {}
    waiting = [value.node for value in reversed(outputs)]
    while waiting:
        if undone := [edge.node for edge in waiting[-1].edges if edge.node not in done]:
            waiting.append(undone[0])
        else:
            done[waiting.pop()] = None
    return list(done)
