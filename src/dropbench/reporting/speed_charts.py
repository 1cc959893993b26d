"""The charts of times."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pandas as pd

from dropbench.reporting import speed
from dropbench.reporting.vega import Chart, by_framework, chart, label, mark, number
from dropbench.results.tables import Results
from dropbench.results.timings import LOOPS, RANKED

LOG_TICKS = {300: (1,), 5: (1, 2, 5)}  # in each decade, for values that span more than this factor
DASHES = {"plain": [1, 0], "compiled": [6, 3], "tuned": [1.5, 2.5]}


class Quantity(NamedTuple):
    title: str
    column: str
    unit: str
    factor: float = 1
    is_ratio_scale: bool = True  # drawn on a logarithmic axis


STEP = Quantity("A training step", "step_seconds", "microseconds", 1e6)
LATENCY = Quantity("Predicting one row", "latency_seconds", "microseconds", 1e6)
COSTS = (
    Quantity("Time to the first step", "first_step_seconds", "seconds"),
    Quantity("Memory that building and training add", "memory_bytes", "megabytes", 1e-6, False),
    Quantity("What dropout adds to a step", "dropout_cost", "percent", 100, False),
)
MORE_INFERENCE = (
    Quantity("Predicting one row, 99th percentile", "latency_p99_seconds", "microseconds", 1e6),
    Quantity("Predicting large batches", "rows_per_second", "rows a second"),
)


class Speed:
    times, rough = staticmethod(speed.times), staticmethod(speed.rough)

    def __init__(self, results: Results) -> None:
        self.table = speed.named_timings(results)
        self.ranked = self.table[self.table.parity.isin(RANKED)]
        timed, leading = (loop for loop in LOOPS if (self.table.loop == loop).any()), speed.leading_loop(self.table)
        self.loops = sorted(timed, key=lambda loop: loop != leading)
        self.colour = by_framework(list(results.manifest.frameworks))
        self.is_grid = results.manifest.kind == "time" and self.table.network.nunique() > 1

    def ways(self) -> list[tuple[str, str, str]]:
        """What each framework's plain and compiled loops are."""
        written = self.table[self.table.loop != "tuned"].drop_duplicates(["framework", "loop"])
        return list(zip(written.framework, written.loop, written.how, strict=True))

    def rankings(self) -> Iterator[tuple[str, str, Chart]]:
        """Each with its title, and with what it shows in words."""
        for network, rows in self.ranked.groupby("network", sort=False):
            for quantity, measure in ((STEP, speed.TRAINING), (LATENCY, speed.INFERENCE)):
                table = _values(rows, quantity).assign(**{"times the fastest": rows[measure.ratio]})
                where = {"x": _axis(rows, quantity), "y": label("loop", sort=self.loops), "yOffset": label("framework")}
                dots = mark("point", {"filled": True, "size": 80, "opacity": 1}, color=self.colour, **where)
                by_loop = rows.dropna(subset=measure.ratio).groupby("loop", sort=False)
                words = " ".join(f"{loop.capitalize()} loop: {speed.ranking(own, measure)}." for loop, own in by_loop)
                height = rows.loop.nunique() * (16 + 12 * rows.framework.nunique())
                yield f"{quantity.title}: {network}", words, chart(table, dots, height=height)

    def main_curves(self) -> Iterator[tuple[str, Chart]]:
        return self._curves([STEP], [LATENCY])

    def other_curves(self) -> Iterator[tuple[str, Chart]]:
        return self._curves(COSTS, MORE_INFERENCE)

    def _curves(self, of_training: Iterable[Quantity], of_inference: Iterable[Quantity]) -> Iterator[tuple[str, Chart]]:
        """Over the widths, at each batch size. A step, or a single width, is also drawn over the batch sizes."""
        rows = self.ranked
        over_widths, over_batches = rows.width.nunique() > 1, rows.batch.nunique() > 1
        for quantity in of_training:
            for batch, own in rows.groupby("batch") if over_widths else ():
                yield from self._curve(own, quantity, "width", f", batch {batch}")
            if over_batches and (quantity is STEP or not over_widths):
                for width, own in rows.groupby("width", dropna=False):
                    yield from self._curve(own, quantity, "batch", "" if pd.isna(width) else f", width {width}")
        for quantity in of_inference if over_widths else ():
            yield from self._curve(rows[rows.batch == rows.batch.min()], quantity, "width", "")

    def _curve(self, rows: pd.DataFrame, quantity: Quantity, along: str, where: str) -> Iterator[tuple[str, Chart]]:
        if (rows := rows.dropna(subset=quantity.column)).empty:
            return
        ticks = {"values": sorted(map(int, rows[along].unique())), "format": "d"}
        x = number(along, along, type="log", base=2, nice=False) | {"axis": ticks}
        dashes = {"domain": self.loops, "range": [DASHES[loop] for loop in self.loops]}
        style = {"color": self.colour, "strokeDash": label("loop", scale=dashes, legend=None)}
        line = mark("line", {"point": {"size": 30}}, x=x, y=_axis(rows, quantity), **style)
        yield quantity.title + where, chart(_values(rows, quantity, along), line)


def _values(rows: pd.DataFrame, quantity: Quantity, *more: str) -> pd.DataFrame:
    return rows[["framework", "loop", *more]].assign(**{quantity.unit: quantity.factor * rows[quantity.column]})


def _axis(rows: pd.DataFrame, quantity: Quantity) -> Chart:
    """A logarithmic one stays as it is when the reader picks another loop."""
    if not quantity.is_ratio_scale:
        return number(quantity.unit, quantity.unit, zero=True)
    low, high = (quantity.factor * float(each) for each in rows[quantity.column].agg(["min", "max"]))
    axis: Chart = {"format": ",~r", "labelOverlap": True}
    if steps := next((steps for span, steps in LOG_TICKS.items() if high > span * low), None):
        axis["values"] = [step * 10.0**power for power in range(-6, 10) for step in steps]
    scale = {"domain": [low / 1.1, high * 1.1]} if low > 0 else {}
    return number(quantity.unit, quantity.unit, type="log", nice=False, **scale) | {"axis": axis}
