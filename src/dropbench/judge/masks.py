"""Statistical tests of the masks that a framework drew. Shadowing alone accepts any mask."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from dropbench.judge.findings import Check, judged, layer_name, skipped
from dropbench.network import Array, Dropout, Model
from dropbench.network.rounding import TINY

FALSE_ALARM = 1e-9  # of one check, so that a run of 100,000 checks stays under 1 in 10,000
ENOUGH = 300_000  # draws that show a rate off by 0.01, at any rate, in 999 runs of 1,000 or more
MOST_ROWS, MOST_UNITS = 128, 512  # of a mask, in the tests of independence
AXES = {
    "step": "reuses a mask from one step to another",
    "stacked model": "gives stacked models the same mask",
    "row": "gives rows of a batch the same mask",
    "unit": "drops units in a pattern, not independently",
}
Mask = tuple[Array, Array]  # which values were dropped, and which could be seen


def read_mask(layer: Dropout, x: Array, output: Array) -> tuple[Array, Array]:
    """Which values were kept, and which are known. Only a non-zero input shows its mask."""
    known = np.abs(x) > TINY
    kept = known & (output != 0)
    if layer.shared_along is None:
        return kept, known
    axis = -2 if layer.shared_along == "batch" else -1
    return kept.any(axis, keepdims=True), known.any(axis, keepdims=True)


def surprise(dropped: Array, drawn: Array, rate: float) -> Array:
    """A z-score from Chernoff's bound: chance reaches z with a probability of at most 2 exp(-z² / 2), at any size."""
    counts = np.array([dropped, np.subtract(drawn, dropped)], dtype=float)
    expected = np.multiply.outer([rate, 1 - rate], drawn)
    divergence = (counts * np.log(np.maximum(counts, 1e-30) / np.maximum(expected, 1e-30))).sum(0)
    return np.sqrt(2 * np.maximum(divergence, 0))


def surprise_limit(tests: int) -> float:
    return float(np.sqrt(2 * np.log(2 * max(1, tests) / FALSE_ALARM)))


def random_layers(model: Model) -> dict[int, Dropout]:
    """The dropout layers that leave something to chance."""
    return {i: layer for i, layer in enumerate(model.layers) if isinstance(layer, Dropout) and 0 < layer.rate < 1}


def read_masks(model: Model, x: Array, outputs: list[Array]) -> dict[int, Mask]:
    """The mask of each random layer, with the axes models, rows and units."""
    masks, values = {}, [x, *outputs]
    for index, layer in random_layers(model).items():
        given, output = values[index : index + 2]
        if given.shape == output.shape:
            kept, known = (each.reshape(-1, *each.shape[-2:]) for each in read_mask(layer, given, output))
            masks[index] = known & ~kept, known
    return masks


