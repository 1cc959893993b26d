"""The job that trains one model or one stack, and scores it."""

import platform
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from dropbench.adapter import Adapter
from dropbench.checks.probe import check_trained
from dropbench.dataset import Dataset
from dropbench.errors import JobError
from dropbench.experiment import Recipe
from dropbench.feed import CHUNK_VALUES, Feed, Member, Stream, generator, padded
from dropbench.host import Host
from dropbench.reference.losses import row_losses
from dropbench.spec import Array, Task

CURVE_ROWS = (2_000, 10_000)  # training and test rows scored after each epoch; final scores use them all
CURVE_COLUMNS = ("train_loss", "train_accuracy", "test_loss", "test_accuracy")
EXAMPLES = 16


def predictions(task: Task, scores: Array) -> Array:
    return scores.argmax(-1) if task == "multiclass" else scores[..., 0] > 0 if task == "binary" else scores[..., 0]


class Evaluation:
    """Scores, in inference mode, each model's training rows and test rows."""

    def __init__(self, feed: Feed, train: list[Array], test: list[Array]) -> None:
        self.feed = feed
        (train_rows, in_train), (test_rows, in_test) = padded(train), padded(test)
        self.rows = np.hstack([train_rows, test_rows])
        self.first_test = train_rows.shape[1]
        self.shares = [real / real.sum(1, keepdims=True) for real in (in_train, in_test)]
        self.y = feed.targets(self.rows).reshape(*self.rows.shape, *(() if feed.data.task == "multiclass" else (1,)))
        small = self.rows.size * feed.model.inputs <= 10 * CHUNK_VALUES
        self.kept = list(self._inputs()) if small else None

    def scores(self, network: Adapter) -> Array:
        parts = [network.predict(x) for x in self.kept or self._inputs()]
        scores = np.concatenate(parts, axis=-2).reshape(*self.rows.shape, -1)
        if not np.isfinite(scores).all():
            raise JobError("the loss turned NaN or infinite; lower the learning rate, or scale the data")
        return scores

    def summary(self, scores: Array) -> Array:
        """CURVE_COLUMNS for each model, from scores of shape (..., models, rows, outputs)."""
        task = self.feed.data.task
        losses = row_losses(task, scores, self.y)
        right = predictions(task, scores) == self.y.reshape(self.rows.shape)
        measures = (losses, right * np.nan if task == "regression" else right)
        parts = zip((slice(self.first_test), slice(self.first_test, None)), self.shares, strict=True)
        return np.stack([(each[..., part] * share).sum(-1) for part, share in parts for each in measures], axis=-1)

    def _inputs(self) -> Iterator[Array]:
        at_once = max(32, CHUNK_VALUES // 2 // (len(self.rows) * max(self.feed.model.widths)))
        pieces = -(-self.rows.shape[1] // at_once)
        return map(self.feed.inputs, np.array_split(self.rows, pieces, axis=1))


def _sample(rows: Array, most: int, seed: int) -> Array:
    return rows if len(rows) <= most else np.sort(generator(seed, Stream.CHECKS).choice(rows, most, replace=False))


def train(host: Host, data: Dataset, recipe: Recipe, members: list[Member], seed: int) -> dict[str, Any]:
    feed = Feed(recipe, data, members, seed)
    network = host.adapter(feed.model, feed.first_weights(), feed.mask_seed)
    watched = Evaluation(
        feed,
        [_sample(member.train, CURVE_ROWS[0], seed) for member in members],
        [_sample(member.test, CURVE_ROWS[1], seed) for member in members],
    )
    seconds, pending, curves = 0.0, [], []
    for epoch, chunks in enumerate(feed.epochs(), start=1):
        for batches in chunks:
            start = perf_counter()
            network.train(batches)
            seconds += perf_counter() - start
            host.tick(epoch / recipe.training.epochs)
        pending.append(watched.scores(network))
        # Scoring many epochs at once costs little more than scoring one.
        if len(pending) * pending[0].size > 100_000 or epoch == recipe.training.epochs:
            curves.append(watched.summary(np.stack(pending)).astype(np.float32))
            pending.clear()

    final = Evaluation(feed, [member.train for member in members], [member.test for member in members])
    scores = final.scores(network)
    predicted = predictions(data.task, scores)[:, final.first_test :]
    if "y_shift" in feed.scaling:
        predicted = predicted / feed.scaling["y_scale"] + feed.scaling["y_shift"]
    weights = {name: np.array(array).reshape(-1, *feed.model.shapes[name]) for name, array in network.weights().items()}
    return {
        "model": feed.model.model_dump(),
        "members": [
            {
                "repeat": member.repeat,
                "fold": member.fold,
                "test_rows": len(member.test),
                "trivial": _trivial(data, member),
            }
            | dict(zip(CURVE_COLUMNS, summary.tolist(), strict=True))
            for member, summary in zip(members, final.summary(scores), strict=True)
        ],
        "tested": final.rows[:, final.first_test :].astype(np.int32),
        "predicted": predicted.astype(np.int16) if data.classes else predicted.astype(float),
        "curves": np.concatenate(curves),
        "weights": weights,
        "scaling": feed.scaling,
        "misread": _misread(data, members[0].test, predicted[0]),
        "seconds": seconds,
        "host": platform.node(),
        "checks": check_trained(host, network, feed),
    }


def _trivial(data: Dataset, member: Member) -> float:
    """The prediction of a model that has seen only the training targets."""
    y = data.y[member.train]
    return float(np.bincount(y).argmax() if data.classes else y.mean())


def _misread(data: Dataset, rows: Array, predicted: Array) -> dict[str, Array]:
    if data.image_shape is None:
        return {}
    wrong = np.flatnonzero(predicted[: len(rows)] != data.y[rows])[:EXAMPLES]
    images = data.x[rows[wrong]].reshape(-1, *data.image_shape)
    return {"images": images, "true": data.y[rows[wrong]], "predicted": predicted[wrong]}
