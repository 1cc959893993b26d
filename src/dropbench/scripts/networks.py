"""Two scripts' networks side by side, apart from their names, their layouts and their dropout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dropbench.network import Array, Model, Operation, Shape
from dropbench.network.operations.arrangement import Crop, Flatten, Reshape, Split, Transpose
from dropbench.network.operations.base import operation
from dropbench.network.operations.pooling import AveragePool
from dropbench.network.operations.windows import Windowed
from dropbench.scripts.recipe import DropoutUse

BESIDE_THE_POINT = {"name", "inputs", "frozen", "shares", "channels_last"}
OF_THE_LAYOUT = {"axis", "axes", "keep_axes"}  # what these do shows in the canonical form
COMMUTING = ("relu", "leaky_relu")  # dropout does the same before and after these


def core(network: Model) -> list[int]:
    """The layers that compute. What the others do shows in the values that these take."""
    picking = Flatten | Reshape | Transpose | Split | Crop
    return [i for i, layer in enumerate(network.layers) if i not in network.noise and not isinstance(layer, picking)]


def settings(network: Model) -> list[dict[str, Any]]:
    """Of each layer of the core."""
    return [layer_settings(network.layers[place], network.input_shape(place)) for place in core(network)]


def layer_settings(layer: Operation, shape: Shape) -> dict[str, Any]:
    """Written in one way where frameworks have several."""
    unused = {"slope"} if layer.kind != "leaky_relu" else set()
    own = layer.model_dump(exclude=BESIDE_THE_POINT | OF_THE_LAYOUT | unused)
    if isinstance(layer, Windowed):
        windows = layer.windows(shape)
        own |= {name: getattr(windows, name) for name in own.keys() & {"kernel", "stride", "dilation", "padding"}}
        if isinstance(layer, AveragePool) and not np.any(windows.padding):
            own["count_padding"] = False
    return {name: float(f"{each:.5g}") if isinstance(each, float) else each for name, each in own.items()}


def wiring(network: Model) -> list[tuple[int, ...]]:
    ranks = {place: rank for rank, place in enumerate(core(network))}

    def rank_of(place: int) -> int:
        return place if place < 0 else ranks[place] if place in ranks else rank_of(network.sources[place][0])

    return [tuple(map(rank_of, network.sources[place])) for place in ranks]


def sizes(network: Model) -> list[int]:
    return [int(np.prod(shape)) for shape in network.shapes.values()]


def moves_dropout(one: Model, other: Model) -> bool:
    """Whether two networks of the same layers have a dropout on different sides of one that it matters to."""

    def kinds(network: Model, end: int | None = None) -> list[str]:
        return [network.layers[place].kind for place in core(network) if end is None or place < end]

    def positions(network: Model) -> list[int]:
        return [sum(kind not in COMMUTING for kind in kinds(network, index)) for index in network.noise]

    return kinds(one) == kinds(other) and positions(one) != positions(other)


def layout(dropouts: Sequence[DropoutUse]) -> list[tuple]:
    return [(each.kind, each.depth, each.shared) for each in dropouts]


def _rate(use: DropoutUse) -> dict[str, float]:
    return {"stddev" if use.kind == "gaussian_noise" else "rate": use.rate}


def with_dropouts(network: Model, old: Sequence[DropoutUse], new: Sequence[DropoutUse]) -> Model:
    """In their old places if those fit, and else each before the layer with weights that follows it."""
    if layout(old) == layout(new):
        pairs = zip(network.noise.items(), new, strict=False)
        return network.swapped({index: layer.replace(**_rate(use)) for (index, layer), use in pairs})
    plain, depth = network.without_dropout({})[0], 0
    layers: list[Operation] = []
    for index, layer in enumerate(plain.layers):
        if "weight" in plain.weight_shapes(index):
            for use in (each for each in new if each.depth == depth):
                is_spatial = use.shared and len(plain.input_shape(index)) > 1
                kind = {"kind": "spatial_dropout", "channels_last": getattr(layer, "channels_last", False)}
                fields = (kind if is_spatial else {"kind": use.kind}) | _rate(use)
                layers.append(operation(fields | {"name": f"dropout {len(layers)}", "inputs": layer.inputs}))
                layer = layer.replace(inputs=())
            depth += 1
        layers.append(layer)
    for use in (each for each in new if each.depth >= depth):
        layers.append(operation({"kind": use.kind} | _rate(use)))
    return plain.replace(layers=layers, outputs=() if layers[-1] is not layer else plain.outputs)


def switched_off(layer: Operation) -> Operation:
    """One of dropout's family that leaves its input as it is."""
    return layer.replace(stddev=0.0) if layer.kind == "gaussian_noise" else layer.replace(rate=0.0)


def input_shape(network: Model) -> Shape:
    return network.named_inputs[-1].shape


def in_layout(x: Array, given: Model, wanted: Model) -> Array:
    """Flat rows of images for one network, as the other takes them."""
    old, new = input_shape(given), input_shape(wanted)
    if old != new and (*old[1:], old[0]) == new:
        return np.moveaxis(x.reshape(-1, *old), 1, -1).reshape(len(x), -1)
    if old != new and (old[-1], *old[:-1]) == new:
        return np.moveaxis(x.reshape(-1, *old), -1, 1).reshape(len(x), -1)
    return x
