"""The data sets that need no download. README.md beside this file credits them."""

import hashlib
from pathlib import Path

import numpy as np

from dropbench.errors import UsageError
from dropbench.study.data import Dataset
from dropbench.study.experiment import Data

CHECKSUMS = {
    "sonar.csv": "e90434cdbf00fcf93ffa911fe447ae25606979658e60f1d32e155c3b5240234d",
    "circles.csv": "631b1b82594715cec98695b4de9435df0879ce4eeaba64dc9b516349afbb3eb5",
    "mnist.npz": "06af5dfe73b70e3bc1c36439982b18a8d76803db9b544f6fdf838a37fbb01b64",
}


def _shipped(name: str) -> Path:
    path = Path(__file__).with_name(name)
    if hashlib.sha256(path.read_bytes()).hexdigest() != CHECKSUMS[name]:
        raise UsageError(f"{path} does not match its checksum; reinstall dropbench")
    return path


def sonar(_: Data) -> Dataset:
    cells = np.loadtxt(_shipped("sonar.csv"), delimiter=",", dtype=str)
    classes, y = np.unique(cells[:, -1], return_inverse=True)
    return Dataset(x=cells[:, :-1].astype(np.float32), y=y, classes=tuple(classes.tolist()))


def circles(_: Data) -> Dataset:
    cells = np.loadtxt(_shipped("circles.csv"), delimiter=",", dtype=np.float32)
    return Dataset(x=cells[:, :2].copy(), y=cells[:, 2].astype(np.int64), classes=("outer", "inner"))


def mnist(_: Data) -> Dataset:
    with np.load(_shipped("mnist.npz")) as parts:
        x = np.concatenate([parts["x_train"], parts["x_test"]])
        y = np.concatenate([parts["y_train"], parts["y_test"]]).astype(np.int64)
    digits = tuple("0123456789")
    return Dataset(x=x.reshape(len(x), -1), y=y, classes=digits, unit=1 / 255, train_rows=60_000, image_shape=(28, 28))


def synthetic(data: Data) -> Dataset:
    """600 rows of 32 normal features with a noisy linear target, for checks: binary unless `task` says otherwise."""
    random = np.random.default_rng(0)
    x = random.standard_normal((600, 32), dtype=np.float32)
    scores = x[:, :4] + 0.3 * random.standard_normal((600, 4), dtype=np.float32)
    if data.task == "regression":
        return Dataset(x=x, y=scores[:, 0], train_rows=470)
    classes = tuple("abcd" if data.task == "multiclass" else "ab")
    return Dataset(x=x, y=scores[:, : len(classes)].argmax(1), classes=classes, train_rows=470)
