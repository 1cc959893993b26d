"""Dropout and its family."""

from typing import Any

from keras import layers

from dropbench.network.operations.noise import AlphaDropout, Dropout, GaussianDropout, GaussianNoise, SpatialDropout
from dropbench.porting.portable import setting

from ...code import Code, Site, called
from .table import TABLE, Seen, in_each_rank, is_last, reads


@TABLE.writes(Dropout)
def _dropout(layer: Dropout, site: Site) -> Code:
    shared = layer.shared_axes(site.shape)
    shape = tuple(1 if axis in shared else None for axis in range(len(site.shape) + 1))
    return Code(called("layers.Dropout", layer.rate, noise_shape=shape if shared else None, seed=site.seed))


@reads(layers.Dropout, "dropout", settings="rate noise_shape seed")
def _read_dropout(seen: Seen) -> Dropout:
    options: dict[str, Any] = vars(seen.layer) if seen.layer else seen.call.options
    rate = setting(seen.values.constant(options["rate"]).item())
    sizes = [] if options["noise_shape"] is None else list(options["noise_shape"])
    if options["noise_shape"] is not None:  # it is broadcast, so axes that are left out come first
        sizes = [1] * (len(seen.inputs[0].shape) - len(sizes)) + sizes
    whole = (None, *seen.shape)
    return Dropout(rate=rate, shared_along=tuple(at for at, size in enumerate(sizes) if size == 1 != whole[at]) or None)


@TABLE.writes(SpatialDropout)
def _spatial_dropout(layer: SpatialDropout, site: Site) -> Code:
    return Code(called(f"layers.SpatialDropout{site.dimensions}D", layer.rate, seed=site.seed))


@reads(*in_each_rank("SpatialDropout"), settings="rate data_format seed")
def _read_spatial_dropout(seen: Seen) -> SpatialDropout:
    return SpatialDropout(rate=setting(seen.layer.rate), channels_last=is_last(seen.layer))


@TABLE.writes(AlphaDropout)
def _alpha_dropout(layer: AlphaDropout, site: Site) -> Code:
    return Code(called("layers.AlphaDropout", layer.rate, seed=site.seed))


@reads(layers.AlphaDropout, settings="rate seed")
def _read_alpha_dropout(seen: Seen) -> AlphaDropout:
    return AlphaDropout(rate=setting(seen.layer.rate))


@TABLE.writes(GaussianDropout)
def _gaussian_dropout(layer: GaussianDropout, site: Site) -> Code:
    return Code(called("layers.GaussianDropout", layer.rate, seed=site.seed))


@reads(layers.GaussianDropout, settings="rate seed")
def _read_gaussian_dropout(seen: Seen) -> GaussianDropout:
    return GaussianDropout(rate=setting(seen.layer.rate))


@TABLE.writes(GaussianNoise)
def _gaussian_noise(layer: GaussianNoise, site: Site) -> Code:
    return Code(
        called("WideGaussianNoise" if layer.stddev > 1 else "layers.GaussianNoise", layer.stddev, seed=site.seed)
    )


@reads(layers.GaussianNoise, settings="stddev seed")
def _read_gaussian_noise(seen: Seen) -> GaussianNoise:
    return GaussianNoise(stddev=setting(seen.layer.stddev))
