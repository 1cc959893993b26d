"""Each operation in MXNet's terms: how it is written, as inside `hybrid_forward`, and how its operators are read."""

# Importing a family fills the table.
from . import activations, arithmetic, arrangement, convolution, dense, noise, normalization, pooling  # noqa: F401
from .table import ATTRIBUTES, NAMES, READERS, TABLE

__all__ = ["ATTRIBUTES", "NAMES", "READERS", "TABLE"]
