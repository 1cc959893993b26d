"""Which input, layer and output of one network stands for which of another."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import takewhile
from operator import eq
from typing import NamedTuple

import numpy as np

from dropbench.network import Array, Shape
from dropbench.porting.canonical import Node, plain_view
from dropbench.porting.portable import Portable, Slot


class Side(NamedTuple):
    label: str
    network: Portable
    trains: bool = True
    framework: str = ""


class Stretch(NamedTuple):
    """Two nodes that are paired, or the nodes on each side between two pairs."""

    ours: list[Node]
    theirs: list[Node]
    paired: bool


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


def other_layouts(shape: Shape) -> list[Shape]:
    """The shapes that a row has with its channels at the other end."""
    return list(dict.fromkeys([(shape[-1], *shape[:-1]), (*shape[1:], shape[0])])) if len(shape) > 1 else []


def layouts(view: Array, shape: Shape) -> list[tuple[Array, str]]:
    """The ways to give `view` this shape, each with where its channels went: "first", "last" or nowhere."""
    if view.size != math.prod(shape):
        return []
    if view.ndim == 1 and len(shape) > 1:  # a flat row may hold an image either way
        ends = view.reshape(*shape[1:], shape[0]), view.reshape(shape[-1], *shape[:-1])
    else:
        ends = view, view
    moved = [(np.moveaxis(ends[0], -1, 0), "first"), (np.moveaxis(ends[1], 0, -1), "last")]
    moved = [(each, end) for each, end in moved if each.shape == shape and (each.ravel() != view.ravel()).any()]
    return moved if moved and view.ndim > 1 and view.shape != shape else [(view.reshape(shape), ""), *moved]


def slot_order(ours: tuple[Slot, ...], theirs: tuple[Slot, ...], by_name: bool) -> list[int]:
    """For each of their slots, the number of ours that it stands for."""
    names = [slot.name for slot in ours]
    if by_name and sorted(names) == sorted(slot.name for slot in theirs):
        return [names.index(slot.name) for slot in theirs]
    return list(range(len(theirs)))


def input_views(network: Portable) -> list[Array]:
    return [part[0] for part in network.model.split(plain_view((1, network.model.inputs))).values()]


def input_layouts(a: Portable, b: Portable) -> Iterator[tuple[list[Array], str]]:
    """The ways in which `b` may take the inputs of `a`: views into a row of `a`, and where channels went."""
    ours, theirs = input_views(a), input_views(b)
    if len(ours) == len(theirs):
        order = slot_order(a.inputs, b.inputs, "dict" in (a.takes, b.takes))
        options = [layouts(ours[number], view.shape) for number, view in zip(order, theirs, strict=True)]
        for choice in range(max(map(len, options)) if all(options) else 0):
            chosen = [own[min(choice, len(own) - 1)] for own in options]
            yield [view for view, _ in chosen], max(end for _, end in chosen)
    elif a.model.inputs == b.model.inputs:
        yield theirs, ""


def aligned(ours: list[Node], theirs: list[Node]) -> list[Stretch]:
    """Layers with the same weights find each other first, and the rest go by their kinds."""
    marks = [{_mark(node) for node in nodes if node.weights} for nodes in (ours, theirs)]
    by_weights = 2 * len(marks[0] & marks[1]) >= len(marks[0]) and _kinds(ours) != _kinds(theirs)
    stretches = _matched(ours, theirs, _mark) if by_weights else [Stretch(ours, theirs, False)]
    found = []
    for stretch in stretches:
        found += [stretch] if stretch.paired else _matched(stretch.ours, stretch.theirs, lambda node: node.kind)
    return _with_swaps(found)


def _kinds(nodes: list[Node]) -> list[str]:
    return [node.kind for node in nodes]


def _mark(node: Node) -> Hashable:
    main = [array for role, array in node.weights.items() if role in ("weight", "kernel", "table", "variance")]
    return node.kind, node.size, *(f"{np.abs(array).max():.3g}" for array in main)


def _matched(ours: list[Node], theirs: list[Node], key: Callable[[Node], Hashable]) -> list[Stretch]:
    first, second = list(map(key, ours)), list(map(key, theirs))
    alike = len(list(takewhile(bool, map(eq, first, second))))
    stretches = [Stretch([one], [other], True) for one, other in zip(ours[:alike], theirs, strict=False)]
    ours, theirs = ours[alike:], theirs[alike:]
    for tag, start, end, begin, stop in SequenceMatcher(None, first[alike:], second[alike:], False).get_opcodes():
        own, others = ours[start:end], theirs[begin:stop]
        if tag == "equal":
            stretches += [Stretch([one], [other], True) for one, other in zip(own, others, strict=True)]
        else:
            stretches.append(Stretch(own, others, False))
    return stretches


def _with_swaps(stretches: list[Stretch]) -> list[Stretch]:
    """Two layers in the other order come out as an extra one, a pair and a missing one. They are one stretch."""
    found: list[Stretch] = []
    for stretch in stretches:
        found.append(stretch)
        if [each.paired for each in found[-3:]] == [False, True, False]:
            ours = [node for each in found[-3:] for node in each.ours]
            theirs = [node for each in found[-3:] for node in each.theirs]
            if len(ours) == 2 and _kinds(ours) == _kinds(theirs)[::-1]:
                found[-3:] = [Stretch(ours, theirs, False)]
    return found
