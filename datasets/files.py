"""From a file to a DataFrame of named columns. Cells of text files stay text here; `columns` interprets them."""

import csv
import io
import zipfile
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from bs4 import UnicodeDammit

from dropbench.dataset import MAX_ROWS, MAX_VALUES
from dropbench.errors import UsageError
from dropbench.experiment import Data

from .columns import is_missing, looks_numeric

MAX_BYTES = 2_000_000_000  # of a file, once unpacked
SEPARATORS = "\t;|, "  # of equally good ones the first wins, as commas may be decimal marks
HEAD = 200  # lines that the layout is told from
TOTALS = r"(?i)(grand |sub)?totals?:?|sum:?|average:?"


def read_table(path: Path, data: Data, notes: list[str]) -> pd.DataFrame:
    """`attrs` may say whether the columns were `named`, and give the `separator` and the `train_rows`."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    readers = {
        ".xlsx": _workbook,
        ".xlsm": _workbook,
        ".parquet": _parquet,
        ".pq": _parquet,
        ".arff": _arff,
        ".npz": _npz,
    }
    try:
        size = path.stat().st_size
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(entry.file_size for entry in archive.infolist())
        if size > MAX_BYTES:
            raise UsageError(f"it holds {size / 1e9:.1f} GB, and the limit is {MAX_BYTES / 1e9:g} GB; use a sample")
        if not size:
            raise UsageError("it is empty")
        table = readers.get(path.suffix.lower(), _text)(path, data, notes)
        check_size(*table.shape)
    except UsageError as error:
        raise UsageError(f"{path.name}: {error}") from None
    except Exception as error:  # each library has its own errors for a damaged or foreign file
        raise UsageError(
            f"{path.name} cannot be read as {path.suffix or 'text'}: {str(error)[:200] or repr(error)}"
        ) from None
    if table.empty:
        raise UsageError(f"{path.name} has no rows of data")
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


def _split(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell.strip()]


def _is_title(row: list[str], width: int) -> bool:
    """A blank line, or a few words above the table."""
    cells = _filled(row)
    if not cells or (row[0].startswith("#") and len(row) != width):
        return True
    sparse = len(cells) == 1 or len(cells) <= (width / 2 if len(row) < width else width / 3)
    return sparse and not looks_numeric(pd.Series(cells[:1])).iloc[0]


def _text(path: Path, data: Data, notes: list[str]) -> pd.DataFrame:
    text = _decoded(path).rstrip("\x1a")
    head = text[:5_000_000]
    widths = {
        each: Counter(len(row) for row in islice(_split(head, each), HEAD) if _filled(row)) for each in SEPARATORS
    }
    if not widths[","]:
        raise UsageError("it is empty")
    usual = {
        each: found.most_common(1)[0] for each, found in widths.items() if found and found.most_common(1)[0][0] > 1
    }
    if not usual:
        raise UsageError("it has one column; it needs features and a target, separated by commas, semicolons or tabs")
    separator = max(
        [each for each in usual if each != " "] or " ", key=lambda each: round(usual[each][1] / widths[each].total(), 1)
    )
    width, titles = usual[separator][0], 0
    if separator == " ":
        text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    for row in (lines := _split(text[:5_000_000], separator)):
        if not _is_title(row, width) or lines.line_num > HEAD:
            break
        titles = lines.line_num
        notes += [f"Line {titles} is read as a title."] * bool(_filled(row))

    names = list(map(str, range(width)))
    try:
        grid = pyarrow.csv.read_csv(
            io.BytesIO(text.encode() + b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=titles, block_size=1 << 24, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(separator + ' \t"') else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        for row in (lines := _split(text, separator)):
            if lines.line_num > titles and _filled(row) and len(row) != width:
                raise UsageError(
                    f"line {lines.line_num} has {len(row)} values, where most have {width}; mend or remove it"
                ) from None
        raise
    check_size(*grid.shape)
    table = _named(grid.to_pandas(), data, notes)
    table.attrs["separator"] = separator
    return table


def _workbook(path: Path, data: Data, notes: list[str]) -> pd.DataFrame:
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, keep_default_na=False, engine="openpyxl")
    tables = {name: sheet for name, sheet in sheets.items() if min(sheet.shape) > 1}
    if not tables:
        raise UsageError("it has no sheet with a table")
    if data.sheet not in tables and (data.sheet or len(tables) > 1):
        raise UsageError(f"choose a sheet with --sheet, from {', '.join(tables)}")
    grid = tables[data.sheet or next(iter(tables))].fillna("#N/A")  # a cell with an error
    width = (grid != "").any().sum()
    while len(grid) and _is_title(row := grid.iloc[0].tolist(), width):
        notes += [f"Row {grid.index[0] + 1} is read as a title."] * bool(_filled(row))
        grid = grid.iloc[1:]
    return _named(grid, data, notes)


def _named(grid: pd.DataFrame, data: Data, notes: list[str]) -> pd.DataFrame:
    """A grid of text without its empty rows and columns, under its header if it has one."""
    grid = grid.apply(lambda column: column.astype(str).str.strip().str.replace(r'^"(.*)"$', r"\1", regex=True))
    filled = grid != ""
    grid = grid.loc[filled.any(axis=1), filled.any()]
    if len(grid) < 2:
        raise UsageError("it has no rows of data")
    named = _has_header(grid.iloc[:2000]) if data.header is None else data.header
    names = [f"column {place}" for place in range(1, grid.shape[1] + 1)]
    if named:
        names = [name or f"unnamed {place}" for place, name in enumerate(grid.iloc[0], start=1)]
        headers = (grid == grid.iloc[0]).all(axis=1)
        notes += ["The header is repeated further down, and left out there."] * bool(headers.sum() > 1)
        grid = grid[~headers]
        if len(grid) > 2 and not looks_numeric(grid.iloc[0]).any() and _words_over_numbers(grid.iloc[:2000]):
            notes.append("The row under the header is left out, as it holds units or descriptions.")
            grid = grid.iloc[1:]
    else:
        notes.append("The first row is read as data, as it looks like the others (see --header).")
    if len(grid) and (total := grid.iloc[-1].str.fullmatch(TOTALS) & ((grid == grid.iloc[-1]).sum() == 1)).any():
        notes.append(f"The last row is left out as a summary ({grid.iloc[-1][total].iloc[0]}).")
        grid = grid.iloc[:-1]
    table = grid.set_axis(names, axis=1).reset_index(drop=True)
    table.attrs["named"] = named
    return table


def _numeric_columns(grid: pd.DataFrame) -> pd.Series:
    return grid.apply(lambda column: looks_numeric(column[~is_missing(column)]).mean() > 0.9)


def _words_over_numbers(grid: pd.DataFrame) -> bool:
    return bool((~looks_numeric(grid.iloc[0]) & ~is_missing(grid.iloc[0]) & _numeric_columns(grid.iloc[1:])).any())


def _has_header(grid: pd.DataFrame) -> bool:
    first, rest = grid.iloc[0], grid.iloc[1:]
    words = ~looks_numeric(first) & ~is_missing(first)
    numbered = [cell for cell in first.iloc[:-1] if cell]
    if _words_over_numbers(grid) or (len(numbered) > 2 and numbered == list(map(str, range(len(numbered))))):
        return True
    categories = words & (rest.nunique() <= len(rest) / 2)
    if (categories & (rest == first).any()).any() or not categories.any():
        return bool(words.all() and not categories.any())
    if _numeric_columns(rest).any():
        raise UsageError("its first row could be column names or data; say which with --header or --no-header")
    return True


def _parquet(path: Path, _: Data, __: list[str]) -> pd.DataFrame:
    file = pyarrow.parquet.ParquetFile(path)
    check_size(file.metadata.num_rows, file.metadata.num_columns)
    return file.read().to_pandas().reset_index(drop=True).rename(columns=str)


def _arff(path: Path, _: Data, __: list[str]) -> pd.DataFrame:
    from scipy.io import arff

    table = pd.DataFrame(arff.loadarff(io.StringIO(_decoded(path).strip(), newline=None))[0])
    nominal = table.select_dtypes(object)
    return table.assign(**{name: nominal[name].str.decode("utf-8").astype("category") for name in nominal})


def _npz(path: Path, _: Data, __: list[str]) -> pd.DataFrame:
    with np.load(path, allow_pickle=False) as archive:
        arrays = {name.lower(): archive[name] for name in archive.files}
    parts = next(
        (
            parts
            for parts in (("_train", "_test"), ("",))
            if {f"{a}{part}" for part in parts for a in "xy"} <= set(arrays)
        ),
        (),
    )
    pairs = [(arrays[f"x{part}"], arrays[f"y{part}"]) for part in parts]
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
    table = (
        pd.DataFrame(x.reshape(len(x), -1))
        .rename(columns=lambda place: f"x{place}")
        .join(pd.Series(y.ravel(), name="y"))
    )
    table.attrs["train_rows"] = len(pairs[0][0]) if len(pairs) == 2 else None
    return table
