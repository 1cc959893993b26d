"""Progress bars on standard error, one for each framework."""

import threading
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from dropbench.running.study import Planned


class Bars:
    def __init__(self, shown: bool) -> None:
        console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        self.progress = Progress(*columns, console=console, refresh_per_second=4, disable=not shown)
        self.tasks: dict[str, TaskID] = {}
        self.done: dict[str, float] = {}
        self.lock = threading.Lock()

    def __enter__(self) -> Self:
        self.progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.stop()

    def say(self, text: str) -> None:
        self.progress.console.print(text, style="dim", soft_wrap=True)

    def plan(self, jobs: list[Planned], reused: int, folder: Path) -> None:
        self.say(f"{len(jobs)} jobs to do in {folder}" + (f"; {reused} are stored there already" if reused else ""))
        for label in dict.fromkeys(job.framework.label for job in jobs):
            total = sum(job.seconds for job in jobs if job.framework.label == label)
            self.tasks[label] = self.progress.add_task(label, total=total * (1 - 1e-9))

    def advance(self, job: Planned, done: float) -> None:
        with self.lock:
            gained = done - self.done.get(job.entry.key, 0)
            self.progress.advance(self.tasks[job.framework.label], gained * job.seconds)
            self.done[job.entry.key] = done
