"""The second stage of a sweep: the jobs that train its choice on all rows."""

from functools import partial
from pathlib import Path

import numpy as np

from dropbench.execution.frameworks import Framework
from dropbench.jobs.refitting import Refit
from dropbench.jobs.training import sample
from dropbench.network import Array
from dropbench.privacy import path_from
from dropbench.results.comparisons import Choice
from dropbench.results.tables import Results
from dropbench.running import estimates
from dropbench.running.study import Planned, Study
from dropbench.study.fitted import Calibration, Fitted, Residual, doubt

CALIBRATION_ROWS, CALIBRATION_FOLDS = 2000, 20
SAMPLES = 30


def refit_jobs(folder: Path, studies: list[Study], frameworks: list[Framework]) -> list[Planned]:
    """The winner comes first. If it has no dropout, the best variant that has some follows, for uncertainty."""
    if len(studies) != 1 or not (study := studies[0]).experiment.split.validation or not study.data.encoding:
        return []
    results, name = Results(folder), study.experiment.name
    if not (choice := results.comparisons.choice(name)):
        return []
    framework = next(each for each in frameworks if each.label == choice.framework)
    jobs = []
    if study.data.y.ndim > 1:  # uncertainty is calibrated for one target
        choice = choice._replace(sampler=None)
    for variant in dict.fromkeys([choice.winner, choice.sampler or choice.winner]):
        epochs, model = results.comparisons.best_epoch(name, variant), study.models[variant]
        entry = study.entry("refit", variant, framework.label).replace(reusable=False)
        seconds = estimates.training_seconds(model, 1, epochs * model.steps_per_epoch)
        jobs.append(Planned(entry, framework, partial(_job, results, study, choice, variant), seconds, study.data))
    return jobs


def _job(results: Results, study: Study, choice: Choice, variant: str) -> Refit:
    recipe, encoding = study.recipes[variant], study.data.encoding
    assert encoding
    if encoding.backbone and Path(encoding.backbone).is_absolute():
        encoding = encoding.replace(backbone=path_from(results.folder, Path(encoding.backbone)))
    epochs = results.comparisons.best_epoch(study.experiment.name, variant)
    return Refit(
        train=study.to_refit(recipe.replace(training=recipe.training.replace(epochs=epochs))),
        encoding=np.frombuffer(encoding.model_dump_json().encode(), np.uint8),
        calibration=_calibration(results, study, choice) if variant == choice.sampler else None,
    )


def _calibration(results: Results, study: Study, choice: Choice) -> Calibration:
    """The first repeat's models do to their test rows what `predict --samples` does to new ones."""
    data, splits = study.data, study.splits
    folds = min(splits.folds, CALIBRATION_FOLDS)

    def tried(fold: int, rows: Array, residual: Residual) -> tuple[Array, Array, Array]:
        """The uncertainty, the spread and the error of each row."""
        keys = [(study.experiment.name, str(each), choice.framework) for each in (choice.winner, choice.sampler)]
        parts = "model", "weights", "scaling", "members"
        winner, sampler = (Fitted.of_stack(*results.stored.find_model(key, 0, fold, *parts)) for key in keys)
        rows = sample(rows, CALIBRATION_ROWS // folds, study.seed)
        predicted = winner.predicted(winner.scores(data.x[rows]))
        errors = predicted != data.y[rows] if data.classes else predicted - data.y[rows]
        return *doubt(sampler, data.x[rows], predicted, SAMPLES, residual), errors

    tested = []
    for fold in range(folds):
        residual = Residual()
        if not data.classes:
            residual = Residual.fitted(*tried(fold, splits.validation((0, fold)), residual)[1:])
        tested.append(tried(fold, splits.member((0, fold)).test, residual))
    uncertainty, spread, errors = map(np.concatenate, zip(*tested, strict=True))
    return Calibration.of(uncertainty, errors, Residual() if data.classes else Residual.fitted(spread, errors))
