"""Fair timing: one model and the same batches in each framework, which take turns while nothing else runs."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dropbench.errors import JobError
from dropbench.execution.frameworks import Framework
from dropbench.execution.pool import Pool
from dropbench.execution.store import JobEntry
from dropbench.frozen import Frozen
from dropbench.jobs.timing import PrepareTiming, TimeOneRound
from dropbench.loop import LoopName
from dropbench.network import Model
from dropbench.running.estimates import step_seconds
from dropbench.running.options import Options
from dropbench.running.study import Study
from dropbench.study.data import Dataset

ROUNDS = 9  # the fewest whose 95% interval for the median leaves out the best and the worst round
QUICK_ROUNDS = 6  # the fewest that give a 95% interval
ROUND_SECONDS, QUICK_ROUND_SECONDS = 0.02, 0.01
FEWEST_STEPS = 4  # in a call
TAIL_PREDICTIONS = 108  # enough for a 99th percentile, even of a loop that is slow to predict


class Method(Frozen):
    """What is timed. A grid is an experiment whose variants with dropout have the same without it as their control."""

    loops: tuple[LoopName, ...] = ("plain", "tuned")
    is_grid: bool = False


def last_with_dropout(models: dict[str, Model]) -> str:
    return max(reversed(models), key=lambda variant: models[variant].has("dropout"))


def hidden_width(model: Model) -> int | None:
    """Of the widest layer before the last one that has units or filters."""
    sizes = [size for layer in model.layers if (size := getattr(layer, "units", 0) or getattr(layer, "filters", 0))]
    return max(sizes[:-1], default=None)


def timing_entries(study: Study, versions: dict[str, Any], options: Options, method: Method) -> Iterator[JobEntry]:
    for variant in _timed_variants(study, options, method):
        predicts = _predicts(study, variant, method)
        yield study.entry("timing", variant, "", versions, options.device, method.loops, predicts, options.quick)


def time_variant(
    pool: Pool, frameworks: list[Framework], study: Study, variant: str, options: Options, method: Method
) -> dict[str, Any]:
    """For each framework and loop, the time to build and each round's times."""
    model, control = study.models[variant], study.experiment.variants[variant].control
    rounds, seconds = (QUICK_ROUNDS, QUICK_ROUND_SECONDS) if options.quick else (ROUNDS, ROUND_SECONDS)
    setting = PrepareTiming(
        recipe=study.recipes[variant],
        control=study.recipes[control] if method.is_grid and control else None,
        member=study.splits.member((0, 0)),
        seed=study.seed,
        steps=max(FEWEST_STEPS, round(seconds / step_seconds(model))),
        loops=method.loops,
        predicts=_predicts(study, variant, method),
        is_grid=method.is_grid,
    )
    one_round = TimeOneRound(seconds=seconds, predictions=1 + TAIL_PREDICTIONS // rounds if method.is_grid else 1)
    times = pool.on_one_machine(_take_turns, frameworks, setting, [one_round] * rounds, options.jobs, data=study.data)
    network = {"width": hidden_width(model), "batch": model.batch_size, "steps_per_epoch": model.steps_per_epoch}
    return {"times": times, "network": network}


def _timed_variants(study: Study, options: Options, method: Method) -> list[str]:
    if method.is_grid:
        return _points(study)
    return list(study.models) if options.timing == "all" else [last_with_dropout(study.models)]


def _points(study: Study) -> list[str]:
    controls = {variant.control for variant in study.experiment.variants.values()}
    return [variant for variant in study.models if variant not in controls]


def _predicts(study: Study, variant: str, method: Method) -> bool:
    """Inference owes nothing to the training batch, so a grid times it once for each width."""
    if not method.is_grid:
        return True
    return variant == next(each for each in _points(study) if study.models[each].layers == study.models[variant].layers)


def _take_turns(
    pool: Pool,
    data: Dataset,
    frameworks: list[Framework],
    setting: PrepareTiming,
    rounds: list[TimeOneRound],
    jobs: int | None,
) -> dict[str, Any]:
    def prepare(framework: Framework) -> dict[str, Any]:
        try:
            prepared = pool.call(framework, setting, data).model_dump()
        except JobError as error:
            return {"error": str(error)}
        loops = {name: built | {"rounds": []} for name, built in prepared["loops"].items()}
        return prepared | {"loops": loops, "import_seconds": pool.describe(framework).import_seconds}

    # Building is side by side, each on a core of its own.
    builders = ThreadPoolExecutor(min(jobs or pool.cores, pool.cores))
    try:
        found = dict(zip((each.label for each in frameworks), builders.map(prepare, frameworks), strict=True))
    finally:
        builders.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a compiler
    turns = deque(framework for framework in frameworks if "error" not in found[framework.label])
    for one_round in rounds:
        for framework in list(turns):
            try:
                for name, times in pool.call(framework, one_round).loops.items():
                    found[framework.label]["loops"][name]["rounds"].append(times.model_dump())
            except JobError as error:
                found[framework.label] = {"error": str(error)}
                turns.remove(framework)
        turns.rotate(-1)  # so that none always goes first
    return found
