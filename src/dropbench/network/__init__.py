"""What a network is, and its formulas in float64 NumPy. There is no framework here, and no judging.

The formulas run on plain arrays to train, and on `Rounded` arrays to say how far float32 may stray from them.
"""

from dropbench.network.model import (
    Activation,
    ActivationKind,
    Array,
    Batch,
    BatchNorm,
    Dense,
    Dropout,
    Layer,
    Model,
    Optimizer,
    Rate,
    Schedule,
    Task,
    Weights,
    copied,
    index_and_role,
    is_matrix,
    is_trained,
    named,
    of_layer,
    renumbered,
    stack_of,
)

__all__ = [
    "Activation",
    "ActivationKind",
    "Array",
    "Batch",
    "BatchNorm",
    "Dense",
    "Dropout",
    "Layer",
    "Model",
    "Optimizer",
    "Rate",
    "Schedule",
    "Task",
    "Weights",
    "copied",
    "index_and_role",
    "is_matrix",
    "is_trained",
    "named",
    "of_layer",
    "renumbered",
    "stack_of",
]
