"""The report: one HTML file that works offline."""

import base64
import io
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
import platformdirs
from PIL import Image

from dropbench.execution.folders import write_whole
from dropbench.execution.store import write_files
from dropbench.judge.findings import DESCRIPTIONS
from dropbench.network import Array, Model
from dropbench.reporting import answers, exports, phrases
from dropbench.reporting.charts import Charts
from dropbench.reporting.effects import is_sweep
from dropbench.reporting.history import found_history, history_charts, read_history
from dropbench.reporting.scripts import SCRIPT_CHECKS
from dropbench.reporting.terminal import plain_text as plain_text
from dropbench.reporting.vega import colours
from dropbench.results.tables import Results, worst_status

EMBEDDED_DOWNLOAD = 600_000  # characters; a larger table is linked
LARGEST_MATRIX = 40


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
    environment.filters |= {"png": _png, "boxes": _boxes}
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


def write_report(folder: Path, history: Path | None = None) -> Results:
    """Write every derived file into a result folder."""
    results = Results(folder)
    tables = exports.tables(results)
    history = history or (found_history() if results.manifest.kind == "run" else None)
    files: dict[str, str | bytes] = {"checks.xml": exports.junit(results), "summary.md": exports.markdown(results)}
    write_files(folder, {**tables, **files, "report.html": _page(results, tables, history)})
    return results


def _page(results: Results, tables: dict[str, str], history: Path | None) -> str:
    tracked = None if history is None else read_history(history)
    experiments = {name: Charts(results, name) for name in results.manifest.experiments}
    downloads = {
        name: _data_url("text/csv", text.encode()) if len(text) < EMBEDDED_DOWNLOAD else name
        for name, text in tables.items()
        if text.count("\n") > 1 and name != "curves.csv"
    }
    template = templates().get_template("report.html")
    return template.render(
        **_shared(results),
        experiments=experiments,
        colours=colours(results.manifest.frameworks),
        grid=_grid(results),
        is_sweep=is_sweep(results),
        descriptions=DESCRIPTIONS | SCRIPT_CHECKS,
        metrics=phrases.METRICS,
        matrices={name: _matrices(results, name) for name in experiments},
        largest_matrix=LARGEST_MATRIX,
        misread={name: _misread(results, name) for name in experiments},
        history={} if tracked is None else history_charts(tracked),
        history_colours={} if tracked is None else colours(sorted(set(tracked.framework))),
        downloads=downloads,
        library=chart_library() if experiments or history else "",
    )


def notebook_html(results: Results) -> str:
    return templates().get_template("notebook.html").render(**_shared(results))


def _shared(results: Results) -> dict[str, Any]:
    return {
        "results": results,
        "manifest": results.manifest,
        "answers": answers.answers(results),
        "failures": answers.failures(results),
        "summary": answers.summary_table(results),
        "quick": answers.QUICK,
        "verdict": answers.verdict_line(results),
    }


def _grid(results: Results) -> dict[str, Any]:
    checks = results.checks
    frameworks = [name for name in dict.fromkeys([*results.manifest.frameworks, *checks.framework]) if name]
    rows = {}
    for name in dict.fromkeys([*DESCRIPTIONS, *checks.check]):
        if len(own := checks[checks.check == name]):
            statuses = own.groupby("framework").status.agg(worst_status)
            passes_last = own.sort_values("status", key=lambda status: status == "pass", kind="stable")
            rows[name] = [statuses.get(each) for each in frameworks], list(passes_last.itertuples())
    return {"frameworks": frameworks, "rows": rows}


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


def _boxes(model: Model) -> list[dict[str, Any]]:
    """A network's layers for the diagram. A box's height follows the logarithm of its width."""
    texts = [("input", f"{model.inputs:,}")]
    for layer, width in zip(model.layers, model.widths[1:], strict=True):
        figure = f"{width:,}" if layer.kind == "dense" else f"{layer.rate:g}" if layer.kind == "dropout" else ""
        texts.append((layer.kind, figure))
    return [
        {"kind": kind, "figure": figure, "height": round(40 + 4 * np.log2(width))}
        for (kind, figure), width in zip(texts, model.widths, strict=True)
    ]


def _png(pixels: Array) -> str:
    Image.fromarray(255 - pixels).save(buffer := io.BytesIO(), "png")
    return _data_url("image/png", buffer.getvalue())


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
