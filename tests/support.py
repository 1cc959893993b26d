"""What several test files share."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from specs import CODES

from dropbench.datasets.loading import load_dataset
from dropbench.execution.job import Host
from dropbench.jobs.verification.job import Verify
from dropbench.study.experiment import Experiment
from dropbench.study.splits import Splits
from dropbench.worker import load_adapter

ROOT = Path(__file__).parent.parent
FRAMEWORKS = ("torch", "keras", "mxnet")
COMMAND = [sys.executable, "-P", "-m", "dropbench"]
FAST = {"frameworks": "numpy", "timing": False}
SMALL = """
[data]
source = "sonar"
[split]
folds = 3
[network]
hidden = [8]
[training]
epochs = 4
[variants.baseline]
[variants.dropout]
network.dropout = 0.3
"""


def cli(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=240)


def start_framework(name):
    load_adapter(name, None).use_device("cpu")


def data_and_recipe(fields):
    """The synthetic data, with several `targets` or an embedding's codes where the fields need them."""
    fields = {"name": "test", "data": {"source": "synthetic"}, "training": {"batch_size": 64}} | fields
    targets = fields.pop("targets", 1)
    experiment = Experiment.model_validate(fields)
    data = load_dataset(experiment.data)
    if targets > 1:
        data = data.replace(y=data.x[:, :targets] + data.y[:, None])
    if any(layer.kind == "embedding" for layer in experiment.network.layers or ()):
        data = data.replace(x=np.hstack([np.floor(np.abs(data.x[:, :2]) * 5) % CODES, data.x[:, 2:]]))
    return data, experiment


def checks_of(adapter, fields, stack=False, seed=0, full=False):
    """Every check of one adapter (a class or a name) on a recipe."""
    data, experiment = data_and_recipe(fields)
    member = Splits(experiment.split, data, seed).member((0, 0))
    adapter = load_adapter(adapter, None) if isinstance(adapter, str) else adapter
    job = Verify(recipe=experiment.recipe("baseline"), member=member, seed=seed, stack=stack, full=full)
    return [check.model_dump() for check in job.run(Host(adapter, given_data=data)).checks]


def numbers(results):
    """What must not depend on how a run was carried out."""
    return results.models.drop(columns=["train_seconds", "host"])
