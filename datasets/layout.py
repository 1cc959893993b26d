"""Where the table stands in a text file or a sheet: its separator, titles, header and totals."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

import pandas as pd
import pyarrow as pa

from dropbench.errors import UsageError
from dropbench.study.encoding import Encoding

from .columns import as_text, is_missing, looks_numeric, unit_of, without_unit

SEPARATORS = "\t;|, "  # of equally good ones the first wins, as commas may be decimal marks
HEAD = 200  # lines that the layout is told from
CELLS_AT_ONCE = 1_000_000
TOTALS = r"(?i)(grand |sub)?totals?:?|sum:?|average:?"


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell.strip()]


def _is_title(row: list[str], width: int) -> bool:
    """A blank line, or a few words above the table."""
    cells = _filled(row)
    if not cells or (row[0].startswith("#") and len(row) != width):
        return True
    sparse = len(cells) == 1 or len(cells) <= (width / 2 if len(row) < width else width / 3)
    return sparse and not looks_numeric(pd.Series(cells[:1])).iloc[0]


def _separator_and_width(lines: list[str]) -> tuple[str, int]:
    """The separator that gives the most lines one width."""
    found: dict[tuple[str, int], float] = {}
    for separator in SEPARATORS:
        rows = csv.reader(lines[:HEAD], delimiter=separator, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if _filled(row))
        width, count = next(iter(widths.most_common(1)), (0, 0))
        if width > 1 and not (separator == " " and found):
            found[separator, width] = round(count / widths.total(), 1)
    return max(found, key=found.__getitem__, default=(",", 1))


def text_grid(text: str, notes: list[str]) -> pd.DataFrame:
    """The cells under any titles, as text."""
    lines = io.StringIO(text, newline="").readlines()
    separator, width = _separator_and_width(lines)
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    cells, chunks = chain.from_iterable(_rows(lines, separator, width, notes)), []
    while chunk := list(islice(cells, (1 + CELLS_AT_ONCE // width) * width)):
        chunks.append(pa.array(chunk, pa.large_string()))
    flat = pd.Series(pa.chunked_array(chunks, pa.large_string()).combine_chunks(), dtype="string[pyarrow]")
    grid = pd.DataFrame({place: flat.array[place::width] for place in range(width)})
    grid.attrs["separator"] = separator
    return grid


def _rows(lines: list[str], separator: str, width: int, notes: list[str]) -> Iterator[list[str]]:
    # Where every line is whole without them, quotation marks are only text, and an open one swallows nothing.
    whole = all(line.count(separator) == width - 1 for line in lines if '"' in line)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, quotechar=None if whole else '"')
    done, in_titles = 0, width > 1
    try:
        for row in reader:
            if reader.line_num > done + 1:
                next(csv.reader(lines[done : reader.line_num], delimiter=separator, skipinitialspace=True, strict=True))
            done = reader.line_num
            in_titles = in_titles and done <= HEAD and _is_title(row, width)
            if len(row) == width and not in_titles:
                yield row
            elif _filled(row) and in_titles:
                notes.append(f"Line {done} is read as a title.")
            elif _filled(row):
                raise UsageError(f"line {done} has {len(row)} values, where most have {width}; mend or remove it")
    except csv.Error:
        raise UsageError(f"line {done + 1} opens a quotation mark that is not closed; close or remove it") from None


def under_titles(sheet: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    width = (sheet != "").any().sum()
    while len(sheet) and _is_title(row := sheet.iloc[0].tolist(), width):
        if _filled(row):
            notes.append(f"Row {sheet.index[0] + 1} is read as a title.")
        sheet = sheet.iloc[1:]
    return sheet


def under_header(grid: pd.DataFrame, header: bool | None, notes: list[str], known: Encoding | None) -> pd.DataFrame:
    """A grid of text without its empty rows and columns, under its header if it has one."""
    facts, grid.attrs = grid.attrs, {}
    grid = grid.apply(lambda column: as_text(column).str.replace(r'^"(.*)"$', r"\1", regex=True).str.replace('""', '"'))
    filled = grid != ""
    grid = grid.loc[filled.any(axis=1), filled.any()]
    if known and len(grid) < len(filled):
        notes.append(f"Empty rows, which get no prediction: {len(filled) - len(grid):,}.")
    if len(grid) < (1 if known else 2):
        raise UsageError("it has no rows of data" if len(grid) else "it is empty")
    named = header
    if named is None:
        named = _has_known_header(grid.iloc[:2000], known) if known else _has_header(grid.iloc[:2000])
    names = [f"column {place}" for place in range(1, grid.shape[1] + 1)]
    if named:
        names = [name or f"unnamed {place}" for place, name in enumerate(grid.iloc[0], start=1)]
        headers = (grid == grid.iloc[0]).all(axis=1)
        if headers.sum() > 1:
            notes.append("The header is repeated further down, and left out there.")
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
    table.attrs = facts | {"named": named}
    return table


def _has_numeric_column(grid: pd.DataFrame) -> bool:
    filled = (column[~is_missing(column)] for _, column in grid.items())
    return any(looks_numeric(without_unit(cells, unit_of(cells))).mean() > 0.9 for cells in filled)


def _words(row: pd.Series) -> pd.Series:
    return ~looks_numeric(row) & ~is_missing(row) & ~as_text(row).str.match(r"\d[\d.,]* ?\D+$")


def _words_over_numbers(grid: pd.DataFrame) -> bool:
    return _has_numeric_column(grid.iloc[1:].loc[:, _words(grid.iloc[0])])


def _has_known_header(grid: pd.DataFrame, known: Encoding) -> bool:
    names = grid.iloc[0].str.casefold().isin([name.casefold() for name in known.header])
    places = set(map(str, range(len(known.header))))
    numbered = grid.shape[1] > 4 and grid.iloc[0].is_unique and set(grid.iloc[0]) <= places  # by pandas, in any order
    return bool(names.mean() > 0.5 or _words(grid.iloc[0])[names].any() or numbered or _names_numbers(grid))


def _names_numbers(grid: pd.DataFrame) -> bool:
    numbered = [cell for cell in grid.iloc[0, :-1] if cell]
    return _words_over_numbers(grid) or (len(numbered) > 2 and numbered == list(map(str, range(len(numbered)))))


def _has_header(grid: pd.DataFrame) -> bool:
    first, rest = grid.iloc[0], grid.iloc[1:]
    words = _words(first)
    if _names_numbers(grid):
        return True
    categories = words & (rest.nunique() <= len(rest) / 2)
    if (categories & (rest == first).any()).any() or not categories.any():
        return bool(words.all() and not categories.any())
    if _has_numeric_column(rest):
        raise UsageError("its first row could be column names or data; say which with --header or --no-header")
    return True
