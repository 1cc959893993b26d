"""Rough costs. They order jobs, size progress bars and timed rounds, and refuse what cannot fit in memory."""

import psutil

from dropbench.errors import UsageError
from dropbench.jobs.verification.job import short_steps
from dropbench.network import Model

STEP_SECONDS, VALUE_SECONDS, MULTIPLICATION_SECONDS = 1.5e-4, 6e-9, 6e-11
JOB_SECONDS = 0.3
NETWORKS_CHECKED = 4  # a job that verifies builds this many, and a framework may compile each
SHADOWED = 10  # plain steps that a shadowed one costs
FRAMEWORK_BYTES = 700_000_000


def step_seconds(model: Model, models: int = 1) -> float:
    values = model.parameters / 4 + model.batch_size * sum(model.widths[1:]) / 2
    multiplications = model.parameters * model.batch_size
    return STEP_SECONDS + models * (values * VALUE_SECONDS + multiplications * MULTIPLICATION_SECONDS)


def training_seconds(model: Model, models: int, steps: int) -> float:
    return JOB_SECONDS + steps * step_seconds(model, models)


def verifying_seconds(model: Model, models: int, steps: int) -> float:
    return NETWORKS_CHECKED * JOB_SECONDS + SHADOWED * steps * step_seconds(model, models)


def worker_bytes(model: Model, data_bytes: int) -> int:
    """Verifying takes the most: it keeps its steps in float32, and works on one in float64."""
    step_values = 2 * model.parameters + 2 * model.batch_size * sum(model.widths)
    return FRAMEWORK_BYTES + (4 * short_steps(model) + 100) * step_values + 2 * data_bytes


def result_bytes(models: int, predictions: int, epochs: int) -> int:
    return 1000 * models + 20 * predictions + 200 * epochs


def workers_that_fit(each_worker: int, results: int) -> int:
    """Refuses a request that does not fit in memory even with one worker."""
    free = psutil.virtual_memory().available
    if (needed := each_worker + results) > free:
        raise UsageError(
            f"this needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free; "
            "use a smaller network or batch, or fewer repeats"
        )
    return (free - results) // each_worker
