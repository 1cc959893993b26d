"""Dense layers and embeddings."""

from keras import layers

from dropbench.network.operations.arrangement import Reshape
from dropbench.network.operations.dense import Dense, Embedding

from ...code import Code, Site, called, unless
from .table import TABLE, Read, Seen, reads


@TABLE.writes(Dense)
def _dense(layer: Dense, site: Site) -> Code:
    return Code(called("layers.Dense", layer.units, use_bias=unless(True, layer.bias)))


@reads(layers.Dense, settings="units use_bias activation")
def _read_dense(seen: Seen) -> Dense:
    return Dense(units=seen.layer.units, bias=seen.layer.use_bias)


@TABLE.writes(Embedding)
def _embedding(layer: Embedding, site: Site) -> Code:
    return Code(called("layers.Embedding", layer.entries, layer.units))


@reads(layers.Embedding, settings="input_dim output_dim mask_zero weights")
def _read_embedding(seen: Seen) -> Read:
    layer, codes = seen.layer, seen.inputs[0]
    if cast := seen.values.maker(codes, "Cast"):  # which the layer would do by itself
        codes = cast.arguments[0]
    operations: list = [Embedding(entries=layer.input_dim, units=layer.output_dim)]
    if len(codes.shape) == 1:  # the graph holds one code a row as (1,)
        operations.append(Reshape(shape=seen.output_shape))
    return Read(operations, [codes])
