"""Follows a training as the taps report it: each call of a model, each backward pass and each update."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dropbench.errors import brief
from dropbench.network import Array
from dropbench.scripts import places, rows, shadowing
from dropbench.scripts.events import (
    Batch,
    Change,
    Clip,
    Framework,
    Group,
    Head,
    Live,
    LossCall,
    Weight,
    is_same,
    sample,
)
from dropbench.scripts.evidence import Evidence, Squash
from dropbench.scripts.findings import Findings
from dropbench.scripts.inventory import Inventory
from dropbench.scripts.modes import Modes
from dropbench.scripts.pace import MOST_BACKWARDS, MOST_UNREACHED, Pace
from dropbench.scripts.records import Backward, Learner, Look, Pass, Site
from dropbench.scripts.steps import Steps
from dropbench.scripts.stints import Stint

MOST_SCORED = 5000  # passes of one evaluation that are noted


class Ended(BaseException):
    """Ends the script at its limit of steps."""


class Watcher:
    def __init__(self, limit: int | None = None, monte_carlo: bool = False, keep_rows: bool = False) -> None:
        self.limit, self.keep_rows = limit, keep_rows
        self.end_loops: Callable[[Learner], None] = lambda learner: None
        self.at_end: list[Callable[[], None]] = []
        self.findings = Findings()
        self.modes = Modes(self.findings, monte_carlo)
        self.evidence = Evidence()
        self.judge = Steps(self.findings, self.modes, self.evidence)
        self.thread = threading.get_ident()
        self.known = Inventory(keep_rows)
        self.pace = Pace(self.known)
        self.backward_passes = self.activity = 0
        self.cut: Counter[tuple] = Counter()  # how often each model's training has been ended, by the update's stack
        self.inside = False  # a model's call or a backward pass is under way
        self.current: Pass | None = None  # if that call is looked at closely
        self.batch: Batch | None = None
        self.pending: list[Pass] = []  # not yet known to be learned from or scored
        self.backwards: deque[Backward] = deque(maxlen=MOST_BACKWARDS)
        self._reached: list[Pass] = []
        self._half_seen: set[Learner] = set()  # with a pass since the last backward pass that was not close

    # What is made.

    def layer_made(self, layer: Any) -> None:
        if not self.inside:
            self.known.built.set(layer, places.stack())

    def weights_made(self) -> None:
        if not self.inside:
            self.modes.weights_made()

    def dropout_made(self, framework: str, layer: Any, rate: float, seeded: bool | None = None) -> None:
        if not self.inside:
            self.modes.dropout_made(framework, layer, rate, seeded)

    # A model's call.

    @property
    def is_busy(self) -> bool:
        return self.inside or threading.get_ident() != self.thread

    @property
    def looks_away(self) -> bool:
        """Whether a layer's call is part of something that is not looked at closely."""
        return self.current is None and self.is_busy

    @property
    def is_close(self) -> bool:
        """Whether operations matter now: in a close pass, or on the way from one to its loss."""
        return self.current is not None or (self.pace.in_close_step and not self.inside)

    def begin(self, site: Site, x: Live | None, look: Look | None = None) -> Pass | None:
        """`x` is the first input. Without a close look or a note, there is no pass."""
        size = x.shape[0] if x is not None and len(x.shape) else 0
        look = self.pace.look(site, size) if look is None else look
        learner, batch, self.batch = site.learner, self.batch, None
        self.activity += 1
        learner.passed |= site.differentiable
        if site.run_step != self.pace.steps:
            site.run_step, site.runs, site.run_passes = self.pace.steps, site.runs + 1, MOST_SCORED if look else 0
            if not site.may_learn:
                self.pace.stir()
        if self.judge.updated_weights:
            with self.guarded():
                self.judge.weights_between_steps(learner, site.learns)
        if look < Look.CLOSE and site.learns:
            self._half_seen.add(learner)
            if not look:
                self.pace.close_step_ends()
        elif look < Look.CLOSE and site.run_passes < MOST_SCORED:  # a long evaluation, with gradients on
            self.pace.close_step_ends()
        if not look:
            return None
        site.run_passes -= 1
        site.unreached += 1
        made = Pass(site, look is Look.CLOSE, self.pace.steps, learner.updates, size, batch)
        with self.guarded():
            if size:
                rows.note(made, learner.framework.array(x), self.keep_rows)
            if made.close:
                self._begin_closely(made)
        self.pending.append(made)
        return made

    def _begin_closely(self, made: Pass) -> None:
        site = made.site
        if site.differentiable:
            self.pace.close_step_begins(site)
        for earlier in self.pending[-MOST_UNREACHED:]:
            if made.x is not None and any(is_same(head.output, made.x) for head in earlier.heads):
                earlier.feeds = True
        is_early = self.pace.unapplied < 4
        made.wants_layers = site.differentiable and is_early and shadowing.is_due(made, self.pace.affordable)
        site.close_looks += 1
        site.sizes.add(made.rows)
        self.current = made
        self.evidence.squashes_inside.clear()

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
                heads = [self.evidence.head(made.learner.framework, each) for each in outputs]
                made.heads = [head for head, *_ in heads]
                made.site.squash = made.heads[0].squash if heads else ""
                self.modes.pass_ended(made, outputs)
                for weight, live in made.weights.items():
                    made.learner.weights[weight] = None
                    if weight.first is None:
                        weight.first = sample(made.learner.framework.array(live))
        return heads

    def operation(self, framework: Framework, squash: str, inputs: list[Live], output: Live) -> None:
        """Any operation while `is_close`. `squash` names it if it is a softmax or a sigmoid."""
        if squash:
            seen = self.evidence.squashes_after if self.current is None else self.evidence.squashes_inside
            seen.append(Squash(squash, framework.array(inputs[0]), framework.array(output), inputs[0]))
        if self.current is None:
            self.evidence.operands.extend((framework, each) for each in inputs)
            return
        for call in self.current.dropouts:
            if any(call.unused is each for each in inputs):
                call.unused = None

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
        if not self.pace.wants_update:
            return {}
        return {weight: live for each in self.pending if each.close for weight, live in each.weights.items()}

    def backward_ended(self, now: dict[Weight, Array], held: dict[Weight, Array], unreduced: bool = False) -> None:
        """The gradients that the weights have now, and those that they held before, to which it added."""
        self.backward_passes += 1
        self.pace.unapplied += 1
        for key in (None, *(weight.identity for weight in now)):  # clipping before a backward pass misses its gradients
            self.judge.clips.pop(key, None)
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
        self.judge.clips |= dict.fromkeys(clip.weights or [None], clip)

    # An update.

    def update_begins(self, live: Any) -> bool:
        """Whether to look closely."""
        optimizer = self.known.optimizer(live)
        if self.cut:
            self.refuse_past_the_limit(optimizer.learners)
        return self.pace.looks_at_update(optimizer)

    def refuse_past_the_limit(self, learners: list[Learner]) -> None:
        """A loop that could not be ended has come round again."""
        if any(self.cut[learner, places.route()] for learner in learners):
            raise Ended

    def update_ended(
        self, live: Any, groups: Callable[[], list[Group] | None], weights: Iterable[Live], changes: list[Change] | None
    ) -> None:
        """The groups and the weights are read only if they are needed."""
        optimizer = self.known.optimizer(live)
        if changes is not None or not optimizer.updates:
            own = set(map(self.known.weights.get, weights))
            optimizer.learners = [each for each in self.known.learners if not own.isdisjoint(each.weights)]
        if changes is not None:
            with self.guarded():
                self.judge.update(optimizer, changes, self.backwards, self.backward_passes, self.pace.steps + 1)
        else:
            self.judge.updated_weights = []  # this update may have moved them too
        optimizer.updates += 1
        optimizer.mark, optimizer.was_close = self.backward_passes, changes is not None
        self.pace.updated(optimizer.was_close)
        learners = [learner for learner in optimizer.learners if learner.passed]
        for learner in learners:
            learner.updates += 1
            learner.passed = False
        for learner in optimizer.learners:  # also those whose update another optimizer has counted
            if learner.updates:
                number = learner.updates - 1
                if optimizer not in learner.stints:
                    learner.stints[optimizer] = Stint(number)
                learner.stints[optimizer].updated(number, groups, changes or [])
        if self.pending:
            with self.guarded():
                self.resolve(learners)
        if optimizer.was_close and not any(each.close for each in self.pending):
            self.evidence.forget()
        self.pace.close_step_ends()
        if not self.pace.burst and not self.pending:
            self.backwards.clear()
        self.pace.sample_if_due()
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
            is_open = each.site.differentiable and each.learner not in updated and self.pace.steps - each.step < 12
            if is_open and not final:
                waiting.append(each)
            elif not each.reached:
                rows.scored(each, self.pending, final)
        self.pending = waiting

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A fault of ours must not end the user's training, nor pass for a proof."""
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            self.findings.gap("job", f"dropbench could not follow a step ({type(error).__name__}: {brief(error)})")
