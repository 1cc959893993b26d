"""One verdict, alike wherever it is read. Exit 0 means proven."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import ROOT, SMALL

import dropbench
from dropbench.cli import main
from dropbench.execution import folders, store
from dropbench.judge.findings import judged, skipped

PASS, FAIL = judged("loss", 0, 1), judged("gradients", 2, 1, "this adapter halves its gradients", "do not")
WEAK = skipped("mask_rate", "too few values were drawn")
UNSUPPORTED = skipped("job", "the adapter does not support it")


def folder_with(*jobs, name="out", optional=False):
    """A folder in which each job found these checks. None stands for a job that has not finished."""
    entries = [
        store.JobEntry(key=str(number), kind="verify", framework="mine", variant=f"v{number}", optional=optional)
        for number in range(len(jobs))
    ]
    manifest = store.Manifest(kind="verify", command="dropbench verify", frameworks={"mine": {}}, jobs=entries)
    with folders.claimed(name, "verify") as folder:
        store.begin(folder, manifest, False, {})
        for entry, checks in zip(entries, jobs, strict=True):
            if checks is not None:
                store.write_job(folder, entry.key, {"checks": checks})
    return dropbench.Results(name)


@pytest.mark.parametrize(
    ("jobs", "optional", "verdict", "cause"),
    [
        ([[PASS]], False, "proven", ""),
        ([[PASS, FAIL, WEAK]], False, "failed", "halves its gradients"),
        ([[PASS, WEAK]], False, "not proven", "few values"),
        ([[PASS], []], False, "not proven", "checked nothing"),
        ([[PASS], [UNSUPPORTED]], False, "not proven", "does not support"),
        ([[PASS], [UNSUPPORTED]], True, "proven", ""),
        ([[UNSUPPORTED]], True, "not proven", "does not support"),
        ([[PASS, WEAK]], True, "not proven", "few values"),
        ([[PASS], None], True, "not proven", "has not finished"),
    ],
)
def test_the_verdict_is_the_same_everywhere(jobs, optional, verdict, cause, capsys):
    results, proven = folder_with(*jobs, optional=optional), verdict == "proven"
    assert (results.verdict, results.ok, bool(results)) == (verdict, proven, proven)
    assert main(["report", "out"]) == (0 if proven else 1)
    files = [Path("out", name).read_text() for name in ("report.html", "summary.md")]
    for text in (capsys.readouterr().out, str(results), results._repr_html_(), *files):
        said = [word for word in ("Proven:", "NOT PROVEN:", "FAILED:") if word in text]
        assert ([word.lower() for word in said], cause in text) == ([f"{verdict}:"], True)
    junit = ElementTree.parse("out/checks.xml")
    red = junit.findall(".//failure")
    assert sum(int(suite.get("failures")) for suite in junit.getroot()) == len(red)
    assert (not red) == proven


def test_a_failure_that_ended_the_checks_is_not_taken_for_a_network_without_dropout():
    assert "Is dropout off at inference? Not checked." in str(folder_with([FAIL]))


def test_diff_sees_a_check_that_has_vanished():
    old, new = folder_with([PASS, judged("seed", 0, 0)], name="old"), folder_with([PASS], name="new")
    assert dropbench.diff(old, new).to_numpy().tolist() == [["check", "mine v0 seed", "pass", "absent", "worse"]]
    assert (main(["diff", "old", "new"]), main(["diff", "new", "old"])) == (1, 0)


def test_diff_does_not_call_a_failure_mended_that_is_no_longer_checked():
    old, new = folder_with([PASS, FAIL], name="old"), folder_with([PASS, skipped("gradients", "no")], name="new")
    assert set(dropbench.diff(old, new).verdict) == {"changed"}


def test_only_the_built_in_experiments_may_be_skipped():
    Path("partial.py").write_text(
        "from dropbench.adapters.numpy import NumpyAdapter\nclass Partial(NumpyAdapter):\n"
        "    def __init__(self, model, *rest):\n        if model.inputs != 60 or model.has('dropout'):\n"
        "            raise NotImplementedError('later')\n        super().__init__(model, *rest)\n"
    )
    Path("plain.toml").write_text(SMALL.partition("[variants.dropout]")[0])
    dropbench.assert_parity("partial.py", "plain.toml", "features", jobs=1)
    Path("features.toml").write_text(SMALL)
    with pytest.raises(AssertionError, match="does not support it: later"):
        dropbench.assert_parity("partial.py", "features.toml", jobs=1)


def test_the_first_format_keeps_its_verdict():
    shutil.copytree(ROOT / "tests" / "stored" / "format-1", "old")
    old = dropbench.Results("old")
    job = next(job for job in old.manifest.jobs if job.kind == "verify")
    store.write_job(old.folder, job.key, {"checks": [PASS, WEAK]})
    before = Path("old/run.json").read_bytes()
    assert dropbench.report("old").verdict == dropbench.report("old").verdict == "proven"
    assert Path("old/run.json").read_bytes() == before
    store.job_path(old.folder, job.key).unlink()
    assert dropbench.Results("old").verdict == "failed"
