"""`sweep` on tables, arrays and images."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import checks_of, numbers

import dropbench
from dropbench.cli import main
from dropbench.datasets.backbone import ComputeFeatures, open_image
from dropbench.datasets.loading import load_dataset
from dropbench.execution.job import Host
from dropbench.reporting.answers import answers
from dropbench.study.experiment import Data
from dropbench.sweeps import command

BRIEF = {"rates": [0.5], "width": 16, "epochs": 10, "repeats": 1, "jobs": 1}


def said(results):
    answer = answers(results)[0]
    return " ".join([answer.headline, *answer.details])


def noisy(seed, rows=150, features=8):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, features))
    return x, x[:, 0] + random.normal(size=rows)


def test_a_sweep_answers_and_can_be_run_again(capsys):
    x, y = noisy(0)
    table = pd.DataFrame(x[:, :2], columns=["salary", "age"]).round(6)
    table.assign(label=np.where(y > 0.8, "high", "low")).to_csv("mine.csv")
    assert main(["sweep", "mine.csv", "--rates", "0.3", "--epochs", "10", "--repeats", "1", "--out", "out"]) == 0
    printed = capsys.readouterr()
    assert "150 rows and 2 features" in printed.err
    assert re.search(r"Left out as .*: unnamed 1.\nNumbers: salary, age.\nThe target: label.", printed.err)
    assert re.search(r"Log-loss .*Without stopping early.*ROC AUC is .*guessing gives 0.500", printed.out, re.S)
    first = dropbench.Results("out")
    assert (list(first.manifest.frameworks), len(first.timings)) == (["numpy32"], 0)
    assert list(first.models.variant.unique()) == ["0", "0.3"]
    again = dropbench.run("out/experiment.toml", frameworks="numpy32", repeats=1, timing=False)
    pd.testing.assert_frame_equal(numbers(again), numbers(first))
    np.testing.assert_array_equal(again.model.predict_proba(table), first.model.predict_proba(table))
    assert {path.name for path in Path().iterdir()} == {"mine.csv", "out"}

    # The folder keeps no copy of the features, and the report draws none.
    assert list(first.stored.data("mine")) == ["y"]
    assert not {table.salary.min(), table.salary.max()} & set(first.model.encoding.features[0].usual)
    page = Path("out/report.html").read_text()
    assert "<td>salary<td" in page
    assert not any(f"{value:.5g}," in page.partition("<script>")[0] for value in table.salary[table.salary.abs() > 2])


def test_dropout_is_found_to_help_where_stopping_early_is_not_enough():
    random = np.random.default_rng(0)
    cause = random.normal(size=300)
    results = dropbench.sweep(cause[:, None] + 4 * random.normal(size=(300, 100)), cause, rates=[0.2], repeats=1)
    assert answers(results)[0].headline.startswith("Yes. Use rate 0.2, and ")
    assert set(results.effects.verdict) == {"helps"}
    assert results.model.variant == "0.2"
    assert 0.9 < results.model.calibration.covered < 0.99
    assert dropbench.load_experiment(results.folder / "experiment.toml").data.path.endswith("data.parquet")


def test_a_gain_that_stopping_early_gives_too_is_not_credited_to_dropout():
    x, y = noisy(0, 500, 30)
    results = dropbench.sweep(x, y > 0, rates=[0.7], epochs=70, repeats=1, metric="log_loss")
    assert re.match(r"Dropout does not help here; stop after about 1?\d epochs", said(results))
    assert re.search("Without stopping early, .* then rate 0.7 gains", said(results))
    none = results.models[results.models.variant == "0"]
    assert (none.unstopped_loss > 1.5 * none.test_loss).all()
    for model in none.itertuples():  # the stored score is the curve's at that epoch
        curve = results.model_curves("data", 0, "numpy32", 0, model.fold)
        assert curve.test_loss[model.best_epoch - 1] == pytest.approx(model.test_loss, rel=1e-5)


def test_the_rows_that_score_a_model_choose_neither_its_epoch_nor_its_threshold():
    (x, y), (test_x, test_y) = noisy(0, 300), noisy(1, 300)
    one, other = (dropbench.sweep(x, y > 1, test=(test_x, labels), **BRIEF) for labels in (test_y > 1, test_y < -1))
    assert one.models.test_roc_auc.min() > 0.5 > other.models.test_roc_auc.max()
    assert list(one.models.best_epoch) == list(other.models.best_epoch)
    pairs = zip(*(each.stored.of_kind("train", "members") for each in (one, other)), strict=True)
    for (_, first), (_, second) in pairs:
        assert first["members"][0]["threshold"] == second["members"][0]["threshold"] != 0


def test_uneven_classes_are_compared_without_a_threshold():
    x, y = noisy(0, 1500, 4)
    results = dropbench.sweep(x, y > 2.3, **BRIEF)
    assert set(results.models.metric) == {"roc_auc"}
    assert results.models.test_balanced_accuracy.mean() > 0.7  # at a probability of a half, it would be 0.5
    assert "It predicts 'True' from a probability of 0." in said(results)
    assert 0.1 < results.model.predict(x).mean() < 0.5


def test_the_answer_says_when_log_loss_disagrees():
    x = noisy(0, 600, 4)[0]
    results = dropbench.sweep(x, x[:, 0] > 0.5, **BRIEF)
    assert "disagrees" not in said(results)
    for key, scores in results.comparisons.scored.aspects["log_loss"].items():
        if key[1] == "0.5":
            scores.rows[:] += 1  # a planted gain in log-loss alone
    assert re.search("Log-loss disagrees with ROC AUC: .* so by log-loss that helps", said(results))


def test_copies_of_noise_are_at_chance():
    x, y = noisy(0, 60, 20)[0], noisy(1, 60)[1] > 0
    results = dropbench.sweep(np.tile(x, (4, 1)), np.tile(y, 4), **BRIEF | {"epochs": 40, "width": 64})
    assert results.models.unstopped_score.mean() < 0.65
    assert "no network is measurably better than guessing" in said(results)


def test_random_walks_show_no_skill(thorough):
    tables, skilled = 40 if thorough else 1, 0
    for seed in range(tables):
        walks = pd.DataFrame(np.random.default_rng(seed).normal(size=(400, 6)).cumsum(0)).add_prefix("walk")
        walks.insert(0, "day", pd.date_range("2020-01-01", periods=400).strftime("%d/%m/%Y"))
        results = dropbench.sweep(walks.sample(frac=1, random_state=0), **BRIEF | {"epochs": 30, "width": 64})
        assert "later rows than it trains on, by 'day'" in said(results)
        skilled += "no network is measurably better than guessing" not in said(results)
    print(f"{skilled} of {tables} were told that a network has skill")
    assert skilled <= 0.1 * tables


def test_a_leak_a_wild_cell_and_a_rare_class_are_named_in_the_answer():
    x, y = noisy(0, 200, 2)
    table = pd.DataFrame({"a": x[:, 0], "code": y > 0, "kind": np.where(y > 0, "p", "q")})
    table.loc[7, "a"], table.loc[[3, 4], "kind"] = 999999, "rare"
    text = said(dropbench.sweep(table, **BRIEF))
    assert all(part in text for part in ("away: 'code'", "column 'a', data row 8", "the class 'rare'"))


def test_one_wild_cell_does_not_wreck_a_regression():
    x = noisy(0, 300, 2)[0]
    y = x.sum(1)
    x[7, 0], y[20] = 999999, -999999
    assert dropbench.sweep(x, y, **BRIEF | {"width": 64}).summary.test_score.min() > 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "²"], "no column '²'"),
        (["--placement", "[1]"], "--placement: choose from"),
        (["--metric", "r2"], "does not apply to a binary task"),
        (["--time", "y"], "is the target"),
    ],
)
def test_a_wrong_option_exits_2(options, message, capsys):
    Path("t.csv").write_text("a,y\n" + "".join(f"{n / 7},{'pq'[n % 2]}\n" for n in range(30)))
    assert main(["sweep", "t.csv", *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("task", "stack"), [("binary", True), ("multiclass", True), ("regression", False)])
def test_numpy32_passes_every_check(task, stack):
    network = {"hidden": [16, 8], "dropout": 0.3, "input_dropout": 0.1}
    fields = {"data": {"source": "synthetic", "task": task}, "network": network}
    checks = checks_of("numpy32", fields | {"optimizer": {"l2": 0.01 if task == "binary" else 0}}, stack)
    assert {check["status"] for check in checks} == {"pass"}


def test_a_network_that_learned_its_masks_raises_no_alarm(thorough):
    # On a wide table, the weights tell which units the first step dropped. Both frameworks have a global generator.
    if not thorough:
        pytest.skip("needs --thorough")
    x, y = noisy(0, 200, 5000)
    checks = dropbench.sweep(
        x, y > 0, rates=[0.3], epochs=1, repeats=1, frameworks="torch,mxnet", timing=False, folds=2, jobs=1
    ).checks
    trained = checks.query("subject == 'trained'")
    assert set(trained.framework) == {"torch", "mxnet"}
    assert set(checks.status) == {"pass"}


def test_other_fields_can_vary():
    options = {"placement": "input,both", "width": [4, 8], "vary": ["optimizer.weight_decay=0.01"], "rates": "0.5"}
    results = dropbench.sweep(*noisy(0), epochs=1, repeats=1, folds=2, frameworks="numpy", **options)
    experiment = results.manifest.experiments["data"]
    assert experiment.controls()["0.5 both width=8"] == "0 width=8"
    recipe = experiment.recipe("0.5 input width=4")
    assert (recipe.network.hidden, recipe.network.input_dropout, recipe.network.dropout) == ((4, 4), 0.5, (0,))
    assert recipe.optimizer.weight_decay == 0.01
    assert results.ok
    assert (
        command._fastest(
            experiment, load_dataset(dropbench.load_experiment(results.folder / "experiment.toml").data), "cpu"
        )
        != "numpy32"
    )


def test_shuffled_labels_are_at_chance_and_no_rate_helps(thorough):
    tables, told, scores = 100 if thorough else 2, 0, []
    for seed in range(tables):
        x, y = noisy(seed, (100, 200)[seed % 4 // 2])
        labels = np.random.default_rng(seed).permutation(y > np.quantile(y, (0.5, 0.85)[seed % 2]))  # even, and uneven
        results = dropbench.sweep(x, labels, **({"epochs": 40} if thorough else BRIEF))
        told += answers(results)[0].headline.startswith("Yes") or "helps" in set(results.effects.verdict)
        scores.append(results.models.test_score.mean())
    print(f"{told} of {tables} were told that a rate helps; mean accuracy or ROC AUC {np.mean(scores):.3f}")
    assert told <= 0.05 * tables
    assert np.mean(scores) == pytest.approx(0.5, abs=0.2 / tables**0.5)


def save_small_backbone(folder):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained(folder)
    save_processor(folder)


def save_processor(folder):
    Path(folder, "preprocessor_config.json").write_text(
        '{"image_processor_type": "ConvNextImageProcessor", "size": 32, "crop_pct": 1}'
    )


def test_images(inside, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    inside("torch", save_small_backbone, tmp_path / "backbone")
    random = np.random.default_rng(0)
    for part in ("train", "Validation"):
        for label, level in (("dark", 0), ("light", 150)):
            (folder := Path("photos", part, label)).mkdir(parents=True)
            for name, mode in (("a.JPG", "RGB"), ("b.png", "RGBA"), ("c.PNG", "L"), ("d.gif", "P")):
                Image.fromarray((level + 99 * random.random((20, 30, 3))).astype(np.uint8)).convert(mode).save(
                    folder / name
                )
            (folder / "Thumbs.db").write_text("stray")
            (folder / "._a.JPG").write_text("stray")
    results = dropbench.sweep("photos", backbone="backbone", rates="0.2", repeats=1)
    assert results.manifest.data["photos"].rows == 16
    assert results.models.test_accuracy.min() == 1
    predicted = dropbench.predict(results.folder, "photos/Validation")
    assert predicted.file[0] == "dark/a.JPG"
    assert list(predicted.prediction) == ["dark"] * 4 + ["light"] * 4

    data = Data(source="images", path="photos", backbone="backbone")
    cached = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.npy")}
    Path("photos/train/dark/a.JPG").rename("photos/train/dark/renamed.jpeg")
    assert len(load_dataset(data).x) == len(cached) == 16
    assert {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.npy")} == cached
    Path("photos/train/dark/broken.jpg").write_text("no image")
    with pytest.raises(dropbench.UsageError, match=r"broken\.jpg cannot be read"):
        load_dataset(data)
    Path("backbone/config.json").write_text("{}")
    with pytest.raises(dropbench.UsageError, match="has changed since the sweep"):
        results.model.predict("photos/Validation")


def features_and_the_models_own(kind, folder, image):
    import torch
    import transformers as hub

    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    vision, stages = small | {"image_size": 32, "patch_size": 8}, {"hidden_sizes": [4, 4, 4, 16], "depths": [1] * 4}
    model = {
        "segformer": lambda: hub.SegformerModel(hub.SegformerConfig(**stages, num_attention_heads=[1] * 4)),
        "poolformer": lambda: hub.PoolFormerModel(hub.PoolFormerConfig(**stages)),
        "mae": lambda: hub.ViTMAEModel(hub.ViTMAEConfig(**vision)),
        "clip": lambda: hub.CLIPModel(hub.CLIPConfig(vision_config=vision, text_config=small)),
    }[kind]().eval()
    model.save_pretrained(folder)
    save_processor(folder)
    found = ComputeFeatures(folder=str(folder), files=[str(image)]).run(Host(None)).rows
    pixels = hub.AutoImageProcessor.from_pretrained(folder)(Image.open(image), return_tensors="pt").pixel_values
    with torch.inference_mode():
        if kind == "clip":
            return found, model.vision_model(pixels).pooler_output.numpy()
        model.config.mask_ratio = 0.0
        values = model(pixels).last_hidden_state
    return found, (values[:, 0] if kind == "mae" else values.mean((2, 3))).numpy()


@pytest.mark.parametrize("kind", ["segformer", "poolformer", "mae", "clip"])
def test_a_backbone_gives_its_pooled_features(kind, inside, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)).save("one.png")
    found, own = inside("torch", features_and_the_models_own, kind, tmp_path / kind, tmp_path / "one.png")
    assert found.shape == (1, 16)
    np.testing.assert_allclose(found, own, atol=1e-5 * np.abs(own).max())


def test_an_image_is_turned_upright():
    upright = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3))
    (exif := Image.Exif())[0x0112] = 6
    upright.rotate(90, expand=True).save("sideways.png", exif=exif)
    assert np.array_equal(open_image("sideways.png"), upright)
