"""How closely to look at each step, so that the checks get their proof and the script keeps its speed."""

from time import perf_counter

from dropbench.scripts.inventory import Inventory
from dropbench.scripts.records import Look, Optimizer, Site

FIRST_STEPS, LATER_STEPS = 5, 2  # shadowed in a row
FREE_SECONDS, SHARE = 2.0, 0.01  # what the looks that no check depends on may cost: at once, and of the running time
GATHERING_SECONDS = 8.0  # of close looks, for labels that cannot be found in the batches
FREE_NEWCOMERS = 20  # sites and optimizers that get their first close looks whatever those cost
MOST_UNREACHED = 64  # close passes that may wait for one backward pass
MOST_BACKWARDS = 256  # that one update may add up


class Pace:
    def __init__(self, known: Inventory) -> None:
        self.known = known
        self.steps = 0  # the updates of all models
        self.unapplied = 0  # backward passes since the latest update
        self.burst = 0  # the coming updates that are to be shadowed
        self._stirs = self._new_optimizers = 0
        self._next_sample = 2 * FIRST_STEPS
        self._started, self._spent = perf_counter(), 0.0
        self._close_since: float | None = None

    @property
    def affordable(self) -> bool:
        return self._spent < FREE_SECONDS + SHARE * (perf_counter() - self._started)

    @property
    def in_close_step(self) -> bool:
        return self._close_since is not None

    @property
    def wants_update(self) -> bool:
        return bool(self.burst) or self.in_close_step

    def look(self, site: Site, size: int) -> Look:
        learner = site.learner
        if not site.close_looks:
            return Look.CLOSE
        if site.learns and self.unapplied > MOST_BACKWARDS:  # no optimizer seems to follow
            return Look.NONE
        if site.may_learn:
            wanted = self.burst or (size not in site.sizes and len(site.sizes) < 3)
            if (wanted or (learner.gathering and learner.label_index is None)) and site.unreached < MOST_UNREACHED:
                return Look.CLOSE
            return Look.NOTE if learner.noting else Look.NONE
        if site.run_step == self.steps:
            return Look.NOTE if site.run_passes > 0 else Look.NONE
        if site.runs < 2 or (site.runs.bit_count() == 1 and self.affordable):
            return Look.CLOSE
        return Look.NOTE if self.known.keep_rows else Look.NONE

    def looks_at_update(self, optimizer: Optimizer) -> bool:
        if optimizer.updates:
            return self.wants_update
        self._new_optimizers += 1
        return self._new_optimizers < FREE_NEWCOMERS or self.affordable or self.in_close_step

    def close_step_begins(self, site: Site) -> None:
        self._close_since = self._close_since or perf_counter()
        if not site.close_looks:
            is_free = self.affordable or len(self.known.sites) < FREE_NEWCOMERS
            self._shadow_next(FIRST_STEPS if is_free and not site.learner.updates else LATER_STEPS)

    def close_step_ends(self) -> None:
        if self._close_since is not None:
            self._spent += perf_counter() - self._close_since
            self._close_since = None
            if self._spent > GATHERING_SECONDS:
                for learner in self.known.learners:
                    learner.gathering &= learner.label_index is not None

    def updated(self, was_close: bool) -> None:
        self.steps, self.unapplied = self.steps + 1, 0
        self.burst = max(0, self.burst - was_close)

    def sample_if_due(self) -> None:
        """Later steps are sampled ever more thinly."""
        if self.steps >= self._next_sample:
            self._next_sample = int(1.5 * self.steps) + 8
            if self.affordable:
                self._shadow_next(LATER_STEPS)

    def stir(self) -> None:
        """An evaluation or a new seed may have changed how the model trains."""
        if self.steps:
            self._stirs += 1
            if self._stirs <= 3 or ((self._stirs < 16 or self._stirs.bit_count() == 1) and self.affordable):
                self._shadow_next(LATER_STEPS)

    def _shadow_next(self, steps: int) -> None:
        self.burst = max(self.burst, steps)
