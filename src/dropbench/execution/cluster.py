"""The same jobs on a Dask cluster. Each Dask worker keeps a pool of its own, and all data travels in messages."""

import logging
import threading
import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from dropbench.errors import JobError, UsageError, as_reply, raise_any_error
from dropbench.execution.frameworks import Framework
from dropbench.execution.job import Description, Job, Outcome
from dropbench.execution.pool import Pool
from dropbench.execution.process import Progress
from dropbench.messages import pack, unpack
from dropbench.study.data import Dataset

WAIT_SECONDS = 30


@cache
def _local_pool(patience: float) -> Pool:
    return Pool(patience)


@lru_cache(maxsize=4)
def _dataset(packed: bytes) -> Dataset:
    return Dataset.model_validate(unpack(packed)["data"])


def _task(function: Callable[..., Any], patience: float, data: bytes | None, *arguments: Any) -> bytes:
    try:
        return pack({"result": function(_local_pool(patience), data and _dataset(data), *arguments)})
    except (UsageError, JobError) as error:
        return pack(as_reply(error))


def _describe(pool: Pool, _: None, framework: Framework) -> Any:
    return pool.describe(framework)


def _call(pool: Pool, data: Dataset | None, framework: Framework, job: Job, versions: Any) -> Any:
    return pool.call(framework, job, data, versions=versions)


class Cluster(Pool):
    def __init__(self, address: str, patience: float) -> None:
        super().__init__(patience)
        try:
            from distributed import Client
        except ModuleNotFoundError:
            raise UsageError("--scheduler needs Dask; install dropbench with the extra [dask]") from None
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            self.client = Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError):
            raise UsageError(f"no Dask scheduler answers at {address}; start one with `dask scheduler`") from None
        self.data: dict[str, Any] = {}
        self.sending = threading.Lock()
        try:
            self._wait_for_a_worker()
        except JobError as error:
            self.client.close()
            raise UsageError(str(error)) from None

    def __exit__(self, *_: object) -> None:
        self.client.close()

    @property
    def cores(self) -> int:
        return sum(self.client.nthreads().values())

    def start(self, frameworks: list[Framework], at_once: int = 1) -> None:
        """Dask's workers start their own, when a job needs one."""

    def describe(self, framework: Framework) -> Description:
        return Description.model_validate(self.on_one_machine(_describe, framework, data=None))

    def call(
        self,
        framework: Framework,
        job: Job[Outcome],
        data: Dataset | None = None,
        progress: Progress | None = None,
        versions: dict[str, str] | None = None,
    ) -> Outcome:
        return job.read_outcome(self.on_one_machine(_call, framework, job, versions, data=data))

    def on_one_machine(self, function: Callable[..., Any], *arguments: Any, data: Dataset | None) -> Any:
        with self.sending:
            if data is not None and data.fingerprint not in self.data:
                # As a task and not by `scatter`, the data outlives the worker that first held it.
                self.data[data.fingerprint] = self.client.submit(bytes, pack({"data": data}), pure=False)
        held = None if data is None else self.data[data.fingerprint]
        future = self.client.submit(_task, function, self.patience, held, *arguments, pure=False)
        reply = None
        while reply is None:
            try:
                reply = unpack(future.result(timeout=5))
            except TimeoutError:
                self._wait_for_a_worker()
            except Exception as error:
                raise JobError(f"the cluster lost this job: {error}") from None
        raise_any_error(reply)
        return reply["result"]

    def _wait_for_a_worker(self) -> None:
        try:
            self.client.wait_for_workers(1, timeout=WAIT_SECONDS)
        except Exception:
            raise JobError(f"the cluster had no worker for {WAIT_SECONDS} s; start one with `dask worker`") from None
