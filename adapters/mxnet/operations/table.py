"""The table that each family of operations adds its entries to."""

from mxnet import sym
from mxnet.gluon import nn

from ...code import Table
from ...dataflow.reading import Readers
from .. import layers

TABLE = Table(channels_last=False, transposed=lambda text, order: f"F.transpose({text}, {order})")
READERS = Readers(harmless=("cudnn_off", "cudnn_tune", "workspace", "num_args", "is_int", "sparse_grad"))
NAMES = vars(layers) | {"nn": nn, "F": sym}
ATTRIBUTES = {
    **dict.fromkeys(("weight", "kernel", "table"), "weight"),
    "bias": "bias",
    "slope": "alpha",
    "scale": "gamma",
    "shift": "beta",
    "mean": "running_mean",
    "variance": "running_var",
}
