"""The table that each family of operators adds its entries to."""

from typing import Any

from ...dataflow.program import Value
from ...dataflow.reading import Readers
from ...readers import require

READERS = Readers()


def constant(given: Value | None, otherwise: Any) -> Any:
    """An input that is a setting, as a number or a list."""
    if given is None:
        return otherwise
    require(not given.varies, "whose settings are computed values")
    return given.array.tolist()
