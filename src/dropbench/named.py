"""The experiment that a user named. What was named in its place gets the command that takes it."""

import os
from pathlib import Path
from typing import Any

from dropbench.errors import UsageError
from dropbench.paths import no_file
from dropbench.study.experiment import Experiment, load_experiment

ExperimentName = str | Path | Experiment
FOR_MODELS = "`dropbench port` and `dropbench compare` take models"
OTHER_FILES = {
    (".py",): "is a script, not an experiment; check it with `dropbench verify`, or give an adapter with --adapter",
    (".ipynb",): "is a notebook; export it as a .py file, or train inside `with dropbench.watch():`",
    (".pt", ".pth", ".safetensors", ".keras", ".h5", ".onnx", ".params", "-symbol.json"): (
        f"is a model, not an experiment; {FOR_MODELS}"
    ),
}


def named_experiment(name: Any) -> Experiment:
    if isinstance(name, list | tuple):
        raise UsageError("give each experiment as an argument of its own, and not in a list")
    if not isinstance(name, str | os.PathLike | Experiment):
        raise UsageError(
            "an experiment is a name or a TOML file; to check your own model, train it inside `with dropbench.watch():`"
        )
    try:
        return load_experiment(name if isinstance(name, Experiment) else os.fspath(name))
    except UsageError as error:
        raise UsageError(_mistake(str(name)) or str(error)) from None


def _mistake(name: str) -> str | None:
    if os.path.isdir(name):
        return f"{name} is a folder; name a file in it, or an experiment from `dropbench list`"
    if name.lower().endswith(".toml"):
        return None if os.path.isfile(name) else no_file(Path(name))
    if ".py:" in name:
        return f"{name} is not an experiment; {FOR_MODELS}, and --adapter takes an adapter"
    for endings, advice in OTHER_FILES.items():
        if name.lower().endswith(endings):
            return f"{name} {advice}"
    if "," in name and not os.path.exists(name):
        return f"no experiment {name!r}; separate several with spaces"
    return None
