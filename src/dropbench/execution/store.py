"""The result folder: `run.json` says what was asked, and `jobs/` holds what each job found. The rest is derived."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from dropbench.errors import UsageError
from dropbench.execution.folders import write_whole
from dropbench.frozen import Frozen, explain
from dropbench.machine import machine
from dropbench.messages import pack
from dropbench.network import Task
from dropbench.paths import did_you_mean
from dropbench.privacy import scrubbed
from dropbench.study.data import Dataset, Metric
from dropbench.study.experiment import Experiment
from dropbench.version import VERSION

Kind = Literal["run", "verify", "sweep", "port", "compare", "defaults", "time", "script", "scripts"]

MANIFEST = "run.json"
OF_MODELS = ("port", "compare")
MEASUREMENTS = ("timing", "defaults")  # jobs that need no checks, and are cheap to do again
# The files that are derived from every run, and from each kind of job or of run.
DERIVED = ("results.csv", "checks.csv", "checks.xml", "report.html", "summary.md")
DERIVED_FROM = {
    "train": ("curves.csv", "confusion.csv", "classes.csv", "effects.csv", "equivalence.csv"),
    "timing": ("timings.csv",),
    "script": ("recipe.csv",),
    "scripts": ("recipe.csv", "differences.csv"),
}
# Format 1 kept no list of its files, so they are known by how they begin.
OUR_BEGINNING = re.compile(
    rb"(experiment,variant,framework|framework,experiment,check),.*,quick\r?\n|## dropbench \w+: "
    rb"|<\?xml [^>]*>\s*<testsuites name=\"dropbench|\s*<!doctype html>[\s\S]{,300}<title>dropbench "
)


class JobEntry(Frozen):
    key: str = Field(pattern=r"^[0-9a-z-]+$")
    kind: str  # such as train, verify, timing or defaults
    framework: str = ""
    experiment: str = ""
    variant: str = ""
    error: str = ""
    optional: bool = False  # the adapter may say that it does not support this model
    reusable: bool = True  # we know all that its result depends on, as we never do of a user's code


class DataEntry(Frozen):
    fingerprint: str = Field(pattern=r"^[0-9a-f]+$")
    task: Task
    metric: Metric
    classes: tuple[str, ...]
    rows: int
    features: int
    columns: dict[str, str] = Field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Dataset) -> Self:
        names = ("fingerprint", "task", "metric", "classes", "columns", "notes", "warnings")
        facts = {name: getattr(data, name) for name in names}
        return cls(rows=len(data.x), features=data.x.shape[1], **facts)


class Manifest(Frozen):
    format: Literal[1, 2] = 2
    kind: Kind
    command: str
    created: str = Field(default_factory=lambda: datetime.now().astimezone().isoformat(timespec="seconds"))
    dropbench: str = VERSION
    machine: dict[str, Any] = Field(default_factory=machine)
    seed: int = 0
    quick: bool = False
    device: str = "cpu"
    frameworks: dict[str, dict[str, str]]  # the versions behind each
    missing: dict[str, str] = Field(default_factory=dict)  # frameworks that could not run, and why
    experiments: dict[str, Experiment] = Field(default_factory=dict)
    data: dict[str, DataEntry] = Field(default_factory=dict)
    scripts: list[str] = Field(default_factory=list)  # the training scripts that were watched
    jobs: list[JobEntry]
    notes: list[str] = Field(default_factory=list)
    files: dict[str, list[str]] = Field(default_factory=dict)  # what we wrote, with its digests; the store keeps this

    @property
    def title(self) -> str:
        """The command, without its arguments."""
        return "dropbench " + {"script": "verify", "scripts": "compare"}.get(self.kind, self.kind)


def read_manifest(folder: Path) -> Manifest:
    try:
        return Manifest.model_validate(scrubbed(json.loads((folder / MANIFEST).read_bytes())))
    except OSError:
        raise UsageError(_not_results(folder)) from None
    except ValidationError as error:
        newer = error.errors()[0]["loc"] == ("format",)
        cause = "a newer dropbench wrote it; upgrade" if newer else explain(error)[:200]
        raise UsageError(f"{folder / MANIFEST} cannot be read: {cause}") from None
    except ValueError as error:
        raise UsageError(f"{folder / MANIFEST} cannot be read: {error}") from None


def _not_results(folder: Path) -> str:
    if not os.path.exists(folder):
        return f"there is no folder {folder}{did_you_mean(folder)}"
    if not folder.is_dir():
        beside = os.path.isfile(folder.parent / MANIFEST)
        return f"{folder} is a file; name " + (f"its folder, {folder.parent}" if beside else "a result folder")
    inside = max(folder.glob(f"*/{MANIFEST}"), key=lambda path: path.lstat().st_mtime, default=None)
    advice = f"name one inside it, such as {inside.parent}" if inside else "name one that holds a report.html"
    return f"{folder} is not a result folder: it has no {MANIFEST}; {advice}"


def job_path(folder: Path, key: str) -> Path:
    return folder / "jobs" / f"{key}.npz"


def data_path(folder: Path, fingerprint: str) -> Path:
    return folder / "data" / f"{fingerprint}.npz"


def write_job(folder: Path, key: str, outcome: dict[str, Any]) -> None:
    write_whole(job_path(folder, key), pack(scrubbed(outcome)))


def write_data(folder: Path, data: Dataset, built_in: bool) -> None:
    plane = {"x": data.x} if built_in and data.x.shape[1] == 2 else {}  # for decision boundaries
    write_whole(data_path(folder, data.fingerprint), pack({"y": data.y} | plane))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Replace the manifest of a run that has begun."""
    _write_manifest(folder, manifest.replace(files=read_manifest(folder).files))


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Write these into a result folder, or none of them if a file that is not ours is in the way."""
    manifest = read_manifest(folder)
    contents = {name: each.encode() if isinstance(each, str) else each for name, each in files.items()}
    _refuse_foreign(folder, manifest, _changed(folder, contents))
    if manifest.format > 1:
        # Listed first, and beside the last digest, so that the file is known as ours wherever a crash falls.
        listed = {name: [hashlib.sha256(content).hexdigest()] for name, content in contents.items()}
        listed = {name: sorted({*new, *_digests(folder / name)}) for name, new in listed.items()}
        _write_manifest(folder, manifest.replace(files=manifest.files | listed))
    for name, content in contents.items():
        write_whole(folder / name, content)


def begin(
    folder: Path, manifest: Manifest, overwrite: bool, files: dict[str, bytes], inputs: Iterable[str | Path] = ()
) -> None:
    """Write the manifest and `files`, unless that would lose what the folder holds, or one of the run's `inputs`."""
    advice = "choose another --out, or add --overwrite"
    earlier = read_manifest(folder) if os.path.lexists(folder / MANIFEST) else manifest.replace(jobs=[], data={})
    changed, derived = _changed(folder, files), _derived([manifest.kind, *(job.kind for job in manifest.jobs)])
    read = [Path(path) for path in inputs if os.path.exists(path)]
    if manifest.kind in OF_MODELS and _is_among(folder, read):  # the model is the one that a sweep kept there
        raise UsageError(f"{folder} is an input, and these results would replace what it holds; choose another --out")
    for name in (*changed, *derived):
        if _is_among(folder / name, read):
            raise UsageError(f"{folder / name} is an input, and a result would replace it; choose another --out")
    _refuse_foreign(folder, earlier, [*changed, *derived])
    if changed and not overwrite:
        raise UsageError(f"{folder / changed[0]} would be overwritten; {advice}")
    wanted = {job.key for job in manifest.jobs}
    stored = [job for job in earlier.jobs if job_path(folder, job.key).exists()]
    if not overwrite and (reason := _difference(earlier, manifest, [job for job in stored if job.key not in wanted])):
        raise UsageError(f"{folder} holds results {reason}; {advice}")

    # An old verdict must not stand beside a run that stops halfway. Models and data go only with --overwrite.
    ours = {name for name in (*earlier.files, *_derived(DERIVED_FROM)) if _is_ours(folder, earlier, name)}
    stale = ours if overwrite else ours.intersection(_derived(DERIVED_FROM))
    kept = (ours - stale) | {name for name in ours if _is_among(folder / name, read)}
    for name in ours - kept:
        (folder / name).unlink()
    reused = set() if overwrite else {job.key for job in manifest.jobs if job.reusable}
    for key in {job.key for job in (*stored, *manifest.jobs)} - reused:
        job_path(folder, key).unlink(missing_ok=True)
    for old in {each.fingerprint for each in earlier.data.values()} - {e.fingerprint for e in manifest.data.values()}:
        data_path(folder, old).unlink(missing_ok=True)
    for partial in folder.glob("jobs/.*.npz.*.partial"):  # left by a run that was killed
        partial.unlink()
    _write_manifest(folder, manifest.replace(files={name: _digests(folder / name) for name in kept}))
    write_files(folder, files)


