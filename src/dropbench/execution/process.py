"""The parent's handle on one worker process."""

import os
import platform
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, cast

import numpy as np

from dropbench.errors import JobError, UsageError, raise_any_error
from dropbench.execution.frameworks import Framework
from dropbench.execution.job import Description, Job, Outcome
from dropbench.messages import receive, send, unpack
from dropbench.study.data import Dataset

Progress = Callable[[float], None]

ENVIRONMENT = {
    # One thread for each worker and one worker for each core beats threading, and keeps the numbers fixed.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"),
    # By default glibc hands large blocks back at every step, and faults them in again at the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MXNET_ENGINE_TYPE": "NaiveEngine",  # runs each operator at once, in the caller's thread
    "MXNET_SUBGRAPH_BACKEND": "NONE",  # fused graphs keep a stale copy of the weights
    "NVIDIA_TF32_OVERRIDE": "0",
}
if platform.machine() == "x86_64":  # the default on newer processors, and stacks gain from it on older ones
    ENVIRONMENT["TF_ENABLE_ONEDNN_OPTS"] = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1")


def _kernels(framework: Framework) -> dict[str, str]:
    """OpenBLAS takes a processor that is newer than itself for one without AVX-512, and is then a third slower."""
    has_avx512 = "AVX512_SKX" in cast(Any, np).show_config("dicts")["SIMD Extensions"].get("found", ())
    return {"OPENBLAS_CORETYPE": "SkylakeX"} if has_avx512 and framework.target == "numpy32" else {}


class Worker:
    def __init__(self, framework: Framework, patience: float) -> None:
        self.framework, self.patience = framework, patience
        self.description: Description | None = None
        self.datasets: set[str] = set()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the process)
        self.process = subprocess.Popen(
            [framework.python or sys.executable, "-P", "-m", "dropbench.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=_kernels(framework) | os.environ | ENVIRONMENT,
            start_new_session=True,  # Ctrl-C reaches the parent alone, which then ends its workers
        )
        self.outbox: queue.Queue[dict | None] = queue.Queue()
        self.inbox: queue.Queue[bytes | None] = queue.Queue()
        # Both pipes have threads of their own, so that a frozen worker can never block the caller.
        for pump in (self._write, self._read):
            threading.Thread(target=pump, daemon=True).start()
        self.outbox.put({"target": framework.target, "source": framework.source, "device": framework.device})

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def describe(self) -> Description:
        """The framework's versions, once it is imported."""
        if not self.description:
            try:
                self.description = Description.model_validate(self._reply(None))
            except (UsageError, JobError):
                self.close()
                raise
        return self.description

    def call(self, job: Job[Outcome], data: Dataset | None, progress: Progress | None) -> Outcome:
        self.describe()
        message: dict[str, Any] = {"job": job.as_message()}
        if data is not None:
            message["fingerprint"] = data.fingerprint
            if data.fingerprint not in self.datasets:
                message["dataset"] = data
                self.datasets.add(data.fingerprint)
        self.outbox.put(message)
        return job.read_outcome(self._reply(progress))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.outbox.put(None)

    def _reply(self, progress: Progress | None) -> Any:
        while True:
            try:
                packed = self.inbox.get(timeout=self.patience if self.description else max(self.patience, 120))
            except queue.Empty:
                self.close()
                raise JobError(f"the worker hung: no sign of life for {self.patience:g} s (see --timeout)") from None
            if packed is None:
                raise JobError(self._last_words())
            message = unpack(packed)
            raise_any_error(message)
            if "result" in message:
                return message["result"]
            if progress and message["done"] is not None:
                progress(message["done"])

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        self.close()
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - 2000))
        last = (self.log.read().decode(errors="replace").strip().splitlines() or [""])[-1]
        if "No module named 'dropbench'" in last:
            return f"dropbench is not installed for {self.framework.python}; install it with the framework's extra"
        if (status := self.process.returncode) < 0:
            return f"the worker crashed: {signal.strsignal(-status)}"
        return f"the worker crashed with status {status}" + (f"; it last printed: {last[:200]}" if last else "")

    def _write(self) -> None:
        with suppress(OSError), cast(IO[bytes], self.process.stdin) as pipe:
            while message := self.outbox.get():
                send(pipe, message)

    def _read(self) -> None:
        with cast(IO[bytes], self.process.stdout) as pipe:
            while packed := receive(pipe):
                self.inbox.put(packed)
        self.inbox.put(None)
