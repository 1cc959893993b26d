"""The first layer in which two networks differ, and why."""

from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from itertools import takewhile
from operator import eq
from typing import NamedTuple

import numpy as np

from dropbench.judge.findings import Check, judged, skipped
from dropbench.network import Activation, Array, BatchNorm, Dense, Dropout, Layer, Weights, of_layer
from dropbench.network.rounding import EPSILON
from dropbench.porting.portable import Portable

UNCHANGED = {"bias": 0, "shift": 0, "scale": 1, "mean": 0, "variance": 1}  # values that do nothing, or were never set
Difference = tuple[str, str, str]  # where, cause, fix


class Part(NamedTuple):
    name: str
    layer: Layer
    own: Weights


class Side(NamedTuple):
    label: str
    network: Portable

    def parts(self) -> list[Part]:
        layers = self.network.model.layers
        return [Part(name, layers[i], of_layer(self.network.weights, i)) for i, name in enumerate(self.network.names)]

    def acting(self) -> list[Part]:
        """The layers that act at inference."""
        return [part for part in self.parts() if not isinstance(part.layer, Dropout)]

    def dropouts(self, same_activations: bool) -> dict[int, list[Part]]:
        """Dropout layers by place. It makes no difference on which side of a ReLU one stands.

        Activations mark a place only if both networks have the same ones.
        """
        places: dict[int, list[Part]] = {}
        place = 0
        for part in self.parts():
            if isinstance(part.layer, Dropout) and part.layer.rate:
                places.setdefault(place, []).append(part)
            place += bool(part.own) or (same_activations and part.layer.kind in ("tanh", "sigmoid", "gelu"))
        return places


def check_structure(a: Side, b: Side) -> list[Check]:
    layers = _first("same_layers", _in_layers(a, b))
    if _kinds(part for part in a.acting() if part.own) != _kinds(part for part in b.acting() if part.own):
        return [layers, skipped("training_settings", "the layers do not line up")]
    return [layers, _first("training_settings", _in_training(a, b))]


def _kinds(parts: Iterable[Part]) -> list[str]:
    return [part.layer.kind for part in parts]


def _first(check: str, differences: Iterator[Difference]) -> Check:
    where, cause, fix = next(differences, ("", "", ""))
    return judged(check, int(bool(cause)), 0, cause, fix, where=where)


def _close(one: Array, other: Array) -> bool:
    return one.shape == other.shape and np.allclose(one, other, rtol=2 * EPSILON, atol=0)


def _in_layers(a: Side, b: Side) -> Iterator[Difference]:
    ours, theirs = a.acting(), b.acting()
    place = sum(takewhile(bool, map(eq, _kinds(ours), _kinds(theirs))))  # the layers that line up
    for one, other in zip(ours[:place], theirs, strict=False):
        for cause, fix in _in_layer(one, other, a.label, b.label):
            yield f"{one.name} / {other.name}", f"at layer {other.name!r}, {cause}", fix
    if ours[place:] or theirs[place:]:
        yield _other_layer(a, b, ours[place:], theirs[place:])
    if a.network.final != b.network.final:
        ends = [side.network.final or "raw scores" for side in (a, b)]
        cause = f"{a.label} ends in {ends[0]} and {b.label} in {ends[1]}"
        yield "output", cause, "give both the same final softmax, or neither"


def _other_layer(a: Side, b: Side, ours: list[Part], theirs: list[Part]) -> Difference:
    """`ours` and `theirs` begin with layers of different kinds."""
    first, second = _kinds(ours), _kinds(theirs)
    if len(first) > 1 and first[:2] == second[1::-1] and first[2:] == second[2:]:
        cause = f"{b.label} has {second[0]} ({theirs[0].name!r}) before {second[1]}, and {a.label} after it"
        return theirs[0].name, cause, "swap the two layers"

    def likeness(skipped: tuple[int, int]) -> float:
        return SequenceMatcher(None, first[skipped[0] :], second[skipped[1] :], autojunk=False).ratio()

    both_activations = all(parts and isinstance(parts[0].layer, Activation) for parts in (ours, theirs))
    options = [skip for skip in ((1, 0), (0, 1), (1, 1)) if len(first) >= skip[0] and len(second) >= skip[1]]
    skip = (1, 1) if both_activations else max(options, key=likeness)
    if skip == (1, 1):
        cause = f"{a.label} has {first[0]} ({ours[0].name!r}) where {b.label} has {second[0]} ({theirs[0].name!r})"
        return f"{ours[0].name} / {theirs[0].name}", cause, f"use {first[0]}"
    has, lacks, part = (a, b, ours[0]) if skip == (1, 0) else (b, a, theirs[0])
    kind = part.layer.kind + " activation" * isinstance(part.layer, Activation)
    cause = f"{lacks.label} is missing the {kind} that {has.label} has at layer {part.name!r}"
    return part.name, cause, "add it to the one, or remove it from the other"


