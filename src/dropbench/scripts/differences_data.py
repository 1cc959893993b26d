"""How the rows of two scripts differ."""

from collections.abc import Iterator

import numpy as np

from dropbench.network import Array
from dropbench.porting.canonical import plain_view
from dropbench.porting.pairing import layouts
from dropbench.scripts import networks, swaps, wording
from dropbench.scripts.differences import Difference, either
from dropbench.scripts.recipe import Recipe, Rows, Spread


def shared_columns(a: Recipe, b: Recipe, one: Rows | None, other: Rows | None) -> Array | None:
    """Where each value of the second's rows stands in the first's, if they are the same rows in some layout."""
    if not (a.network and b.network and one and other) or one.x.shape != other.x.shape:
        return None
    if not a.network.inputs == b.network.inputs == one.x.shape[1]:
        return None
    view = plain_view(networks.input_shape(a.network))
    orders = [each.ravel() for each, _ in layouts(view, networks.input_shape(b.network)) if each.size == one.x.shape[1]]
    theirs = _some_columns(other.x)
    orders.append(np.arange(one.x.shape[1]))  # a script may reshape where it should transpose
    return next((each for each in orders if _are_equal(_some_columns(one.x[:, each]), theirs)), None)


def _some_columns(x: Array) -> Array:
    """Sorted, as the order of the rows is all one."""
    return np.sort(x[:, :: -(-x.shape[1] // 64)].astype(float), 0)


def _are_equal(one: Array, other: Array) -> bool:
    return np.allclose(one, other, rtol=1e-4, atol=1e-5 * np.abs(one).max())


def in_data(a: Recipe, b: Recipe, one: Rows | None, other: Rows | None, notes: list[str]) -> Iterator[Difference]:
    """At most one, as one swap brings all of the second's rows."""
    relation = _relation(a, b, one, other) if one and other else ""
    is_reordered = bool(a.network and b.network and networks.input_shape(a.network) != networks.input_shape(b.network))
    is_unlike = a.inputs and b.inputs and not _is_alike(a.inputs, b.inputs, is_reordered)
    scored = [Spread.of(each.scored_x) for each in (one, other) if each and each.scored_x is not None]
    if a.inputs and (relation == "scaled" or (is_unlike and relation in ("", "other"))):
        edit = f"scale the inputs to {wording.spread_text(a.inputs)}"
        yield Difference("scale of the inputs", _rows_text, edit, swaps.of_data)
    elif a.batches.rows and b.batches.rows and a.batches.rows != b.batches.rows:
        yield Difference("training rows", _rows_text, f"train on the same {a.batches.rows:,} rows", swaps.of_data)
    elif relation == "relabelled" or (relation != "same" and one and other and _has_other_targets(one, other)):
        edit = "give each row the target that the first script gives it"
        yield Difference("targets", either(a, "as given", "others"), edit, swaps.of_data)
    elif len(scored) == 2 and not _is_alike(scored[0], scored[1], is_reordered):
        text = either(a, *map(wording.spread_text, scored))
        yield Difference("scale of the scored rows", text, "scale the scored rows to {}", swaps.of_data)
    elif relation == "other":
        notes.append("The scripts train on different rows, which are alike in number and scale.")


def _rows_text(recipe: Recipe) -> str:
    size = f"{recipe.batches.rows:,} rows" if recipe.batches.rows else "rows"
    return f"{size} of {wording.spread_text(recipe.inputs)}" if recipe.inputs else size


def _has_other_targets(one: Rows, other: Rows) -> bool:
    return one.y.shape[1:] == other.y.shape[1:] and not _is_alike(Spread.of(one.y), Spread.of(other.y))


def _relation(a: Recipe, b: Recipe, one: Rows, other: Rows) -> str:
    """Of two whole sets of training rows: the same, scaled, relabelled, or other."""
    if (len(one.x), len(other.x)) != (a.batches.rows, b.batches.rows) or one.x.shape != other.x.shape:
        return ""
    tables = [one.x, networks.in_layout(other.x, b.network, a.network) if a.network and b.network else other.x]
    if (order := shared_columns(a, b, one, other)) is not None:
        tables = [one.x[:, order], other.x]
    columns = [_some_columns(each) for each in tables]
    if _are_equal(*columns):
        if one.y.shape != other.y.shape:
            return "same"
        targets = [each.y.reshape(len(each.y), -1)[:, :64] for each in (one, other)]
        own, theirs = (x.astype(float).T @ y for x, y in zip(tables, targets, strict=True))
        return "same" if np.allclose(own, theirs, rtol=1e-3, atol=1e-3 * np.abs(own).max()) else "relabelled"
    standard = [(each - each.mean(0)) / (each.std(0) + 1e-30) for each in columns]
    return "scaled" if np.allclose(standard[0], standard[1], atol=1e-3) else "other"


def _is_alike(one: Spread, other: Spread, in_any_order: bool = False) -> bool:
    """Whether two samples could be of the same rows, going by the typical column."""
    if one.means.shape != other.means.shape:
        return False
    means, deviations = np.stack([one.means, other.means]), np.stack([one.deviations, other.deviations])
    if in_any_order:
        means, deviations = np.sort(means), np.sort(deviations)
    error, varying = np.sqrt(1 / one.rows + 1 / other.rows), np.minimum(*deviations) > 0
    if not varying.any():
        return True
    shifts = np.abs(means[0] - means[1])[varying] / np.maximum(*deviations)[varying]
    ratios = np.abs(np.log(deviations[0][varying] / deviations[1][varying]))
    is_centred = shifts.max() < 0.5 + 6 * error and np.median(shifts) < 4 * error
    return bool(is_centred and np.median(ratios) < 0.1 + 4 * error)
