"""Benchmarks and parity proofs for MLPs with dropout in PyTorch, Keras and MXNet."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Names load on first use, so that `dropbench --help` and the workers import only what they need.
_PUBLIC = {
    "api": ("run", "verify", "compare", "assert_parity", "report", "frameworks", "defaults"),
    "sweeps.command": ("sweep",),
    "sweeps.predicting": ("predict",),
    "porting.commands": ("port",),
    "watching": ("watch",),
    "grid": ("time",),
    "reporting.changes": ("diff",),
    "adapter": ("Adapter", "Batch", "Trace"),
    "network": ("Model",),
    "study.experiment": ("Experiment", "load_experiment"),
    "results.tables": ("Results",),
    "errors": ("UsageError",),
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dropbench' has no attribute {name!r}")
    return getattr(import_module(f"dropbench.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
