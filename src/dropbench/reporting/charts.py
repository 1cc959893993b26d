"""The charts of an experiment."""

from functools import cached_property

import numpy as np
import pandas as pd

from dropbench.network.losses import predictions
from dropbench.network.reference import Reference
from dropbench.reporting.curves import POINTS, Curves
from dropbench.reporting.phrases import METRICS, PERCENTAGES
from dropbench.reporting.vega import INK, Chart, by_framework, chart, label, mark, number, rule
from dropbench.results.comparisons import ALL
from dropbench.results.tables import Results

RATIO_RANGE = (1e-3, 1e6)


class Charts:
    def __init__(self, results: Results, experiment: str) -> None:
        self.results, self.name = results, experiment
        self.experiment, self.data = results.manifest.experiments[experiment], results.manifest.data[experiment]
        self.frameworks = list(results.manifest.frameworks)
        self.colour = by_framework(self.frameworks)
        self.factor, self.unit = (100, ", %") if self.data.metric in PERCENTAGES else (1, "")
        self.metric = METRICS[self.data.metric]
        # A user's rows are never drawn.
        self.has_plane = self.data.features == 2 and bool(self.data.classes) and self.experiment.data.path is None

    def own(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[table.experiment == self.name]

    def scores(self) -> Chart | None:
        rows = self.own(self.results.summary).dropna(subset="test_score")
        if rows.empty:
            return None
        mean, spread = self.factor * rows.test_score, self.factor * rows.test_sd.fillna(0)
        table = rows[["variant", "framework", "models"]].assign(score=mean, low=mean - spread, high=mean + spread)
        published = [
            (name, "published", *(100 * (each.published + side * (each.published_sd or 0)) for side in (0, -1, 1)))
            for name, each in self.experiment.variants.items()
            if each.published is not None
        ]
        if published:
            table = pd.concat([table, pd.DataFrame(published, columns=table.columns.drop("models"))])
        return self._intervals(table, "score", f"test {self.metric}{self.unit}", "published")

    def effects(self) -> Chart | None:
        rows = self.own(self.results.effects)
        rows = rows[rows.framework == ALL] if len(self.frameworks) == 1 and ALL in set(rows.framework) else rows
        if rows.empty:
            return None
        table = rows[["variant", "control", "framework", "verdict"]].join(self.factor * rows[["effect", "low", "high"]])
        title = f"change in {self.metric}" + (", points" if self.factor == 100 else "")
        drawn = self._intervals(table, "effect", title, ALL)
        drawn["layer"].append(rule("x", 0))
        return drawn

    def against_rate(self) -> Chart | None:
        """No line joins the rates, as it would draw a peak where the intervals allow none."""
        effects = self.own(self.results.effects)
        effects = effects[effects.framework == ALL]
        rates = pd.to_numeric(effects.variant, errors="coerce")
        if effects.empty or not rates.between(0, 1).all() or effects.control.nunique() > 1:
            return None
        summary = self.own(self.results.summary)
        control = summary.test_score[(summary.variant == effects.control.iloc[0]) & (summary.parity != "fail")].mean()
        scores = control + effects[["effect", "low", "high"]].rename(columns={"effect": "score"})
        scores = self.factor * scores.clip(upper=0 if self.data.metric == "log_loss" else 1)  # the best there is
        table = pd.DataFrame({"rate": rates, "verdict": effects.verdict}).join(scores)
        table = pd.concat([pd.DataFrame({"rate": [0.0], "verdict": "control", "score": self.factor * control}), table])
        title, style = f"test {self.metric}{self.unit}", {"color": INK, "strokeWidth": 2, "opacity": 1}
        told = {"condition": {"test": {"field": "verdict", "oneOf": ["helps", "hurts"]}, "value": INK}}
        x = number("rate", "dropout rate", padding=12, nice=False) | {"axis": {"values": table.rate.tolist()}}
        bars = mark("rule", style, x=x, y=number("low", title), y2={"field": "high"})
        dots = mark("point", style | {"size": 70}, x=x, y=number("score", title), fill=told | {"value": "transparent"})
        return chart(table, bars, dots, rule("y", float(self.factor * control)))

    @cached_property
    def curves(self) -> Curves:
        return Curves(self.results, self.name)

    def boundary(self, variant: str) -> Chart | None:
        """The data, and where each framework's first model changes its mind."""
        keys = [key for key in self.results.scores if key[:2] == (self.name, variant)]
        if not self.has_plane or not keys:
            return None
        data, model = self.results.stored.data(self.name), self.results.stored.networks[self.name, variant]
        low, high = np.nanmin(data["x"], axis=0), np.nanmax(data["x"], axis=0)
        low, high = low - (high - low) / 10, high + (high - low) / 10
        grid = np.stack(np.meshgrid(*np.linspace(low, high, 130).T), axis=-1)
        centres, edges = (grid[:-1, :-1] + grid[1:, 1:]) / 2, []
        for key in keys:
            stored, place = self.results.stored.find_model(key, 0, 0, "weights", "scaling", "tested")
            scaling = {name: array[place] for name, array in stored["scaling"].items()}
            x = ((grid - scaling.get("x_shift", 0)) * scaling.get("x_scale", 1)).astype(np.float32)
            weights = {name: array[place] for name, array in stored["weights"].items()}
            scores = np.stack([Reference(model).scores(line, weights) for line in x])
            said = predictions(model.task, scores)
            turns = (said[:-1, :-1] != said[1:, :-1]) | (said[:-1, :-1] != said[:-1, 1:])
            edges.append(pd.DataFrame(centres[turns], columns=["x1", "x2"]).assign(framework=key[2]))
        rows = pd.DataFrame(data["x"], columns=["x1", "x2"]).assign(label=np.array(self.data.classes)[data["y"]])
        rows["rows"] = np.where(rows.index.isin(stored["tested"][place]), "test", "training")
        rows = rows.iloc[:: 1 + len(rows) // 400]
        axes = {
            axis: number(f"x{n + 1}", f"feature {n + 1}", domain=[float(low[n]), float(high[n])], nice=False)
            for n, axis in enumerate("xy")
        }
        legend = {"orient": "bottom", "symbolStrokeColor": INK, "symbolFillColor": "transparent"}
        faint = label("rows", type="ordinal", sort="descending", scale={"range": [1, 0.35]}, legend=legend)
        points = mark("point", {"color": INK, "size": 36}, shape=label("label", legend=legend), opacity=faint)
        lines = mark("circle", {"size": 9, "opacity": 0.8}, color=self.colour)
        return chart(pd.concat(edges), lines, points | {"data": chart(rows)["data"]}, height=280, **axes)

    @cached_property
    def shadow(self) -> Chart | None:
        """At each step, the worst error over its limit, of any quantity in any variant."""
        steps = [
            pd.DataFrame({"framework": job.framework, "ratio": stored["ratios"].max(1)})
            for job, stored in self.results.stored.of_kind("verify", "ratios")
            if job.experiment == self.name and len(stored.get("ratios", ()))
        ]
        if not steps:
            return None
        table = pd.concat(steps)
        width = 1 + table.index.max() // POINTS
        table["step"], table["ratio"] = table.index // width * width + 1, table.ratio.clip(*RATIO_RANGE)
        table = table.groupby(["framework", "step"], sort=False).max().reset_index()
        domain = [min(0.1, float(table.ratio.min())), max(2.0, float(table.ratio.max()))]
        axis = {"values": [0.001, 0.01, 0.1, 1, 10, 1e2, 1e4, 1e6], "format": "~g"}
        y = number("ratio", "error / limit", type="log", domain=domain) | {"axis": axis}
        line = mark("line", {"point": {"size": 12}}, x=number("step", "step"), y=y, color=self.colour)
        return chart(table, line, rule("y", 1), height=150)

    def _intervals(self, table: pd.DataFrame, field: str, title: str, special: str) -> Chart:
        colour = by_framework(self.frameworks, special)
        rows = {"y": label("variant", axis={"labelLimit": 170}), "yOffset": label("framework"), "color": colour}
        shape = {"condition": {"test": {"field": "framework", "equal": special}, "value": "diamond"}, "value": "circle"}
        line = mark("rule", {"strokeWidth": 2}, x=number("low", title), x2={"field": "high"}, **rows)
        dot = mark("point", {"filled": True, "size": 70, "opacity": 1}, x=number(field, title), shape=shape, **rows)
        return chart(table, line, dot, height=table.variant.nunique() * (16 + 12 * table.framework.nunique()))
