"""Convolution over one or two axes of space."""

from dropbench.network.operations.convolution import Convolution, Convolving, DepthwiseConvolution, SeparableConvolution

from ...code import Code, Site, called, even_padding, short, unless
from ...dataflow import forms
from ...dataflow.program import Read, Value, read
from ...readers import require
from .arrangement import padded
from .table import READERS, TABLE

Sizes = tuple[int, ...] | int


def sizes(given: Sizes, default: int) -> Sizes:
    """A setting for each axis of space, which is empty where it is left out."""
    return given if isinstance(given, int) else short(given or (default,))


@TABLE.writes(Convolution, DepthwiseConvolution)
def _convolution(layer: Convolving, site: Site) -> Code:
    windows, (filters, groups) = layer.windows(site.shape), layer.filters_and_groups(site.shape)
    made = called(
        f"nn.Conv{site.dimensions}D",
        *(filters, short(windows.kernel)),
        strides=unless(1, short(windows.stride)),
        padding=even_padding(windows.padding) if windows.is_even else None,
        dilation=unless(1, short(windows.dilation)),
        groups=unless(1, groups),
        use_bias=unless(True, layer.bias),
        in_channels=site.shape[0],
    )
    return Code(made) if windows.is_even else Code(made, f"{{layer}}({padded('{0}', windows.padding)})")


@READERS.reads("Convolution", "Convolution_v1")
def _read_convolution(
    y: Value,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    kernel: Sizes,
    num_filter: int,
    stride: Sizes = (),
    dilate: Sizes = (),
    pad: Sizes = (),
    num_group: int = 1,
    no_bias: bool = False,
    layout: str | None = None,
) -> Read:
    require(layout in (None, "NCW", "NCHW"), f"with layout={layout}")
    require(x.rank < 5, "over three axes of space")
    layer = Convolution(
        filters=num_filter,
        kernel=sizes(kernel, 1),
        stride=sizes(stride, 1),
        dilation=sizes(dilate, 1),
        padding=sizes(pad, 0),
        groups=num_group,
        bias=not no_bias,
    )
    return read(x, layer, kernel=forms.units_first("kernel", weight), bias=bias)


@TABLE.writes(SeparableConvolution)
def _separable(layer: SeparableConvolution, site: Site) -> Code:
    depthwise, pointwise = layer.halves()
    first, second = _convolution(depthwise, site), _convolution(pointwise, Site((depthwise.output_shape(site.shape),)))
    attributes = {"kernel": "depthwise.weight", "pointwise": "pointwise.weight", "bias": "pointwise.bias"}
    return Code(f"SeparableConv({first.make}, {second.make})", first.call, attributes)
