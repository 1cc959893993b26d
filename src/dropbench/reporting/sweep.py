"""A sweep's answer to 'Does dropout help?'."""

from typing import Any

import numpy as np
import pandas as pd

from dropbench.reporting.phrases import METRICS, Answer, counted, effect, listed, score
from dropbench.results import kept
from dropbench.results.comparisons import ALL, Choice
from dropbench.results.scoring import Aspect
from dropbench.results.tables import Results
from dropbench.study import statistics
from dropbench.study.fitted import Calibration

QUESTION = "Does dropout help?"
STAGES: tuple[tuple[Aspect, Aspect], ...] = (("metric", "log_loss"), ("unstopped", "unstopped_log_loss"))
GUESSES = {"r2": "predicting the mean", "roc_auc": "guessing", "log_loss": "giving each class its share"}


class Sweep:
    """What to do, and the evidence for it."""

    def __init__(self, results: Results, effects: pd.DataFrame) -> None:
        self.results, self.effects, self.comparisons = results, effects, results.comparisons
        [(self.name, self.experiment)] = results.manifest.experiments.items()
        self.metric = results.manifest.data[self.name].metric
        self.noun = "rate" if pd.to_numeric(effects.variant, errors="coerce").notna().all() else "setting"
        self.helping = effects[effects.verdict == "helps"]
        self.best = _best(effects)

    def answer(self) -> Answer:
        choice = self.comparisons.choice(self.name) if self.experiment.split.validation else None
        if choice is None:
            headline, *details = self._finding()
            return Answer(QUESTION, "plain", headline, [*details, *self._method(list(self.experiment.variants))])
        details = [*self._finding(at_best=True), *self._log_loss(choice), *self._without_stopping(choice)]
        candidates = list(dict.fromkeys([*self.effects.control, *self.helping.variant]))
        details += [*self._method(candidates), *self._kept(choice)]
        return Answer(QUESTION, "plain", self._advice(choice), details)

    def _called(self, *variants: str) -> str:
        return f"{self.noun} {listed(variants)}" if self.noun == "rate" else listed(f"'{each}'" for each in variants)

    def _advice(self, choice: Choice) -> str:
        if not choice.learned:
            return "Dropout does not help here, and no network is measurably better than guessing."
        epoch = self.comparisons.best_epoch(self.name, choice.winner)
        stop = f"stop after about {counted(epoch, 'epoch')}"
        if self._still_improving(choice.winner):
            stop = f"train for at least {counted(epoch, 'epoch')}"
        if choice.winner == choice.sampler:
            return f"Yes. Use {self._called(choice.winner)}, and {stop}."
        if self.effects.control.nunique() > 1:
            return f"Dropout does not help the best setting. Use {self._called(choice.winner)}, and {stop}."
        return f"Dropout does not help here; {stop}."

    def _still_improving(self, variant: str) -> bool:
        return self.comparisons.best_epoch(self.name, variant) > 0.9 * self.experiment.recipe(variant).training.epochs

    def _finding(self, at_best: bool = False) -> list[str]:
        best, hurting = self._called(self.best.variant), self.effects.variant[self.effects.verdict == "hurts"]
        start, gain = "At their best epochs," if at_best else "", effect(self.best, self.metric)
        if len(self.helping):
            found = [f"{start or 'Yes:'} {best} is best, and gains {gain} over no dropout."]
        else:
            relation = "distinguishably better than" if len(hurting) else "distinguishable from"
            lead = f"{start} no" if at_best else "No"
            found = [f"{lead} {self.noun} is {relation} no dropout.", f"The nearest is {best}, at {gain}."]
        if len(hurting):
            found.append(f"Worse than no dropout: {self._called(*hurting)}.")
        return found

    def _pooled(self, aspect: Aspect) -> pd.DataFrame:
        effects = self.comparisons.effects_on(aspect)
        return effects[effects.framework == ALL].set_index("variant", drop=False)

    def _log_loss(self, choice: Choice) -> list[str]:
        if (effects := self._pooled("log_loss")).empty:
            return []
        variant = choice.winner if choice.winner in effects.index else _best(effects).variant
        row = effects.loc[variant]
        none, own = (-self.comparisons.mean(self.name, each, "log_loss") for each in (row.control, variant))
        figures = f"{none:.3f} without dropout, and {own:.3f} with {self._called(variant)}"
        if self.metric == "log_loss" or (row.verdict == "helps") == (variant in set(self.helping.variant)):
            return [f"Log-loss is {figures}."]
        opinion = {"helps": "that helps", "hurts": "that hurts"}.get(row.verdict, "that makes no measurable difference")
        return [
            f"Log-loss disagrees with {METRICS[self.metric]}: it is {figures}, so by log-loss {opinion}. "
            "If you need the probabilities, use --metric log_loss."
        ]

    def _without_stopping(self, choice: Choice) -> list[str]:
        effects = self._pooled("unstopped")
        best = _best(effects)
        epochs = counted(self.experiment.recipe(best.control).training.epochs, "epoch")
        best_epoch = self.comparisons.best_epoch(self.name, best.control)
        stopped, last = (self._scores(best.control, *aspects) for aspects in STAGES)
        outcome = f"no {self.noun} is distinguishably better"
        if best.verdict == "helps":
            outcome = f"{self._called(best.variant)} gains {effect(best, self.metric)}"
        lines = [
            f"Without dropout, the network is best after about {counted(best_epoch, 'epoch')}, with {stopped}. "
            f"Without stopping early, it ends its {epochs} with {last}, and then {outcome}."
        ]
        if choice.learned and (slow := [each for each in self.experiment.variants if self._was_cut_short(each)]):
            lines.append(f"Still improving when training ended: {self._called(*slow)}. More --epochs may change this.")
        return lines

    def _was_cut_short(self, variant: str) -> bool:
        return not np.isnan(self.comparisons.mean(self.name, variant)) and self._still_improving(variant)

    def _scores(self, variant: str, of_metric: Aspect, of_loss: Aspect) -> str:
        value, loss = (self.comparisons.mean(self.name, variant, aspect) for aspect in (of_metric, of_loss))
        parts = [] if self.metric == "log_loss" else [f"{METRICS[self.metric]} {score(value, self.metric)}"]
        return listed(parts if np.isnan(loss) else [*parts, f"log-loss {-loss:.3f}"])

    def _method(self, candidates: list[str]) -> list[str]:
        metric, lines = self.metric, []
        if scores := self.comparisons.paired(self.name, candidates):
            chosen = score(statistics.score_after_choosing(scores), metric)
            trivial = score(self.results.models.baseline_score.mean(), metric)
            guess = GUESSES.get(metric, "guessing the most common class")
            rows = f"With the {self.noun} chosen on other rows" if len(candidates) > 1 else "On held-out rows"
            lines.append(f"{rows}, {METRICS[metric]} is {chosen}; {guess} gives {trivial}.")
        if self.experiment.split.by_time:
            column = self.experiment.data.time or "date"
            lines.append(
                f"Each model is tested on later rows than it trains on, by {column!r}. "
                "If time does not matter, --ignore that column."
            )
        comparisons = counted(len(self.effects), "comparison")
        return [*lines, f"The intervals allow for {comparisons}, and cover {self.best.covers}."]

    def _kept(self, choice: Choice) -> list[str]:
        found = [each["fitted"] for _, each in self.results.stored.of_kind("refit", "fitted")]
        if not found:
            return []
        epochs = counted(self.comparisons.best_epoch(self.name, choice.winner), "epoch")
        lines = [f"Kept for dropbench predict: {self._called(choice.winner)}, trained on all rows for {epochs}."]
        if threshold := found[0]["threshold"]:
            second, least = self.results.manifest.data[self.name].classes[1], 1 / (1 + np.exp(-threshold))
            lines[0] += f" It predicts {second!r} from a probability of {least:.2g}, a threshold fitted on those rows."
        if (calibration := kept.calibration(self.results.stored)) and choice.sampler:
            sampler = self._called(choice.sampler)
            lines.append(f"Uncertainty (--samples) comes from {sampler}. {_calibrated(calibration)}")
        return lines


def _best(effects: pd.DataFrame) -> Any:
    helping = effects[effects.verdict == "helps"]
    return next((helping if len(helping) else effects).nlargest(1, "effect").itertuples())


def _calibrated(calibration: Calibration) -> str:
    start = f"On {counted(calibration.rows, 'held-out row')}"
    if calibration.covered is not None:
        return f"{start}, {calibration.covered:.0%} lay within two uncertainties, where 95% would be well calibrated."
    stated, observed = np.array(calibration.stated), np.array(calibration.observed)
    return (
        f"{start} it expected {stated.mean():.0%} of predictions to be wrong, and {observed.mean():.0%} were; "
        f"its calibration error is {100 * np.abs(stated - observed).mean():.1f} points."
    )
