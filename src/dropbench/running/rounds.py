"""Fair timing: one model and the same steps in each framework, which take turns while nothing else runs."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from dropbench.errors import JobError
from dropbench.execution.frameworks import Framework
from dropbench.execution.pool import Pool
from dropbench.execution.store import JobEntry
from dropbench.jobs.timing import PrepareTiming, TimeOneRound
from dropbench.running.estimates import step_seconds
from dropbench.running.options import Options
from dropbench.running.study import Study
from dropbench.study.data import Dataset

ROUNDS = 9  # the fewest whose 95% interval for the median leaves out the best and the worst round
ROUND_SECONDS = 0.05


def timing_entries(study: Study, versions: dict[str, Any], options: Options) -> Iterator[JobEntry]:
    last_with_dropout = max(reversed(study.models), key=lambda variant: study.models[variant].has("dropout"))
    for variant in study.models if options.timing == "all" else [last_with_dropout]:
        yield study.entry("timing", variant, "", versions, options.device)


def time_variant(pool: Pool, frameworks: list[Framework], study: Study, variant: str, quick: bool) -> dict[str, Any]:
    """For each framework, the time to build and each round's times."""
    seconds = ROUND_SECONDS / 4 if quick else ROUND_SECONDS
    steps = max(1, round(seconds / step_seconds(study.models[variant])))
    setting = PrepareTiming(
        recipe=study.recipes[variant], member=study.splits.member((0, 0)), seed=study.seed, steps=steps
    )
    return {"times": pool.on_one_machine(_take_turns, frameworks, setting, data=study.data)}


def _take_turns(pool: Pool, data: Dataset, frameworks: list[Framework], setting: PrepareTiming) -> dict[str, Any]:
    found: dict[str, Any] = {}
    turns = deque(frameworks)
    for number in range(ROUNDS + 1):
        for framework in list(turns):
            try:
                if number:
                    found[framework.label]["rounds"].append(pool.call(framework, TimeOneRound()))
                else:
                    built = pool.call(framework, setting, data).model_dump()
                    imported = pool.describe(framework).import_seconds
                    found[framework.label] = built | {"import_seconds": imported, "rounds": []}
            except JobError as error:
                found[framework.label] = {"error": str(error)}
                turns.remove(framework)
        turns.rotate(-1)  # so that none always goes first
    return found
