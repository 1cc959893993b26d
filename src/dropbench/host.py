"""What a job sees of the worker that runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dropbench.adapter import Adapter


@dataclass
class Host:
    adapter: type[Adapter]
    tick: Callable[[float | None], None] = lambda done: None  # says that the job is alive, and the share of it done
    kept: dict[str, Any] = field(default_factory=dict)  # lasts from one job to the next
