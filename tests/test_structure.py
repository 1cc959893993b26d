"""How the source hangs together. import-linter holds the core to its layers, and cannot see the folders beside it."""

import ast
import tomllib
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from support import ROOT

FOLDERS = {
    "dropbench": ROOT / "src" / "dropbench",
    "dropbench.adapters": ROOT / "adapters",
    "dropbench.datasets": ROOT / "datasets",
}
FILES = {
    ".".join([package, *file.relative_to(folder).with_suffix("").parts]).removesuffix(".__init__"): file
    for package, folder in FOLDERS.items()
    for file in folder.rglob("*.py")
}


def imports_of(module):
    """Also those inside functions."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            found |= {f"{base}.{each.name}" if f"{base}.{each.name}" in FILES else base for each in node.names}
    return found & FILES.keys() - {module}


def test_there_is_no_import_cycle():
    assert len(list(TopologicalSorter({module: imports_of(module) for module in FILES}).static_order())) == len(FILES)


def test_adapters_and_readers_of_data_know_nothing_of_runs_and_reports():
    above = ("dropbench.api", "dropbench.cli", "dropbench.running", "dropbench.results", "dropbench.reporting")
    outside = [module for module in FILES if module.startswith(("dropbench.adapters", "dropbench.datasets"))]
    assert [(module, name) for module in outside for name in imports_of(module) if name.startswith(above)] == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted(module for module, file in FILES.items() if file.name == "__init__.py")
