"""From a user's table to features and a target, with a note of all that was understood or left out."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from dropbench.errors import UsageError
from dropbench.network import Array
from dropbench.study.data import MAX_CLASSES, Dataset
from dropbench.study.experiment import Data

from . import columns
from .files import check_size, read_table

MAX_CATEGORIES = 200
FEW_VALUES = 20  # whole numbers with no more distinct values are classes


def load(data: Data) -> Dataset:
    notes: list[str] = []
    table = read_table(Path(str(data.path)), data, notes)
    named, train_rows = table.attrs.get("named", True), table.attrs.get("train_rows")
    if table.columns.has_duplicates:
        raise UsageError(f"two columns are called {table.columns[table.columns.duplicated()][0]!r}; rename one")
    decimal = _decimal(table, data)
    if data.test:
        train_rows, table = len(table), pd.concat([table, _test_table(table, data, notes)], ignore_index=True)
    target = _column(table, data.target, "target") if data.target else table.columns[-1]
    group = _column(table, data.group, "group") if data.group else None
    left_out = {_column(table, name, "ignore"): "as asked" for name in data.ignore}
    if group:
        left_out[group] = "the group"
    if target in left_out:
        raise UsageError(f"{target!r} is the target, so it cannot also be ignored or be the group")

    y, classes = _target(target, table[target], data, decimal)
    usable = y >= 0 if classes else ~np.isnan(y)
    if not usable.all():
        notes.append(f"Rows left out, as they have no target: {np.count_nonzero(~usable):,}.")
    kept = {_column(table, name, "keep") for name in data.keep}
    table = table[usable]
    x = _features(table.drop(columns=target), decimal, named, kept, left_out, notes)
    y, train_rows = y[usable], train_rows and int(usable[:train_rows].sum())
    groups = _groups(group, table[group], train_rows) if group else None
    if train_rows and classes and (unseen := set(y[train_rows:]) - set(y[:train_rows])):
        raise UsageError(
            f"the class {classes[unseen.pop()]!r} is in the test rows alone; mend its label, or remove those rows"
        )
    copies, distinct = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(x), index=False))
    # Where most rows repeat, they are a few discrete cases and not copies.
    if groups is None and not train_rows and len(x) / 2 < len(distinct) < len(x):
        groups = copies
        notes.append(f"Rows that repeat another's features, and so stay in its fold: {len(x) - len(distinct):,}.")
    notes[:0] = [f"{len(y):,} rows and {x.shape[1]:,} features.", f"The target is {target!r}: {_task(y, classes)}."]
    return Dataset(
        x=x, y=y, classes=classes, standardize=True, train_rows=train_rows, groups=groups, notes=tuple(notes)
    )


def _task(y: Array, classes: tuple[str, ...]) -> str:
    if not classes:
        return "regression"
    sizes = [f"{name} ({size:,})" for name, size in zip(classes, np.bincount(y), strict=False)]
    return f"classification into {len(classes)} classes: {_some(sizes)}"


def read_inputs(path: Path, width: int) -> Array:
    """Rows of `width` numbers for a trained model, just as the file has them."""
    if path.suffix.lower() in (".npy", ".npz"):
        try:
            loaded = np.load(path, allow_pickle=False)
            arrays = [loaded] if isinstance(loaded, np.ndarray) else [loaded[name] for name in sorted(loaded.files)]
        except Exception as error:
            raise UsageError(f"{path} cannot be read as arrays: {error}") from None
        fitting = [array for array in arrays if array.ndim > 1 and len(array) and array[0].size == width]
        if not fitting:
            raise UsageError(f"{path} has no array with {width} values in each row, which the model takes")
        return min(fitting, key=len)  # of a training and a test part, the test part
    data = Data(source="table", path=str(path))
    table = read_table(path, data, [])
    if table.shape[1] not in (width, width + 1):
        raise UsageError(f"{path} has {table.shape[1]} columns; the model takes {width}, which a target may follow")
    decimal, found = _decimal(table, data), []
    for name, column in list(table.items())[:width]:
        if (values := columns.numbers(name, column, decimal)) is None:
            raise UsageError(f"{path}: column {name!r} is not numeric; give the inputs as the model gets them")
        found.append(values)
    return np.column_stack(found)


def _column(table: pd.DataFrame, name: str, option: str) -> str:
    spellings = (name.strip().casefold(), f"column {name}")
    found = [name] if name in table else [each for each in table.columns if each.casefold() in spellings]
    if not found and name.isdigit() and 0 < int(name) <= table.shape[1]:
        found = [table.columns[int(name) - 1]]
    if len(found) != 1:
        choices = ", ".join(table.columns[:40]) + ", ..." * (table.shape[1] > 40)
        raise UsageError(f"--{option}: there is no column {name!r}; choose from {choices}")
    return found[0]


def _decimal(table: pd.DataFrame, data: Data) -> str | None:
    """The table's decimal mark, or None if nothing tells."""
    cells = [column.iloc[:500] for _, column in table.items() if columns.is_text(column)]
    marks = columns.decimal_marks(pd.concat(cells)) if cells else set()
    usual = "." if table.attrs.get("separator", ",") in ", " else None
    return data.decimal or (marks.pop() if len(marks) == 1 else usual)


