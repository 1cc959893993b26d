"""Two scripts' networks side by side, apart from their names, their layouts and their dropout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dropbench.network import Array, Model, Operation, Shape
from dropbench.network.operations.arrangement import Arrangement
from dropbench.network.operations.base import operation
from dropbench.scripts.recipe import DropoutUse

BESIDE_THE_POINT = {"name", "inputs", "frozen", "shares", "channels_last"}
COMMUTING = ("relu", "leaky_relu")  # dropout does the same before and after these


def core(network: Model) -> list[int]:
    """The layers that compute. From random first weights, the order of a flattened layer's values is all one."""
    layers = enumerate(network.layers)
    return [
        i
        for i, layer in layers
        if i not in network.noise and (layer.kind == "pad" or not isinstance(layer, Arrangement))
    ]


def settings(layer: Operation) -> dict[str, Any]:
    own = layer.model_dump(exclude=BESIDE_THE_POINT)
    if layer.kind != "leaky_relu":
        own.pop("slope", None)
    return {name: float(f"{value:.5g}") if isinstance(value, float) else value for name, value in own.items()}


def wiring(network: Model) -> list[tuple[int, ...]]:
    ranks = {place: rank for rank, place in enumerate(core(network))}

    def rank_of(place: int) -> int:
        return place if place < 0 else ranks[place] if place in ranks else rank_of(network.sources[place][0])

    return [tuple(map(rank_of, network.sources[place])) for place in ranks]


def kinds(network: Model) -> list[str]:
    return [network.layers[place].kind for place in core(network)]


def sizes(network: Model) -> list[int]:
    return [int(np.prod(shape)) for shape in network.shapes.values()]


def dropout_positions(network: Model) -> list[int]:
    """For each dropout, the layers before it that it could not trade places with."""
    fixed = [place for place in core(network) if network.layers[place].kind not in COMMUTING]
    return [sum(place < index for place in fixed) for index in network.noise]


def _is_weighted(network: Model, index: int) -> bool:
    return "weight" in network.weight_shapes(index)


def _rate(use: DropoutUse) -> dict[str, float]:
    return {"stddev" if use.kind == "gaussian_noise" else "rate": use.rate}


def with_dropouts(network: Model, old: Sequence[DropoutUse], new: Sequence[DropoutUse]) -> Model:
    """In their old places if those fit, and else each before the layer with weights that follows it."""
    if [(each.kind, each.depth, each.shared) for each in old] == [(each.kind, each.depth, each.shared) for each in new]:
        pairs = zip(network.noise.items(), new, strict=False)
        return network.swapped({index: layer.replace(**_rate(use)) for (index, layer), use in pairs})
    plain, depth = network.without_dropout({})[0], 0
    layers: list[Operation] = []
    for index, layer in enumerate(plain.layers):
        if _is_weighted(plain, index):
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
