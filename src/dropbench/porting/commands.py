"""`port` and `compare`."""

import shlex
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from dropbench.errors import UsageError
from dropbench.execution import store
from dropbench.execution.frameworks import DEFAULT_FRAMEWORKS, FrameworkNames
from dropbench.judge.findings import Check, skipped
from dropbench.messages import pack
from dropbench.network import Array
from dropbench.porting.differences import Side, check_structure
from dropbench.porting.proof import generated_inputs, prove
from dropbench.porting.sources import Source, as_typed, assign_weights, parse_source, read_rows
from dropbench.porting.workers import Bench
from dropbench.reporting.page import write_report
from dropbench.results.tables import Results


def port(
    model: Any,
    to: str,
    out: str | Path | None = None,
    *,
    weights: str | Path | None = None,
    data: Any = None,
    frameworks: FrameworkNames = None,
    overwrite: bool = False,
) -> Results:
    """Write `model` for the framework `to`, as model.py and a weights file, and prove the written file against it."""
    if to not in DEFAULT_FRAMEWORKS:
        raise UsageError(f"--to: choose from {', '.join(DEFAULT_FRAMEWORKS)}, not {to!r}")
    source, ported = parse_source(model, weights), Source(f"the {to} port", to, None)
    command = ["port", as_typed(model), "--to", to, *_flags(weights=[weights], data=[data])]
    with Bench(frameworks) as bench:
        manifest = _manifest("port", command, bench.versions([source, ported]), [source, ported])
        original = bench.side(source)
        own_rows = read_rows(data, original.network.model.inputs)
        files = bench.write(ported, original.network)
        with store.claimed(out, "port") as folder:
            paths = [str((folder / name).resolve()) for name in files]
            if source.weights in paths or str(source.model).rpartition(":")[0] in paths:
                raise UsageError(f"the port would overwrite the model that it reads in {folder}; choose another --out")
            store.begin(folder, manifest, overwrite, files)
            ported = ported._replace(model=f"{(folder / 'model.py').resolve()}:load")
            checks, notes = _compare(bench, [source, ported], [original, bench.side(ported)], own_rows)
            notes.insert(0, f"Wrote {' and '.join(str(folder / name) for name in files)}.")
            return _finish(folder, manifest, checks, notes + _other_defaults(bench, source, ported))


def compare(
    a: Any,
    b: Any,
    out: str | Path | None = None,
    *,
    weights: Any = (),
    data: Any = None,
    frameworks: FrameworkNames = None,
    overwrite: bool = False,
) -> Results:
    """Say whether two models are the same network. `weights` has a file for each, or for the one that needs it."""
    files = [weights] if isinstance(weights, str | Path) else list(weights)
    sources = [parse_source(model, own) for model, own in zip((a, b), assign_weights(files, [a, b]), strict=True)]
    if sources[0].label == sources[1].label:
        sources = [each._replace(label=f"{letter} ({each.label})") for letter, each in zip("AB", sources, strict=True)]
    with Bench(frameworks) as bench:
        versions = bench.versions(sources)
        sides = list(map(bench.side, sources))
        checks, notes = _compare(bench, sources, sides, read_rows(data, sides[0].network.model.inputs))
    command = ["compare", as_typed(a), as_typed(b), *_flags(weights=files, data=[data])]
    manifest = _manifest("compare", command, versions, sources)
    with store.claimed(out, "compare") as folder:
        store.begin(folder, manifest, overwrite, {})
        return _finish(folder, manifest, checks, notes)


def _flags(**options: list[Any]) -> list[str]:
    return [
        word
        for name, values in options.items()
        for value in values
        if value is not None
        for word in (f"--{name}", as_typed(value))
    ]


def _compare(
    bench: Bench, sources: list[Source], sides: list[Side], own_rows: Array
) -> tuple[list[list[Check]], list[str]]:
    notes = [f"{side.label}: {note}." for side in sides for note in side.network.notes]
    if len({(side.network.model.inputs, side.network.model.widths[-1]) for side in sides}) > 1:
        cause = "the models differ in the number of inputs or outputs"
        unchecked = [skipped(name, cause) for name in ("same_predictions", "same_gradients", "inference_dropout")]
        return [[], check_structure(*sides) + unchecked], notes
    x, delta = generated_inputs(sides[0].network)
    x = np.concatenate([x, own_rows])
    ran = [bench.ask(source, "exercise", x=x, gradient_weights=delta) for source in sources]
    with np.errstate(all="ignore"):
        checks, compared = prove(sides, ran, x, delta)
    return checks, compared + notes


def _other_defaults(bench: Bench, source: Source, ported: Source) -> list[str]:
    old, new = map(bench.defaults, (source, ported))
    differing = [name for name in old if old[name] != new.get(name, old[name]) and name != "Weight layout"]
    heading = f"If you go on training, these defaults change ({source.framework} → {ported.framework}):"
    return [heading, *(f"- {name}: {old[name]} → {new[name]}" for name in differing)] if differing else []


def _manifest(
    kind: store.Kind, command: list[str], versions: dict[str, dict[str, str]], sources: list[Source]
) -> store.Manifest:
    entries = [
        store.JobEntry(key=uuid4().hex, kind="verify", framework=source.framework, experiment=source.label)
        for source in sources
    ]
    return store.Manifest(kind=kind, command=shlex.join(["dropbench", *command]), frameworks=versions, jobs=entries)


def _finish(folder: Path, manifest: store.Manifest, checks: list[list[Check]], notes: list[str]) -> Results:
    for job, found in zip(manifest.jobs, checks, strict=True):
        store.write_whole(store.job_path(folder, job.key), pack({"checks": found}))
    store.write_manifest(folder, manifest.replace(notes=notes))
    return write_report(folder)
