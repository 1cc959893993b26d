"""The gap between two scripts' scores, and what makes it, in sentences."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dropbench.reporting.phrases import listed, score

CHANCE = 2.5  # standard deviations of one run's gap


class Gap:
    """The scripts ran once, and the effects come from many retrainings. Each sentence says which it speaks of."""

    def __init__(self, second_script: str, differences: pd.DataFrame, stored: dict[str, Any]) -> None:
        self.script, self.differences, self.stored = second_script, differences, stored
        self.metric, self.has_own_scores = stored["metric"], "scores" in stored
        first, second = stored.get("scores", stored["retrained"])
        self.size = second - first
        self.chance = CHANCE * stored["spread"] + 1 / stored["rows"]  # retrainings that agree leave one row in doubt
        self.together, low, high = stored["together"]
        self.doubt = (high - low) / 2
        is_retrained_too = not low <= 0 <= high and self.together * self.size > 0
        is_large = self.has_own_scores and abs(self.size) > self.chance
        self.is_real = is_retrained_too or is_large
        self.telling = differences[differences.verdict.isin(["helps", "hurts"])]

    def lead(self) -> str:
        if self.is_real:
            return f"{'' if self.has_own_scores else 'Retrained, '}{self.script} scores {self._apart(self.size)}."
        if self.has_own_scores:
            return "The scores are as close as two runs of one script are."
        return "Retrained, their scores cannot be told apart."

    def cause(self) -> str:
        """Without its effect, which is a mean of retrainings and may well exceed the gap of one run."""
        causes = self.telling[self.telling.effect * self.size > 0]
        if not self.is_real or causes.empty:
            return ""
        first, is_main = causes.iloc[0], (causes.effect.abs() >= abs(self.size) / 2).sum() == 1
        is_a_number = first.b.replace(",", "").replace(".", "").isdigit() and "'s " not in first.setting
        what = f"its {first.setting} of {first.b}" if is_a_number else f"the difference in {first.setting}"
        return f"{'The main' if is_main else 'One'} cause is {what}."

    def scores(self) -> Iterator[str]:
        if self.has_own_scores:
            yield (
                f"The scripts' own models score {self._both('scores')} on held-out rows. That is one run of each, "
                f"and chance can move such a gap by {self._amount(self.chance)}."
            )
        if len(self.differences) or not self.has_own_scores:
            share = self.stored["share"]
            length = "" if share == 1 else f" (for {share:.1%} of their updates, to save time)"
            yield (
                f"Retrained {self.stored['repeats']} times{length}, the two recipes score {self._both('retrained')} "
                f"on average: the second is {self._apart(self.together)}."
            )

    def effects(self) -> Iterator[str]:
        for row in self.telling.itertuples():
            low, high = (self._number(each) for each in sorted((abs(row.low), abs(row.high))))
            effect = f"{'costs' if row.effect < 0 else 'gains'} {self._amount(abs(row.effect))} ({low} to {high})"
            yield f"In retraining, the difference in {row.setting} alone {effect}."
        if len(self.telling):
            yield "The intervals hold together at 95%."
        if len(idle := self.differences.setting[self.differences.verdict == "not distinguishable"]):
            yield f"No effect can be told from chance for {listed(idle)}."
        if len(unmeasured := self.differences.setting[self.differences.verdict == "not measured"]):
            yield f"Not measured alone: {listed(unmeasured)}."

    def remainder(self) -> Iterator[str]:
        """Why the effects are not the gap, where they are not."""
        measured = self.differences[self.differences.verdict != "not measured"]
        total, halves = float(measured.effect.sum()), (measured.high - measured.low).to_numpy(float) / 2
        slack = np.sqrt(np.sum(halves**2) + self.chance**2) + 0.1 * abs(self.size)
        is_off = self.is_real and abs(self.size - total) > slack
        if is_off and abs(self.size - self.together) > slack:
            shorter = ", or the shorter retraining," if self.stored["share"] < 1 else ""
            unseen = f"Something that dropbench does not see{shorter} is at work."
            yield f"The differences found do not add up to the gap. {unseen}"
        elif is_off or (len(self.telling) and abs(total - self.together) > self.doubt):
            why = "the differences act on one another"
            if len(measured) < len(self.differences):
                why = "not every difference could be measured alone"
            yield (
                f"One by one, the effects add up to a score {self._apart(total)}, "
                f"but all at once it is {self._apart(self.together)}: {why}."
            )

    def _both(self, scores: str) -> str:
        return " and ".join(score(each, self.metric) for each in self.stored[scores])

    def _number(self, value: float) -> str:
        if self.metric == "r2":
            return f"{value:.{2 if value >= 0.095 else 3}f}"
        return f"{100 * value:.{0 if value >= 0.095 else 1}f}"

    def _amount(self, value: float) -> str:
        return f"{self._number(value)} {'in R²' if self.metric == 'r2' else 'points'}"

    def _apart(self, change: float) -> str:
        number, side = self._number(abs(change)), "lower" if change < 0 else "higher"
        return f"{number} {side} in R²" if self.metric == "r2" else f"{number} points {side}"
