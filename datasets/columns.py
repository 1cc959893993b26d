"""What a column's cells mean: numbers as people write them, categories, dates and gaps."""

import re
import warnings
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dropbench.errors import UsageError

MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a", "<na>")
MISSING_NUMBER = (*MISSING, "none", "-", "--", "–", "—", ".", "missing", "unknown", "n.a.", "#div/0!", "#value!")
CURRENCY = r"[A-Z]{0,2}\p{Sc}|^(?:USD|EUR|GBP|CHF|JPY|INR|CAD|AUD|Rs\.?|Rp|kr\.?)[\p{Zs}]"
UNIT = r"^.*\d\p{Zs}?([\p{L}°][\p{L}°/²³]*\.?)$"
DATED = r"(?:1[7-9]|20)\d\d|\d[-/. ]+\w+[-/., ]+\d\d"  # without a year, '10-19' would pass for a date
CODE = r"[A-Z][^a-z]*\d[^a-z]*|\d{3}[\d/-]*[A-Z][^a-z]*|\d{3,}[-/]\d+|[A-Za-z]+[-_#]?\d{3,}|[0-9a-f]{8,}"
NUMBER = {
    decimal: rf"[+-]?(?:(?:(?:[1-9]\d{{0,2}}(?:[{thousands}]\d{{2,3}})*[{thousands}]\d{{3}}|\d+)"
    rf"(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?|(?i:inf|infinity))"
    for decimal, thousands in (".,", ",.")
}
PLAIN_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?"


def is_text(column: pd.Series) -> bool:
    return pd.api.types.is_string_dtype(column.dtype) and not isinstance(column.dtype, pd.CategoricalDtype)


def as_text(column: pd.Series) -> pd.Series:
    return column.astype("string[pyarrow]").fillna("").str.strip()


def is_missing(cells: pd.Series, spellings: Collection[str] = MISSING_NUMBER) -> pd.Series:
    return as_text(cells).str.lower().isin(spellings)


def _replaced(cells: pd.Series, pattern: str, replacement: str = "") -> pd.Series:
    """Arrow's patterns know Unicode's classes of characters, and Python's do not."""
    return pd.Series(pc.replace_substring_regex(pa.array(cells), pattern, replacement), cells.index, "string[pyarrow]")


def _bare(cells: pd.Series) -> pd.Series:
    """Without currencies, per cent signs and spaces, and with a plain minus in front."""
    cells = _replaced(as_text(cells), CURRENCY + r"|[%'’\p{Zs}]").str.replace("−", "-")
    return _replaced(cells, r"^\((.+)\)$|^(.+)-$", r"-\1\2")


def looks_numeric(cells: pd.Series) -> pd.Series:
    return _bare(cells).str.fullmatch(f"(?:{NUMBER['.']})|(?:{NUMBER[',']})").astype(bool)


def decimal_marks(cells: pd.Series) -> set[str]:
    """The marks that some cell can only be read with."""
    bare = _bare(cells)
    point, comma = (bare.str.fullmatch(NUMBER[mark]) for mark in ".,")
    return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}


