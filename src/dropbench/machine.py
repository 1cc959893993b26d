"""Facts about this machine."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil


def processor() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(": ")[2] if names else platform.processor()


def cores() -> int:
    """Those that this process may use, within any container's quota."""
    from joblib import cpu_count  # workers never ask, and so start sooner

    return cpu_count()


@contextmanager
def on_one_core() -> Iterator[None]:
    """Keep all of this process's threads on the core that it is on. Only Linux can."""
    if sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    allowed = process.cpu_affinity()
    _allow_cores(process, [process.cpu_num()])
    try:
        yield
    finally:
        _allow_cores(process, allowed)


def _allow_cores(process: psutil.Process, allowed: list[int]) -> None:
    for thread in process.threads():
        with suppress(OSError):  # it has ended
            os.sched_setaffinity(thread.id, allowed)


def peak_memory() -> int:
    """The largest resident size in bytes since the last call. Only Linux keeps it; elsewhere, the present."""
    try:
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        Path("/proc/self/clear_refs").write_text("5")
        return 1024 * int(status["VmHWM"].split()[0])
    except OSError:
        return psutil.Process().memory_info().rss


def machine() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": processor(),
        "cores": cores(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
    }
