"""Variants against their controls."""

from functools import cached_property

import numpy as np
import pandas as pd

from dropbench.execution.store import Manifest
from dropbench.results.reading import KEYS, Key
from dropbench.results.scoring import Scored
from dropbench.study import statistics
from dropbench.study.statistics import Scores

ALL = "all"  # the framework of an effect that is pooled over frameworks


class Comparisons:
    def __init__(self, manifest: Manifest, scored: Scored, parity: dict[Key, str]) -> None:
        self.manifest, self.scored, self.parity = manifest, scored, parity

    @cached_property
    def effects(self) -> pd.DataFrame:
        rows = []
        for name, experiment in self.manifest.experiments.items():
            controls, frameworks = experiment.controls(), self.manifest.frameworks
            for variant, control in controls.items():
                for framework in (ALL, *frameworks):
                    if pair := self.paired(name, [variant, control], framework):
                        family = len(controls) * (1 if framework == ALL else len(frameworks))
                        found = statistics.effect(pair[0] - pair[1], family)
                        verdict = "helps" if found.low > 0 else "hurts" if found.high < 0 else "not distinguishable"
                        rows.append((name, variant, framework, control, verdict, *found))
        return pd.DataFrame(rows, columns=[*KEYS, "control", "verdict", "effect", "low", "high", "covers"])

    def paired(self, experiment: str, variants: list[str], framework: str = ALL) -> list[Scores]:
        """These variants' scores in one framework, or averaged over all that have them and passed their checks."""
        by_framework, scores = [], self.scored.scores
        for name in self.manifest.frameworks:
            keys = [(experiment, variant, name) for variant in variants]
            wanted = name == framework or (framework == ALL and "fail" not in map(self.parity.get, keys))
            if wanted and all(key in scores for key in keys):
                by_framework.append([scores[key] for key in keys])
        by_variant = zip(*by_framework, strict=True)
        return [Scores(np.mean([each.rows for each in own], axis=0), own[0].folds) for own in by_variant]