def begins_as_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(OUR_BEGINNING.match(file.read(1000)))


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    write_whole(folder / MANIFEST, json.dumps(scrubbed(manifest.model_dump(mode="json")), indent=1))


def _derived(kinds: Iterable[str]) -> list[str]:
    return [*DERIVED, *(name for kind in dict.fromkeys(kinds) for name in DERIVED_FROM.get(kind, ()))]


def _digests(path: Path) -> list[str]:
    """The digest of a plain file, if there is one."""
    if path.is_symlink() or not path.is_file():
        return []
    with path.open("rb") as file:
        return [hashlib.file_digest(file, "sha256").hexdigest()]


def _changed(folder: Path, files: Mapping[str, bytes]) -> list[str]:
    """The files that are there already, with another content."""
    present = [name for name in files if os.path.lexists(folder / name)]
    return [name for name in present if _digests(folder / name) != [hashlib.sha256(files[name]).hexdigest()]]


def _is_among(path: Path, others: list[Path]) -> bool:
    return path.exists() and any(map(path.samefile, others))


def _is_ours(folder: Path, manifest: Manifest, name: str) -> bool:
    """Whether dropbench wrote this file, and nobody has changed it since."""
    path = folder / name
    if not path.resolve().is_relative_to(folder.resolve()) or not (found := _digests(path)):
        return False
    return begins_as_ours(path) if manifest.format == 1 else found[0] in manifest.files.get(name, ())


