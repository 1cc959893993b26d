"""A network in a framework's own layout of channels, which still takes and gives what it did."""

from typing import NamedTuple

import numpy as np

from dropbench.network import Activation, Dropout, Noise, Operation, Shape, Weights, of_layer
from dropbench.network.operations.activations import PReLU, Softmax
from dropbench.network.operations.arithmetic import Affine, Combination, Concatenate
from dropbench.network.operations.arrangement import Flatten, Split, Transpose
from dropbench.network.operations.base import Channelled, axis_of
from dropbench.porting.graph import Graph
from dropbench.porting.portable import Portable

Axes = tuple[int, ...]  # for each axis of the old row, where it stands in the new one, from 0
ALONG_AN_AXIS = (Affine, Softmax, Split, Concatenate)
IN_ANY_LAYOUT = (Activation, Noise, PReLU, Combination, *ALONG_AN_AXIS)


class Moved(NamedTuple):
    place: int
    axes: Axes


def in_layout(network: Portable, channels_last: bool) -> Portable:
    """Values are transposed as late as they can be, so a usual network has one transpose at each end."""
    model, graph = network.model, Graph()
    moved: dict[int, Moved] = {}
    transposes: dict[tuple[int, Axes], int] = {}
    flattened: set[int] = set()  # only a first flatten of flat rows is kept, which lets the model take images too
    tied = {place for index, layer in enumerate(model.layers) if layer.shares for place in (index, model.owner(index))}

    def arranged(old: int, axes: Axes) -> int:
        place, now = moved[old]
        order = tuple(now[axes.index(axis)] + 1 for axis in range(len(axes)))
        if now != axes and (place, order) not in transposes:
            name = "channels_last" if order[-1] == 1 else "channels_first" if order[0] == len(order) else "transpose"
            transposes[place, order] = graph.add(name, Transpose(order=order), place)
        return transposes.get((place, order), place)

    for (place, part), slot in zip(model.named_inputs.items(), network.inputs, strict=True):
        moved[place] = Moved(graph.input(part.name, slot.shape, slot.dtype), _unmoved(part.shape))
    for index, (layer, sources) in enumerate(zip(model.layers, model.sources, strict=True)):
        shape, weights = model.input_shape(index), of_layer(network.weights, index)
        axes = _unmoved(shape)
        if isinstance(layer, Flatten) and len(shape) == 1 and sources[0] in flattened:
            moved[index] = moved[sources[0]]
            flattened.add(index)
            continue
        if isinstance(layer, Flatten) or flattened.issuperset(sources):
            flattened.add(index)
        if isinstance(layer, Transpose):
            place, now = moved[sources[0]]
            moved[index] = Moved(place, tuple(now[axis - 1] for axis in layer.order))
            continue
        if isinstance(layer, Channelled):
            if layer.channels_last != channels_last:
                axes = (axes[-1], *axes[:-1]) if channels_last else (*axes[1:], axes[0])
            layer = layer.replace(channels_last=channels_last)
        elif isinstance(layer, IN_ANY_LAYOUT) and index not in tied:
            axes = next((moved[source].axes for source in sources if moved[source].axes != axes), axes)
            layer, weights = _along(axes, layer, shape, weights)
        elif isinstance(layer, Flatten) and sum(size > 1 for size in shape) == 1:
            axes = moved[sources[0]].axes  # as after a global pool, where the values' order is the same in any layout
        if layer.shares:
            layer = layer.replace(shares=graph.names[moved[model.owner(index)].place])
        place = graph.add(layer.name, layer, *(arranged(source, axes) for source in sources), **weights)
        moved[index] = Moved(place, axes if len(graph.shapes[place]) == len(axes) else _unmoved(graph.shapes[place]))
    heads = [arranged(head, _unmoved(model.row_shapes[head])) for head in model.heads]
    new = graph.portable(heads)
    return network.replace(model=new.model, weights=new.weights)


def _unmoved(shape: Shape) -> Axes:
    return tuple(range(len(shape)))


def _along(axes: Axes, layer: Operation, shape: Shape, weights: Weights) -> tuple[Operation, Weights]:
    """The same layer for an input whose axes have moved."""

    def new(axis: int) -> int:
        return axes[axis_of(axis, shape) - 1] + 1 if axis else 0

    if axes == _unmoved(shape):
        return layer, weights
    if isinstance(layer, ALONG_AN_AXIS):
        return layer.replace(axis=new(layer.axis)), weights
    if isinstance(layer, Dropout) and (shared := layer.shared_axes(shape)):
        return layer.replace(shared_along=tuple(sorted(map(new, shared)))), weights
    if isinstance(layer, PReLU):
        slopes = weights["slope"].reshape(layer.slope_shape(shape)).transpose(np.argsort(axes))
        return layer.replace(axes=tuple(sorted(map(new, layer.axes)))), {"slope": slopes.ravel()}
    return layer, weights
