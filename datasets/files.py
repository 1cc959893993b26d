"""From a file to a DataFrame of named columns. Cells of text files stay text here; `columns` interprets them."""

import re
import zipfile
from pathlib import Path

import arff
import numpy as np
import pandas as pd
from bs4 import UnicodeDammit

from dropbench.errors import UsageError, brief
from dropbench.paths import no_file
from dropbench.study.data import MAX_ROWS, MAX_VALUES
from dropbench.study.encoding import Encoding
from dropbench.study.experiment import Data

from . import layout

MAX_BYTES = 2_000_000_000  # of a file, once unpacked


def read_table(path: Path, data: Data, notes: list[str], known: Encoding | None = None) -> pd.DataFrame:
    """`attrs` may say that the columns were not `named` or are `typed`, and give the `separator` and `train_rows`.

    `known` is how an earlier table with the same columns was read.
    """
    if not path.is_file():
        raise UsageError(no_file(path))
    grids = {".xlsx": _workbook, ".xlsm": _workbook}
    typed = {".arff": _arff, ".npz": _npz, ".parquet": _parquet, ".pq": _parquet}
    try:
        size = path.stat().st_size
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(entry.file_size for entry in archive.infolist())
        if size > MAX_BYTES:
            raise UsageError(f"it holds {size / 1e9:.1f} GB, and the limit is {MAX_BYTES / 1e9:g} GB; use a sample")
        if not size:
            raise UsageError("it is empty")
        if (suffix := path.suffix.lower()) in typed:
            table = typed[suffix](path)
        else:
            table = layout.under_header(grids.get(suffix, _text)(path, data, notes), data.header, notes, known)
        check_size(*table.shape)
    except UsageError as error:
        raise UsageError(f"{path.name}: {error}") from None
    except Exception as error:  # each library has its own errors for a damaged or foreign file
        raise UsageError(f"{path.name} cannot be read as {path.suffix or 'text'}: {brief(error)}") from None
    if table.empty:
        raise UsageError(f"{path.name} has no rows of data")
    if table.columns.has_duplicates:
        raise UsageError(f"two columns are called {table.columns[table.columns.duplicated()][0]!r}; rename one")
    return table


def check_size(rows: int, columns: int) -> None:
    if rows > MAX_ROWS or rows * columns > MAX_VALUES:
        raise UsageError(
            f"{rows:,} rows of {columns:,} columns are past the limits of {MAX_ROWS:,} rows and {MAX_VALUES:,} values; "
            "use a sample"
        )


def _decoded(path: Path) -> str:
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise UsageError(
            "it is not a table; use CSV or TSV in UTF-8, xlsx, Parquet, ARFF or npz, or a folder of images"
        )
    return text


def _text(path: Path, data: Data, notes: list[str]) -> pd.DataFrame:
    grid = layout.text_grid(_decoded(path).rstrip("\x1a"), notes)
    check_size(*grid.shape)
    return grid


def _workbook(path: Path, data: Data, notes: list[str]) -> pd.DataFrame:
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, keep_default_na=False, engine="openpyxl")
    tables = {name: sheet for name, sheet in sheets.items() if len(sheet) > 1}
    tables = {name: sheet for name, sheet in tables.items() if sheet.shape[1] > 1} or tables
    if not tables:
        raise UsageError("it has no sheet with a table")
    if data.sheet not in tables and (data.sheet or len(tables) > 1):
        raise UsageError(f"choose a sheet with --sheet, from {', '.join(tables)}")
    grid = tables[data.sheet or next(iter(tables))].fillna("#N/A")  # a cell with an error
    return layout.under_titles(grid, notes)


def _parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path)
    check_size(file.metadata.num_rows, file.metadata.num_columns)
    table = with_dates_as_a_column(file.read().to_pandas()).rename(columns=str)
    table.attrs = {"typed": True}
    return table


def with_dates_as_a_column(table: pd.DataFrame) -> pd.DataFrame:
    dated = isinstance(table.index, pd.DatetimeIndex | pd.PeriodIndex) and table.index.name not in table
    return table.reset_index(drop=not dated)


def _arff(path: Path) -> pd.DataFrame:
    # The library knows no dates, so they reach us as text.
    dates = r"""(?im)^(\s*@attribute\s+(?:'[^']*'|"[^"]*"|\S+)\s+)date\b.*"""
    found = arff.loads(re.sub(dates, r"\1string", "\n".join(line.strip() for line in _decoded(path).splitlines())))
    table = pd.DataFrame(found["data"], columns=[name for name, _ in found["attributes"]])
    return table.astype({name: "category" for name, kind in found["attributes"] if isinstance(kind, list)})


def _npz(path: Path) -> pd.DataFrame:
    with np.load(path, allow_pickle=False) as archive:
        arrays = {name.lower(): archive[name] for name in archive.files}
    parts = ("_train", "_test") if {"x_train", "y_train", "x_test", "y_test"} <= set(arrays) else ("",)
    pairs = [(arrays[f"x{part}"], arrays[f"y{part}"]) for part in parts if {f"x{part}", f"y{part}"} <= set(arrays)]
    if not pairs and len(arrays) == 2:
        pairs = [tuple(sorted(arrays.values(), key=np.size, reverse=True))]
    if not pairs:
        raise UsageError(
            f"it needs the arrays x and y, or x_train, y_train, x_test and y_test; it has {', '.join(arrays)}"
        )
    for x, y in pairs:
        if len(x) != len(y) or y.size != len(y):
            raise UsageError(f"y needs one label or value for each of x's {len(x)} rows, and has the shape {y.shape}")
    x, y = (np.concatenate(each) for each in zip(*pairs, strict=True))
    table = pd.DataFrame(x.reshape(len(x), -1)).add_prefix("x").join(pd.Series(y.ravel(), name="y"))
    table.attrs = {"typed": True, "train_rows": len(pairs[0][0]) if len(pairs) == 2 else None}
    return table
