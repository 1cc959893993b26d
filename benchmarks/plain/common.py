"""What the plain scripts share: the experiments' settings and data, and the clock. None of it is dropbench's code."""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from threading import Lock
from time import perf_counter
from typing import NamedTuple

import numpy as np

DATA = Path(__file__).parent.parent.parent / "datasets"
LOADING = Lock()


class Setting(NamedTuple):
    widths: list[int]
    rates: list[float]  # of dropout on each dense layer's input
    optimizer: str
    learning_rate: float
    momentum: float
    epochs: int
    batch_size: int
    shuffle: bool
    part_epochs: int  # timed by --part


SONAR = Setting([60, 60, 30, 1], [0, 0, 0], "sgd", 0.01, 0.8, 300, 16, False, 30)
CIRCLES = Setting([2, 500, 1], [0, 0], "adam", 0.001, 0, 4000, 30, False, 60)
MNIST = Setting([784, 128, 64, 10], [0, 0, 0], "sgd", 0.07, 0.9, 50, 100, True, 3)
CASES = {
    "sonar/baseline": SONAR,
    "sonar/input": SONAR._replace(rates=[0.2, 0, 0]),
    "sonar/hidden": SONAR._replace(rates=[0, 0.2, 0.2]),
    "circles/baseline": CIRCLES,
    "circles/dropout": CIRCLES._replace(rates=[0, 0.4]),
    "mnist/baseline": MNIST,
    "mnist/dropout": MNIST._replace(rates=[0, 0.5, 0.3]),
}


def splits(case: str, repeats: int) -> list[tuple[np.ndarray, ...]]:
    """For each model: training inputs and targets, then test inputs and targets."""
    with LOADING:
        return _splits(case.partition("/")[0], repeats)


@cache
def _splits(case: str, repeats: int) -> list[tuple[np.ndarray, ...]]:
    if case.startswith("mnist"):
        parts = np.load(DATA / "mnist.npz")
        x_train, x_test = (parts[name].reshape(-1, 784).astype(np.float32) / 255 for name in ("x_train", "x_test"))
        return [(x_train, parts["y_train"].astype(np.int64), x_test, parts["y_test"].astype(np.int64))] * repeats
    from sklearn.datasets import make_circles
    from sklearn.model_selection import RepeatedStratifiedKFold

    if case.startswith("circles"):
        x, y = make_circles(100, noise=0.1, random_state=1)
        rows = [(slice(30), slice(30, None))] * repeats
    else:
        cells = np.loadtxt(DATA / "sonar.csv", delimiter=",", dtype=str)
        x, y = cells[:, :-1], cells[:, -1] == "R"
        rows = list(RepeatedStratifiedKFold(n_splits=10, n_repeats=repeats, random_state=0).split(x, y))
    x, y = x.astype(np.float32), y.astype(np.float32)[:, None]
    return [(x[train], y[train], x[test], y[test]) for train, test in rows]


def accuracy(scores: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean(scores.argmax(-1) == y if scores.shape[-1] > 1 else (scores > 0) == y))


def main(train: Callable[..., float], together: Callable | None = None) -> None:
    """`train(setting, split, fast, epoch_ended)` trains one model; `together(setting, splits)` trains all at once."""
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--fast", action="store_true", help="take the framework's documented fast path")
    parser.add_argument("--part", action="store_true", help="train two models for a few epochs, and work out the rest")
    options = parser.parse_args()
    found: dict = {"untimed_seconds": 0.0, "accuracy": {}}
    for case in options.cases:
        setting, every = CASES[case], splits(case, options.repeats)
        if options.fast and together:
            found["accuracy"][case] = together(setting, every)
            continue
        timed = setting._replace(epochs=setting.part_epochs) if options.part else setting
        models = list(islice(_models(train, timed, every, options.fast), 2 if options.part else None))
        scores, whole, epoch = zip(*models, strict=True)
        # The last model is the one that counts for the rest, as the first also pays for warming up.
        missing_epochs = (setting.epochs - timed.epochs) * len(every)
        found["untimed_seconds"] += (len(every) - len(models)) * whole[-1] + missing_epochs * epoch[-1]
        found["accuracy"][case] = float(np.mean(scores))
    print(json.dumps(found))


def _models(
    train: Callable[..., float], setting: Setting, every: list, fast: bool
) -> Iterator[tuple[float, float, float]]:
    """Each model's accuracy, its seconds, and the median seconds of its epochs after the first."""
    for split in every:
        start, ends = perf_counter(), []
        score = train(setting, split, fast, lambda ends=ends: ends.append(perf_counter()))
        yield score, perf_counter() - start, float(np.median(np.diff(ends)))
