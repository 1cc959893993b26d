"""PyTorch. Jobs reach these modules as attributes of `host.framework`."""

from . import defaults, loops, reader, recorder, writer
from .adapter import TorchAdapter

__all__ = ["TorchAdapter", "defaults", "loops", "reader", "recorder", "writer"]
