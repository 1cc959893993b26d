"""Which job goes next, and to which framework's worker."""

import queue
import threading
from collections import Counter
from collections.abc import Callable, Generator
from typing import Any

from dropbench.running.study import Planned


def run_jobs(
    jobs: list[Planned], workers: int, run: Callable[[Planned], Any], imports: dict[str, float]
) -> Generator[tuple[Planned, Any]]:
    """Each job with its result or exception, as they end.

    Of the frameworks with a worker free, the one with most work left does its longest job, so that all end together.
    """
    waiting: dict[str, list[Planned]] = {}
    for job in sorted(jobs, key=lambda job: job.seconds):
        waiting.setdefault(job.framework.label, []).append(job)
    free, left = Counter(waiting.keys()), {label: sum(job.seconds for job in own) for label, own in waiting.items()}
    lock, finished = threading.Lock(), queue.Queue[tuple[Planned, Any]](maxsize=workers)

    def take() -> Planned | None:
        with lock:
            # Another worker is worth starting only for more work than its import takes.
            labels = [label for label, own in waiting.items() if own and (free[label] or left[label] > imports[label])]
            if not labels:
                return None
            label = max(labels, key=lambda label: (free[label] > 0, left[label]))
            free[label] = max(0, free[label] - 1)
            left[label] -= waiting[label][-1].seconds
            return waiting[label].pop()

    def serve() -> None:
        while job := take():
            try:
                outcome = run(job)
            except Exception as error:
                outcome = error
            with lock:
                free[job.framework.label] += 1
            finished.put((job, outcome))

    for _ in range(min(workers, len(jobs))):
        threading.Thread(target=serve, daemon=True).start()
    try:
        for _ in jobs:
            yield finished.get()
    finally:
        with lock:
            waiting.clear()
