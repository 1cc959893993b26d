"""Rows to predict, read as the table that a model learned from was read."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dropbench.errors import UsageError
from dropbench.network import Array
from dropbench.study.encoding import Encoding, Numbers
from dropbench.study.experiment import Data

from . import features
from .files import check_size, read_table
from .tables import data_rows, decimal_mark, some, spelled_as


def features_of(rows: Any, encoding: Encoding, reading: dict[str, Any], notes: list[str]) -> Array:
    """`rows` is a file, a DataFrame or an array, and `reading` may give a file's header, decimal mark and sheet."""
    if odd := set(reading) - {"header", "decimal", "sheet"}:
        raise UsageError(f"there is no option {odd.pop()!r}; choose from out, samples, header, decimal and sheet")
    data = Data.parse({"source": "table"} | reading)
    if isinstance(rows, str | Path):
        return _encoded(read_table(Path(rows), data, notes, known=encoding), data, encoding, notes)
    return _encoded(_from_memory(rows, encoding), data, encoding, notes)


def _from_memory(rows: Any, encoding: Encoding) -> pd.DataFrame:
    if isinstance(rows, pd.DataFrame):
        table = rows.reset_index(drop=True).rename(columns=str)
        if table.columns.has_duplicates:
            raise UsageError(f"two columns are called {table.columns[table.columns.duplicated()][0]!r}; rename one")
        table.attrs = {}
        return table
    if np.ndim(rows) < 2:
        raise UsageError(f"give a row for each prediction, and not an array of the shape {np.shape(rows)}")
    array = rows if isinstance(rows, np.ndarray) else np.array(rows, dtype=object)
    table = pd.DataFrame(array.reshape(len(array), int(np.prod(array.shape[1:])))).infer_objects().rename(columns=str)
    table.attrs = {"named": False}
    return table


def _encoded(table: pd.DataFrame, data: Data, encoding: Encoding, notes: list[str]) -> Array:
    if not len(table):
        raise UsageError("there are no rows to predict")
    saved_alike = table.attrs.get("separator") == encoding.separator
    decimal = decimal_mark(table, data, encoding.decimal if saved_alike else None)
    table = _with_known_names(table, encoding)
    check_size(len(table), sum(feature.width for feature in encoding.features))
    parts = []
    for feature in encoding.features:
        values = features.read_again(feature, table[feature.name], decimal)
        parts.append(features.encoded(feature, values))
        if len(odd := features.odd_rows(feature, values)):
            fate = "a category that the model has not seen, and counts as unknown"
            if isinstance(feature, Numbers):
                fate = "a value far from all that the model has seen, and counts as the nearest of those"
            notes.append(f"In {data_rows(odd)}, column {feature.name!r} has {fate}.")
    return np.hstack(parts)


def _with_known_names(table: pd.DataFrame, encoding: Encoding) -> pd.DataFrame:
    """Columns are matched by name where both tables have names, and otherwise by place."""
    needed, named = [feature.name for feature in encoding.features], table.attrs.get("named", True)
    table = spelled_as(table, needed)
    table.attrs = {}  # pandas copies them at every step
    missing = [name for name in needed if name not in table]
    places = {str(place): name for place, name in enumerate(encoding.header)}
    if named and missing and set(table.columns) <= set(places):  # numbered from 0, as pandas does
        if not encoding.named and set(needed) <= set(table.columns.map(places)):
            return table.rename(columns=places)
        table, named = table[sorted(table.columns, key=int)], False
    if named and (encoding.named or not missing):
        if missing:
            raise UsageError(
                f"the model needs the column {some(list(map(repr, missing)))}; there are only {some(list(table), 40)}"
            )
        return table
    without_target = [name for name in encoding.header if name not in encoding.targets]
    for names in (encoding.header, without_target, needed):
        if len(names) == table.shape[1]:
            return table.set_axis(list(names), axis=1)
    raise UsageError(
        f"there are {table.shape[1]} columns, and the model needs the {len(without_target)} that it learned from, "
        f"in their order: {some(without_target, 40)}"
    )
