"""The model that a sweep kept. It runs in NumPy, whichever framework trained it."""

from pathlib import Path
from typing import Any

import pandas as pd

from dropbench.datasets import new_rows
from dropbench.errors import UsageError
from dropbench.execution.store import JobEntry
from dropbench.network import Array, Model, Weights
from dropbench.privacy import located
from dropbench.results.reading import Stored
from dropbench.study.encoding import Encoding
from dropbench.study.fitted import Calibration, Fitted, doubt

MAX_SAMPLES = 10_000


def refit_entries(stored: Stored) -> list[JobEntry]:
    return [job for job in stored.manifest.jobs if job.kind == "refit"]


def calibration(stored: Stored) -> Calibration | None:
    found = [each["calibration"] for _, each in stored.of_kind("refit", "calibration") if each["calibration"]]
    return Calibration.model_validate(found[0]) if found else None


def calibration_table(stored: Stored) -> pd.DataFrame:
    found = calibration(stored)
    return pd.DataFrame(found.model_dump(include={"stated", "observed"}) if found else {})


class KeptModel:
    """A sweep's choice, trained on all rows, with its preprocessing and scikit-learn's methods.

    Rows may be a DataFrame, an array, a table's file or a folder of images. `notes` says what was odd in the last ones.
    """

    def __init__(self, stored: Stored) -> None:
        entries = refit_entries(stored)
        if not entries or not all(map(stored.has, entries)):
            raise UsageError(f"{stored.folder} holds no kept model; run `dropbench sweep` to its end for one")
        jobs = [stored.read(entry) for entry in entries]
        if failed := [check for job in jobs for check in job["checks"] if check["status"] == "fail"]:
            raise UsageError(f"the model in {stored.folder} failed the check {failed[0]['check']}; see its report")
        self.fitted, self.sampler = (Fitted.model_validate(job["fitted"]) for job in (jobs[0], jobs[-1]))
        self.encoding = Encoding.model_validate_json(jobs[0]["encoding"].tobytes())
        self.calibration, self.folder, self.variant = calibration(stored), stored.folder, entries[0].variant
        self.class_names = stored.manifest.data[entries[0].experiment].classes
        self.notes: list[str] = []

    def __repr__(self) -> str:
        return f"<KeptModel of variant {self.variant!r} in {self.folder}>"

    @property
    def classes_(self) -> Array:
        """The labels, in the order of `predict_proba`'s columns."""
        return pd.Series(self.encoding.labels).to_numpy()

    def predict(self, rows: Any) -> Array:
        return self._labelled(self.fitted.predicted(self.fitted.scores(self._features(rows)[0])))

    def predict_proba(self, rows: Any) -> Array:
        if not self.class_names:
            raise UsageError("a regression has no probabilities; use predict")
        return self.fitted.probabilities(self.fitted.scores(self._features(rows)[0]))

    def transform(self, rows: Any) -> Array:
        """The inputs that the network gets for these rows."""
        return self.fitted.inputs(self._features(rows)[0])

    def table(self, rows: Any, samples: int | None = None, **reading: Any) -> pd.DataFrame:
        """For each row the prediction and each class's probability, and from `samples` passes the uncertainty."""
        if samples is not None and not (isinstance(samples, int) and 2 <= samples <= MAX_SAMPLES):
            raise UsageError(f"--samples: give a number from 2 to {MAX_SAMPLES:,}, such as 50")
        if samples and not self.calibration:
            raise UsageError("--samples needs a sweep with one target, and a variant that has dropout")
        x, columns = self._features(rows, **reading)
        predicted = self.fitted.predicted(scores := self.fitted.scores(x))
        if predicted.ndim > 1:
            columns |= {f"prediction_{name}": own for name, own in zip(self.encoding.targets, predicted.T, strict=True)}
        else:
            columns["prediction"] = self._labelled(predicted)
        if self.class_names:
            names = [f"probability_{name}" for name in self.class_names]
            columns |= dict(zip(names, self.fitted.probabilities(scores).T, strict=True))
        if samples and self.calibration:
            columns |= doubt(self.sampler, x, predicted, samples, self.calibration.residual)._asdict()
        return pd.DataFrame(columns, index=rows.index if isinstance(rows, pd.DataFrame) else None)

    def _labelled(self, predicted: Array) -> Array:
        return self.classes_[predicted] if self.class_names else predicted

    def _features(self, rows: Any, **reading: Any) -> tuple[Array, dict[str, Any]]:
        """The features, and any columns that say which row is which."""
        self.notes = []
        if not (backbone := self.encoding.backbone):
            return new_rows.features_of(rows, self.encoding, reading, self.notes), {}
        from dropbench.datasets import images

        if not isinstance(rows, str | Path):
            raise UsageError("this model takes images; give a folder of them")
        local = located(self.folder, backbone)
        x, files = images.new_features(
            Path(rows), str(local) if local.is_dir() else backbone, self.encoding, self.notes
        )
        return x, {"file": files}


def kept_network(folder: str | Path) -> tuple[Model, Weights]:
    """A sweep's kept network. It takes what `KeptModel.transform` gives, and gives raw scores."""
    fitted = KeptModel(Stored(Path(folder))).fitted
    return fitted.model, fitted.weights
