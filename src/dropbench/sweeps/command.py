"""`sweep`: from a user's data to an experiment that tries each rate."""

import sys
import tomllib
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from dropbench.adapters.numpy32 import unsupported
from dropbench.datasets.files import with_dates_as_a_column
from dropbench.datasets.loading import load_dataset
from dropbench.errors import UsageError
from dropbench.privacy import located
from dropbench.reporting.effects import how_columns_were_read
from dropbench.reporting.page import write_report
from dropbench.results.tables import Results
from dropbench.running.options import Options
from dropbench.running.runner import Request, executed
from dropbench.study.data import Dataset, Metric
from dropbench.study.experiment import Data, Experiment, Recipe, Split
from dropbench.study.feed import build_model
from dropbench.study.splits import Splits

RATES = (0, 0.2, 0.5, 0.8)
PLACEMENTS = {"hidden": ("dropout",), "input": ("input_dropout",), "both": ("input_dropout", "dropout")}
FOLDS = 5
VALIDATION = 0.15
STEPS = 2000
# For what numpy32 cannot train: the others, with what each needs. JAX is the fastest once it has compiled.
FRAMEWORKS = {"jax": "optax", "torch": "torch", "keras": "keras", "mxnet": "mxnet"}
MAX_VARIANTS = 200
Values = str | Sequence[Any]  # a list, or 'a,b'


def sweep(
    data: Any,
    target: Any = None,
    *,
    rates: Values = RATES,
    placement: Values = "hidden",
    width: Values = (),
    vary: Sequence[str] | dict[str, Sequence[Any]] = (),
    folds: int | None = None,
    epochs: int | None = None,
    metric: Metric | None = None,
    **options: Any,
) -> Results:
    """Train a network on `data` at each dropout rate, and say which rate is best.

    `data` is a table's file, a folder of images, a DataFrame, or an array with `target` as a second array.
    The other options are those of the command line.
    """
    reading = {name: options.pop(name) for name in Data.model_fields if name in options}
    parsed, files = Options.parse(options), {}
    changes = _changes(width, vary)
    variants = _variants(_values(rates), _values(placement), changes)
    if target is not None and np.ndim(target) == 0:
        reading["target"], target = str(target), None
    elif _names_columns(target, data):
        reading["target"], target = target[0] if len(target) == 1 else target, None
    with TemporaryDirectory() as scratch:
        # Data from memory is saved beside the results, so that the experiment can be run again.
        for field, given, y in (("path", data, target), ("test", reading.pop("test", None), None)):
            if isinstance(given, str | Path):
                if y is not None:
                    raise UsageError("beside a file, the target is the name of a column, and not an array")
                reading[field] = str(located(Path(), str(given)))
            elif given is not None:
                reading[field] = name = "data.parquet" if field == "path" else "test.parquet"
                files[name] = _parquet(*given) if isinstance(given, tuple) else _parquet(given, y)
                Path(scratch, name).write_bytes(files[name])
        source = _source(reading)
        dataset = load_dataset(source.relative_to(Path(scratch)))
    if parsed.progress:
        print(*dataset.notes, *how_columns_were_read(dataset.columns), sep="\n", file=sys.stderr)
    split = _split(dataset, folds)
    experiment = _experiment(source, dataset, split, variants, epochs, metric or _metric(dataset, split, parsed.seed))
    if not parsed.named_frameworks():
        parsed = parsed.replace(frameworks=_fastest(experiment, dataset, parsed.device))
    if "timing" not in options and len(parsed.named_frameworks()) == 1:  # there is nothing to rank
        parsed = parsed.replace(timing=False)
    request = Request("sweep", ["run", "experiment.toml"], [experiment], parsed, data=dataset, files=files)
    with executed(request) as folder:
        return write_report(folder)


def _names_columns(target: Any, data: Any) -> bool:
    """A list beside a file names its columns. Beside a DataFrame, it does so unless it has a label for each row."""
    if not isinstance(target, list | tuple):
        return False
    return isinstance(data, str | Path) or (
        isinstance(data, pd.DataFrame) and len(target) != len(data) and set(target) <= set(data)
    )


def _values(given: Values) -> list[Any]:
    if not isinstance(given, str):
        return list(given) if isinstance(given, list | tuple) else np.ravel(given).tolist()
    try:
        return tomllib.loads(f"values = [{given}]")["values"]
    except tomllib.TOMLDecodeError:
        return [word.strip() for word in given.split(",")]


def _source(reading: dict[str, Any]) -> Data:
    kind = "images" if Path(reading.get("path", "")).is_dir() else "table"
    if odd := set(reading) - {"path", "backbone"} if kind == "images" else set(reading) & {"backbone"}:
        raise UsageError(f"--{odd.pop()} does not apply to {'a folder of images' if kind == 'images' else 'a table'}")
    reading |= {
        name: [reading[name]] for name in ("ignore", "keep", "categorical") if isinstance(reading.get(name), str)
    }
    if (backbone := reading.get("backbone")) and Path(backbone).is_dir():
        reading["backbone"] = str(Path(backbone).resolve())
    return Data.parse({"source": kind} | reading)


