"""asv's history: its order, what counts as a change, and how that is told."""

import json
import subprocess
from pathlib import Path

import pytest

from dropbench.reporting.history import read_history
from dropbench.reporting.trends import History


def write_history(folder, values, commits=None, torch="1.0", name="training_step_time", unit="seconds"):
    name = f"tracked.Fast.track_{name}"
    (folder / "box").mkdir(parents=True, exist_ok=True)
    benchmark = {"version": "1", "param_names": ["framework"], "unit": unit}
    (folder / "benchmarks.json").write_text(json.dumps({name: benchmark}))
    for date, value in enumerate(values):
        run = {"commit_hash": commits[date] if commits else f"{date:07}", "date": date}
        run |= {"env_name": torch, "python": "3.11"}
        run |= {"requirements": {"torch": torch}, "env_vars": {}, "result_columns": ["result", "params", "version"]}
        run |= {"results": {name: [[value], [["'torch'"]], "1"]}}
        (folder / "box" / f"{date}-{torch}.json").write_text(json.dumps(run))
    return folder


def git(*words):
    return subprocess.check_output(["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], text=True)


def commits_to(*files):
    """A commit for each file, oldest first."""
    git("init")
    for file in files:
        Path(file).write_text(file)
        git("add", file)
        git("commit", "-m", f"Add {file}")
    return git("rev-list", "--reverse", "HEAD").split()


def told(folder):
    return [change for commit in History(folder).commits()[::-1] for change in commit.changes]


def test_history_follows_git_where_a_rebase_left_the_dates_out_of_order(tmp_path):
    write_history(tmp_path / "asv", [3, 2, 1], commits_to("a", "b", "c")[::-1])
    assert read_history(tmp_path / "asv").value.tolist() == [1, 2, 3]


def test_only_what_bench_check_would_flag_is_marked(tmp_path):
    commits = commits_to("a.py", "noise.py", "README.md", "slow.py")
    history = History(write_history(tmp_path / "asv", [1, 1.2, 1.6, 2.4], commits))
    assert history.table.worse.tolist() == [False, False, False, True]
    sentence = "Training step time of torch rose from 1.6 s to 2.4 s (+50%)."
    assert history.commits() == [(commits[3][:7], "Add slow.py", "1970-01-01", [(True, sentence)])]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2, 1], [(False, "fell from 2 s to 1 s (-50%)")]),
        ([1, float("nan"), 1], []),  # skipped
        ([1, None, None, 2], [(True, "failed in 1 case"), (True, "rose from 1 s to 2 s"), (False, "measured again")]),
    ],
)
def test_gains_skips_and_failures_are_told_apart(values, expected, tmp_path):
    for (worse, sentence), (should_be_worse, words) in zip(
        told(write_history(tmp_path, values)), expected, strict=True
    ):
        assert (worse, words in sentence) == (should_be_worse, True)


def test_each_set_of_versions_has_a_history_of_its_own(tmp_path):
    write_history(tmp_path, [1, 1])
    history = History(write_history(tmp_path, [3, 3], torch="2.0"))
    assert history.commits() == []
    assert {row["setting"] for row in history.trends()[0].charts[""]["data"]["values"]} == {"torch 1.0", "torch 2.0"}


def test_the_floor_of_the_parity_error_is_not_shown_as_a_measurement(tmp_path):
    parity = {"name": "parity_error", "unit": "error / limit"}
    assert History(write_history(tmp_path, [0.5, 0.5], **parity)).trends()[0].charts == {}
    assert "from at most 0.5 of its limit to 40 of" in told(write_history(tmp_path, [0.5, 40], **parity))[0][1]
