"""`verify train.py` as users run it, and `watch`."""

import socket
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import ROOT, cli

import dropbench
from dropbench.scripts.naming import are_scripts
from scripts import edited, in_keras, in_mxnet, in_torch, watched

SAVES = """
import os, shutil, subprocess, sys
assert sys.argv[1:] == ["--data", os.path.abspath("secret-folder/rows.csv")]
assert "MXNET_SUBGRAPH_BACKEND" not in os.environ
mx.nd.save("model.params", [scores])
assert mx.nd.load("model.params")[0].shape == scores.shape
shutil.rmtree("secret-folder")
subprocess.run("echo lost > notes.txt", shell=True)
print("a private value", x_test[0, 0])
"""


def has_landlock():
    import ctypes

    return sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, 0, 1) >= 2


def test_a_script_is_checked_afresh_and_nothing_is_lost_or_leaked(tmp_path, monkeypatch):
    monkeypatch.delenv("MXNET_SUBGRAPH_BACKEND")
    Path("secret-folder").mkdir()
    own = ["model.params", "secret-folder/rows.csv", *(["notes.txt"] if has_landlock() else [])]
    for name in own:
        Path(name).write_text("mine")
    Path("train.py").write_text(in_mxnet.GLUON + SAVES)
    command = "verify", tmp_path / "train.py", "--out", "o", "--", "--data", tmp_path / "secret-folder/rows.csv"
    ran = cli(*command)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "a private value" in ran.stderr
    assert "0.3 after layer 1" in ran.stdout
    assert [Path(name).read_text() for name in own] == ["mine"] * len(own)
    assert Path("o/saved/model.params").exists()
    for path in filter(Path.is_file, Path("o").iterdir()):
        text = path.read_text()
        assert not any(secret in text for secret in (str(tmp_path), "secret-folder", "a private value")), path
        assert socket.gethostname() not in text.split()

    Path("train.py").write_text(in_mxnet.MISTAKEN["divided twice"].text + SAVES)
    ran = cli(*command)
    assert ran.returncode == 1
    assert "divided by the batch size twice" in ran.stdout
    assert pd.read_csv("o/checks.csv").query("status == 'fail'").cause_id.tolist() == ["divided_twice"]
    assert Path("o/saved/model.params").exists()
    assert Path("o/saved-2/model.params").exists()


@pytest.mark.parametrize(
    ("text", "said", "traceback"),
    [
        ("def read():\n    return float('Jane Doe')\nread()\n", "crashed with ValueError", "line 2, in read"),
        ("import time\ntime.sleep(600)\n", "hung", "time.sleep(600)"),
        ("print('nothing to do')\n", "never trains", ""),
        ("import os\nos._exit(3)\n", "status 3", ""),
    ],
)
def test_a_script_that_does_not_train_is_told_so(text, said, traceback, capfd):
    Path("train.py").write_text(text)
    results = dropbench.verify("train.py", out="out", timeout=1 if said == "hung" else None)
    assert not results.ok
    assert said in str(results)
    assert "Jane Doe" not in str(results) + (results.folder / "report.html").read_text()
    printed = capfd.readouterr().err
    assert traceback in printed
    assert "watching.py" not in printed


@pytest.mark.parametrize(
    ("arguments", "options", "said"),
    [
        (["missing.py"], {}, "no script at"),
        (["train.py", "sonar"], {}, "one script"),
        (["train.py"], {"steps": 0}, "steps"),
        (["train.py"], {"repeats": 2}, "not for training scripts"),
        (["train.py"], {"frameworks": "torch@nowhere"}, "no interpreter"),
    ],
)
def test_a_wrong_call_is_refused(arguments, options, said):
    Path("train.py").touch()
    with pytest.raises(dropbench.UsageError, match=said):
        dropbench.verify(*arguments, **options)


def test_the_report_keeps_no_folder_and_no_secret_of_an_argument():
    Path("train.py").touch()
    arguments = [
        "--data=/srv/secret/year=2020/rows.csv",
        "--url=https://jane:secret@example.org/secret/rows.csv?token=secret",
        "https://jane:secret@example.org",
        "cache=~/secret/cache/",
        "--rate=1/3",
    ]
    command = dropbench.verify("train.py", arguments=arguments, out="out").manifest.command
    assert command == "dropbench verify train.py -- --data=rows.csv --url=rows.csv '' cache=cache --rate=1/3"


def test_files_that_only_load_a_model_stay_models():
    Path("model.py").write_text("def load():\n    return None\n")
    Path("train.py").write_text("def load():\n    return None\nload().fit()\n")
    assert are_scripts("train.py", "model.py")
    assert not are_scripts("model.py", "model.py")
    assert not are_scripts("train.py:load", "train.py")


ENDLESS = {
    "torch": (in_torch.LOOP, "range(4)", "range(10**9)"),
    "keras": (in_keras.FIT, "epochs=3", "epochs=10**9"),
    "mxnet": (in_mxnet.MODULE, "num_epoch=4", "num_epoch=10**9"),
}


@pytest.mark.parametrize("framework", ENDLESS)
def test_steps_end_the_training_and_the_script_goes_on_to_score(framework, inside):
    found = inside(framework, watched, edited(*ENDLESS[framework]), 10)
    assert found.recipes[0].batches.updates == 10
    assert {check.status for check in found.checks} == {"pass"}
    assert "inference_dropout" in {check.check for check in found.checks}


def test_steps_leave_a_loop_over_models_running(inside):
    found = inside("torch", watched, in_torch.FOLDS, 3)
    assert [recipe.batches.updates for recipe in found.recipes] == [3, 3, 3]


def test_monte_carlo_dropout_can_be_declared(inside):
    found = inside("torch", watched, in_torch.MISTAKEN["no eval"].text, None, True)
    assert {check.status for check in found.checks} == {"pass"}


def in_a_block(text, folder, steps=None):
    """The model is built before the block, as in a notebook."""
    from torch import nn

    Path(folder, "cell.py").write_text(text)
    start = text.index("for epoch")
    names, call = {}, nn.Module.__call__
    exec(compile(text[:start], str(Path(folder, "cell.py")), "exec"), names)
    with dropbench.watch(steps=steps, out=Path(folder, "out"), overwrite=True) as results:
        exec(compile("\n" * text[:start].count("\n") + text[start:], str(Path(folder, "cell.py")), "exec"), names)
        assert not results.ok
    assert nn.Module.__call__ is call
    return results.verdict, set(results.checks.cause_id) - {""}


def test_watch_checks_the_code_in_its_block(inside, tmp_path):
    assert inside("torch", in_a_block, in_torch.LOOP, tmp_path) == ("proven", set())
    for name in ("no train", "never called"):
        case = in_torch.MISTAKEN[name]
        assert inside("torch", in_a_block, case.text, tmp_path) == ("failed", {case.cause})
    assert inside("torch", in_a_block, in_torch.LOOP, tmp_path, 3)[0] == "not proven"  # it never came to the scoring


def test_the_example_pair(thorough):
    if not thorough:
        pytest.skip("it starts two frameworks")
    ran = cli("compare", ROOT / "examples/train_keras.py", ROOT / "examples/train_torch.py")
    assert ran.returncode == 1
    assert "The main cause is its dropout rate of 0.8." in ran.stdout.splitlines()[0]
