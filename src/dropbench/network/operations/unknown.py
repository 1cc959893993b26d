"""The place of a layer that dropbench has no formula for, in a user's own model."""

from typing import Literal

from dropbench.network.arrays import Shape
from dropbench.network.operations.base import Operation


class Unknown(Operation):
    """The judge goes on from the framework's values on both sides of it, and leaves it not proven."""

    kind: Literal["unknown"] = "unknown"
    what: str  # as its framework calls it
    shape: Shape  # of its output

    def output_shape(self, *shapes: Shape) -> Shape:
        return self.shape
