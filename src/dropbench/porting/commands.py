"""`port` and `compare`."""

import shlex
from itertools import zip_longest
from pathlib import Path
from typing import Any

from dropbench.errors import UsageError
from dropbench.execution import folders, store
from dropbench.execution.frameworks import DEFAULT_FRAMEWORKS, FrameworkNames
from dropbench.judge.findings import Check
from dropbench.network import Array, Model, Shape
from dropbench.porting import reading, rows
from dropbench.porting.advice import advice
from dropbench.porting.differences import paired
from dropbench.porting.jobs import Write
from dropbench.porting.notes import by_kind, model_notes
from dropbench.porting.pairing import Pairing, Side
from dropbench.porting.proof import Proof, hold, prove
from dropbench.porting.sources import KEPT, Source, as_typed, assign_weights, parse_source
from dropbench.porting.workers import Workers
from dropbench.reporting.page import write_report
from dropbench.results.tables import Results


def port(
    model: Any,
    to: str,
    out: str | Path | None = None,
    *,
    weights: str | Path | None = None,
    data: Any = None,
    input_shape: Any = None,
    frameworks: FrameworkNames = None,
    overwrite: bool = False,
) -> Results:
    """Write `model` for the framework `to`, as model.py and a weights file, and prove the written file against it."""
    if to not in DEFAULT_FRAMEWORKS:
        raise UsageError(f"--to: choose from {', '.join(DEFAULT_FRAMEWORKS)}, not {to!r}")
    source, target = parse_source(model, weights), Source(label=f"the {to} port", framework=to, name="load")
    shapes = rows.parse_shapes(input_shape)
    arguments = [as_typed(model), "--to", to, *_flags([weights], data, shapes)]
    given = _encoded(source, data)
    arrays = rows.own_arrays(given)
    with Workers(frameworks) as workers:
        workers.begin([source, target])
        versions = workers.versions([source])
        original = reading.read_alone(workers, source, shapes, rows.shapes_of(arrays))
        network = original.network
        if network.obstacles:
            raise UsageError(f"{source.label} cannot be ported:\n" + "\n".join(by_kind(network.obstacles)))
        own_rows = rows.own_rows(given, arrays, network, network)
        manifest = _manifest("port", arguments, versions | workers.versions([target]), [source, target])
        written = workers.run(target, Write(framework=to, network=network)).files
        names = list(written)
        with folders.claimed(out, "port") as folder:
            files = {name: written.pop(name).tobytes() for name in names}
            store.begin(folder, manifest, overwrite, files, _inputs([source], data))
            files.clear()  # the proof needs the memory
            target = target.replace(path=str((folder / "model.py").resolve()))
            proof = _proof_of_port(workers, source, target, original, own_rows)
            notes = [f"Wrote {' and '.join(str(folder / name) for name in names)}.", *filter(None, [network.usage])]
            notes += [*proof.notes, *model_notes(original, is_port=True)]
            old, new = workers.both(target, lambda: workers.defaults(source), lambda: workers.defaults(target))
            notes += advice(network.as_it_trains, source.framework, to, old, new)
            return _finish(folder, manifest, proof.checks, notes, [network.model])


def compare(
    a: Any,
    b: Any,
    out: str | Path | None = None,
    *,
    weights: Any = (),
    data: Any = None,
    input_shape: Any = None,
    frameworks: FrameworkNames = None,
    overwrite: bool = False,
) -> Results:
    """Say whether two models are the same network. `weights` has a file for each, or for the one that needs it."""
    files = [weights] if isinstance(weights, str | Path) else list(weights or ())
    sources = [parse_source(model, own) for model, own in zip((a, b), assign_weights(files, [a, b]), strict=True)]
    if sources[0].label == sources[1].label:
        sources = [each.replace(label=f"{letter} ({each.label})") for letter, each in zip("AB", sources, strict=True)]
    shapes = rows.parse_shapes(input_shape)
    given = _encoded(next((each for each in sources if each.framework == KEPT), sources[0]), data)
    arrays = rows.own_arrays(given)
    with Workers(frameworks) as workers:
        workers.begin(sources)
        versions = workers.versions(sources)
        pairing = reading.read_pair(workers, sources, shapes, rows.shapes_of(arrays))
        own_rows = rows.own_rows(given, arrays, pairing.a.network, pairing.b.network)
        proof = _proof_of_pair(workers, sources, pairing, own_rows)
    notes = [*proof.notes, *model_notes(pairing.a, is_port=False), *model_notes(pairing.b, is_port=False)]
    manifest = _manifest("compare", [as_typed(a), as_typed(b), *_flags(files, data, shapes)], versions, sources)
    with folders.claimed(out, "compare") as folder:
        store.begin(folder, manifest, overwrite, {}, _inputs(sources, data))
        return _finish(folder, manifest, proof.checks, notes, [pairing.a.network.model, pairing.b.network.model])


def _encoded(source: Source, data: Any) -> Any:
    """A sweep's kept model takes a table only once it is encoded."""
    return Results(str(source.path)).model.transform(data) if source.framework == KEPT and data is not None else data


def _inputs(sources: list[Source], data: Any) -> list[str | Path]:
    return [*(file for source in sources for file in source.files), *([data] if isinstance(data, str | Path) else [])]


def _flags(weights: list[Any], data: Any, shapes: list[Shape] | None) -> list[str]:
    pairs = [("--weights", each) for each in weights] + [("--data", data)]
    pairs += [("--input-shape", ",".join(map(str, shape)) or "()") for shape in shapes or ()]
    return [word for flag, value in pairs if value is not None for word in (flag, as_typed(value))]


def _proof_of_port(workers: Workers, source: Source, target: Source, original: Side, own_rows: Array) -> Proof:
    def port_held() -> tuple[Side, list[Check]]:
        return reading.read(workers, target, reading.shapes_of(original)), hold(workers, target, own_rows)

    ours, of_port = workers.both(target, lambda: hold(workers, source, own_rows), port_held)
    ported, theirs = of_port
    return prove(workers, [source, target], paired(original, ported), [ours, theirs], own_rows, is_port=True)


def _proof_of_pair(workers: Workers, sources: list[Source], pairing: Pairing, own_rows: Array) -> Proof:
    (a, b), others = sources, own_rows[:0] if pairing.columns is None else own_rows[:, pairing.columns]
    held = workers.both(b, lambda: hold(workers, a, own_rows), lambda: hold(workers, b, others))
    return prove(workers, sources, pairing, list(held), own_rows, is_port=False)


def _manifest(
    kind: store.Kind, arguments: list[str], versions: dict[str, dict[str, str]], sources: list[Source]
) -> store.Manifest:
    entries = [
        store.JobEntry(key=source.key, kind="verify", framework=source.framework, experiment=source.label)
        for source in sources
        if source.framework != KEPT or source is sources[1]  # the reference has no checks of its own
    ]
    command = shlex.join(["dropbench", kind, *arguments])
    return store.Manifest(kind=kind, command=command, frameworks=versions, jobs=entries)


def _finish(
    folder: Path, manifest: store.Manifest, checks: list[list[Check]], notes: list[str], drawn: list[Model]
) -> Results:
    """`checks` has an entry for each model, and `drawn` for each that is drawn. Only the first may lack a job."""
    drawn = drawn[-len(manifest.jobs) :]
    for job, found, model in zip_longest(manifest.jobs, checks[-len(manifest.jobs) :], drawn):
        store.write_job(folder, job.key, {"checks": found} | ({"model": model} if model else {}))
    store.write_manifest(folder, manifest.replace(notes=notes))
    return write_report(folder)
