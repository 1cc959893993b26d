"""Convolution over one or two axes of space."""

from typing import Any

from dropbench.network.operations.convolution import Convolution, Convolving, DepthwiseConvolution, SeparableConvolution

from ...code import Code, Site, called, short, sliced, unless
from ...readers import Unsupported, require
from .table import TABLE, Read, Seen, in_each_rank, is_last, read_call, reads
from .windows import is_same, padded

PLAIN, DEPTHWISE, SEPARABLE = map(in_each_rank, ("Conv", "DepthwiseConv", "SeparableConv"))
WINDOW = "kernel_size strides padding dilation_rate data_format use_bias activation"


def _convolving(name: str, layer: Convolving, site: Site, *filters: int, **more: int | None) -> Code:
    windows = layer.windows(site.shape)
    # Keras has no stride beside a dilation, nor unequal strides for each channel alone. Such outputs are thinned out.
    by_channel = not isinstance(layer, Convolution)
    thinned = max(windows.stride) > 1 and (max(windows.dilation) > 1 or (by_channel and len(set(windows.stride)) > 1))
    same = is_same(windows) and not thinned
    made = called(
        f"layers.{name}{site.dimensions}D",
        *(*filters, short(windows.kernel)),
        strides=None if thinned else unless(1, short(windows.stride)),
        padding="same" if same else None,
        dilation_rate=unless(1, short(windows.dilation)),
        **more,
        use_bias=unless(True, layer.bias),
    )
    call = "{layer}({0})" if same else f"{{layer}}({padded('{0}', windows.padding)})"
    if thinned:
        call = sliced(call, {axis: f"::{step}" for axis, step in enumerate(windows.stride, start=1)})
    return Code(made, call)


@TABLE.writes(Convolution)
def _convolution(layer: Convolution, site: Site) -> Code:
    return _convolving("Conv", layer, site, layer.filters, groups=unless(1, layer.groups))


@TABLE.writes(DepthwiseConvolution)
def _depthwise(layer: DepthwiseConvolution, site: Site) -> Code:
    return _convolving("DepthwiseConv", layer, site, depth_multiplier=unless(1, layer.multiplier))


@TABLE.writes(SeparableConvolution)
def _separable(layer: SeparableConvolution, site: Site) -> Code:
    code = _convolving("SeparableConv", layer, site, layer.filters, depth_multiplier=unless(1, layer.multiplier))
    return code._replace(attributes={"kernel": "depthwise_kernel"})


@reads(*PLAIN, settings=f"{WINDOW} filters groups")
def _read_convolution(seen: Seen) -> Convolution:
    return Convolution(filters=seen.layer.filters, groups=seen.layer.groups, **_window(seen.layer))


@reads(*DEPTHWISE, settings=f"{WINDOW} depth_multiplier")
def _read_depthwise(seen: Seen) -> DepthwiseConvolution:
    return DepthwiseConvolution(multiplier=seen.layer.depth_multiplier, **_window(seen.layer))


@reads(*SEPARABLE, settings=f"{WINDOW} filters depth_multiplier")
def _read_separable(seen: Seen) -> SeparableConvolution:
    layer = seen.layer
    return SeparableConvolution(filters=layer.filters, multiplier=layer.depth_multiplier, **_window(layer))


def _window(layer: Any) -> dict[str, Any]:
    paddings = {"valid": 0, "same": "same", "causal": ((layer.dilation_rate[0] * (layer.kernel_size[0] - 1), 0),)}
    return {
        "kernel": tuple(layer.kernel_size),
        "stride": tuple(layer.strides),
        "dilation": tuple(layer.dilation_rate),
        "padding": paddings[layer.padding],
        "bias": layer.use_bias,
        "channels_last": is_last(layer),
    }


def read_thinned(seen: Seen, spans: list[range]) -> Read:
    """Every n-th output of a convolution is a stride."""
    call = seen.values.maker(seen.inputs[0], *PLAIN, *DEPTHWISE, *SEPARABLE)
    whole = all(span == range(0, size, span.step) for span, size in zip(spans, seen.inputs[0].shape, strict=True))
    if not (call and whole and spans[-1].step == 1):
        raise Unsupported("with a step")
    convolution: Any = read_call(Seen(call, 0, seen.values)).operations[0]
    require(not convolution.padding and max(convolution.stride) == 1 and convolution.channels_last, "with a step")
    return Read([convolution.replace(stride=tuple(span.step for span in spans[1:-1]))], call.arguments, call)
