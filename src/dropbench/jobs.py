"""From experiments to jobs, and from jobs to workers."""

import hashlib
import json
import queue
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import psutil

from dropbench.checks.probe import EPOCH_STEPS, EPOCHS, LARGE, LARGE_EPOCH_STEPS, STACK
from dropbench.dataset import Dataset
from dropbench.errors import UsageError
from dropbench.experiment import Experiment, Recipe
from dropbench.feed import build_model
from dropbench.spec import Model
from dropbench.splits import Place, Splits
from dropbench.workers.frameworks import Framework

# Rough speeds. They order the jobs, size the progress bars and size the timed rounds, and never enter a result.
STEP_SECONDS, VALUE_SECONDS, MULTIPLICATION_SECONDS = 1.5e-4, 6e-9, 6e-11
FUNCTIONS = {"train": "training:train", "verify": "checks.probe:verify", "defaults": "probes:measure"}


def step_seconds(model: Model, models: int = 1) -> float:
    values = model.parameters / 4 + model.batch_size * sum(model.widths[1:]) / 2
    return STEP_SECONDS + models * (
        values * VALUE_SECONDS + model.parameters * model.batch_size * MULTIPLICATION_SECONDS
    )


@dataclass(frozen=True)
class Job:
    key: str  # a digest of all that the result depends on
    kind: str  # a key of FUNCTIONS
    framework: Framework
    experiment: str
    variant: str
    seconds: float  # a rough guess
    data: Dataset | None
    arguments: Callable[[], dict[str, Any]]

    @property
    def function(self) -> str:
        return FUNCTIONS[self.kind]


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def defaults_jobs(running: dict[Framework, Any]) -> list[Job]:
    probed = entry_points(group="dropbench.defaults").names
    return [
        Job(
            digest("defaults", each.label, found["versions"]),
            "defaults",
            each,
            "",
            "",
            0.3,
            None,
            partial(dict, name=each.target),
        )
        for each, found in running.items()
        if each.target in probed
    ]


class Study:
    """An experiment with its data and splits."""

    def __init__(self, experiment: Experiment, data: Dataset, seed: int) -> None:
        self.experiment, self.data, self.seed = experiment, data, seed
        self.splits = Splits(experiment.split, data, seed)
        self.recipes = {variant: experiment.recipe(variant) for variant in experiment.variants}
        rows = self.splits.training_rows((0, 0))
        self.models = {variant: build_model(recipe, data, rows) for variant, recipe in self.recipes.items()}
        for variant, model in self.models.items():
            where = f"{experiment.name}, variant {variant}"
            if model.widths[-1] != data.outputs:
                raise UsageError(
                    f"{where}: network.layers ends in {model.widths[-1]} units; the data needs {data.outputs}"
                )
            if model.has("batch_norm") and model.batch_size < 2:
                raise UsageError(f"{where}: batch norm needs a training.batch_size of at least 2")

    def key(self, *parts: Any) -> str:
        identity = [
            self.experiment.name,
            self.experiment.split.model_dump(),
            self.data.fingerprint,
            self.data.train_rows,
        ]
        return digest(*identity, self.seed, *parts)

    def jobs(self, framework: Framework, description: dict[str, Any], train: bool, full: bool) -> Iterator[Job]:
        for variant, recipe in self.recipes.items():
            model, steps = self.models[variant], recipe.training.epochs * self.models[variant].steps_per_epoch
            work: list[tuple[str, Any, float, Callable[[], dict[str, Any]]]] = []
            # A network too large to stack in training is too large to stack here.
            for stack in (False, True)[: 1 + (description["stacks"] and model.parameters <= LARGE)]:
                whole = full and not stack
                seconds = 0.3 + 10 * (steps if whole else EPOCHS * EPOCH_STEPS) * step_seconds(
                    model, STACK if stack else 1
                )
                work.append(("verify", [stack, whole], seconds, partial(self._to_verify, recipe, stack, whole)))
            for places in self.splits.stacks(recipe, self.experiment.repeats, description["stacks"]) if train else ():
                seconds = 0.3 + steps * step_seconds(model, len(places))
                work.append(("train", places, seconds, partial(self._to_train, recipe, places)))
            identity = [framework.label, framework.device, description["versions"], variant, recipe.model_dump()]
            for kind, part, seconds, arguments in work:
                key = self.key(*identity, kind, part)
                yield Job(key, kind, framework, self.experiment.name, variant, seconds, self.data, arguments)

    def memory(self, frameworks: int, train: bool) -> tuple[int, int]:
        """Bytes for the largest job, and for the results that are read back."""
        largest = results = 0
        for variant, model in self.models.items():
            kept_steps = EPOCHS * (EPOCH_STEPS if model.parameters <= LARGE else LARGE_EPOCH_STEPS)
            step = 2 * model.parameters + 2 * model.batch_size * sum(model.widths)
            largest = max(largest, (4 * kept_steps + 100) * step + 2 * self.data.x.nbytes)
            tested = len(self.data.y) if self.experiment.split.folds else len(self.splits.member((0, 0)).test)
            per_repeat = 1000 * self.splits.folds + 20 * tested
            results += (
                train
                * frameworks
                * (self.experiment.repeats * per_repeat + 200 * self.recipes[variant].training.epochs)
            )
        return largest, results

    def _to_verify(self, recipe: Recipe, stack: bool, full: bool) -> dict[str, Any]:
        return {"recipe": recipe, "member": self.splits.member((0, 0)), "seed": self.seed, "stack": stack, "full": full}

    def _to_train(self, recipe: Recipe, places: list[Place]) -> dict[str, Any]:
        return {"recipe": recipe, "members": list(map(self.splits.member, places)), "seed": self.seed}


def workers_that_fit(studies: list[Study], frameworks: int, train: bool) -> int:
    """Refuses a request that does not fit in memory even with one worker."""
    largest, results = zip((0, 0), *(study.memory(frameworks, train) for study in studies), strict=True)
    free, each = psutil.virtual_memory().available, max(largest) + 700e6  # a framework, imported
    if (needed := each + sum(results)) > free:
        raise UsageError(
            f"this needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free; "
            "use a smaller network or batch, or fewer repeats"
        )
    return int((free - sum(results)) // each)


def run_jobs(
    jobs: list[Job], workers: int, run: Callable[[Job], Any], imports: dict[str, float]
) -> Generator[tuple[Job, Any]]:
    """Each job with its result or exception, as they end. The longest go first, to frameworks with a worker free."""
    waiting: dict[str, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.seconds):
        waiting.setdefault(job.framework.label, []).append(job)
    free, left = Counter(waiting.keys()), {label: sum(job.seconds for job in own) for label, own in waiting.items()}
    lock, finished = threading.Lock(), queue.Queue[tuple[Job, Any]](maxsize=workers)

    def take() -> Job | None:
        with lock:
            # Another worker is worth starting only for more work than its import takes.
            labels = [label for label, own in waiting.items() if own and (free[label] or left[label] > imports[label])]
            if not labels:
                return None
            label = max(labels, key=lambda label: (free[label] > 0, waiting[label][-1].seconds))
            free[label] = max(0, free[label] - 1)
            left[label] -= waiting[label][-1].seconds
            return waiting[label].pop()

    def serve() -> None:
        while job := take():
            try:
                outcome = run(job)
            except Exception as error:
                outcome = error
            with lock:
                free[job.framework.label] += 1
            finished.put((job, outcome))

    for _ in range(min(workers, len(jobs))):
        threading.Thread(target=serve, daemon=True).start()
    try:
        for _ in jobs:
            yield finished.get()
    finally:
        with lock:
            waiting.clear()
