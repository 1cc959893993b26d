"""The report: one HTML file that works offline."""

import base64
import io
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd
import platformdirs
from markupsafe import Markup, escape
from PIL import Image

from dropbench.execution.folders import write_whole
from dropbench.execution.store import write_files
from dropbench.judge.findings import DESCRIPTIONS
from dropbench.network import Array
from dropbench.reporting import answers, diagram, exports, phrases
from dropbench.reporting.charts import Charts
from dropbench.reporting.effects import is_sweep
from dropbench.reporting.history import found_history
from dropbench.reporting.scripts import SCRIPT_CHECKS
from dropbench.reporting.speed_charts import Speed
from dropbench.reporting.terminal import plain_text
from dropbench.reporting.trends import History
from dropbench.reporting.vega import colours
from dropbench.results.tables import SEVERITY, Results, worst_status

EMBEDDED_DOWNLOAD = 600_000  # characters; a larger table is linked
LARGEST_MATRIX = 40
SECTION = re.compile(r'<section(?: id="(?P<id>[\w-]+)")?>\s*<h2>(?P<title>.*?)</h2>')


class Line(NamedTuple):
    """One kind of check, in the grid of checks."""

    name: str
    statuses: list[str | None]  # the worst of each owner
    wanting: list[Any]  # its rows that failed or are not proven
    others: list[Any]


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dropbench.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    for name in ("score", "points", "seconds", "figures", "sentence", "counted"):
        environment.filters[name] = getattr(phrases, name)
    environment.filters |= {
        "png": _png,
        "with_code": _with_code,
        "breakable": _breakable,
        "boxes": diagram.boxes,
        "graph": diagram.Graph,
        "has_one_model": answers.has_one_model,
    }
    environment.tests["known"] = pd.notna
    return environment


def chart_library() -> str:
    """Vega, Vega-Lite and Vega-Embed as one script. Bundling takes a second, so it is kept in the user's cache."""
    kept = platformdirs.user_cache_path("dropbench") / f"vega-{version('vl-convert-python')}.js"
    if kept.exists():
        return kept.read_text(encoding="utf-8")
    import vl_convert

    script = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    with suppress(OSError):
        write_whole(kept, script)
    return script


class ShownResults(Results):
    """What users know as `dropbench.Results`. It also shows itself, as text and in a notebook."""

    def __str__(self) -> str:
        return plain_text(self)

    def _repr_html_(self) -> str:
        return notebook_html(self)


def write_report(folder: Path, history: Path | None = None) -> Results:
    """Write every derived file into a result folder."""
    results = ShownResults(folder)
    tables = exports.tables(results)
    history = history or (found_history() if results.manifest.kind == "run" else None)
    files: dict[str, str | bytes] = {"checks.xml": exports.junit(results), "summary.md": exports.markdown(results)}
    write_files(folder, {**tables, **files, "report.html": _page(results, tables, history)})
    return results


def _page(results: Results, tables: dict[str, str], history: Path | None) -> str:
    experiments = {name: Charts(results, name) for name in results.manifest.experiments}
    downloads = {
        name: _data_url("text/csv", text.encode()) if len(text) < EMBEDDED_DOWNLOAD else name
        for name, text in tables.items()
        if text.count("\n") > 1 and name != "curves.csv"
    }
    context = dict(
        **_shared(results),
        experiments=experiments,
        colours=colours(results.manifest.frameworks),
        grid=_grid(results),
        is_sweep=is_sweep(results),
        descriptions=DESCRIPTIONS | SCRIPT_CHECKS if results.manifest.scripts else DESCRIPTIONS,
        metrics=phrases.METRICS,
        matrices={name: _matrices(results, name) for name in experiments},
        largest_matrix=LARGEST_MATRIX,
        misread={name: _misread(results, name) for name in experiments},
        history=None if history is None else History(history),
        speed=Speed(results),
        downloads=downloads,
    )
    body, contents = _with_anchors(templates().get_template("report.html").render(context))
    library = chart_library() if '<div class="chart">' in body else ""
    frame = templates().get_template("frame.html")
    return frame.render(context, body=body, contents=contents, library=library, formula=exports.FORMULA.pattern)


def _with_anchors(body: str) -> tuple[Markup, dict[str, Markup]]:
    """The page's sections with an id each, and their titles by id. Users' text is escaped, and so never matches."""
    contents: dict[str, Markup] = {}

    def with_anchor(section: re.Match) -> str:
        title = Markup(section["title"])
        anchor = section["id"] or "-".join(re.findall(r"\w+", title.striptags().lower()))
        if not anchor or anchor in contents or anchor in ("top", "tooltip"):
            anchor = f"{anchor}-{len(contents)}"
        contents[anchor] = title
        return f'<section id="{anchor}"><h2>{title}</h2>'

    return Markup(SECTION.sub(with_anchor, body)), contents


def notebook_html(results: Results) -> str:
    return templates().get_template("notebook.html").render(**_shared(results))


def _shared(results: Results) -> dict[str, Any]:
    return {
        "results": results,
        "manifest": results.manifest,
        "answers": answers.answers(results),
        "failures": answers.failures(results),
        "summary": answers.summary_table(results),
        "quick": answers.quick_note(results),
        "verdict": answers.verdict_line(results),
    }


def _grid(results: Results) -> dict[str, Any]:
    """What failed comes first, then what is not proven, then the rest in the order in which they are described."""
    checks = answers.checked(results)
    checks = checks.sort_values("status", key=lambda status: -status.map(SEVERITY.index), kind="stable")
    named = results.manifest.frameworks if results.manifest.experiments else ()
    owners = [name for name in dict.fromkeys([*named, *checks.owner.sort_index()]) if name]
    lines = []
    for name in dict.fromkeys([*checks.check[checks.wanting], *DESCRIPTIONS, *SCRIPT_CHECKS, *checks.check]):
        if len(own := checks[checks.check == name]):
            statuses = own.groupby("owner").status.agg(worst_status)
            wanting, others = (list(rows.itertuples()) for rows in (own[own.wanting], own[~own.wanting]))
            lines.append(Line(name, [statuses.get(each) for each in owners], wanting, others))
    return {"owners": owners, "lines": lines}


def _matrices(results: Results, experiment: str) -> list[dict[str, Any]]:
    per_class = results.classes.groupby(["experiment", "variant", "framework"])
    return [
        {
            "variant": key[1],
            "framework": key[2],
            "counts": matrix.tolist(),
            "classes": per_class.get_group(key).to_dict("records"),
        }
        for key, matrix in results.matrices.items()
        if key[0] == experiment
    ]


def _misread(results: Results, experiment: str) -> dict[str, Any] | None:
    keys = [key for key in results.scores if key[0] == experiment]
    if not keys or results.manifest.experiments[experiment].data.path:  # a user's rows are never shown
        return None
    key = next(key for key in keys if key[1] == keys[-1][1])
    found = results.stored.find_model(key, 0, 0, "misread")[0]["misread"]
    examples = list(zip(*(found.get(part, ()) for part in ("images", "true", "predicted")), strict=True))
    return {"variant": key[1], "framework": key[2], "examples": examples} if examples else None


def _with_code(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text)))


def _breakable(name: str) -> Markup:
    """A file's name has no spaces, so a narrow column would break it at any letter."""
    return Markup("<wbr>").join(re.split(r"(?<=[_:])|(?=\.)", name))


def _png(pixels: Array) -> str:
    Image.fromarray(255 - pixels).save(buffer := io.BytesIO(), "png")
    return _data_url("image/png", buffer.getvalue())


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
