"""How two networks differ at inference, layer by layer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dropbench.network import Activation, Array
from dropbench.porting.canonical import Canonical, Edge, Node, canonical, edge_of, plain_view
from dropbench.porting.in_weights import MATRICES, weight_differences
from dropbench.porting.pairing import (
    Difference,
    Pairing,
    Side,
    Stretch,
    aligned,
    input_layouts,
    input_views,
    layouts,
    slot_order,
)
from dropbench.porting.passes import simplified

SOFTMAXES = ("softmax", "log_softmax")
GROUPS = {
    "average_pool": ("the padding counts in the average on one side only", "match count_include_pad"),
    "prelu": ("the slopes are shared along other axes", "match shared_axes and num_parameters"),
}


def paired(a: Side, b: Side) -> Pairing:
    """Of all the ways to pair them, the first with the fewest differences."""
    norms = [sum(layer.kind == "batch_norm" for layer in side.network.model.layers) for side in (a, b)]
    ways: list[Any] = list(input_layouts(a.network, b.network)) or [(None, "")]
    found = []
    for fold in (False, True) if norms[0] != norms[1] else (False,):
        for views, moved in ways:
            found.append(_paired(Pairing(a, b, inputs_moved=moved), views, fold))
            if not found[-1].differences:
                return found[-1]
    return min(found, key=lambda pairing: (_unexplained(pairing), len(pairing.differences)))


def _unexplained(pairing: Pairing) -> bool:
    """Folding a batch norm that the other network simply lacks only makes the weights differ."""
    ids = {each.id for each in pairing.differences}
    return any(pairing.folded) and not ids.isdisjoint(("other_weights", "other_matrix", "retrained"))


def _paired(pairing: Pairing, views: list[Array] | None, fold: bool) -> Pairing:
    a, b = pairing.a, pairing.b
    linked = simplified(a.network, fold), simplified(b.network, fold)
    pairing.folded = linked[0].folded, linked[1].folded
    if views is None:
        shapes = [" and ".join(str(slot.shape) for slot in side.network.inputs) for side in (a, b)]
        cause = f"{a.label} takes rows of shape {shapes[0]}, and {b.label} of {shapes[1]}"
        pairing.differences.append(Difference("other_shape", "input", cause, "give both the same input"))
    else:
        pairing.columns = np.concatenate([view.ravel() for view in views])
    order = slot_order(a.network.outputs, b.network.outputs, a.network.gives == b.network.gives == "dict")
    linked[1].heads = [linked[1].heads[number] for number in np.argsort(order)]
    ours, theirs = canonical(linked[0], input_views(a.network)), canonical(linked[1], views or input_views(b.network))
    ends = _ends(pairing, ours, theirs, order)
    pairing.stretches = [*aligned(ours.nodes, theirs.nodes), Stretch([ends[0]], [ends[1]], True)]
    pairing.differences += _in_layers(pairing)
    return pairing


def _ends(pairing: Pairing, ours: Canonical, theirs: Canonical, order: list[int]) -> tuple[Node, Node]:
    """A last node for each side that reads its outputs. This also settles how the outputs line up."""
    edges, scores, start = [edge_of(value, value.view) for value in ours.outputs], [], 0
    for number, (one, other) in enumerate(zip(ours.outputs, theirs.outputs, strict=False)):
        options = layouts(plain_view(one.view.shape), other.view.shape)
        fitting = [each for each in options if np.array_equal(one.view.ravel()[each[0]], other.view)]
        if options:
            columns, moved = (fitting or options)[0]
            edges[number] = edge_of(one, one.view.ravel()[columns])
            scores.append(start + columns.ravel())
            pairing.outputs_moved = pairing.outputs_moved or moved
        start += one.view.size
    if len(scores) == len(ours.outputs) == len(theirs.outputs):
        pairing.scores = np.concatenate([scores[number] for number in order])
    ends = []
    for own, reads in ((ours, edges), (theirs, [edge_of(value, value.view) for value in theirs.outputs])):
        sizes = tuple(value.view.size for value in own.outputs)
        ends.append(Node(own.outputs[-1].node.link, "output", sum(sizes), reads, {"size of the outputs": sizes}))
    return ends[0], ends[1]


def _in_layers(pairing: Pairing) -> list[Difference]:
    a, b, partners = pairing.a.label, pairing.b.label, dict(pairing.pairs)
    has_partner, found = {*partners, *partners.values()}, list[Difference]()
    resized = bool(pairing.differences)  # from there on sizes differ, and saying so again tells nothing
    for number, stretch in enumerate(pairing.stretches):
        if any(node.kind == "unknown" for node in (*stretch.ours, *stretch.theirs)):
            continue
        if not stretch.paired:
            found.append(_other_layers(stretch, a, b, is_last=number == len(pairing.stretches) - 2))
            resized |= any(node.size != node.edges[0].node.size for node in (*stretch.ours, *stretch.theirs))
            continue
        one, other = stretch.ours[0], stretch.theirs[0]
        sources = [edge.node for edge in (*one.edges, *other.edges)]
        unsure = any(source.unsure for source in sources)
        own = list(_in_settings(one, other, a, b, resized))
        if not (own or resized or unsure) and one.size != other.size:
            cause = f"a row has {one.size:,} values in {a} and {other.size:,} in {b}"
            own.append(Difference("other_shape", "", cause, "give both the same sizes"))
        if not (own or resized or unsure) and has_partner.issuperset(sources):
            own += _in_wiring(one, other, partners, a, b)
        own += weight_differences(one, other, a, b, any(pairing.folded), unsure, resized or bool(own))
        resized |= one.size != other.size
        at = "in the outputs" if one.kind == "output" else f"at layer {other.name!r}"
        found += [each._replace(where=_where(one, other), cause=f"{at}, {each.cause}") for each in own]
    return _with_retraining(found, pairing)


def _with_retraining(found: list[Difference], pairing: Pairing) -> list[Difference]:
    comparable = [
        one
        for one, other in pairing.pairs
        if any(role in one.weights and one.weights[role].shape == other.weights[role].shape for role in MATRICES)
    ]
    unknown = [each for each in found if each.id == "other_matrix"]
    if len(unknown) < max(2, len(comparable)):
        return found
    cause = "the weights differ throughout, as in two models that were trained separately"
    retrained = Difference("retrained", unknown[0].where, cause, "load one's weights into the other, or port it")
    return [retrained, *(each for each in found if each.id not in ("other_matrix", "other_weights", "known_weights"))]


def _other_layers(stretch: Stretch, a: str, b: str, is_last: bool) -> Difference:
    ours, theirs = stretch.ours, stretch.theirs
    first, second = [node.kind for node in ours], [node.kind for node in theirs]
    where = _where(*ours[:1], *theirs[:1])
    if is_last and set(first + second) <= set(SOFTMAXES):
        cause = f"{a} ends in {' and '.join(first) or 'raw scores'} and {b} in {' and '.join(second) or 'raw scores'}"
        return Difference("other_ending", where, cause, "give both the same final softmax, or neither")
    if len(first) == 2 and first == second[::-1]:
        cause = f"{b} has {second[0]} ({theirs[0].name!r}) before {second[1]}, and {a} after it"
        return Difference("other_order", where, cause, "swap the two layers")
    if ours and theirs:
        cause = f"{a} has {_listed(ours)} where {b} has {_listed(theirs)}"
        return Difference("other_layer", where, cause, f"use {', '.join(first[:4])}")
    has, lacks, (node, *more) = (a, b, ours) if ours else (b, a, theirs)
    kind = f"{node.kind} activation" if isinstance(node.link.layer, Activation) else node.kind
    cause = f"{lacks} is missing the {kind} that {has} has at layer {node.name!r}"
    cause += f", and then {_listed(more)}" if more else ""
    return Difference("missing_layer", where, cause, "add it to the one, or remove it from the other")


def _where(*nodes: Node) -> str:
    return " / ".join(dict.fromkeys(node.name for node in nodes))


def _listed(nodes: list[Node]) -> str:
    shown = ", ".join(f"{node.kind} ({node.name!r})" for node in nodes[:3])
    return f"{shown} and {len(nodes) - 3} more layers" if nodes[3:] else shown


def _in_settings(one: Node, other: Node, a: str, b: str, resized: bool) -> Iterator[Difference]:
    for name, ours in one.settings.items():
        theirs = other.settings[name]
        if isinstance(ours, float):
            if not np.isclose(ours, theirs, rtol=1e-6, atol=0):
                fix = f"set the {name}, as the frameworks' defaults differ"
                yield Difference("other_setting", "", f"the {name} is {ours:g} in {a} and {theirs:g} in {b}", fix)
        elif ours != theirs and not (resized and name in ("input's size", "size of the outputs")):
            name = f"number of {name}" if isinstance(ours, int) else name
            fix = "pad explicitly, as 'same' puts an odd one after" if name == "padding" else f"use the same {name}"
            yield Difference("other_setting", "", f"the {name} is {ours} in {a} and {theirs} in {b}", fix)


def _in_wiring(one: Node, other: Node, partners: dict[Node, Node], a: str, b: str) -> Iterator[Difference]:
    def names(edges: list[Edge]) -> str:
        return " and ".join(repr(edge.node.name) for edge in edges)

    if [partners[edge.node] for edge in one.edges] != [edge.node for edge in other.edges]:
        cause = f"{a} takes the values of {names(one.edges)}, and {b} those of {names(other.edges)}"
        yield Difference("other_sources", "", cause, "join the same layers, in the same order")
    elif [edge.reads for edge in one.edges] != [edge.reads for edge in other.edges]:
        cause = f"the values of {names(other.edges)} are picked or arranged in another way"
        yield Difference("other_arrangement", "", cause, "check the reshapes, transposes and slices before it")
    elif one.groups != other.groups:
        cause, fix = GROUPS.get(one.kind, (f"{one.kind} acts along other axes", "give both the same axes"))
        yield Difference("other_axes", "", cause, fix)
