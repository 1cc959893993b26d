"""A difference between two recipes, with the edit that removes it and the swap that measures it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from dropbench.scripts.recipe import Recipe
from dropbench.scripts.swaps import Swap


class Difference(NamedTuple):
    setting: str
    value: Callable[[Recipe], str]  # each recipe's, in words
    edit: str  # that makes the second match, with {} for the first's value
    swap: Swap | None
    where: str = ""  # in the second, if that is not its topic's line


def close(one: float | None, other: float | None, tolerance: float = 0.005) -> bool:
    return one == other or (one is not None and other is not None and math.isclose(one, other, rel_tol=tolerance))