class MaskAudit:
    """Collects the masks of a run, and tests their rate and their independence."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.rates = {index: layer.rate for index, layer in random_layers(model).items()}
        self.counts: dict[int, list[tuple[int, int]]] = {index: [] for index in self.rates}
        self.window: dict[int, list[Mask]] = defaultdict(list)
        self.tests = 0
        self.worst = (0.0, "", "")

    def drawn(self, index: int) -> int:
        return sum(drawn for _, drawn in self.counts[index])

    def add(self, x: Array, outputs: list[Array], count_only: bool = False) -> None:
        for index, (dropped, known) in read_masks(self.model, x, outputs).items():
            self.counts[index].append((np.count_nonzero(dropped), np.count_nonzero(known)))
            if not count_only:
                self.window[index].append((dropped, known))

    def close_window(self) -> None:
        """Test the masks added since the last call against one another."""
        for scores, where, cause in self._dependences():
            self.tests += scores.size
            # Of equal scores the first stays, as a mask that repeats in one way tends to repeat in others.
            if scores.size and scores.max() > self.worst[0]:
                self.worst = float(scores.max()), where, cause
        self.window.clear()

    def checks(self) -> list[Check]:
        if not self.rates:
            return []
        self.close_window()
        if unseen := [index for index in self.rates if not self.drawn(index)]:
            cause = f"{layer_name(self.model, unseen[0])} had only zeros as input, so its masks could not be read"
            return [skipped(name, cause) for name in ("mask_rate", "mask_freshness")]
        score, where, cause = self.worst
        fix = "draw a new, independent mask for every value at every step, and seed the generator once"
        limit = surprise_limit(self.tests)
        return [self.rate_check(), judged("mask_freshness", score, limit, f"this adapter {cause}", fix, where=where)]

    def rate_check(self) -> Check:
        """The worst share, over the whole run, each of its thirds and each step."""
        found = []
        for index, rate in self.rates.items():
            steps = np.reshape(self.counts[index], (-1, 2))
            dropped, drawn = np.vstack([steps.sum(0), *(part.sum(0) for part in np.array_split(steps, 3)), steps]).T
            ratios = surprise(dropped, drawn, rate) / surprise_limit(len(drawn) * len(self.rates))
            worst = 0 if (ratios[0] > 1) == (ratios.max() > 1) else ratios.argmax()
            found.append((ratios[worst], index, dropped[worst] / max(1, drawn[worst]), drawn[worst]))
        ratio, index, share, drawn = max(found)
        rate, off = self.rates[index], abs(share - self.rates[index])
        limit = off / ratio if ratio > 0.01 else surprise_limit(1) * np.sqrt(rate * (1 - rate) / max(1, drawn))
        cause = f"this adapter drops {share:.2%} of {drawn:,} values where the rate is {rate:g}"
        fix = "drop each value with the spec's probability"
        return judged("mask_rate", off, limit, cause, fix, where=layer_name(self.model, index))

    def _dependences(self) -> Iterator[tuple[Array, str, str]]:
        """Each test asks whether values are dropped as often as usual where some others were dropped."""
        shares = {}
        for index, masks in self.window.items():
            dropped, known = (_aligned([mask[part] for mask in masks]) for part in (0, 1))
            share = shares[index] = float(dropped.sum(dtype=float) / max(1, known.sum(dtype=float)))
            where = layer_name(self.model, index)
            for axis, cause in enumerate(AXES.values()):
                lines, seen = (np.moveaxis(each, axis, 0).reshape(each.shape[axis], -1) for each in (dropped, known))
                both, drawn = lines @ lines.T, lines @ seen.T
                pairs = np.triu_indices(len(lines), 1)
                yield surprise(both[pairs], drawn[pairs], share), where, cause
                yield surprise(np.trace(both, 1, dtype=float), np.trace(drawn, 1, dtype=float), share), where, cause
                if axis > 1:
                    yield surprise(lines.sum(1), seen.sum(1), share), where, "drops some rows or units more than others"
        for first, second in combinations(self.window, 2):
            where = f"{layer_name(self.model, first)} and {layer_name(self.model, second)}"
            steps = zip(self.window[first], self.window[second], strict=False)
            both, drawn = np.sum([_overlap(one[0], *other) for one, other in steps], axis=0)
            yield surprise(both, drawn, shares[second]), where, "gives two layers the same mask"


def _aligned(masks: list[Array]) -> Array:
    """Masks as one array of steps, models, rows and units. A short batch is filled with zeros."""
    masks = [mask[:, :MOST_ROWS, :MOST_UNITS] for mask in masks]
    table = np.zeros((len(masks), *np.max([mask.shape for mask in masks], axis=0)), np.float32)
    for line, mask in zip(table, masks, strict=True):
        line[:, : mask.shape[1]] = mask
    return table


def _overlap(earlier: Array, dropped: Array, known: Array) -> Array:
    """Counts of dropped and of visible values under an earlier mask's drops, lined up in memory and by position."""
    size = min(earlier.size, known.size)
    corner = tuple(map(slice, np.minimum(earlier.shape, known.shape)))
    in_memory = [np.count_nonzero(earlier.ravel()[:size] & later.ravel()[:size]) for later in (dropped, known)]
    by_position = [np.count_nonzero(earlier[corner] & later[corner]) for later in (dropped, known)]
    return np.transpose([in_memory, by_position])