def _refuse_foreign(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name) and not _is_ours(folder, manifest, name):
            raise UsageError(
                f"{folder / name} would be overwritten, and is not as dropbench wrote it; "
                "move it away, or choose another --out"
            )


def _difference(earlier: Manifest, now: Manifest, lost: list[JobEntry]) -> str | None:
    """What this run would lose. Measurements do not count, nor does a model that will be refitted."""
    job = next((job for job in lost if job.kind not in (*MEASUREMENTS, "refit")), None)
    if job is None:
        for name, old in earlier.experiments.items():
            if old.repeats > now.experiments.get(name, old).repeats:
                return f"with more repeats of {name}"
        return None
    framework, experiment = job.framework, job.experiment
    differences = {
        f"of {' and '.join(earlier.scripts)}": bool(earlier.scripts),
        f"of `{earlier.title}`": earlier.kind != now.kind or earlier.kind in OF_MODELS,
        "with another seed": earlier.seed != now.seed,
        "with another --quick setting": earlier.quick != now.quick,
        f"for {framework}, which this run lacks": framework not in now.frameworks,
        f"from other versions or code of {framework}": earlier.frameworks.get(framework)
        != now.frameworks.get(framework),
        f"for {experiment} on other data": now.data.get(experiment) not in (None, earlier.data.get(experiment)),
        f"for {experiment} that this run would lose": True,
    }
    return next(reason for reason, holds in differences.items() if holds)
