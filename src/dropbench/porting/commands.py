"""`port` and `compare`."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dropbench.errors import UsageError
from dropbench.execution import store
from dropbench.execution.frameworks import DEFAULT_FRAMEWORKS, FrameworkNames
from dropbench.judge.findings import Check
from dropbench.network import Array, Model, Shape
from dropbench.porting import reading, rows
from dropbench.porting.advice import advice
from dropbench.porting.differences import Pairing, paired
from dropbench.porting.jobs import Write
from dropbench.porting.pairing import Side
from dropbench.porting.portable import Remark
from dropbench.porting.proof import Proof, hold, prove
from dropbench.porting.sources import KEPT, Source, as_typed, assign_weights, parse_source
from dropbench.porting.workers import Workers
from dropbench.reporting.page import write_report
from dropbench.results.tables import Results

MOST_LAYERS_NAMED = 8  # for each kind of obstacle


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
    command = ["port", as_typed(model), "--to", to, *_flags([weights], data, shapes)]
    given = _encoded(source, data)
    arrays = rows.own_arrays(given)
    with Workers(frameworks) as workers:
        workers.begin([source, target])
        versions = workers.versions([source])
        original = reading.read_alone(workers, source, shapes, rows.shapes_of(arrays))
        network = original.network
        if network.obstacles:
            raise UsageError(f"{source.label} cannot be ported:\n" + "\n".join(_by_kind(network.obstacles)))
        own_rows = rows.own_rows(given, arrays, network, network)
        manifest = _manifest("port", command, versions | workers.versions([target]), [source, target])
        written = workers.run(target, Write(framework=to, network=network)).files
        names = list(written)
        with store.claimed(out, "port") as folder:
            store.begin(
                folder, manifest, overwrite, {n: written.pop(n).tobytes() for n in names}, _inputs([source], data)
            )
            target = target.replace(path=str((folder / "model.py").resolve()))
            proof = _proof_of_port(workers, source, target, original, own_rows)
            notes = [f"Wrote {' and '.join(str(folder / name) for name in names)}.", *filter(None, [network.usage])]
            notes += [*proof.notes, *_remarks(original, is_port=True)]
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
    notes = [*proof.notes, *_remarks(pairing.a, is_port=False), *_remarks(pairing.b, is_port=False)]
    manifest = _manifest(
        "compare", ["compare", as_typed(a), as_typed(b), *_flags(files, data, shapes)], versions, sources
    )
    with store.claimed(out, "compare") as folder:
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


def _by_kind(remarks: tuple[Remark, ...]) -> Iterator[str]:
    """A line for each kind of remark, with the layers that it is about."""
    for what in dict.fromkeys(remark.what for remark in remarks):
        names = [repr(remark.layer) for remark in remarks if remark.what == what and remark.layer]
        more = f" and {len(names) - MOST_LAYERS_NAMED} more" if names[MOST_LAYERS_NAMED:] else ""
        layers = f"layer{'s' if names[1:] else ''} {', '.join(names[:MOST_LAYERS_NAMED])}{more}: " if names else ""
        yield f"- {layers}{what}"


def _remarks(side: Side, is_port: bool) -> Iterator[str]:
    network = side.network
    yield from (f"{side.label}: {note}." for note in network.notes)
    if not side.trains and side.framework != KEPT:
        yield f"{side.label} has no training mode, so it was checked at inference alone."
    if is_port and network.stuck_off:
        names = ", ".join(map(repr, network.stuck_off))
        yield f"The dropout at {names} is off in {side.label}'s training too, so the port has it at a rate of 0."
    if network.extras:
        fate = (
            "is not carried over; add it to your training script"
            if is_port
            else "is held only against its own framework"
        )
        yield f"In {side.label}, what follows acts in training alone, and {fate}:"
        yield from _by_kind(network.extras)


def _manifest(
    kind: store.Kind, command: list[str], versions: dict[str, dict[str, str]], sources: list[Source]
) -> store.Manifest:
    entries = [
        store.JobEntry(key=source.key, kind="verify", framework=source.framework, experiment=source.label)
        for source in sources
        if source.framework != KEPT or source is sources[1]  # the reference has no checks of its own
    ]
    return store.Manifest(kind=kind, command=shlex.join(["dropbench", *command]), frameworks=versions, jobs=entries)


def _finish(
    folder: Path, manifest: store.Manifest, checks: list[list[Check]], notes: list[str], drawn: list[Model]
) -> Results:
    for job, found in zip(manifest.jobs, checks[-len(manifest.jobs) :], strict=True):
        store.write_job(folder, job.key, {"checks": found} | ({"model": drawn.pop(0)} if drawn else {}))
    store.write_manifest(folder, manifest.replace(notes=notes))
    return write_report(folder)
