"""Time dropbench and the scripts that it replaces, in turn on the same cores, and print the ratios."""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE, TimeoutExpired
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import platformdirs
import psutil
from plain.common import CASES

import dropbench

FRAMEWORKS = ("torch", "keras", "mxnet")
SONAR = [case for case in CASES if case.startswith("sonar")]
EXPORT_AN_MXNET_MODEL = """
import shutil
import sys
from dropbench.adapters.mxnet.adapter import mx
nn = mx.gluon.nn
model = nn.HybridSequential()
model.add(nn.Dense(128, "relu"), nn.Dropout(0.5), nn.Dense(64, "relu"), nn.Dropout(0.3), nn.Dense(10))
model.initialize()
model.hybridize()
model(mx.nd.zeros((1, 784)))
model.export(sys.argv[1])
"""
MNIST = [case for case in CASES if case.startswith("mnist")]
Lines = Iterator[str]


class Cost(NamedTuple):
    seconds: float
    bytes: int  # the most that the process and its children held at once
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s and {self.bytes / 1e9:.2f} GB"


def timed(*arguments: object, environment: dict[str, str] | None = None, python: str = sys.executable) -> Cost:
    """The cost of a whole Python process."""
    peak, start = 0, perf_counter()
    command = [python, *map(str, arguments)]
    process = psutil.Popen(command, env=os.environ | (environment or {}), stdout=PIPE, stderr=PIPE, text=True)
    while True:
        try:
            output, errors = process.communicate(timeout=0.5)
            break
        except TimeoutExpired:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
    if process.returncode:
        sys.exit(output[-2000:] + errors[-2000:])
    return Cost(perf_counter() - start, peak, output)


def command(*arguments: object, out: Path | None = None) -> Cost:
    with TemporaryDirectory() as folder:
        return timed("-m", "dropbench", *arguments, "--out", out or folder)


def ours(*arguments: object) -> float:
    """Start-up, checks, learning curves and report count. Neither side ranks frameworks."""
    return command("run", *arguments, "--no-timing").seconds


def plain(framework: str, *arguments: object, **how: Any) -> tuple[float, dict]:
    """The whole process, plus what a `--part` run works out for the epochs and models that it left out."""
    cost = timed(Path(__file__).parent / "plain" / f"plain_{framework}.py", *arguments, **how)
    found = json.loads(cost.output.splitlines()[-1])
    return cost.seconds + found["untimed_seconds"], found


@contextmanager
def nothing_compiled() -> Iterator[dict[str, str]]:
    """dropbench finds no program in its cache. Gives the settings for JAX by hand to keep an empty cache of its own."""
    with TemporaryDirectory() as folder, patch.dict(os.environ):
        kept, os.environ["XDG_CACHE_HOME"] = platformdirs.user_cache_path("dropbench"), folder
        for script in kept.glob("vega-*.js"):  # bundled once, at the first report on a machine
            shutil.copy(script, platformdirs.user_cache_path("dropbench", ensure_exists=True))
        yield {"JAX_COMPILATION_CACHE_DIR": f"{folder}/peer", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


def table(folder: str, rows: int, features: int) -> Path:
    x, path = np.random.default_rng(0).normal(size=(rows, features)).round(4), Path(folder, f"{rows}.csv")
    pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] > x[:, 1]).to_csv(path, index=False)
    return path


def line(work: str, theirs: float, own: float, target: float | None = None) -> str:
    goal = f"; target {target:g}x" if target else ""
    return f"{work}: {theirs:.1f} s against {own:.1f} s = {theirs / own:.2f}x{goal}"


def against_jax(work: str, cases: list[str], repeats: int, python: str) -> Lines:
    """Each side runs twice in JAX. The second time, both find their compiled programs in a cache."""
    peer = partial(plain, "jax", *cases, "--repeats", repeats, python=python)
    own = partial(ours, cases[0].partition("/")[0], "--repeats", repeats, "--frameworks")
    with nothing_compiled() as cache:
        theirs, found = peer(environment=cache)
        first = {framework: own(framework) for framework in ("jax", "keras")}
        for framework, seconds in first.items():
            yield line(f"{work}, JAX {found['version']} by hand against ours in {framework}", theirs, seconds, 1.5)
        yield line("  run again in JAX, with both caches filled", peer(environment=cache)[0], own("jax"))
    threaded, _ = peer("--threads")
    yield line("  our faster first run, if the peer has a thread for each variant", threaded, min(first.values()))


def sonar(options: argparse.Namespace) -> Lines:
    return against_jax("Sonar, 300 models", SONAR, 10, options.jax)


def mnist(options: argparse.Namespace) -> Lines:
    return against_jax("MNIST, both variants", MNIST, 1, options.jax)


def ensemble(_: argparse.Namespace) -> Lines:
    theirs = plain("torch", *SONAR, "--repeats", 10, "--fast")[0]
    own = ours("sonar", "--repeats", 10, "--frameworks", "torch")
    yield line("Sonar, 300 models, PyTorch's vmap ensemble", theirs, own, 2)


