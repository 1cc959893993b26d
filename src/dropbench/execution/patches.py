"""Changes to other libraries that can be taken back."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from typing import Any, Self

INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []
        self._endings: list[Callable[[], Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._restore()
        self._made.clear()
        while self._endings:
            self._endings.pop()()

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._made.append((owner, name, vars(owner).get(name, INHERITED), value))
        setattr(owner, name, value)

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls go to `wrapper`, with the original function before their arguments."""
        original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        with suppress(TypeError, ValueError):  # for those who read it without following the wrapper, as Keras does
            vars(patched)["__signature__"] = inspect.signature(original)
        self.set(owner, name, patched)

    def before(self, owner: Any, name: str, listener: Callable[..., Any]) -> None:
        """`listener` gets the arguments of each call first."""

        def wrapper(original: Callable, /, *args: Any, **kwargs: Any) -> Any:
            listener(*args, **kwargs)
            return original(*args, **kwargs)

        self.around(owner, name, wrapper)

    def at_end(self, action: Callable[[], Any]) -> None:
        self._endings.append(action)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self._restore()
        try:
            yield
        finally:
            for owner, name, _, value in self._made:
                setattr(owner, name, value)

    def once_imported(self, modules: Collection[str], action: Callable[[str], None]) -> None:
        """Call `action` with each of these modules' names, now or when a program has imported it."""
        for name in modules:
            if name in sys.modules:
                action(name)
        finder = _Finder({name for name in modules if name not in sys.modules}, action)
        sys.meta_path.insert(0, finder)
        self.at_end(lambda: sys.meta_path.remove(finder))

    def _restore(self) -> None:
        for owner, name, original, _ in reversed(self._made):
            if original is not INHERITED:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)


class _Finder:
    def __init__(self, awaited: set[str], action: Callable[[str], None]) -> None:
        self.awaited, self.action = awaited, action
        self.loading = 0
        self.loaded: list[str] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.awaited:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._load, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _load(self, execute: Callable, module: Any) -> None:
        name = module.__name__
        self.loading += 1
        try:
            execute(module)
        finally:
            self.loading -= 1
        if name in self.awaited:
            self.awaited.remove(name)
            self.loaded.append(name)
        while self.loaded and not self.loading:  # one that another imports waits until that is whole
            self.action(self.loaded.pop(0))
