"""Running a script as `python` would, and ending its training loops on demand."""

import ast
import builtins
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from dropbench.execution.patches import Patches
from dropbench.scripts import places
from dropbench.scripts.records import Learner

HOOK = "__dropbench_loops__"


class Loops:
    """Each of the user's loops asks before a round whether it is to end, so that the script goes on to its scoring."""

    def __init__(self) -> None:
        self.ending: set[tuple[str, int]] = set()

    def begins(self, file: str, line: int) -> None:
        self.ending.discard((file, line))

    def ends(self, file: str, line: int) -> bool:
        return (file, line) in self.ending

    def end_training_of(self, learner: Learner) -> None:
        """A loop that makes a new model in each round goes on."""
        built = learner.built or tuple(weight.place for weight in learner.weights)
        self.ending |= _loops_at(places.stack()) - _loops_at(built)


def _loops_at(stack: tuple[places.Place, ...]) -> set[tuple[str, int]]:
    return {(place.file, loop.lineno) for place in stack for loop in places.loops_around(place)}


class _Asking(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self.file = file

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_compiled = any("jit" in ast.unparse(decorator) for decorator in node.decorator_list)
        return node if is_compiled else self.generic_visit(node)

    def visit_For(self, node: ast.For | ast.While) -> list[ast.AST]:
        self.generic_visit(node)
        key = f"{self.file!r}, {node.lineno}"
        begins, ends = ast.parse(f"{HOOK}.begins({key})\nif {HOOK}.ends({key}): break").body
        for part in (*ast.walk(begins), *ast.walk(ends)):
            ast.copy_location(part, node)
        node.body.insert(0, ends)
        return [begins, node]

    visit_While = visit_For


def _compiled(file: str, can_end: bool) -> CodeType:
    with open(file, "rb") as source:
        tree = ast.parse(source.read(), file)
    return compile(_Asking(file).visit(tree) if can_end else tree, file, "exec", dont_inherit=True)


def run(script: str, arguments: list[str], patches: Patches, loops: Loops | None) -> None:
    def code_of(original: Callable, loader: Any, name: str) -> Any:
        return _compiled(loader.path, True) if places.is_users(loader.path) else original(loader, name)

    file = os.path.abspath(script)
    if loops:
        patches.set(builtins, HOOK, loops)
        patches.around(SourceFileLoader, "get_code", code_of)
    module = ModuleType("__main__")
    vars(module).update(
        __file__=file, __builtins__=builtins, __cached__=None, __loader__=SourceFileLoader("__main__", file)
    )
    patches.set(sys, "argv", [script, *arguments])
    patches.set(sys, "path", [os.path.dirname(os.path.realpath(file)), *sys.path])
    own, sys.modules["__main__"] = sys.modules["__main__"], module
    patches.at_end(lambda: sys.modules.update(__main__=own))
    exec(_compiled(file, loops is not None), vars(module))
