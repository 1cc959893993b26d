"""What the command line prints at the end."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dropbench.reporting import answers
from dropbench.results.tables import Results

STYLES = {
    **dict.fromkeys(("pass", "good"), "green"),
    **dict.fromkeys(("fail", "bad"), "bold red"),
    **dict.fromkeys(("convention", "skipped", "open"), "yellow"),
}


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 160
    return console


def print_table(rows: list[list[str]]) -> None:
    table = Table(*rows[0], box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows[1:]:
        table.add_row(*(Text(cell, STYLES.get(cell, "")) for cell in row))
    _console().print(table)


def _opening(results: Results) -> Iterator[Text]:
    for answer in answers.answers(results):
        yield Text.assemble((answer.question + " ", "bold"), (answer.headline, STYLES.get(answer.tone, "")))
        yield from (Text("  " + detail) for detail in answer.details)
    yield from map(Text, results.manifest.notes)


def _closing(results: Results) -> Iterator[Text]:
    for failure in answers.failures(results):
        fix = f" Fix: {failure.fix}" if failure.fix else ""
        yield Text.assemble((failure.title + " ", STYLES[failure.status]), failure.cause, fix)
        yield Text(f"  {failure.evidence}" + (f" (and {failure.others} more)" if failure.others else ""))
    if not answers.answers(results):  # the answers name them otherwise
        for framework, reason in results.manifest.missing.items():
            yield Text.assemble((f"{framework} did not run: ", "yellow"), reason)
    if results.manifest.quick:
        yield Text(answers.quick_note(results), "yellow")
    yield Text(answers.verdict_line(results), "bold green" if results.ok else "bold red")
    yield Text(f"Report: {results.folder / 'report.html'}")


def print_results(results: Results) -> None:
    for line in _opening(results):
        _console().print(line, soft_wrap=True)
    print_table(answers.summary_table(results))
    for line in _closing(results):
        _console().print(line, soft_wrap=True)


def plain_text(results: Results) -> str:
    """The answers, causes and verdict, for `print`."""
    return "\n".join(line.plain for line in (*_opening(results), *_closing(results)))
