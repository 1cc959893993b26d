"""How users name a model, its weights and their own inputs."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dropbench.datasets.tables import read_inputs
from dropbench.errors import UsageError
from dropbench.network import Array

FORMS = "give *-symbol.json (MXNet), a .keras or .h5 file (Keras), or file.py:name (PyTorch)"
IMPORT = re.compile(r"^\s*(?:import|from) (torch|keras|tensorflow|mxnet)", re.MULTILINE)
WEIGHTS_ALONE = {
    (".pt", ".pth", ".safetensors", ".ckpt", ".bin"): "give the class as file.py:name, and this file with --weights",
    (".params",): "give the *-symbol.json that was saved with it; from Gluon, write both with export()",
    (".weights.h5",): "give what model.save('model.keras') writes, or file.py:name with this file as --weights",
}


class Source(NamedTuple):
    """A model as its owner named it."""

    label: str
    framework: str
    model: Any  # a path, 'file.py:name', or a live model
    weights: str | None = None


def as_typed(model: Any) -> str:
    return str(model) if isinstance(model, str | Path) else f"<{type(model).__name__} in memory>"


def parse_source(model: Any, weights: str | Path | None = None) -> Source:
    if weights and not Path(weights).is_file():
        raise UsageError(f"--weights: there is no file {weights}")
    weights = str(Path(weights).resolve()) if weights else None
    if not isinstance(model, str | Path):
        kind = model if isinstance(model, type) else type(model)
        packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
        if not (found := [name for name in ("keras", "mxnet", "torch") if name in packages]):
            raise UsageError(f"a {kind.__name__} is not a PyTorch, Keras 3 or MXNet model")
        return Source(kind.__name__, found[0], model, weights)
    named = re.fullmatch(r"(.+\.py):(\w+)", str(model))
    path, name = (Path(named[1]), named[2]) if named else (Path(model), "load")
    if path.is_dir():
        path = next(iter([*path.glob("model.py"), *path.glob("*symbol.json")]), path)
    if not path.is_file():
        raise UsageError(f"there is no model at {model}; {FORMS}")
    label, lowered = Path(model).name or str(model), path.name.lower()
    if lowered.endswith(".py"):
        imported = IMPORT.findall(path.read_text(errors="replace"))
        framework = "torch" if "torch" in imported or not imported else imported[0].replace("tensorflow", "keras")
        return Source(label, framework, f"{path.resolve()}:{name}", weights)
    for ending, advice in WEIGHTS_ALONE.items():
        if lowered.endswith(ending):
            raise UsageError(f"{path} holds weights, but not the architecture; {advice}")
    if not lowered.endswith((".json", ".keras", ".h5", ".hdf5")):
        raise UsageError(f"{path} is not a kind of model that can be read; {FORMS}")
    return Source(label, "mxnet" if lowered.endswith(".json") else "keras", str(path.resolve()), weights)


def assign_weights(files: list[Any], models: list[Any]) -> list[Any]:
    if len(files) in (0, 2):
        return files or [None, None]
    framework = "mxnet" if str(files[0]).endswith(".params") else "keras" if str(files[0]).endswith(".h5") else "torch"
    # A folder that `port` wrote loads its own weights.
    takers = [
        parse_source(model).framework == framework
        and not (Path(as_typed(model)).is_dir() or as_typed(model).endswith(":load"))
        for model in models
    ]
    if len(files) > 2 or sum(takers) != 1:
        raise UsageError('--weights: give it twice, for each model in order ("" for a model that needs none)')
    return [files[0] if takes else None for takes in takers]


def read_rows(data: Any, width: int) -> Array:
    if isinstance(data, str | Path):
        data = read_inputs(Path(data), width)
    try:
        rows = np.asarray(np.empty((0, width)) if data is None else data, np.float32)
        rows = rows.reshape(len(rows), width)
    except (TypeError, ValueError):
        raise UsageError(f"--data needs {width} numbers in each row, which the model takes") from None
    if not (finite := np.isfinite(rows).all(1)).all():
        row = finite.argmin() + 1
        raise UsageError(f"--data: row {row} has a missing or infinite value; give the inputs as the model gets them")
    return rows
