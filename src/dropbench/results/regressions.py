"""When one of asv's figures counts as worse. `make bench-check` and the report's history both ask here."""

import math
from typing import NamedTuple


class Threshold(NamedTuple):
    """A value is worse if it passes the earlier one both by this factor and by this amount."""

    factor: float
    amount: float = 0


# asv compares ratios, so the suite raises a parity error of rounding size to this floor. The limit is 1.
PARITY_FLOOR = 0.5

THRESHOLDS = {
    "track_test_error": Threshold(1.1, 0.01),
    "track_inference_violations": Threshold(1),
    "track_failed_checks": Threshold(1),
    "track_parity_error": Threshold(1, 1 - PARITY_FLOOR),
    "track_training_step_time": Threshold(1.25),
    "track_peak_memory": Threshold(1.25),
    "track_import_time": Threshold(1.5, 0.5),
    "track_command_time": Threshold(1.5, 0.2),
    "track_build_time": Threshold(2, 0.05),
}
OTHERWISE = Threshold(1.5)


def is_worse(benchmark: str, old: float, new: float) -> bool:
    """`benchmark` is asv's name, with or without its module and class. NaN stands for a benchmark that failed."""
    factor, amount = THRESHOLDS.get(benchmark.rpartition(".")[2], OTHERWISE)
    return math.isnan(new) or (new > factor * old and new > old + amount)
