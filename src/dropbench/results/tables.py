"""A result folder, read back as pandas DataFrames."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from dropbench.execution.store import MEASUREMENTS, JobEntry
from dropbench.jobs.evaluation import CURVE_COLUMNS
from dropbench.judge.findings import Check, Status
from dropbench.network import Array, Weights
from dropbench.paths import as_path
from dropbench.results.comparisons import Comparisons
from dropbench.results.kept import KeptModel, calibration_table
from dropbench.results.reading import KEYS, Key, Stored
from dropbench.results.scoring import Scored, kappa, score_models
from dropbench.results.timings import timing_table
from dropbench.study import statistics
from dropbench.study.statistics import Scores

Verdict = Literal["proven", "not proven", "failed"]
UNFINISHED = "it has not finished; run the same command with the same --out to go on"
SEVERITY = ("pass", "convention", "skipped", "fail")
CHECK_COLUMNS = ["framework", "experiment", "check", "status", "measured", "limit", "cause", "fix", "variant"]


def worst_status(statuses: Any) -> str:
    return max(statuses, key=SEVERITY.index, default="skipped")


class Results:
    """What a run found. Each table is computed from the folder when it is first asked for."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = as_path(folder, "a result folder")
        self.stored = Stored(self.folder)
        self.manifest = self.stored.manifest

    @staticmethod
    def of(given: "str | Path | Results") -> "Results":
        return given if isinstance(given, Results) else Results(given)

    def __repr__(self) -> str:
        return f"<Results of {self.manifest.command!r} in {self.folder}: {self.verdict}>"

    def __bool__(self) -> bool:
        return self.ok

    @property
    def verdict(self) -> Verdict:
        """Failed if a check or a job failed. Otherwise proven, unless something that had to be checked was not."""
        if (self.checks.status == "fail").any():
            return "failed"
        return "not proven" if len(self.unproven) else "proven"

    @property
    def ok(self) -> bool:
        return self.verdict == "proven"

    @property
    def unproven(self) -> pd.DataFrame:
        """The checks that had to hold, and were skipped."""
        return self.checks[(self.checks.status == "skipped") & self.checks.required]

    @property
    def wanting(self) -> pd.Series:
        """For each check, whether it stands in the way of the verdict "proven"."""
        return (self.checks.status == "fail") | self.checks.index.isin(self.unproven.index)

    @cached_property
    def checks(self) -> pd.DataFrame:
        """A row for each check, variant and subject. Of the trained networks, the worst stands for all."""
        rows: dict[tuple, dict] = {}
        for job in self.manifest.jobs:
            for framework, check in self._checks_of(job):
                row = {"framework": framework, "experiment": job.experiment, "variant": job.variant, "cause_id": ""}
                row |= check
                key = (framework, job.experiment, job.variant, check["check"], check["subject"])
                rows[key] = max(rows.get(key, row), row, key=_badness)
        columns = [*CHECK_COLUMNS, "subject", "step", "where", "relative", "cause_id", "required"]
        numbers = {"measured": float, "limit": float, "relative": float, "step": "Int64"}
        table = pd.DataFrame(list(rows.values()), columns=columns).astype(numbers | {"required": bool})
        # No framework gets by on skipped jobs alone.
        table["required"] |= (table.check == "job") & ~table.framework.isin(table.framework[table.status == "pass"])
        return table

    @cached_property
    def parity(self) -> dict[Key, str]:
        """The worst status for each experiment, variant and framework."""
        return {key: worst_status(group) for key, group in self.checks.groupby(KEYS, sort=False).status}

    @property
    def models(self) -> pd.DataFrame:
        """A row for each trained model, scored in inference mode."""
        return self._scored.models

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each experiment, variant and framework: means over its models, and the parity verdict."""
        means = ("train_accuracy", "test_accuracy", "test_score", "baseline_score", "train_seconds")
        table = self.models.groupby(KEYS, sort=False).agg(
            models=("fold", "size"),
            **{name: (name, "mean") for name in means},
            test_sd=("test_score", "std"),
            hosts=("host", "nunique"),
        )
        table["train_seconds"] = table.train_seconds.where(table.pop("hosts") == 1)  # hosts are never pooled
        keys = [(*key, status) for key, status in self.parity.items() if key[0]]
        verdicts = pd.DataFrame(sorted(keys, key=self.stored.order), columns=[*KEYS, "parity"])
        return verdicts.merge(table.reset_index().astype(dict.fromkeys(KEYS, str)), how="left", on=KEYS)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """Loss and accuracy after each epoch, in inference mode, averaged over folds and repeats."""
        sums: dict[Key, Any] = defaultdict(float)
        for key, stored, wanted in self.stored.stacks("curves"):
            sums[key] += stored["curves"][:, wanted].sum(1, dtype=float)
        counts = self.models.groupby(KEYS).size()
        tables = [_curve_table(total / counts[key], key) for key, total in sums.items()]
        return pd.concat(tables, ignore_index=True) if tables else _curve_table(np.empty((0, 4)), ("", "", ""))

    @cached_property
    def confusion(self) -> pd.DataFrame:
        """Test predictions by true and predicted class, summed over folds and repeats. Empty cells are left out."""
        rows = [
            (*key, classes[true], classes[predicted], matrix[true, predicted])
            for key, matrix in self.matrices.items()
            for classes in [self.manifest.data[key[0]].classes]
            for true, predicted in np.argwhere(matrix)
        ]
        return pd.DataFrame(rows, columns=[*KEYS, "true", "predicted", "count"])

    @cached_property
    def classes(self) -> pd.DataFrame:
        """Precision and recall for each class, and Cohen's kappa for the whole matrix."""
        rows = []
        for key, matrix in self.matrices.items():
            with np.errstate(invalid="ignore"):
                columns = np.diag(matrix) / matrix.sum(0), np.diag(matrix) / matrix.sum(1), matrix.sum(1)
            agreement = kappa(matrix)
            rows += [(*key, *row, agreement) for row in zip(self.manifest.data[key[0]].classes, *columns, strict=True)]
        return pd.DataFrame(rows, columns=[*KEYS, "class", "precision", "recall", "count", "kappa"])

    @cached_property
    def effects(self) -> pd.DataFrame:
        """Each variant's score minus its control's: for each framework, and for `all` that passed their checks."""
        return self.comparisons.effects

    @cached_property
    def equivalence(self) -> pd.DataFrame:
        """For each pair of frameworks, whether their scores are within the experiment's margin."""
        pairs = [(one, other) for one, other in combinations(self.scores, 2) if one[:2] == other[:2]]
        rows = []
        for one, other in pairs:
            margin = self.manifest.experiments[one[0]].margin
            verdict, found = statistics.equivalence(self.scores[one] - self.scores[other], margin, len(pairs))
            rows.append((*one, other[2], margin, verdict, *found))
        return pd.DataFrame(rows, columns=[*KEYS, "other", "margin", "verdict", "difference", "low", "high", "covers"])

    @cached_property
    def timings(self) -> pd.DataFrame:
        """One model alone on one thread, in dropbench's loop. `ratio` is the step's time over the fastest one's."""
        return timing_table(self.stored, self.parity)

    @cached_property
    def defaults(self) -> pd.DataFrame:
        """What each framework was measured to do when left alone."""
        found = {job.framework: stored["defaults"] for job, stored in self.stored.of_kind("defaults")}
        settings: Any = max(found.values(), key=len, default=[])
        return pd.DataFrame(found, index=pd.Index(list(settings), name="setting")).fillna("none")

    @cached_property
    def recipe(self) -> pd.DataFrame:
        """What each watched script was found to do, with a row for each setting."""
        return self._rows("recipe")

    @cached_property
    def differences(self) -> pd.DataFrame:
        """How two scripts' recipes differ, the largest effect first."""
        return self._rows("differences")

    def _rows(self, name: str) -> pd.DataFrame:
        """A table that jobs stored, as its columns and rows."""
        stored = [found[name] for _, found in self.stored.of_kind("verify", name) if name in found]
        rows = [row for table in stored for row in table["rows"]]
        return pd.DataFrame(rows, columns=stored[0]["columns"] if stored else [])

    @cached_property
    def model(self) -> KeptModel:
        """A sweep's choice, trained on all rows. It has `predict` and `predict_proba`."""
        return KeptModel(self.stored)

    @cached_property
    def calibration(self) -> pd.DataFrame:
        """The kept model's stated and observed errors on held-out rows, from the surest fifth to the least sure."""
        return calibration_table(self.stored)

    def weights(self, experiment: str, variant: str | float, framework: str, repeat: int = 0, fold: int = 0) -> Weights:
        """One model's final weights, named '<layer>.<role>'."""
        stored, index = self.stored.find_model(self._key(experiment, variant, framework), repeat, fold, "weights")
        return {name: array[index] for name, array in stored["weights"].items()}

    def model_curves(
        self, experiment: str, variant: str | float, framework: str, repeat: int = 0, fold: int = 0
    ) -> pd.DataFrame:
        """One model's loss and accuracy after each epoch."""
        key = self._key(experiment, variant, framework)
        stored, index = self.stored.find_model(key, repeat, fold, "curves")
        return _curve_table(stored["curves"][:, index], key)

    # What follows serves the report and `diff`.

    @property
    def scores(self) -> dict[Key, Scores]:
        """Row by row, for each variant and framework whose models were all trained."""
        return self._scored.scores

    @property
    def matrices(self) -> dict[Key, Array]:
        return self._scored.matrices

    @cached_property
    def comparisons(self) -> Comparisons:
        return Comparisons(self.manifest, self._scored, self.parity)

    @cached_property
    def _scored(self) -> Scored:
        return score_models(self.stored)

    def _key(self, experiment: str, variant: str | float, framework: str) -> Key:
        if isinstance(variant, str):
            return experiment, variant, framework
        names = [job.variant for job in self.manifest.jobs if job.experiment == experiment]
        same = (name for name in names if np.float32(pd.to_numeric(name, errors="coerce")) == np.float32(variant))
        return experiment, next(same, str(variant)), framework

    def _checks_of(self, job: JobEntry) -> Iterator[tuple[str, dict]]:
        def of_job(status: Status, cause: str) -> dict:
            return Check(check="job", status=status, subject=job.kind, cause=cause).model_dump() | {"required": True}

        first_format = self.manifest.format == 1
        if not self.stored.has(job):
            yield job.framework, of_job("fail" if job.error or first_format else "skipped", job.error or UNFINISHED)
            return
        stored = self.stored.read(job, "checks", "times")
        for check in stored.get("checks", ()):
            yield job.framework, check | {"required": check["status"] != "skipped" or not self._may_skip(job, check)}
        if not stored.get("checks") and job.kind not in MEASUREMENTS and not first_format:
            yield job.framework, of_job("skipped", "the job checked nothing")
        for framework, times in stored.get("times", {}).items():
            if "error" in times:
                yield framework, of_job("fail", times["error"])

    def _may_skip(self, job: JobEntry, check: dict) -> bool:
        if self.manifest.format == 1:  # it keeps the verdict that it had
            return check["check"] != "job" or job.experiment in ("audit", "features")
        return job.optional and check["check"] == "job"


def _badness(check: dict) -> tuple[int, bool, float]:
    return SEVERITY.index(check["status"]), check["required"], (check["measured"] or 0) / (check["limit"] or 1)


def _curve_table(values: Array, key: Key) -> pd.DataFrame:
    columns = dict(zip(KEYS, key, strict=True)) | {"epoch": np.arange(1, len(values) + 1)}
    return pd.DataFrame(columns | dict(zip(CURVE_COLUMNS, values.T, strict=True)))