def unit_of(column: pd.Series) -> str:
    """What follows most of the column's numbers, in the singular."""
    if not is_text(column):
        return ""
    cells = as_text(column.iloc[:: 1 + len(column) // 1000])
    cells = cells[~is_missing(cells)]
    units = _replaced(cells, UNIT + "|^.*$", r"\1").str.lower().str.replace(r"(..)s?\.?$", r"\1", regex=True)
    shares = units.value_counts(normalize=True)
    return shares.index[0] if len(shares) and shares.iloc[0] > 0.9 else ""


def without_unit(cells: pd.Series, unit: str) -> pd.Series:
    return _replaced(cells, rf"(?i)\p{{Zs}}?{unit}s?\.?$") if unit else cells


def numbers(name: str, column: pd.Series, decimal: str | None, unit: str = "", sure: bool = False) -> pd.Series | None:
    """The column as floats with NaN for gaps. If it holds something else: None, or an error if we are `sure` of it.

    `decimal` is the table's mark.
    """
    if pd.api.types.is_numeric_dtype(column.dtype):
        return _finite(name, column.astype(float))
    if not is_text(column) and not sure:
        return None
    cells = as_text(column)
    if not (plain := cells.str.fullmatch(PLAIN_NUMBER)).all():
        present = ~is_missing(cells)
        cells, plain = cells[present], plain[present]
    if decimal == "." and plain.all():  # the usual case, and quick
        return _finite(name, _floats(cells).reindex(column.index))
    cells = without_unit(cells, unit)
    if not (numeric := looks_numeric(cells)).all():
        if sure or _is_slip(cells[numeric], cells[~numeric]):
            fix = "mend it or empty the cell" if sure else "mend it, empty the cell, or --ignore the column"
            raise UsageError(f"{_cell(name, cells[~numeric])} among numbers; {fix}")
        return None
    bare, marks = _bare(cells), decimal_marks(cells)
    if len(marks) > 1:
        odd = min((cells[~bare.str.fullmatch(NUMBER[mark])] for mark in marks), key=len)
        raise UsageError(f"{_cell(name, odd)}, but other cells there have the other decimal mark; use one")
    mark = marks.pop() if marks else decimal
    if mark is None and (unclear := bare.str.contains("[.,]")).any():
        raise UsageError(
            f"{_cell(name, cells[unclear])}, where the mark may be a decimal or a thousands one; give --decimal"
        )
    values = _floats(bare.str.replace("." if mark == "," else ",", "").str.replace(",", "."))
    return _finite(name, values.where(~cells.str.contains("%"), values / 100).reindex(column.index))


def _is_slip(numeric: pd.Series, others: pd.Series) -> bool:
    """Whether the `others` are mistakes among quantities, and not codes among codes."""
    if numeric.str.fullmatch(r"\d+").all() and others.str.fullmatch(CODE).sum() > max(1, len(others) / 2):
        return False
    share = len(numeric) / (len(numeric) + len(others))
    return share >= 0.95 or (share > 0.5 and numeric.nunique() > 10)


def _floats(cells: pd.Series) -> pd.Series:
    return pd.Series(cells.astype("float64[pyarrow]").to_numpy(float), cells.index)


def _cell(name: str, cells: pd.Series) -> str:
    return f"column {name!r} has {str(cells.iloc[0])[:40]!r} in data row {cells.index[0] + 1}"


def _finite(name: str, values: pd.Series) -> pd.Series:
    if (huge := np.abs(values.to_numpy()) > 1e30).any():
        raise UsageError(
            f"{_cell(name, values[huge])}, which is infinite or too large to train on; mend it or empty the cell"
        )
    return values


def category_keys(spellings: pd.Series, cased: bool) -> pd.Series:
    """Spacing, and how a whole number is written, make no difference. Nor does case, unless `cased`."""
    keys = spellings.str.normalize("NFKC").str.replace(r"\s+", " ", regex=True)
    keys = keys.str.replace(r"^0*(\d+?)(?:[.,]0{1,2})?$", r"\1", regex=True)
    return keys if cased else keys.str.casefold()


def categories(column: pd.Series, na_is_a_value: bool = False) -> tuple[np.ndarray, list[str], bool]:
    """Each cell's category number (-1 for a gap), the categories' keys, and whether case tells them apart."""
    places, distinct = pd.factorize(as_text(column))
    spellings = pd.Series(distinct)
    cased = bool(spellings.str.len().max() == 1 and spellings.str.lower().duplicated().sum() > 5)  # an alphabet
    gaps = is_missing(spellings, MISSING)
    # 'NA' is a value among other abbreviations, and where gaps are left blank.
    others = spellings[~gaps]
    abbreviated = others.str.fullmatch("[A-Z]{2,5}").all() and not others.isin(["YES", "TRUE"]).any()
    if na_is_a_value or abbreviated or (spellings == "").any() or isinstance(column.dtype, pd.CategoricalDtype):
        gaps &= spellings != "NA"
    codes, keys = pd.factorize(category_keys(spellings, cased).mask(gaps & (spellings != "Na")), sort=True)
    return codes[places], keys.tolist(), cased


def dates(column: pd.Series) -> pd.Series | None:
    """The column as moments with NaT for gaps, or None if it holds something else."""
    if column.dtype.kind == "M":
        return column
    if pd.api.types.is_numeric_dtype(column.dtype):
        return None
    # In plain Python, as pandas' cost for each call adds up over thousands of columns.
    cells = [str(cell).strip() for cell in column.iloc[:: 1 + len(column) // 200].dropna().tolist()]
    cells = [cell for cell in cells if cell.lower() not in MISSING_NUMBER]
    dated = [cell for cell in cells if re.search(DATED, cell) and not re.fullmatch(r"-?\d*[.,]?\d*", cell)]
    if len(dated) <= 0.9 * len(cells) or _moments(pd.Series(dated)).dt.year.between(1700, 2200).mean() <= 0.9:
        return None
    return _moments(as_text(column))


def _moments(cells: pd.Series) -> pd.Series:
    day_first = bool(cells.str.match(r"(?:1[3-9]|[23]\d)[-/]|\d\d?\.").any())
    with warnings.catch_warnings(action="ignore"):  # about time zones' names
        return pd.to_datetime(cells, format="mixed", dayfirst=day_first, errors="coerce", utc=True)
