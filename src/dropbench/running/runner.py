"""Run studies: start the frameworks, do the jobs that are missing, and store each result as it comes."""

import shlex
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from dropbench.errors import JobError, UsageError
from dropbench.execution import store
from dropbench.execution.cluster import Cluster
from dropbench.execution.frameworks import DEFAULT_FRAMEWORKS, parse_frameworks
from dropbench.execution.pool import Pool
from dropbench.messages import pack
from dropbench.running import rounds
from dropbench.running.options import Options
from dropbench.running.progress import Bars
from dropbench.running.scheduling import run_jobs
from dropbench.running.study import Planned, Study, defaults_jobs, prepare, workers_that_fit
from dropbench.study.data import Dataset
from dropbench.study.experiment import Experiment

Outcomes = Generator[tuple[store.JobEntry, Any]]  # each job with its result or its exception


@dataclass(frozen=True)
class Request:
    kind: store.Kind
    words: list[str]  # the command that repeats it, without its options
    experiments: list[Experiment]
    options: Options
    full: bool = False  # shadow the whole training
    data: Dataset | None = None  # if it is loaded already
    files: dict[str, bytes] = field(default_factory=dict)  # to write into the folder too

    @property
    def trains(self) -> bool:
        return self.kind in ("run", "sweep")

    @property
    def timed(self) -> bool:
        return self.trains and bool(self.options.timing)


@contextmanager
def executed(request: Request) -> Iterator[Path]:
    """Do what is asked, end the workers, and give the result folder while no other run can write to it."""
    options = request.options
    with ExitStack() as claim:
        pool = Cluster(options.scheduler, options.timeout) if options.scheduler else Pool(options.timeout)
        with pool, Bars(options.progress) as bars:
            run = Run(request, pool, bars)
            folder = claim.enter_context(store.claimed(options.out, request.kind))
            run.carry_out(folder)
        yield folder


class Run:
    """A request's jobs, for the frameworks that start."""

    def __init__(self, request: Request, pool: Pool, bars: Bars) -> None:
        self.request, self.pool, self.bars, options = request, pool, bars, request.options
        named = options.named_frameworks()
        frameworks = parse_frameworks(named or DEFAULT_FRAMEWORKS, options.device)
        if not request.timed:  # an import is timed only when it has the machine to itself
            pool.start(frameworks)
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
        self.jobs: list[Planned] = []
        self.timings: dict[store.JobEntry, Study] = {}
        for study in self.studies:
            for framework, description in self.running.items():
                self.jobs += study.jobs(framework, description, request.trains, request.full)
            if request.timed:
                self.timings |= dict.fromkeys(rounds.timing_entries(study, self.versions, options), study)
        self.jobs += defaults_jobs(self.running)
        if not self.jobs:
            raise UsageError(f"only {', '.join(DEFAULT_FRAMEWORKS)} have defaults to measure; see --frameworks")

    def carry_out(self, folder: Path) -> None:
        manifest = self._manifest()
        store.begin(folder, manifest, self.request.options.overwrite, self.request.files)
        for study in self.studies if self.request.trains else ():
            store.write_data(folder, study.data)
        errors = {}
        # Timing comes first, while the workers are fresh, so that their memory owes nothing to other jobs.
        for outcomes in (self._time(folder), self._work(folder)):
            with closing(outcomes):
                for entry, outcome in outcomes:
                    if isinstance(outcome, JobError):
                        errors[entry.key] = str(outcome)
                    elif isinstance(outcome, Exception):
                        raise outcome
                    else:
                        store.write_whole(store.job_path(folder, entry.key), pack(outcome))
        entries = [entry.replace(error=errors.get(entry.key, "")) for entry in manifest.jobs]
        store.write_manifest(folder, manifest.replace(jobs=entries))

    def _time(self, folder: Path) -> Outcomes:
        for entry, study in self.timings.items():
            if not store.job_path(folder, entry.key).exists():
                self.bars.say(f"timing {entry.experiment}")
                try:
                    quick = self.request.options.quick
                    yield entry, rounds.time_variant(self.pool, list(self.running), study, entry.variant, quick)
                except JobError as error:
                    yield entry, error

    def _work(self, folder: Path) -> Outcomes:
        pending = [job for job in self.jobs if not store.job_path(folder, job.entry.key).exists()]
        self.bars.plan(pending, reused=len(self.jobs) - len(pending), folder=folder)
        imports = {framework.label: description.import_seconds for framework, description in self.running.items()}
        for job, outcome in run_jobs(pending, self.workers, self._send, imports):
            self.bars.advance(job, 1)
            yield job.entry, outcome

    def _send(self, job: Planned) -> Any:
        progress, versions = partial(self.bars.advance, job), self.versions[job.framework.label]
        return self.pool.call(job.framework, job.make(), job.data, progress, versions).model_dump()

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
            jobs=[*(job.entry for job in self.jobs), *self.timings],
        )
