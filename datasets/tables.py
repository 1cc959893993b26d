"""From a user's table to features and a target, with a note of all that was understood or left out."""

import re
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd

from dropbench.errors import UsageError
from dropbench.network import Array
from dropbench.study.data import Dataset
from dropbench.study.encoding import Encoding
from dropbench.study.experiment import Data

from . import columns, features, pitfalls
from .files import check_size, read_table
from .targets import FEW_ROWS, Target, read_target

WILD_TARGET = 10  # times the range of the other values
FEW_DATES = 6  # fewer do not order the rows
STAMP = re.compile(r"(?i)(^|[\W_])(date|datetime|timestamp)$")
PERIOD = re.compile(r"(?i)^(t|time|step|period|year|quarter|month|week|day|hour)$")


def load(data: Data) -> Dataset:
    return Table(data).dataset()


class Table:
    """Reads in steps, each of which may leave out rows or columns. Notes name rows by number, and quote no cell."""

    def __init__(self, data: Data) -> None:
        self.data, self.notes, self.warnings = data, list[str](), list[str]()
        self.table = read_table(Path(str(data.path)), data, self.notes)
        self.facts, self.decimal = dict(self.table.attrs), decimal_mark(self.table, data)
        if self.table.shape[1] < 2:
            raise UsageError(
                "the table has one column; it needs features and a target, between commas, semicolons or tabs"
            )
        self.train_rows: int | None = self.facts.get("train_rows")
        self.table.attrs = {}  # pandas copies them at every step
        if data.test:
            self.train_rows, self.table = len(self.table), pd.concat([self.table, self._test()], ignore_index=True)
        wanted = [data.target] if isinstance(data.target, str) else data.target or []
        self.targets = list(dict.fromkeys(self._named(name, "target") for name in wanted if name))
        self.targets = self.targets or [self.table.columns[-1]]
        self.group = self._named(data.group, "group") if data.group else None
        self.time = self._named(data.time, "time") if data.time else None
        self.wishes = features.Wishes(
            self.decimal,
            self.facts.get("named", True),
            keep={self._named(name, "keep") for name in data.keep},
            categorical={self._named(name, "categorical") for name in data.categorical},
        )
        self.read = {self._named(name, "ignore"): features.Read("left out as asked") for name in data.ignore}
        if self.group and self.time:
            raise UsageError("--group and --time ask for different folds; give one of them")
        if both := [name for name in self.targets if name in (*self.read, self.group, self.time)]:
            raise UsageError(f"{both[0]!r} is the target, so it cannot also be ignored, or be the group or time")

    def dataset(self) -> Dataset:
        target = self._target()
        times = self._read_columns()
        used = {name: read for name in self.table if (read := self.read[name]).feature}
        kinds = [read.feature for read in used.values() if read.feature]
        if not used:
            reasons = "; ".join(f"{name}: {read.how}" for name, read in list(self.read.items())[:10])
            raise UsageError(f"no column is left to learn from ({reasons})")
        check_size(len(self.table), sum(kind.width for kind in kinds))
        x = np.hstack([features.encoded(kind, used[kind.name].values) for kind in kinds])
        copies = pitfalls.copies(x, target.y)
        self._look_for_pitfalls(used, target, copies)
        rows = self._rows_apart_from_the_test(copies)
        x, y, copies = x[rows], target.y[rows], None if copies is None else copies[rows]
        self._describe(x, y, target)
        return Dataset(
            x=x,
            y=y,
            classes=target.classes,
            standardize=True,
            train_rows=self.train_rows,
            groups=self._groups(self.group, rows) if self.group else copies,
            copies=copies,
            times=None if times is None else times[rows],
            time_column=self.time,
            encoding=Encoding(
                labels=target.labels,
                features=tuple(kinds),
                header=tuple(self.table),
                named=self.wishes.named,
                targets=tuple(self.targets),
                separator=self.facts.get("separator"),
                decimal=self.decimal,
            ),
            columns={name: self.read[name].how for name in self.table},
            notes=tuple(self.notes),
            warnings=tuple(self.warnings),
        )

    def _named(self, name: str, option: str) -> str:
        names = list(self.table)
        spellings = (name.strip().casefold(), f"column {name}")
        found = [name] if name in names else [each for each in names if each.casefold() in spellings]
        if not found:
            found = [each for place, each in enumerate(names, start=1) if str(place) == name]
        if len(found) != 1:
            raise UsageError(f"--{option}: there is no column {name!r}; choose from {some(names, 40)}")
        return found[0]

    def _test(self) -> pd.DataFrame:
        test, names = read_table(Path(str(self.data.test)), self.data, []), self.table.columns
        if not test.attrs.get("named", True) and test.shape[1] == len(names):
            test = test.set_axis(names, axis=1)
        test = spelled_as(test, list(names))
        if odd := sorted(set(names) ^ set(test.columns)):
            raise UsageError(f"--test: the column {odd[0]!r} is in only one of the two files; give both the same ones")
        self.notes.append(f"The test rows are the {len(test):,} of {Path(str(self.data.test)).name}.")
        return test[names]

    def _target(self) -> Target:
        """The target of the rows that have a usable one. The others leave the table."""
        found, each_usable = zip(*map(self._one_target, self.targets), strict=True)
        target, usable = found[0], np.all(each_usable, axis=0)
        if len(found) > 1:
            target = Target(np.column_stack([each.y for each in found]))
        if not usable.any():
            raise UsageError("no row has all of the targets; give fewer")
        self.table = self.table[usable]
        self.train_rows = self.train_rows and int(usable[: self.train_rows].sum())
        return target._replace(y=target.y[usable])

    def _one_target(self, name: str) -> tuple[Target, Array]:
        column, task = self.table[name], "classification" if name in self.wishes.categorical else self.data.task
        if len(self.targets) > 1:
            if (
                task not in (None, "regression")
                or columns.numbers(name, column, self.decimal, columns.unit_of(column)) is None
            ):
                raise UsageError(f"several targets must all be quantities, and {name!r} has classes; give one target")
            task = "regression"
        target = read_target(name, column, task, self.decimal, name in self.wishes.keep, "typed" in self.facts)
        self.read[name], usable = features.Read("the target"), target.known
        if not usable.all():
            has_na = target.classes and (columns.as_text(column[~usable]) == "NA").any()
            hint = f" If NA is a class, give --keep {name}." if has_na else ""
            self.notes.append(f"Rows left out, as they have no {name!r}: {np.count_nonzero(~usable):,}.{hint}")
        if not target.classes:
            wild = pitfalls.is_wild(target.y, *pitfalls.usual_range(target.y, WILD_TARGET))
            if wild.any():
                where = data_rows(column.index[wild])
                self.warnings.append(f"The target {name!r} is far from all its other values in {where}: left out.")
                usable &= ~wild
        return target, usable

    def _read_columns(self) -> Array | None:
        """Fills in `read`, and gives the rows' times if they have any."""
        clocks: dict[str, pd.Series] = {}
        if self.group:
            self.read[self.group] = features.Read("the group")
        for place, (name, column) in enumerate(self.table.items()):
            if name in self.read and name != self.time:
                continue
            moments = None if name in self.wishes.categorical else columns.dates(column)
            if moments is not None:
                clocks[name], self.read[name] = moments, features.Read("left out as dates")
                continue
            self.read.setdefault(name, features.read_column(name, column, place == 0, self.wishes))
            if name == self.time or STAMP.search(name) or PERIOD.search(name):
                values = self._numeric_time(name)
                if name == self.time or STAMP.search(name) or _in_order(values):
                    clocks[name] = values
        if not self.time and not self.group:
            full = [name for name, each in clocks.items() if each.nunique() >= FEW_DATES and each.notna().mean() > 0.9]
            self.time = max(full, key=lambda name: _in_order(clocks[name]), default=None)
        if not self.time:
            return None
        times = pd.factorize(clocks[self.time], sort=True)[0]  # a row without a time comes first, and is never tested
        if self.train_rows and times[: self.train_rows].max() > times[self.train_rows :].min():
            self.warnings.append(
                f"By {self.time!r}, not all test rows are later than the training rows. That flatters a forecast."
            )
            return None
        self.read[self.time] = self.read[self.time]._replace(how=f"{self.read[self.time].how}, and the rows' time")
        return times

    def _numeric_time(self, name: str) -> pd.Series:
        """A column of years is refined by any of months, days and hours."""
        if name == self.time:  # it was asked for, so it must be readable
            columns.numbers(name, self.table[name], self.decimal, sure=True)
        names = {each.casefold(): each for each in self.table}
        finer = takewhile(names.__contains__, ("month", "day", "hour")) if name.casefold() == "year" else ()
        time = _as_numbers(self.table[name])
        for part in finer:
            time = 100 * time + _as_numbers(self.table[names[part]]).fillna(0)
        return time

    def _look_for_pitfalls(self, used: dict[str, features.Read], target: Target, copies: Array | None) -> None:
        distinct = np.arange(len(target.y)) if copies is None else np.unique(copies, return_index=True)[1]
        sample = distinct[pitfalls.leak_sample(len(distinct))]
        leaks = [
            name
            for name, read in used.items()
            if any(pitfalls.gives_away(read.values, y, bool(target.classes), sample) for y in np.atleast_2d(target.y.T))
        ]
        if leaks:
            self.warnings.append(
                f"One column alone gives the target away: {some(list(map(repr, leaks)))}. "
                "If that is not known when you predict, --ignore it."
            )
        wild = [
            f"column {name!r}, {data_rows(self.table.index[rows])}"
            for name, read in used.items()
            if read.feature and len(rows := features.odd_rows(read.feature, read.values))
        ]
        if wild:
            self.warnings.append(f"Far from all other values, and so moved to the nearest: {some(wild, 5, '; ')}.")

    def _rows_apart_from_the_test(self, copies: Array | None) -> Array | slice:
        if copies is None:
            return slice(None)
        if not self.train_rows:
            repeated = len(copies) - len(np.unique(copies))
            self.notes.append(
                f"Rows that repeat another's features, and are never trained on to test it: {repeated:,}."
            )
            return slice(None)
        shared = np.flatnonzero(np.isin(copies[: self.train_rows], copies[self.train_rows :]))
        if len(shared) == self.train_rows:
            raise UsageError("every training row is among the test rows too; give other test rows, or leave out --test")
        if len(shared):
            self.warnings.append(f"Training rows left out, as they are among the test rows too: {len(shared):,}.")
        self.train_rows -= len(shared)
        return np.delete(np.arange(len(copies)), shared)

    def _groups(self, name: str, rows: Array | slice) -> Array:
        column = self.table[name].iloc[rows]
        groups = columns.categories(column, na_is_a_value=True)[0]
        if (groups < 0).any():
            raise UsageError(f"--group: column {name!r} is empty in {data_rows(column.index[groups < 0])}; fill it in")
        if self.train_rows and set(groups[: self.train_rows]) & set(groups[self.train_rows :]):
            raise UsageError(
                f"--group: some values of {name!r} are in both the training and the test rows; move them to one"
            )
        return groups

    def _describe(self, x: Array, y: Array, target: Target) -> None:
        task = "regression"
        if target.classes:
            sizes = dict(zip(target.classes, np.bincount(y, minlength=len(target.classes)), strict=True))
            task = f"classification into {len(sizes)} classes: {some([f'{c} ({n:,})' for c, n in sizes.items()])}"
            if rare := [repr(name) for name, size in sizes.items() if size < FEW_ROWS]:
                self.warnings.append(f"There are too few rows to learn or judge the class {some(rare)}.")
            if self.train_rows and (unseen := set(y[self.train_rows :]) - set(y[: self.train_rows])):
                name = target.classes[unseen.pop()]
                raise UsageError(f"the class {name!r} is in the test rows alone; mend its label, or remove those rows")
        hint = " (see --task)" if target.could_be_either else ""
        self.notes[:0] = [
            f"{len(y):,} rows and {x.shape[1]:,} features.",
            f"The target is {some(list(map(repr, self.targets)))}: {task}{hint}.",
        ]
        if gaps := np.count_nonzero(np.isnan(x)):
            self.notes.append(f"Missing numbers, each filled with its training fold's mean: {gaps:,}.")


