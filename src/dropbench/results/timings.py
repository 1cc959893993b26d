"""The table of times. Every ratio that is shown anywhere is computed here."""

from collections.abc import Iterator
from typing import Any, get_args

import numpy as np
import pandas as pd

from dropbench.execution.store import JobEntry
from dropbench.loop import LoopName
from dropbench.results.reading import KEYS, Key, Stored
from dropbench.study import statistics

LOOPS = get_args(LoopName)
RANKED = ("pass", "convention")  # the parity of a framework whose times count
TAIL_SAMPLES = 100  # the fewest that have a 99th percentile
INFERENCE_COLUMNS = [
    *("latency_seconds", "latency_p99_seconds", "latency_ratio", "latency_ratio_low", "latency_ratio_high"),
    "rows_per_second",
]
NUMBERS = [
    *("import_seconds", "build_seconds", "first_step_seconds", "step_seconds", "step_low", "step_high"),
    *("ratio", "ratio_low", "ratio_high", "pays_after_steps", "dropout_cost", "dropout_cost_low", "dropout_cost_high"),
    *(*INFERENCE_COLUMNS, "memory_bytes", "peak_bytes", "proof"),
]
TIMING_COLUMNS = [*KEYS, "loop", "width", "batch", *NUMBERS, "parity", "how", "host"]
Row = dict[str, Any]


def timing_table(folder: Stored, parity: dict[Key, str]) -> pd.DataFrame:
    rows = []
    for job, stored in folder.of_kind("timing"):
        control = folder.manifest.experiments[job.experiment].variants[job.variant].control
        own = list(_rows(job, stored, parity, str(control)))
        for loop in LOOPS:
            rivals = [row for row in own if row["loop"] == loop]
            _rank(rivals, "step", "ratio")
            _rank([row for row in rivals if "latency" in row], "latency", "latency_ratio")
            rows += [row | {"pays_after_steps": _pays_after(row, own)} for row in rivals]
    table = pd.DataFrame(rows, columns=TIMING_COLUMNS)
    table = table.astype(dict.fromkeys(NUMBERS, float) | {"width": "Int64", "batch": "Int64"})
    if folder.manifest.kind == "time":  # inference was timed at the first batch size of each width
        alike = table.groupby(["width", "framework", "loop"], dropna=False)
        table[INFERENCE_COLUMNS] = alike[INFERENCE_COLUMNS].ffill()
    return table


def not_timed(folder: Stored) -> dict[tuple[str, str], str]:
    """By framework and loop, why it was left out."""
    return {
        (framework, loop): reason
        for _, stored in folder.of_kind("timing")
        for framework, times in stored["times"].items()
        for loop, reason in times.get("not_timed", {}).items()
    }


def _rows(job: JobEntry, stored: dict[str, Any], parity: dict[Key, str], control: str) -> Iterator[Row]:
    """With each round's times under `step` and `latency`."""
    for framework, times in stored["times"].items():
        if "error" in times:
            continue
        key = (job.experiment, job.variant, framework)
        shared = dict(zip(KEYS, key, strict=True)) | stored.get("network", {}) | {"parity": parity.get(key, "skipped")}
        for loop, built in times.get("loops", {"tuned": times}).items():  # format 1 has the one loop
            rounds = pd.DataFrame(built["rounds"])
            row = times | built | shared | {"loop": loop, "step": rounds.step.to_numpy()} | _inference(rounds)
            row["first_step_seconds"] = built["build_seconds"] + built.get("start_seconds", 0)
            row["step_seconds"], row["step_low"], row["step_high"], _ = statistics.median(rounds.step)
            without = rounds.get("step_without_dropout", pd.Series()).dropna()
            if len(without) and parity.get((job.experiment, control, framework)) in RANKED:
                cost = statistics.median(rounds.step / without - 1)
                row["dropout_cost"], row["dropout_cost_low"], row["dropout_cost_high"], _ = cost
            yield row


def _inference(rounds: pd.DataFrame) -> Row:
    if rounds.row.isna().any():
        return {}
    by_round = rounds.latencies if "latencies" in rounds else rounds.latency.map(np.atleast_1d)
    calls, medians = np.concatenate(by_round), by_round.map(np.median).to_numpy()
    return {
        "latency": medians,
        "latency_seconds": np.median(medians),
        "latency_p99_seconds": np.quantile(calls, 0.99) if len(calls) >= TAIL_SAMPLES else np.nan,
        "rows_per_second": 1 / rounds.row.median(),
    }


def _rank(rivals: list[Row], measure: str, column: str) -> None:
    """Each time over the fastest one that counts. The interval comes from the rounds, in pairs."""
    ranked = [row for row in rivals if row["parity"] in RANKED]
    fastest = min(ranked, key=lambda row: row[f"{measure}_seconds"], default={})
    for row in ranked:
        ratio = row[f"{measure}_seconds"] / fastest[f"{measure}_seconds"]
        paired = statistics.median(row[measure] / fastest[measure])
        row |= {column: ratio, f"{column}_low": min(ratio, paired.low), f"{column}_high": max(ratio, paired.high)}


def _pays_after(row: Row, rows: list[Row]) -> float:
    """The steps after which a loop has made up for its slower start. It never does unless it is clearly faster."""
    plain = next((each for each in rows if (each["framework"], each["loop"]) == (row["framework"], "plain")), row)
    if plain is row:
        return np.nan
    saved = plain["step_seconds"] - row["step_seconds"]
    if saved <= 0 or statistics.median(plain["step"] / row["step"]).low <= 1:
        return np.inf
    return np.ceil(max(0, row["first_step_seconds"] - plain["first_step_seconds"]) / saved)
