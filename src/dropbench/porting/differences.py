"""How two networks differ at inference, layer by layer."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dropbench.network import Activation, Array
from dropbench.network.rounding import EPSILON
from dropbench.porting.canonical import Canonical, Edge, Node, canonical, edge_of, plain_view
from dropbench.porting.pairing import Side, Stretch, aligned, input_layouts, input_views, layouts, slot_order
from dropbench.porting.passes import simplified

UNCHANGED = {"bias": 0, "shift": 0, "scale": 1, "mean": 0, "variance": 1}  # values that do nothing, or were never set
MATRICES = ("weight", "kernel", "table")
SOFTMAXES = ("softmax", "log_softmax")
GROUPS = {
    "average_pool": ("the padding counts in the average on one side only", "match count_include_pad"),
    "prelu": ("the slopes are shared along other axes", "match shared_axes and num_parameters"),
}
COMPUTED = 1e-5  # how far weights may differ that were computed in float32, as when a batch norm is folded


class Difference(NamedTuple):
    id: str
    where: str
    cause: str
    fix: str = ""


@dataclass
class Pairing:
    a: Side
    b: Side
    columns: Array | None = None  # for each column of b's inputs, that of a's; None if they take other inputs
    scores: Array | None = None  # the same for their outputs
    inputs_moved: str = ""  # "first" or "last", if b has the channels there and a at the other end
    outputs_moved: str = ""
    folded: tuple[list[str], list[str]] = ([], [])
    stretches: list[Stretch] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)

    @property
    def pairs(self) -> list[tuple[Node, Node]]:
        return [(each.ours[0], each.theirs[0]) for each in self.stretches if each.paired]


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
    return any(pairing.folded) and any(
        each.id in ("other_weights", "other_matrix", "retrained") for each in pairing.differences
    )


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
        own += _in_weights(one, other, a, b, any(pairing.folded), unsure, resized or bool(own))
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


def _in_weights(
    one: Node, other: Node, a: str, b: str, folded: bool, unsure: bool, explained: bool
) -> Iterator[Difference]:
    """With `explained`, other shapes follow from a difference that has been named."""
    statistics_named = False
    for role, given in (one.weights | other.weights).items():
        ours, theirs = (node.weights.get(role, np.full_like(given, UNCHANGED.get(role, 0))) for node in (one, other))
        if ours.shape != theirs.shape:
            if not explained:
                cause = f"the {role} has the shape {ours.shape} in {a} and {theirs.shape} in {b}"
                yield Difference("other_shape", "", cause, "give both the same sizes")
            return
        if unsure:  # only the order of their inputs is in doubt
            ours, theirs = np.sort(ours, axis=0), np.sort(theirs, axis=0)
        if not _close(ours, theirs, COMPUTED if folded else 1e-6 if one.kind == "affine" else 0):
            if not (statistics_named and role == "variance"):
                yield _in_array(role, ours, theirs, one, a, b)
            statistics_named = role == "mean"


def _close(one: Array, other: Array, computed: float = 0) -> bool:
    if one.shape != other.shape:
        return False
    if np.array_equal(one, other):
        return True
    floor = computed * np.abs(one).max() if one.ndim == 1 else 0  # a computed bias is a sum whose terms may cancel
    return np.allclose(one, other, rtol=computed or 2 * EPSILON, atol=floor)


def _in_array(role: str, ours: Array, theirs: Array, one: Node, a: str, b: str) -> Difference:
    if known := next(_known_mistakes(role, ours, theirs, one, a, b), None):
        return Difference("known_weights", "", *known)
    if one.kind == "affine":
        worst = np.abs(ours - theirs).argmax()
        cause = f"the constant {role} is {ours[worst]:g} in {a} and {theirs[worst]:g} in {b}"
        return Difference("other_setting", "", cause, "scale the values alike")
    cause = f"the {role} differs, by up to {np.abs(ours - theirs).max():.3g}, in no way that is known"
    factor = float(np.vdot(ours, theirs) / (np.vdot(ours, ours) or 1))
    if np.allclose(ours * factor, theirs, rtol=1e-4, atol=0):
        return Difference("known_weights", "", f"{b}'s {role} is {factor:.4g} times {a}'s", "copy it unscaled")
    return Difference("other_matrix" if role in MATRICES else "other_weights", "", cause)


def _known_mistakes(role: str, ours: Array, theirs: Array, one: Node, a: str, b: str) -> Iterator[tuple[str, str]]:
    if role in MATRICES and _close(ours, theirs.swapaxes(-1, -2)):
        what = (
            "the kernel's channels and filters are swapped"
            if ours.ndim > 2
            else "the square weight matrix is transposed"
        )
        yield what, "Keras stores (inputs, units), and PyTorch and MXNet (units, inputs)"
    if role == "kernel" and _close(ours, np.flip(theirs, tuple(range(ours.ndim - 2)))):
        yield "the kernel is flipped, as Theano stored it", "reverse it along each axis of space"
    if role == "kernel" and ours.ndim == 4 and _close(ours, theirs.swapaxes(0, 1)):
        yield "the kernel's height and width are swapped", "move the axes with (3, 2, 0, 1), as .T reverses all four"
    for label, array in ((b, theirs), (a, ours)):
        if role in ("mean", "variance") and (array == UNCHANGED[role]).all():
            yield f"{label}'s running statistics were not carried over", "copy batch norm's running mean and variance"
        elif role in UNCHANGED and (array == UNCHANGED[role]).all():
            hint = "; MXNet's fix_gamma ignores it" if role == "scale" else ""
            yield f"{label} has no {role}, or it was not carried over", f"copy the {role}{hint}"
    for name, array in one.weights.items():
        if _close(array, theirs):
            yield f"{b}'s {role} is {a}'s {name}", "swap them"
    if role in MATRICES and _close(np.sort(ours, axis=None), np.sort(theirs, axis=None)):
        if _close(np.sort(ours, axis=-2), np.sort(theirs, axis=-2)):
            cause = "the inputs are in another order, as when channels are flattened first on one side"
            yield cause, "reorder the matrix's inputs"
        if _close(np.sort(ours, axis=-1), np.sort(theirs, axis=-1)):
            yield "the units are in another order", "keep the original's order"
        yield f"the {role} was reshaped where it needed transposing", "transpose it"
    if one.kind != "affine" and _close(ours.astype(np.float16), theirs.astype(np.float16)):
        yield f"the {role} has been rounded", "copy it in float32"
