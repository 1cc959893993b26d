"""Dropout and its family."""

from dropbench.network import Operation, Shape
from dropbench.network.operations import noise
from dropbench.porting.portable import setting

from ...code import Code, Site, called
from ..calls import Value
from ..met import Met
from .table import TABLE, reads


@TABLE.writes(noise.Dropout)
def _dropout(layer: noise.Dropout, site: Site) -> Code:
    shared = layer.shared_axes(site.shape)
    if not shared:
        return Code(called("nn.Dropout", layer.rate))
    if not site.dimensions:  # Dropout1d drops whole rows
        return Code(called("nn.Dropout1d", layer.rate), "{layer}({0}.mT).mT" if shared == (0,) else "{layer}({0})")
    sizes = ["1" if axis in shared else str(size) for axis, size in enumerate(("len({0})", *site.shape))]
    return Code(called("nn.Dropout", layer.rate), f"{{0}} * {{layer}}({{0}}.new_ones({', '.join(sizes)}))")


def _rate(met: Met, p: float, training: bool, train: bool = True) -> float:
    met.acts = bool(training and train)
    return setting(p)


@reads("dropout")
def _read_dropout(
    met: Met, input: Value, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> Operation:
    return noise.Dropout(rate=_rate(met, p, training, train))


@reads("shared_dropout")
def _read_shared_dropout(
    met: Met, input: Value, mask: Shape, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Operation:
    """A mask of another shape than the input's, which is broadcast."""
    sizes = zip((*[0] * (input.tensor.ndim - len(mask)), *mask), input.tensor.shape, strict=True)
    shared = tuple(axis for axis, (own, size) in enumerate(sizes) if own != size)
    return noise.Dropout(rate=_rate(met, p, training), shared_along=shared or None)


@TABLE.writes(noise.SpatialDropout)
def _spatial_dropout(layer: noise.SpatialDropout, site: Site) -> Code:
    return Code(called(f"nn.Dropout{site.dimensions}d", layer.rate))


@reads("dropout1d", "dropout2d", "feature_dropout")
def _read_spatial_dropout(
    met: Met, input: Value, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> Operation:
    rate = _rate(met, p, training, train)
    if len(met.shape) > 1:
        return noise.SpatialDropout(rate=rate)
    # Dropout1d takes flat rows for the channels of a single one.
    return noise.Dropout(rate=rate, shared_along="features" if met.call.name == "dropout1d" else None)


@TABLE.writes(noise.AlphaDropout)
def _alpha_dropout(layer: noise.AlphaDropout, site: Site) -> Code:
    return Code(called("nn.AlphaDropout", layer.rate))


@reads("alpha_dropout")
def _read_alpha_dropout(
    met: Met, input: Value, p: float = 0.5, training: bool = False, inplace: bool = False, train: bool = False
) -> Operation:
    return noise.AlphaDropout(rate=_rate(met, p, training or train))


@TABLE.writes(noise.GaussianDropout)
def _gaussian_dropout(layer: noise.GaussianDropout, site: Site) -> Code:
    return Code(called("GaussianDropout", layer.rate))


@reads("gaussian_dropout")
def _read_gaussian_dropout(met: Met, input: Value, spread: float) -> Operation:
    return noise.GaussianDropout(rate=_rate(met, spread**2 / (1 + spread**2), training=True))


@TABLE.writes(noise.GaussianNoise)
def _gaussian_noise(layer: noise.GaussianNoise, site: Site) -> Code:
    return Code(called("GaussianNoise", layer.stddev))


@reads("gaussian_noise")
def _read_gaussian_noise(met: Met, input: Value, spread: float) -> Operation:
    met.acts = True
    return noise.GaussianNoise(stddev=setting(spread))
