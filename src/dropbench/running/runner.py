"""Run studies: start the frameworks, do the jobs that are missing, and store each result as it comes."""

import shlex
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from dropbench.errors import JobError, UsageError
from dropbench.execution import folders, store
from dropbench.execution.cluster import Cluster
from dropbench.execution.frameworks import DEFAULT_FRAMEWORKS, Framework, parse_frameworks
from dropbench.execution.pool import Pool
from dropbench.privacy import path_from
from dropbench.running import rounds
from dropbench.running.options import Options
from dropbench.running.progress import Bars
from dropbench.running.refit import refit_jobs
from dropbench.running.scheduling import run_jobs
from dropbench.running.study import Planned, Study, defaults_jobs, prepare, workers_that_fit
from dropbench.study.data import Dataset
from dropbench.study.experiment import Experiment, load_experiment

Outcomes = Generator[tuple[store.JobEntry, Any]]  # each job with its result or its exception
OPTIONAL = ("audit", "features")  # a user's adapter need not support every model of these built-in experiments


@dataclass(frozen=True)
class Request:
    kind: store.Kind
    words: list[str]  # the command that repeats it, without its options
    experiments: list[Experiment]
    options: Options
    full: bool = False  # shadow the whole training
    data: Dataset | None = None  # if it is loaded already
    files: dict[str, bytes] = field(default_factory=dict)  # to write into the folder too
    method: rounds.Method = field(default_factory=rounds.Method)

    @property
    def trains(self) -> bool:
        return self.kind in ("run", "sweep")

    @property
    def timed(self) -> bool:
        return self.kind == "time" or (self.trains and bool(self.options.timing))


@contextmanager
def executed(request: Request) -> Iterator[Path]:
    """Do what is asked, end the workers, and give the result folder while no other run can write to it."""
    options = request.options
    with ExitStack() as claim:
        pool = Cluster(options.scheduler, options.timeout) if options.scheduler else Pool(options.timeout)
        with pool, Bars(options.progress) as bars:
            run = Run(request, pool, bars)
            folder = claim.enter_context(folders.claimed(options.out, request.kind))
            run.carry_out(folder)
        yield folder


