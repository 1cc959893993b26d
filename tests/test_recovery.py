"""Nothing is lost: kills, crashes, hangs, full disks, second runs and a cluster that loses a worker."""

import json
import resource
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import psutil
import pytest
from support import COMMAND, FAST, SMALL, cli, numbers

import dropbench

SLOW = ["run", "slow.toml", "--frameworks", "numpy", "--no-timing", "--repeats", "5"]


@pytest.fixture
def slow(tmp_path):
    (tmp_path / "slow.toml").write_text(SMALL.replace("epochs = 4", "epochs = 400"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken") / "slow.toml"
    path.write_text(SMALL.replace("epochs = 4", "epochs = 400"))
    return numbers(dropbench.run(path, repeats=5, out=path.parent / "out", **FAST))


def stored():
    return {path: path.stat().st_mtime_ns for path in Path("out/jobs").glob("*.npz")}


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_goes_on_where_it_was(slow, unbroken, stop):
    run = subprocess.Popen(
        [*COMMAND, *SLOW, "--jobs", "1", "--out", "out"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(stored)
    workers = psutil.Process(run.pid).children(recursive=True)
    with pytest.raises(dropbench.UsageError, match="another run is writing"):
        dropbench.report("out")
    run.send_signal(stop)
    assert b"Traceback" not in run.communicate()[1]
    assert workers
    wait_until(lambda: all(map(gone, workers)))
    before = stored()
    assert not dropbench.Results("out").ok
    pd.testing.assert_frame_equal(numbers(dropbench.run("slow.toml", repeats=5, out="out", **FAST)), unbroken)
    assert before.items() < stored().items()


def test_a_full_disk_loses_nothing(slow, unbroken):
    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    done = subprocess.run([*COMMAND, *SLOW, "--out", "out"], capture_output=True, text=True, preexec_fn=little_room)
    assert (done.returncode, "same --out" in done.stderr) == (1, True)
    pd.testing.assert_frame_equal(numbers(dropbench.run("slow.toml", repeats=5, out="out", **FAST)), unbroken)


def test_more_repeats_reuse_the_finished_stacks(slow, unbroken):
    dropbench.run("slow.toml", repeats=1, out="out", **FAST)
    before = stored()
    pd.testing.assert_frame_equal(numbers(dropbench.run("slow.toml", repeats=5, out="out", **FAST)), unbroken)
    assert before.items() < stored().items()


def test_results_are_never_overwritten_unasked(small):
    dropbench.run(small, repeats=3, out="out", **FAST)
    before = stored()
    for change, reason in (
        ({"seed": 1}, "another seed"),
        ({"repeats": 2}, "more repeats"),
        ({"quick": True}, "--quick"),
    ):
        with pytest.raises(dropbench.UsageError, match=reason):
            dropbench.run(small, out="out", **{"repeats": 3} | FAST | change)
    assert stored() == before
    assert dropbench.run(small, seed=1, out="out", overwrite=True, **FAST).manifest.seed == 1
    assert not set(stored()) & set(before)


def test_a_users_adapter_is_checked_afresh_each_time(tmp_path, small):
    (tmp_path / "settings.txt").write_text("0.001")  # no digest of code would see this change
    (tmp_path / "own.py").write_text(
        "from dropbench.adapters.numpy import NumpyAdapter\nclass Own(NumpyAdapter):\n"
        "    def __init__(self, model, *rest):\n        rate = float(open('settings.txt').read())\n"
        "        super().__init__(model.replace(optimizer=model.optimizer.replace(learning_rate=rate)), *rest)\n"
    )
    options = {"adapter": "own.py", "frameworks": "numpy", "out": "out"}
    first, before = dropbench.verify(small, **options), stored()
    assert first.ok
    (tmp_path / "settings.txt").write_text("0.002")
    assert dropbench.verify(small, **options).verdict == "failed"
    reused = {path.stem for path, _ in before.items() & stored().items()}
    assert reused == {job.key for job in first.manifest.jobs if job.framework == "numpy"}
    (tmp_path / "own.py").write_text((tmp_path / "own.py").read_text().replace("=rate", "=rate / 2"))
    assert dropbench.verify(small, **options).ok
    with pytest.raises(dropbench.UsageError, match="another seed"):
        dropbench.verify(small, seed=1, **options)


@pytest.mark.parametrize(("accident", "words"), [("os.abort()", "crashed"), ("time.sleep(60)", "hung")])
def test_a_lost_worker_fails_its_jobs_alone(small, tmp_path, accident, words):
    (tmp_path / "frail.py").write_text(
        "import os, time\nfrom dropbench.adapters.numpy import NumpyAdapter\n"
        "class Frail(NumpyAdapter):\n    stacks = False\n    def step(self, batch):\n"
        f"        if self.reference.model.has('dropout'):\n            {accident}\n        return super().step(batch)\n"
    )
    small.write_text(SMALL.replace("folds = 3", "train_rows = 150"))
    done = cli("run", small, "--adapter", "frail.py", "--timeout", 2, "--no-timing", "--out", "out")
    assert (done.returncode, words in done.stdout) == (1, True)
    assert set(pd.read_csv("out/results.csv").variant) == {"baseline"}


def test_a_cluster_that_loses_a_worker_gives_the_same_numbers(slow, unbroken, tmp_path):
    def dask(*arguments):
        folder = tmp_path / f"elsewhere-{len(started)}"
        folder.mkdir()
        loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", *arguments, *loopback]
        started.append(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL))
        cleanup.callback(started[-1].wait)
        cleanup.callback(started[-1].kill)
        return psutil.Process(started[-1].pid)

    started, file = [], tmp_path / "scheduler.json"
    with ExitStack() as cleanup:
        dask("scheduler", "--port", "0", "--scheduler-file", file)
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        workers = [dask("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(2)]
        run = subprocess.Popen([*COMMAND, *SLOW, "--scheduler", address, "--jobs", "2", "--out", "out"])
        wait_until(lambda: workers[0].children() and stored())
        assert run.poll() is None
        workers[0].kill()
        assert run.wait(120) == 0
    pd.testing.assert_frame_equal(numbers(dropbench.Results("out")), unbroken)
