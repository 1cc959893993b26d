"""The job that trains one model or one stack, and scores it."""

import platform
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from dropbench.adapter import Adapter
from dropbench.execution.job import Host, Job
from dropbench.frozen import Frozen
from dropbench.jobs.evaluation import CURVE_COLUMNS, Evaluation
from dropbench.jobs.verification.inference import ScoredRows
from dropbench.jobs.verification.job import check_scored, check_trained
from dropbench.judge.findings import Check
from dropbench.network import Array, Model, Weights, copied
from dropbench.study.data import Dataset
from dropbench.study.experiment import Recipe
from dropbench.study.feed import Feed, Member, Stream, generator, padded
from dropbench.study.metrics import auc_rows, best_threshold, log_probabilities

CURVE_ROWS = (2_000, 10_000)  # training and test rows scored after each epoch; final scores use them all
STOPPING_CURVE_ROWS = (200, 2_000)  # beside the validation rows, which are all scored
THRESHOLD_ROWS = 50_000
EXAMPLES = 16


def sample(rows: Array, most: int, seed: int) -> Array:
    return rows if len(rows) <= most else np.sort(generator(seed, Stream.CHECKS).choice(rows, most, replace=False))


class Trained(Frozen):
    """As it is stored. Arrays have a leading axis of models, which in `curves` follows the epochs.

    With validation rows, all but `curves` and `unstopped` is of each model at its best epoch.
    """

    model: Model
    members: list[dict[str, Any]]  # each model's place, and CURVE_COLUMNS over all its rows
    tested: Array  # row numbers
    predicted: Array
    by_row: dict[str, Array]  # scores that need more than the predicted class
    unstopped: dict[str, Array]  # `predicted` and `by_row` after the last epoch
    curves: Array
    weights: Weights
    scaling: dict[str, Array]
    misread: dict[str, Array]
    seconds: float
    host: str
    checks: list[Check]


class Tested(NamedTuple):
    summaries: Array  # CURVE_COLUMNS
    predicted: Array
    by_row: dict[str, Array]
    thresholds: Array
    checks: list[Check]


class BestEpochs:
    """Each model's weights at the epoch with its least validation loss."""

    def __init__(self, feed: Feed) -> None:
        self.feed, self.weights = feed, copied(feed.first_weights)
        self.losses, self.epochs = np.full(len(feed.members), np.inf), np.zeros(len(feed.members), int)

    def note(self, epoch: int, losses: Array, network: Adapter) -> None:
        if (better := losses < self.losses).any():
            self.losses[better], self.epochs[better] = losses[better], epoch
            place = better if len(better) > 1 else ...
            for name, array in network.weights().items():
                self.weights[name][place] = np.asarray(array)[place]

    def network(self, adapter: type[Adapter]) -> Adapter:
        # The same seed would rewind a global generator, to masks that the weights have learned from.
        return adapter(self.feed.model, copied(self.weights), self.feed.mask_seed ^ 3)


