"""The model that a sweep keeps."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dropbench
from dropbench.cli import main
from dropbench.datasets.loading import load_dataset
from dropbench.execution.job import Host
from dropbench.running.study import Study
from dropbench.worker import load_adapter

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "id": [f"P{n:x}" for n in range(200)],
        "size": RANDOM.normal(0, 2000, 200).round(2),
        "town": RANDOM.choice(["Zürich", "/home/me/Lyon", "NA", None], 200),
        "store": RANDOM.choice([3, 17, 40], 200),
        "member": RANDOM.random(200) < 0.5,
        "age": np.where(np.arange(200) % 9 == 4, np.nan, RANDOM.random(200).round(2)),
    }
)
TABLE["grade"] = np.where(TABLE["size"] + RANDOM.normal(0, 1000, 200) > 1000, 7, 2)
BRIEF = {"rates": [0.3], "width": 16, "epochs": 30, "repeats": 1, "jobs": 1}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = tmp_path_factory.mktemp("kept") / "mine.csv"
    TABLE.to_csv(path, index=False)
    return dropbench.sweep(path, categorical="store", out=path.with_name("out"), **BRIEF)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_the_kept_model_is_the_choice_trained_on_all_rows(results):
    experiment = dropbench.load_experiment(results.folder / "experiment.toml")
    study = Study(experiment, load_dataset(experiment.data), 0)
    recipe = study.recipes[results.model.variant]
    epochs = results.comparisons.best_epoch("mine", results.model.variant)
    job = study.to_refit(recipe.replace(training=recipe.training.replace(epochs=epochs)))
    assert len(job.members[0].train) == len(TABLE)
    trained = job.replace(by_row=True).run(Host(load_adapter("numpy32", None), given_data=study.data))
    own = results.model.predict_proba(experiment.data.path)[np.arange(200), study.data.y]
    np.testing.assert_allclose(np.log(own), trained.by_row["log_loss"][0], atol=1e-4)
    np.testing.assert_array_equal(results.model.predict(TABLE), np.array([2, 7])[trained.predicted[0]])
    assert results.model.classes_.tolist() == [2, 7]


SAVED = {
    "reordered": lambda: TABLE.iloc[:, ::-1].to_csv(index=False),
    "no target": lambda: TABLE.drop(columns=["id", "grade"]).to_csv(),
    "empty target": lambda: TABLE.assign(grade=None).to_csv(index=False),
    "semicolons": lambda: TABLE.astype({"store": float}).to_csv(index=False, sep=";", decimal=","),
    "capitals": lambda: "Autumn\n\n" + TABLE.to_csv(index=False, sep="\t").upper(),
    "no header": lambda: TABLE.drop(columns="grade").to_csv(index=False, header=False),
}


@pytest.mark.parametrize("way", SAVED)
def test_another_way_of_saving_gives_the_same_predictions(way, results):
    Path("new.csv").write_text(SAVED[way](), encoding="utf-16")
    pd.testing.assert_frame_equal(dropbench.predict(results, "new.csv"), dropbench.predict(results, TABLE))


def test_other_formats_and_single_rows_give_the_same_predictions(results):
    expected = dropbench.predict(results, TABLE, samples=5)
    TABLE.to_excel("new.xlsx", index=False)
    TABLE.to_parquet("new.parquet")
    for rows in ("new.xlsx", "new.parquet", TABLE.to_numpy()):
        pd.testing.assert_frame_equal(dropbench.predict(results, rows, samples=5), expected)
    for row in range(5):
        TABLE[row : row + 1].to_csv("one.csv", index=False, header=row % 2 == 0)
        np.testing.assert_allclose(dropbench.predict(results, "one.csv", samples=5), expected[row : row + 1])


def test_the_command_needs_no_framework(results):
    TABLE.assign(town=["Oslo", *TABLE.town[1:]]).to_csv("new.csv", index=False)
    code = "import sys; from dropbench.cli import main; main(); assert not {'torch', 'keras', 'jax'} & set(sys.modules)"
    arguments = ["predict", results.folder, "new.csv", "--samples", "20"]
    ended = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    assert "In data row 1, column 'town' has a category that the model has not seen" in ended.stderr
    table = pd.read_csv(io.StringIO(ended.stdout))
    assert list(table) == ["prediction", "probability_2", "probability_7", "uncertainty", "spread"]
    assert table.notna().all(axis=None)
    assert (table.spread > 0).all()
    wrong = table.prediction != TABLE.grade
    assert table.uncertainty[wrong].mean() > table.uncertainty[~wrong].mean()
    assert "its calibration error is" in (results.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE.drop(columns="age"), [], "needs the column 'age'"),
        (TABLE.assign(size="large"), [], "column 'size' has 'large' in data row 1"),
        (TABLE, ["--samples", "1"], "--samples"),
        (TABLE, ["--out", "new.csv"], "is the input"),
        (TABLE, ["--out", "new.xlsx"], "ends in .csv"),
    ],
)
def test_bad_input_exits_2(table, options, message, results, capsys):
    table.to_csv("new.csv", index=False)
    assert main(["predict", str(results.folder), "new.csv", *options]) == 2
    assert message in capsys.readouterr().err


def test_only_our_own_predictions_are_replaced(results):
    dropbench.predict(results, TABLE, out="predicted.csv")
    dropbench.predict(results, TABLE[:3], out="predicted.csv")
    edited = Path("predicted.csv").read_text() + "2,0.5,0.5\n"
    assert edited.count("\n") == 5
    Path("predicted.csv").write_text(edited)
    with pytest.raises(dropbench.UsageError, match="is not as dropbench wrote it"):
        dropbench.predict(results, TABLE, out="predicted.csv")
    assert Path("predicted.csv").read_text() == edited


def test_a_regression_predicts_in_the_targets_units():
    x = np.random.default_rng(0).normal(size=(300, 1))
    model = dropbench.sweep(x, 5000 + 100 * x[:, 0], **BRIEF | {"width": 64}).model
    Path("new.csv").write_text("x0\n-1\n1\n")
    np.testing.assert_allclose(model.predict("new.csv"), [4900, 5100], atol=20)
    np.testing.assert_array_equal(model.predict("new.csv"), model.predict([[-1], [1]]))
    with pytest.raises(dropbench.UsageError, match="no probabilities"):
        model.predict_proba(x)


def test_several_targets():
    x = np.random.default_rng(0).normal(size=(300, 2))
    table = pd.DataFrame(
        {"cost": 5000 + 100 * x.sum(1), "a": x[:, 0], "b": x[:, 1], "noise": np.sin(np.arange(300) ** 2)}
    )
    table.to_csv("two.csv", index=False)
    options = ["--rates", "0.2", "--epochs", "20", "--repeats", "1", "--jobs", "1", "--out", "out"]
    assert main(["sweep", "two.csv", "--target", "cost", "--target", "noise", *options]) == 0
    assert dropbench.load_experiment("out/experiment.toml").data.target == ("cost", "noise")
    assert dropbench.Results("out").summary.test_score[0] == pytest.approx(0.5, abs=0.07)  # the mean of 1 and 0
    predicted = dropbench.predict("out", table[["b", "a"]])
    assert list(predicted) == ["prediction_cost", "prediction_noise"]
    assert np.abs(predicted.prediction_cost - table.cost).mean() < 15
    with pytest.raises(dropbench.UsageError, match="must all be quantities, and 'town' has classes"):
        dropbench.sweep(TABLE, ["size", "town"])


def test_a_table_without_a_header_may_come_back_numbered_and_reordered():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 6)))
    table.to_csv("bare.csv", index=False, header=False)
    model = dropbench.sweep("bare.csv", **BRIEF | {"epochs": 1, "folds": 2}).model
    table.iloc[:, ::-1].to_csv("new.csv", index=False)
    for rows in (table, table.iloc[:, 4::-1], table.to_numpy()[:, :5], "new.csv"):
        np.testing.assert_array_equal(model.predict(rows), model.predict("bare.csv"))


def test_a_folder_of_the_first_format_has_no_model():
    with pytest.raises(dropbench.UsageError, match="holds no kept model"):
        dropbench.predict(Path(__file__).with_name("stored") / "format-1", TABLE)
