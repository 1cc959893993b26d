"""Paths as users give them, and what to say of a wrong one."""

import os
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from dropbench.errors import UsageError


def as_path(given: Any, what: str) -> Path:
    """No shell expands the ~ in a call from Python, or in `--out=~/results`."""
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"give the path of {what}, and not an object of the type {type(given).__name__}")
    return Path(os.path.expanduser(given))


def no_file(path: Path) -> str:
    """Why `path` is not a file to read."""
    if os.path.isdir(path):
        return f"{path} is a folder; name a file"
    return f"there is no file {path}{did_you_mean(path)}"


def did_you_mean(missing: Path) -> str:
    """The end of a message, if a name beside this one is much like it."""
    with suppress(OSError, ValueError):
        others = [name for name in os.listdir(missing.parent) if name != missing.name]
        if alike := get_close_matches(missing.name, others, n=1, cutoff=0.75):
            return f"; did you mean {missing.with_name(alike[0])}?"
    return ""
