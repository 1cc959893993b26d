"""The table of times."""

import numpy as np
import pandas as pd

from dropbench.results.reading import KEYS, Key, Stored
from dropbench.study import statistics

TIMING_COLUMNS = [
    *(*KEYS, "import_seconds", "build_seconds", "step_seconds", "step_low", "step_high", "ratio", "ratio_low"),
    *("ratio_high", "latency_seconds", "rows_per_second", "peak_bytes", "parity", "host"),
]


def timing_table(folder: Stored, parity: dict[Key, str]) -> pd.DataFrame:
    rows = []
    for job, stored in folder.of_kind("timing"):
        timed = {framework: times for framework, times in stored["times"].items() if "error" not in times}
        rounds = {framework: pd.DataFrame(times["rounds"]) for framework, times in timed.items()}
        fastest = min((own.step for own in rounds.values()), key=np.median, default=None)
        for framework, own in rounds.items():
            key = (job.experiment, job.variant, framework)
            row = timed[framework] | dict(zip(KEYS, key, strict=True))
            row["step_seconds"], row["step_low"], row["step_high"], _ = statistics.median(own.step)
            row["ratio"], row["ratio_low"], row["ratio_high"], _ = statistics.median(own.step / fastest)
            row["latency_seconds"], row["rows_per_second"] = own.latency.median(), 1 / own.row.median()
            rows.append(row | {"parity": parity.get(key, "skipped")})
    return pd.DataFrame(rows, columns=TIMING_COLUMNS)
