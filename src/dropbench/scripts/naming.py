"""Which Python files are training scripts, and which are models."""

import ast
from pathlib import Path
from typing import Any

TRAINING_CALLS = {"backward", "fit", "step", "apply_gradients", "minimize", "train_on_batch"}


def is_python_file(name: Any) -> bool:
    return isinstance(name, str | Path) and str(name).lower().endswith(".py")


def are_scripts(*names: Any) -> bool:
    """A plain .py file is a script, unless it defines `load` and trains nothing, as the one that `port` writes."""
    return all(map(is_python_file, names)) and not all(_is_model(Path(name)) for name in names)


def _is_model(path: Path) -> bool:
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return False
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    defined |= {node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    defined |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return "load" in defined and not any(getattr(call, "attr", None) in TRAINING_CALLS for call in calls)
