"""How each operation is written in Keras's terms, and how it is read."""

# Importing a family fills the table.
from . import activations, arithmetic, arrangement, convolution, dense, noise, normalization, pooling  # noqa: F401
from .table import ATTRIBUTES, NAMES, TABLE, variable_of

__all__ = ["ATTRIBUTES", "NAMES", "TABLE", "variable_of"]
