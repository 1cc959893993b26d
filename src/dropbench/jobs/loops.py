"""The proof that a plain or compiled loop trains the spec's network: it must land where the checked adapter does."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dropbench.adapter import Adapter, Batch, each_step
from dropbench.network import Array, Model, Weights, copied, index_and_role
from dropbench.network.reference import Reference
from dropbench.network.rounding import EPSILON, TINY

STEPS = 2  # in each of two calls. Many more would let rounding grow until two correct loops part.
SHARE = 0.02  # of the distance that a weight moves, by which two loops may part
QUANTILE = 0.9  # of an array's values. Adam turns a gradient of rounding size into a whole step, of either sign.
NOISE = 1e-4  # a gradient below this share of the largest one is rounding, as for a bias before batch norm
ROWS = 8  # whose predictions are compared
PREDICTION_SHARE = 1e-3  # of the largest output


class Gap(NamedTuple):
    ratio: float  # over its limit; above 1 fails
    what: str  # completes "the plain loop ..."


class Trial(NamedTuple):
    """What both loops are given."""

    model: Model
    weights: Weights
    seed: int
    batches: Batch  # 2 * STEPS of them
    rows: Array | None  # to predict, unless inference is left untimed

    def begin(self, kind: type[Adapter]) -> Adapter:
        network = kind(self.model, copied(self.weights), self.seed)
        network.train(Batch(*(array[:STEPS].copy() for array in self.batches)))
        return network

    def finish(self, network: Adapter) -> Weights:
        """A prediction comes between the calls, as an evaluation would."""
        if self.rows is not None:
            network.predict(self.rows[:1].copy())
        network.train(Batch(*(array[STEPS:].copy() for array in self.batches)))
        return copied(network.weights())

    def expected(self, begun: Adapter) -> Weights:
        """Where the adapter lands, for those weights that rounding does not steer."""
        landed = self.finish(begun)
        gradients = begun.step(next(each_step(self.batches))).gradients
        sizes = {name: np.abs(gradient).max() for name, gradient in gradients.items()}
        noise = {name for name, size in sizes.items() if 0 < size < NOISE * max(sizes.values())}
        return {name: array for name, array in landed.items() if name not in noise}

    def _training_gap(self, expected: Weights, landed: Weights) -> Gap:
        gaps, could_fail = [], False
        for name, wanted in expected.items():
            moved = (wanted != self.weights[name]) | (landed[name] != self.weights[name])
            if not moved.any():
                continue
            parts = landed[name] - wanted, wanted - self.weights[name], wanted
            apart, distance, size = (float(np.quantile(np.abs(part[moved]), QUANTILE)) for part in parts)
            limit = SHARE * distance + 4 * STEPS * EPSILON * size + TINY
            could_fail = could_fail or limit < distance / 2
            index, role = index_and_role(name)
            what = f"leaves the {role} of {self.model.describe(index)} {apart:.2g} from where the checked steps do"
            gaps.append(Gap(apart / limit, f"{what}; the limit is {limit:.2g}"))
        worst = _worst(gaps)
        if not could_fail and worst.ratio <= 1:
            raise NotImplementedError("the first steps move no weight far enough to show that it trains")
        return worst

    def _inference_gaps(self, network: Adapter) -> Iterator[Gap]:
        if self.rows is None:
            return
        wanted = Reference(self.model).scores(self.rows[:ROWS].astype(float), copied(network.weights()))
        limit = PREDICTION_SHARE * np.abs(wanted).max() + TINY
        for x in (self.rows[:1], self.rows):
            got = np.asarray(network.predict(x.copy()))[:ROWS]
            apart = float(np.abs(got - wanted[: len(got)]).max())
            yield Gap(apart / limit, f"predicts {apart:.2g} from the reference; the limit is {limit:.2g}")

    def gap(self, expected: Weights, landed: Weights, network: Adapter) -> Gap:
        return _worst([self._training_gap(expected, landed), *self._inference_gaps(network)])


def _worst(gaps: list[Gap]) -> Gap:
    return max(gaps, key=lambda gap: np.nan_to_num(gap.ratio, nan=np.inf), default=Gap(0.0, ""))
