"""Slips in a call get one line, with the cause and the fix."""

import shutil
import signal
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from support import COMMAND, FAST, ROOT

import dropbench
from dropbench.cli import main


@pytest.fixture(autouse=True)
def files(in_a_scratch_folder):
    shutil.copytree(ROOT / "tests" / "stored" / "format-1", "reports/first")
    Path("project").mkdir()
    for name in ("train.py", "train.ipynb", "net.keras", "net.pt", "mine.toml", "table.csv"):
        Path(name).write_text("a,b\n1,2\n")


def status_of(arguments):
    try:
        return main(arguments.split())
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run train.py", "`dropbench verify`"),
        ("run table.csv", "`dropbench sweep`"),
        ("run mnie.toml", "did you mean mine.toml?"),
        ("run sonar,circles", "with spaces"),
        ("run sonar --quik", "did you mean --quick?"),
        ("run sonar --frameworks torch keras", "with commas"),
        ("verify train.py --epochs 2", "go after --"),
        ("verify train.ipynb", "dropbench.watch()"),
        ("verify project", "is a folder"),
        ("verify train.py:Net", "`dropbench compare`"),
        ("verify --adapter trian.py", "did you mean train.py?"),
        ("verify train.py --out table.csv", "table.csv is a file; name a folder"),
        ("time net.keras", "`dropbench port`"),
        ("sweep table.cvs", "table.csv?"),
        ("sweep project", "for a table, name its file"),
        ("predict table.csv reports/first", "the sweep's folder first"),
        ("port net.kears --to torch", "did you mean net.keras?"),
        ("port net.pt --weights train.py:Net --to torch", "give train.py:Net as the model"),
        ("compare train.py:Net --weights project net.keras", "project is a folder"),
        ("port net.keras --to torch --data rows.npy", "--data: there is no file rows.npy"),
        ("report reports", "such as reports/first"),
        ("report reports/first/results.csv", "name its folder, reports/first"),
        ("diff reports/first reports/frist", "did you mean reports/first?"),
    ],
)
def test_a_slip_exits_2_with_its_fix(arguments, words, capsys):
    assert status_of(arguments) == 2
    [message] = capsys.readouterr().err.strip().splitlines()
    assert words in message


@pytest.mark.parametrize(
    ("command", "arguments", "words"),
    [
        ("run", [["sonar", "circles"]], "not in a list"),
        ("verify", [object()], "dropbench.watch"),
        ("predict", [pd.DataFrame(), "reports/first"], "folder first"),
        ("diff", ["reports/first", None], "the path of a result folder"),
        ("port", [{"weight": 1}, "torch"], "load these weights into their model"),
    ],
)
def test_a_slip_in_python_is_a_usage_error(command, arguments, words):
    with pytest.raises(dropbench.UsageError, match=words):
        getattr(dropbench, command)(*arguments)


def test_a_tilde_is_the_home_folder(small, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    results = dropbench.verify(small, out="~/results", **FAST)
    assert results.folder == dropbench.Results("~/results").folder == tmp_path / "home" / "results"
    assert dropbench.report(results).ok
    assert not Path("~").exists()


def test_a_folder_in_use_names_the_script_that_it_holds():
    Path("idle.py").touch()
    dropbench.verify("idle.py", out="out")
    with pytest.raises(dropbench.UsageError, match=r"holds results of idle\.py"):
        dropbench.verify("train.py", out="out")


def test_a_folder_named_after_its_experiment_can_be_used_again():
    for _ in range(2):
        assert dropbench.verify("circles", out="circles", **FAST)


def test_a_stopped_script_is_not_said_to_be_kept():
    Path("slow.py").write_text("import sys, time\nprint('begun', file=sys.stderr, flush=True)\ntime.sleep(60)\n")
    run = subprocess.Popen([*COMMAND, "verify", "slow.py"], stderr=subprocess.PIPE, text=True)
    assert run.stderr.readline() == "begun\n"
    run.send_signal(signal.SIGTERM)
    assert (run.communicate()[1], run.returncode) == ("dropbench: stopped.\n", 130)


def test_a_script_whose_framework_is_missing_names_the_extra(capfd):
    Path("train.py").write_text("raise ModuleNotFoundError(name='tensorflow')\n")
    assert status_of("verify train.py") == 2
    said = capfd.readouterr().err
    assert "extra [keras]" in said
    assert "Traceback" not in said
