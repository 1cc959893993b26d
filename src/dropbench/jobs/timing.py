"""The jobs that time one model on one thread: prepare each loop once, then take a round at each turn."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np

from dropbench.adapter import Adapter, Batch
from dropbench.errors import JobError
from dropbench.execution.job import Host, Job
from dropbench.frozen import Frozen
from dropbench.jobs.loops import STEPS, Gap, Trial
from dropbench.loop import Loop, LoopName
from dropbench.machine import on_one_core, peak_memory
from dropbench.network import Array, Dense, Model, Weights
from dropbench.study.experiment import Recipe
from dropbench.study.feed import Feed, Member, Stream, generator

THROUGHPUT_ROWS = 1024
MOST_PREDICTIONS = 25  # of one row, in a round
ATTEMPTS = (
    3  # at a proof. A value within rounding of ReLU's kink parts two correct loops, but not on other batches too.
)
TUNED = "dropbench's own"


class Built(Frozen):
    how: str
    build_seconds: float  # until the first call of `train` is done
    start_seconds: float  # what only a process's first network of this kind pays, if that was measured apart
    memory_bytes: int  # by which the worker grew
    peak_bytes: int
    proof: float | None  # the worst gap to the adapter's steps, over its limit


class Prepared(Frozen):
    loops: dict[str, Built]
    not_timed: dict[str, str]  # with the reason
    host: str


class Round(Frozen):
    """Seconds for a training step, for each prediction of one row, and for each row of a large batch."""

    step: float
    step_without_dropout: float | None = None
    latencies: list[float] = []  # noqa: RUF012  (pydantic copies it)
    row: float | None = None


class Rounds(Frozen):
    loops: dict[str, Round]


@dataclass
class Timed:
    """A network that is ready for its rounds. The batches were gathered outside the clock."""

    network: Adapter
    batches: Batch
    steps_per_epoch: int
    rows: Array | None

    def step_seconds(self, budget: float) -> float:
        steps = len(self.batches.x)
        whole = float(np.median([*_within(budget, self._epoch, self.batches)]))
        if steps == self.steps_per_epoch or not (isinstance(self.network, Loop) and self.network.epochs_cost_time):
            return whole / steps
        # The epoch was cut short, so what it costs besides its steps is spread over the steps of a real one.
        first = self._epoch(Batch(*(array[:1] for array in self.batches)))
        further = (whole - first if whole > first else whole) / (steps - 1)
        return (first + (self.steps_per_epoch - 1) * further) / self.steps_per_epoch

    def inference(self, budget: float, predictions: int) -> dict[str, Any]:
        if self.rows is None:
            return {}
        row = float(np.median([*_within(budget, self._prediction, self.rows)])) / len(self.rows)
        latencies = [self._prediction(self.rows[:1]) for _ in range(predictions)]
        while len(latencies) <= MOST_PREDICTIONS and sum(latencies) < budget:
            latencies.append(self._prediction(self.rows[:1]))
        # The first call finds the caches cold, which would make it the 99th percentile of every loop.
        return {"row": row, "latencies": latencies[1:] or latencies}

    def _epoch(self, batches: Batch) -> float:
        start = perf_counter()
        self.network.train(batches)  # returns only when its steps are done
        return perf_counter() - start - (self.network.setup_seconds if isinstance(self.network, Loop) else 0)

    def _prediction(self, x: Array) -> float:
        start = perf_counter()
        self.network.predict(x)
        return perf_counter() - start


class PrepareTiming(Job[Prepared]):
    """Build each loop, take its first steps, which compile it, and prove that it trains as the adapter does."""

    recipe: Recipe
    control: Recipe | None = None  # the same network without dropout, if that is to be timed too
    member: Member
    seed: int
    steps: int  # the most in one call
    loops: tuple[LoopName, ...]
    predicts: bool = True
    is_grid: bool = False  # then a process's start-up costs are measured apart, and counted for every network

    def run(self, host: Host) -> Prepared:
        # A compiler's cache on disk would make a first step look quicker in every run after the first.
        with host.framework.loops.uncached() if _loops(host) else nullcontext():
            return self._prepared(host)

    def _prepared(self, host: Host) -> Prepared:
        host.kept["timed"], host.kept["controls"] = timed, controls = {}, {}
        built: dict[str, Built] = {}
        not_timed: dict[str, str] = {}
        own = Candidates(host, self, self.recipe, self.predicts)
        control = self.control and Candidates(host, self, self.control, predicts=False)
        for name in sorted(self.loops, key=lambda name: name != "tuned"):  # the others are held against that one
            try:
                timed[name], built[name] = own.ready(name)
                if control:
                    controls[name], _ = control.ready(name)
            except NotImplementedError as error:
                not_timed[name] = str(error)
                timed.pop(name, None)
        return Prepared(loops={name: built[name] for name in timed}, not_timed=not_timed, host=platform.node())


class TimeOneRound(Job[Rounds]):
    seconds: float  # for each loop's training. It takes at least one call.
    predictions: int  # of one row, at least

    def run(self, host: Host) -> Rounds:
        found = {}
        for name, timed in host.kept["timed"].items():
            host.tick(None)
            # In a study no core is idle. Here TensorFlow would wake one at each operation, which can take half as
            # long again. The loops that people write are left as their scripts would be.
            with on_one_core() if name == "tuned" else nullcontext():
                times = {"step": timed.step_seconds(self.seconds)}
                if control := host.kept["controls"].get(name):
                    times["step_without_dropout"] = control.step_seconds(self.seconds)
                found[name] = Round(**times, **timed.inference(self.seconds / 10, self.predictions))
        return Rounds(loops=found)


class Candidates:
    """One network, in each of a framework's loops."""

    def __init__(self, host: Host, job: PrepareTiming, recipe: Recipe, predicts: bool) -> None:
        self.host, self.job = host, job
        self.feed = Feed(recipe, host.data, [job.member], job.seed)
        rows = job.member.test[None].take(range(THROUGHPUT_ROWS), axis=1, mode="wrap")
        self.rows = self.feed.inputs(rows) if predicts else None
        self.batches = self._batches(min(job.steps, self.feed.model.steps_per_epoch), ATTEMPTS)
        self.expected: dict[tuple[type[Adapter], int], Weights] = {}  # by adapter and attempt

    def ready(self, name: str) -> tuple[Timed, Built]:
        kind, trial = self._kind(name), self._trial(0)
        start_seconds = _start_seconds(kind) if self.job.is_grid else 0.0
        self.host.tick(None)
        before, start = _settled_memory(), perf_counter()
        network = trial.begin(kind)
        build_seconds, grown = perf_counter() - start, peak_memory()
        self.host.tick(None)
        proof = self._prove(name, network).ratio if isinstance(network, Loop) else None
        if proof is None and len(self.job.loops) > 1 and _loops(self.host):
            self.expected[kind, 0] = trial.expected(network)
        timed = Timed(network, self.batches, self.feed.model.steps_per_epoch, self.rows)
        timed.step_seconds(0)  # compiles for these shapes too, and warms the caches
        timed.inference(0, predictions=1)
        facts: dict[str, Any] = {
            "memory_bytes": max(0, grown - before),
            "peak_bytes": max(grown, peak_memory()),
            "proof": proof,
        }
        how = network.how if isinstance(network, Loop) else TUNED
        return timed, Built(how=how, build_seconds=build_seconds, start_seconds=start_seconds, **facts)

    def _kind(self, name: str) -> type[Adapter]:
        if name == "tuned":
            return self.host.adapter
        if name not in _loops(self.host):
            raise NotImplementedError("its adapter has only its own loop")
        return _loops(self.host)[name]

    def _prove(self, name: str, network: Loop) -> Gap:
        draws = any(layer.is_random for layer in self.feed.model.noise.values())
        adapter, comparable = (
            network.on_the_same_masks(self.host.adapter) if draws else (self.host.adapter, type(network))
        )
        for attempt in range(ATTEMPTS):
            trial = self._trial(attempt)
            # A framework's generator may be global, so each network takes all its steps before the next is built.
            landed = trial.finish(network if attempt == 0 and comparable is type(network) else trial.begin(comparable))
            if (adapter, attempt) not in self.expected:
                self.expected[adapter, attempt] = trial.expected(trial.begin(adapter))
            gap = trial.gap(self.expected[adapter, attempt], landed, network)
            self.host.tick(None)
            if gap.ratio <= 1:
                return gap
        # A run's verdict is about the networks that it trains. Where the loops are the subject, this is a failure.
        if self.job.is_grid:
            raise JobError(f"no loop was timed, as the {name} loop {gap.what}")
        raise NotImplementedError(f"it {gap.what}")

    def _trial(self, attempt: int) -> Trial:
        feed = self.feed
        return Trial(feed.model, feed.first_weights, feed.mask_seed, self._batches(2 * STEPS, attempt), self.rows)

    def _batches(self, steps: int, stream: int) -> Batch:
        order = generator(self.job.seed, Stream.CHECKS, stream).permutation(self.job.member.train)
        return self.feed.batch(np.resize(order, (steps, 1, self.feed.model.batch_size)))


