"""A network as a picture: boxes for a short, plain chain, and otherwise rows with the branches beside them."""

import math
from typing import NamedTuple

from dropbench.network import Model
from dropbench.network.operations.base import Operation

LONGEST_CHAIN = 24
ROW_HEIGHT, LANE_WIDTH, ALL_LANES = 22, 14, 140  # pixels


class Box(NamedTuple):
    kind: str
    figure: str
    height: int


class Row(NamedTuple):
    """An input or a layer. Each value keeps a lane, as a branch does in git's log, until its last use."""

    kind: str
    name: str
    details: str
    is_noise: bool
    lane: int
    sources: list[int]  # the lanes that it reads
    passing: list[int]  # the lanes that go on past it
    goes_on: bool


def boxes(model: Model) -> list[Box]:
    """Empty unless the network is a short, plain chain. A box's height follows the logarithm of its width."""
    if not model.stacks or len(model.layers) > LONGEST_CHAIN:
        return []
    texts = [("input", f"{model.inputs:,}")]
    for layer, width in zip(model.layers, model.widths[1:], strict=True):
        texts.append((layer.kind, f"{width:,}" if layer.kind == "dense" else _rate(layer)))
    return [Box(*text, round(40 + 4 * math.log2(width))) for text, width in zip(texts, model.widths, strict=True)]


def _rate(layer: Operation) -> str:
    rate = getattr(layer, "rate", None)
    return "" if rate is None else f"{rate:g}"


class Graph:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.rows: list[Row] = []
        last_use = {source: index for index, sources in enumerate(model.sources) for source in sources}
        lanes: dict[int, int] = {}  # by the place of the value that is in it
        for place in (*model.named_inputs, *range(len(model.layers))):
            sources = model.sources[place] if place >= 0 else ()
            read = [lanes[source] for source in sources]
            lanes = {source: lane for source, lane in lanes.items() if last_use[source] != place}
            passing = sorted(lanes.values())
            free = [lane for lane in (*sorted(read), *range(len(lanes) + 1)) if lane not in passing]
            if place in last_use:
                lanes[place] = free[0]
            self.rows.append(Row(*self._words(place), place in model.noise, free[0], read, passing, place in last_use))
        self.lanes = 1 + max(row.lane for row in self.rows)
        self.step = min(LANE_WIDTH, ALL_LANES / self.lanes)
        self.width, self.height = self.x(self.lanes - 1) + self.x(0), ROW_HEIGHT

    def x(self, lane: int) -> float:
        return round(LANE_WIDTH / 2 + self.step * lane, 1)

    def path(self, row: Row) -> str:
        """The lines of one row, for SVG."""
        here, middle = self.x(row.lane), ROW_HEIGHT // 2
        lines = [f"M{self.x(lane):g} 0V{ROW_HEIGHT}" for lane in row.passing]
        lines += [f"M{self.x(lane):g} 0Q{self.x(lane):g} {middle} {here:g} {middle}" for lane in row.sources]
        if row.goes_on:
            lines.append(f"M{here:g} {middle}V{ROW_HEIGHT}")
        return "".join(lines)

    def _words(self, place: int) -> tuple[str, str, str]:
        model = self.model
        details = ["×".join(map(str, model.row_shapes[place]))]
        if place < 0:
            name = model.named_inputs[place].name
            return "input", "" if name == "input" else name, details[0]
        layer = model.layers[place]
        if layer.shares:
            details.append(f"the weights of {layer.shares}")
        if layer.frozen:
            details.append("frozen" if layer.frozen is True else "partly frozen")
        if place in model.heads:
            details.append("output")
        name = "" if layer.name == layer.kind else layer.name
        return f"{layer.kind.replace('_', ' ')} {_rate(layer)}".strip(), name, ", ".join(details)
