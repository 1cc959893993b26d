"""Workers for models in files. A live model is used where it is."""

from typing import Any

from dropbench.errors import UsageError
from dropbench.execution.frameworks import DEFAULT_FRAMEWORKS, Framework, FrameworkNames, parse_frameworks
from dropbench.execution.pool import Pool
from dropbench.jobs.defaults import MeasureDefaults
from dropbench.porting import jobs
from dropbench.porting.differences import Side
from dropbench.porting.portable import Portable
from dropbench.porting.sources import Source


class Bench(Pool):
    def __init__(self, frameworks: FrameworkNames) -> None:
        super().__init__()
        every = (*parse_frameworks(DEFAULT_FRAMEWORKS), *parse_frameworks(frameworks))
        self.frameworks = {framework.target: framework for framework in every}

    def framework(self, source: Source) -> Framework:
        """Each model has a process of its own. In a shared one, `import layers` would give both one module."""
        return self.frameworks[source.framework].replace(label=source.label)

    def versions(self, sources: list[Source]) -> dict[str, dict[str, str]]:
        self.start(frameworks := list(map(self.framework, sources)))
        running, missing = self.survey(frameworks)
        for source in sources:
            if source.label in missing:
                raise UsageError(f"{source.framework} cannot run: {missing[source.label]}")
        return {framework.target: description.versions for framework, description in running.items()}

    def defaults(self, source: Source) -> dict[str, str]:
        return self.call(self.framework(source), MeasureDefaults()).defaults

    def write(self, target: Source, network: Portable) -> dict[str, bytes]:
        arguments = {"framework": target.framework, "network": network}
        files = self.call(self.framework(target), jobs.Ask(question="write", arguments=arguments)).found
        return {name: content.tobytes() for name, content in files.items()}

    def ask(self, source: Source, job: str, **arguments: Any) -> Any:
        arguments |= {"framework": source.framework, "model": source.model, "weights": source.weights}
        try:
            if not isinstance(source.model, str):
                return jobs.Ask(question=job, arguments=arguments).run(None).found
            return self.call(self.framework(source), jobs.Ask(question=job, arguments=arguments)).found
        except UsageError as error:
            raise UsageError(f"{source.label}: {error}") from None

    def side(self, source: Source) -> Side:
        return Side(source.label, Portable.model_validate(self.ask(source, "describe")))
