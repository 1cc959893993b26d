"""How each operation is written in PyTorch's terms, and how it is read."""

# Importing a family fills the table.
from . import activations, arithmetic, arrangement, convolution, dense, noise, normalization, pooling  # noqa: F401
from .table import ATTRIBUTES, NAMES, READERS, TABLE

__all__ = ["ATTRIBUTES", "NAMES", "READERS", "TABLE"]
