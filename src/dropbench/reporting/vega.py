"""Parts of Vega-Lite charts. Users' text enters them only as data, never as a field name or an expression."""

import json
from itertools import cycle
from typing import Any

import pandas as pd

Chart = dict[str, Any]

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {"torch": "#D55E00", "keras": "#1782C4", "mxnet": "#009E73", "jax": "#E69F00", "numpy": "#CC79A7"}
SPARE_COLOURS = ("#56B4E9", "#8C8C8C", "#9467BD")
INK = "currentColor"  # follows the page into dark mode


def colours(frameworks: Any) -> dict[str, str]:
    spare = cycle(SPARE_COLOURS)
    return {name: COLOURS.get(name) or next(spare) for name in frameworks}


def chart(table: pd.DataFrame, *layers: Chart, height: int = 190, **shared: Any) -> Chart:
    records = table.to_json(orient="records", double_precision=15)
    values = json.loads(records, parse_float=lambda text: float(f"{float(text):.5g}"))
    return {"data": {"values": values}, "height": height, "encoding": shared, "layer": list(layers)}


def mark(kind: str, style: dict | None = None, **encoding: Any) -> Chart:
    return {"mark": {"type": kind, "tooltip": {"content": "data"}} | (style or {}), "encoding": encoding}


def number(field: str, title: str | None = None, **scale: Any) -> Chart:
    scale = scale if scale.get("type") else {"zero": False} | scale
    return {"field": field, "type": "quantitative", "title": title, "scale": scale}


def label(field: str, **more: Any) -> Chart:
    return {"field": field, "type": "nominal", "sort": None, "title": None} | more


def by_framework(frameworks: Any, *in_ink: str) -> Chart:
    scale = colours(frameworks) | dict.fromkeys(in_ink, INK)
    return label("framework", scale={"domain": list(scale), "range": list(scale.values())}, legend=None)


def rule(axis: str, value: float) -> Chart:
    """A dashed line right across."""
    return {
        "data": {"values": [{}]},
        "mark": {"type": "rule", "color": INK, "strokeDash": [4, 3]},
        "encoding": {axis: {"datum": value}},
    }
