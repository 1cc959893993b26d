"""Workers on this machine, started on demand and kept for the next job."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from dropbench.errors import JobError, UsageError
from dropbench.execution.frameworks import Framework
from dropbench.execution.job import Description, Job, Outcome
from dropbench.execution.process import Progress, Worker
from dropbench.machine import cores
from dropbench.study.data import Dataset

PATIENCE = 120.0  # seconds of silence after which a worker counts as hung


class Pool:
    def __init__(self, patience: float = PATIENCE) -> None:
        self.patience = patience
        self.workers: set[Worker] = set()
        self.idle: list[Worker] = []
        self.lock = threading.Lock()
        self.closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.closed = True
            for worker in self.workers:
                worker.process.kill()
            for worker in self.workers:
                worker.close()

    @property
    def cores(self) -> int:
        return cores()

    def start(self, frameworks: list[Framework], at_once: int = 1) -> None:
        """Let these import at the same time, while the caller goes on. A lone framework may get a second worker."""
        wanted = frameworks * 2 if len(frameworks) == 1 and at_once > 1 else frameworks
        with self.lock:
            self.idle += [Worker(framework, self.patience) for framework in wanted]
            self.workers.update(self.idle)

    def survey(self, frameworks: list[Framework]) -> tuple[dict[Framework, Description], dict[str, str]]:
        """A description of each framework that runs, and by label the reason for each that does not."""
        running, missing = {}, {}
        for framework in frameworks:
            try:
                running[framework] = self.describe(framework)
            except (UsageError, JobError) as error:
                missing[framework.label] = str(error)
        return running, missing

    def describe(self, framework: Framework) -> Description:
        with self._worker(framework) as worker:
            return worker.describe()

    def call(
        self,
        framework: Framework,
        job: Job[Outcome],
        data: Dataset | None = None,
        progress: Progress | None = None,
        versions: dict[str, str] | None = None,
    ) -> Outcome:
        """Run the job in a worker, which must have `versions` if they are given."""
        with self._worker(framework) as worker:
            if versions not in (None, found := worker.describe().versions):
                raise JobError(f"this worker has other versions than the run began with: {found}")
            return worker.call(job, data, progress)

    def on_one_machine(self, function: Callable[..., Any], *arguments: Any, data: Dataset) -> Any:
        """Call `function(pool, data, *arguments)` with a pool whose workers share a machine."""
        return function(self, data, *arguments)

    @contextmanager
    def _worker(self, framework: Framework) -> Iterator[Worker]:
        with self.lock:
            if self.closed:
                raise JobError("the run was stopped")
            worker = next((each for each in reversed(self.idle) if each.framework == framework and each.alive), None)
            if worker:
                self.idle.remove(worker)
            else:
                self._keep_one_idle_each()
                self.workers.add(worker := Worker(framework, self.patience))
        try:
            yield worker
        finally:
            with self.lock:
                self.idle.append(worker)

    def _keep_one_idle_each(self) -> None:
        kept = {worker.framework: worker for worker in self.idle if worker.alive}
        for worker in set(self.idle) - set(kept.values()):
            worker.close()
            self.workers.remove(worker)
        self.idle = list(kept.values())
