"""Starting the process that runs one script, and waiting for what it finds."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

import psutil
from pydantic import Field, PositiveInt

from dropbench.errors import UsageError, raise_any_error
from dropbench.execution.frameworks import FRAMEWORK_OF_MODULE, parse_frameworks
from dropbench.frozen import Frozen
from dropbench.judge.findings import Check
from dropbench.messages import unpack
from dropbench.scripts.recipe import Watched

IDLE_SECONDS, BUSY_SECONDS = 120.0, 900.0  # without a call of a model: asleep, and at work on something else
GRACE_SECONDS = 10.0  # for a hung script to say where it is
IMPORT = re.compile(rf"^\s*(?:import|from)\s+({'|'.join(FRAMEWORK_OF_MODULE)})".encode(), re.MULTILINE)


class ScriptOptions(Frozen):
    """Keyword arguments, named as on the command line."""

    arguments: tuple[Any, ...] = ()
    steps: PositiveInt | None = None
    monte_carlo: bool = False
    frameworks: Any = None
    timeout: float | None = Field(default=None, gt=0)
    out: Path | None = None
    overwrite: bool = False
    progress: bool = False


class Order(Frozen):
    """What the script's process is told."""

    script: str
    arguments: list[str]
    steps: int | None
    monte_carlo: bool
    keep_rows: bool
    saved: str  # the folder for what the script writes
    scratch: str  # the folder for temporary files, the pulse and the outcome
    parent: int

    @property
    def pulse(self) -> Path:
        return Path(self.scratch, "dropbench-pulse")

    @property
    def outcome(self) -> Path:
        return Path(self.scratch, "dropbench-outcome.npz")


def interpreter_for(script: Path, options: ScriptOptions) -> str:
    """That of the framework which the script imports, or of the only one that is named."""
    given = parse_frameworks(options.frameworks)
    imported = {FRAMEWORK_OF_MODULE[name.decode()] for name in IMPORT.findall(script.read_bytes())}
    fitting = [each for each in given if each.target in imported or (not imported and len(given) == 1)]
    return next((each.python for each in fitting if each.python), sys.executable)


def watch_script(script: Path, saved: Path, options: ScriptOptions, keep_rows: bool) -> Watched:
    python = interpreter_for(script, options)
    with tempfile.TemporaryDirectory(prefix="dropbench-", ignore_cleanup_errors=True) as scratch:
        order = Order(
            script=str(script),
            arguments=list(map(str, options.arguments)),
            steps=options.steps,
            monte_carlo=options.monte_carlo,
            keep_rows=keep_rows,
            saved=str(saved.resolve()),
            scratch=scratch,
            parent=os.getpid(),
        )
        process = subprocess.Popen(
            [python, "-P", "-u", "-c", "from dropbench.watching import main; main()", order.model_dump_json()],
            stdin=subprocess.DEVNULL if os.isatty(0) else None,
            stdout=2,  # the standard output is for the verdict
            env=os.environ | {"TMPDIR": scratch, "MPLBACKEND": "Agg"},  # a plot's window would wait for a click
            start_new_session=True,
        )
        try:
            silence = _wait(process, order, options.timeout)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # the script's own workers too
            process.wait()
        if order.outcome.exists():
            raise_any_error(outcome := unpack(order.outcome))
            return Watched.model_validate(outcome)
        if not order.pulse.exists() and python != sys.executable:
            raise UsageError(f"dropbench is not installed for {python}; install it there, with the framework's extra")
    if silence:
        cause = f"the script hung: it called no model for {silence:.0f} s"
    elif process.returncode < 0:
        cause = f"the script crashed: {signal.strsignal(-process.returncode)}"
    else:
        cause = f"the script left Python with status {process.returncode}, before it could be judged"
    return Watched(checks=[Check(check="job", status="fail", cause=cause)])


def _wait(process: subprocess.Popen, order: Order, timeout: float | None) -> float | None:
    """If the script hung, for how long it was silent."""
    pulse, since = None, monotonic()
    work, worked_at = 0.0, since
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.25)
            return None
        now = monotonic()
        if (latest := order.pulse.stat().st_mtime_ns if order.pulse.exists() else None) != pulse or latest is None:
            pulse, since = latest, now
        if now - since > 5 and (done := _cpu_seconds(process.pid)) > work + 1:
            work, worked_at = done, now
        is_idle = now - max(since, worked_at) > IDLE_SECONDS
        if now - since > (timeout or BUSY_SECONDS) or (timeout is None and is_idle):
            process.send_signal(signal.SIGUSR2)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return now - since


def _cpu_seconds(pid: int) -> float:
    with suppress(psutil.Error):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        return sum(sum(each.cpu_times()[:4]) for each in family)
    return 0.0
