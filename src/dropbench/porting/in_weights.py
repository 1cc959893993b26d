"""How the weights of two paired layers differ, with the known mistakes of copying them."""

from collections.abc import Iterator

import numpy as np

from dropbench.network import Array
from dropbench.network.rounding import EPSILON
from dropbench.porting.canonical import Node
from dropbench.porting.pairing import Difference

UNCHANGED = {"bias": 0, "shift": 0, "scale": 1, "mean": 0, "variance": 1}  # values that do nothing, or were never set
MATRICES = ("weight", "kernel", "table")
COMPUTED = 1e-5  # how far weights may differ that were computed in float32, as when a batch norm is folded


def weight_differences(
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
        fix = "Keras stores (inputs, units), and PyTorch and MXNet (units, inputs)"
        if ours.ndim > 2:
            yield "the kernel's channels and filters are swapped", fix
        else:
            yield "the square weight matrix is transposed", fix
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
