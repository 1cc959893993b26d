"""Whether a script that sets a seed fixes its masks by that."""

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dropbench.execution.patches import Patches
from dropbench.scripts import places
from dropbench.scripts.places import Place
from dropbench.scripts.watcher import Watcher


def _numpy_state() -> tuple:
    state: Any = np.random.get_state()
    return state[1].tobytes(), *state[2:]


class Call(NamedTuple):
    place: Place
    read_state: Callable[[], Any] | None  # for the generators that may serve the data alone
    state: Any


class Seeds:
    def __init__(self, watcher: Watcher, patches: Patches) -> None:
        self.watcher, self.patches = watcher, patches
        self.calls: dict[str, Call] = {}
        self.tap("random.seed", random, "seed", "keras", random.getstate)  # Keras' layers take their seeds from it
        self.tap("np.random.seed", np.random, "seed", None, _numpy_state)

    def tap(self, name: str, owner: Any, attribute: str, fixes: str | None, read_state: Callable | None = None) -> None:
        def seed(original: Callable, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if next(iter([*args, *kwargs.values()]), None) is not None:
                if fixes:
                    self.watcher.modes.seeded.add(fixes)
                    self.watcher.pace.stir()
                if places.is_users(sys._getframe(2).f_code.co_filename):
                    self.calls[name] = Call(places.here(), read_state, read_state and read_state())
            return result

        self.patches.around(owner, attribute, seed)

    def conclude(self) -> None:
        findings, modes = self.watcher.findings, self.watcher.modes
        if not self.calls or not modes.masks or not self.watcher.known.from_the_start:
            return
        findings.hold("seed")
        # A generator that nothing draws from can only have been seeded for the training's sake.
        idle = [name for name, call in self.calls.items() if call.read_state is None or call.read_state() == call.state]
        name = idle[0] if idle else list(self.calls)[-1]
        for framework in modes.unseeded:
            if idle:
                findings.fault("seed_misses_masks", framework, self.calls[name].place, call=name)
            else:
                findings.note(f"{self.calls[name].place}: {name} fixes the data, but not dropout's masks.")