def _in_layer(one: Part, other: Part, a: str, b: str) -> Iterator[tuple[str, str]]:
    if isinstance(one.layer, Dense) and one.own["weight"].shape != other.own["weight"].shape:
        shapes = ("{} inputs and {} units".format(*part.own["weight"].shape) for part in (one, other))
        yield f"{a} has {next(shapes)}, and {b} {next(shapes)}", "give both the same width"
    for name in {"leaky_relu": ["slope"], "batch_norm": ["epsilon"]}.get(one.layer.kind, ()):
        if (ours := getattr(one.layer, name)) != (theirs := getattr(other.layer, name)):
            yield (
                f"the {name} is {ours:g} in {a} and {theirs:g} in {b}",
                f"set the {name}, as the frameworks' defaults differ",
            )
    for role in one.own | other.own:
        size = next(iter(one.own.values())).shape[-1]
        ours, theirs = (part.own.get(role, np.full(size, UNCHANGED.get(role, 0), np.float32)) for part in (one, other))
        if not _close(ours, theirs):
            yield _in_weights(role, ours, theirs, one, a, b)


def _in_weights(role: str, ours: Array, theirs: Array, one: Part, a: str, b: str) -> tuple[str, str]:
    if role == "weight" and _close(ours, theirs.T):
        return (
            "the square weight matrix is transposed",
            "Keras stores (inputs, units), and PyTorch and MXNet (units, inputs)",
        )
    for label, array in ((b, theirs), (a, ours)):
        if role in UNCHANGED and (array == UNCHANGED[role]).all():
            if role in ("mean", "variance"):
                return (
                    f"{label}'s running statistics were not carried over",
                    "copy batch norm's running mean and variance",
                )
            hint = "; MXNet's fix_gamma ignores it" * (role == "scale")
            return f"{label} has no {role}, or it was not carried over", f"copy the {role}{hint}"
    if swapped := [name for name, array in one.own.items() if _close(array, theirs)]:
        return f"{b}'s {role} is {a}'s {swapped[0]}", "swap them"
    if role == "weight" and _close(ours.T.reshape(ours.shape), theirs):
        return "the weight matrix was reshaped where it needed transposing", "transpose it"
    if role == "weight" and _close(np.sort(ours, axis=0), np.sort(theirs, axis=0)):
        return (
            "the inputs are in another order, as when channels are flattened first on one side",
            "reorder the matrix's inputs",
        )
    if _close(ours.astype(np.float16), theirs.astype(np.float16)):
        return f"the {role} has been rounded", "copy it in float32"
    return f"the {role} differs, by up to {np.abs(ours - theirs).max():.3g}, in no way that is known", ""


def _in_training(a: Side, b: Side) -> Iterator[Difference]:
    alike = _kinds(a.acting()) == _kinds(b.acting())
    ours, theirs = a.dropouts(alike), b.dropouts(alike)
    for place in sorted(ours | theirs):
        parts = ours.get(place, []), theirs.get(place, [])
        first, second = ([part.layer for part in each if isinstance(part.layer, Dropout)] for each in parts)
        if first != second:
            name = (parts[1] or parts[0])[0].name
            yield name, *_in_dropout(first, second, name, a.label, b.label)
    norms = ([(part.name, part.layer) for part in side.parts() if isinstance(part.layer, BatchNorm)] for side in (a, b))
    for (_, one), (name, other) in zip(*norms, strict=True):
        if one.momentum != other.momentum:
            kept = f"{one.momentum:g} of the old value in {a.label} and {other.momentum:g} in {b.label}"
            cause = f"at layer {name!r}, batch norm's momentum keeps {kept}"
            yield name, cause, "PyTorch's momentum is 1 minus that of Keras and MXNet"


def _in_dropout(first: list[Dropout], second: list[Dropout], name: str, a: str, b: str) -> tuple[str, str]:
    ours, theirs = (" then ".join(f"{layer.rate:g}" for layer in each) for each in (first, second))
    if not (first and second):
        has, lacks = (a, b) if first else (b, a)
        return f"{lacks} is missing the dropout of rate {ours or theirs} that {has} has at layer {name!r}", "add it"
    if ours == theirs:
        return f"at layer {name!r}, the dropout masks are shared along different axes", "match noise_shape and axes"
    opposite = len(first) == len(second) == 1 and np.isclose(first[0].rate + second[0].rate, 1)
    fix = "one is the keep probability; give the share to drop" if opposite else "use one rate"
    return f"at layer {name!r}, the dropout rate is {ours} in {a} and {theirs} in {b}", fix
