"""The report, in a real browser with no network."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from models import warm
from playwright.sync_api import sync_playwright
from specs import random_graph
from support import FAST, ROOT, SMALL
from test_history import write_history

import dropbench
from dropbench.reporting.diagram import Graph
from dropbench.reporting.speed import times

HOSTILE = ["</script><img src=x onerror=alert(1)>", "=1+1"]
PHONE = {"viewport": {"width": 390, "height": 720}, "has_touch": True}
SKIP = """layers = [
    { kind = "dense", units = 4, name = "stem" }, { kind = "dense", units = 4, name = "branch" },
    { kind = "dropout", rate = 0.3, name = "drop" }, { kind = "add", inputs = ["stem", "drop"] },
    { kind = "dense", units = 1 },
]"""
SKIP_IN_GLUON = """
import mxnet as mx
from mxnet.gluon import nn

class Net(nn.HybridBlock):
    def __init__(self, slope):
        super().__init__()
        self.stem, self.head = nn.Dense(4, in_units=6), nn.Dense(1, in_units=4)
        self.branch, self.drop = nn.HybridSequential(), nn.Dropout(0.3)
        self.branch.add(*(nn.LeakyReLU(slope) for _ in range(8)))
        mx.random.seed(0)
        self.initialize()

    def hybrid_forward(self, F, x):
        x = self.stem(x)
        return self.head(x + self.drop(self.branch(x)))

old, new = Net(0.5), Net(0.9)
"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-background-networking", "--disable-quic"]
        )