class Run:
    """A request's jobs, for the frameworks that start."""

    def __init__(self, request: Request, pool: Pool, bars: Bars) -> None:
        self.request, self.pool, self.bars, options = request, pool, bars, request.options
        named = options.named_frameworks()
        frameworks = parse_frameworks(named or DEFAULT_FRAMEWORKS, options.device)
        pool.start(frameworks, at_once=(options.jobs or pool.cores) if request.trains else 1)
        self.studies = prepare(request.experiments, options, request.data)
        fitting = workers_that_fit(self.studies, len(frameworks), request.trains)
        self.workers = options.jobs or pool.cores
        if not options.scheduler:
            self.workers = min(self.workers, fitting)
        bars.say("starting " + ", ".join(framework.label for framework in frameworks))
        self.running, self.missing = pool.survey(frameworks)
        if self.missing and (named or not self.running or options.device != "cpu"):
            raise UsageError("\n".join(f"{label} cannot run: {reason}" for label, reason in self.missing.items()))
        self.versions = {framework.label: description.versions for framework, description in self.running.items()}
        self.foreign = {framework.label for framework in self.running if not _is_built_in(framework)}
        self.jobs: list[Planned] = []
        self.timings: dict[store.JobEntry, Study] = {}
        for study in self.studies:
            for framework, description in self.running.items():
                # A user's code is checked afresh each time, so a new version of it takes the old one's place.
                known = description if framework.label not in self.foreign else description.replace(versions={})
                known = known.replace(stacks=False) if request.kind == "time" else known  # it times one model
                self.jobs += study.jobs(framework, known, request.trains, request.full)
            if request.timed:
                self.timings |= dict.fromkeys(
                    rounds.timing_entries(study, self.versions, options, request.method), study
                )
        self.jobs += () if request.kind == "time" else defaults_jobs(self.running)
        if not self.jobs:
            raise UsageError(f"only {', '.join(DEFAULT_FRAMEWORKS)} have defaults to measure; see --frameworks")

    def carry_out(self, folder: Path) -> None:
        request, manifest = self.request, self._manifest()
        files = dict(request.files)
        if request.kind == "sweep":
            files["experiment.toml"] = _experiment_file(request.experiments[0], folder)
        store.begin(folder, manifest, request.options.overwrite, files, self._inputs())
        for study in self.studies if request.trains else ():
            store.write_data(folder, study.data, built_in=study.experiment.data.path is None)
        # Timing comes first, while the workers are fresh, so that their memory owes nothing to other jobs.
        manifest = _stored(folder, manifest, self._time(folder), self._work(folder, self.jobs))
        if request.trains and (refits := refit_jobs(folder, self.studies, list(self.running))):
            manifest = manifest.replace(jobs=[*manifest.jobs, *(job.entry for job in refits)])
            store.write_manifest(folder, manifest)
            self.bars.say("training the choice on all rows")
            _stored(folder, manifest, self._work(folder, refits))

    def _time(self, folder: Path) -> Outcomes:
        for entry, study in self.timings.items():
            if not store.job_path(folder, entry.key).exists():
                self.bars.say(f"timing {entry.experiment} {entry.variant}")
                try:
                    how = self.request.options, self.request.method
                    yield entry, rounds.time_variant(self.pool, list(self.running), study, entry.variant, *how)
                except JobError as error:
                    yield entry, error

    def _work(self, folder: Path, jobs: list[Planned]) -> Outcomes:
        pending = [job for job in jobs if not store.job_path(folder, job.entry.key).exists()]
        self.bars.plan(pending, reused=len(jobs) - len(pending), folder=folder)
        imports = {framework.label: description.import_seconds for framework, description in self.running.items()}
        for job, outcome in run_jobs(pending, self.workers, self._send, imports):
            self.bars.advance(job, 1)
            yield job.entry, outcome

    def _send(self, job: Planned) -> Any:
        progress, versions = partial(self.bars.advance, job), self.versions[job.framework.label]
        return self.pool.call(job.framework, job.make(), job.data, progress, versions).model_dump()

    def _inputs(self) -> list[str]:
        sources = [experiment.data for experiment in self.request.experiments]
        tables = [
            path for source in sources for path in (source.path, source.test) if path and Path(path).is_absolute()
        ]
        # A sweep's words are those that would repeat it. In others, they name the experiments' files.
        return tables if self.request.kind == "sweep" else [*tables, *self.request.words[1:]]

    def _entries(self) -> Iterator[store.JobEntry]:
        given = self.request.experiments
        optional = {each.name for each in given if each.name in OPTIONAL and each == load_experiment(each.name)}
        for entry in (*(job.entry for job in self.jobs), *self.timings):
            # A job without a framework of its own is shared by them all.
            foreign = entry.framework in self.foreign if entry.framework else bool(self.foreign)
            yield entry.replace(reusable=not foreign, optional=foreign and entry.experiment in optional)

    def _manifest(self) -> store.Manifest:
        request = self.request
        return store.Manifest(
            kind=request.kind,
            command=shlex.join(["dropbench", *request.words, *request.options.flags()]),
            **request.options.model_dump(include={"seed", "quick", "device"}),
            frameworks=self.versions,
            missing=self.missing,
            experiments={study.experiment.name: study.experiment for study in self.studies},
            data={study.experiment.name: store.DataEntry.of(study.data) for study in self.studies},
            jobs=list(self._entries()),
        )


def _stored(folder: Path, manifest: store.Manifest, *stages: Outcomes) -> store.Manifest:
    """Store each result as it comes, and then the manifest with the errors of the jobs that failed."""
    errors = {entry.key: entry.error for entry in manifest.jobs}
    for outcomes in stages:
        with closing(outcomes):
            for entry, outcome in outcomes:
                if isinstance(outcome, JobError):
                    errors[entry.key] = str(outcome)
                elif isinstance(outcome, Exception):
                    raise outcome
                else:
                    store.write_job(folder, entry.key, outcome)
    manifest = manifest.replace(jobs=[entry.replace(error=errors[entry.key]) for entry in manifest.jobs])
    store.write_manifest(folder, manifest)
    return manifest


def _is_built_in(framework: Framework) -> bool:
    if framework.source is not None:
        return False
    return entry_points(group="dropbench.adapters")[framework.target].module.startswith("dropbench.adapters.")


def _experiment_file(experiment: Experiment, folder: Path) -> bytes:
    """The experiment, with paths that lead from `folder` to its data."""
    given = experiment.data.model_dump(include={"path", "test", "backbone"}, exclude_none=True)
    paths = {name: path_from(folder, Path(path)) for name, path in given.items() if Path(path).is_absolute()}
    return experiment.replace(data=experiment.data.replace(**paths)).toml().encode()
