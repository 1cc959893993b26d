"""How users name a framework: `torch`, `old=torch@PYTHON`, `my_port.py`, `my_port.py:Class`, or an adapter class."""

import inspect
import os
import re
import shutil
import tokenize
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path

from dropbench.adapter import Adapter
from dropbench.errors import UsageError
from dropbench.frozen import Frozen
from dropbench.paths import no_file

DEFAULT_FRAMEWORKS = ("torch", "keras", "mxnet")
FRAMEWORK_OF_MODULE = {"torch": "torch", "keras": "keras", "tensorflow": "keras", "mxnet": "mxnet"}
FrameworkName = str | Path | type[Adapter]
FrameworkNames = FrameworkName | Iterable[FrameworkName] | None  # text may list several, as 'a,b'


class Framework(Frozen):
    label: str  # what the results call it
    target: str  # an installed adapter's name, or 'file.py:Class'
    source: str | None = None  # the text of that file
    python: str | None = None
    device: str = "cpu"


def installed_frameworks() -> list[str]:
    names = entry_points(group="dropbench.adapters").names
    return [*DEFAULT_FRAMEWORKS, *sorted(names - set(DEFAULT_FRAMEWORKS))]


def parse_framework(name: FrameworkName, device: str = "cpu") -> Framework:
    if isinstance(name, type):
        file = getattr(inspect.getmodule(name), "__file__", None)
        if file is None or name.__qualname__ != name.__name__:
            raise UsageError(f"{name.__name__} runs in a process of its own; define it at the top level of a .py file")
        name = f"{file}:{name.__name__}"
    label, target, python = "", str(name).strip(), ""
    if parts := re.fullmatch(r"(?:([\w.+-]+)=)?(.+?\.py(?::\w+)?|[\w-]+)(?:@(.+))?", target):
        label, target, python = parts.groups("")
    if python:
        if not (found := shutil.which(os.path.expanduser(python))):
            raise UsageError(f"--frameworks: no interpreter at {python}")
        python = os.path.abspath(found)  # not resolved: a virtual environment's interpreter is a link
    if user_file := re.fullmatch(r"(.+\.py)(?::(\w+))?", target):
        path, chosen = Path(user_file[1]), user_file[2] or ""
        try:
            with tokenize.open(path) as text:
                source = text.read()
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            cause = error if os.path.isfile(path) else no_file(path)
            raise UsageError(f"the adapter {path} cannot be read: {cause}") from None
        label, target = label or chosen or path.stem, f"{path.resolve()}:{chosen}"
        return Framework(label=label, target=target, source=source, python=python or None, device=device)
    if (target := target.lower()) not in (installed := installed_frameworks()):
        raise UsageError(f"no framework {target!r}; choose from {', '.join(installed)}, or give a .py file")
    return Framework(label=label or target, target=target, python=python or None, device=device)


def framework_names(given: FrameworkNames) -> list[FrameworkName]:
    if isinstance(given, str):
        return [name for name in given.split(",") if name.strip()]
    return [] if given is None else list(given) if isinstance(given, Iterable) else [given]


def parse_frameworks(names: FrameworkNames, device: str = "cpu") -> list[Framework]:
    frameworks = list(dict.fromkeys(parse_framework(name, device) for name in framework_names(names)))
    labels = [framework.label for framework in frameworks]
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise UsageError(f"two frameworks are called {twice[0]!r}; label one, as in old={twice[0]}@PYTHON")
    return frameworks
