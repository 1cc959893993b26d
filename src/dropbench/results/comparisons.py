"""Variants against their controls, and a sweep's choice among them."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd

from dropbench.execution.store import Manifest
from dropbench.results.reading import KEYS, Key
from dropbench.results.scoring import Aspect, Scored
from dropbench.study import statistics
from dropbench.study.statistics import Scores

ALL = "all"  # the framework of an effect that is pooled over frameworks


class Choice(NamedTuple):
    winner: str
    sampler: str | None  # the variant whose dropout gives uncertainty: the winner, if it has any
    framework: str  # one that trained them all and passed its checks
    learned: bool  # whether any variant is measurably better than a guess


class Comparisons:
    def __init__(self, manifest: Manifest, scored: Scored, parity: Mapping[Key, str]) -> None:
        self.manifest, self.scored, self.parity = manifest, scored, parity

    @cached_property
    def effects(self) -> pd.DataFrame:
        return self.effects_on("metric")

    def effects_on(self, aspect: Aspect) -> pd.DataFrame:
        rows = []
        for name, experiment in self.manifest.experiments.items():
            controls, frameworks = experiment.controls(), self.manifest.frameworks
            for variant, control in controls.items():
                for framework in (ALL, *frameworks):
                    if pair := self.paired(name, [variant, control], framework, aspect):
                        family = len(controls) * (1 if framework == ALL else len(frameworks))
                        found = statistics.effect(pair[0] - pair[1], family)
                        # On noise, dropout does lower the error, by staying nearer to a guess. That is no help.
                        helps = found.low > 0 and self.beats_a_guess(name, variant, framework)
                        verdict = "helps" if helps else "hurts" if found.high < 0 else "not distinguishable"
                        rows.append((name, variant, framework, control, verdict, *found))
        return pd.DataFrame(rows, columns=[*KEYS, "control", "verdict", "effect", "low", "high", "covers"])

    def beats_a_guess(self, experiment: str, variant: str, framework: str = ALL) -> bool:
        """Only models that stop early are asked this."""
        own, guess = (self.paired(experiment, [variant], framework, aspect) for aspect in ("metric", "guess"))
        return not guess or statistics.effect(own[0] - guess[0]).low > 0

    def paired(
        self, experiment: str, variants: list[str], framework: str = ALL, aspect: Aspect = "metric"
    ) -> list[Scores]:
        """These variants' scores in one framework, or averaged over all that have them and passed their checks."""
        scores = self.scored.aspects[aspect]
        frameworks = self._sound(experiment, variants) if framework == ALL else [framework]
        keys = [[(experiment, variant, name) for variant in variants] for name in frameworks]
        by_framework = [[scores[key] for key in own] for own in keys if all(key in scores for key in own)]
        by_variant = zip(*by_framework, strict=True)
        return [own[0]._replace(rows=np.mean([each.rows for each in own], axis=0)) for own in by_variant]

    def mean(self, experiment: str, variant: str, aspect: Aspect = "metric") -> float:
        found = self.paired(experiment, [variant], aspect=aspect)
        return float(found[0].per_model().mean()) if found else np.nan

    def best_epoch(self, experiment: str, variant: str) -> int:
        """The median over the variant's models."""
        models = self.scored.models
        own = models[(models.experiment == experiment) & (models.variant == variant)]
        return round(own.best_epoch[own.framework.isin(self._sound(experiment, [variant]))].median())

    def stopping(self, experiment: str) -> pd.DataFrame:
        """For each variant, its best epoch and its mean of each aspect."""
        variants = [each for each in self.manifest.experiments[experiment].variants if self._sound(experiment, [each])]
        table = {aspect: [self.mean(experiment, each, aspect) for each in variants] for aspect in get_args(Aspect)}
        return pd.DataFrame(table | {"best_epoch": [self.best_epoch(experiment, each) for each in variants]}, variants)

    def choice(self, name: str) -> Choice | None:
        """The best variant, of those that are a control or measurably better than theirs."""
        experiment = self.manifest.experiments[name]
        means = {variant: mean for variant in experiment.variants if not np.isnan(mean := self.mean(name, variant))}
        effects = self.effects[(self.effects.experiment == name) & (self.effects.framework == ALL)]
        helping, compared = set(effects.variant[effects.verdict == "helps"]), experiment.controls()
        ranked = sorted(means, key=means.__getitem__, reverse=True)
        winner = next((variant for variant in ranked if variant in helping or variant not in compared), None)
        frameworks = self._sound(name, ranked)
        if winner is None or not frameworks:
            return None
        sampler = next((each for each in (winner, *ranked) if experiment.recipe(each).network.has_dropout), None)
        return Choice(winner, sampler, frameworks[0], self.beats_a_guess(name, ranked[0]))

    def _sound(self, experiment: str, variants: list[str]) -> list[str]:
        """The frameworks that trained these variants, and failed no check on them."""
        return [
            name
            for name in self.manifest.frameworks
            for keys in [[(experiment, variant, name) for variant in variants]]
            if all(key in self.scored.scores and self.parity.get(key) != "fail" for key in keys)
        ]