def _as_numbers(column: pd.Series) -> pd.Series:
    return pd.to_numeric(columns.as_text(column).str.replace(",", "."), errors="coerce").astype(float)


def _in_order(values: pd.Series) -> bool:
    return values.is_monotonic_increasing or values.is_monotonic_decreasing


def decimal_mark(table: pd.DataFrame, data: Data, otherwise: str | None = None) -> str | None:
    """The table's decimal mark, or None if nothing tells."""
    cells = [column.iloc[:500] for _, column in table.items() if columns.is_text(column)]
    marks = columns.decimal_marks(pd.concat(cells)) if cells else set()
    usual = "." if table.attrs.get("separator", ",") in ", " else None
    return data.decimal or (marks.pop() if len(marks) == 1 else otherwise or usual)


def spelled_as(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """With `names` for the columns whose names differ from them only in case or spacing."""
    missing = set(names) - set(table.columns)
    spellings, known = {name.strip().casefold(): name for name in missing}, set(names)
    return table.rename(columns=lambda name: name if name in known else spellings.get(name.strip().casefold(), name))


def data_rows(places: pd.Index | Array) -> str:
    more = f" and {len(places) - 1:,} more" if len(places) > 1 else ""
    return f"data row {places[0] + 1}{more}"


def some(names: list[str], most: int = 10, separator: str = ", ") -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(names[:most]) + more


def read_inputs(path: Path, width: int) -> Array:
    """Rows of `width` numbers for a trained model, just as the file has them."""
    data = Data(source="table", path=str(path))
    table = read_table(path, data, [])
    if table.shape[1] not in (width, width + 1):
        raise UsageError(f"{path} has {table.shape[1]} columns; the model takes {width}, which a target may follow")
    decimal, found = decimal_mark(table, data), []
    for name, column in list(table.items())[:width]:
        if (values := columns.numbers(name, column, decimal)) is None:
            raise UsageError(f"{path}: column {name!r} is not numeric; give the inputs as the model gets them")
        found.append(values)
    return np.column_stack(found)
