"""What a watched program saves never reaches the user's files."""

import os
import sqlite3
import tarfile
import tempfile
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dropbench.execution.redirect import redirected


def contents(folder):
    return {
        os.path.relpath(os.path.join(place, name), folder): Path(place, name).read_bytes() if name in files else None
        for place, folders, files in os.walk(folder)
        for name in folders + files
    }


def make_project(folder):
    (folder / "logs").mkdir(parents=True)
    for name in ("a.txt", "b.txt", "logs/c.txt"):
        (folder / name).write_text(name)
    return folder


NAMES = st.sampled_from(["a.txt", "b.txt", "new.txt", "logs/c.txt", "logs/d.txt", "out/e.txt"])
FOLDERS = st.sampled_from(["logs", "out"])


def append(name):
    with open(name, "a") as file:
        file.write("more")


ACTIONS = st.one_of(
    st.tuples(st.sampled_from([lambda name: Path(name).write_text("new"), append, "os.remove", "os.stat"]), NAMES),
    st.tuples(st.sampled_from(["os.replace", "shutil.copy2"]), NAMES, NAMES),
    st.tuples(st.sampled_from(["os.mkdir", "os.rmdir", "shutil.rmtree"]), FOLDERS),
)


def play(actions):
    failed = []
    for action, *names in actions:
        try:
            (resolve_name(action) if isinstance(action, str) else action)(*names)
        except OSError:
            failed.append(names)
    return failed, contents(".")


@given(st.lists(ACTIONS, max_size=8))
def test_a_program_sees_its_own_changes_and_the_files_stay(actions):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(make_project(Path(scratch, "plain")))
        expected = play(actions)
        os.chdir(make_project(Path(scratch, "watched")))
        before = contents(".")
        with redirected(Path(scratch, "saved")):
            assert play(actions) == expected
        assert contents(".") == before
        os.chdir(Path(scratch).parent)


def in_sqlite(name):
    with sqlite3.connect(name) as database:
        database.execute("create table t (x)")


WRITERS = {
    "x.txt": lambda name: np.savetxt(name, [1.0]),
    "x.npy": lambda name: np.save(name, [1.0]),
    "x.bin": lambda name: np.ones(2).tofile(name),
    "x.csv": lambda name: pd.DataFrame({"x": [1]}).to_csv(name),
    "x.parquet": lambda name: pd.DataFrame({"x": [1]}).to_parquet(name),
    "x.tar": lambda name: tarfile.open(name, "w").close(),
    "x.db": in_sqlite,
}


@pytest.mark.parametrize("name", WRITERS)
def test_libraries_write_to_the_folder(name, tmp_path):
    (tmp_path / "work").mkdir()
    os.chdir(tmp_path / "work")
    for path in (Path(name), tmp_path / name):
        path.touch()
        with redirected(tmp_path / "saved"):
            WRITERS[name](str(path))
            assert path.read_bytes()
        assert not path.read_bytes()
    assert (tmp_path / "saved" / name).read_bytes()
