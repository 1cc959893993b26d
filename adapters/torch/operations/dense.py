"""Dense layers and embeddings."""

from typing import Any

import numpy as np

from dropbench.network import Operation
from dropbench.network.operations import dense

from ...code import Code, Site, called, unless
from ...readers import require
from ..calls import Value
from ..met import Met
from .table import TABLE, reads


@TABLE.writes(dense.Dense)
def _dense(layer: dense.Dense, site: Site) -> Code:
    return Code(called("nn.Linear", site.shape[-1], layer.units, bias=unless(True, layer.bias)))


@reads("linear")
def _read_linear(met: Met, input: Value, weight: Value, bias: Value | None = None) -> Operation:
    return _as_dense(met, weight, np.transpose, bias)


@reads("matmul", "mm")
def _read_product(met: Met, input: Value, other: Value, bias: Value | None = None) -> Operation:
    return _as_dense(met, other, np.asarray, bias)


@reads("addmm")
def _read_added_product(
    met: Met, bias: Value, input: Value, other: Value, beta: float = 1, alpha: float = 1
) -> Operation:
    require(alpha == beta == 1, "with factors")
    return _as_dense(met, other, np.asarray, bias)


def _as_dense(met: Met, weight: Value, to_spec: Any, bias: Value | None) -> Operation:
    met.weight("weight", weight, to_spec)
    require(weight.tensor.ndim == 2, "with weights that are not a matrix")
    return dense.Dense(units=to_spec(weight.array).shape[1], bias=met.weight("bias", bias, np.ravel))


@TABLE.writes(dense.Embedding)
def _embedding(layer: dense.Embedding, site: Site) -> Code:
    return Code(called("nn.Embedding", layer.entries, layer.units), "{layer}({0}.long())")


@reads("embedding")
def _read_embedding(
    met: Met,
    input: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Operation:
    require(max_norm is None, "with max_norm")
    met.weight("table", weight)
    if weight.tensor.requires_grad and (padding_idx is not None or scale_grad_by_freq):
        met.in_training.append("padding_idx or scale_grad_by_freq changes its gradient")
    return dense.Embedding(entries=weight.tensor.shape[0], units=weight.tensor.shape[1])
