"""`predict`: new rows through the model that a sweep kept."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import platformdirs

from dropbench.errors import UsageError
from dropbench.execution.folders import write_whole
from dropbench.execution.store import MANIFEST
from dropbench.paths import as_path
from dropbench.reporting.exports import csv_text
from dropbench.results.kept import KeptModel
from dropbench.results.tables import Results


def predict(
    results: str | Path | Results,
    rows: Any,
    *,
    out: str | Path | None = None,
    samples: int | None = None,
    **reading: Any,
) -> pd.DataFrame:
    """A row of predictions for each of `rows`, from the model in a sweep's folder. `out` is a CSV file to write.

    `rows` is a table's file, a folder of images, a DataFrame or an array. The options are those of the command line.
    """
    return _predict(results, rows, out, samples, reading)[0]


def predict_for_terminal(
    folder: str, rows: str, out: str | None = None, samples: int | None = None, **reading: Any
) -> None:
    table, notes = _predict(folder, rows, out, samples, reading)
    if out is None:
        sys.stdout.write(csv_text(table))
    else:
        notes.append(f"Predictions for {len(table):,} rows: {out}")
    for note in notes:
        print(note, file=sys.stderr)


def _predict(
    results: str | Path | Results, rows: Any, out: str | Path | None, samples: int | None, reading: dict[str, Any]
) -> tuple[pd.DataFrame, list[str]]:
    if _is_result(rows) and not _is_result(results):
        raise UsageError("give the sweep's folder first, and then the rows to predict")
    if out is not None:
        _make_room(out := as_path(out, "a CSV file"), rows)
    model = KeptModel(Results.of(results).stored)
    table = model.table(rows, samples, **reading)
    if out is not None:
        try:
            write_whole(out, csv_text(table))
        except OSError as error:
            raise UsageError(f"cannot write {out}: {error.strerror}; choose another --out") from None
        with suppress(OSError):
            write_whole(_receipt(out), b"")
    return table, model.notes


def _is_result(given: Any) -> bool:
    return isinstance(given, Results) or (isinstance(given, str | Path) and os.path.isfile(Path(given, MANIFEST)))


def _receipt(file: Path) -> Path:
    """An empty file that is there if we wrote this content to this place."""
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, lambda: hashlib.sha256(os.fsencode(file.resolve())))
    return platformdirs.user_cache_path("dropbench") / "predictions" / digest.hexdigest()[:32]


def _make_room(out: Path, rows: Any) -> None:
    if "\0" in str(out) or out.suffix.lower() != ".csv":
        raise UsageError("--out: the predictions are a CSV table; give a name that ends in .csv")
    if not os.path.lexists(out):
        return
    if isinstance(rows, str | Path) and os.path.exists(rows) and out.exists() and out.samefile(rows):
        raise UsageError(f"{out} is the input, and the predictions would replace it; choose another --out")
    if not out.is_file() or not _receipt(out).exists():
        raise UsageError(f"{out} would be overwritten, and is not as dropbench wrote it; choose another --out")
