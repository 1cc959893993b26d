import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from hypothesis import settings
from support import SMALL, start_framework

from dropbench.execution.process import ENVIRONMENT

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ.update(ENVIRONMENT)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="200 random specs, 20 networks to port, 100 tables")


@pytest.fixture(scope="session")
def thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture(scope="session")
def inside():
    """Calls a function in a process that hosts one framework."""
    processes = {}

    def call(framework, function, *arguments):
        if framework not in processes:
            context = get_context("spawn")
            processes[framework] = ProcessPoolExecutor(1, context, start_framework, (framework,))
        return processes[framework].submit(function, *arguments).result()

    yield call
    for process in processes.values():
        process.submit(os._exit, 0)  # TensorFlow takes most of a minute to free what the tests built
        process.shutdown()


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.getbasetemp()))  # for results without an `out`
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small(tmp_path):
    path = tmp_path / "small.toml"
    path.write_text(SMALL)
    return path
