"""Scoring a network, or a stack, in inference mode."""

import math
from collections.abc import Iterator

import numpy as np

from dropbench.adapter import Adapter
from dropbench.errors import JobError
from dropbench.execution.job import Host
from dropbench.network import Array
from dropbench.network.losses import predictions, row_losses
from dropbench.study.feed import CHUNK_VALUES, Feed, padded

CURVE_COLUMNS = ("train_loss", "train_accuracy", "test_loss", "test_accuracy")


class Evaluation:
    """Each model's training rows and then its test rows, a piece at a time, so that many classes need little memory."""

    def __init__(self, host: Host, feed: Feed, train: list[Array], test: list[Array]) -> None:
        self.host, self.feed = host, feed
        (train_rows, in_train), (test_rows, in_test) = padded(train), padded(test)
        self.rows, self.first_test = np.hstack([train_rows, test_rows]), train_rows.shape[1]
        self.counted = np.zeros((*self.rows.shape, 2), bool)  # as a training row, and as a test row
        self.counted[:, : self.first_test, 0], self.counted[:, self.first_test :, 1] = in_train, in_test
        self.sizes = self.counted.sum(1, keepdims=True)
        small = self.rows.size * feed.model.inputs <= 10 * CHUNK_VALUES
        self.kept = list(self._pieces()) if small else None

    def measure(self, network: Adapter) -> tuple[Array, list[Array]]:
        """CURVE_COLUMNS for each model, and each piece's predictions."""
        task, sums, predicted = self.feed.data.task, np.zeros((len(self.rows), 2, 2)), []
        for x, y, counted in self.kept or self._pieces():
            self.host.tick(None)
            scores = network.predict(x).reshape(*y.shape[:2], -1)
            if not np.isfinite(scores).all():
                raise JobError("the loss turned NaN or infinite; lower the learning rate, or scale the data")
            predicted.append(np.array(predictions(task, scores)))
            right = predicted[-1] == y.reshape(y.shape[:2])
            sums[:, :1] += row_losses(task, scores, y)[:, None] @ counted
            sums[:, 1:] += np.nan if task == "regression" else right[:, None] @ counted
        return (sums / self.sizes).swapaxes(1, 2).reshape(-1, 4), predicted

    def _pieces(self) -> Iterator[tuple[Array, Array, Array]]:
        at_once = max(32, CHUNK_VALUES // 2 // (len(self.rows) * max(self.feed.model.widths)))
        pieces = math.ceil(self.rows.shape[1] / at_once)
        for rows, counted in zip(*(np.array_split(each, pieces, 1) for each in (self.rows, self.counted)), strict=True):
            y = self.feed.targets(rows)
            yield self.feed.inputs(rows), y if len(rows) > 1 else y[None], counted.astype(float)
