"""Run studies: start the frameworks, do the jobs that are missing, and store each result as it comes."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from dropbench import store, timing
from dropbench.dataset import Dataset, load_dataset
from dropbench.errors import JobError, UsageError
from dropbench.experiment import Experiment, explain
from dropbench.jobs import Job, Study, defaults_jobs, run_jobs, workers_that_fit
from dropbench.progress import Bars
from dropbench.spec import Frozen
from dropbench.workers.cluster import Cluster
from dropbench.workers.frameworks import DEFAULT_FRAMEWORKS, Framework, parse_frameworks
from dropbench.workers.messages import pack
from dropbench.workers.pool import PATIENCE, Pool


class Options(Frozen):
    """The keyword arguments of `run`, `verify` and `sweep`, named as on the command line."""

    frameworks: Any = None  # a list of names, or 'a,b'; by default those of torch, keras and mxnet that can run
    adapter: Any = None  # your own adapters; by default they run alone
    repeats: int | None = Field(default=None, ge=1, le=100_000)
    seed: int = Field(default=0, ge=0)
    jobs: PositiveInt | None = None
    out: Path | None = None
    overwrite: bool = False
    quick: bool = False
    timing: bool | Literal["all"] = True  # True times one variant of each experiment
    device: Literal["cpu", "cuda"] = "cpu"
    scheduler: str | None = None
    timeout: PositiveFloat = PATIENCE
    progress: bool = False

    @classmethod
    def parse(cls, options: dict[str, Any]) -> "Options":
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise UsageError(explain(error)) from None

    def named_frameworks(self) -> list[Any]:
        names = self.frameworks.split(",") if isinstance(self.frameworks, str) else self.frameworks
        return [*_listed(names), *_listed(self.adapter)]

    def flags(self) -> list[str]:
        """The options that bear on the numbers, as they are typed."""
        names = ",".join(getattr(name, "__name__", str(name)) for name in self.named_frameworks())
        values = {
            "frameworks": names,
            "repeats": self.repeats,
            "seed": self.seed,
            "device": self.device != "cpu" and self.device,
        }
        return [word for name, value in values.items() if value for word in (f"--{name}", str(value))] + [
            "--quick"
        ] * self.quick


def _listed(names: Any) -> list[Any]:
    return [] if names is None else list(names) if isinstance(names, list | tuple) else [names]


def prepare(experiments: Sequence[Experiment], options: Options, given: Dataset | None = None) -> list[Study]:
    names = [experiment.name for experiment in experiments]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"two experiments are called {twice[0]!r}; set another `name` in one of the files")
    studies = []
    for experiment in experiments:
        experiment = experiment.shortened() if options.quick else experiment
        experiment = experiment.replace(repeats=options.repeats or experiment.repeats)
        studies.append(Study(experiment, given or load_dataset(experiment.data), options.seed))
    return studies


def start_frameworks(
    pool: Pool, frameworks: list[Framework], at_once: int
) -> tuple[dict[Framework, Any], dict[str, str]]:
    """A description of each framework that runs, and the reason for each that does not."""
    running, missing = {}, {}
    threads = ThreadPoolExecutor(at_once)
    try:
        for framework, started in [(each, threads.submit(pool.describe, each)) for each in frameworks]:
            try:
                running[framework] = started.result()
            except (UsageError, JobError) as error:
                missing[framework.label] = str(error)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return running, missing


@contextmanager
def executed(
    kind: Any,
    words: list[str],
    studies: list[Study],
    options: Options,
    full: bool = False,
    files: dict[str, bytes] | None = None,
) -> Iterator[Path]:
    """Do what `dropbench <words>` asks, and give the result folder while no other run can write to it.

    `files` are written there too.
    """
    named, train = options.named_frameworks(), kind in ("run", "sweep")
    frameworks = parse_frameworks(named or DEFAULT_FRAMEWORKS, options.device)
    timed = train and bool(options.timing)
    fitting = workers_that_fit(studies, len(frameworks), train)
    pool = Cluster(options.scheduler, options.timeout) if options.scheduler else Pool(options.timeout)
    with ExitStack() as claim:
        with pool, Bars(options.progress) as bars:
            workers = min(options.jobs or pool.cores, sys.maxsize if options.scheduler else fitting)
            bars.say("starting " + ", ".join(framework.label for framework in frameworks))
            # An import is timed only when it has the machine to itself.
            running, missing = start_frameworks(pool, frameworks, at_once=1 if timed else len(frameworks))
            if missing and (named or not running or options.device != "cpu"):
                raise UsageError("\n".join(f"{label} cannot run: {reason}" for label, reason in missing.items()))
            jobs = [
                job for study in studies for each in running for job in study.jobs(each, running[each], train, full)
            ]
            jobs += defaults_jobs(running)
            versions = {framework.label: description["versions"] for framework, description in running.items()}
            timings = {
                entry: study for study in studies if timed for entry in _timing_entries(study, versions, options)
            }
            manifest = store.Manifest(
                kind=kind,
                command=shlex.join(["dropbench", *words, *options.flags()]),
                **options.model_dump(include={"seed", "quick", "device"}),
                frameworks=versions,
                missing=missing,
                experiments={study.experiment.name: study.experiment for study in studies},
                data={study.experiment.name: _data_entry(study.data) for study in studies},
                jobs=[*map(_job_entry, jobs), *timings],
            )
            folder = claim.enter_context(store.claimed(options.out, kind))
            store.begin(folder, manifest, options.overwrite, files or {})
            for data in (study.data for study in studies if train):
                plane = {"x": data.x} if data.x.shape[1] == 2 else {}  # for decision boundaries
                store.write_whole(store.data_path(folder, data.fingerprint), pack({"y": data.y} | plane))
            errors: dict[str, str] = {}
            # Timing comes first, while the workers are fresh, so that their memory owes nothing to other jobs.
            for entry, study in timings.items():
                if not store.job_path(folder, entry.key).exists():
                    bars.say(f"timing {entry.experiment}")
                    errors |= _time(pool, list(running), study, entry, options, folder)
            errors |= _work(pool, jobs, workers, running, folder, bars)
            entries = [entry.replace(error=errors.get(entry.key, "")) for entry in manifest.jobs]
            store.write_manifest(folder, manifest.replace(jobs=entries))
        yield folder


def _work(pool: Pool, jobs: list[Job], workers: int, running: dict, folder: Path, bars: Bars) -> dict[str, str]:
    """Do the jobs that are not stored yet, and return the errors of those that failed."""
    pending = [job for job in jobs if not store.job_path(folder, job.key).exists()]
    bars.plan(pending, reused=len(jobs) - len(pending), folder=folder)

    def run(job: Job) -> Any:
        expected = running[job.framework]["versions"]
        return pool.call(
            job.framework, job.function, job.arguments(), job.data, lambda done: bars.advance(job, done), expected
        )

    errors, imports = {}, {each.label: running[each]["import_seconds"] for each in running}
    with closing(run_jobs(pending, workers, run, imports)) as finished:
        for job, outcome in finished:
            if isinstance(outcome, JobError):
                errors[job.key] = str(outcome)
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                store.write_whole(store.job_path(folder, job.key), pack(outcome))
            bars.advance(job, 1)
    return errors


def _time(
    pool: Pool, frameworks: list[Framework], study: Study, entry: store.JobEntry, options: Options, folder: Path
) -> dict[str, str]:
    setting = {
        "recipe": study.recipes[entry.variant],
        "member": study.splits.member((0, 0)),
        "seed": study.seed,
        "seconds": timing.ROUND_SECONDS / (4 if options.quick else 1),
    }
    try:
        times = pool.on_one_machine(timing.time_frameworks, frameworks, setting, data=study.data)
    except JobError as error:
        return {entry.key: str(error)}
    store.write_whole(store.job_path(folder, entry.key), pack({"times": times}))
    return {}


def _timing_entries(study: Study, versions: dict, options: Options) -> Iterator[store.JobEntry]:
    last_with_dropout = max(reversed(study.models), key=lambda variant: study.models[variant].has("dropout"))
    for variant in study.models if options.timing == "all" else [last_with_dropout]:
        key = study.key("timing", versions, options.device, variant, study.recipes[variant].model_dump())
        yield store.JobEntry(key=key, kind="timing", experiment=study.experiment.name, variant=variant)


def _job_entry(job: Job) -> store.JobEntry:
    names = {"framework": job.framework.label, "experiment": job.experiment, "variant": job.variant}
    return store.JobEntry.model_validate({"key": job.key, "kind": job.kind} | names)


def _data_entry(data: Dataset) -> store.DataEntry:
    facts = {name: getattr(data, name) for name in ("fingerprint", "task", "metric", "classes", "notes")}
    return store.DataEntry(rows=len(data.x), features=data.x.shape[1], **facts)
