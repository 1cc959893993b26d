"""Convolution."""

from typing import Any

from dropbench.network import Operation
from dropbench.network.operations import convolution

from ...code import Code, Site, called, even_padding, short, units_last, unless
from ...readers import require
from ..calls import Value
from ..met import Met
from .table import TABLE, padded, reads


@TABLE.writes(convolution.Convolution, convolution.DepthwiseConvolution)
def _convolution(layer: convolution.Convolving, site: Site) -> Code:
    windows, (filters, groups) = layer.windows(site.shape), layer.filters_and_groups(site.shape)
    made = called(
        f"nn.Conv{site.dimensions}d",
        *(site.shape[0], filters, short(windows.kernel)),
        stride=unless(1, short(windows.stride)),
        padding=even_padding(windows.padding) if windows.is_even else None,
        dilation=unless(1, short(windows.dilation)),
        groups=unless(1, groups),
        bias=unless(True, layer.bias),
    )
    return Code(made) if windows.is_even else Code(made, f"{{layer}}({padded('{0}', windows.padding)})")


@TABLE.writes(convolution.SeparableConvolution)
def _separable(layer: convolution.SeparableConvolution, site: Site) -> Code:
    depthwise, pointwise = layer.halves()
    first, second = _convolution(depthwise, site), _convolution(pointwise, Site((depthwise.output_shape(site.shape),)))
    attributes = {"kernel": "0.weight", "pointwise": "1.weight", "bias": "1.bias"}
    return Code(f"nn.Sequential({first.make}, {second.make})", first.call, attributes)


@reads("conv1d", "conv2d")
def _read_convolution(
    met: Met,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Operation:
    met.weight("kernel", weight, lambda array: units_last("kernel", array))
    require(weight.tensor.ndim == input.tensor.ndim, "on a single row")
    filters, _, *kernel = weight.tensor.shape
    return convolution.Convolution(
        filters=filters,
        kernel=tuple(kernel),
        stride=met.sizes(stride),
        padding="same" if padding == "same" else met.sizes(0 if padding == "valid" else padding),
        dilation=met.sizes(dilation),
        groups=groups,
        bias=met.weight("bias", bias),
    )


@reads("convolution")
def _read_traced_convolution(met: Met, *given: Any) -> Operation:
    require(not given[6], "that is transposed")
    return _read_convolution(met, *given[:6], given[8])


@reads("convolution_mode")
def _read_traced_same_convolution(met: Met, *given: Any) -> Operation:
    return _read_convolution(met, *given)
