"""Follows a training as the taps report it, and decides how closely to look at each step."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np

from dropbench.errors import brief
from dropbench.network import Array
from dropbench.scripts import places, rows, shadowing
from dropbench.scripts.events import Batch, Change, Clip, Framework, Head, Known, Live, LossCall, Source, Weight, sample
from dropbench.scripts.losses import is_same
from dropbench.scripts.mistakes import Findings
from dropbench.scripts.modes import Modes
from dropbench.scripts.places import Place
from dropbench.scripts.records import Backward, Learner, Look, Optimizer, Pass, Scheduler, Site
from dropbench.scripts.steps import Evidence, Steps

FIRST_STEPS, LATER_STEPS = 5, 2  # shadowed in a row
FREE_SECONDS, SHARE = 2.0, 0.01  # what the looks that no check depends on may cost: at once, and of the running time
MOST_UNREACHED = 64  # close passes that may wait for one backward pass
MOST_BACKWARDS = 256  # that one update may add up
MOST_SCORED = 5000  # passes of one evaluation that are noted


class Ended(BaseException):
    """Ends the script at its limit of steps."""


class Watcher:
    def __init__(self, limit: int | None = None, monte_carlo: bool = False, keep_rows: bool = False) -> None:
        self.limit, self.keep_rows = limit, keep_rows
        self.from_the_start = False  # whether every layer's making is seen
        self.end_loops: Callable[[Learner], None] = lambda learner: None
        self.at_end: list[Callable[[], None]] = []
        self.findings = Findings()
        self.modes = Modes(self.findings, monte_carlo)
        self.judge = Steps(self.findings, self.modes)
        self.thread = threading.get_ident()
        self.learners: list[Learner] = []
        self.schedulers: list[Scheduler] = []
        self.sites: dict[tuple, Site] = {}
        self.models: Known[Learner] = Known()
        self.weights: Known[Weight] = Known()
        self.optimizers: Known[Optimizer] = Known()
        self.built: Known[tuple[Place, ...]] = Known()
        self.loaded: Known[bool] = Known()
        self.steps = self.backward_passes = self.activity = 0
        self._mark = 0  # the backward passes before the latest update
        self.cut: Counter[tuple] = Counter()
        self.spent_sources: dict[Source, Place] = {}  # asked for batches again, with no reset
        self.optimizers_made: Place | None = None  # where the latest was
        self.inside = False  # a model's call or a backward pass is under way
        self.current: Pass | None = None  # if that call is looked at closely
        self.batch: Batch | None = None
        self.evidence = Evidence()
        self.pending: list[Pass] = []  # not yet known to be learned from or scored
        self.backwards: deque[Backward] = deque(maxlen=MOST_BACKWARDS)
        self._reached: list[Pass] = []
        self._half_seen: set[Learner] = set()  # with a pass since the last backward pass that was not close
        self._squashes: list[tuple[str, Array, Array, Live]] = []
        self._burst = self._stirs = self._new_optimizers = 0
        self._next_sample = 2 * FIRST_STEPS
        self._started, self._spent = perf_counter(), 0.0
        self._close_since: float | None = None

    # What is made.

    def layer_made(self, layer: Any) -> None:
        if not self.inside:
            self.built.set(layer, places.stack())

    def weights_made(self) -> None:
        if not self.inside:
            self.modes.weights_made()

    def place_of(self, layer: Any) -> Place:
        return (self.built.get(layer) or places.stack() or (Place(),))[0]

    def weight(self, live: Live, layer: Any, describe: Callable[[Place], Weight]) -> Weight:
        if (weight := self.weights.get(live)) is None:
            weight = self.weights.set(live, describe(self.place_of(layer)))
            weight.loaded = self.from_the_start and self.built.get(layer) is None  # it was unpickled or copied
        weight.loaded |= bool(self.loaded.get(live))
        return weight

    def optimizer(self, live: Any) -> Optimizer:
        if (known := self.optimizers.get(live)) is None:
            known = self.optimizers.set(live, Optimizer(places.here()))
            self.optimizers_made = known.place
        return known

    # A model's call.

    @property
    def is_busy(self) -> bool:
        return self.inside or threading.get_ident() != self.thread

    @property
    def is_close(self) -> bool:
        """Whether operations matter now: in a close pass, or on the way from one to its loss."""
        return self.current is not None or (self._close_since is not None and not self.inside)

    @property
    def affordable(self) -> bool:
        return self._spent < FREE_SECONDS + SHARE * (perf_counter() - self._started)

    def site(self, framework: Framework, model: Any, training: bool, differentiable: bool) -> Site:
        if (learner := self.models.get(model)) is None:
            learner = self.models.set(model, Learner(framework, self.built.get(model) or (), gathering=self.keep_rows))
            self.learners.append(learner)
        key = (learner, training, differentiable, places.route())
        if (site := self.sites.get(key)) is None:
            site = self.sites[key] = Site(learner, training, differentiable, places.stack())
            learner.sites.append(site)
        return site

    def look(self, site: Site, size: int) -> Look:
        learner = site.learner
        if not site.close_looks:
            return Look.CLOSE
        if site.learns and self.backward_passes - self._mark > MOST_BACKWARDS:  # no optimizer seems to follow
            return Look.NONE
        if self._may_learn(site):
            wanted = self._burst or (size not in site.sizes and len(site.sizes) < 3)
            if (wanted or (learner.gathering and learner.label_index is None)) and site.unreached < MOST_UNREACHED:
                return Look.CLOSE
            return Look.NOTE if learner.noting else Look.NONE
        if site.run_step == self.steps:
            return Look.NOTE if site.run_passes > 0 else Look.NONE
        if site.runs < 2 or (site.runs.bit_count() == 1 and self.affordable):
            return Look.CLOSE
        return Look.NOTE if self.keep_rows else Look.NONE

    def _may_learn(self, site: Site) -> bool:
        return site.learns or (site.differentiable and site.unreached < 16 and not site.scorings)

    def begin(self, site: Site, x: Live | None, look: Look | None = None) -> Pass | None:
        """`x` is the first input. Without a close look or a note, there is no pass."""
        size = x.shape[0] if x is not None and len(x.shape) else 0
        look = self.look(site, size) if look is None else look
        learner, batch, self.batch = site.learner, self.batch, None
        self.activity += 1
        learner.passed |= site.differentiable
        if site.run_step != self.steps:
            site.run_step, site.runs, site.run_passes = self.steps, site.runs + 1, MOST_SCORED if look else 0
            if not self._may_learn(site):
                self.stir()
        if self.judge.updated_weights:
            with self.guarded():
                self.judge.weights_between_steps(learner, site.learns)
        if look < Look.CLOSE and site.learns:
            self._half_seen.add(learner)
            if not look:
                self._stop_the_clock()
        elif look < Look.CLOSE and site.run_passes < MOST_SCORED:  # a long evaluation, with gradients on
            self._stop_the_clock()
        if not look:
            return None
        site.run_passes -= 1
        site.unreached += 1
        made = Pass(site, look is Look.CLOSE, self.steps, learner.updates, size, batch)
        with self.guarded():
            if size:
                rows.note(made, learner.framework.array(x), self.keep_rows)
            if made.close:
                self._begin_closely(made)
        self.pending.append(made)
        return made

    def _begin_closely(self, made: Pass) -> None:
        site, learner = made.site, made.learner
        if site.differentiable:
            self._close_since = self._close_since or perf_counter()
            if not site.close_looks and (self.affordable or len(self.sites) < 20):
                self._burst = max(self._burst, LATER_STEPS if learner.updates else FIRST_STEPS)
            elif not site.close_looks:
                self._burst = max(self._burst, LATER_STEPS)
        for earlier in self.pending[-MOST_UNREACHED:]:
            if made.x is not None and any(is_same(head.output, made.x) for head in earlier.heads):
                earlier.feeds = True
        is_early = self.backward_passes - self._mark < 4
        made.wants_layers = site.differentiable and is_early and shadowing.is_due(made, self.affordable)
        site.close_looks += 1
        site.sizes.add(made.rows)
        self.current, self._squashes = made, []

    @contextmanager
    def within(self) -> Iterator[None]:
        """Layers that are called meanwhile are parts of what is under way."""
        self.inside = True
        try:
            yield
        except BaseException:
            self.current = None
            raise
        finally:
            self.inside = False

    def end(self, made: Pass, outputs: list[Live]) -> list[tuple[Head, Live, Live]]:
        """For each output of a close pass: its record, itself, and its scores. The taps then fill in the gradient."""
        self.current = None
        heads: list[tuple[Head, Live, Live]] = []
        with self.guarded():
            outputs = [each for each in outputs if len(each.shape)]
            if outputs and outputs[0].shape[0] != made.rows:
                made.prints = None  # the input's first axis is not the batch's
            elif outputs and self.keep_rows and not made.site.learns:
                made.output = made.learner.framework.array(outputs[0])
            if made.close:
                heads = [self._head(made, each) for each in outputs]
                made.heads = [head for head, *_ in heads]
                made.site.squash = made.heads[0].squash if heads else ""
                self.modes.pass_ended(made, outputs)
                for weight, live in made.weights.items():
                    made.learner.weights[weight] = None
                    if weight.first is None:
                        weight.first = sample(made.learner.framework.array(live))
        return heads

    def _head(self, made: Pass, live: Live) -> tuple[Head, Live, Live]:
        output = made.learner.framework.array(live)
        for name, given, result, scores in self._squashes[-8:]:
            if is_same(result, output):
                earlier = (other for other, _, result, _ in self._squashes if is_same(result, given))
                before = next((other for other in earlier if other != "log_softmax"), "")
                return Head(output, given.reshape(output.shape), name, before), live, scores
        return Head(output, output), live, live

    def operation(self, framework: Framework, squash: str, inputs: list[Live], output: Live) -> None:
        """Any operation while `is_close`. `squash` names it if it is a softmax or a sigmoid."""
        if self.current is None:
            self.evidence.operands.extend((framework, each) for each in inputs)
            if squash:
                self.evidence.squashes.append(
                    (squash, framework.array(inputs[0]), framework.array(output), places.here())
                )
            return
        for call in self.current.dropouts:
            if any(call.unused is each for each in inputs):
                call.unused = None
        if squash:
            self._squashes = [
                *self._squashes[-7:],
                (squash, framework.array(inputs[0]), framework.array(output), inputs[0]),
            ]

    def loss_called(self, call: LossCall) -> None:
        self.evidence.calls.append(call)

    def reach(self, made: Pass) -> None:
        """A backward pass has come to this pass's output."""
        if made.close:
            self._reached.append(made)
        if not made.reached:
            made.reached = made.site.learns = True
            made.site.unreached = 0
            made.learner.waiting = [*made.learner.waiting[-MOST_SCORED:], made]

    # A backward pass.

    def backward_begins(self) -> dict[Weight, Live]:
        """The weights whose gradients matter."""
        self._reached = []
        if self._close_since is None and not self._burst:
            return {}
        return {weight: live for each in self.pending if each.close for weight, live in each.weights.items()}

    def backward_ended(self, now: dict[Weight, Array], held: dict[Weight, Array], unreduced: bool = False) -> None:
        """The gradients that the weights have now, and those that they held before, to which it added."""
        self.backward_passes += 1
        fresh = {weight: gradient - held[weight] if weight in held else gradient for weight, gradient in now.items()}
        if passes := list(dict.fromkeys(self._reached)):
            for made in passes:
                made.backwards += 1
            samples = {weight: sample(fresh[weight]) for made in passes for weight in made.weights if weight in fresh}
            read = (made for made in passes if made.recording and made.learner not in self._half_seen)
            whole = {w: fresh[w] for made in read for w in made.weights if w in fresh and not np.any(held.get(w, 0))}
            self.backwards.append(Backward(self.backward_passes, places.stack(), passes, samples, whole, unreduced))
        self._reached = []
        self._half_seen.clear()

    def clipped(self, clip: Clip) -> None:
        self.judge.clip = clip

    # An update.

    def update_begins(self, live: Any) -> bool:
        """Whether to look closely."""
        optimizer = self.optimizer(live)
        if self.cut:
            self.refuse_past_the_limit(optimizer.learners)
        if not optimizer.updates:
            self._new_optimizers += 1
            return self._new_optimizers < 20 or self.affordable or self._close_since is not None
        return self.wants_update

    @property
    def wants_update(self) -> bool:
        return bool(self._burst) or self._close_since is not None

    def refuse_past_the_limit(self, learners: list[Learner]) -> None:
        """A loop that could not be ended has come round again."""
        if any(self.cut[learner, places.route()] for learner in learners):
            raise Ended

    def update_ended(
        self,
        live: Any,
        rate: Callable[[], float | None],
        weights: Callable[[], Iterable[Live]],
        changes: list[Change] | None,
    ) -> None:
        optimizer = self.optimizer(live)
        if changes is not None or not optimizer.updates:
            own = set(map(self.weights.get, weights()))
            optimizer.learners = [each for each in self.learners if not own.isdisjoint(each.weights)]
        if changes is not None:
            with self.guarded():
                self.judge.update(
                    optimizer, changes, self.backwards, self.backward_passes, self.evidence, self.steps + 1
                )
        optimizer.updates += 1
        optimizer.mark, optimizer.was_close = self.backward_passes, changes is not None
        self.steps, self._mark = self.steps + 1, self.backward_passes
        learners = [learner for learner in optimizer.learners if learner.passed]
        for learner in learners:
            _note_rate(learner, rate)
            learner.updates += 1
            learner.passed = False
        if self.pending:
            with self.guarded():
                self.resolve(learners)
        self._pace(changes is not None)
        for learner in learners:
            if self.is_over(learner):
                self.cut[learner, places.route()] += 1
                self.end_loops(learner)

    def is_over(self, learner: Learner) -> bool:
        return self.limit is not None and learner.updates >= self.limit

    def resolve(self, updated: list[Learner], final: bool = False) -> None:
        """Passes that no backward pass can reach any more were scorings."""
        for learner in updated:
            rows.trained_on(learner)
        waiting = []
        for each in self.pending:
            is_open = each.site.differentiable and each.learner not in updated and self.steps - each.step < 12
            if is_open and not final:
                waiting.append(each)
            elif not each.reached:
                rows.scored(each, self.pending, final)
        self.pending = waiting

    def _pace(self, was_close: bool) -> None:
        if was_close:
            self._burst = max(0, self._burst - 1)
            if not any(each.close for each in self.pending):
                self.evidence.finish()
        self._stop_the_clock()
        if not self._burst and self.backwards and not self.pending:
            self.backwards.clear()
        if self.steps >= self._next_sample:
            self._next_sample = int(1.5 * self.steps) + 8
            if self.affordable:
                self._burst = max(self._burst, LATER_STEPS)

    def _stop_the_clock(self) -> None:
        if self._close_since is not None:
            self._spent += perf_counter() - self._close_since
            self._close_since = None
            if self._spent > rows.GATHERING_SECONDS:
                for learner in self.learners:
                    learner.gathering &= learner.label_index is not None

    def stir(self) -> None:
        """An evaluation or a new seed may have changed how the model trains."""
        if self.steps:
            self._stirs += 1
            if self._stirs <= 3 or ((self._stirs < 16 or self._stirs.bit_count() == 1) and self.affordable):
                self._burst = max(self._burst, LATER_STEPS)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A fault of ours must not end the user's training, nor pass for a proof."""
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            self.findings.gap("job", f"dropbench could not follow a step ({type(error).__name__}: {brief(error)})")


def _note_rate(learner: Learner, read: Callable[[], float | None]) -> None:
    """A rate that changes at every step is noted ever less often."""
    rates = learner.rates
    due = not rates or learner.updates - rates[-1][0] > len(rates) // 250
    if due and (rate := read()) is not None and (not rates or rate != rates[-1][1]):
        rates.append((learner.updates, rate))
