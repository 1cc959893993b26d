"""Tables as people save them."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dropbench.datasets.columns import numbers
from dropbench.datasets.loading import load_dataset
from dropbench.errors import UsageError
from dropbench.study.experiment import Data

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "size": RANDOM.normal(0, 2000, 40).round(2),
        "town": RANDOM.choice(["Zürich", "Lyon", "Malmö"], 40),
        "age": np.where(np.arange(40) % 9 == 4, np.nan, RANDOM.random(40).round(2)),
        "label": RANDOM.choice(["yes", "no"], 40),
    }
)
CLEAN = TABLE.to_csv(index=False)
HEADER, *ROWS = CLEAN.splitlines()


def read(content, name="table.csv", **options):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return load_dataset(Data(source="table", path=name, **options))


def assert_clean(dataset):
    clean = read(CLEAN)
    np.testing.assert_array_equal(dataset.x, clean.x)
    np.testing.assert_array_equal(dataset.y, clean.y)


def test_the_clean_table():
    dataset = read(CLEAN)
    assert (dataset.x.shape, dataset.classes) == ((40, 5), ("no", "yes"))
    np.testing.assert_array_equal(dataset.x[:, [0, 4]], TABLE[["size", "age"]].to_numpy(np.float32))
    np.testing.assert_array_equal(dataset.x[:, 1], TABLE.town == "Lyon")


SAVED = {
    "semicolons": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted commas": TABLE.to_csv(index=False, decimal=","),
    "tabs in UTF-16": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n", 5),
    "title": "Survey, autumn\n\n" + CLEAN,
    "padded title": "Survey,,,\n,,,\n" + CLEAN,
    "no header": "\n".join(ROWS),
    "row numbers": TABLE.to_csv(),
    "identifiers": TABLE.set_axis([f"P{n:x}" for n in range(40)]).to_csv(index_label="patient"),
    "dates": TABLE.set_axis(pd.date_range("2020-01-01", periods=40)).to_csv(index_label="day", date_format="%d %b %Y"),
    "letter case": CLEAN.replace("yes", "YES", 3).replace("Lyon", " lyon", 2),
    "question marks": TABLE.to_csv(index=False, na_rep="?"),
    "thousands": TABLE.assign(size=TABLE["size"].map("{:,.2f}".format)).to_csv(index=False),
    "spaces": CLEAN.replace(",", ", "),
    "header twice": "\n".join([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "units": "\n".join([HEADER, "(mm),,years,", *ROWS]),
    "total": CLEAN + "Total,,12,\n",
    "rupees": TABLE.assign(size=TABLE["size"].map("₹{:,.2f}".format)).to_csv(index=False),
    "currency codes": TABLE.assign(size=TABLE["size"].map("CHF {:.2f}".format)).to_csv(index=False),
    "units in the cells": TABLE.assign(size=TABLE["size"].map("{} m²".format)).to_csv(index=False),
    "units without a header": TABLE.assign(size=TABLE["size"].map("{}kg".format)).to_csv(index=False, header=False),
    "an open quote": CLEAN.replace("Zürich", '"Zürich').replace("Lyon", '"Lyon').replace("Malmö", '"Malmö'),
    "spaces before quotes": CLEAN.replace(",", ", ").replace("Lyon", '"Lyon, FR"'),
    "line breaks in cells": CLEAN.replace("Lyon", '"Lyon\nFR"'),
    "mostly numeric identifiers": TABLE.set_axis([f"{'Q/7 ' * (n < 3)}{n * 7919}" for n in range(40)]).to_csv(
        index_label="booking"
    ),
    "no target": CLEAN + "1.5,Lyon,0.5,\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_another_way_of_saving_gives_the_same_data(way):
    assert_clean(read(SAVED[way]))


def test_other_formats_give_the_same_data():
    TABLE.to_excel("table.xlsx", index=False, startrow=2)
    TABLE.to_parquet("table.parquet")
    for name in ("table.xlsx", "table.parquet"):
        assert_clean(load_dataset(Data(source="table", path=name)))
    attributes = ["size real", "town {Zurich,Lyon,Malmo}", "age numeric", "label {yes,no}"]
    rows = TABLE.to_csv(index=False, header=False, na_rep="?").replace("ü", "u").replace("ö", "o")
    assert_clean(
        read("\n".join(["@relation r", *(f"@attribute {each}" for each in attributes), "@data", rows]), "table.arff")
    )
    np.savez("table.npz", X=read(CLEAN).x, y=TABLE.label.to_numpy(str))
    assert_clean(load_dataset(Data(source="table", path="table.npz")))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "empty"),
        (HEADER + "\n", {}, "no rows"),
        (CLEAN, {"target": "colour"}, "no column 'colour'; choose from size, town"),
        (CLEAN.replace(",no", ",yes"), {}, "'label' has the one value 'yes'"),
        (CLEAN + "inf,Lyon,1,no\n", {}, "'size' has 'inf' in data row 41"),
        (CLEAN + "12x,Lyon,1,no\n", {}, "'size' has '12x' in data row 41"),
        (CLEAN + '"1,5",Lyon,1,no\n', {}, "other decimal mark"),
        ("\n".join([HEADER, *ROWS[:3], "1,Lyon", *ROWS[3:]]), {}, "line 5 has 2 values"),
        ("a;b\n" + "1,234;x\n2,500;y\n" * 9, {}, "--decimal"),
        (CLEAN.replace("age", "size", 1), {}, "two columns are called 'size'"),
        (CLEAN, {"task": "regression"}, "not numeric"),
        (CLEAN.replace("Lyon", '"Lyon, FR"').replace("Malmö", '"Malmö', 1), {}, "quotation mark that is not closed"),
        ("a,y\n" + "".join(f"{n * 7 % 50},{n % 2}\n" for n in range(50)) + "about 35,1\n", {}, "'about 35'"),
        ("a\n1\n2\n", {}, "one column"),
        (CLEAN, {"test": "table.csv"}, "every training row is among the test rows"),
        (b"\x89PNG\0\0\0", {}, "not a table"),
    ],
    ids=lambda value: "",
)
def test_bad_input_names_its_cause(content, options, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(content, **options)


def test_pickled_arrays_are_not_loaded():
    np.savez("table.npz", x=np.array([[{}]], dtype=object), y=np.ones(1))
    with pytest.raises(UsageError, match="allow_pickle"):
        load_dataset(Data(source="table", path="table.npz"))


def test_a_table_past_the_limit_is_refused_unread():
    with open("huge.csv", "wb") as file:
        file.truncate(3_000_000_000)
    with pytest.raises(UsageError, match="the limit is 2 GB"):
        load_dataset(Data(source="table", path="huge.csv"))


def test_copies_of_a_row_stay_together():
    groups = read(CLEAN + ROWS[3]).groups
    assert (groups[3] == groups[40], len(set(groups))) == (True, 40)


def with_target(values, **options):
    return read(pd.DataFrame({"a": np.sin(np.arange(len(values))), "y": values}).to_csv(index=False), **options)


@pytest.mark.parametrize(
    ("labels", "options", "classes"),
    [
        (["APAC", "EU", "NA"], {}, ("APAC", "EU", "NA")),
        (["Cl", "K", "Na"], {}, ("Cl", "K", "Na")),
        (["Asia", "Europe", "NA", ""], {}, ("Asia", "Europe", "NA")),
        (["Asia", "Europe", "NA"], {"keep": ["y"]}, ("Asia", "Europe", "NA")),
        (["no", "yes", "NA"], {}, ("no", "yes")),
        (["NO", "YES", "NA"], {}, ("NO", "YES")),
        (["01", "02"], {}, ("01", "02")),
        (["1 star", "2 stars"], {}, ("1 star", "2 stars")),
    ],
)
def test_classes_keep_their_names(labels, options, classes):
    assert with_target(labels * 9, **options).encoding.labels == classes


def test_a_count_is_a_quantity_and_a_rare_class_is_a_class():
    rooms = np.random.default_rng(0).poisson(5, 300)
    assert with_target(rooms).task == "regression"
    assert "--task" in with_target(rooms).notes[1]
    assert with_target(rooms, task="classification").task == "multiclass"
    assert with_target([0, 1] * 40 + [2, 2]).classes == ("0", "1", "2")


def test_codes_can_be_declared_categories():
    text = pd.DataFrame({"store": np.arange(60) * 7 % 5, "y": np.sin(np.arange(60))}).to_csv(index=False)
    assert read(text).columns == {"store": "numbers", "y": "the target"}
    assert read(text, categorical=["store"]).x.shape == (60, 5)


@pytest.mark.parametrize(
    ("attribute", "cells"),
    [
        ("{dry,'light rain'}", ["0.5,dry,y", "1.5,'light rain',n"]),
        ("{clay, loam}", ["0.5, clay, y ", " 1.5, loam, n"]),
        ("{Bonn,Köln}", ["0.5,Bonn,y", "1.5,Köln,n"]),
        ("string", ["0.5,one,y", "1.5,'two, three',n"]),
        ("integer", ["{0 0.5}", "{0 1.5, 1 1, 2 n}"]),
    ],
)
def test_arff(attribute, cells):
    header = ["@relation r", "@attribute a numeric", f"@attribute b {attribute}", "@attribute c {y,n}", "@data"]
    dataset = read("\n".join(header + cells * 5), "table.arff")
    np.testing.assert_array_equal(dataset.x, [[0.5, 0], [1.5, 1]] * 5)
    assert (dataset.classes, dataset.y.tolist()) == (("n", "y"), [1, 0] * 5)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%b %d, %Y", "%Y-%m", "%Y%m%d"])
def test_dates_order_the_rows(form):
    order = np.random.default_rng(0).permutation(40)
    days = pd.date_range("2019-11-05", periods=40, freq="33D")[order].strftime(form)
    np.testing.assert_array_equal(read(TABLE.set_axis(days).to_csv(index_label="date")).times, order)


def test_a_date_may_be_spread_over_columns():
    hours = pd.date_range("2020-12-28", periods=200, freq="h")
    table = pd.DataFrame({"Year": hours.year, "month": hours.month, "day": hours.day, "hour": hours.hour})
    dataset = read(table.assign(y=np.sin(np.arange(200))).to_csv(index=False))
    assert (dataset.times.tolist(), dataset.columns["hour"]) == (list(range(200)), "numbers")


def test_ranges_are_no_dates():
    assert read(TABLE.assign(town=["10-19", "20-29"] * 20).to_csv(index=False)).columns["town"] == "categories"


def test_few_cases_that_recur_are_no_copies():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.integers(3, size=(500, 3))).add_prefix("answer")
    assert read(table.assign(y=table.sum(axis=1) > 3).to_csv(index=False)).copies is None
    assert len(set(read("\n".join([HEADER, *ROWS * 10])).copies)) == 40


@pytest.mark.parametrize("kind", ["normal", "exponential", "lognormal", "poisson"])
def test_ordinary_columns_raise_no_warning(kind):
    random = np.random.default_rng(0)
    table = pd.DataFrame(getattr(random, kind)(size=(100, 2)), columns=["a", "b"])
    table["y"] = table.a + random.normal(size=100) > table.a.median()
    assert read(table.sort_values("y").to_csv(index=False)).warnings == ()


def test_a_column_that_gives_a_quantity_away_is_named():
    table = TABLE.assign(label=np.exp(TABLE["size"] / 2000))
    assert "gives the target away: 'size'" in read(table.to_csv(index=False)).warnings[0]


def test_a_code_with_many_values_for_each_class_is_named():
    codes = np.random.default_rng(0).integers(20, size=300)
    table = pd.DataFrame({"a": np.sin(np.arange(300)), "code": codes, "y": codes % 2})
    assert "gives the target away: 'code'" in read(table.to_csv(index=False)).warnings[0]


def test_target_group_and_test_file():
    assert read(CLEAN, target="SIZE").task == "regression"
    grouped = read(CLEAN, group="town")
    assert (grouped.x.shape[1], len(set(grouped.groups))) == (2, 3)
    TABLE.iloc[:10, ::-1].to_csv("test.csv", index=False)
    split = read(CLEAN, test="test.csv")
    assert split.train_rows == 30  # the rows that both files have are not trained on
    np.testing.assert_array_equal(split.x, np.roll(read(CLEAN).x, -10, axis=0))


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=8), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_survive_any_spelling(cents, marks):
    cells = [f"{each / 100:,.2f}".translate(str.maketrans(",.", marks)) for each in cents]
    assert numbers("price", pd.Series(cells), None).tolist() == [each / 100 for each in cents]
