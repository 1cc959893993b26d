"""Two scripts' networks in the canonical form, which says what each layer takes however that is spelled."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from dropbench.network import Activation, Array, BatchNorm, Dense, Model, Noise
from dropbench.network.operations.arrangement import Reshape, Transpose
from dropbench.porting.canonical import Edge, Node, canonical, edge_of
from dropbench.porting.pairing import input_views, layouts
from dropbench.porting.passes import Link, Linked, simplified
from dropbench.porting.portable import Portable
from dropbench.scripts import networks


class Form(NamedTuple):
    """Each list has an entry for each node, and all but `layers` a last one for the outputs."""

    layers: list[tuple]
    taken: list[tuple]  # which values of which nodes, and which of them share a weight or a statistic
    draws: list[tuple]  # the dropout on the way
    sizes: list[int]
    names: list[str]


def closest(one: Model, other: Model, columns: Array | None) -> tuple[Form, Form]:
    """`columns` says where each value of the second's rows stands in the first's, if the rows show that."""

    def likeness(pair: tuple[Form, Form]) -> tuple[bool, bool]:
        return pair[0].taken == pair[1].taken, pair[0].draws == pair[1].draws

    ours = _forms(one, _views(one))
    theirs = (form for views in _input_layouts(one, other, columns) for form in _forms(other, views))
    return max(product(ours, theirs), key=likeness)


def _portable(network: Model) -> Portable:
    """First weights are drawn at random, so their values say nothing of the form."""
    weights = {name: np.zeros(shape, np.float32) for name, shape in network.shapes.items()}
    return Portable(model=network, weights=weights, inputs=(), outputs=())


def _views(network: Model) -> list[Array]:
    return input_views(_portable(network))


def _input_layouts(one: Model, other: Model, columns: Array | None) -> Iterator[list[Array]]:
    ours, theirs = _views(one), _views(other)
    if [view.size for view in ours] != [view.size for view in theirs]:
        yield theirs
        return
    options = [[each for each, _ in layouts(own, view.shape)] for own, view in zip(ours, theirs, strict=True)]
    if columns is not None and columns.size == theirs[0].size:
        options[0] = [columns.reshape(theirs[0].shape)]
    for choice in range(max(map(len, options))):
        yield [own[min(choice, len(own) - 1)] for own in options]


def _forms(network: Model, views: list[Array]) -> Iterator[Form]:
    """A dense layer's units start alike, so it is all one in which layout they are made an image."""
    linked = simplified(_portable(network))
    yield _form(linked, views)
    users = linked.users()
    images = [link for link in linked.links if isinstance(link.layer, Reshape) and len(link.shape) > 1]
    images = [link for link in images if _is_in_any_order(link.sources[0], users)]
    for link in images:
        *space, channels = link.shape
        first = Link(link.name, link.place, (channels, *space), Reshape(shape=(channels, *space)), link.sources)
        linked.links.insert(linked.links.index(link), first)
        link.layer, link.sources = Transpose(order=(*range(2, len(space) + 2), 1)), [first]
    if images:
        yield _form(linked, views)


def _is_in_any_order(link: Link, users: dict[Link, int]) -> bool:
    if len(link.shape) > 1 or users[link] > 1:
        return False
    if isinstance(link.layer, Activation | BatchNorm | Noise):
        return _is_in_any_order(link.sources[0], users)
    return isinstance(link.layer, Dense)


def _form(linked: Linked, views: list[Array]) -> Form:
    nodes, outputs = canonical(linked, views)
    ranks = {node: rank for rank, node in enumerate(nodes)}
    # Weights are paired in the order of their use, so that order is part of the form.
    owners = list(dict.fromkeys(link.owner for link in linked.links if link.weights))
    edges: list[list[Edge]] = [node.edges for node in nodes]
    edges.append([edge_of(value, np.sort(value.view, axis=None)) for value in outputs])
    sources = [[(ranks[edge.node], edge.reads) for edge in own] for own in edges]
    return Form(
        layers=[(_settings(node), owners.index(node.link.owner) if node.link.weights else None) for node in nodes],
        taken=list(zip(sources, [*(node.groups for node in nodes), ""], strict=True)),
        draws=[tuple([(draw.kind, draw.shared) for draw in edge.draws] for edge in own) for own in edges],
        sizes=[node.size for node in nodes],
        names=[*(node.kind.replace("_", " ") for node in nodes), "output"],
    )


def _settings(node: Node) -> dict[str, Any]:
    layer = node.link.layer
    if layer is None:
        return {}
    if node.kind == "affine":  # it may stand for a run of them
        return {role: _rounded(values) for role, values in node.weights.items()}
    own = networks.layer_settings(layer, node.link.sources[0].shape)
    return own | {"weights": {role: math.prod(array.shape) for role, array in node.link.weights.items()}}


def _rounded(values: Array) -> tuple[list[str], bytes]:
    distinct, which = np.unique(values + 0.0, return_inverse=True)
    return [f"{each:.5g}" for each in distinct], which.tobytes()