def _test_table(train: pd.DataFrame, data: Data, notes: list[str]) -> pd.DataFrame:
    test = read_table(Path(str(data.test)), data, [])
    if not test.attrs.get("named", True) and test.shape[1] == train.shape[1]:
        test = test.set_axis(train.columns, axis=1)
    spellings = {name.casefold(): name for name in train.columns}
    test = test.rename(columns=lambda name: name if name in train else spellings.get(name.casefold(), name))
    if odd := sorted(set(train.columns) ^ set(test.columns)):
        raise UsageError(f"--test: the column {odd[0]!r} is in only one of the two files; give both the same columns")
    notes.append(f"The test rows are the {len(test):,} of {Path(str(data.test)).name}.")
    return test[train.columns]


def _target(name: str, column: pd.Series, data: Data, decimal: str | None) -> tuple[Array, tuple[str, ...]]:
    values = None if pd.api.types.is_bool_dtype(column.dtype) else columns.numbers(name, column, decimal)
    if values is None:
        if data.task == "regression":
            raise UsageError(f"the target {name!r} is not numeric, so it cannot be a regression; see --target")
        y, classes = columns.categories(column)
    else:
        y, distinct = pd.factorize(values, sort=True)
        classes = [f"{value:.12g}" for value in distinct[: MAX_CLASSES + 1]]
        if len(classes) > 1 and (data.task == "regression" or (data.task is None and not _are_labels(values))):
            return values.to_numpy(), ()
    if len(classes) < 2:
        has = f"the one value {classes[0]!r}" if classes else "no values"
        raise UsageError(f"the target {name!r} has {has}, and needs at least two; see --target")
    if len(classes) > MAX_CLASSES or len(classes) > max(2, len(y) / 2):
        raise UsageError(
            f"the target {name!r} has too many classes for its rows, or over {MAX_CLASSES}; see --target and --task"
        )
    return y.astype(np.int64), tuple(classes)


def _are_labels(values: pd.Series) -> bool:
    sizes = values.value_counts()
    if len(sizes) == 2 or (sizes.index % 1).any():
        return len(sizes) == 2
    numbered = sizes.index.min() in (0, 1) and np.ptp(sizes.index) + 1 == len(sizes) <= 100 and sizes.min() >= 5
    return bool(len(sizes) <= FEW_VALUES or numbered)


def _groups(name: str, column: pd.Series, train_rows: int | None) -> Array:
    groups, _ = columns.categories(column)
    if (groups < 0).any():
        raise UsageError(f"--group: column {name!r} is empty in data row {column.index[groups < 0][0] + 1}; fill it in")
    if train_rows and set(groups[:train_rows]) & set(groups[train_rows:]):
        raise UsageError(
            f"--group: some values of {name!r} are in both the training and the test rows; move them to one"
        )
    return groups


def _features(
    table: pd.DataFrame, decimal: str | None, named: bool, kept: set[str], left_out: dict[str, str], notes: list[str]
) -> Array:
    """Numbers as they are, and categories one-hot. Scaling and filling gaps wait for each training fold."""
    from sklearn.preprocessing import OneHotEncoder

    parts, encoded, gaps = [], [], 0
    for place, (name, column) in enumerate(table.items()):
        if name in left_out:
            continue
        if not pd.api.types.is_numeric_dtype(column.dtype) and columns.is_date(column):
            left_out[name] = "dates"
            continue
        labelled = bool(columns.IDENTIFIER.search(name)) and name not in kept
        values = None if labelled else columns.numbers(name, column, decimal)
        codes = columns.categories(column)[0] if values is None else np.empty(0)
        distinct = len(np.unique(codes)) if values is None else min(2, values.nunique())
        if distinct < 2:
            left_out[name] = "one value throughout"
        elif values is not None and name not in kept and columns.counts_rows(values, place == 0, named):
            left_out[name] = "row numbers or identifiers; see --keep"
        elif values is not None:
            gaps += int(values.isna().sum())
            far = abs(values.mean()) > 1e4 * values.std()  # float32 would lose the differences
            parts.append((values - values.min() * far).to_numpy(np.float32)[:, None])
        elif name not in kept and distinct > min(MAX_CATEGORIES, len(column) / 2):
            left_out[name] = "identifiers or free text; see --keep"
        else:
            check_size(len(table), distinct + sum(part.shape[1] for part in parts))
            encoder = OneHotEncoder(drop="if_binary", sparse_output=False, dtype=np.float32)
            parts.append(encoder.fit_transform(np.reshape(codes, (-1, 1))))
            encoded.append(name)
    by_reason = defaultdict(list)
    for name, reason in left_out.items():
        by_reason[reason].append(name)
    omitted = [f"Left out ({reason}): {_some(names)}." for reason, names in by_reason.items()]
    if not parts:
        raise UsageError(" ".join(["no column is left to learn from.", *omitted]))
    notes += omitted + [f"Categories, one-hot: {_some(encoded)}."] * bool(encoded)
    notes += [f"Missing numbers, each filled with its training fold's mean: {gaps:,}."] * bool(gaps)
    return np.hstack(parts)


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + f" and {len(names) - 10} more" * (len(names) > 10)
