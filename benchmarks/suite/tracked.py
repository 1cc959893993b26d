"""The asv suite. One run trains, checks and times everything, and each benchmark reads one figure from it.

DROPBENCH_PROFILE chooses one class, so that profiles never share a history. `smoke` is for CI: it has every benchmark
of `full`, on the short training of `fast`.
"""

import hashlib
import math
import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path
from time import perf_counter

PROFILE = os.environ.get("DROPBENCH_PROFILE", "fast")
FULL = PROFILE == "full"
FRAMEWORKS = ["torch", "keras", "mxnet", "jax"]
CASES = [
    *("sonar/baseline", "sonar/input", "sonar/hidden"),
    *("circles/baseline", "circles/dropout", "mnist/baseline", "mnist/dropout"),
]
FAST_SHARE = {"sonar": 1 / 3, "circles": 1 / 8, "mnist": 1 / 50}  # of the epochs: enough to get well clear of chance
CHECKS = [
    *("first_weights", "same_outputs", "layer_outputs", "loss", "gradients", "running_statistics", "updates"),
    *("mask_rate", "mask_freshness", "seed", "fast_loop", "inference_dropout", "inference_repeat"),
    *("inference_no_dropout", "predictions", "job", "other"),
]
# asv compares ratios, so values of rounding size are raised to a floor.
PARITY_FLOOR, ERROR_FLOOR = 0.5, 0.001


def tracked(unit: str):
    def mark(function):
        function.unit = unit
        # asv's own version would hash the function alone, and miss a change to what it reads.
        function.version = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
        return function

    return mark


def seconds_of(*arguments: str, runs: int) -> float:
    """The quickest of a few runs of the command line. It may exit 1, as the checks have benchmarks of their own."""
    times = []
    for _ in range(runs):
        start = perf_counter()
        done = subprocess.run([sys.executable, "-m", "dropbench", *arguments], capture_output=True, text=True)
        times.append(perf_counter() - start)
        if done.returncode not in (0, 1) or "Traceback" in done.stderr:
            raise RuntimeError(done.stderr)
    return min(times)


def from_checks(checks) -> dict:
    inference = checks[checks.check.str.startswith("inference_")]
    shadowed = checks[checks.check.isin(["layer_outputs", "loss", "gradients", "updates"])]
    failed = checks[checks.status.isin(["fail", "skipped"])]
    return {
        "violations": int((inference.status != "pass").sum()) if len(inference) else None,
        "parity_error": float((shadowed.measured / shadowed.limit).max(skipna=False)),
        "failures": list(failed.check + ": " + failed.cause),
        "failed": [name if name in CHECKS else "other" for name in failed.check],
    }


def measure() -> dict:
    """Only the public API is used, so that the suite runs on any commit."""
    import dropbench

    experiments = []
    for name, share in FAST_SHARE.items():
        whole = dropbench.load_experiment(name)
        training = whole.training.replace(epochs=max(1, round(whole.training.epochs * share)))
        experiments.append(whole if FULL else whole.replace(training=training, repeats=1))
    installed = [name for name in FRAMEWORKS if name in entry_points(group="dropbench.adapters").names]
    results = dropbench.run(*experiments, frameworks=installed, timing="all", out="run", overwrite=True)
    found = {}
    for (framework, experiment, variant), checks in results.checks.groupby(["framework", "experiment", "variant"]):
        found[framework, f"{experiment}/{variant}"] = from_checks(checks)
    for row in (*results.summary.to_dict("records"), *results.timings.to_dict("records")):
        prefix = "plain_" if row.get("loop") == "plain" else ""
        found[row["framework"], f"{row['experiment']}/{row['variant']}"] |= {prefix + name: row[name] for name in row}
    found["has plain loops"] = "loop" in results.timings
    verify = ["verify", *([] if FULL else ["sonar", "--frameworks", "numpy"]), "--out", "verify", "--overwrite"]
    commands = {"start-up": (["--help"], 5), "report": (["report", "run"], 2), "verify": (verify, 2)}
    return found | {name: seconds_of(*arguments, runs=runs) for name, (arguments, runs) in commands.items()}


def figure(found: dict, framework: str, case: str, name: str, needs_parity: bool = False) -> float:
    """Raises where there is no honest figure. NaN is asv's skip, for what an older commit does not have."""
    if (framework, case) not in found or (name.startswith("plain_") and not found["has plain loops"]):
        return math.nan
    row = found[framework, case]
    if row.get(name) is None or math.isnan(row[name]) or (needs_parity and row["failures"]):
        raise AssertionError(f"{framework} {case} failed: {'; '.join(row['failures'])}")
    return row[name]


class _Quick:
    params = (FRAMEWORKS, CASES)
    param_names = ("framework", "case")
    timeout = 3600

    def setup_cache(self):
        return measure()

    @tracked("checks")
    def track_failed_checks(self, found, framework, check):
        if (framework, CASES[0]) not in found:
            return math.nan
        return sum(found[framework, case]["failed"].count(check) for case in CASES)

    track_failed_checks.params, track_failed_checks.param_names = [FRAMEWORKS, CHECKS], ["framework", "check"]

    @tracked("error")
    def track_test_error(self, found, *key):
        return max(1 - figure(found, *key, "test_accuracy"), ERROR_FLOOR)  # in this order, NaN stays NaN

    @tracked("violations")
    def track_inference_violations(self, found, *key):
        return figure(found, *key, "violations")

    @tracked("error / limit")
    def track_parity_error(self, found, *key):
        return max(figure(found, *key, "parity_error", needs_parity=True), PARITY_FLOOR)

    @tracked("seconds")
    def track_training_step_time(self, found, *key):
        return figure(found, *key, "step_seconds", needs_parity=True)

    @tracked("seconds")
    def track_plain_loop_step_time(self, found, *key):
        return figure(found, *key, "plain_step_seconds", needs_parity=True)

    @tracked("seconds")
    def track_plain_loop_latency(self, found, *key):
        return figure(found, *key, "plain_latency_seconds", needs_parity=True)

    @tracked("seconds")
    def track_build_time(self, found, *key):
        return figure(found, *key, "build_seconds", needs_parity=True)

    @tracked("seconds")
    def track_inference_latency(self, found, *key):
        return figure(found, *key, "latency_seconds", needs_parity=True)

    @tracked("seconds")
    def track_inference_time_per_million_rows(self, found, *key):
        return 1e6 / figure(found, *key, "rows_per_second", needs_parity=True)

    @tracked("bytes")
    def track_peak_memory(self, found, *key):
        return figure(found, *key, "peak_bytes")

    @tracked("seconds")
    def track_import_time(self, found, framework):
        return figure(found, framework, CASES[0], "import_seconds")

    track_import_time.params, track_import_time.param_names = [FRAMEWORKS], ["framework"]

    @tracked("seconds")
    def track_command_time(self, found, command):
        return found[command]

    track_command_time.params, track_command_time.param_names = [["start-up", "report", "verify"]], ["command"]


class _Every(_Quick):
    @tracked("seconds")
    def track_time_per_model_in_stacks(self, found, *key):
        return figure(found, *key, "train_seconds", needs_parity=True)


match PROFILE:
    case "fast":

        class Fast(_Quick): ...

    case "full":

        class Full(_Every): ...

    case "smoke":

        class Smoke(_Every): ...

    case _:
        raise ValueError(f"DROPBENCH_PROFILE: choose fast, full or smoke, not {PROFILE!r}")
