"""What a worker is asked to do, and what the job sees of that worker."""

import sys
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, Generic, TypeVar, get_type_hints

from dropbench.adapter import Adapter
from dropbench.frozen import Frozen
from dropbench.study.data import Dataset

Outcome = TypeVar("Outcome", bound=Frozen)


class Description(Frozen):
    """What a worker says of itself once its framework is imported."""

    versions: dict[str, str]
    stacks: bool
    import_seconds: float
    has_defaults: bool  # whether `dropbench defaults` can measure it


@dataclass
class Host:
    adapter: type[Adapter]
    tick: Callable[[float | None], None] = lambda done: None  # says that the job is alive, and the share of it done
    kept: dict[str, Any] = field(default_factory=dict)  # lasts from one job to the next
    given_data: Dataset | None = None

    @property
    def data(self) -> Dataset:
        """The data that was sent with this job."""
        if self.given_data is None:
            raise RuntimeError("this job was sent without data")
        return self.given_data

    @property
    def framework(self) -> ModuleType:
        """The package of a built-in adapter, with its `defaults`, `reader` and so on."""
        return sys.modules[self.adapter.__module__.removesuffix(".adapter")]


class Job(Frozen, Generic[Outcome]):
    """Its fields and its outcome travel as JSON and arrays. A worker imports a job's module when it first meets it."""

    @abstractmethod
    def run(self, host: Host) -> Outcome: ...

    def as_message(self) -> dict[str, Any]:
        return {"name": f"{type(self).__module__}:{type(self).__name__}", "fields": self.model_dump()}

    @staticmethod
    def from_message(message: dict[str, Any]) -> "Job":
        return resolve_name(message["name"]).model_validate(message["fields"])

    def read_outcome(self, fields: dict[str, Any]) -> Outcome:
        return get_type_hints(type(self).run)["return"].model_validate(fields)


def run_file(name: str, file: str, source: str | bytes) -> ModuleType:
    """A user's Python file as a module, able to import what lies beside it. No stale bytecode can stand in for it."""
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = file
    sys.path.append(str(Path(file).parent))
    exec(compile(source, file, "exec"), vars(module))
    return module
