"""`watch`, and the main program of the process that runs a script."""

from typing import Any

from dropbench.errors import UsageError


def watch(**options: Any) -> Any:
    raise UsageError("training code cannot be watched yet")
