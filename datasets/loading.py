"""From an experiment's `[data]` table to the data."""

from dropbench.errors import UsageError
from dropbench.study.data import Dataset
from dropbench.study.experiment import Data

from . import builtin, images, tables

LOADERS = {
    "circles": builtin.circles,
    "images": images.load,
    "mnist": builtin.mnist,
    "sonar": builtin.sonar,
    "synthetic": builtin.synthetic,
    "table": tables.load,
}


def load_dataset(data: Data) -> Dataset:
    if data.source not in LOADERS:
        raise UsageError(f"data.source: no data set {data.source!r}; choose from {', '.join(LOADERS)}")
    if (data.source in ("table", "images")) != bool(data.path):
        raise UsageError('data.path goes with source = "table" or "images", and they need it')
    dataset = LOADERS[data.source](data)
    if data.task not in (None, dataset.task, "classification" if dataset.classes else None):
        raise UsageError(f"data.task: the data is a {dataset.task} task, not {data.task}")
    return dataset