def _parquet(x: Any, y: Any = None) -> bytes:
    table = x if isinstance(x, pd.DataFrame) else pd.DataFrame(np.reshape(x, (len(x), -1))).add_prefix("x")
    table = with_dates_as_a_column(table)
    if y is not None:
        if np.size(y) != len(table):
            raise UsageError(f"the target needs a value for each of {len(table)} rows, and has the shape {np.shape(y)}")
        table = pd.concat([table, pd.Series(np.ravel(y), name="target")], axis=1)
    table = table.rename(columns=str).infer_objects()
    if table.columns.has_duplicates:
        raise UsageError(f"two columns are called {table.columns[table.columns.duplicated()][0]!r}; rename one")
    mixed = table.columns[table.dtypes == np.dtype(object)]
    return table.astype(dict.fromkeys(mixed, "string")).to_parquet()


def _changes(width: Values, vary: Sequence[str] | dict[str, Sequence[Any]]) -> dict[str, list[Any]]:
    pairs = vary.items() if isinstance(vary, dict) else (text.partition("=")[::2] for text in vary)
    changes = {field.strip(): _values(values) for field, values in pairs}
    for field, values in changes.items():
        if field.partition(".")[0] not in Recipe.model_fields or field.count(".") != 1 or not values:
            raise UsageError(f"--vary {field}: give PART.FIELD=A,B, with a PART of {', '.join(Recipe.model_fields)}")
    return ({"width": widths} if (widths := _values(width)) else {}) | changes


def _variants(rates: list[Any], placements: list[Any], changes: dict[str, list[Any]]) -> dict[str, dict[str, Any]]:
    """Every combination. Each one's control is the same without dropout, so rate 0 is always tried."""
    try:
        rates = sorted({0.0, *map(float, rates)})
    except (TypeError, ValueError):
        raise UsageError(f"--rates: give numbers such as 0,0.2,0.5, not {','.join(map(str, rates))}") from None
    if len(rates) < 2 or not all(0 <= rate <= 1 for rate in rates):
        raise UsageError("--rates: each is the share to drop, from 0 to 1, and one must be above 0")
    if not placements or not all(isinstance(each, str) and each in PLACEMENTS for each in placements):
        raise UsageError(f"--placement: choose from {', '.join(PLACEMENTS)}")
    if len(rates) * len(placements) * np.prod([len(values) for values in changes.values()]) > MAX_VARIANTS:
        raise UsageError(f"this makes more than {MAX_VARIANTS} variants; vary fewer things at once")
    variants = {}
    for values, rate, placement in product(product(*changes.values()), rates, placements):
        fields = dict(zip(changes, values, strict=True))
        words = [f"{field.rpartition('.')[2]}={value}" for field, value in fields.items() if len(changes[field]) > 1]
        where = [placement] if rate and len(placements) > 1 else []
        name = " ".join([f"{rate:g}", *where, *words])
        variant: dict[str, Any] = {"control": " ".join(["0", *words])} if rate else {}
        for field, value in (fields | {f"network.{each}": rate for each in PLACEMENTS[placement] if rate}).items():
            part, _, key = field.rpartition(".")
            variant.setdefault(part or "network", {})[key] = value
        variants[name] = variant
    return variants


def _split(data: Dataset, folds: int | None) -> Split:
    fields: dict[str, Any] = {"validation": VALIDATION}
    most = len(data.y) if data.groups is None else len(np.unique(data.groups))
    if data.times is not None:
        fields["by_time"], most = True, len(np.unique(data.times)) - 1
    if data.train_rows:
        if folds is not None:
            raise UsageError("--folds does not apply to data that has a test part of its own")
        return Split.parse(fields)
    return Split.parse(fields | {"folds": max(2, min(FOLDS, most)) if folds is None else folds})


def _metric(data: Dataset, split: Split, seed: int) -> Metric:
    if not data.uneven:
        return data.metric
    return "roc_auc" if Splits(split, data, seed).have_roc_auc() else "log_loss"


def _fastest(experiment: Experiment, data: Dataset, device: str) -> str:
    models = (build_model(experiment.recipe(variant), data, len(data.y)) for variant in experiment.variants)
    if device != "cpu":
        return "torch" if find_spec("torch") else "keras"
    if not any(map(unsupported, models)):
        return "numpy32"
    return next((name for name, module in FRAMEWORKS.items() if find_spec(module)), "numpy")


def _experiment(
    source: Data, data: Dataset, split: Split, variants: dict[str, Any], epochs: int | None, metric: Metric
) -> Experiment:
    """A network and a length of training that suit the data's size. No score enters the choice."""
    if split.by_time:
        source = source.replace(time=data.time_column)
    rows = data.train_rows or len(data.y) * (FOLDS - 1) // FOLDS
    batch_size = 32 if rows <= 10_000 else 128 if rows <= 100_000 else 1024
    hidden = [64 if data.x.shape[1] <= 100 else 128] * 2
    usual_epochs = int(np.clip(STEPS * batch_size // max(1, rows), 10, 200))
    if source.source == "images":
        hidden, usual_epochs = [100], 30
    for variant in variants.values():
        if "width" in (network := variant.get("network", {})):
            network["hidden"] = [network.pop("width")] * len(hidden)
    fields = {
        "name": Path(str(source.path)).stem or "data",
        "repeats": 5 if rows * data.x.shape[1] <= 2_000_000 and rows <= 5000 else 1,
        "data": source.model_dump(exclude_unset=True),
        "split": split.model_dump(exclude_unset=True),
        "metric": metric,
        "network": {"hidden": hidden},
        "optimizer": {"kind": "adam", "learning_rate": 0.001},
        "training": {"epochs": usual_epochs if epochs is None else epochs, "batch_size": batch_size},
        "variants": variants,
    }
    return Experiment.parse(fields, "sweep")
