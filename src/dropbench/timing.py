"""Fair timing: one model, the same steps and one thread in each framework, which take turns while nothing else runs."""

import platform
from itertools import chain, islice
from time import perf_counter
from typing import Any

from dropbench.adapter import Batch
from dropbench.dataset import Dataset
from dropbench.errors import JobError
from dropbench.experiment import Recipe
from dropbench.feed import Feed, Member
from dropbench.host import Host
from dropbench.jobs import step_seconds
from dropbench.machine import peak_memory
from dropbench.workers.frameworks import Framework
from dropbench.workers.pool import Pool

ROUNDS = 9  # the fewest whose 95% interval for the median leaves out the best and the worst round
ROUND_SECONDS = 0.05
THROUGHPUT_ROWS = 1024


def prepare(host: Host, data: Dataset, recipe: Recipe, member: Member, seed: int, seconds: float) -> dict[str, Any]:
    """Build the network and take its first steps, which compile it. The batches are gathered outside the clock."""
    host.kept.pop("timed", None)
    peak_memory()  # starts the count afresh
    feed = Feed(recipe.replace(training=recipe.training.replace(epochs=1_000_000)), data, [member], seed)
    wanted, steps, runs = max(1, round(seconds / step_seconds(feed.model))), 0, []
    for batches in chain.from_iterable(feed.epochs()):
        runs.append(Batch(*(array[: wanted - steps] for array in batches)))
        if (steps := steps + len(runs[-1].x)) == wanted:
            break
    weights = feed.first_weights()
    rows = feed.inputs(member.test[None].take(range(THROUGHPUT_ROWS), axis=1, mode="wrap"))
    start = perf_counter()
    network = host.adapter(feed.model, weights, feed.mask_seed)
    for batches in {run.x.shape[1:]: run for run in runs}.values():
        network.train(Batch(*(array[:1] for array in batches)))
    build_seconds = perf_counter() - start
    host.kept["timed"] = network, runs, rows
    one_round(host)  # warms the caches
    return {"build_seconds": build_seconds, "peak_bytes": peak_memory(), "steps": steps, "host": platform.node()}


def one_round(host: Host) -> dict[str, float]:
    """Seconds for a training step, for predicting one row, and for each row of a large batch."""
    network, runs, rows = host.kept["timed"]
    start = perf_counter()
    for batches in runs:
        network.train(batches)  # returns only when its steps are done
    times = {"step": (perf_counter() - start) / sum(len(batches.x) for batches in runs)}
    for name, x, calls in (("latency", rows[:1], 20), ("row", rows, 2)):
        start = perf_counter()
        for _ in range(calls):
            network.predict(x)
        times[name] = (perf_counter() - start) / calls / len(x)
    return times


def time_frameworks(
    pool: Pool, data: Dataset, frameworks: list[Framework], setting: dict[str, Any], rounds: int = ROUNDS
) -> dict[str, Any]:
    """For each framework, the time to build and each round's times. `setting` holds the arguments of `prepare`."""
    found: dict[str, Any] = {}
    turns = list(frameworks)
    for number in range(rounds + 1):
        # The order turns each round, so that no framework always follows the same one.
        for framework in list(islice(chain(turns, turns), number % max(1, len(turns)), None))[: len(turns)]:
            try:
                if number:
                    found[framework.label]["rounds"].append(pool.call(framework, "timing:one_round", {}))
                else:
                    found[framework.label] = pool.call(framework, "timing:prepare", setting, data) | {"rounds": []}
                    found[framework.label]["import_seconds"] = pool.describe(framework)["import_seconds"]
            except JobError as error:
                found[framework.label] = {"error": str(error)}
                turns.remove(framework)
    return found
