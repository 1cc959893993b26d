"""The result folder: `run.json` says what was asked, and `jobs/` holds what each job found. The rest is derived."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

from filelock import FileLock, Timeout
from pydantic import Field, ValidationError

import dropbench
from dropbench.errors import UsageError
from dropbench.frozen import Frozen, explain
from dropbench.machine import machine
from dropbench.messages import pack
from dropbench.network import Task
from dropbench.study.data import Dataset, Metric
from dropbench.study.experiment import Experiment

Kind = Literal["run", "verify", "sweep", "port", "compare", "defaults"]

MANIFEST = "run.json"
DERIVED = (
    *("results.csv", "checks.csv", "curves.csv", "confusion.csv", "classes.csv", "effects.csv", "equivalence.csv"),
    *("timings.csv", "checks.xml", "report.html", "summary.md"),
)


class JobEntry(Frozen):
    key: str = Field(pattern=r"^[0-9a-z-]+$")
    kind: Literal["train", "verify", "timing", "defaults"]
    framework: str = ""
    experiment: str = ""
    variant: str = ""
    error: str = ""


class DataEntry(Frozen):
    fingerprint: str = Field(pattern=r"^[0-9a-f]+$")
    task: Task
    metric: Metric
    classes: tuple[str, ...]
    rows: int
    features: int
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Dataset) -> Self:
        facts = {name: getattr(data, name) for name in ("fingerprint", "task", "metric", "classes", "notes")}
        return cls(rows=len(data.x), features=data.x.shape[1], **facts)


class Manifest(Frozen):
    format: Literal[1] = 1
    kind: Kind
    command: str
    created: str = Field(default_factory=lambda: datetime.now().astimezone().isoformat(timespec="seconds"))
    dropbench: str = dropbench.__version__
    machine: dict[str, Any] = Field(default_factory=machine)
    seed: int = 0
    quick: bool = False
    device: str = "cpu"
    frameworks: dict[str, dict[str, str]]  # the versions behind each
    missing: dict[str, str] = Field(default_factory=dict)  # frameworks that could not run, and why
    experiments: dict[str, Experiment] = Field(default_factory=dict)
    data: dict[str, DataEntry] = Field(default_factory=dict)
    jobs: list[JobEntry]
    notes: list[str] = Field(default_factory=list)


def read_manifest(folder: Path) -> Manifest:
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except OSError:
        raise UsageError(f"{folder} is not a result folder: it has no {MANIFEST}") from None
    except ValidationError as error:
        newer = error.errors()[0]["loc"] == ("format",)
        cause = "a newer dropbench wrote it; upgrade" if newer else explain(error)[:200]
        raise UsageError(f"{folder / MANIFEST} cannot be read: {cause}") from None


def write_whole(path: Path, content: str | bytes) -> None:
    """After a crash or on a full disk, the file is either whole or as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def job_path(folder: Path, key: str) -> Path:
    return folder / "jobs" / f"{key}.npz"


def data_path(folder: Path, fingerprint: str) -> Path:
    return folder / "data" / f"{fingerprint}.npz"


def write_data(folder: Path, data: Dataset) -> None:
    plane = {"x": data.x} if data.x.shape[1] == 2 else {}  # for decision boundaries
    write_whole(data_path(folder, data.fingerprint), pack({"y": data.y} | plane))


def _new_folder(kind: str) -> Path:
    stem = f"{kind}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in count(1):
        folder = Path("reports", stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return folder


@contextmanager
def claimed(out: str | Path | None, kind: str) -> Iterator[Path]:
    """A folder that no other run writes to meanwhile: `out`, or a new one under reports/."""
    try:
        folder = _new_folder(kind) if out is None else Path(out)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise UsageError(f"another run is writing to {folder}; wait for it, or choose another --out") from None
    except OSError as error:
        raise UsageError(f"cannot write to {out or 'reports'}: {error.strerror}; choose another --out") from None
    with lock:
        yield folder


def begin(folder: Path, manifest: Manifest, overwrite: bool, files: dict[str, bytes]) -> None:
    """Write the manifest and `files`, unless that would lose what the folder holds."""
    advice = "choose another --out, or add --overwrite"
    wanted = {job.key for job in manifest.jobs}
    resumed = (folder / MANIFEST).exists()
    taken = [name for name in files if (folder / name).exists() and (folder / name).read_bytes() != files[name]]
    taken += [name for name in DERIVED if (folder / name).exists() and not resumed]
    if taken and not overwrite:
        raise UsageError(f"{folder / taken[0]} would be overwritten; {advice}")
    if resumed:
        earlier = read_manifest(folder)
        stored = [job for job in earlier.jobs if job_path(folder, job.key).exists()]
        lost = [job for job in stored if job.key not in wanted]
        if not overwrite and (reason := _difference(earlier, manifest, lost)):
            raise UsageError(f"{folder} holds results {reason}; {advice}")
        for job in stored if overwrite else lost:
            job_path(folder, job.key).unlink()
    for partial in folder.glob("jobs/.*.partial"):  # left by a run that was killed
        partial.unlink()
    for name in DERIVED:  # an old verdict must not stand beside a run that stops halfway
        (folder / name).unlink(missing_ok=True)
    write_manifest(folder, manifest)
    for name, content in files.items():
        write_whole(folder / name, content)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_whole(folder / MANIFEST, manifest.model_dump_json(indent=1))


def _difference(earlier: Manifest, now: Manifest, lost: list[JobEntry]) -> str | None:
    """What this run would lose. Times and defaults are cheap to measure again, and do not count."""
    job = next((job for job in lost if job.kind in ("train", "verify")), None)
    if job is None:
        for name, old in earlier.experiments.items():
            if old.repeats > now.experiments.get(name, old).repeats:
                return f"with more repeats of {name}"
        return None
    framework, experiment = job.framework, job.experiment
    differences = {
        f"of `dropbench {earlier.kind}`": earlier.kind != now.kind and "verify" in (earlier.kind, now.kind),
        "with another seed": earlier.seed != now.seed,
        "with another --quick setting": earlier.quick != now.quick,
        f"for {framework}, which this run lacks": framework not in now.frameworks,
        f"from other versions or code of {framework}": earlier.frameworks.get(framework)
        != now.frameworks.get(framework),
        f"for {experiment} on other data": now.data.get(experiment) not in (None, earlier.data.get(experiment)),
        f"for {experiment} that this run would lose": True,
    }
    return next(reason for reason, holds in differences.items() if holds)
