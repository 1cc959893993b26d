"""Benchmarks and parity proofs for networks with dropout in PyTorch, Keras and MXNet."""

from typing import Any

from dropbench.version import VERSION

__version__ = VERSION
__all__ = [
    *("run", "verify", "watch", "compare", "port", "sweep", "predict", "time", "diff", "report", "defaults"),
    *("frameworks", "assert_parity", "load_experiment"),
    *("Adapter", "Batch", "Trace", "Model", "Experiment", "Results", "UsageError"),
]


def __getattr__(name: str) -> Any:
    """Names load on first use, so that `dropbench --help` and the workers import only what they need."""
    home: Any
    match name:
        case "run" | "verify" | "compare" | "assert_parity" | "report" | "frameworks" | "defaults":
            import dropbench.api as home
        case "watch":
            import dropbench.watching as home
        case "port":
            import dropbench.porting.commands as home
        case "sweep":
            import dropbench.sweeps.command as home
        case "predict":
            import dropbench.sweeps.predicting as home
        case "time":
            import dropbench.grid as home
        case "diff":
            import dropbench.reporting.changes as home
        case "Adapter":
            import dropbench.adapter as home
        case "Batch" | "Trace" | "Model":
            import dropbench.network as home
        case "Experiment" | "load_experiment":
            import dropbench.study.experiment as home
        case "UsageError":
            import dropbench.errors as home
        case "Results":
            from dropbench.reporting.page import ShownResults

            return ShownResults
        case _:
            raise AttributeError(f"module 'dropbench' has no attribute {name!r}")
    return getattr(home, name)


def __dir__() -> list[str]:
    return __all__
