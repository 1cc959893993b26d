"""Training scripts for the tests: a few sound ones, and edits that keep them sound or plant one mistake."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from dropbench.execution import store
from dropbench.scripts.commands import finish, manifest_for
from dropbench.scripts.launch import Order
from dropbench.scripts.watcher import Watcher
from dropbench.watching import run_watched

DATA = """\
import numpy as np
rng = np.random.default_rng(0)
X = rng.normal(size=(300, 12)).astype("float32")
Y = (X @ rng.normal(size=(12, 3))).argmax(1)
T = (X @ rng.normal(size=12)).astype("float32")
x_train, x_test, y_train, y_test = X[:200], X[200:], Y[:200], Y[200:]
"""
BINARY = "Y[:200], Y[200:]", "(T[:200, None] > 0).astype('float32'), (T[200:, None] > 0).astype('float32')"
VALUES = "Y[:200], Y[200:]", "T[:200], T[200:]"
LEAK = "X[200:], Y[:200], Y[200:]", "X[150:], Y[:200], Y[150:]"
UNSCALED = "X[:200], X[200:]", "X[:200], X[200:] * 255"


class Case(NamedTuple):
    text: str
    cause: str = ""  # the one mistake, by its identifier
    line: str = ""  # a part of the line that the verdict must point to
    gaps: tuple[str, ...] = ()  # the checks that cannot be proven


def edited(text, *pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new)
    return text


def watched(text, steps=None, monte_carlo=False, keep_rows=False):
    """Run a script in this process, as the one that `verify` starts does."""
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("train.py").write_text(text)
        places = {"saved": os.path.abspath("saved"), "scratch": tempfile.mkdtemp(dir=folder)}
        options = {"steps": steps, "monte_carlo": monte_carlo, "keep_rows": keep_rows}
        order = Order(script="train.py", arguments=[], parent=0, **places, **options)
        found = run_watched(order, Watcher(steps, monte_carlo, keep_rows))
        os.chdir(Path(folder).parent)
    return found


def reported(folder, found):
    """The results of `verify` or `compare`, from what was found in each script, by its name."""
    manifest = manifest_for(f"dropbench {'compare' if len(found) > 1 else 'verify'} {' '.join(found)}", list(found))
    store.begin(folder, manifest, True, {})
    return finish(folder, manifest, list(found.values()))
