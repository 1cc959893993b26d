"""MXNet. Jobs reach these modules as attributes of `host.framework`."""

from ..compatibility import prepare_mxnet

prepare_mxnet()

from . import defaults, loops, reader, recorder, writer  # noqa: E402
from .adapter import MXNetAdapter  # noqa: E402

__all__ = ["MXNetAdapter", "defaults", "loops", "reader", "recorder", "writer"]
