"""What users pass on holds nothing private, and only files that dropbench wrote are replaced or removed."""

import platform
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FAST, ROOT, SMALL

import dropbench
from dropbench import privacy
from dropbench.cli import main
from dropbench.execution import store
from dropbench.messages import unpack

SWEEP = {"rates": [0.5], "epochs": 1, "repeats": 1, "folds": 2, "jobs": 1} | FAST


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A folder with a table and its sweep."""
    folder = tmp_path_factory.mktemp("swept") / "my secret project"
    folder.mkdir()
    x = np.random.default_rng(0).integers(10_000, 99_999, (40, 2)) / 100
    pd.DataFrame(x, columns=["age", "pay"]).assign(ill=x[:, 0] > 500).to_csv(folder / "private.csv", index=False)
    dropbench.sweep(folder / "private.csv", out=folder / "out", **SWEEP)
    return folder


@pytest.fixture
def out(swept):
    shutil.copytree(swept, ".", dirs_exist_ok=True)
    return Path("out")


def everything_in(folder):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    with np.printoptions(threshold=10**6):
        return "".join(str(unpack(f)) if f.suffix == ".npz" else f.read_text(errors="ignore") for f in files)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_a_sweep_holds_no_row_path_or_host(swept):
    text = everything_in(swept / "out")
    assert "private.csv" in text
    assert "secret project" not in text
    assert str(swept.parent) not in text
    assert set(pd.read_csv(swept / "out" / "results.csv").host) == {privacy.pseudonym(platform.node())}
    assert f"'{platform.node()}'" not in text
    assert sum(str(value) in text for value in pd.read_csv(swept / "private.csv").pay) < 5


def test_the_experiment_finds_its_table(out, tmp_path):
    assert dropbench.load_experiment(out / "experiment.toml").data.path == str(tmp_path / "private.csv")


def test_a_table_far_from_the_folder_is_found_and_not_given_away(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    far = Path("/srv/patients/2024.csv")
    named = privacy.path_from(tmp_path, far)
    assert "patients" not in named
    Path("far.toml").write_text(SMALL.replace('"sonar"', f'"table"\npath = "{named}"'))
    assert dropbench.load_experiment("far.toml").data.path == str(far)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(dropbench.UsageError, match=r"where 2024\.csv is"):
        dropbench.load_experiment("far.toml")


def test_an_error_and_a_command_name_no_path_or_host(small, tmp_path):
    (tmp_path / "broken.py").write_text(
        "import platform\nfrom dropbench.adapters.numpy import NumpyAdapter\nclass Broken(NumpyAdapter):\n"
        "    def step(self, batch):\n        raise OSError(f'no {__file__} on {platform.node()} today')\n"
    )
    results = dropbench.verify(small, adapter=tmp_path / "broken.py", out="out", jobs=1)
    assert f"no broken.py on {privacy.pseudonym(platform.node())} today" in str(results)
    assert results.manifest.command == "dropbench verify small.toml --frameworks broken.py"
    assert tmp_path.name not in everything_in("out")


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("cannot open '/home/ann/work/a.csv': no", "cannot open 'a.csv': no"),
        ("--frameworks old=torch@/opt/env/bin/python,/Users/ann/a.py:A", "--frameworks old=torch@python,a.py:A"),
        ("../../home/ann/a.csv and file:///tmp/x/b.csv", "a.csv and b.csv"),
        ("no /lustre9/ann/a.py, but /layer1/layer1.0/Conv", "no a.py, but /layer1/layer1.0/Conv"),
        ("in /home/ann/photos/ there", "in photos/ there"),
        (r"read C:\Users\Ann Lee\a.csv", "read a.csv"),
        ("lost tcp://node7.corp:8786.", "lost tcp://…."),
        ("layer /conv1/Conv, km/h, 1/2 and data/a.csv", "layer /conv1/Conv, km/h, 1/2 and data/a.csv"),
        ("https://example.org/data/a.csv", "https://example.org/data/a.csv"),
    ],
)
def test_paths_are_cut_to_their_last_part(text, public):
    assert privacy.scrubbed({"notes": [text], "classes": [text]}) == {"notes": [public], "classes": [text]}


def test_a_path_with_spaces_is_cut_whole(swept):
    assert privacy.scrubbed(f"read {swept}/private.csv and {swept}/out") == "read private.csv and out"


@given(st.lists(st.sampled_from(["/", "tmp", "home", "ann", " ", ".", "'", ",", "="])).map("".join))
def test_no_path_survives_whatever_surrounds_it(around):
    assert "secret" not in privacy.scrubbed(f"{around} /home/secret/a.csv {around}")


def test_a_file_that_the_user_put_there_is_left_alone(out):
    (out / "timings.csv").write_text("mine")
    assert dropbench.sweep("private.csv", out=out, overwrite=True, **SWEEP).ok
    assert (out / "timings.csv").read_text() == "mine"


@pytest.mark.parametrize("name", ["summary.md", "curves.csv", "experiment.toml"])
def test_an_edited_file_is_not_replaced_even_with_overwrite(out, name):
    (out / name).write_text((out / name).read_text() + "# my remark\n")
    before = contents(out)
    with pytest.raises(dropbench.UsageError, match=f"{name} would be overwritten, and is not as dropbench wrote it"):
        dropbench.sweep("private.csv", out=out, overwrite=True, **SWEEP)
    assert main(["report", "out"]) == (0 if name == "experiment.toml" else 2)
    assert contents(out)[out / name] == before[out / name]
    assert contents(out).keys() == before.keys()


def test_an_input_is_never_replaced(out):
    Path("new").mkdir()
    shutil.copy("private.csv", "new/classes.csv")
    with pytest.raises(dropbench.UsageError, match=r"classes\.csv is an input"):
        dropbench.sweep("new/classes.csv", out="new", overwrite=True, **SWEEP)
    assert Path("new/classes.csv").read_text() == Path("private.csv").read_text()
    with pytest.raises(dropbench.UsageError, match=r"curves\.csv is an input"):  # though dropbench wrote it
        store.begin(out, store.read_manifest(out), True, {}, inputs=["out/curves.csv"])


def test_a_folder_cannot_claim_a_file_outside_itself(out):
    store.write_files(out, {"a.txt": "mine"})
    Path("a.txt").write_text("mine")
    (out / "run.json").write_text((out / "run.json").read_text().replace('"a.txt"', '"../a.txt"'))
    store.begin(out, store.read_manifest(out), True, {})
    assert Path("a.txt").exists()


def test_the_first_format_knows_its_files_by_their_beginning():
    shutil.copytree(ROOT / "tests" / "stored" / "format-1", "old")
    assert main(["report", "old"]) == 0
    assert pd.read_csv("old/results.csv").host.str.startswith("machine-").all()
    Path("old/timings.csv").write_text("mine")
    assert (main(["report", "old"]), Path("old/timings.csv").read_text()) == (2, "mine")


def test_junit_replaces_its_own_file_alone(out, small):
    words = ["verify", "small.toml", "--frameworks", "numpy", "--jobs", "1", "--junit"]
    for mine in ("small.toml", "out/results.csv"):
        before = Path(mine).read_bytes()
        assert (main([*words, mine]), Path(mine).read_bytes()) == (2, before)
    shutil.copy(out / "checks.xml", "junit.xml")
    assert main([*words, "junit.xml"]) == 0
    (written,) = Path("reports").glob("verify-*/checks.xml")
    assert Path("junit.xml").read_bytes() == written.read_bytes()


def test_python_leaves_no_folder_behind_and_takes_a_rate_as_a_number(swept, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    results = dropbench.sweep(swept / "private.csv", **SWEEP)
    assert not list(Path().iterdir())
    for number, name in ((0.5, "0.5"), (0.0, "0"), (0, "0")):
        found = (results.weights("private", variant, "numpy")["0.weight"] for variant in (number, name))
        assert np.array_equal(*found)
        assert set(results.model_curves("private", number, "numpy").variant) == {name}


def test_odd_values_exit_2(capsys):
    Path("nul.toml").write_text(SMALL.replace('"sonar"', '"table"\npath = "a\\u0000.csv"'))
    for words, cause in ((["nul.toml"], "NUL"), (["sonar", "--timeout", "1e30"], "timeout")):
        assert main(["run", *words]) == 2
        assert cause in capsys.readouterr().err
