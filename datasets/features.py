"""Which columns become features, and their values. Scaling and filling gaps wait for each training fold."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from dropbench.network import Array
from dropbench.study.encoding import Categories, Feature, Numbers

from . import columns, pitfalls

MAX_CATEGORIES = 200
WILD = 3  # times the range of the other values
IDENTIFIER = re.compile(
    r"(?i:^(unnamed.*|index|idx|row|row.?n(o|r|um|umber)|#|no\.?|nr\.?)$|(^|[\W_])(id|uuid)$)|[a-z]I[dD]$"
)


class Read(NamedTuple):
    """A column, and what became of it."""

    how: str
    feature: Feature | None = None
    values: Array = np.empty(0)  # numbers, or places among the keys


class Wishes(NamedTuple):
    decimal: str | None
    named: bool  # whether the file names its columns
    keep: set[str]
    categorical: set[str]


def read_column(name: str, column: pd.Series, first: bool, wishes: Wishes) -> Read:
    kept = name in wishes.keep or name in wishes.categorical
    coded = name in wishes.categorical or pd.api.types.is_bool_dtype(column.dtype)
    if not coded and (kept or not IDENTIFIER.search(name)):
        unit = columns.unit_of(column)
        if (values := columns.numbers(name, column, wishes.decimal, unit)) is not None:
            if not kept and _counts_rows(values.to_numpy(), first, wishes.named):
                return Read("left out as row numbers or identifiers (see --keep)")
            return _as_numbers(name, values.to_numpy(), unit)
    codes, keys, cased = columns.categories(column)
    if codes.min() < 0:
        codes, keys = codes + 1, ["", *keys]
    if len(keys) < 2:
        return Read("left out as constant")
    if not kept and len(keys) > min(MAX_CATEGORIES, len(column) / 2):
        return Read("left out as identifiers or free text (see --keep)")
    return Read("categories", Categories(name=name, keys=tuple(keys), cased=cased), codes)


def _as_numbers(name: str, values: Array, unit: str) -> Read:
    present = values[~np.isnan(values)]
    if not len(present) or present.min() == present.max():
        return Read("left out as constant")
    low, high, reach = pitfalls.usual_range(values, WILD)
    step = 10 ** np.floor(np.log10(high - low) - 1)
    low, high = np.floor(low / step) * step, np.ceil(high / step) * step  # so that a kept model quotes no cell
    offset = low if abs(low) > 1e4 * np.clip(present, low, high).std() else 0.0
    feature = Numbers(name=name, unit=unit, usual=(low, high), reach=reach, offset=offset)
    return Read(f"numbers in {unit}" if unit else "numbers", feature, values)


def _counts_rows(values: Array, first: bool, named: bool) -> bool:
    """Whether these numbers only tell rows apart."""
    if len(values) < 10 or (values % 1).any():
        return False
    distinct, steps = len(np.unique(values)), np.diff(values)
    cycles = distinct <= 60 and len(values) > 5 * distinct  # as the hours of a day do
    if np.ptp(values) + 1 == distinct == len(values) or ((steps == 1).mean() > 0.9 and not cycles):
        return True
    return first and bool((steps > 0).all() or (not named and distinct > 0.9 * len(values) and values.min() >= 10_000))


def read_again(feature: Feature, column: pd.Series, decimal: str | None) -> Array:
    """The values of new rows. A category that was never seen is -1."""
    if isinstance(feature, Numbers):
        return np.asarray(columns.numbers(feature.name, column, decimal, feature.unit, sure=True))
    places, distinct = pd.factorize(columns.as_text(column))
    keys = columns.category_keys(pd.Series(distinct), feature.cased)
    keys = keys.mask(columns.is_missing(keys, columns.MISSING) & ~keys.isin(feature.keys), "")
    return pd.Index(feature.keys).get_indexer(keys)[places]


def odd_rows(feature: Feature, values: Array) -> Array:
    """The places of wild numbers, or of unseen categories."""
    if isinstance(feature, Numbers):
        return np.flatnonzero(pitfalls.is_wild(values, *feature.usual, feature.reach))
    return np.flatnonzero(values < 0)


def encoded(feature: Feature, values: Array) -> Array:
    """(rows, width). NaN stands for what is not known, and later becomes the training rows' mean."""
    odd = odd_rows(feature, values)
    if isinstance(feature, Numbers):
        tamed = values.copy()
        tamed[odd] = np.clip(values[odd], *feature.usual)
        return (tamed - feature.offset).astype(np.float32)[:, None]
    one_hot = (values[:, None] == np.arange(len(feature.keys))[-feature.width :]).astype(np.float32)
    one_hot[odd] = np.nan
    return one_hot
