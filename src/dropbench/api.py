"""The public functions. The command line and asv are thin callers of these.

What only scripts or saved models need is imported on first use, so that a study starts sooner.
"""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from dropbench.errors import UsageError
from dropbench.execution import folders, store
from dropbench.execution.frameworks import FrameworkName, FrameworkNames, installed_frameworks, parse_frameworks
from dropbench.execution.pool import Pool
from dropbench.named import ExperimentName, named_experiment
from dropbench.paths import as_path
from dropbench.reporting import answers
from dropbench.reporting.page import write_report
from dropbench.results.tables import Results
from dropbench.running.options import Options
from dropbench.running.runner import Request, executed
from dropbench.scripts.naming import are_scripts, is_python_file
from dropbench.study.experiment import DEFAULT_EXPERIMENTS, Experiment


def run(*experiments: ExperimentName, **options: Any) -> Results:
    """Check, train and time experiments (by default sonar, circles and mnist), and write a result folder.

    The options are those of the command line: see `dropbench run --help`.
    """
    return _study("run", experiments, DEFAULT_EXPERIMENTS, Options.parse(options))


def verify(*experiments: ExperimentName, full: bool = False, **options: Any) -> Results:
    """Run the checks alone. With `full`, shadow each variant's whole training and not a short one.

    A .py file is a training script, which takes `arguments`, `steps` and `monte_carlo`.
    """
    if any(map(is_python_file, experiments)):
        from dropbench.scripts.commands import verify_script

        return verify_script(*experiments, full=full, **options)
    _refuse_script_options(options)
    parsed = Options.parse(options)
    default = ("audit", *(["features"] if parsed.adapter else []), *DEFAULT_EXPERIMENTS)
    return _study("verify", experiments, default, parsed, full)


def compare(a: Any, b: Any, out: str | Path | None = None, **options: Any) -> Results:
    """Say whether two models are the same network, or how two training scripts differ and what that costs."""
    from dropbench.porting import commands as models
    from dropbench.scripts.commands import compare_scripts

    if are_scripts(a, b) and not options.get("weights"):
        return compare_scripts(a, b, out=out, **options)
    _refuse_script_options(options, "timeout")
    return models.compare(a, b, out, **options)


def _refuse_script_options(options: dict[str, Any], *others: str) -> None:
    for name in ("steps", "monte_carlo", "arguments", *others):
        if name in options:
            flag = "what follows --" if name == "arguments" else "--" + name.replace("_", "-")
            raise UsageError(f"{flag} is for training scripts; give a .py file that trains, or leave it out")


def assert_parity(adapter: FrameworkName, *experiments: ExperimentName, **options: Any) -> None:
    """For a test suite: verify your adapter, and raise AssertionError with the causes unless all holds."""
    __tracebackhide__ = True
    with TemporaryDirectory() as folder:
        results = verify(*experiments, adapter=adapter, out=options.pop("out", folder), **options)
        if not results.ok:
            causes = [f"{each.title} {each.cause} {each.fix} ({each.evidence})" for each in answers.failures(results)]
            raise AssertionError("\n".join(causes))


def defaults(**options: Any) -> Results:
    """Measure what each framework does when left alone. The table is the result's `defaults`."""
    return _study("defaults", (), (), Options.parse(options))


def report(folder: str | Path | Results, history: str | Path | None = None) -> Results:
    """Redraw a result folder's report and tables, with the history in asv's results folder, if any."""
    results = Results.of(folder)  # before a lock is left in a folder that is not ours
    with folders.claimed(results.folder, "") as claimed:
        return write_report(claimed, None if history is None else as_path(history, "asv's results"))


def frameworks(names: FrameworkNames = None) -> pd.DataFrame:
    """Each framework with its versions, or the reason that it cannot run."""
    wanted = parse_frameworks(names or installed_frameworks())
    with Pool() as pool:
        pool.start(wanted)
        running, details = pool.survey(wanted)
    for framework, description in running.items():
        versions = (pair for pair in description.versions.items() if pair[0] not in ("dropbench", "code"))
        details[framework.label] = ", ".join(map(" ".join, versions))
    rows = [(each.label, each in running, details[each.label]) for each in wanted]
    return pd.DataFrame(rows, columns=["framework", "runs", "details"])


def _study(
    kind: store.Kind, given: Sequence[ExperimentName], default: Sequence[str], options: Options, full: bool = False
) -> Results:
    experiments = [named_experiment(name) for name in given or default]
    words = [f"{name.name}.toml" if isinstance(name, Experiment) else str(name) for name in given]
    if full:
        words.append("--full")
    with executed(Request(kind, [kind, *words], experiments, options, full)) as folder:
        return write_report(folder)
