"""The job that trains one model or one stack, and scores it."""

import platform
from time import perf_counter
from typing import Any

import numpy as np

from dropbench.execution.job import Host, Job
from dropbench.frozen import Frozen
from dropbench.jobs.evaluation import CURVE_COLUMNS, Evaluation
from dropbench.jobs.verification.job import check_trained
from dropbench.judge.findings import Check
from dropbench.network import Array, Model, Weights
from dropbench.study.data import Dataset
from dropbench.study.experiment import Recipe
from dropbench.study.feed import Feed, Member, Stream, generator

CURVE_ROWS = (2_000, 10_000)  # training and test rows scored after each epoch; final scores use them all
EXAMPLES = 16


def _sample(rows: Array, most: int, seed: int) -> Array:
    return rows if len(rows) <= most else np.sort(generator(seed, Stream.CHECKS).choice(rows, most, replace=False))


class Trained(Frozen):
    """As it is stored. Arrays have a leading axis of models, which in `curves` follows the epochs."""

    model: Model
    members: list[dict[str, Any]]  # each model's place, and CURVE_COLUMNS over all its rows
    tested: Array  # row numbers
    predicted: Array
    curves: Array
    weights: Weights
    scaling: dict[str, Array]
    misread: dict[str, Array]
    seconds: float
    host: str
    checks: list[Check]


class Train(Job[Trained]):
    recipe: Recipe
    members: list[Member]
    seed: int

    def run(self, host: Host) -> Trained:
        data, recipe, members, seed = host.data, self.recipe, self.members, self.seed
        feed = Feed(recipe, data, members, seed)
        network = feed.network(host.adapter)
        parts = [member.train for member in members], [member.test for member in members]
        samples = ([_sample(rows, most, seed) for rows in part] for part, most in zip(parts, CURVE_ROWS, strict=True))
        watched = Evaluation(host, feed, *samples)
        seconds, curves = 0.0, []
        for epoch, chunks in enumerate(feed.epochs(), start=1):
            for batches in chunks:
                start = perf_counter()
                network.train(batches)
                seconds += perf_counter() - start
                host.tick(epoch / recipe.training.epochs)
            curves.append(watched.measure(network)[0].astype(np.float32))

        final = Evaluation(host, feed, *parts)
        summaries, pieces = final.measure(network)
        predicted = np.hstack(pieces)[:, final.first_test :]
        if "y_shift" in feed.scaling:
            predicted = predicted / feed.scaling["y_scale"] + feed.scaling["y_shift"]
        weights = {
            name: np.array(array).reshape(-1, *feed.model.shapes[name]) for name, array in network.weights().items()
        }
        return Trained(
            model=feed.model,
            members=[_entry(data, *pair) for pair in zip(members, summaries, strict=True)],
            tested=final.rows[:, final.first_test :].astype(np.int32),
            predicted=predicted.astype(np.int16) if data.classes else predicted.astype(float),
            curves=np.stack(curves),
            weights=weights,
            scaling=feed.scaling,
            misread=_misread(data, members[0].test, predicted[0]),
            seconds=seconds,
            host=platform.node(),
            checks=[Check(**each) for each in check_trained(host, network, feed)],
        )


def _entry(data: Dataset, member: Member, summary: Array) -> dict[str, Any]:
    y = data.y[member.train]
    trivial = np.bincount(y).argmax() if data.classes else y.mean()  # a guess from the training targets alone
    facts = {"repeat": member.repeat, "fold": member.fold, "test_rows": len(member.test), "trivial": float(trivial)}
    return facts | dict(zip(CURVE_COLUMNS, summary.tolist(), strict=True))


def _misread(data: Dataset, rows: Array, predicted: Array) -> dict[str, Array]:
    if data.image_shape is None:
        return {}
    wrong = np.flatnonzero(predicted[: len(rows)] != data.y[rows])[:EXAMPLES]
    images = data.x[rows[wrong]].reshape(-1, *data.image_shape)
    return {"images": images, "true": data.y[rows[wrong]], "predicted": predicted[wrong]}
