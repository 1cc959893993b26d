"""The pages of `verify train.py` and `compare a.py b.py`, in a real browser with no network."""

import pandas as pd
import pytest
from scripts.pairs import IN_TORCH, TORCH
from test_report import PHONE, browser, on_screen  # noqa: F401

from scripts import edited, reported, watched

MISTAKEN = edited(IN_TORCH, "model = ", "keep_prob = 0.8\nmodel = ", "Dropout(0.2)", "Dropout(keep_prob)")
SCRIPTS = {"train_original.py": TORCH, "train_rewritten.py": MISTAKEN}
PAGES = {"sound": ["train_original.py"], "mistaken": ["train_rewritten.py"], "compared": list(SCRIPTS)}
every_page = pytest.mark.parametrize("kind", PAGES)


@pytest.fixture(scope="module")
def results(inside, tmp_path_factory):
    """Each script runs once, for all pages."""
    found = {name: inside("torch", watched, text, None, False, True) for name, text in SCRIPTS.items()}
    return {
        kind: reported(tmp_path_factory.mktemp(kind), {name: found[name] for name in names})
        for kind, names in PAGES.items()
    }


@pytest.fixture
def phone(browser, results, kind):  # noqa: F811
    with browser.new_context(offline=True, **PHONE) as context:
        page, problems = context.new_page(), []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto((results[kind].folder / "report.html").as_uri())
        yield page
    assert problems == []


def too_wide(page):
    """The page itself, and the tables that would scroll inside it."""
    wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.innerText)"
    return page.locator("html, .scroll").evaluate_all(wide)


@every_page
def test_every_headline_is_on_the_first_screen_and_nothing_scrolls_sideways(phone, kind):
    assert phone.locator(".answers .headline").count() == (3 if kind == "compared" else 1)
    assert all(map(on_screen, phone.locator(".headline, .verdict, nav a").all()))
    assert too_wide(phone) == []
    phone.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    assert too_wide(phone) == []


@every_page
def test_a_files_name_breaks_only_between_its_words(phone, kind):
    lines_of_each_word = """names => names.flatMap(name => [...name.childNodes].flatMap(text =>
        [...text.textContent.matchAll(/[a-z]+/g)].map(word => {
            const range = new Range();
            range.setStart(text, word.index);
            range.setEnd(text, word.index + word[0].length);
            return range.getClientRects().length;
        })))"""
    names = phone.locator(".checks > .line b")
    assert names.all_inner_texts() == PAGES[kind]
    assert set(names.evaluate_all(lines_of_each_word)) == {1}


@every_page
def test_the_contents_lead_to_every_section(phone, kind):
    titles = phone.locator("section > h2").all_inner_texts()
    assert phone.locator("nav a").all_inner_texts()[1:] == titles
    assert {"Recipe", "Checks"} <= set(titles)
    assert ("Differences" in titles) == (kind == "compared")
    for title in titles:
        phone.locator("nav a", has_text=title).tap()
        assert phone.locator(":target > h2").inner_text() == title
        assert on_screen(phone.locator(":target > h2"))


@pytest.mark.parametrize("kind", ["sound"])
def test_the_checks_of_masks_claim_only_what_a_watched_script_shows(phone):
    said = phone.locator(".about").all_text_contents()
    assert any("seeds the generator" in each for each in said)
    assert any("repeats its mask" in each for each in said)
    assert not any(claim in each for each in said for claim in ("another seed", "independent", "right spread"))


@pytest.mark.parametrize("kind", ["mistaken", "compared"])
def test_a_failure_starts_open_and_is_linked(phone, results, kind):
    assert "keep_prob = 0.8 is passed as the drop rate" in phone.locator("main > *").first.inner_text()
    assert phone.locator(".findings tbody tr:visible").count() == results[kind].wanting.sum()
    for link in phone.locator(".failure a[href^='#check-']").all():
        link.tap()
        row, check = phone.locator("tr:target"), results[kind].checks.loc[int(link.get_attribute("href")[7:])]
        assert check.status == "fail"
        assert all(words in row.inner_text() for words in (check["where"], check.cause[1:], check.fix[1:]))
        assert on_screen(row)


@pytest.mark.parametrize(("kind", "name"), [("sound", "recipe"), ("compared", "differences")])
def test_the_numbers_can_be_downloaded_with_the_keyboard_alone(phone, results, kind, name):
    for _ in range(phone.locator("a, summary, input").count()):
        phone.keyboard.press("Tab")
        if phone.evaluate("document.activeElement.download") == f"{name}.csv":
            break
    with phone.expect_download() as download:
        phone.keyboard.press("Enter")
    table = pd.read_csv(download.value.path())
    assert table.equals(pd.read_csv(results[kind].folder / f"{name}.csv"))
    shown = phone.locator(f"#{name}").inner_text()
    assert all(setting in shown for setting in table.setting)
    assert all(f"{100 * effect:+.1f}" in shown for effect in table.get("effect", ()))


@every_page
def test_print_keeps_what_is_folded(phone):
    hidden = "all => all.filter(each => !each.checkVisibility()).length"
    parts = phone.locator(".answers li, tbody tr, pre")
    assert parts.evaluate_all(hidden) > 0
    phone.set_viewport_size({"width": 718, "height": 1000})  # A4, less its margins
    phone.emulate_media(media="print")
    assert parts.evaluate_all(hidden) == 0
    assert too_wide(phone) == []
