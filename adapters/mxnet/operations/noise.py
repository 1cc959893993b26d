"""Dropout and its family."""

from dropbench.network import Noise
from dropbench.network.operations.noise import (
    AlphaDropout,
    Dropout,
    GaussianDropout,
    GaussianNoise,
    Masking,
    SpatialDropout,
)
from dropbench.porting.portable import setting

from ...code import Code, Site, called
from ...dataflow.program import Read, Value, matched, read
from .table import READERS, TABLE

# The layers of `layers.py`, as their operators.
IN_TRAINING = ("_not_equal_scalar", ("Dropout", ("ones_like", "x")))
NORMAL = ("_mul_scalar=spread", ("_random_normal_like", ("zeros_like", "x")))
KEPT = ("_greater_equal_scalar=rate", ("_random_uniform_like", ("zeros_like", "x")))
ALPHA = ("_minus_scalar", ("_mul_scalar", ("where", KEPT, "x", ("_mul_scalar", ("ones_like", "x")))))


@TABLE.writes(Dropout, SpatialDropout)
def _dropout(layer: Masking, site: Site) -> Code:
    if layer.rate == 1:
        return Code("DropAll()")
    return Code(called("nn.Dropout", layer.rate, axes=layer.shared_axes(site.shape) or None))


@READERS.reads("Dropout")
def _read_dropout(y: Value, x: Value, *, p: float = 0.5, axes: tuple[int, ...] | int = (), mode: str = "") -> Read:
    """The mode is in the call's `in_training`."""
    shared = tuple(sorted({axis % x.rank for axis in ((axes,) if isinstance(axes, int) else axes)}))
    if x.rank in (3, 4) and shared == tuple(range(2, x.rank)):
        return read(x, SpatialDropout(rate=setting(p)))
    return read(x, Dropout(rate=setting(p), shared_along=shared or None))


@TABLE.writes(AlphaDropout, GaussianDropout)
def _other_dropout(layer: AlphaDropout | GaussianDropout, site: Site) -> Code:
    return Code(called(type(layer).__name__, layer.rate))


@TABLE.writes(GaussianNoise)
def _gaussian_noise(layer: GaussianNoise, site: Site) -> Code:
    return Code(called("GaussianNoise", layer.stddev))


@READERS.composes("where")
def _read_noisy(y: Value) -> Read | None:
    def in_training(noisy: tuple) -> dict | None:
        return matched(y, ("where", IN_TRAINING, noisy, "x"))

    layer: Noise
    if parts := in_training(ALPHA):
        layer = AlphaDropout(rate=setting(parts["rate"]["scalar"]))
    elif parts := in_training(("broadcast_add", "x", NORMAL)):
        layer = GaussianNoise(stddev=setting(parts["spread"]["scalar"]))
    elif parts := in_training(("broadcast_mul", "x", ("_plus_scalar", NORMAL))):
        variance = parts["spread"]["scalar"] ** 2
        layer = GaussianDropout(rate=setting(variance / (1 + variance)))
    elif (parts := in_training(("_mul_scalar=factor", "x"))) and parts["factor"]["scalar"] == 0:
        layer = Dropout(rate=1.0)
    else:
        return None
    return read(parts["x"], layer)
