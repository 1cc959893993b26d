"""A layer as source text in a framework's own API. The adapter runs the very text that a port writes out.

Only validated numbers enter that text, never a user's words.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dropbench.network import Array, Model, Operation, Shape
from dropbench.network.operations.base import Channelled
from dropbench.network.operations.pooling import AveragePool
from dropbench.network.operations.windows import Pairs, Windows

APPLIED = "{layer}({0})"
MATRICES = ("weight", "kernel", "pointwise")


class Site(NamedTuple):
    """Where a layer stands."""

    shapes: tuple[Shape, ...]  # of a row of each input
    seed: int | None = None  # for frameworks whose random layers each have a generator

    @classmethod
    def of(cls, model: Model, index: int, seed: int | None = None) -> "Site":
        return cls(tuple(model.row_shapes[source] for source in model.sources[index]), seed)

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def dimensions(self) -> int:
        """The axes of space."""
        return len(self.shape) - 1

    @property
    def inputs(self) -> str:
        """All the inputs' placeholders."""
        return ", ".join(f"{{{place}}}" for place in range(len(self.shapes)))


class Code(NamedTuple):
    make: str | None  # builds the layer object, if there is one
    call: str = APPLIED  # gives the output, from {layer} and the inputs {0}, {1} and so on
    attributes: Mapping[str, str] = {}  # the path to a weight in the layer, for roles where it is not the usual one
    fixed: tuple[str, ...] = ()  # weights that the layer object has and the spec lacks; they must not train

    def built(self, site: Site, names: dict[str, Any]) -> tuple[Any, Callable[..., Any]]:
        """The layer object, and a function of it and the inputs."""
        inputs = [f"x{place}" for place in range(len(site.shapes))]
        function = f"lambda layer, {', '.join(inputs)}: {self.call.format(*inputs, layer='layer')}"
        return eval(self.make or "None", names), eval(function, names)


def inline(call: str) -> Code:
    return Code(None, call)


def called(name: str, *arguments: Any, **options: Any) -> str:
    """A call with literal arguments. An option that is None is left out."""
    named = (f"{key}={value!r}" for key, value in options.items() if value is not None)
    return f"{name}({', '.join([*map(repr, arguments), *named])})"


def unless(default: Any, value: Any) -> Any:
    """None for a value that need not be written."""
    return None if value == default else value


def short(sizes: tuple[int, ...]) -> int | tuple[int, ...]:
    """One number, if it is the same for every axis."""
    return sizes[0] if len(set(sizes)) == 1 else sizes


def even_padding(pairs: Pairs) -> int | tuple[int, ...] | None:
    """As the layers of PyTorch and MXNet take it."""
    return unless(0, short(tuple(before for before, _ in pairs)))


def sliced(text: str, spans: dict[int, str]) -> str:
    """`text` with these spans along those axes."""
    return f"{text}[{', '.join(spans.get(axis, ':') for axis in range(max(spans) + 1))}]"


def composed_average(layer: AveragePool, windows: Windows, padded: Callable[[str, Pairs], str], ones_like: str) -> str:
    """Average pooling with any padding, from a {layer} that has none."""
    mean, counted = f"{{layer}}({padded('{0}', windows.margins)})", f"{ones_like}({{0}})"
    beyond = windows.margins
    if layer.count_padding:
        counted = f"{ones_like}({padded('{0}', windows.padding)})"
        beyond = tuple((0, needed[1] - own[1]) for needed, own in zip(windows.margins, windows.padding, strict=True))
    return f"{mean} / {{layer}}({padded(counted, beyond)})" if any(map(any, beyond)) else mean


class Table:
    """How one framework writes each operation. Its entries see only the framework's own layout of channels."""

    def __init__(self, channels_last: bool, transposed: Callable[[str, tuple[int, ...]], str]) -> None:
        self.channels_last, self.transposed = channels_last, transposed
        self.entries: dict[type[Operation], Callable[[Any, Site], Code]] = {}

    def writes(self, *operations: type[Operation]) -> Callable[[Callable[[Any, Site], Code]], Any]:
        def register(entry: Callable[[Any, Site], Code]) -> Any:
            self.entries |= dict.fromkeys(operations, entry)
            return entry

        return register

    def codes(self, model: Model) -> list[Code]:
        return [self.code(layer, Site.of(model, index)) for index, layer in enumerate(model.layers)]

    def code(self, layer: Operation, site: Site) -> Code:
        if type(layer) not in self.entries:
            raise NotImplementedError(f"a layer of kind {layer.kind}")
        own, own_site = self.in_own_layout(layer, site)
        code, rank = self.entries[type(layer)](own, own_site), len(site.shape)
        if own is layer:
            return code
        to_first, to_last = (0, rank, *range(1, rank)), (0, *range(2, rank + 1), 1)
        there, back = (to_last, to_first) if self.channels_last else (to_first, to_last)
        call = code.call.replace("{0}", self.transposed("{0}", there))
        keeps_space = len(layer.output_shape(site.shape)) > 1
        return code._replace(call=self.transposed(f"({call})", back) if keeps_space else call)

    def in_own_layout(self, layer: Operation, site: Site) -> tuple[Operation, Site]:
        """The layer as this framework runs it, between transposes if it has the other layout."""
        if not isinstance(layer, Channelled) or layer.channels_last == self.channels_last or not site.dimensions:
            return layer, site
        own = layer.replace(channels_last=self.channels_last)
        space = site.shape[:-1] if layer.channels_last else site.shape[1:]
        return own, site._replace(shapes=(own.joined(layer.channels(site.shape), space),))


def units_first(role: str, array: Array) -> Array:
    """A weight as PyTorch and MXNet store it: (units, inputs), or (filters, channels, *window)."""
    return np.moveaxis(array, (-1, -2), (0, 1)) if role in MATRICES else array


def units_last(role: str, array: Array) -> Array:
    """The reverse of `units_first`."""
    return np.moveaxis(array, (0, 1), (-1, -2)) if role in MATRICES else array
