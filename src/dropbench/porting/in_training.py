"""How two paired networks differ in training alone."""

from collections.abc import Iterable, Iterator

import numpy as np

from dropbench.network import BatchNorm
from dropbench.porting.canonical import Draw, Node
from dropbench.porting.pairing import Difference, Pairing

Draws = tuple[Draw, ...]


def training_differences(pairing: Pairing) -> list[Difference]:
    a, b = pairing.a.label, pairing.b.label
    if any(pairing.folded):
        return [Difference("folded", "", folding(pairing), "go on training from the model that has batch norm")]
    found = list(_in_noise(pairing))
    owners: list[dict] = [{}, {}]  # on each side, the first pair that uses a set of weights
    for one, other in pairing.pairs:
        if one.kind in ("input", "output") or not (one.link.weights or other.link.weights):
            continue
        own = list(_in_layer(one, other, a, b))
        firsts = [seen.setdefault(node.link.owner, other) for seen, node in zip(owners, (one, other), strict=True)]
        if firsts[0] is not firsts[1]:
            has, lacks, first = (a, b, firsts[0]) if firsts[0] is not other else (b, a, firsts[1])
            cause = f"{has} uses the weights of {first.name!r} again, and {lacks} has a copy"
            own.append(("untied", cause, "tie them"))
        found += [Difference(id, other.name, f"at layer {other.name!r}, {cause}", fix) for id, cause, fix in own]
    return list(dict.fromkeys(found))


def folding(pairing: Pairing) -> str:
    (in_a, in_b), a, b = pairing.folded, pairing.a.label, pairing.b.label
    names, has, lacks = (in_a, a, b) if len(in_a) > len(in_b) else (in_b, b, a)
    which = f"batch norm {names[0]!r}" if len(names) == 1 else f"batch norms, from {names[0]!r} on,"
    return f"{lacks} has {has}'s {which} folded into the neighbouring weights"


def _in_layer(one: Node, other: Node, a: str, b: str) -> Iterator[tuple[str, str, str]]:
    for trains, keeps, ours, theirs in ((a, b, one.link, other.link), (b, a, other.link, one.link)):
        if roles := ours.trained - theirs.trained:
            state = "frozen" if roles <= theirs.weights.keys() else "absent"
            cause = f"the {' and '.join(sorted(roles))} can train in {trains}, and {'are' if len(roles) > 1 else 'is'}"
            yield "frozen", f"{cause} {state} in {keeps}", "freeze the same weights in both"
    first, second = one.link.layer, other.link.layer
    if isinstance(first, BatchNorm) and isinstance(second, BatchNorm):
        if first.held != second.held:
            held, free = (a, b) if first.held else (b, a)
            cause = f"batch norm is held to its running statistics in training in {held}"
            yield "held", f"{cause}, and uses the batch's in {free}", "keep it in inference mode in both, or in neither"
        elif not first.held and not np.isclose(first.momentum, second.momentum, rtol=0, atol=1e-6):
            kept = f"{first.momentum:g} of the old value in {a} and {second.momentum:g} in {b}"
            fix = "PyTorch's momentum is 1 minus that of Keras and MXNet"
            yield "other_momentum", f"batch norm's momentum keeps {kept}", fix


def _places_of_noise(pairing: Pairing) -> list[tuple[Draws, Draws]]:
    """What each side draws at one place. Where the layers differ, places cannot be told, but the order can."""
    pairs, stretches = pairing.pairs, pairing.stretches
    if all(each.paired for each in stretches) and all(len(x.edges) == len(y.edges) for x, y in pairs):
        return [(x.draws, y.draws) for one, other in pairs for x, y in zip(one.edges, other.edges, strict=True)]
    ours, theirs = _draws(each.ours for each in stretches), _draws(each.theirs for each in stretches)
    return [((x,), (y,)) for x, y in zip(ours, theirs, strict=True)] if len(ours) == len(theirs) else [(ours, theirs)]


def _draws(parts: Iterable[list[Node]]) -> Draws:
    return tuple(dict.fromkeys(draw for part in parts for node in part for edge in node.edges for draw in edge.draws))


def _in_noise(pairing: Pairing) -> Iterator[Difference]:
    partners: list[dict] = [{}, {}]
    for first, second in _places_of_noise(pairing):
        if found := _in_draws(first, second, pairing.a.label, pairing.b.label):
            yield Difference("other_dropout", (second or first)[0].link.name, *found)
            continue
        for one, other in zip(first, second, strict=True):
            if partners[0].setdefault(one, other) != other or partners[1].setdefault(other, one) != one:
                cause = f"at layer {other.link.name!r}, one model draws one mask for two branches, and the other two"
                yield Difference("other_masks", other.link.name, cause, "drop before the branches part, or in each")


def _in_draws(first: Draws, second: Draws, a: str, b: str) -> tuple[str, str] | None:
    if not (first or second):
        return None
    name, kind = (second or first)[0].link.name, (second or first)[0].kind.replace("_", " ")
    amount = "standard deviation" if (second or first)[0].kind == "gaussian_noise" else "rate"
    ours, theirs = (" then ".join(f"{draw.amount:g}" for draw in each) for each in (first, second))
    if not (first and second):
        has, lacks = (a, b) if first else (b, a)
        return f"{lacks} is missing the {kind} of {amount} {ours or theirs} that {has} has at layer {name!r}", "add it"
    if ours != theirs:
        opposite = len(first) == len(second) == 1 and np.isclose(first[0].amount + second[0].amount, 1)
        fix = "one is the keep probability; give the share to drop" if opposite else f"use one {amount}"
        return f"at layer {name!r}, the {kind} {amount} is {ours} in {a} and {theirs} in {b}", fix
    for one, other in zip(first, second, strict=True):
        if one.kind != other.kind:
            return f"at layer {name!r}, {a} has {one.kind} and {b} {other.kind}", f"use {one.kind}"
        if one.shared != other.shared:
            return f"at layer {name!r}, the dropout masks are shared along different axes", "match noise_shape and axes"
    return None
