"""`verify train.py` and `compare a.py b.py`."""

import hashlib
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from dropbench.errors import UsageError
from dropbench.execution import folders, store
from dropbench.execution.frameworks import parse_frameworks
from dropbench.paths import did_you_mean
from dropbench.reporting.page import write_report
from dropbench.results.tables import Results
from dropbench.scripts.comparison import compared
from dropbench.scripts.launch import ScriptOptions, watch_script
from dropbench.scripts.recipe import Watched
from dropbench.scripts.wording import recipe_table

ARGUMENT = re.compile(r"([^=/]*=)?(.*)", re.DOTALL)  # its name, if it has one, and its value


def verify_script(*scripts: Any, full: bool = False, **given: Any) -> Results:
    if len(scripts) > 1:
        raise UsageError("verify takes one script and nothing else; give the script's own arguments after --")
    return _run("verify", [Path(scripts[0])], _parse(given | {"full": True} if full else given))


def compare_scripts(a: Any, b: Any, **given: Any) -> Results:
    return _run("compare", [Path(a), Path(b)], _parse(given))


def _parse(given: dict[str, Any]) -> ScriptOptions:
    if unknown := [name for name in given if name not in ScriptOptions.model_fields]:
        raise UsageError(f"--{unknown[0].replace('_', '-')} is not for training scripts; the script's own go after --")
    if isinstance(given.get("arguments"), str):
        given["arguments"] = shlex.split(given["arguments"])
    options = ScriptOptions.parse(given)
    parse_frameworks(options.frameworks)
    return options


def _run(command: str, scripts: list[Path], options: ScriptOptions) -> Results:
    for script in scripts:
        if not os.path.isfile(script) or not os.access(script, os.R_OK):
            raise UsageError(f"there is no script at {script}{did_you_mean(script)}")
    labels = [script.name for script in scripts]
    if len(set(labels)) < len(labels):
        labels = [f"{label} ({letter})" for label, letter in zip(labels, "AB", strict=True)]
    words = ["dropbench", command, *(script.name if script.is_absolute() else str(script) for script in scripts)]
    words += ["--steps", str(options.steps)] if options.steps else []
    words += ["--monte-carlo"] if options.monte_carlo else []
    words += ["--", *map(_without_folders, options.arguments)] if options.arguments else []
    manifest = manifest_for(shlex.join(words), labels)
    with folders.claimed(options.out, command) as folder:
        store.begin(folder, manifest, options.overwrite, {}, inputs=scripts)
        found = [_watch(script, folder, options, len(scripts) > 1) for script in scripts]
        return finish(folder, manifest, found)


@contextmanager
def unfinished_results(label: str, options: ScriptOptions) -> Iterator[tuple[Results, Callable[[Watched], None]]]:
    """Results that hold no verdict yet, and the function that gives them one."""
    manifest = manifest_for("with dropbench.watch()", [label or "the watched code"])
    with folders.claimed(options.out, "watch") as folder:
        store.begin(folder, manifest, options.overwrite, {})
        results = Results(folder)

        def take(watched: Watched) -> None:
            results.__dict__ = vars(finish(folder, manifest, [watched]))

        yield results, take


def _without_folders(argument: Any) -> str:
    """An argument may be a path, or an address with a password or a token in it."""
    name, value = ARGUMENT.findall(str(argument))[0]
    if "://" in value:
        value = re.split("[?#]", value.partition("://")[2])[0].partition("/")[2]
    elif not value.startswith(("/", "~")):
        return name + value
    return name + PurePosixPath(value).name


def manifest_for(command: str, labels: list[str]) -> store.Manifest:
    """A job for each script, and with two a third that holds the second against the first."""
    subjects = [(label, label) for label in labels] + [(" ".join(labels), label) for label in labels[1:]]
    jobs = [
        store.JobEntry(
            key=hashlib.sha256(os.fsencode(name)).hexdigest()[:24], kind="verify", experiment=label, reusable=False
        )
        for name, label in subjects
    ]
    kind: store.Kind = "scripts" if len(labels) > 1 else "script"
    return store.Manifest(kind=kind, command=command, frameworks={}, scripts=labels, jobs=jobs)


def _watch(script: Path, folder: Path, options: ScriptOptions, keep_rows: bool) -> Watched:
    """What an earlier run saved is neither read back nor replaced."""
    saved = next(path for n in count(1) if not os.path.lexists(path := folder / ("saved" if n == 1 else f"saved-{n}")))
    saved.mkdir()
    watched = watch_script(script, saved, options, keep_rows)
    with suppress(OSError):
        saved.rmdir()
        return watched
    note = f"What {script.name} saved is in the result folder, under {saved.name}."
    return watched.replace(notes=[*watched.notes, note])


def finish(folder: Path, manifest: store.Manifest, found: list[Watched]) -> Results:
    jobs, outcomes = [], []
    for job, watched in zip(manifest.jobs, found, strict=False):
        framework = watched.recipes[0].framework if watched.recipes else next(iter(watched.versions), "")
        jobs.append(job.replace(framework=framework))
        outcomes.append({"checks": watched.checks, "recipe": recipe_table(job.experiment, watched.recipes)})
    notes = [note for watched in found for note in watched.notes]
    if len(found) > 1:
        outcome, remarks = compared(manifest.scripts, found)
        jobs.append(manifest.jobs[-1].replace(framework=jobs[-1].framework))
        outcomes.append(outcome)
        notes += remarks
    for job, outcome in zip(jobs, outcomes, strict=True):
        store.write_job(folder, job.key, outcome)
    versions = {name: own for watched in found for name, own in watched.versions.items()}
    store.write_manifest(folder, manifest.replace(jobs=jobs, frameworks=versions, notes=notes))
    return write_report(folder)
