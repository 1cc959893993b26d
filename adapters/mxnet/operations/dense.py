"""Dense layers and embeddings."""

import numpy as np

from dropbench.network.operations.arrangement import Flatten
from dropbench.network.operations.dense import Dense, Embedding

from ...code import Code, Site, called, unless
from ...dataflow import forms
from ...dataflow.program import Read, Value, Weight, read
from ...readers import require
from .table import READERS, TABLE


@TABLE.writes(Dense)
def _dense(layer: Dense, site: Site) -> Code:
    own = {"use_bias": unless(True, layer.bias), "flatten": False if site.dimensions else None}
    return Code(called("nn.Dense", layer.units, in_units=site.shape[-1], **own))


@READERS.reads("FullyConnected")
def _read_dense(
    y: Value,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    num_hidden: int,
    no_bias: bool = False,
    flatten: bool = True,
) -> Read:
    before = [Flatten()] if flatten and x.rank > 2 else []
    layer = Dense(units=num_hidden, bias=not no_bias)
    return read(x, *before, layer, weight=forms.units_first("weight", weight), bias=forms.flat(bias))


@READERS.reads("dot")
def _read_product(y: Value, x: Value, weight: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Read:
    require(not transpose_a and x.rank > 1, forms.ACROSS_ROWS)
    require(weight.rank == 2, "with something other than a matrix")
    matrix = Weight(weight, np.transpose) if transpose_b else Weight(weight)
    return read(x, Dense(units=y.shape[-1], bias=False), weight=matrix)


@TABLE.writes(Embedding)
def _embedding(layer: Embedding, site: Site) -> Code:
    return Code(called("nn.Embedding", layer.entries, layer.units))


@READERS.reads("Embedding")
def _read_embedding(y: Value, x: Value, table: Value, *, input_dim: int, output_dim: int, dtype: str = "") -> Read:
    after = [Flatten()] if x.rank == 1 else []
    return read(x, Embedding(entries=input_dim, units=output_dim), *after, table=table)
