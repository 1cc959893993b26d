"""A difference between two recipes, with the edit that removes it and the swap that measures it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dropbench.scripts.recipe import Recipe, WeightUse
from dropbench.scripts.swaps import Swap, counterparts


class Difference(NamedTuple):
    setting: str
    value: Callable[[Recipe], str]  # each recipe's, in words
    edit: str  # that makes the second match, with {} for the first's value
    swap: Swap | None
    where: str = ""  # in the second, if that is not its topic's line


def either(a: Recipe, first: str, second: str) -> Callable[[Recipe], str]:
    """Values that can be put only by contrast."""
    return lambda recipe: first if recipe is a else second


def paired_weights(a: Recipe, b: Recipe) -> list[tuple[WeightUse, WeightUse]]:
    """Each weight of either recipe with its counterpart, the first recipe's ahead."""
    return list(zip([*a.weights, *counterparts(b, a)], [*counterparts(a, b), *b.weights], strict=True))


def weights_differ(a: Recipe, b: Recipe, fields: tuple[str, ...], tolerance: float = 0.02) -> bool:
    def differs(own: Any, other: Any) -> bool:
        return not close(own, other, tolerance) if isinstance(own, float) else own != other

    pairs = paired_weights(a, b)
    return any(differs(getattr(own, name), getattr(other, name)) for own, other in pairs for name in fields)


def close(one: float | None, other: float | None, tolerance: float = 0.005) -> bool:
    return one == other or (one is not None and other is not None and math.isclose(one, other, rel_tol=tolerance))
