"""Statistical tests of what a framework's random layers drew. Shadowing alone accepts any draw."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from dropbench.judge.findings import Check, judged, skipped
from dropbench.network import Array, Model
from dropbench.network.operations.noise import Event

FALSE_ALARM = 1e-9  # of one check, so that a run of 100,000 checks stays under 1 in 10,000
ENOUGH = 300_000  # draws that show a rate off by 0.01, at any rate, in 999 runs of 1,000 or more
FEWEST = ENOUGH // 25  # and one off by 0.05. With fewer, the check is too weak to count.
MOST_ROWS, MOST_UNITS = 128, 512  # of a mask, in the tests of one against another
MOST_STEPS, REMEMBERED = 100_000, 256  # steps, and the first draws of each, that are kept for the whole run
MOST_PAIRED = 12  # each layer is held against this many before it
USUAL_TESTS = 10**7  # more than a run makes, to say beforehand what would show
REPEATS = "reuses a mask from one step to another", "masks_repeat"
AXES = (
    REPEATS,
    ("gives stacked models the same mask", "masks_shared_by_models"),
    ("gives rows of a batch the same mask", "masks_shared_by_rows"),
    ("drops units in a pattern, not independently", "masks_in_a_pattern"),
)
UNEVEN = "drops some rows or units more than others", "masks_uneven"
SAME_IN_LAYERS = "gives two layers the same mask", "masks_shared_by_layers"
Dependence = tuple[Array, str, tuple[str, str]]  # scores, where, and the cause with its identifier


def surprise(dropped: Array | int, drawn: Array | int, rate: float) -> Array:
    """A z-score from Chernoff's bound: chance reaches z with a probability of at most 2 exp(-z² / 2), at any size."""
    counts = np.array([dropped, np.subtract(drawn, dropped)], dtype=float)
    expected = np.multiply.outer([rate, 1 - rate], drawn)
    divergence = (counts * np.log(np.maximum(counts, 1e-30) / np.maximum(expected, 1e-30))).sum(0)
    return np.sqrt(2 * np.maximum(divergence, 0))


def surprise_limit(tests: int) -> float:
    return float(np.sqrt(2 * np.log(2 * max(1, tests) / FALSE_ALARM)))


def read_events(model: Model, x: Array, outputs: list[Array]) -> dict[int, list[Event]]:
    """What each random layer drew, with the axes models, rows and units."""
    found, values, stack = {}, model.values(x, outputs), x.ndim - 2

    def as_table(array: Array) -> Array:
        return array.reshape(int(np.prod(array.shape[:stack])), array.shape[stack], -1)

    for index, layer in model.noise.items():
        given, output = values[model.sources[index][0]], values[index]
        if layer.is_random and given is not None and output is not None and given.shape == output.shape:
            events = layer.events(model.row_shapes[index], given, output)
            found[index] = [
                each._replace(happened=as_table(each.happened), known=as_table(each.known)) for each in events
            ]
    return found


class Overlap(NamedTuple):
    """Of the draws that happened in one mask: how many also happened in another, and how many could be seen there."""

    both: int = 0
    seen: int = 0

    def plus(self, earlier: Array, later: Event) -> "Overlap":
        both, seen = (np.count_nonzero(earlier & each) for each in (later.happened, later.known))
        return Overlap(self.both + both, self.seen + seen)

    def could_show_a_copy(self, chance: float) -> bool:
        return bool(surprise(self.seen, self.seen, chance) > surprise_limit(USUAL_TESTS))


