"""What must happen before Keras or MXNet is imported."""

import os
import platform
import sys
from importlib import import_module
from importlib.metadata import distributions

import numpy as np

from dropbench.errors import UsageError

NUMPY_1 = np.__version__.startswith("1.")
OWN_INTERPRETER = "or give MXNet an environment of its own with --frameworks mxnet@PYTHON"
# These releases install beside NumPy 1, and then crash or cannot save a model.
NEEDS_NUMPY_2 = {"tensorflow": (2, 22), "tensorflow_cpu": (2, 22), "keras": (3, 16)}


def prepare_keras() -> None:
    for name, first in NEEDS_NUMPY_2.items():
        for package in distributions(name=name):
            if NUMPY_1 and tuple(map(int, package.version.split(".")[:2])) >= first:
                raise UsageError(
                    f"{name} {package.version} breaks on NumPy {np.__version__}; install '{name}<{first[0]}.{first[1]}'"
                    f", or upgrade to NumPy 2 and give MXNet an environment of its own with --frameworks mxnet@PYTHON"
                )
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if "jax" not in sys.modules:  # TensorFlow Lite imports it if it can, which would count as Keras's time to import
        sys.modules["jax"] = None  # type: ignore[assignment]
        try:
            import_module("keras")
        finally:
            del sys.modules["jax"]


def prepare_mxnet() -> None:
    if platform.machine() != "x86_64":
        raise UsageError(f"MXNet 1.9.1 has no working build for {platform.system()} on {platform.machine()}")
    if sys.version_info >= (3, 13):
        raise UsageError(f"MXNet needs Python 3.11 or 3.12; use one of those, {OWN_INTERPRETER}")
    if not NUMPY_1 and any(distributions(name="mxnet")):
        raise UsageError(f"MXNet breaks on NumPy {np.__version__}; install 'numpy<2', {OWN_INTERPRETER}")
    vars(np).setdefault("bool", bool)  # MXNet reads this alias, which NumPy 1.24 removed
