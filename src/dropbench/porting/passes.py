"""Passes that bring the ways of writing one network to a single way, so that two networks can be paired."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from dropbench.network import Activation, BatchNorm, Dense, Noise, Operation, Shape, Weights, of_layer
from dropbench.network.operations.arithmetic import Combination, Concatenate
from dropbench.network.operations.arrangement import Flatten, Pad, Reshape
from dropbench.network.operations.base import axis_of
from dropbench.network.operations.convolution import Convolving, SeparableConvolution
from dropbench.network.operations.noise import Gaussian, Masking
from dropbench.network.operations.pooling import AveragePool, GlobalPool, MaxPool, Pool
from dropbench.network.operations.windows import Windowed, margins
from dropbench.porting.portable import Portable

NEVER_NEGATIVE = ("relu", "relu6", "sigmoid", "hard_sigmoid", "softplus")


@dataclass(eq=False)
class Link:
    """A layer that points at its sources, which makes it easy to rewire. An input has no layer."""

    name: str
    place: int  # in the network as it was read
    shape: Shape
    layer: Operation | None = None
    sources: list["Link"] = field(default_factory=list)
    weights: Weights = field(default_factory=dict)
    trained: set[str] = field(default_factory=set)  # roles
    owner: tuple[int, str] = (0, "")  # the same for layers that share their weights


@dataclass
class Linked:
    links: list[Link]  # the inputs, then the layers in order
    heads: list[Link]
    folded: list[str] = field(default_factory=list)  # the batch norms that were folded into a neighbour

    def users(self) -> Counter[Link]:
        return Counter([*(source for link in self.links for source in link.sources), *self.heads])

    def bypass(self, gone: Link, instead: Link) -> None:
        self.links.remove(gone)
        for sources in (*(link.sources for link in self.links), self.heads):
            sources[:] = [instead if source is gone else source for source in sources]


def simplified(network: Portable, fold: bool = False) -> Linked:
    """With `fold`, the network as it acts at inference, with every batch norm that allows it in its neighbour."""
    linked = _linked(network)
    for link in list(linked.links):
        is_idle_noise = isinstance(link.layer, Noise) and (fold or _does_nothing(link.layer))
        if is_idle_noise or (isinstance(link.layer, Flatten | Reshape) and link.shape == link.sources[0].shape):
            linked.bypass(link, link.sources[0])
        elif isinstance(link.layer, SeparableConvolution):
            _separate(linked, link, link.layer)
    users = linked.users()
    for link in list(linked.links):
        if isinstance(link.layer, Windowed):
            _take_in_padding(link, link.layer)
        if isinstance(link.layer, Pool):
            _as_global(link, link.layer)
        elif isinstance(link.layer, Combination | Concatenate):
            link.sources = [part for source in link.sources for part in _operands(link, source, users)]
            _as_silu(link)
    for link in list(linked.links) if fold else ():
        if isinstance(link.layer, BatchNorm):
            _fold(linked, link, link.layer)
    return linked


def _linked(network: Portable) -> Linked:
    model = network.as_it_trains
    links = {place: Link(each.name, place, each.shape) for place, each in model.named_inputs.items()}
    for index, (layer, sources) in enumerate(zip(model.layers, model.sources, strict=True)):
        owner = model.owner(index)
        weights = of_layer(network.weights, owner) if model.weight_shapes(index) else {}
        trained = {role for role in weights if f"{owner}.{role}" in model.trained}
        own = [links[source] for source in sources]
        name = layer.name or str(index)
        links[index] = Link(name, index, model.row_shapes[index], layer, own, weights, trained, (owner, ""))
    return Linked(list(links.values()), [links[head] for head in model.heads])


def _does_nothing(layer: Noise) -> bool:
    return not layer.rate if isinstance(layer, Masking) else isinstance(layer, Gaussian) and not layer.spread


def _separate(linked: Linked, link: Link, layer: SeparableConvolution) -> None:
    depthwise, link.layer = layer.halves()
    shape, own = depthwise.output_shape(link.sources[0].shape), {"kernel": link.weights.pop("kernel")}
    first = Link(link.name, link.place, shape, depthwise, link.sources, own, link.trained & {"kernel"})
    first.owner = (link.owner[0], "depthwise")
    link.sources, link.weights["kernel"] = [first], link.weights.pop("pointwise")
    link.trained = {role.replace("pointwise", "kernel") for role in link.trained - {"kernel"}}
    linked.links.insert(linked.links.index(link), first)


def _take_in_padding(link: Link, layer: Windowed) -> None:
    while isinstance(pad := link.sources[0].layer, Pad) and pad.channels_last == layer.channels_last:
        windows, (before,) = layer.windows(link.sources[0].shape), link.sources[0].sources
        amounts = margins(pad.amounts, len(windows.space))
        changes: dict = {"padding": np.add(windows.padding, amounts).tolist()}
        if isinstance(layer, Pool):
            never_negative = isinstance(before.layer, Activation) and before.layer.kind in NEVER_NEGATIVE
            if isinstance(layer, AveragePool) and (layer.count_padding or not np.any(windows.padding)):
                changes["count_padding"] = True
            elif not (isinstance(layer, MaxPool) and never_negative):
                return
        merged = layer.replace(**changes)
        if merged.windows(before.shape).counts != windows.counts:
            return
        link.layer = layer = merged
        link.sources = [before]


def _as_global(link: Link, layer: Pool) -> None:
    windows = layer.windows(link.sources[0].shape)
    if windows.kernel == windows.space and not np.any(windows.margins):
        kind = "global_max_pool" if isinstance(layer, MaxPool) else "global_average_pool"
        link.layer = GlobalPool.parse({"kind": kind, "keep_axes": True, "channels_last": layer.channels_last})


def _operands(link: Link, source: Link, users: Counter[Link]) -> list[Link]:
    """A sum within a sum is one sum, and so for products and concatenations."""
    outer, inner = link.layer, source.layer
    if not (outer and inner) or inner.kind != outer.kind or outer.kind == "subtract" or users[source] > 1:
        return [source]
    if isinstance(outer, Concatenate) and isinstance(inner, Concatenate):
        return source.sources if axis_of(outer.axis, link.shape) == axis_of(inner.axis, link.shape) else [source]
    return source.sources


def _as_silu(link: Link) -> None:
    if link.layer and link.layer.kind == "multiply" and len(link.sources) == 2:
        for x, gate in (link.sources, link.sources[::-1]):
            if gate.layer and gate.layer.kind == "sigmoid" and gate.sources == [x]:
                link.layer, link.sources = Activation(kind="silu"), [x]


def _fold(linked: Linked, link: Link, layer: BatchNorm) -> None:
    """Into the layer before it if that is linear, or else into a dense layer after it."""
    own, (before,) = {role: array.astype(float) for role, array in link.weights.items()}, link.sources
    times = own.get("scale", 1.0) / np.sqrt(own["variance"] + layer.epsilon)
    plus = own.get("shift", 0.0) - own["mean"] * times
    users, after = linked.users(), [other for other in linked.links if link in other.sources]
    along_last = layer.channels_last or math.prod(link.shape) == link.shape[0] == link.shape[-1]
    convolved = isinstance(before.layer, Convolving) and before.layer.channels_last == layer.channels_last
    if users[before] == 1 and (convolved or (isinstance(before.layer, Dense) and along_last)):
        role, old = "kernel" if convolved else "weight", before.weights
        before.weights = {role: old[role] * times, "bias": old.get("bias", 0.0) * times + plus}
        before.place = link.place
    elif users[link] == 1 and after and isinstance(after[0].layer, Dense) and along_last:
        old = after[0].weights
        bias = old.get("bias", 0.0) + plus @ old["weight"]
        after[0].weights = {"weight": times[:, None] * old["weight"], "bias": bias}
    else:
        return
    linked.bypass(link, before)
    linked.folded.append(link.name)
