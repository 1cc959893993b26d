"""A default sweep against scikit-learn's grid search, as whole processes on all cores.

    python benchmarks/sweeping.py                   # tables of its own, with 1,000 and 100,000 rows
    python benchmarks/sweeping.py german.csv        # a CSV file of yours, whose last column has the classes
    python benchmarks/sweeping.py --rows 1000 --frameworks numpy32,jax,torch,keras,mxnet

The grid search tries four values of L2 on a network of the same size, with the same number of folds, repeats and
epochs and the same batch size, and refits the best. The sweep's time includes its checks and its report.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pandas as pd


def write_table(path: Path, rows: int) -> None:
    """Shaped like the German credit data: 7 numbers, 13 categories of 4 values, and classes of 70% and 30%."""
    random = np.random.default_rng(0)
    numbers, codes = random.normal(size=(rows, 7)), random.integers(4, size=(rows, 13))
    risk = numbers[:, :3].sum(1) + (codes[:, :4] == 0).sum(1) + 2 * random.normal(size=rows)
    table = pd.DataFrame(numbers.round(3)).add_prefix("number")
    table = table.join(pd.DataFrame(np.array(list("abcd"))[codes]).add_prefix("kind"))
    table.assign(label=np.where(risk > np.quantile(risk, 0.7), "bad", "good")).to_csv(path, index=False)


def grid_search(path: str, header: bool, hidden: list, epochs: int, batch_size: int, folds: int, repeats: int) -> None:
    from sklearn.model_selection import GridSearchCV, RepeatedStratifiedKFold
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    warnings.simplefilter("ignore")
    table = pd.read_csv(path, header=0 if header else None)
    x = pd.get_dummies(table.iloc[:, :-1]).to_numpy(np.float32)  # faster in float32, and encoded only once
    network = MLPClassifier(hidden, batch_size=batch_size, max_iter=epochs, n_iter_no_change=epochs, random_state=0)
    GridSearchCV(
        make_pipeline(StandardScaler(), network),
        {"mlpclassifier__alpha": [0.0001, 0.01, 0.1, 1]},
        scoring="roc_auc_ovr",
        cv=RepeatedStratifiedKFold(n_splits=folds, n_repeats=repeats, random_state=0),
        n_jobs=-1,
        error_score="raise",
    ).fit(x, pd.factorize(table.iloc[:, -1])[0])


def settings_of(folder: Path, table: Path) -> dict:
    import dropbench

    results = dropbench.Results(folder)
    [experiment] = results.manifest.experiments.values()
    shape = {"hidden": experiment.network.hidden, "folds": experiment.split.folds, "repeats": experiment.repeats}
    training = experiment.training.model_dump(include={"epochs", "batch_size"})
    return {"path": str(table), "header": results.model.encoding.named} | shape | training


def timed(*arguments: str | Path) -> tuple[float, float]:
    """Seconds on the clock, and of all processors."""
    before, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), perf_counter()
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stdout + ended.stderr)
    return perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def compare(table: Path, scratch: Path, runs: int, frameworks: list[str]) -> None:
    sweep = ["-m", "dropbench", "sweep", table, "--out", scratch / "results", "--overwrite"]
    times: dict[str, list[tuple[float, float]]] = {}
    for _ in range(runs):  # by turns, so that a busy moment hits both
        times.setdefault("dropbench sweep", []).append(timed(*sweep))
        settings = json.dumps(settings_of(scratch / "results", table))
        times.setdefault("GridSearchCV", []).append(timed(__file__, "--peer", settings))
        for name in frameworks:
            times.setdefault(f"sweep in {name}", []).append(timed(*sweep, "--frameworks", name))
    medians = {name: [statistics.median(each) for each in zip(*own, strict=True)] for name, own in times.items()}
    print(f"{table.name}, the median of {runs}")
    for name, (clock, processors) in medians.items():
        ratio = medians["GridSearchCV"][0] / clock
        print(f"  {name:18} {clock:6.1f} s {processors:7.1f} CPU s {ratio:6.1f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000], help="of the tables that it makes")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--frameworks", default="", help="also time the sweep in each of these")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return grid_search(**json.loads(options.peer))
    with TemporaryDirectory() as scratch:
        made = {rows: Path(scratch, f"{rows}-rows.csv") for rows in ([] if options.tables else options.rows)}
        for rows, path in made.items():
            write_table(path, rows)
        for table in [*options.tables, *made.values()]:
            compare(table, Path(scratch), options.runs, [name for name in options.frameworks.split(",") if name])


if __name__ == "__main__":
    main()
