"""The jobs that time one model on one thread: prepare once, then one round at each of this framework's turns."""

import platform
from itertools import chain
from time import perf_counter

from dropbench.adapter import Batch
from dropbench.execution.job import Host, Job
from dropbench.frozen import Frozen
from dropbench.machine import peak_memory
from dropbench.study.experiment import Recipe
from dropbench.study.feed import Feed, Member

THROUGHPUT_ROWS = 1024


class Built(Frozen):
    build_seconds: float
    peak_bytes: int
    steps: int
    host: str


class Round(Frozen):
    """Seconds for a training step, for predicting one row, and for each row of a large batch."""

    step: float
    latency: float
    row: float


class PrepareTiming(Job[Built]):
    """Build the network and take its first steps, which compile it. The batches are gathered outside the clock."""

    recipe: Recipe
    member: Member
    seed: int
    steps: int

    def run(self, host: Host) -> Built:
        host.kept.pop("timed", None)
        peak_memory()  # starts the count afresh
        feed = Feed(
            self.recipe.replace(training=self.recipe.training.replace(epochs=self.steps)),
            host.data,
            [self.member],
            self.seed,
        )
        missing, runs = self.steps, []
        for batches in chain.from_iterable(feed.epochs()):
            runs.append(Batch(*(array[:missing] for array in batches)))
            if not (missing := missing - len(runs[-1].x)):
                break
        weights = feed.first_weights
        rows = feed.inputs(self.member.test[None].take(range(THROUGHPUT_ROWS), axis=1, mode="wrap"))
        start = perf_counter()
        network = host.adapter(feed.model, weights, feed.mask_seed)
        for batches in {run.x.shape[1:]: run for run in runs}.values():
            network.train(Batch(*(array[:1] for array in batches)))
        build_seconds = perf_counter() - start
        host.kept["timed"] = network, runs, rows
        TimeOneRound().run(host)  # warms the caches
        return Built(build_seconds=build_seconds, peak_bytes=peak_memory(), steps=self.steps, host=platform.node())


class TimeOneRound(Job[Round]):
    def run(self, host: Host) -> Round:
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
        return Round(**times)