def opened(browser, folder, has_charts=True, **options):
    """The page, once every chart is drawn."""
    options = {"viewport": {"width": 1280, "height": 800}} | options
    page, problems = browser.new_context(offline=True, **options).new_page(), []
    page.set_default_timeout(120_000)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: (problems.append("dialog"), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
    page.goto(Path(folder, "report.html").resolve().as_uri())
    page.wait_for_function("[...document.querySelectorAll('.chart')].every(each => each.dataset.drawn)", polling=200)
    assert problems == []
    assert page.locator(".chart:has(.role-mark > *)").count() == page.locator(".chart").count()
    assert (page.locator(".chart").count() > 0) == has_charts
    assert page.evaluate("document.documentElement.scrollWidth") <= options["viewport"]["width"]
    return page


def on_screen(locator):
    box = locator.bounding_box()
    return min(box["x"], box["y"]) >= 0 and box["x"] + box["width"] <= 390 and box["y"] + box["height"] <= 720


def rows_of(locator):
    return [line.split("\t") for line in locator.locator("tr").all_inner_texts()]


def downloaded(page, figure):
    """A chart's numbers, got with the keyboard alone."""
    figure.locator("summary").focus()
    page.keyboard.press("Enter")
    figure.locator("table").wait_for()
    page.keyboard.press("Tab")
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    return pd.read_csv(download.value.path(), dtype={"variant": str})


@pytest.fixture(scope="module")
def passing(tmp_path_factory):
    """A run with one model a variant in two frameworks, on more rows than the curves use, with a history."""
    folder = tmp_path_factory.mktemp("passing")
    text = SMALL.replace("sonar", "mnist").replace("folds = 3", "train_rows = 2500\ntest_rows = 300")
    (folder / "digits.toml").write_text(text.replace("epochs = 4", "epochs = 4\nbatch_size = 250"))
    dropbench.run(folder / "digits.toml", frameworks="numpy,other=numpy", jobs=1, out=folder / "out")
    write_history(folder / "asv", [1e-3, 1.2e-3, 1.8e-3, None, 1.8e-3])
    return dropbench.report(folder / "out", history=folder / "asv")


@pytest.fixture(scope="module")
def phone(browser, passing):
    return opened(browser, passing.folder, color_scheme="dark", **PHONE)


def test_every_headline_and_the_contents_are_on_a_phones_first_screen(phone):
    phone.evaluate("scrollTo(0, 0)")
    headlines = phone.locator(".answers .headline").all()
    assert len(headlines) == 4
    assert all(map(on_screen, [*headlines, phone.locator(".verdict"), *phone.locator("nav a").all()]))
    headlines[0].tap()
    assert "each framework trained one model" in phone.locator(".answers").inner_text()
    assert phone.locator("nav a").all_inner_texts()[1:] == phone.locator("section > h2").all_inner_texts()
    phone.locator("nav a", has_text="History").tap()
    assert on_screen(phone.locator("#history h2"))


def test_a_tap_gives_every_line_of_the_framework_that_was_picked(phone, passing):
    chart, tooltip = phone.locator(".picking .chart").first, phone.locator("#tooltip")
    for framework in ("other", "numpy"):
        phone.get_by_label(framework, exact=True).check()
        chart.tap(position={"x": 360, "y": 100})
        last = passing.curves.query("framework == @framework and epoch == 4").set_index("variant")
        assert tooltip.inner_text().startswith("epoch 4")
        assert {tuple(row[1:4]): float(row[4]) for row in rows_of(tooltip)} == pytest.approx(
            {
                (variant, framework, rows): 100 * last.loc[variant, column]
                for variant in ("baseline", "dropout")
                for rows, column in (("test", "test_accuracy"), ("training sample", "train_accuracy"))
            },
            rel=1e-4,
        )
        assert on_screen(tooltip)
    assert "sample of 2,000 training rows" in phone.locator("#digits").inner_text()
    assert tooltip.evaluate("each => getComputedStyle(each).backgroundColor") == "rgb(30, 35, 43)"
    chart.press("ArrowLeft")
    assert tooltip.inner_text().startswith("epoch 3")


def test_a_tap_on_a_point_gives_its_figures(phone):
    phone.locator("#digits .mark-symbol.role-mark path").first.tap(force=True)
    assert ["framework", "numpy"] in rows_of(phone.locator("#tooltip"))


def test_every_charts_numbers_can_be_reached_and_downloaded(phone, passing):
    assert phone.locator(".numbers").count() == phone.locator(".chart").count()
    figure = phone.locator("#digits figure").first
    table = downloaded(phone, figure)
    assert table.score.tolist() == pytest.approx((100 * passing.summary.test_score).tolist(), rel=1e-4)
    assert len(rows_of(figure)) == len(table) + 1
    assert all(link.get_attribute("href").startswith("data:") for link in phone.locator(".downloads a").all())
    assert phone.locator(".misread img").count() == 16


def test_the_history_is_told_in_sentences_and_units_that_people_read(phone):
    history = phone.locator("#history")
    assert "Training step time of torch rose from 1.2 ms to 1.8 ms (+50%)." in history.inner_text()
    assert all(words in history.inner_text() for words in ("failed at 0000003", "milliseconds"))
    assert "track_" not in history.inner_text()
    assert history.locator(".rings_marks path").count() == 1
    history.locator(".chart").press("Home")
    assert phone.locator("#tooltip b").inner_text() == "commit 0000000 · 1970-01-01 · milliseconds"


def assert_prints_whole(phone):
    phone.set_viewport_size({"width": 718, "height": 1000})  # A4, less its margins
    phone.emulate_media(media="print")
    folded = ".chart, pre, .findings, .answers li, .graph"
    broken_words = """() => [...document.querySelectorAll("td, th")].flatMap((cell) => [...cell.childNodes]).filter(
        (node) => node.data && [...node.data.matchAll(/\\w+/g)].some((word) => {
            const range = new Range();
            range.setStart(node, word.index);
            range.setEnd(node, word.index + word[0].length);
            return range.getClientRects().length > 1;
        })).length"""
    try:
        assert phone.evaluate("all => [...document.querySelectorAll(all)].every(e => e.checkVisibility())", folded)
        assert phone.evaluate(broken_words) == 0
        assert phone.evaluate("document.documentElement.scrollWidth") <= 718
    finally:
        phone.emulate_media(media="screen")
        phone.set_viewport_size(PHONE["viewport"])


def test_print_unfolds_everything_and_breaks_no_word(phone):
    assert_prints_whole(phone)


def test_a_runs_speed_answer_is_short_and_its_charts_say_the_rest(phone, passing):
    assert phone.locator(".answers .card").last.locator("li").count() <= 4
    figure = phone.locator("#times figure").first
    slowest = passing.timings.loc[passing.timings.ratio.idxmax()]
    assert f"{times(slowest.ratio)} that" in figure.locator("figcaption").inner_text()
    assert f"{times(slowest.ratio)} that" in phone.locator(".answers").text_content()
    assert downloaded(phone, figure)["times the fastest"].max() == pytest.approx(slowest.ratio, rel=1e-4)


@pytest.fixture(scope="module")
def other_kinds(tmp_path_factory, inside):
    """The results of `time`, `port` and `compare`, each on a network with one branch."""
    folder = tmp_path_factory.mktemp("kinds")
    (folder / "skip.toml").write_text(SMALL.replace("hidden = [8]", SKIP).partition("[variants.dropout]")[0])
    (folder / "a_long_name_for_a_network.py").write_text(SKIP_IN_GLUON)
    old, new = (f"{folder / 'a_long_name_for_a_network.py'}:{name}" for name in ("old", "new"))
    sizes = {"width": "4,16", "batch": 8, "quick": True}
    found = {"time": dropbench.time(folder / "skip.toml", frameworks="mxnet,numpy", out=folder / "time", **sizes)}
    with warm(inside):
        found["port"] = dropbench.port(old, "mxnet", folder / "port")
        found["compare"] = dropbench.compare(old, new, folder / "compare")
    assert [each.verdict for each in found.values()] == ["proven", "proven", "failed"]
    return found


@pytest.fixture(scope="module")
def pages(browser, other_kinds):
    return {kind: opened(browser, each.folder, kind == "time", **PHONE) for kind, each in other_kinds.items()}


@pytest.mark.parametrize(("kind", "count"), [("time", 5), ("port", 2), ("compare", 2)])
def test_each_kind_of_page_has_its_headlines_and_contents_on_the_first_screen(pages, kind, count):
    page = pages[kind]
    page.evaluate("scrollTo(0, 0)")
    headlines, links = page.locator(".answers .headline").all(), page.locator("nav a").all()
    assert len(headlines) == count
    assert all(map(on_screen, [*headlines, page.locator(".verdict"), *links]))
    for link, title in zip(links[1:], page.locator("section > h2").all(), strict=True):
        link.tap()
        assert link.inner_text() == title.inner_text()
        assert on_screen(title)


@pytest.mark.parametrize("kind", ["time", "port", "compare"])
def test_each_kind_of_page_prints_whole_and_fits_a_phone_when_unfolded(pages, kind):
    page = pages[kind]
    assert_prints_whole(page)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.evaluate("dispatchEvent(new Event('afterprint'))")


@pytest.mark.parametrize(("kind", "count"), [("time", 1), ("port", 1), ("compare", 2)])
def test_each_kind_of_page_draws_the_branch(pages, kind, count):
    graphs = pages[kind].locator("#networks .graph").all()
    assert len(graphs) == count
    for graph in graphs:
        lane = {
            row.locator("b").inner_text(): row.locator("circle").get_attribute("cx")
            for row in graph.locator("li").all()
        }
        assert lane["input"] == lane["add"] != lane["dropout 0.3"]


def test_the_numbers_of_a_grid_can_be_reached_and_downloaded(pages, other_kinds):
    page, timings = pages["time"], other_kinds["time"].timings
    assert page.locator(".numbers").count() == page.locator(".chart").count()
    table = downloaded(page, page.locator("#times figure").first)
    assert table.microseconds.tolist() == pytest.approx((1e6 * timings.step_seconds).tolist(), rel=1e-4)
    page.get_by_label("compiled", exact=True).check()
    page.wait_for_function("document.querySelector('#times .chart').querySelectorAll('.mark-line path').length == 1")
    page.locator("#times .chart").first.press("End")
    assert [row[1:3] for row in rows_of(page.locator("#tooltip"))] == [["mxnet", "compiled"]]


def test_a_difference_between_models_starts_open_and_is_linked(pages):
    page = pages["compare"]
    assert page.locator(".checks > details[open] .what").all_inner_texts() == ["same layers", "same predictions"]
    page.locator(".failure a").first.tap()
    row = page.locator("tr:target")
    assert all(words in row.inner_text() for words in ("branch.0", "the slope is 0.5", "2 more differences"))
    assert all(map(on_screen, row.locator("td:visible").all()))


def test_a_failure_comes_first(browser, small, tmp_path):
    (tmp_path / "loud.py").write_text(
        "from dropbench.adapters.numpy import NumpyAdapter\nclass Loud(NumpyAdapter):\n"
        "    def __init__(self, model, *rest):\n"
        "        rate = 0.002 if model.has('dropout') else 0.001\n"
        "        super().__init__(model.replace(optimizer=model.optimizer.replace(learning_rate=rate)), *rest)\n"
    )
    results = dropbench.verify(small, adapter="loud.py", jobs=1, out="out")
    page, cause = opened(browser, "out", **PHONE), "learning rate of 0.002 where the spec has 0.001"
    assert cause in page.locator("main > *").first.inner_text()
    assert all(map(on_screen, page.locator(".answers .headline").all()))
    assert page.locator(".answers summary").first.inner_text().startswith("Does loud train the network as specified?")
    page.locator(".failure a").first.tap()
    row = page.locator("tr:target")
    assert all(words in row.inner_text() for words in ("step 1", "layer 0", cause))
    assert all(on_screen(cell) for cell in row.locator("td:visible").all())
    assert page.locator(".findings tbody tr").first.get_attribute("id") == row.get_attribute("id")
    shown = page.locator(".findings tbody tr:visible")
    page.get_by_label("Only what failed").check()
    assert shown.count() == results.wanting.sum() == 2
    page.get_by_label("Only what failed").uncheck()
    page.get_by_label("Filter the checks").fill("Mask_Rate stack")
    assert shown.count() == len(results.checks.query("check == 'mask_rate' and subject == 'stack'")) > 0


def test_a_missing_framework_is_named(small, tmp_path, monkeypatch):
    for name in ("torch", "keras"):  # as on a machine without them
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert dropbench.verify(small, jobs=1, out="out").ok
    assert "Not checked: torch, because torch is not installed" in Path("out/report.html").read_text()
    with pytest.raises(dropbench.UsageError, match=r"torch cannot run.*extra \[torch\]"):
        dropbench.run(small, frameworks="torch")


def test_the_defaults_fit_a_phone(browser):
    page = opened(browser, dropbench.defaults(frameworks="mxnet").folder, has_charts=False, **PHONE)
    assert page.locator(".scroll").evaluate("table => table.scrollWidth <= table.clientWidth")


def test_built_in_data_is_drawn():
    results = dropbench.run("circles", quick=True, jobs=1, **FAST)
    assert "Decision boundaries" in (results.folder / "report.html").read_text()
    assert "<table>" in results._repr_html_()


@pytest.mark.parametrize("seed", range(20))
def test_the_lines_of_a_diagram_join_each_layer_to_its_inputs(seed):
    network = random_graph(seed)["network"]
    fields = {"layers": network["layers"], "parts": network["inputs"], "outputs": network["outputs"]}
    model = dropbench.Model(inputs=32, task="regression", **fields)
    places, in_lane = [*model.named_inputs, *range(len(model.layers))], {}
    for place, row in zip(places, Graph(model).rows, strict=True):
        assert [in_lane[lane] for lane in row.sources] == list(model.sources[place] if place >= 0 else ())
        assert row.lane not in row.passing
        in_lane = {lane: in_lane[lane] for lane in row.passing} | ({row.lane: place} if row.goes_on else {})
    assert in_lane == {}


def test_a_graph_is_drawn_with_its_branches(browser):
    Path("skip.toml").write_text(SMALL.replace("hidden = [8]", SKIP).partition("[variants.dropout]")[0])
    page = opened(browser, dropbench.run("skip.toml", jobs=1, out="out", **FAST).folder, **PHONE)
    assert page.locator(".graph b").all_inner_texts() == ["input", "dense", "dense", "dropout 0.3", "add", "dense"]
    lanes = [dot.get_attribute("cx") for dot in page.locator(".graph circle").all()]
    assert [lane == lanes[0] for lane in lanes] == [True, True, False, False, True, True]


def test_users_text_stays_text(browser):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=HOSTILE).assign(y=HOSTILE * 20)
    table.to_csv("=<b>x.csv", index=False)
    dropbench.sweep("=<b>x.csv", epochs=2, repeats=1, out="out", **FAST)
    page = opened(browser, "out")
    assert HOSTILE[0] in page.locator(".matrix").first.inner_text()
    assert "Decision boundaries" not in page.content()
    rates = downloaded(page, page.locator("figure", has_text="Score against rate")).set_index("rate")
    assert (rates.low < rates.high).tolist() == [False, True, True, True]
    classes = pd.read_csv("out/classes.csv")
    assert (set(classes["class"]), set(classes.experiment)) == ({HOSTILE[0], "'=1+1"}, {"'=<b>x"})
    assert "<b>" not in Path("out/summary.md").read_text()


def test_the_sample_is_small_and_draws(browser, thorough):
    assert (ROOT / "reports" / "sample" / "report.html").stat().st_size < 3_000_000
    if thorough:
        assert opened(browser, ROOT / "reports" / "sample").locator(".answers .card").count() == 4