def _within(budget: float, clocked: Any, argument: Any) -> Iterator[float]:
    """The seconds of each call, of as many as begin within the budget."""
    end = perf_counter() + budget
    yield clocked(argument)
    while perf_counter() < end:
        yield clocked(argument)


def _loops(host: Host) -> dict[str, type[Loop]]:
    return getattr(getattr(host.framework, "loops", None), "LOOPS", {})


@cache
def _start_seconds(kind: type[Adapter]) -> float:
    """How much longer a process's first network takes than its second. The two differ, so that no cache serves."""
    seconds = []
    for inputs in (2, 3):
        model = Model(inputs=inputs, layers=(Dense(units=1),), task="binary", batch_size=2)
        weights = {name: np.ones(shape, np.float32) for name, shape in model.shapes.items()}
        batches = Batch(*(np.full((STEPS, 2, *shape), 0.5, np.float32) for shape in ((inputs,), (1,), ())))
        start = perf_counter()
        Trial(model, weights, 0, batches, None).begin(kind)
        seconds.append(perf_counter() - start)
    return max(0.0, seconds[0] - seconds[1])


def _settled_memory() -> int:
    """The resident size once free memory is handed back. The count of the peak starts from here."""
    gc.collect()
    with suppress(AttributeError, TypeError):  # only glibc can
        ctypes.CDLL(None).malloc_trim(0)
    peak_memory()
    return peak_memory()
