"""`run`, `verify` and their mistakes, as users meet them."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from support import FAST, FRAMEWORKS, ROOT, SMALL, cli, numbers

import dropbench
from dropbench.cli import main

EXAMPLE = ROOT / "examples" / "my_port.py"


def test_one_command_trains_checks_and_reports(small, tmp_path):
    done = cli("run", small, "--repeats", 2, "--out", "out")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("Report: out/report.html\n")
    assert not any(noise in done.stdout + done.stderr for noise in ("oneDNN", "Engine", "Warning", "WARNING"))
    models, checks = (pd.read_csv(f"out/{name}.csv") for name in ("results", "checks"))
    assert len(models) == 2 * 3 * 2 * 3
    assert set(checks.status) == {"pass"}
    assert set(checks.subject) == {"single", "stack", "trained"}
    results = dropbench.Results("out")
    # Without dropout nothing is left to chance, so the frameworks end on the same weights.
    weights = [results.weights("small", "baseline", name, repeat=1, fold=2)["0.weight"] for name in FRAMEWORKS]
    assert np.allclose(weights, weights[0], atol=1e-5)
    last = results.model_curves("small", "dropout", "keras").iloc[-1]
    assert last.test_accuracy == pytest.approx(
        models.query("variant == 'dropout' and framework == 'keras'").test_accuracy.iloc[0]
    )
    assert results.confusion.groupby(["variant", "framework"])["count"].sum().tolist() == [2 * 208] * 6
    assert (results.timings.step_low <= results.timings.step_high).tolist() == [True] * 6
    assert results.timings.loop.tolist() == ["plain"] * 3 + ["tuned"] * 3
    assert results.defaults.loc["Dropout at rate 1"].tolist() == ["zeros", "zeros", "NaN"]
    assert results.defaults.loc["Adam's ε", "torch"] == "1e-08, after bias correction"
    assert not results.defaults.stack().str.startswith("something else").any()


def test_numbers_depend_on_the_seed_alone(small, tmp_path):
    (tmp_path / "other.toml").write_text(SMALL.replace("[variants.baseline]\n", ""))
    first, again = (dropbench.run(small, repeats=2, jobs=jobs, **FAST) for jobs in (1, 2))
    pd.testing.assert_frame_equal(numbers(first), numbers(again))
    renamed = dropbench.run("other.toml", **FAST).models
    assert renamed.test_loss.tolist() == first.models.query("variant == 'dropout' and repeat == 0").test_loss.tolist()
    assert dropbench.run("other.toml", seed=1, **FAST).models.test_loss.tolist() != renamed.test_loss.tolist()


def test_a_stack_is_checked_wherever_one_trains(small):
    small.write_text(SMALL.replace("folds = 3", "train_rows = 150"))
    for repeats, stacked in ((1, False), (2, True)):
        results = dropbench.run(small, repeats=repeats, **FAST)
        assert ("stack" in set(results.checks.subject)) == (results.models.stack_size.max() > 1) == stacked


def test_sonar_learns_as_an_independent_implementation_does():
    sonar = dropbench.load_experiment("sonar")
    results = dropbench.run(sonar.replace(variants={"hidden": sonar.variants["hidden"]}), repeats=1, **FAST)
    assert results.models.test_accuracy.mean() == pytest.approx(0.831, abs=0.04)


def test_a_quick_run_says_so_everywhere(small, capsys, tmp_path):
    assert main(["run", str(small), "--quick", "--frameworks", "numpy", "--out", "out"]) == 0
    texts = [
        capsys.readouterr().out,
        *((tmp_path / "out" / name).read_text() for name in ("report.html", "summary.md")),
    ]
    assert all("Quick run" in text for text in texts)
    assert pd.read_csv("out/results.csv").quick.all()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("hidden =", "hiden =", ["network", "'hiden'", "hidden"]),
        ("0.3", "1.5", ["variants.dropout.network.dropout", "1.5"]),
        ('"sonar"', '"sonnar"', ["data.source", "sonar"]),
        ("hidden = [8]", 'hidden = [8]\nactivation = "mish"', ["network.activation", "'relu'"]),
        ("[training]", "[optimizer]\nmomentum = 0.9\n[training]", ["adam has no momentum"]),
        ("folds = 3", "folds = 300", ["300 folds", "208"]),
        ("folds = 3", "", ["split.folds"]),
        ("[8]", "[900000, 900000]", ["GB of memory"]),
        ("[data]", "format = 2\n[data]", ["format"]),
        ("[data]", "[data", ["TOML", "line 2"]),
    ],
)
def test_a_wrong_experiment_exits_2_before_training(old, new, words, tmp_path, capsys):
    (tmp_path / "wrong.toml").write_text(SMALL.replace(old, new))
    assert main(["run", "wrong.toml"]) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words), message
    assert not (tmp_path / "reports").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run sonnar", "circles"),
        ("run sonar --frameworks paddle", "mxnet"),
        ("run sonar --repeats 0", "repeats"),
        ("run sonar --frameworks numpy --device cuda", "CPU only"),
        ("run sonar --frameworks torch@/no/python", "no interpreter"),
        ("verify --adapter none.py", "cannot be read"),
        ("report .", "not a result folder"),
        ("verify --junit .", "is a folder"),
        ("defaults --frameworks numpy,", "have defaults to measure"),
    ],
)
def test_a_wrong_call_exits_2(arguments, words, capsys):
    assert main(arguments.split()) == 2
    assert words in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    code = "import sys, dropbench.cli as cli; cli.parser(); print({'numpy', 'pydantic', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_diverging_variant_fails_alone(small):
    small.write_text(SMALL + '[variants.wild]\noptimizer = { kind = "sgd", learning_rate = 1e30 }\n')
    results = dropbench.run(small, frameworks="mxnet")
    assert not results.ok
    assert set(results.models.variant) == {"baseline", "dropout"}
    assert "NaN" in results.checks.query("check == 'job'").cause.iloc[0]


def test_your_own_adapter(small, tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 100
    dropbench.assert_parity(EXAMPLE, "audit", "circles")
    lines = [line for line in EXAMPLE.read_text().splitlines() if "delete these" not in line and '["eps"]' not in line]
    (tmp_path / "slip.py").write_text("\n".join(lines))
    done = cli("run", small, "--adapter", "slip.py", "--junit", "new/junit.xml")
    assert done.returncode == 1
    assert "adds Adam's epsilon after bias correction" in done.stdout
    assert "step 1, layer 0 (dense) weight" in done.stdout
    assert "slip is not ranked" in done.stdout
    assert len(ElementTree.parse("new/junit.xml").findall(".//failure")) == 2


def test_a_fault_that_begins_late_is_caught_at_the_end_of_training(small, tmp_path):
    (tmp_path / "tired.py").write_text(
        "from dropbench.adapters.numpy import NumpyAdapter, Reference\nclass Tired(NumpyAdapter):\n"
        "    def step(self, batch):\n        if self.updates == 100:\n"
        "            layers = [each.replace(rate=0) if each.kind == 'dropout' else each\n"
        "                      for each in self.reference.model.layers]\n"
        "            self.reference = Reference(self.reference.model.replace(layers=layers))\n"
        "        return super().step(batch)\n"
    )
    small.write_text(SMALL.replace("epochs = 4", "epochs = 30"))
    failed = dropbench.run(small, adapter="tired.py", timing=False).checks.query("status == 'fail'")
    assert (set(failed.subject), set(failed.cause)) == ({"trained"}, {"this adapter trains with dropout off"})


def test_an_adapter_that_supports_nothing_does_not_pass(tmp_path):
    (tmp_path / "nothing.py").write_text(
        "from dropbench.adapters.numpy import NumpyAdapter\n"
        "class Nothing(NumpyAdapter):\n    def __init__(self, *_):\n        raise NotImplementedError('later')\n"
    )
    with pytest.raises(AssertionError, match="does not support it: later"):
        dropbench.assert_parity("nothing.py", "audit")


def test_a_framework_can_name_its_interpreter_and_diff_sees_changes(small):
    old = dropbench.run(small, frameworks=["numpy", f"other=numpy@{sys.executable}"], repeats=5, timing=False)
    assert set(old.equivalence.verdict) == {"equivalent"}
    assert dropbench.diff(old, old).empty
    small.write_text(SMALL.replace("epochs = 4", "epochs = 200"))
    new = dropbench.run(small, repeats=5, **FAST)
    changes = dropbench.diff(old, new).set_index("where")
    assert changes.loc["other", "new"] == "absent"
    assert changes.loc["experiments small training epochs", "new"] == "200"
    assert changes.loc["small dropout numpy", "verdict"] == "better"
    assert main(["diff", str(new.folder), str(old.folder)]) == 1


def test_diff_does_not_pass_folders_with_nothing_in_common(small):
    with pytest.raises(dropbench.UsageError, match="share no experiment"):
        dropbench.diff(dropbench.run(small, **FAST), dropbench.verify("circles", frameworks="numpy"))


def test_diff_sees_another_default():
    # One label on two frameworks stands in for an upgrade.
    changes = dropbench.diff(*(dropbench.defaults(frameworks=f"mine={name}") for name in ("torch", "mxnet")))
    changes = changes.set_index("where")
    assert changes.loc["mine: Dropout at rate 1", ["old", "new"]].tolist() == ["zeros", "NaN"]
    assert "mine: Weight layout" not in changes.index


def test_the_first_format_still_opens():
    results = dropbench.Results(ROOT / "tests" / "stored" / "format-1")
    written = pd.read_csv(results.folder / "results.csv")
    assert results.models.test_accuracy.tolist() == pytest.approx(written.test_accuracy.tolist())
    assert len(results.checks) == len(pd.read_csv(results.folder / "checks.csv"))
    assert results.weights("small", "dropout", "numpy")["0.weight"].shape == (60, 8)
    assert len(results.curves) == 8
    assert len(results.timings) == 1
