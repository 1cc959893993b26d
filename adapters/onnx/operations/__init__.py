"""How ONNX's operators are read. Settings that later operator sets turned into inputs are taken either way."""

from . import activations, arithmetic, arrangement, layers
from .table import READERS

__all__ = ["READERS", "activations", "arithmetic", "arrangement", "layers"]
