"""PyTorch. Jobs reach these modules as attributes of `host.framework`."""

from . import defaults, reader, writer
from .adapter import TorchAdapter

__all__ = ["TorchAdapter", "defaults", "reader", "writer"]
