"""Scoring a network, or a stack, in inference mode."""

import math
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from dropbench.adapter import Adapter
from dropbench.errors import JobError
from dropbench.execution.job import Host
from dropbench.jobs.verification.inference import ScoredRows
from dropbench.network import Array
from dropbench.network.losses import predictions, row_losses
from dropbench.study.feed import CHUNK_VALUES, Feed, padded

CURVE_COLUMNS = ("train_loss", "train_accuracy", "test_loss", "test_accuracy")


class Evaluation:
    """Parts of each model's rows, one after another. It goes a piece at a time, so many classes need little memory."""

    def __init__(self, host: Host, feed: Feed, *parts: list[Array], audit: ScoredRows | None = None) -> None:
        self.host, self.feed, self.audit = host, feed, audit
        tables, real = zip(*map(padded, parts), strict=True)
        self.rows = np.hstack(tables)
        self.starts = [0, *accumulate(table.shape[1] for table in tables)]
        self.counted = np.zeros((*self.rows.shape, len(parts)), bool)  # in which part each row counts
        for part, own in enumerate(real):
            self.counted[:, self.starts[part] : self.starts[part + 1], part] = own
        self.sizes = self.counted.sum(1, keepdims=True)
        small = self.rows.size * feed.model.inputs <= 10 * CHUNK_VALUES
        self.kept = list(self._pieces()) if small else None

    def measure(self, network: Adapter, thresholds: Array | None = None) -> tuple[Array, list[Array]]:
        """For each model, each part's loss and accuracy; and each piece's predictions."""
        task, sums, predicted = self.feed.data.task, np.zeros((len(self.rows), 2, self.sizes.shape[-1])), []
        for scores, y, counted in self._scored(network):
            shifted = scores if thresholds is None else scores - thresholds[:, None, None]
            predicted.append(np.array(predictions(task, shifted)))
            sums[:, :1] += row_losses(task, scores, y)[:, None] @ counted
            if task == "regression":
                sums[:, 1:] = np.nan
            else:
                sums[:, 1:] += (predicted[-1] == y.reshape(y.shape[:2]))[:, None] @ counted
        return (sums / self.sizes).swapaxes(1, 2).reshape(len(self.rows), -1), predicted

    def scores(self, network: Adapter) -> Array:
        """The raw scores, of the shape (models, rows, outputs)."""
        return np.hstack([np.array(scores) for scores, _, _ in self._scored(network)])

    def _scored(self, network: Adapter) -> Iterator[tuple[Array, Array, Array]]:
        for x, y, counted in self.kept or self._pieces():
            self.host.tick(None)
            scores = network.predict(x).reshape(*y.shape[:2], -1)
            if not np.isfinite(scores).all():
                raise JobError("the loss turned NaN or infinite; lower the learning rate, or scale the data")
            if self.audit:
                self.audit.add(x, scores)
            yield scores, y, counted

    def _pieces(self) -> Iterator[tuple[Array, Array, Array]]:
        at_once = max(32, CHUNK_VALUES // (len(self.rows) * max(self.feed.model.widths)))
        pieces = math.ceil(self.rows.shape[1] / at_once)
        for rows, counted in zip(*(np.array_split(each, pieces, 1) for each in (self.rows, self.counted)), strict=True):
            y = self.feed.targets(rows)
            yield self.feed.inputs(rows), y if len(rows) > 1 else y[None], counted.astype(float)
