"""From experiments to jobs."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from dropbench.datasets.loading import load_dataset
from dropbench.errors import UsageError
from dropbench.execution.frameworks import Framework
from dropbench.execution.job import Description, Job
from dropbench.execution.store import JobEntry
from dropbench.jobs.defaults import MeasureDefaults
from dropbench.jobs.training import Train
from dropbench.jobs.verification.job import STACK, Verify, short_steps
from dropbench.running import estimates
from dropbench.running.options import Options
from dropbench.study.data import Dataset
from dropbench.study.experiment import Experiment, Recipe
from dropbench.study.feed import build_model, check_codes
from dropbench.study.splits import Place, Splits


@dataclass(frozen=True)
class Planned:
    entry: JobEntry  # its key is a digest of all that the result depends on
    framework: Framework
    make: Callable[[], Job]  # called when it is sent, as a job holds row numbers
    seconds: float = estimates.JOB_SECONDS
    data: Dataset | None = None


class Work(NamedTuple):
    """A job, before it has a framework."""

    kind: str
    part: Any  # tells it from the variant's other jobs of that kind
    make: Callable[[], Job]
    seconds: float


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def defaults_jobs(running: dict[Framework, Description]) -> Iterator[Planned]:
    for framework, description in running.items():
        if description.has_defaults:
            key = digest("defaults", framework.label, description.versions)
            yield Planned(JobEntry(key=key, kind="defaults", framework=framework.label), framework, MeasureDefaults)


class Study:
    """An experiment with its data and splits."""

    def __init__(self, experiment: Experiment, data: Dataset, seed: int) -> None:
        data = data.replace(chosen_metric=experiment.metric) if experiment.metric else data
        self.experiment, self.data, self.seed = experiment, data, seed
        self.splits = Splits(experiment.split, data, seed)
        self._check_metric()
        self.recipes = {variant: experiment.recipe(variant) for variant in experiment.variants}
        rows = self.splits.training_rows((0, 0))
        self.models = {variant: build_model(recipe, data, rows) for variant, recipe in self.recipes.items()}
        for variant, model in self.models.items():
            where = f"{experiment.name}, variant {variant}"
            if (units := model.widths[-1]) != data.outputs:
                raise UsageError(f"{where}: network.layers ends in {units} units; the data needs {data.outputs}")
            check_codes(model, data)
            if model.has("batch_norm") and model.batch_size < 2:
                raise UsageError(f"{where}: batch norm needs a training.batch_size of at least 2")

    def entry(self, kind: Any, variant: str, framework: str, *depends_on: Any) -> JobEntry:
        name, split, recipe = self.experiment.name, self.experiment.split, self.recipes[variant]
        inputs: tuple = self.data.fingerprint, self.data.train_rows, split.model_dump(), recipe.model_dump(), self.seed
        inputs += (self.experiment.metric,)
        key = digest(kind, name, variant, framework, *inputs, *depends_on)
        return JobEntry(key=key, kind=kind, framework=framework, experiment=name, variant=variant)

    def jobs(self, framework: Framework, description: Description, train: bool, full: bool) -> Iterator[Planned]:
        identity = framework.label, framework.device, description.versions
        for variant in self.models:
            for work in self._work(variant, description.stacks, train, full):
                entry = self.entry(work.kind, variant, *identity, work.part)
                yield Planned(entry, framework, work.make, work.seconds, self.data)

    def to_refit(self, recipe: Recipe) -> Train:
        members = [self.splits.member_of_all_rows()]
        return Train(recipe=recipe, members=members, seed=self.seed, fit_threshold=self._fits_threshold)

    def result_bytes(self) -> int:
        """Of one framework's results, once they are read back."""
        repeats = self.experiment.repeats
        tested = len(self.data.y) if self.experiment.split.folds else len(self.splits.member((0, 0)).test)
        tested *= 2 if self.experiment.split.validation else 1  # at the best epoch, and after the last
        return sum(
            estimates.result_bytes(repeats * self.splits.folds, repeats * tested, recipe.training.epochs)
            for recipe in self.recipes.values()
        )

    def _work(self, variant: str, stacks: bool, train: bool, full: bool) -> Iterator[Work]:
        recipe, model, repeats = self.recipes[variant], self.models[variant], self.experiment.repeats
        steps, size = recipe.training.epochs * model.steps_per_epoch, self.splits.stack_size(recipe) if stacks else 1
        seconds = estimates.verifying_seconds(model, 1, steps if full else short_steps(model))
        yield Work("verify", "full" if full else "single", partial(self._to_verify, recipe, full=full), seconds)
        # A stack is checked wherever one trains, or would if this were a run.
        if size > 1 and (not train or repeats * self.splits.folds > 1):
            seconds = estimates.verifying_seconds(model, STACK, short_steps(model))
            yield Work("verify", "stack", partial(self._to_verify, recipe, stack=True), seconds)
        for places in self.splits.stacks(recipe, repeats, size) if train else ():
            seconds = estimates.training_seconds(model, len(places), steps)
            yield Work("train", places, partial(self._to_train, recipe, places), seconds)

    def _to_verify(self, recipe: Recipe, stack: bool = False, full: bool = False) -> Verify:
        return Verify(recipe=recipe, member=self.splits.member((0, 0)), seed=self.seed, stack=stack, full=full)

    def _to_train(self, recipe: Recipe, places: list[Place]) -> Train:
        stops = bool(self.experiment.split.validation)
        return Train(
            recipe=recipe,
            members=list(map(self.splits.member, places)),
            seed=self.seed,
            validation=list(map(self.splits.validation, places)) if stops else [],
            by_row=bool(self.data.classes) and (stops or self.data.metric in ("roc_auc", "log_loss")),
            fit_threshold=self._fits_threshold,
        )

    @property
    def _fits_threshold(self) -> bool:
        """Accuracy is best at a probability of a half. For any other metric, that would neglect the rarer class."""
        return self.data.task == "binary" and self.experiment.metric not in (None, "accuracy")

    def _check_metric(self) -> None:
        metric, task = self.data.metric, self.data.task
        if (metric == "r2") != (task == "regression"):
            raise UsageError(f"the metric {metric} does not apply to a {task} task; see --metric and --task")
        if metric == "roc_auc" and not self.splits.have_roc_auc():
            raise UsageError("ROC AUC needs two classes among the test rows, and too few folds have; use log_loss")


def prepare(experiments: Sequence[Experiment], options: Options, given: Dataset | None = None) -> list[Study]:
    names = [experiment.name for experiment in experiments]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"two experiments are called {twice[0]!r}; set another `name` in one of the files")
    studies = []
    for experiment in experiments:
        experiment = experiment.shortened() if options.quick else experiment
        experiment = experiment.replace(repeats=options.repeats or experiment.repeats)
        studies.append(Study(experiment, given or load_dataset(experiment.data), options.seed))
    return studies


def workers_that_fit(studies: list[Study], frameworks: int, train: bool) -> int:
    sizes = (estimates.worker_bytes(model, each.data.x.nbytes) for each in studies for model in each.models.values())
    results = frameworks * sum(study.result_bytes() for study in studies) if train else 0
    return estimates.workers_that_fit(max(sizes, default=estimates.FRAMEWORK_BYTES), results)
