"""Learning curves: the variants of an experiment in one chart, in the framework that the reader picks."""

from itertools import cycle

import numpy as np

from dropbench.jobs.training import CURVE_ROWS, STOPPING_CURVE_ROWS
from dropbench.reporting.vega import INK, Chart, chart, label, mark, number
from dropbench.results.tables import Results

POINTS = 120  # on a line; more would not show
# From Tol's vibrant and muted palettes, and unlike the frameworks' colours. The first variant is drawn in ink.
VARIANT_COLOURS = ("#8A6FE8", "#EE3377", "#B59A00", "#33AACC", "#44AA66")


class Curves:
    def __init__(self, results: Results, experiment: str) -> None:
        self.results, self.name = results, experiment
        self.experiment, self.data = results.manifest.experiments[experiment], results.manifest.data[experiment]
        rows = results.curves[results.curves.experiment == experiment]
        epochs = rows.groupby("variant").epoch.max().unique()
        kept = [np.r_[np.linspace(1, last, POINTS // len(epochs)), np.geomspace(1, last, 12)] for last in epochs]
        self.rows = rows[rows.epoch.isin(np.round(np.concatenate([[], *kept])))]
        self.frameworks = list(dict.fromkeys(rows.framework))
        self.measures = ["accuracy", "loss"] if self.data.classes else ["loss"]

    def groups(self) -> list[dict[str, str]]:
        """The variants of each chart, with their colours: all of them, or a control with a few of its variants."""
        variants, most = list(self.experiment.variants), len(VARIANT_COLOURS)
        groups = [variants]
        if len(variants) > most + 1:
            by_control: dict[str, list[str]] = {}
            for variant, control in self.experiment.controls().items():
                by_control.setdefault(control, []).append(variant)
            groups = [
                [control, *own[at : at + most]]
                for control, own in by_control.items()
                for at in range(0, len(own), most)
            ]
        return [dict(zip(group, cycle((INK, *VARIANT_COLOURS)))) for group in groups]

    def sampled(self) -> dict[str, int]:
        """For the training and the test rows, how many of them the curves use, if that is not all."""
        stacks = self.results.stored.stacks()
        tested = next(stack["members"][0]["test_rows"] for key, stack, _ in stacks if key[0] == self.name)
        sizes = {"training": self.experiment.split.train_rows or self.data.rows - tested, "test": tested}
        limits = STOPPING_CURVE_ROWS if self.experiment.split.validation else CURVE_ROWS
        return {part: most for (part, size), most in zip(sizes.items(), limits, strict=True) if size > most}

    def chart(self, colours: dict[str, str], measure: str) -> Chart | None:
        rows = self.rows[self.rows.variant.isin(colours)]
        sampled = self.sampled()
        test, training = (f"{part} sample" if part in sampled else part for part in ("test", "training"))
        parts = rows.rename(columns={f"train_{measure}": training, f"test_{measure}": test})
        table = parts.melt(["framework", "variant", "epoch"], [test, training], "rows", measure)
        table = table[np.isfinite(table[measure])]
        if table.empty:
            return None
        table = table.assign(**{measure: table[measure] * (100 if measure == "accuracy" else 1)})
        lines = mark(
            "line",
            {"strokeWidth": 1.5, "point": table.epoch.nunique() < 4},
            color=label("variant", legend=None, scale={"domain": list(colours), "range": list(colours.values())}),
            strokeDash=label("rows", legend=None, scale={"domain": [test, training], "range": [[1, 0], [4, 3]]}),
            detail={"field": "framework"},
        )
        x = number("epoch", "epoch", nice=False) | {"axis": {"tickMinStep": 1, "format": "d"}}
        domain = [float(table[measure].min()), float(table[measure].max())]  # stays as the reader picks a framework
        y = number(measure, "accuracy, %" if measure == "accuracy" else "loss", domain=domain, nice=True)
        return chart(table, lines, height=220, x=x, y=y)
