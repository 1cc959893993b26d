"""What several test files share."""

import subprocess
import sys
from pathlib import Path

from dropbench.datasets.loading import load_dataset
from dropbench.execution.job import Host
from dropbench.jobs.verification.job import verify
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


def checks_of(adapter, fields, stack=False, seed=0):
    """Every check of one adapter (a class or a name) on a recipe for the synthetic data."""
    fields = {"name": "test", "data": {"source": "synthetic"}, "training": {"batch_size": 64}} | fields
    experiment = Experiment.model_validate(fields)
    data = load_dataset(experiment.data)
    member = Splits(experiment.split, data, seed).member((0, 0))
    adapter = load_adapter(adapter, None) if isinstance(adapter, str) else adapter
    return verify(Host(adapter), data, experiment.recipe("baseline"), member, seed, stack)["checks"]


def numbers(results):
    """What must not depend on how a run was carried out."""
    return results.models.drop(columns=["train_seconds", "host"])