class Draws:
    """One layer's."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.kinds: list[tuple[str, float]] = []  # what each event is, and its chance
        self.counts: list[list[tuple[int, int]]] = []  # for each step and event: how often, out of how many
        self.window: list[Event] = []
        self.remembered: list[Array] = []
        self.last: Array | None = None
        self.successive = Overlap()  # of each whole mask with the next

    @property
    def drawn(self) -> int:
        return sum(step[0][1] for step in self.counts)

    @property
    def share(self) -> float:
        return sum(step[0][0] for step in self.counts) / max(1, self.drawn)

    def has(self, draws: int) -> bool:
        """Whether there are that many, and enough of them in successive steps to show a mask that is used again."""
        return self.drawn >= draws and self.successive.could_show_a_copy(self.kinds[0][1])

    def add(self, events: list[Event], in_window: bool) -> None:
        self.kinds, first = [(each.what, each.chance) for each in events], events[0]
        self.counts.append([(np.count_nonzero(each.happened), np.count_nonzero(each.known)) for each in events])
        if self.last is not None and self.last.shape == first.happened.shape:
            self.successive = self.successive.plus(self.last, first)
        self.last = first.happened
        if in_window:
            self.window.append(first)
        if in_window and len(self.remembered) < MOST_STEPS:
            beginning = np.array([first.happened.ravel()[:REMEMBERED], first.known.ravel()[:REMEMBERED]])
            self.remembered.append(np.pad(beginning, [(0, 0), (0, REMEMBERED - beginning.shape[1])]))

    def rate_checks(self, subject: str, layers: int) -> Iterator[tuple[float, Check]]:
        """For each event, the worst share over the whole run, each of its thirds and each step."""
        for (what, chance), steps in zip(self.kinds, np.swapaxes(self.counts, 0, 1), strict=True):
            spans = np.vstack([steps.sum(0), *(part.sum(0) for part in np.array_split(steps, 3)), steps])
            ratios = surprise(spans[:, 0], spans[:, 1], chance) / surprise_limit(len(spans) * layers * len(self.kinds))
            only_a_part_fails = ratios[0] <= 1 < ratios.max()
            shown = ratios.argmax() if only_a_part_fails else 0
            ratio, (happened, drawn) = ratios[shown], spans[shown]
            share = happened / max(1, drawn)
            off = abs(share - chance)
            limit = off / ratio if ratio > 0.01 else surprise_limit(1) * np.sqrt(chance * (1 - chance) / max(1, drawn))
            cause = f"{subject} {what} {share:.2%} of {drawn:,} values where the rate is {chance:.3g}"
            fix = "draw each value with the spec's probability or spread"
            yield ratio, judged("mask_rate", off, limit, cause, fix, "wrong_draw_rate", where=self.where)

    def in_window(self) -> Iterator[Dependence]:
        """Each test asks whether values are dropped as often as usual where some others were dropped."""
        happened, known = (_aligned([getattr(each, part) for each in self.window]) for part in ("happened", "known"))
        share = float(happened.sum(dtype=float) / max(1, known.sum(dtype=float)))
        for axis, cause in enumerate(AXES):
            lines, seen = (np.moveaxis(each, axis, 0).reshape(each.shape[axis], -1) for each in (happened, known))
            both, drawn = lines @ lines.T, lines @ seen.T
            pairs = np.triu_indices(len(lines), 1)
            yield surprise(both[pairs], drawn[pairs], share), self.where, cause
            yield surprise(np.trace(both, 1, dtype=float), np.trace(drawn, 1, dtype=float), share), self.where, cause
            if axis > 1:
                yield surprise(lines.sum(1), seen.sum(1), share), self.where, UNEVEN

    def over_the_run(self) -> Iterator[Dependence]:
        """Each step against the next in full, and against the one at every distance in its first draws."""
        yield surprise(*self.successive, self.share), self.where, REPEATS
        if (steps := len(self.remembered)) > 1:
            sums = np.zeros((2, steps + 1), complex)
            for happened, known in np.transpose(self.remembered, (2, 1, 0)):
                spectra = np.fft.rfft([happened, known], 2 * steps)
                sums += spectra[0].conj() * spectra
            both, seen = np.fft.irfft(sums)[:, 1:steps].round().clip(0)
            yield surprise(both, seen, self.share), self.where, REPEATS


class MaskAudit:
    """Collects the draws of a run, and tests their rate and their independence."""

    def __init__(self, model: Model, subject: str = "this adapter") -> None:
        self.model, self.subject = model, subject
        self.layers = {index: Draws(model.describe(index)) for index, each in model.noise.items() if each.is_random}
        self.alone: dict[int, Draws] = {}  # of a layer that was also run by itself, as it draws too little in its place
        self.tests = 0
        self.worst: tuple[float, str, tuple[str, str]] = (0.0, "", REPEATS)

    def lacking(self, draws: int = ENOUGH) -> list[int]:
        """The layers that have fewer draws."""
        return [i for i, own in self.layers.items() if not own.has(draws) and not self.alone.get(i, own).has(draws)]

    def lacking_in_place(self) -> list[int]:
        """The layers whose masks show in their place, but too seldom. A test alone cannot speak for that place."""
        return [index for index, own in self.layers.items() if own.drawn and not own.has(FEWEST)]

    def add(self, x: Array, outputs: list[Array], in_window: bool = True) -> None:
        """Outside the window, which costs more, a step's masks are only counted and held against the step before."""
        for index, events in read_events(self.model, x, outputs).items():
            self.layers[index].add(events, in_window)

    def add_alone(self, index: int, events: list[Event]) -> None:
        self.alone.setdefault(index, Draws(self.layers[index].where)).add(events, in_window=True)

    def close_window(self) -> None:
        """Test the masks added since the last call against one another."""
        filled = [own for own in self._all() if own.window]
        for own in filled:
            self._note(own.in_window())
        self._note(self._between_layers())
        for own in filled:
            own.window.clear()

    def checks(self) -> list[Check]:
        if not self.layers:
            return []
        self.close_window()
        if self.worst[0] <= surprise_limit(self.tests):  # any dependence within a mask would show in these too
            for own in self._all():
                self._note(own.over_the_run())
        score, where, (does, cause_id) = self.worst
        fix = "draw a new, independent mask for every value at every step, and seed the generator once"
        cause = f"{self.subject} {does}", fix, cause_id
        found = [self.rate_check(), judged("mask_freshness", score, surprise_limit(self.tests), *cause, where=where)]
        if lacking := self.lacking(FEWEST) or self.lacking_in_place():
            own = self.layers[lacking[0]]
            why = f"{own.where} showed {own.drawn:,} draws, too few to test"
            return [each if each.status == "fail" else skipped(each.check, why, "too_weak") for each in found]
        return found

    def rate_check(self) -> Check:
        found = [pair for own in self._all() if own.counts for pair in own.rate_checks(self.subject, len(self.layers))]
        return max(found, key=lambda pair: pair[0])[1] if found else skipped("mask_rate", "no draw could be seen")

    def _all(self) -> list[Draws]:
        return [*self.layers.values(), *self.alone.values()]

    def _note(self, dependences: Iterator[Dependence]) -> None:
        for scores, where, cause in dependences:
            self.tests += scores.size
            # Of equal scores the first stays, as a mask that repeats in one way tends to repeat in others.
            if scores.size and scores.max() > self.worst[0]:
                self.worst = float(scores.max()), where, cause

    def _between_layers(self) -> Iterator[Dependence]:
        filled = [own for own in self.layers.values() if own.window]
        for (early, first), (late, second) in combinations(enumerate(filled), 2):
            if late - early <= MOST_PAIRED:
                steps = zip(first.window, second.window, strict=False)
                both, drawn = np.sum([_overlaps(one.happened, other) for one, other in steps], axis=0).T
                yield surprise(both, drawn, second.share), f"{first.where} and {second.where}", SAME_IN_LAYERS


def _aligned(masks: list[Array]) -> Array:
    """Masks as one array of steps, models, rows and units. A short batch is filled with zeros."""
    masks = [mask[:, :MOST_ROWS, :MOST_UNITS] for mask in masks]
    table = np.zeros((len(masks), *np.max([mask.shape for mask in masks], axis=0)), np.float32)
    for line, mask in zip(table, masks, strict=True):
        line[:, : mask.shape[1]] = mask
    return table


def _overlaps(earlier: Array, later: Event) -> list[Overlap]:
    """With two layers' masks lined up in memory, and by position."""
    size, corner = min(earlier.size, later.known.size), tuple(map(slice, np.minimum(earlier.shape, later.known.shape)))
    found = []
    for part in (lambda mask: mask.ravel()[:size], lambda mask: mask[corner]):
        found.append(
            Overlap().plus(part(earlier), later._replace(happened=part(later.happened), known=part(later.known)))
        )
    return found
