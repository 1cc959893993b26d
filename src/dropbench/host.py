"""What a job sees of the worker that runs it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from dropbench.adapter import Adapter


@dataclass
class Host:
    adapter: type[Adapter]
    tick: Callable[[float | None], None] = lambda done: None  # says that the job is alive, and the share of it done
    kept: dict[str, Any] = field(default_factory=dict)  # lasts from one job to the next


def run_file(name: str, file: str, source: str | bytes) -> ModuleType:
    """A user's Python file as a module, able to import what lies beside it. No stale bytecode can stand in for it."""
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = file
    sys.path.append(str(Path(file).parent))
    exec(compile(source, file, "exec"), vars(module))
    return module
