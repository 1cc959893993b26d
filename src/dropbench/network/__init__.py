"""What a network is, and its formulas in float64 NumPy. There is no framework here, and no judging.

The formulas run on plain arrays to train, and on `Rounded` arrays to say how far float32 may stray from them.
"""

from dropbench.network.arrays import (
    Array,
    Batch,
    Shape,
    Trace,
    Weights,
    copied,
    index_and_role,
    is_decayed,
    is_matrix,
    is_trained,
    named,
    of_layer,
    output_of,
    renumbered,
    stack_of,
)
from dropbench.network.model import Input, Model
from dropbench.network.operations.activations import Activation, ActivationKind
from dropbench.network.operations.base import Layer, Operation, Rate
from dropbench.network.operations.dense import Dense
from dropbench.network.operations.noise import Dropout, Noise
from dropbench.network.operations.normalization import BatchNorm
from dropbench.network.training import Group, Loss, Optimizer, Schedule, Task

__all__ = [
    "Activation",
    "ActivationKind",
    "Array",
    "Batch",
    "BatchNorm",
    "Dense",
    "Dropout",
    "Group",
    "Input",
    "Layer",
    "Loss",
    "Model",
    "Noise",
    "Operation",
    "Optimizer",
    "Rate",
    "Schedule",
    "Shape",
    "Task",
    "Trace",
    "Weights",
    "copied",
    "index_and_role",
    "is_decayed",
    "is_matrix",
    "is_trained",
    "named",
    "of_layer",
    "output_of",
    "renumbered",
    "stack_of",
]
