"""Time dropbench and the scripts that it replaces, in turn on the same cores, and print the ratios."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from subprocess import PIPE, TimeoutExpired
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil
from plain.common import CASES

import dropbench
from dropbench.execution.process import ENVIRONMENT

FRAMEWORKS = ("torch", "keras", "mxnet")
SONAR = [case for case in CASES if case.startswith("sonar")]
EXPORT_AN_MXNET_MODEL = """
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
Lines = Iterator[str]


class Cost(NamedTuple):
    seconds: float
    bytes: int  # the most that the process and its children held at once
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s and {self.bytes / 1e9:.2f} GB"


def timed(*arguments: object, environment: dict[str, str] | None = None) -> Cost:
    """The cost of a whole Python process."""
    peak, start = 0, perf_counter()
    command = [sys.executable, *map(str, arguments)]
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


def plain(framework: str, *arguments: object, environment: dict[str, str] | None = None) -> tuple[float, dict]:
    """The whole process, plus what a `--part` run works out for the epochs and models that it left out."""
    cost = timed(Path(__file__).parent / "plain" / f"plain_{framework}.py", *arguments, environment=environment)
    found = json.loads(cost.output.splitlines()[-1])
    return cost.seconds + found["untimed_seconds"], found


def table(folder: str, rows: int, features: int) -> Path:
    x, path = np.random.default_rng(0).normal(size=(rows, features)).round(4), Path(folder, f"{rows}.csv")
    pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] > x[:, 1]).to_csv(path, index=False)
    return path


def line(work: str, theirs: float, own: float, target: float, part: bool) -> str:
    note = " (worked out from a part)" * part
    return f"{work}: {theirs:.1f} s{note} against {own:.1f} s = {theirs / own:.2f}x; target {target:g}x"


def study(part: list[str]) -> Lines:
    theirs = sum(plain(framework, *CASES, *part)[0] for framework in FRAMEWORKS)
    yield line("All experiments, one repeat, plain scripts", theirs, ours("--repeats", 1), 15, bool(part))


def stacks(part: list[str]) -> Lines:
    paths = ("torch", "vmap", 2), ("keras", "steps_per_execution", 100), ("mxnet", "hybridize", 10)
    for framework, path, target in paths:
        theirs, found = plain(framework, *SONAR, "--repeats", 10, "--fast", *part)
        own = ours("sonar", "--repeats", 10, "--frameworks", framework)
        yield line(f"Sonar, 300 models, {framework} with {path}", theirs, own, target, found["untimed_seconds"] > 0)


def arithmetic(_: list[str]) -> Lines:
    mnist = dropbench.load_experiment("mnist")
    mnist = mnist.replace(training=mnist.training.replace(epochs=1))
    with TemporaryDirectory() as folder:
        timings = dropbench.run(mnist, timing="all", out=folder).timings
    widths, rows = CASES["mnist/baseline"].widths, CASES["mnist/baseline"].batch_size
    products = [inputs * units for inputs, units in pairwise(widths)]
    flops = 2 * rows * (3 * sum(products) - products[0])  # the inputs need no gradient
    one_thread = ENVIRONMENT | {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}
    for framework, own in timings.groupby("framework", sort=False):
        rate = plain(str(framework), environment=one_thread)[1]["product_flops"]
        shares = ", ".join(f"{row.variant} {flops / row.step_seconds / rate:.0%}" for row in own.itertuples())
        yield f"One MNIST model, {framework}, of its own {rate / 1e9:.0f} GFLOP/s on one thread: {shares}; target 60%"


def workers(_: list[str]) -> Lines:
    one, two = (ours("--repeats", 1, "--jobs", jobs) for jobs in (1, 2))
    yield line("All experiments, one repeat, 1 worker against 2", one, two, 1.8, False)


def shapes(_: list[str]) -> Lines:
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
        results = dropbench.run(dropbench.Experiment(**fields, variants=variants), timing="all", out=folder)
        for variant, own in results.timings.groupby("variant", sort=False):
            times = (f"{row.framework} {1e3 * row.step_seconds:.2f} ({row.parity})" for row in own.itertuples())
            yield f"Milliseconds a step, {variant}: {', '.join(times)}"


def growth(_: list[str]) -> Lines:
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


def commands(_: list[str]) -> Lines:
    with TemporaryDirectory() as folder:
        yield f"run: {command('run', out=Path(folder, 'run'))}"
        yield f"report on that run: {timed('-m', 'dropbench', 'report', Path(folder, 'run'))}"
        yield f"run --quick: {command('run', '--quick')}"
        yield f"verify: {command('verify')}"
        yield f"sweep on 1,000 rows of 20 features: {command('sweep', table(folder, 1000, 20))}"
        timed("-c", EXPORT_AN_MXNET_MODEL, Path(folder, "net"))
        for target in ("torch", "keras"):
            yield f"port from mxnet to {target}: {command('port', Path(folder, 'net-symbol.json'), '--to', target)}"
        yield f"--help: {timed('-m', 'dropbench', '--help').seconds:.2f} s"


if __name__ == "__main__":
    comparisons = {each.__name__: each for each in (study, stacks, arithmetic, workers, shapes, growth, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparisons", nargs="*", help=f"of {', '.join(comparisons)} (default: all)")
    parser.add_argument("--whole", action="store_true", help="run the other side to its end, which takes about an hour")
    options = parser.parse_args()
    for name in options.comparisons or comparisons:
        for text in comparisons[name]([] if options.whole else ["--part"]):
            print(text, flush=True)
