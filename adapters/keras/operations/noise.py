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
    if (mask := options["noise_shape"]) is None:
        return Dropout(rate=rate)
    sizes = [1] * (len(seen.inputs[0].shape) - len(list(mask))) + list(mask)  # it is broadcast
    whole = (None, *seen.shape)
    return Dropout(rate=rate, shared_along=tuple(at for at, size in enumerate(sizes) if size == 1 != whole[at]) or None)


@TABLE.writes(SpatialDropout)
def _spatial_dropout(layer: SpatialDropout, site: Site) -> Code:
    return Code(called(f"layers.SpatialDropout{site.dimensions}D", layer.rate, seed=site.seed))


@reads(*in_each_rank("SpatialDropout"), settings="rate data_format seed")
def _read_spatial_dropout(seen: Seen) -> SpatialDropout:
    return SpatialDropout(rate=setting(seen.layer.rate), channels_last=is_last(seen.layer))


@TABLE.writes(AlphaDropout, GaussianDropout)
def _other_dropout(layer: AlphaDropout | GaussianDropout, site: Site) -> Code:
    return Code(called(f"layers.{type(layer).__name__}", layer.rate, seed=site.seed))


@reads(layers.AlphaDropout, layers.GaussianDropout, settings="rate seed")
def _read_other_dropout(seen: Seen) -> AlphaDropout | GaussianDropout:
    kind = AlphaDropout if seen.call.kind is layers.AlphaDropout else GaussianDropout
    return kind(rate=setting(seen.layer.rate))


@TABLE.writes(GaussianNoise)
def _gaussian_noise(layer: GaussianNoise, site: Site) -> Code:
    kind = "WideGaussianNoise" if layer.stddev > 1 else "layers.GaussianNoise"
    return Code(called(kind, layer.stddev, seed=site.seed))


@reads(layers.GaussianNoise, settings="stddev seed")
def _read_gaussian_noise(seen: Seen) -> GaussianNoise:
    return GaussianNoise(stddev=setting(seen.layer.stddev))
