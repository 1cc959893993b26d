"""Numbers and lists as people read them."""

import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import pandas as pd

METRICS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "roc_auc": "ROC AUC",
    "log_loss": "negative log-loss",  # as a score, so that higher is better
    "r2": "R²",
}
PERCENTAGES = ("accuracy", "balanced_accuracy")


class Answer(NamedTuple):
    question: str
    tone: Literal["good", "bad", "open", "plain"]
    headline: str
    details: list[str]


def listed(words: Iterable[str]) -> str:
    *first, last = list(dict.fromkeys(words)) or [""]
    return f"{', '.join(first)} and {last}" if first else last


def first_few(words: list[str], most: int, separator: str = ", ") -> str:
    more = f"{separator.strip(', ')} and {len(words) - most:,} more" if words[most:] else ""
    return separator.join(words[:most]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def sentence(text: str) -> str:
    """With a full stop, and a capital unless it begins with a file's or a function's name."""
    text = text[:1].upper() + text[1:] if re.match(r"[a-z]+[ ,]", text) else text
    return text.rstrip(".") + "." if text else ""


def score(value: float, metric: str, digits: int = 1) -> str:
    return "–" if pd.isna(value) else f"{value:.{digits}%}" if metric in PERCENTAGES else f"{value:.3f}"


def points(value: float, metric: str, digits: int = 1) -> str:
    return f"{100 * value:+.{digits}f}" if metric in PERCENTAGES else f"{value:+.3f}"


def effect(row: Any, metric: str) -> str:
    unit = "points" if metric in PERCENTAGES else METRICS[metric]
    digits = 2 if min(abs(row.low), abs(row.high)) < 0.001 or row.high - row.low < 0.005 else 1
    effect, low, high = (points(value, metric, digits) for value in (row.effect, row.low, row.high))
    return f"{effect} {unit} (95% interval {low} to {high})"


def seconds(value: float) -> str:
    if pd.isna(value):
        return "–"
    unit, factor = ("s", 1) if value >= 0.1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{value * factor:,.0f} {unit}" if value * factor >= 100 else f"{value * factor:.3g} {unit}"


def figures(check: Any) -> str:
    if pd.isna(check.measured) or pd.isna(check.limit):
        return ""
    if check.limit == 0 and check.measured in (0, 1):  # it holds or it does not, as the status says
        return ""
    return f"{check.measured:.3g} against a limit of {check.limit:.3g}"
