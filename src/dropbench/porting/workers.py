"""Where a source's jobs run. A file gets a worker, and a live model is used where it is."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from dropbench.adapter import Adapter
from dropbench.errors import UsageError
from dropbench.execution.frameworks import DEFAULT_FRAMEWORKS, Framework, FrameworkNames, parse_frameworks
from dropbench.execution.job import Host, Job, Outcome
from dropbench.execution.pool import Pool
from dropbench.jobs.defaults import MeasureDefaults
from dropbench.porting.sources import KEPT, Source

PATIENCE = 1800.0  # a user's model file may train before it gives its model
First = TypeVar("First")
Second = TypeVar("Second")


def is_here(source: Source) -> bool:
    return source.live is not None or source.framework == KEPT


class Workers(Pool):
    def __init__(self, frameworks: FrameworkNames) -> None:
        super().__init__(PATIENCE)
        every = (*parse_frameworks([*DEFAULT_FRAMEWORKS, "numpy"]), *parse_frameworks(frameworks))
        self.frameworks = {framework.target: framework for framework in every}
        self.hosts: dict[str, Host] = {}

    def framework(self, source: Source) -> Framework:
        """Each model has a process of its own. In a shared one, `import layers` would give both one module."""
        return self.frameworks.get(source.framework, self.frameworks["numpy"]).replace(label=source.key)

    def begin(self, sources: list[Source]) -> None:
        self.start(list(map(self.framework, sources)))

    def versions(self, sources: list[Source]) -> dict[str, dict[str, str]]:
        running, missing = self.survey(list(map(self.framework, sources)))
        for source in sources:
            if source.key in missing:
                raise UsageError(f"{source.framework} cannot run: {missing[source.key]}")
        return {source.framework: running[self.framework(source)].versions for source in sources}

    def defaults(self, source: Source) -> dict[str, str]:
        if source.framework not in DEFAULT_FRAMEWORKS:
            return {}
        return self.in_worker(source, MeasureDefaults()).defaults

    def in_worker(self, source: Source, job: Job[Outcome]) -> Outcome:
        return self.call(self.framework(source), job)

    def run(self, source: Source, job: Job[Outcome]) -> Outcome:
        try:
            if is_here(source):
                return job.run(self.hosts.setdefault(source.key, Host(Adapter)))  # type: ignore[type-abstract]
            return self.in_worker(source, job)
        except UsageError as error:
            raise UsageError(f"{source.label}: {error}") from None

    def both(self, second: Source, here: Callable[[], First], there: Callable[[], Second]) -> tuple[First, Second]:
        """At the same time, if `there`, which is about the source `second`, only waits for a worker."""
        if is_here(second):
            return here(), there()
        threads = ThreadPoolExecutor(1)
        later = threads.submit(there)
        threads.shutdown(wait=False)
        return here(), later.result()
