"""Where in the user's code something happens, and what the code there looks like."""

import ast
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from types import FrameType
from typing import NamedTuple

from dropbench.version import own_folders

OURS = tuple(f"{folder}{os.sep}" for folder in own_folders())
LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, *OURS)
Loop = ast.For | ast.While


class Place(NamedTuple):
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}, line {self.line}" if self.line else ""

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line)

    @property
    def tree(self) -> ast.AST:
        """Of its whole file."""
        return _parsed("".join(linecache.getlines(self.file)))


@cache
def is_users(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith(("<stdin", "<ipython", "<python-input"))
    return not file.startswith(LIBRARIES) and "site-packages" not in file and "dist-packages" not in file


def users_frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def place_of(frame: FrameType) -> Place:
    return Place(frame.f_code.co_filename, frame.f_lineno)


def here() -> Place:
    return next(map(place_of, users_frames()), Place())


def stack() -> tuple[Place, ...]:
    return tuple(map(place_of, users_frames()))


def route() -> tuple[int, ...]:
    """Tells one stack from another, at a fraction of the cost of `stack`."""
    return tuple([frame.f_lasti for frame in users_frames()])


def called_from(module: str) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


@lru_cache(maxsize=32)
def _parsed(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # a notebook's cell with magic in it
        return ast.parse("")


def loops_around(place: Place) -> list[Loop]:
    """The loops of its own function that hold a line, the innermost first."""
    loops: list[Loop] = []
    for node in ast.walk(place.tree):  # outer nodes come first
        if isinstance(node, Loop | ast.FunctionDef) and node.lineno <= place.line <= (node.end_lineno or 0):
            loops = [] if isinstance(node, ast.FunctionDef) else [node, *loops]
    return loops


def ends_after_one_round(loop: Loop) -> int | None:
    """The line of a `break` or `return` that nothing can get round."""
    if any(isinstance(node, ast.Continue) for node in ast.walk(loop)):
        return None
    return next((line.lineno for line in loop.body if isinstance(line, ast.Break | ast.Return)), None)


def is_outside_loop(inner: tuple[Place, ...], other: tuple[Place, ...]) -> bool:
    """Whether, where two stacks part, the first is in a loop that the second comes after."""
    for one, two in zip(reversed(inner), reversed(other), strict=False):
        if one != two:
            loops = loops_around(one)
            return one.file == two.file and bool(loops) and two.line > (loops[0].end_lineno or 0)
    return False


def names_with_value(value: float) -> Iterator[str]:
    """Variables, attributes and keys that hold this number, and that the running lines of the user's code mention."""
    for frame in users_frames():
        line = place_of(frame).source.partition("#")[0]
        for name, held in [*frame.f_locals.items(), *frame.f_globals.items()]:
            if name in line:
                inside = held if isinstance(held, dict) else getattr(held, "__dict__", {})
                for key, each in [(name, held), *inside.items()]:
                    if isinstance(key, str) and type(each) is float and each == value and key in line:
                        yield key
