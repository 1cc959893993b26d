"""The files beside the page: CSV tables, a Markdown summary and JUnit XML. Users' text stays text in each."""

import re
from xml.etree import ElementTree

import pandas as pd

from dropbench.reporting import answers, phrases
from dropbench.results.tables import Results

OPTIONAL_TABLES = ("curves", "confusion", "classes", "effects", "equivalence", "timings")
FORMULA = re.compile(r"(?![+-]?[\d.]+$|[+-]+$)\s*[=+\-@\t\r]")  # what a spreadsheet would run; a signed number is safe


def csv_text(table: pd.DataFrame) -> str:
    table = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        risky = {text: f"'{text}" for text in table[name].unique() if isinstance(text, str) and FORMULA.match(text)}
        table[name] = table[name].replace(risky) if risky else table[name]
    return table.to_csv(index=False, float_format="%.8g", lineterminator="\n")


def tables(results: Results) -> dict[str, str]:
    found = {"results": results.models, "checks": results.checks}
    found |= {name: table for name in OPTIONAL_TABLES if len(table := getattr(results, name))}
    if results.manifest.scripts:
        found |= {name: table for name in ("recipe", "differences") if len((table := getattr(results, name)).columns)}
    return {f"{name}.csv": csv_text(table.assign(quick=results.manifest.quick)) for name, table in found.items()}


def _plain(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|#&~!@$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def markdown(results: Results) -> str:
    manifest = results.manifest
    lines = [f"## {manifest.title}: {answers.verdict_line(results)}", ""]
    if manifest.quick:
        lines += [f"> {answers.quick_note(results)}", ""]
    for failure in answers.failures(results):
        text = _plain(f"{failure.cause} {failure.fix} ({failure.evidence})")
        lines += [f"**{_plain(failure.title)}** {text}", ""]
    for answer in answers.answers(results):
        lines += [f"**{answer.question}** {_plain(answer.headline)}", ""]
        lines += [*(f"- {_plain(each)}" for each in answer.details), ""]
    lines += [f"- {_plain(note[2:])}" if note.startswith("- ") else f"{_plain(note)}\n" for note in manifest.notes]
    header, *rows = (list(map(_plain, row)) for row in answers.summary_table(results))
    lines += ["", *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))]
    return "\n".join([*lines, "", f"    {' '.join(manifest.command.splitlines())}", ""])


def junit(results: Results) -> bytes:
    """What is not proven counts as a failure, because CI shows a skipped test as green."""
    name = "dropbench (quick)" if results.manifest.quick else "dropbench"
    root = ElementTree.Element("testsuites", name=name)
    for framework, checks in results.checks.assign(red=results.wanting).groupby("framework", sort=False):
        skipped = ((checks.status == "skipped") & ~checks.red).sum()
        totals = {"tests": str(len(checks)), "failures": str(checks.red.sum()), "skipped": str(skipped), "errors": "0"}
        suite = ElementTree.SubElement(root, "testsuite", totals, name=_xml(framework))
        for check in checks.itertuples():
            where = _xml(f"{framework}.{check.experiment}.{check.variant}")
            case = ElementTree.SubElement(
                suite, "testcase", classname=where, name=_xml(f"{check.check}[{check.subject}]")
            )
            message = _xml("; ".join(filter(None, (check.cause, check.fix, check.where, phrases.figures(check)))))
            if check.status == "fail":
                ElementTree.SubElement(case, "failure", type="failed", message=message)
            elif check.red:
                ElementTree.SubElement(case, "failure", type="not proven", message=f"not proven: {message}")
            elif check.status == "skipped":
                ElementTree.SubElement(case, "skipped", message=message)
            elif check.status == "convention":
                ElementTree.SubElement(case, "system-out").text = f"by a declared convention: {message}"
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)


def _xml(text: str) -> str:
    return re.sub(r"[\x00-\x1f]", " ", text)  # XML has no way to write these
