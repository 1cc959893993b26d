"""Time dropbench and the scripts that it replaces, in turn on the same cores, and print the ratios."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pandas as pd
from plain.common import CASES

import dropbench
from dropbench.workers.process import ENVIRONMENT

FRAMEWORKS = ("torch", "keras", "mxnet")
SONAR = [case for case in CASES if case.startswith("sonar")]
Lines = Iterator[str]


def timed(*command: object, environment: dict[str, str] | None = None) -> tuple[float, bytes]:
    start = perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=os.environ | (environment or {}), capture_output=True
    )
    if done.returncode:
        sys.exit(done.stdout.decode()[-2000:] + done.stderr.decode()[-2000:])
    return perf_counter() - start, done.stdout


def ours(*arguments: object) -> float:
    """A whole process: start-up, checks, learning curves and report. Neither side ranks frameworks."""
    with TemporaryDirectory() as folder:
        return timed("-m", "dropbench", "run", *arguments, "--no-timing", "--out", folder)[0]


def plain(framework: str, *arguments: object, environment: dict[str, str] | None = None) -> tuple[float, dict]:
    """The whole process, plus what a `--part` run works out for the epochs and models that it left out."""
    seconds, output = timed(
        Path(__file__).parent / "plain" / f"plain_{framework}.py", *arguments, environment=environment
    )
    found = json.loads(output.splitlines()[-1])
    return seconds + found["untimed_seconds"], found


def line(work: str, theirs: float, own: float, target: float, part: bool) -> str:
    note = " (worked out from a part)" * part
    return f"{work}: {theirs:.1f} s{note} against {own:.1f} s = {theirs / own:.2f}x; target {target:g}x"


def study(part: list[str]) -> Lines:
    theirs = sum(plain(framework, *CASES, *part)[0] for framework in FRAMEWORKS)
    yield line("All experiments, one repeat, plain scripts", theirs, ours("--repeats", 1), 15, bool(part))


def stacks(part: list[str]) -> Lines:
    for framework, path, target in (
        ("torch", "vmap", 2),
        ("keras", "steps_per_execution", 100),
        ("mxnet", "hybridize", 10),
    ):
        theirs, found = plain(framework, *SONAR, "--repeats", 10, "--fast", *part)
        own = ours("sonar", "--repeats", 10, "--frameworks", framework)
        yield line(f"Sonar, 300 models, {framework} with {path}", theirs, own, target, found["untimed_seconds"] > 0)


def arithmetic(_: list[str]) -> Lines:
    mnist = dropbench.load_experiment("mnist")
    with TemporaryDirectory() as folder:
        timings = dropbench.run(
            mnist.replace(training=mnist.training.replace(epochs=1)), timing="all", out=folder
        ).timings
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
            times = ", ".join(
                f"{row.framework} {1e3 * row.step_seconds:.2f} ({row.parity})" for row in own.itertuples()
            )
            yield f"Milliseconds a step, {variant}: {times}"


def growth(_: list[str]) -> Lines:
    with TemporaryDirectory() as folder:
        random, by_rows, options = np.random.default_rng(0), [], ("--frameworks", "torch", "--no-timing")
        for rows in (100_000, 1_000_000):
            x = random.normal(size=(rows, 10)).round(4)
            pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] > x[:, 1]).to_csv(
                table := Path(folder, f"{rows}.csv"), index=False
            )
            by_rows.append(
                timed(
                    "-m",
                    "dropbench",
                    "sweep",
                    table,
                    "--rates",
                    0.3,
                    "--epochs",
                    1,
                    *options,
                    "--out",
                    table.with_suffix(""),
                )[0]
            )
    by_repeats = [ours("sonar", "--quick", "--frameworks", "torch", "--repeats", repeats) for repeats in (100, 1000)]
    for work, (small, large) in {"100,000 to a million rows": by_rows, "100 to 1,000 repeats": by_repeats}.items():
        yield f"From {work}: {small:.1f} s to {large:.1f} s = {large / small:.1f}x; at most 11x"


if __name__ == "__main__":
    comparisons = {each.__name__: each for each in (study, stacks, arithmetic, workers, shapes, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparisons", nargs="*", help=f"of {', '.join(comparisons)} (default: all)")
    parser.add_argument("--whole", action="store_true", help="run the other side to its end, which takes about an hour")
    options = parser.parse_args()
    for name in options.comparisons or comparisons:
        for text in comparisons[name]([] if options.whole else ["--part"]):
            print(text, flush=True)