def study(options: argparse.Namespace) -> Lines:
    part, note = ([], "") if options.whole else (["--part"], " (worked out from a part)")
    theirs = sum(plain(framework, *CASES, *part)[0] for framework in FRAMEWORKS)
    yield line(f"All experiments, one repeat, plain scripts{note}", theirs, ours("--repeats", 1), 10)


def stacks(options: argparse.Namespace) -> Lines:
    part, note = ([], "") if options.whole else (["--part"], " (worked out from a part)")
    for framework, path in (("keras", "steps_per_execution"), ("mxnet", "hybridize")):
        theirs = plain(framework, *SONAR, "--repeats", 10, "--fast", *part)[0]
        own = ours("sonar", "--repeats", 10, "--frameworks", framework)
        yield line(f"Sonar, 300 models, {framework} with {path}{note}", theirs, own)


def workers(_: argparse.Namespace) -> Lines:
    one, two = (ours("--repeats", 1, "--jobs", jobs) for jobs in (1, 2))
    yield line("All experiments, one repeat, 1 worker against 2", one, two)


def shapes(_: argparse.Namespace) -> Lines:
    """Networks that nothing was tuned on."""
    variants = {
        "wide": {"network": {"hidden": [4096]}},
        "deep": {"network": {"hidden": [128] * 12}},
        "batch 1": {"training": {"batch_size": 1}},
        "batch 4096": {"training": {"batch_size": 4096}},
        "batch norm": {"network": {"batch_norm": True}},
    }
    fields = {"name": "shapes", "data": {"source": "mnist"}, "split": {"train_rows": 8192, "test_rows": 1000}}
    fields |= {"network": {"hidden": [128, 64], "dropout": 0.3}, "training": {"epochs": 1, "batch_size": 128}}
    with TemporaryDirectory() as folder:
        results = dropbench.run(
            dropbench.Experiment(**fields, variants=variants), frameworks=[*FRAMEWORKS, "jax"], timing="all", out=folder
        )
        for (variant, loop), own in results.timings.groupby(["variant", "loop"], sort=False):
            times = (f"{row.framework} {1e3 * row.step_seconds:.2f} ({row.parity})" for row in own.itertuples())
            yield f"Milliseconds a step, {variant}, {loop}: {', '.join(times)}"


def growth(_: argparse.Namespace) -> Lines:
    options = "--frameworks", "torch", "--no-timing"
    with TemporaryDirectory() as folder:
        tables = (table(folder, rows, 10) for rows in (100_000, 1_000_000))
        by_rows = [command("sweep", path, "--rates", 0.3, "--epochs", 1, *options) for path in tables]
        tables = (table(folder, 200, features) for features in (500, 5000))
        by_columns = [command("sweep", path, "--rates", 0.3, "--epochs", 1, *options) for path in tables]
    by_repeats = [command("run", "sonar", "--quick", "--repeats", repeats, *options) for repeats in (100, 1000)]
    costs = {
        "100,000 to a million rows": by_rows,
        "500 to 5,000 columns": by_columns,
        "100 to 1,000 repeats": by_repeats,
    }
    for work, (small, large) in costs.items():
        yield f"From {work}: {small} to {large} = {large.seconds / small.seconds:.1f}x the time; at most 11x"


def commands(_: argparse.Namespace) -> Lines:
    with TemporaryDirectory() as folder:
        yield f"run: {command('run', out=Path(folder, 'run'))}"
        yield f"report on that run: {timed('-m', 'dropbench', 'report', Path(folder, 'run'))}"
        yield f"run --quick: {command('run', '--quick')}"
        yield f"time: {command('time')}"
        yield f"verify: {command('verify')}"
        yield f"sweep on 1,000 rows of 20 features: {command('sweep', table(folder, 1000, 20))}"
        timed("-c", EXPORT_AN_MXNET_MODEL, Path(folder, "net"))
        for target in ("torch", "keras"):
            yield f"port from mxnet to {target}: {command('port', Path(folder, 'net-symbol.json'), '--to', target)}"
        yield f"--help: {timed('-m', 'dropbench', '--help').seconds:.2f} s"


if __name__ == "__main__":
    targets = (sonar, mnist, ensemble, study)
    comparisons = {each.__name__: each for each in (*targets, stacks, workers, shapes, growth, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparisons", nargs="*", help=f"of {', '.join(comparisons)} (default: the first four)")
    parser.add_argument("--whole", action="store_true", help="run the plain scripts to their end")
    parser.add_argument(
        "--jax", metavar="PYTHON", default=sys.executable, help="has the newest JAX, optax and scikit-learn"
    )
    options = parser.parse_args()
    if unknown := set(options.comparisons) - set(comparisons):
        parser.error(f"no comparison {unknown.pop()!r}; choose from {', '.join(comparisons)}")
    for comparison in map(comparisons.get, options.comparisons) if options.comparisons else targets:
        for text in comparison(options):
            print(text, flush=True)