class Train(Job[Trained]):
    recipe: Recipe
    members: list[Member]
    seed: int
    validation: list[Array] = Field(default_factory=list)  # for each model, the rows that say when to stop
    by_row: bool = False  # whether log-loss and ROC AUC are wanted
    fit_threshold: bool = False

    def run(self, host: Host) -> Trained:
        data, members = host.data, self.members
        feed = Feed(self.recipe, data, members, self.seed)
        network, best = feed.network(host.adapter), BestEpochs(feed) if self.validation else None
        curves, seconds, scored = self._train(host, feed, network, best)
        tested = self._test(host, feed, network, scored)
        checks = tested.checks
        entries: list[dict[str, Any]] = [{} for _ in members]
        unstopped, final = {}, network.weights()
        if best:
            stopped, final = best.network(host.adapter), best.weights
            unstopped = tested.by_row | {"predicted": tested.predicted}
            tested = self._test(host, feed, stopped, ScoredRows(feed.model, final))
            checks += tested.checks
            entries = [{"best_epoch": epoch} for epoch in best.epochs.tolist()]
        for entry, member, summary, threshold in zip(
            entries, members, tested.summaries, tested.thresholds.tolist(), strict=True
        ):
            entry |= _entry(data, member, summary) | {"threshold": threshold}
        weights = {name: np.array(array).reshape(-1, *feed.model.shapes[name]) for name, array in final.items()}
        checks += check_trained(host, network, feed)
        return Trained(
            model=feed.model,
            members=entries,
            tested=padded([member.test for member in members])[0].astype(np.int32),
            predicted=tested.predicted,
            by_row=tested.by_row,
            unstopped=unstopped,
            curves=curves,
            weights=weights,
            scaling=feed.scaling,
            misread=_misread(data, members[0].test, tested.predicted[0]),
            seconds=seconds,
            host=platform.node(),
            checks=checks,
        )

    @property
    def _parts(self) -> tuple[list[Array], list[Array]]:
        return [member.train for member in self.members], [member.test for member in self.members]

    def _train(
        self, host: Host, feed: Feed, network: Adapter, best: BestEpochs | None
    ) -> tuple[Array, float, ScoredRows]:
        """The curves, the seconds that training took, and the predictions of the curves' last point."""
        sizes = STOPPING_CURVE_ROWS if best else CURVE_ROWS
        parts = [
            [sample(rows, most, self.seed) for rows in part] for part, most in zip(self._parts, sizes, strict=True)
        ]
        watched = Evaluation(host, feed, *parts, self.validation) if best else Evaluation(host, feed, *parts)
        seconds, curves = 0.0, []
        for epoch, chunks in enumerate(feed.epochs(), start=1):
            for batches in chunks:
                start = perf_counter()
                network.train(batches)
                seconds += perf_counter() - start
                host.tick(epoch / self.recipe.training.epochs)
            if epoch == self.recipe.training.epochs:
                watched.audit = scored = ScoredRows(feed.model, network.weights())
            curve, of_validation = np.hsplit(watched.measure(network)[0], [len(CURVE_COLUMNS)])
            curves.append(curve.astype(np.float32))
            if best:
                best.note(epoch, of_validation[:, 0], network)
        return np.stack(curves), seconds, scored

    def _test(self, host: Host, feed: Feed, network: Adapter, scored: ScoredRows) -> Tested:
        train, test = self._parts
        thresholds = self._thresholds(host, feed, network) if self.fit_threshold else None
        final = Evaluation(host, feed, train, test, audit=scored)
        summaries, pieces = final.measure(network, thresholds)
        predicted = np.hstack(pieces)[:, final.starts[1] :]
        if "y_shift" in feed.scaling:
            predicted = predicted / feed.scaling["y_scale"] + feed.scaling["y_shift"]
        by_row = _by_row(feed, Evaluation(host, feed, test, audit=scored).scores(network)) if self.by_row else {}
        predicted = predicted.astype(np.int16 if feed.data.classes else float)
        thresholds = np.zeros(len(test)) if thresholds is None else thresholds
        return Tested(summaries, predicted, by_row, thresholds, check_scored(host, network, feed.model, scored))

    def _thresholds(self, host: Host, feed: Feed, network: Adapter) -> Array:
        known = self._parts[0]
        if self.validation:
            known = list(map(np.union1d, known, self.validation))
        known = [sample(rows, THRESHOLD_ROWS, self.seed) for rows in known]
        pairs = zip(known, Evaluation(host, feed, known).scores(network), strict=True)
        return np.array([best_threshold(feed.data.y[rows], scores[: len(rows), 0]) for rows, scores in pairs])


def _by_row(feed: Feed, scores: Array) -> dict[str, Array]:
    """Higher is better in each. `guess` is the log-loss of giving each class its share of the training rows."""
    data = feed.data
    found = {name: np.zeros(scores.shape[:2], np.float32) for name in ("log_loss", "roc_auc", "guess")}
    for index, member in enumerate(feed.members):
        y, own = data.y[member.test], scores[index, : len(member.test)]
        counts = np.bincount(data.y[member.train], minlength=len(data.classes)) + 0.5
        found["log_loss"][index, : len(y)] = log_probabilities(data.task, own)[np.arange(len(y)), y]
        found["roc_auc"][index, : len(y)] = auc_rows(data.task, y, own)
        found["guess"][index, : len(y)] = np.log(counts / counts.sum())[y]
    return found


def _entry(data: Dataset, member: Member, summary: Array) -> dict[str, Any]:
    y = data.y[member.train]
    trivial = np.bincount(y).argmax() if data.classes else y.mean(0)  # a guess from the training targets alone
    facts = {"repeat": member.repeat, "fold": member.fold, "test_rows": len(member.test), "trivial": trivial.tolist()}
    return facts | dict(zip(CURVE_COLUMNS, summary.tolist(), strict=True))


def _misread(data: Dataset, rows: Array, predicted: Array) -> dict[str, Array]:
    if data.image_shape is None:
        return {}
    wrong = np.flatnonzero(predicted[: len(rows)] != data.y[rows])[:EXAMPLES]
    images = data.x[rows[wrong]].reshape(-1, *data.image_shape)
    return {"images": images, "true": data.y[rows[wrong]], "predicted": predicted[wrong]}
