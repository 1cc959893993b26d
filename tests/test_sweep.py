"""`sweep` on tables, arrays and images."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats
from support import FAST, numbers

import dropbench
from dropbench.cli import main
from dropbench.datasets.backbone import open_image
from dropbench.datasets.loading import load_dataset
from dropbench.reporting.answers import answers
from dropbench.study.experiment import Data


def noisy(seed, rows=150, features=8):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, features))
    return x, x[:, 0] + random.normal(size=rows)


def test_a_sweep_answers_and_can_be_run_again(capsys):
    x, y = noisy(0)
    pd.DataFrame(x).add_prefix("f").assign(label=np.where(y > 0.8, "high", "low")).to_csv("mine.csv")
    assert main(["sweep", "mine.csv", "--rates", "0.3", "--frameworks", "numpy", "--epochs", "10", "--out", "out"]) == 0
    said = capsys.readouterr()
    assert "150 rows and 8 features" in said.err
    assert "Left out" in said.err
    assert re.search(r"ROC AUC is .*guessing gives 0.500", said.out)
    first = dropbench.Results("out")
    assert list(first.models.variant.unique()) == ["0", "0.3"]
    pd.testing.assert_frame_equal(numbers(dropbench.run("out/experiment.toml", **FAST)), numbers(first))


def test_dropout_is_found_to_help_where_a_network_overfits():
    results = dropbench.sweep(*noisy(0, 400, 10), rates=[0.5], **FAST)
    assert answers(results)[0].headline.endswith("epochs.")
    assert results.models.test_accuracy.isna().all()
    assert 1 < results.models.test_rmse.mean() < 2
    assert dropbench.load_experiment(results.folder / "experiment.toml").data.path.endswith("data.parquet")


def test_a_network_that_learned_its_masks_raises_no_alarm():
    # On a wide table, the weights tell which units the first step dropped. Both frameworks have a global generator.
    x, y = noisy(0, 200, 5000)
    checks = dropbench.sweep(x, y > 0, rates=[0.3], epochs=1, repeats=1, frameworks="torch,mxnet", timing=False).checks
    trained = checks.query("subject == 'trained' and check == 'mask_rate'")
    assert set(trained.framework) == {"torch", "mxnet"}
    assert set(checks.status) == {"pass"}


def test_other_fields_can_vary():
    options = {"placement": "input,both", "width": [4, 8], "vary": ["optimizer.l2=0.01"], "rates": "0.5"}
    results = dropbench.sweep(*noisy(0), epochs=1, repeats=1, **options, **FAST)
    experiment = results.manifest.experiments["data"]
    assert experiment.controls()["0.5 both width=8"] == "0 width=8"
    recipe = experiment.recipe("0.5 input width=4")
    assert (recipe.network.hidden, recipe.network.input_dropout, recipe.network.dropout) == ((4, 4), 0.5, (0,))
    assert recipe.optimizer.l2 == 0.01


def test_shuffled_labels_are_at_chance_and_no_rate_helps(thorough):
    tables, told, accuracies = 100 if thorough else 2, 0, []
    for seed in range(tables):
        x, y = noisy(seed, 100)
        results = dropbench.sweep(x, np.random.default_rng(seed).permutation(y > np.median(y)), epochs=40, **FAST)
        told += answers(results)[0].headline.startswith("Yes")
        accuracies.append(results.models.test_accuracy.mean())
    print(f"{told} of {tables} were told that a rate helps; mean accuracy {np.mean(accuracies):.3f}")
    assert told <= stats.binom.ppf(0.95, tables, 0.05)
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.2 / tables**0.5)


def save_small_backbone(folder):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained(folder)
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
    results = dropbench.sweep("photos", backbone="backbone", rates="0.2", repeats=1, **FAST)
    assert results.manifest.data["photos"].rows == 16
    assert results.models.test_accuracy.min() == 1

    data = Data(source="images", path="photos", backbone="backbone")
    cached = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.npy")}
    Path("photos/train/dark/a.JPG").rename("photos/train/dark/renamed.jpeg")
    assert len(load_dataset(data).x) == len(cached) == 16
    assert {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.npy")} == cached
    Path("photos/train/dark/broken.jpg").write_text("no image")
    with pytest.raises(dropbench.UsageError, match=r"broken\.jpg cannot be read"):
        load_dataset(data)


def test_an_image_is_turned_upright():
    upright = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3))
    (exif := Image.Exif())[0x0112] = 6
    upright.rotate(90, expand=True).save("sideways.png", exif=exif)
    assert np.array_equal(open_image("sideways.png"), upright)
